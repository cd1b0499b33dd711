"""The grid of 8-bit pixel values. Imports no back end."""

import numpy as np

from ...core.numerics import UINT8_MAX

GRID_TOLERANCE = 1e-4
"""The float32 rounding error of k/255, in 8-bit levels, with a safety factor."""


def to_uint8(x: np.ndarray) -> np.ndarray:
    """Round `x`, in [0, 1], to the nearest 8-bit values."""
    return np.rint(UINT8_MAX * x).astype(np.uint8)


def is_on_grid(x: np.ndarray) -> np.ndarray:
    """Return whether each image of `x`, of shape (N, H, W, C) in [0, 1], has only multiples of 1/255."""
    levels = UINT8_MAX * x
    return np.abs(levels - np.rint(levels)).max(axis=(1, 2, 3)) <= GRID_TOLERANCE
