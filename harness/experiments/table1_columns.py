"""Derives the measured columns of Table 1 from stored runs. `task=verify` repeats this derivation."""

import math
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from ...core.criteria import is_adversarial
from ..config.paper_result import Denominator
from ..evaluation.metrics import UNVERIFIED_ARRAY, Status, compute_attackable_mask, compute_robust_mask
from ..storage.records import IS_ASSESSED_KEY, EvaluationRecord
from ..storage.run_directory import read_config
from ..storage.runner import CompletedRun
from .table1_jobs import Role

ORIGINAL_COLUMNS = (
    "defense",
    "source",
    "dataset",
    "model",
    "scale",
    "norm",
    "epsilon",
    "n",
    "clean_accuracy",
    "claimed_accuracy",
    "claim",
    "authors_attack_accuracy",
    "paper_accuracy",
    "paper_attack_accuracy",
    "auto_accuracy",
    "robust_accuracy",
    "robust_low",
    "robust_high",
    "attack_success_rate",
    "targeted_success_rate",
    "attacks",
    "runs",
    "error",
    "upper_bound",
    "status",
    "fallback",
)
PROTOCOL_COLUMNS = (
    "masking",
    "note",
    "authors_protocol",
    "authors_denominator",
    "authors_norm",
    "authors_epsilon",
    "authors_n",
    "authors_attack_results",
    "matched_accuracy",
    "contrast",
    "nonadaptive_accuracy",
    "targeted_n",
    "targeted_sample_success_rate",
    "second_epsilon",
    "second_settings",
    "second_n",
    "second_accuracy",
    "second_low",
    "second_high",
    "second_targeted_n",
    "second_targeted_success_rate",
    "second_targeted_sample_success_rate",
    "verdict",
    "commit",
    "source_hash",
)
"""The columns that a table of an earlier release lacks."""
COLUMNS = (*ORIGINAL_COLUMNS, *PROTOCOL_COLUMNS)
COUNT_COLUMNS = tuple(column for column in COLUMNS if column == "n" or column.endswith("_n"))
OPTIONAL_COLUMNS = tuple(column for column in COLUMNS if column.startswith(("targeted_", "second_")))
"""The measured columns that are empty in a row without the corresponding run."""
PAPER_ROUNDING = 0.005
"""The paper gives its accuracies in whole percent."""

_ATTACK_OVERRIDE = re.compile(r"(?<!\S)attack\.\S+")
_DEFENSE_OVERRIDE = re.compile(r"(?<!\S)defense\.\S+")
_CONDITION_COLUMNS = ("dataset", "model", "defense", "norm", "targeted", "scale", "n", "seed")


class Verdict(StrEnum):
    """How our accuracy under attack compares with the paper's."""

    REPRODUCED = "reproduced"
    STRONGER = "stronger than the paper"
    NOT_REPRODUCED = "not reproduced"
    INCONCLUSIVE = "inconclusive"


class RowRun(NamedTuple):
    """A finished run, with its purpose in a row and its row of the summary."""

    role: Role
    run: CompletedRun
    summary: dict[str, Any]

    @classmethod
    def from_run(cls, role: Role, run: CompletedRun) -> "RowRun":
        return cls(role, run, run.get_summary_row())


def derive_verdict(metrics: Mapping[str, Any], paper_accuracy: float) -> Verdict:
    """Compare the confidence interval in `metrics` with the accuracies that round to `paper_accuracy`."""
    if metrics["status"] == Status.INCONCLUSIVE:
        return Verdict.INCONCLUSIVE
    if metrics["robust_low"] > paper_accuracy + PAPER_ROUNDING:
        return Verdict.NOT_REPRODUCED
    if metrics["robust_high"] < paper_accuracy - PAPER_ROUNDING:
        return Verdict.STRONGER
    return Verdict.REPRODUCED


def combine_worst_case(records: Sequence[EvaluationRecord]) -> EvaluationRecord:
    """Combine the predictions of the strongest attack for each image.

    The attack is selected by `rank`. Selecting by the scored predictions would bias the accuracy of a
    stochastic defense downward.

    Args:
        records: Runs of different attacks on the same images and defense.

    Returns:
        A record that is inconclusive if an image that one attack left unverified is robust to all.
    """
    best_runs = np.argmin([record.arrays["rank"] for record in records], axis=0)
    all_predictions = np.stack([record.arrays["adv_pred"] for record in records])
    predictions = all_predictions[best_runs, np.arange(len(best_runs))]
    first = records[0]
    arrays = first.arrays | {"adv_pred": predictions}
    if UNVERIFIED_ARRAY in arrays:
        arrays[UNVERIFIED_ARRAY] = np.any([record.arrays[UNVERIFIED_ARRAY] for record in records], axis=0)
    is_assessed = any(record.metadata.get(IS_ASSESSED_KEY) for record in records)
    return EvaluationRecord(arrays, {}, first.metadata | {IS_ASSESSED_KEY: is_assessed})


def _get_conditions(summary: Mapping[str, Any]) -> list[Any]:
    other_overrides = _ATTACK_OVERRIDE.sub("", summary["overrides"]).split()
    return [*(summary[column] for column in _CONDITION_COLUMNS), other_overrides]


def _select_valid_runs(runs: Sequence[RowRun], reference: RowRun) -> list[RowRun]:
    """Return the runs on the images and the defense of `reference` whose examples its threat model allows."""
    return [
        run
        for run in runs
        if _get_conditions(run.summary) == _get_conditions(reference.summary)
        and run.summary["epsilon"] <= reference.summary["epsilon"]
    ]


