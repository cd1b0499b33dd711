"""The faults of release 0.1.0 that could make a stored run wrong, for `task=verify`. Imports no back end."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..config.components import CHAIN_KEY
from ..evaluation.metrics import Status
from .migrations import migrate_config
from .records import EvaluationRecord, read_examples
from .run_directory import RESULTS_FILE

_PREFIX = "The release that wrote this run"


class KnownFaults(NamedTuple):
    """One message for each fault that applies to the settings of a run.

    Attributes:
        certain: The settings alone show that the run is wrong.
        suspected: Likely causes, if the run fails verification.
        undetectable: The accuracy may be too high even if every stored example verifies.
    """

    certain: list[str]
    suspected: list[str]
    undetectable: list[str]


def _list_defenses(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [config["defense"], *config["defense"][CHAIN_KEY]]


def _uses_python_file(component: Mapping[str, Any]) -> bool:
    return ".py:" in str(component.get("path"))


def _list_certain_faults(
    config: Mapping[str, Any], record: EvaluationRecord, value_count: int
) -> Iterator[str]:
    attack = config["attack"]
    if attack["name"] == "reparam" and attack["restarts"] < 1:
        yield f"ran no attack with attack.restarts={attack['restarts']}, and reported the clean accuracy."
    if any(link.get(CHAIN_KEY) for link in config["defense"][CHAIN_KEY]):
        yield "dropped the defenses in a `then` that is nested in defense.then."
    is_unbounded = config["norm"] == "l2" and config["epsilon"] > math.sqrt(value_count)
    if is_unbounded and attack["name"] != "none" and record.compute_metrics()["upper_bound"] > 0:
        yield (
            f"took too large steps for the l2 epsilon={config['epsilon']:g}, which exceeds the distance "
            "between any two images, and overstated the robust accuracy."
        )


def _list_suspected_faults(config: Mapping[str, Any], record: EvaluationRecord) -> Iterator[str]:
    defenses = _list_defenses(config)
    if any(map(_uses_python_file, [config["model"], *defenses])):
        yield "gave a later job of a sweep the modules, such as network.py, that an earlier job had imported."
    if any(map(_uses_python_file, defenses)) and record.arrays["adv_pred"].shape[1] == 1:
        yield "scored a random defense with a `wrap` method on one sample only."
    if config["dataset"]["name"] in ("folder", "imagenet"):
        yield (
            "assigned wrong labels to class directories that were a subset of the model's classes, WordNet "
            "IDs, numbered names, or train/ beside val/, and read 12-bit images as almost black."
        )
    if any(defense["name"] == "randomization" for defense in defenses[:-1]):
        yield "shrank the padded image of defense=randomization if another defense followed it."


def _list_undetectable_faults(config: Mapping[str, Any], record: EvaluationRecord) -> Iterator[str]:
    if config["attack"]["name"] == "none" or record.compute_metrics()["upper_bound"] == 0:
        return
    defenses = _list_defenses(config)
    has_user_component = any(component.get("path") for component in (config["model"], *defenses))
    if has_user_component and config["attack"]["name"] in ("auto", "bpda", "transfer"):
        yield "did not notice when it recovered no gradient from a user's model or defense."
    if config["targeted"]:
        yield "could miss reachable targets."
    if config["scale"] == "full" and any(defense["name"] == "quilting" for defense in defenses):
        yield "cut the patches of defense=quilting from the test set if dataset.path ended in val."


def find_known_faults(
    directory: Path, stored_config: Mapping[str, Any], record: EvaluationRecord
) -> KnownFaults:
    """Return the faults that may have affected a run. A run that has a status has none of them.

    Args:
        directory: The run directory.
        stored_config: The content of its `config.yaml`.
        record: The content of its `results.h5`.
    """
    if record.get_status() != Status.UNKNOWN:
        return KnownFaults(certain=[], suspected=[], undetectable=[])
    config = migrate_config(stored_config)
    value_count = read_examples(directory / RESULTS_FILE, slice(1)).size
    return KnownFaults(
        certain=[
            f"{_PREFIX} {fault} Run it again." for fault in _list_certain_faults(config, record, value_count)
        ],
        suspected=[
            f"Possible cause: {_PREFIX.lower()} {fault}" for fault in _list_suspected_faults(config, record)
        ],
        undetectable=[
            f"{_PREFIX} {fault} Run it again to be sure."
            for fault in _list_undetectable_faults(config, record)
        ],
    )
