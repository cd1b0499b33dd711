"""Rounds examples to the 8-bit grid without leaving the threat model."""

import numpy as np

from ..core.numerics import UINT8_MAX
from ..core.threat import Threat

_LEVEL_TOLERANCE = 1e-5
"""Keeps an epsilon of k/255 from rounding down to k - 1 levels."""


def get_grid_epsilon(threat: Threat) -> float:
    """Return the largest bound up to epsilon that an example on the grid can reach."""
    if threat.norm == "l2":
        return threat.epsilon
    return np.floor(threat.epsilon * UINT8_MAX + _LEVEL_TOLERANCE) / UINT8_MAX


def round_to_grid(x_adv: np.ndarray, x: np.ndarray, threat: Threat) -> np.ndarray:
    """Return multiples of 1/255 near `x_adv` that lie in the threat model around `x`, which is on the grid.

    Both arrays have shape (N, H, W, C).
    """
    clean_levels = np.rint(x.astype(np.float64) * UINT8_MAX)
    offsets = x_adv.astype(np.float64) * UINT8_MAX - clean_levels
    max_norm = get_grid_epsilon(threat) * UINT8_MAX
    if threat.norm == "linf":
        rounded = np.rint(offsets.clip(-max_norm, max_norm))
    else:
        rounded = np.stack([_round_within_l2(offset, max_norm) for offset in offsets])
    return (clean_levels + rounded).clip(0, UINT8_MAX).astype(np.float32) / np.float32(UINT8_MAX)


def _round_within_l2(offsets: np.ndarray, max_norm: float) -> np.ndarray:
    """Truncate, and then round values up while the norm allows, the largest gain for its cost first.

    The gain is the inner product with `offsets`. Rounding to the nearest level would erase an example whose
    values all change by less than half a level.
    """
    magnitudes = np.abs(offsets).ravel()
    levels = np.floor(magnitudes)
    costs = 2 * levels + 1
    order = np.argsort(-magnitudes / costs, kind="stable")
    order = order[magnitudes[order] - levels[order] > _LEVEL_TOLERANCE]
    budget = min(max_norm**2, np.ceil(np.square(magnitudes).sum())) - np.square(levels).sum()
    levels[order[np.cumsum(costs[order]) <= budget]] += 1
    return np.sign(offsets) * levels.reshape(offsets.shape)
