"""The result of the Python interface. Importing this module loads neither a back end nor HDF5."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.errors import require
from ..core.threat import parse_epsilon
from .evaluation.metrics import MIN_DISTANCE_ARRAY
from .reporting.formatting import format_interval, format_median_distance, format_percent, format_threat

if TYPE_CHECKING:
    import pandas as pd

    from .storage.records import EvaluationRecord
    from .storage.saved_results import ResultSource


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The outcome of `evaluate` or `audit` on N images.

    Attributes:
        table: One row, with the threat model and the metrics of `summary.csv`.
        record: The predictions and costs, in the form in which they are stored.
        source: The description of the evaluation that `save` stores.
        audit: The content of `audit.json`, or None for a result of `evaluate`.
    """

    table: "pd.DataFrame"
    record: "EvaluationRecord" = field(kw_only=True)
    source: "ResultSource" = field(kw_only=True)
    audit: dict[str, Any] | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays of `results.h5`. The first axis of each has length N, in the order of the images."""
        return self.record.arrays

    @property
    def clean_accuracy(self) -> float:
        """The accuracy on the unperturbed images, in [0, 1]."""
        return float(self.table.at[0, "clean_accuracy"])

    @property
    def robust_accuracy(self) -> float:
        """The accuracy under attack, in [0, 1], or NaN if `status` is "inconclusive"."""
        return float(self.table.at[0, "robust_accuracy"])

    @property
    def upper_bound(self) -> float:
        """The column `upper_bound`, which holds the measured accuracy of an inconclusive result."""
        return float(self.table.at[0, "upper_bound"])

    @property
    def status(self) -> str:
        """The string "conclusive" or "inconclusive" for `auto` and audits, and "unchecked" otherwise."""
        return self.record.get_status().value

    @property
    def reason(self) -> str:
        """Why the result is inconclusive and what to try, or an empty string for any other status."""
        return self.record.get_inconclusive_reason()

    @property
    def class_accuracy(self) -> "pd.DataFrame":
        """One row for each label that occurs, with its number of images and its accuracies."""
        return self.record.compute_class_accuracy()

    @property
    def x_adv(self) -> np.ndarray:
        """The strongest example found for each image: float32 of shape (N, H, W, C) in [0, 1]."""
        return self.arrays["x_adv"]

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Store the result as a run, for `verify`, `compare` and `unmask task=report out=<directory>`.

        Args:
            directory: Is created if necessary. It may hold other runs.

        Returns:
            The directory of the run, inside `directory`.

        Raises:
            ConfigError: `directory` is not writable.
        """
        # Deferred so that `import unmask` does not load HDF5.
        from .storage.saved_results import save_result

        return save_result(Path(directory).expanduser(), self.record, self.source)

    def _format_summary(self) -> list[str]:
        row = self.table.iloc[0].to_dict()
        if self.reason:
            robust_text = f"unknown, at most {format_percent(self.upper_bound)}"
        else:
            robust_text = f"{format_percent(self.robust_accuracy)} (95% interval {format_interval(row)})"
        fields = {
            "attack": f"{row['attack']}, {format_threat(row)}, on {row['n']} images",
            "clean_accuracy": format_percent(self.clean_accuracy),
            "robust_accuracy": robust_text,
        }
        if row["targeted"]:
            fields["attack_success_rate"] = format_percent(row["attack_success_rate"])
        if not math.isnan(row["false_positive_rate"]):
            fields["false_positive_rate"] = format_percent(row["false_positive_rate"])
        if self.record.is_curve:
            fields["median_distance"] = format_median_distance(row) or "unknown"
        fields["status"] = self.status
        if self.reason:
            fields["reason"] = self.reason
        width = max(map(len, fields))
        return [f"{name:<{width}}  {text}" for name, text in fields.items()]

    def __repr__(self) -> str:
        if self.audit is None:
            return "\n".join(self._format_summary())
        # Deferred so that `import unmask` does not load HDF5.
        from .evaluation.audit_report import format_audit_report

        return "\n".join(format_audit_report(self.audit))


@dataclass(frozen=True, repr=False, eq=False)
class CurveResult(Result):
    """The outcome of `compute_curve`. The members of `Result` hold at the largest epsilon."""

    @property
    def curve(self) -> "pd.DataFrame":
        """The content of `curve.csv`: `epsilon` in ascending order, `robust_accuracy` and its interval."""
        return self.record.compute_curve()

    @property
    def min_distance(self) -> np.ndarray:
        """The distance of each image's closest example: 0 if it needs none, or infinity if it has none."""
        return self.arrays[MIN_DISTANCE_ARRAY]

    @property
    def median_distance(self) -> float:
        """The median of `min_distance`, which may be infinite, or NaN if `status` is "inconclusive"."""
        return self.record.compute_median_distance()

    def get_robust_accuracy(self, epsilon: float | str) -> float:
        """Return the accuracy at `epsilon`, such as 0.01 or "4/255", or NaN if `status` is "inconclusive".

        Raises:
            ConfigError: `epsilon` is not a number from 0 to the largest epsilon of the curve.
        """
        radius = parse_epsilon(epsilon)
        max_epsilon = float(self.table.at[0, "epsilon"])
        require(
            0 <= radius <= max_epsilon or math.isclose(radius, max_epsilon),
            f"epsilon={epsilon} is outside the curve, which goes from 0 to {max_epsilon:g}. "
            "For a larger radius, call compute_curve with a larger epsilon.",
        )
        return self.record.compute_metrics(radius)["robust_accuracy"]
