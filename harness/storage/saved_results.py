"""Stores a result of the Python interface as a run directory, and verifies it against the caller's model.

`Result.save` calls `save_result` with a `ResultSource` that was created during the evaluation.
`unmask.verify` calls `verify_saved_result`. Importing this module loads no back end.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ...core.errors import ConfigError, ThreatModelViolationError, VerificationError, require
from ...core.threat import Threat
from ...data.dataset import ImageDataset
from ..config.run_spec import CONFIG_VERSION
from ..config.schema import DEFAULT_SCALE
from ..evaluation.audit_result import is_audit
from ..evaluation.image_checksums import compute_image_checksums
from .curve_checks import check_curve
from .records import DESCRIPTION_KEY, IMAGE_CHECKSUM_ARRAY, EvaluationRecord, read_predictions
from .run_directory import (
    CHECKSUMS_FILE,
    CONFIG_FILE,
    RESULTS_FILE,
    RunDirectory,
    check_checksums,
    check_writable,
    list_run_directories,
    read_config,
)
from .summary import PYTHON_DATASET, SUMMARY_STEM, SummaryBuilder
from .table_checks import check_audit_file, verify_table

if TYPE_CHECKING:
    from ...core.classifier import Classifier
    from ..evaluation.evaluation import Evaluation

PREVIEW_IMAGE_COUNT = 4
"""The number of images of a run that the report shows."""
_RUN_HASH_LENGTH = 12


@dataclass(frozen=True, kw_only=True)
class ResultSource:
    """What `save_result` stores beside the record. It holds no model, so a `Result` can keep it.

    Attributes:
        config: The content of `config.yaml`.
        preview_images: The first clean images, for the report; float32 of shape (N, H, W, C).
    """

    config: dict[str, Any]
    preview_images: np.ndarray

    @classmethod
    def from_evaluation(
        cls, evaluation: "Evaluation", *, model_name: str, defense_name: str, attack_name: str
    ) -> Self:
        """Describe `evaluation`. The names appear in the tables. Without a defense, pass "none"."""
        # Deferred, because it imports the back end.
        from .rescoring import describe_platform

        platform = describe_platform()
        config = {
            "config_version": CONFIG_VERSION,
            "dataset": {"name": PYTHON_DATASET},
            "model": {"name": model_name},
            "defense": {"name": defense_name, "then": []},
            "attack": {**_get_scalar_fields(evaluation.attack), "name": attack_name},
            **asdict(evaluation.threat),
            "quantize": evaluation.quantize,
            "n": len(evaluation.dataset),
            "seed": int(evaluation.seed),
            "batch_size": int(evaluation.model.batch_size),
            "versions": {name: version(name) for name in ("unmask", "keras", platform["backend"], "numpy")},
            **platform,
        }
        return cls(config=config, preview_images=evaluation.dataset[:PREVIEW_IMAGE_COUNT].to_float32())


def _get_scalar_fields(attack: object) -> dict[str, Any]:
    if not is_dataclass(attack):
        return {}
    values = {field.name: getattr(attack, field.name) for field in fields(attack)}
    return {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}


def is_saved_result(stored_config: Mapping[str, Any]) -> bool:
    """Return whether `save_result` wrote `stored_config`, the content of a `config.yaml`."""
    return stored_config["dataset"]["name"] == PYTHON_DATASET


def _describe_run(config: Mapping[str, Any], record: EvaluationRecord) -> dict[str, Any]:
    overrides = {
        "quantize=true": config["quantize"],
        "task=audit": is_audit(record),
        "task=curve": record.is_curve,
    }
    return {
        **{group: config[group]["name"] for group in ("dataset", "model", "defense", "attack")},
        **{key: config[key] for key in ("norm", "epsilon", "targeted")},
        "scale": DEFAULT_SCALE,
        "n": config["n"],
        "seed": config["seed"],
        "overrides": " ".join(override for override, is_set in overrides.items() if is_set),
    }


def _create_run_name(record: EvaluationRecord, source: ResultSource) -> str:
    """The model has no file to hash, so the result identifies the run. Users' names stay out of paths."""
    digest = hashlib.sha256(json.dumps(source.config, sort_keys=True).encode())
    for name in sorted(record.arrays):
        digest.update(np.ascontiguousarray(record.arrays[name]).data)
    return f"{PYTHON_DATASET}-{digest.hexdigest()[:_RUN_HASH_LENGTH]}"


