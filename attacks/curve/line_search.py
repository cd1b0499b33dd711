"""Scales a perturbation to the smallest multiple that still succeeds, using forward passes only."""

from collections.abc import Callable, Sequence

import numpy as np

from ..context import AttackContext
from .closest_tracker import CurveContext

_MAX_STEPS = 16
_PRECISION = 2e-3
_STOCHASTIC_PRECISION = 0.04
"""Each test of a stochastic defense takes up to 20 samples, and is noisy."""
EXTENSION_FACTORS = (1.004, 1.02, 1.1, 1.4, 2)

ViolationFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps (indices into the shard, images) to values that are negative where the image succeeds."""


def scale_perturbations(x: np.ndarray, x_adv: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return `x` plus `factors`, of shape (N,), times the perturbations of `x_adv`, clipped to [0, 1]."""
    return (x + factors.astype(np.float32)[:, None, None, None] * (x_adv - x)).clip(0, 1)


def find_smallest_scale(
    context: AttackContext,
    indices: np.ndarray,
    x_adv: np.ndarray,
    measure_violations: ViolationFunction,
    *,
    end_violations: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Return the smallest factor found, of at most 1, with which each perturbation of `x_adv` succeeds.

    Secant steps, which are exact for a linear margin, alternate with bisection, which needs no continuity.

    Args:
        context: The shard and the model.
        indices: The images of `x_adv`.
        x_adv: Examples that succeed.
        measure_violations: Tests the scaled examples.
        end_violations: The values at the clean images and at `x_adv`. The default suits a binary test.
    """
    precision = _STOCHASTIC_PRECISION if context.is_stochastic else _PRECISION
    # Row 0 is the largest factor that failed, and row 1 the smallest that succeeded.
    factors = np.stack([np.zeros(len(indices)), np.ones(len(indices))])
    violations = 1 - 2 * factors if end_violations is None else np.array(end_violations, np.float64)
    for step_index in range(_MAX_STEPS):
        lower, upper = factors
        root = upper + (upper - lower) * violations[1] / (violations[0] - violations[1])
        rows = np.flatnonzero(upper - root > precision * upper)
        if not len(rows):
            break
        is_secant_step = step_index % 3 != 2
        trials = (root + precision * upper / 4 if is_secant_step else (lower + upper) / 2)[rows]
        x = scale_perturbations(context.shard.x[indices[rows]], x_adv[rows], trials)
        trial_violations = measure_violations(indices[rows], x)
        side = (trial_violations < 0).astype(int)
        factors[side, rows] = trials
        violations[side, rows] = trial_violations
    return factors[1]


def shrink_examples(context: CurveContext, indices: np.ndarray) -> None:
    """Move the adversarial examples among `indices` toward their clean images."""
    tracker = context.tracker
    indices = indices[np.isfinite(tracker.distance[indices]) & (tracker.distance[indices] > 0)]
    margins = (tracker.clean_margin[indices].clip(min=0), tracker.margin[indices])
    find_smallest_scale(
        context,
        indices,
        tracker.x_adv[indices],
        lambda rows, x: tracker.evaluate_candidates(rows, x, tracker.found_by[rows]),
        end_violations=None if context.is_stochastic else margins,
    )


def extend_examples(
    context: CurveContext,
    indices: np.ndarray,
    x_adv: np.ndarray,
    attack_name: str,
    *,
    factors: Sequence[float] = EXTENSION_FACTORS,
) -> None:
    """Submit growing multiples of the perturbations of `x_adv`, while they are closer than the best."""
    tracker = context.tracker
    x = context.shard.x[indices]
    distances = context.threat.compute_distance(x, x_adv)
    for factor in factors:
        max_distances = np.minimum(tracker.distance[indices], context.epsilon)
        rows = np.flatnonzero((distances > 0) & (factor * distances < max_distances))
        extended = scale_perturbations(x[rows], x_adv[rows], np.full(len(rows), factor))
        tracker.submit_candidates(indices[rows], extended, attack_name)
