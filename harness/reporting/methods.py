"""The text for the methods section of a paper."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ..config.components import CHAIN_KEY
from ..config.schema import DEFAULT_DEFENSE
from ..evaluation.audit_result import is_audit
from ..evaluation.metrics import Status
from ..storage.records import HAS_DETECTOR_KEY, IS_QUANTIZED_KEY
from ..storage.saved_results import is_saved_result
from .formatting import format_dataset, format_threat
from .reported_run import ReportedRun

BUDGET_SETTINGS = ("effort", "steps", "queries", "rounds", "restarts", "draws")
"""The settings of an attack that bound its cost."""


def _join_unique(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _format_component(component: Mapping[str, Any], keys: Iterable[str]) -> str:
    settings = {key: component[key] for key in keys if component.get(key) is not None}
    if "path" in settings:
        # An absolute path is specific to one machine, so only its last component is shown.
        path = PurePath(settings["path"])
        settings["path"] = path.name if path.is_absolute() else path
    text = ", ".join(f"{key}={value}" for key, value in settings.items())
    return f"{component['name']} ({text})" if text else component["name"]


def _format_subject(run: ReportedRun) -> str:
    config = run.stored_config
    model = _format_component(config["model"], ["path"])
    defenses = [
        _format_component(defense, [key for key in defense if key not in ("name", CHAIN_KEY)])
        for defense in (config["defense"], *config["defense"][CHAIN_KEY])
        if defense["name"] != DEFAULT_DEFENSE
    ]
    defense_text = f"with the defense {' followed by '.join(defenses)}" if defenses else "without a defense"
    source = "" if is_saved_result(config) else f" of {format_dataset(run.row)}"
    return f"We evaluated the model {model} {defense_text} on {run.row['n']} images{source}."


def _format_attack(runs: Sequence[ReportedRun], attack: str) -> str:
    rows = [run.row for run in runs]
    image_count = sum(row["n"] for row in rows)
    gradient_count = sum(row["gradient_calls"] for row in rows) / image_count
    forward_count = sum(row["forward_calls"] for row in rows) / image_count
    return (
        f"The attack {attack} was bounded by {_join_unique(map(format_threat, rows))} "
        f"(seed {_join_unique(row['seed'] for row in rows)}), and used {gradient_count:,.0f} gradient passes "
        f"and {forward_count:,.0f} forward passes per image on average."
    )


def _format_subject_paragraph(subject: str, runs: Sequence[ReportedRun]) -> str:
    runs_by_attack: dict[str, list[ReportedRun]] = {}
    for run in runs:
        if run.row["attack"] != "none":
            attack = _format_component(run.stored_config["attack"], BUDGET_SETTINGS)
            audit_text = ", with the baseline attacks of an audit," if is_audit(run.record) else ""
            curve_text = ", with a search for each image's closest example," if run.record.is_curve else ""
            runs_by_attack.setdefault(attack + audit_text + curve_text, []).append(run)
    sentences = [subject, *(_format_attack(group, attack) for attack, group in runs_by_attack.items())]
    sample_count = max(run.record.arrays["adv_pred"].shape[1] for run in runs)
    if sample_count > 1:
        sentences.append(
            f"Accuracies are means over {sample_count} random samples of the defense that no attack had "
            "access to."
        )
    if any(run.record.metadata[HAS_DETECTOR_KEY] for run in runs):
        sentences.append(
            "A rejected adversarial example counts as robust only if its clean image was accepted and "
            "classified correctly."
        )
    return " ".join(sentences)


def _format_protocol(runs: Sequence[ReportedRun]) -> str:
    versions = _join_unique(run.stored_config["versions"]["unmask"] for run in runs)
    sentences = [
        f"We measured robustness with unmask {versions}, following Athalye, Carlini and Wagner (2018).",
        "Images lie in [0, 1]. Each adversarial example was checked against the threat model and classified "
        "by the real defense in float32.",
        "Intervals are 95% Wilson intervals over images. Each robust accuracy is an upper bound: "
        "a stronger attack may lower it.",
    ]
    if any(run.record.metadata.get(IS_QUANTIZED_KEY) for run in runs):
        sentences.append("In runs with quantize=true, examples were rounded to 8 bits before these checks.")
    if any(run.row["status"] == Status.INCONCLUSIVE for run in runs):
        sentences.append("Where we had no evidence that the attack worked, we report no robust accuracy.")
    return " ".join(sentences)


def format_methods(runs: Sequence[ReportedRun]) -> list[str]:
    """Return a paragraph for each combination of model, defense and images. The first has the protocol."""
    runs_by_subject: dict[str, list[ReportedRun]] = {}
    for run in runs:
        runs_by_subject.setdefault(_format_subject(run), []).append(run)
    paragraphs = [_format_subject_paragraph(subject, group) for subject, group in runs_by_subject.items()]
    return [f"{_format_protocol(runs)} {paragraphs[0]}", *paragraphs[1:]]