def save_result(output_directory: Path, record: EvaluationRecord, source: ResultSource) -> Path:
    """Add a run to `output_directory` and update its summary, so that `task=report` shows it.

    Args:
        output_directory: Is created if necessary. It may hold other runs.
        record: The complete result, with `x_adv`.
        source: The description of the evaluation that produced `record`.

    Returns:
        The run directory. Saving the same result again gives the same one.

    Raises:
        ConfigError: `output_directory` is not writable.
    """
    check_writable(output_directory, setting_name="directory")
    run_directory = RunDirectory(output_directory / _create_run_name(record, source), reuse=False)
    with run_directory.open_for_writing():
        run_directory.write_record(
            record,
            config=source.config,
            metadata={DESCRIPTION_KEY: _describe_run(source.config, record)},
            preview_images=source.preview_images,
        )
    SummaryBuilder().write_summary(output_directory)
    return run_directory.path


def find_run_directory(directory: Path) -> Path:
    """Return `directory` if it is a finished run, or else the only finished run in it.

    Raises:
        ConfigError: `directory` holds no finished run, or several.
    """
    candidates = [directory] if (directory / CHECKSUMS_FILE).exists() else list_run_directories(directory)
    require(candidates, f"{directory} contains no finished run. Name a run directory.")
    if len(candidates) > 1:
        raise ConfigError(
            f"{directory} contains {len(candidates)} runs. Name one run directory, such as {candidates[0]}."
        )
    return candidates[0]


def _check_run(directory: Path, stored_config: Mapping[str, Any], dataset: ImageDataset) -> None:
    """The checks that need no model."""
    require(
        is_saved_result(stored_config),
        "the command line wrote this run. Verify it with: unmask task=verify",
        VerificationError,
    )
    record = read_predictions(directory / RESULTS_FILE)
    require(
        _describe_run(stored_config, record) == record.metadata[DESCRIPTION_KEY],
        f"{RESULTS_FILE} and {CONFIG_FILE} describe different runs.",
        VerificationError,
    )
    check_audit_file(directory, record)
    check_curve(directory, record)
    require(
        np.array_equal(dataset.labels, record.arrays["label"])
        and np.array_equal(compute_image_checksums(dataset), record.arrays[IMAGE_CHECKSUM_ARRAY]),
        f"the images or labels differ from those of the run. Give the same {stored_config['n']} images "
        "in the same order.",
        VerificationError,
    )
    summary_path = directory.parent / f"{SUMMARY_STEM}.csv"
    # A run directory may have been copied without its summary.
    if summary_path.exists():
        failures = verify_table(summary_path, run_name=directory.name)
        require(not failures, " ".join(failures), VerificationError)


def verify_saved_result(directory: Path, classifier: "Classifier", dataset: ImageDataset) -> list[str]:
    """Check a saved result as `task=verify` checks a run. It loads the back end, but imports no attack.

    Args:
        directory: The return value of `save_result`, or an output directory with only that run.
        classifier: The model with its defenses, from `ModelSource.build_model`.
        dataset: The images and labels of the evaluation, in the same order.

    Returns:
        Messages about differences that are within the tolerance.

    Raises:
        ConfigError: `directory` holds no finished run, or several.
        VerificationError: A file was changed, the data differ, an example is outside the threat model,
            or `classifier` gives other predictions.
    """
    # Deferred, because these import the back end.
    from ...core.predictor import Predictor
    from .rescoring import rescore_run

    directory = find_run_directory(directory)
    try:
        check_checksums(directory)
        stored_config = read_config(directory)
        _check_run(directory, stored_config, dataset)
        return rescore_run(
            Predictor(classifier),
            dataset,
            directory / RESULTS_FILE,
            threat=Threat(stored_config["norm"], stored_config["epsilon"], stored_config["targeted"]),
            stored_config=stored_config,
        )
    except (VerificationError, ThreatModelViolationError) as error:
        raise VerificationError(f"{directory} fails verification: {error}") from error
