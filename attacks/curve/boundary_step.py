"""One iteration of the search for the closest point of a decision boundary."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...core.backend import Tensor
from ...core.backend.active import ops
from ...core.norms import broadcast_rows, l2_normalize, select_rows
from ...core.numerics import MIN_DIVISOR
from ..base import AttackStep, StepOutput
from ..minimum_norm import compute_dual_norm, compute_norm
from ..objective import AttackBatch, GradientEstimator
from ..pgd_step import cosine_decay
from ..success import MARGIN_TOLERANCE

_MAX_RADIUS_FACTOR = 2
"""A step multiplies or divides the radius by at most this, except the first one from the clean image."""
_OVERSHOOT = 1.001
"""Keeps converged iterates on the adversarial side of the boundary."""
MAX_RELATIVE_ESTIMATE = 1e6
"""An estimate is at most this many times epsilon, which a zero gradient would exceed."""


class BoundaryState(NamedTuple):
    x: Tensor
    """The closest adversarial iterate, or the next iterate if there is none."""
    iterate: Tensor
    velocity: Tensor
    best_distance: Tensor


class BoundaryHyperparameters(NamedTuple):
    step_size: Tensor
    momentum: Tensor
    is_last_step: Tensor


@dataclass(frozen=True, kw_only=True)
class BoundaryStep(AttackStep[BoundaryState, BoundaryHyperparameters]):
    """A Newton step on the radius toward margin 0, and a PGD step on the direction, from one gradient.

    The attack loop returns the next iterate of each row and, in place of a margin, the row's estimated
    distance to its boundary. The step must not stop early.

    Attributes:
        step_size: The size of the first step, as a fraction of the radius.
        final_step_size: The step size decays to it along a cosine.
        momentum: The decay of the velocity, which accumulates l2-normalized gradients.
    """

    step_size: float = field(compare=False)
    final_step_size: float = field(compare=False)
    momentum: float = field(compare=False)
    stops_early: bool = field(default=False, compare=False)

    @property
    def uses_keys(self) -> bool:
        return False

    def get_hyperparameters(self, step_index: int) -> BoundaryHyperparameters:
        decay = cosine_decay(step_index, self.steps)
        return BoundaryHyperparameters(
            step_size=self.final_step_size + (self.step_size - self.final_step_size) * decay,
            momentum=self.momentum,
            is_last_step=step_index == self.steps - 1,
        )

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: BoundaryHyperparameters,
    ) -> BoundaryState:
        infinity = ops.full_like(batch.epsilon, np.inf)
        return BoundaryState(x=start, iterate=start, velocity=ops.zeros_like(start), best_distance=infinity)

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: BoundaryState,
        keys: Tensor,
        hyperparameters: BoundaryHyperparameters,
    ) -> StepOutput:
        ball = estimator.ball
        x = state.iterate
        gradient, value = estimator.estimate_gradient(self.objective, x, batch, keys)
        # A value at 0 or 1 that the gradient pushes outward cannot lower the margin.
        feasible_gradient = ops.where(ops.where(gradient > 0, x, 1 - x) > 0, gradient, 0.0)
        perturbation = x - batch.x
        distance = compute_norm(perturbation, ball.norm)
        slope = ops.maximum(compute_dual_norm(feasible_gradient, ball.norm), MIN_DIVISOR)
        estimate = _OVERSHOOT * (distance + (value.margin + MARGIN_TOLERANCE) / slope)
        max_estimate = ops.where(
            distance > 0, _MAX_RADIUS_FACTOR * distance, MAX_RELATIVE_ESTIMATE * batch.epsilon
        )
        estimate = ops.minimum(ops.maximum(estimate, distance / _MAX_RADIUS_FACTOR), max_estimate)
        radius = ops.minimum(estimate, batch.epsilon)

        velocity = hyperparameters.momentum * state.velocity + l2_normalize(
            gradient if ball.norm == "linf" else feasible_gradient
        )
        scale = ops.where(distance > 0, radius / ops.maximum(distance, MIN_DIVISOR), 0.0)
        step = broadcast_rows(hyperparameters.step_size * radius, x) * ball.get_steepest_direction(velocity)
        iterate = ball.project(batch.x + broadcast_rows(scale, x) * perturbation - step, batch.x, radius)

        is_closer = ops.logical_and(value.margin < -MARGIN_TOLERANCE, distance < state.best_distance)
        best_distance = ops.where(is_closer, distance, state.best_distance)
        closest = select_rows(ops.isfinite(best_distance), select_rows(is_closer, x, state.x), iterate)
        # The loop keeps the lowest value, but an early estimate is low only because it extrapolates far.
        score = ops.where(hyperparameters.is_last_step > 0, ops.minimum(estimate, best_distance), np.inf)
        return StepOutput(BoundaryState(closest, iterate, velocity, best_distance), iterate, score)
