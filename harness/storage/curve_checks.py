"""Checks that a stored curve follows from the stored predictions and distances. Imports no back end."""

from pathlib import Path

import numpy as np
import pandas as pd

from ...core.errors import VerificationError, require
from ..evaluation.curve_metrics import compute_min_distances
from ..evaluation.metrics import MIN_DISTANCE_ARRAY
from .records import DESCRIPTION_KEY, MAX_EPSILON_KEY, EvaluationRecord
from .run_directory import CURVE_FILE

_RELATIVE_TOLERANCE = 1e-9


def check_curve(directory: Path, record: EvaluationRecord) -> None:
    """Raise `VerificationError` if `record` is a curve whose `min_distance` or `curve.csv` is wrong."""
    path = directory / CURVE_FILE
    if not record.is_curve:
        require(not path.exists(), f"the run has {CURVE_FILE} but no min_distance.", VerificationError)
        return
    require(
        record.metadata[MAX_EPSILON_KEY] == record.metadata[DESCRIPTION_KEY]["epsilon"],
        "the largest epsilon of the curve is not the epsilon of the run.",
        VerificationError,
    )
    require(
        np.array_equal(record.arrays[MIN_DISTANCE_ARRAY], compute_min_distances(record.arrays)),
        "min_distance does not follow from the stored predictions and distances.",
        VerificationError,
    )
    expected = record.compute_curve()
    try:
        stored = pd.read_csv(path, dtype=float)
    except (OSError, ValueError) as error:
        raise VerificationError(f"{CURVE_FILE} cannot be read: {error}") from error
    require(
        list(stored) == list(expected)
        and len(stored) == len(expected)
        and np.allclose(stored, expected, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True),
        f"{CURVE_FILE} does not follow from the stored predictions and distances.",
        VerificationError,
    )