def _combine_valid_runs(runs: Sequence[RowRun], reference: RowRun) -> EvaluationRecord:
    return combine_worst_case([valid.run.record for valid in _select_valid_runs(runs, reference)])


def _find_run(runs: Sequence[RowRun], role: Role) -> RowRun | None:
    return next((run for run in runs if run.role == role), None)


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else math.nan


def compute_accuracy(record: EvaluationRecord, denominator: Denominator) -> float:
    """Return the accuracy under attack over the images of `denominator`, or NaN if there are none."""
    robust_mask = compute_robust_mask(record.arrays)
    if denominator == Denominator.CORRECT:
        robust_mask = robust_mask[compute_attackable_mask(record.arrays)]
    return _compute_mean(robust_mask)


def _compute_authors_columns(runs: Sequence[RowRun], denominator: Denominator) -> dict[str, Any]:
    authors_runs = [run for run in runs if run.role == Role.AUTHORS]
    accuracies = [compute_accuracy(run.run.record, denominator) for run in authors_runs]
    labels = [
        " ".join([run.summary["attack"], *_ATTACK_OVERRIDE.findall(run.summary["overrides"])])
        for run in authors_runs
    ]
    first = authors_runs[0]
    matched_accuracy = compute_accuracy(_combine_valid_runs(runs, first), denominator)
    return {
        "authors_attack_accuracy": min(accuracies),
        "authors_attack_results": "; ".join(
            f"{label}: {accuracy:.1%}" for label, accuracy in zip(labels, accuracies, strict=True)
        ),
        **{f"authors_{column}": first.summary[column] for column in ("norm", "epsilon", "n")},
        "matched_accuracy": matched_accuracy,
        "contrast": min(accuracies) - matched_accuracy,
    }


def _compute_targeted_columns(runs: Sequence[RowRun], role: Role) -> dict[str, Any]:
    """The names of the columns start with `role`."""
    run = _find_run(runs, role)
    if run is None:
        return {}
    arrays = run.run.record.arrays
    successes = is_adversarial(arrays["adv_pred"], arrays["label"], arrays["target"])[
        compute_attackable_mask(arrays)
    ]
    return {
        f"{role}_n": len(successes),
        f"{role}_success_rate": run.summary["attack_success_rate"],
        f"{role}_sample_success_rate": _compute_mean(successes),
    }


def _compute_second_columns(runs: Sequence[RowRun]) -> dict[str, Any]:
    run = _find_run(runs, Role.SECOND)
    if run is None:
        return {}
    metrics = _combine_valid_runs(runs, run).compute_metrics()
    return {
        "second_epsilon": run.summary["epsilon"],
        "second_settings": " ".join(_DEFENSE_OVERRIDE.findall(run.summary["overrides"])),
        "second_n": run.summary["n"],
        "second_accuracy": metrics["robust_accuracy"],
        "second_low": metrics["robust_low"],
        "second_high": metrics["robust_high"],
    }


def compute_measured_columns(
    runs: Sequence[RowRun], *, denominator: Denominator, paper_accuracy: float
) -> dict[str, Any]:
    """Return the columns of a row that derive from its runs. Those of a run that it lacks are left out.

    Args:
        runs: The runs of the row, which include one with `Role.PAPER` and one with `Role.AUTHORS`.
        denominator: That of the authors' protocol.
        paper_accuracy: The accuracy with which the verdict compares ours.

    Raises:
        ValueError: One of the two required runs is missing.
    """
    paper_run = _find_run(runs, Role.PAPER)
    if paper_run is None or _find_run(runs, Role.AUTHORS) is None:
        raise ValueError(f"A row needs runs with the roles '{Role.PAPER}' and '{Role.AUTHORS}'.")

    def get_accuracy(role: Role) -> float:
        run = _find_run(runs, role)
        return math.nan if run is None else run.summary["robust_accuracy"]

    metrics = _combine_valid_runs(runs, paper_run).compute_metrics()
    attack_names = (run.summary["attack"] for run in _select_valid_runs(runs, paper_run))
    source_hashes = {read_config(run.run.directory)["hashes"]["code"] for run in runs}
    values = {
        **paper_run.summary,
        **metrics,
        **_compute_authors_columns(runs, denominator),
        **_compute_second_columns(runs),
        **_compute_targeted_columns(runs, Role.TARGETED),
        **_compute_targeted_columns(runs, Role.SECOND_TARGETED),
        "paper_attack_accuracy": get_accuracy(Role.PAPER),
        "auto_accuracy": get_accuracy(Role.AUTO),
        "nonadaptive_accuracy": get_accuracy(Role.NONADAPTIVE),
        "verdict": derive_verdict(metrics, paper_accuracy).value,
        "attacks": " ".join(dict.fromkeys(attack_names)),
        "runs": " ".join(f"{run.role}:{run.run.directory.name}" for run in runs),
        "source_hash": " ".join(sorted(source_hashes)),
    }
    return {column: values[column] for column in COLUMNS if column in values}


def parse_run_names(cell: Any) -> list[tuple[Role, str]]:
    """Return the run directories in a cell of the `runs` column. The cell of a failed row is empty or NaN.

    Raises:
        ValueError: The cell is malformed.
    """
    if not isinstance(cell, str):
        return []
    pairs = (pair.split(":") for pair in cell.split())
    return [(Role(role), run_name) for role, run_name in pairs]
