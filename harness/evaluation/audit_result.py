"""The measurements of an audit, and their representation in a record. Imports no back end."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from ..storage.records import EvaluationRecord

INDICATORS_KEY = "symptoms"
"""The name of the gradient indicators in `results.h5` and `audit.json`."""


class Trial(StrEnum):
    """A baseline attack of the audit. The value is stored in `found_by` and in the name of an array."""

    PGD = "pgd"
    FGSM = "fgsm"
    SQUARE = "square"
    NOISE = "noise"
    LARGER_EPSILON = "larger"
    UNBOUNDED = "unbounded"
    TRANSFER = "transfer"

    @property
    def array_name(self) -> str:
        """The name of the trial's array in `results.h5`."""
        return f"trial_{self.value}"


@dataclass(frozen=True)
class AuditResult:
    """What an audit measures in addition to an evaluation.

    Attributes:
        indicators: The gradient diagnostics, from `attacks.diagnostics.indicators.get_indicators`.
        robust_fractions: For each trial, an array of shape (N,) with the fraction of scoring samples on
            which each image is robust. `Trial.TRANSFER` needs an undefended network with a gradient.
    """

    indicators: dict[str, Any]
    robust_fractions: dict[Trial, np.ndarray]

    @classmethod
    def from_record(cls, record: EvaluationRecord) -> "AuditResult":
        """Extract the audit from `record`, for which `is_audit` must be true."""
        robust_fractions = {
            trial: record.arrays[trial.array_name] for trial in Trial if trial.array_name in record.arrays
        }
        return cls(record.metadata[INDICATORS_KEY], robust_fractions)

    def add_to_record(self, record: EvaluationRecord) -> EvaluationRecord:
        """Return a copy of `record` that also holds this audit."""
        trial_arrays = {trial.array_name: fractions for trial, fractions in self.robust_fractions.items()}
        return replace(
            record,
            arrays=record.arrays | trial_arrays,
            metadata=record.metadata | {INDICATORS_KEY: self.indicators},
        )


def is_audit(record: EvaluationRecord) -> bool:
    """Return whether `record` holds an `AuditResult`."""
    return INDICATORS_KEY in record.metadata
