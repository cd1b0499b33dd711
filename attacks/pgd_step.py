"""One iteration of projected gradient descent."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import ops
from ..core.norms import broadcast_rows, l2_normalize
from .base import AttackStep, StepOutput
from .objective import AttackBatch, GradientEstimator

SMOOTHED_FRACTION = 0.8
"""The fraction of the steps over which the smoothing radius decays to zero."""


def cosine_decay(step_index: int, steps: int) -> float:
    """Return a factor that falls along a cosine, from 1 at the first of `steps` steps to 0 at the last."""
    return (1 + math.cos(math.pi * step_index / max(steps - 1, 1))) / 2


class PGDState(NamedTuple):
    x: Tensor
    velocity: Tensor


class PGDHyperparameters(NamedTuple):
    step_size: Tensor
    momentum: Tensor
    init_scale: Tensor
    smoothing_radius: Tensor


@dataclass(frozen=True, kw_only=True)
class PGDStep(AttackStep[PGDState, PGDHyperparameters]):
    """One step of PGD with momentum. All distances are fractions of epsilon.

    Attributes:
        step_size: The size of the first step.
        final_step_size: If given, the step size decays to it along a cosine.
        momentum: The decay of the velocity, which accumulates l2-normalized gradients.
        init_scale: The radius of the uniform random start.
        low_cost_steps: This many initial steps use one sample of one pass, in bfloat16.
        fixed_samples: Use the same random samples at every step.
        is_smoothed: Take each gradient at a random offset from the iterate, which smooths the loss.
        smoothing_radius: The initial norm of that offset.
    """

    step_size: float = field(compare=False)
    final_step_size: float | None = field(default=None, compare=False)
    momentum: float = field(default=0.0, compare=False)
    init_scale: float = field(default=0.0, compare=False)
    low_cost_steps: int = field(default=0, compare=False)
    fixed_samples: bool = False
    is_smoothed: bool = False
    smoothing_radius: float = field(default=0.0, compare=False)

    @property
    def uses_keys(self) -> bool:
        return self.is_smoothed

    def get_variant(self, step_index: int) -> Self:
        if self.is_smoothed and step_index >= SMOOTHED_FRACTION * self.steps:
            return replace(self, is_smoothed=False).get_variant(step_index)
        if step_index >= self.low_cost_steps:
            return self
        objective = self.objective.with_options(use_bfloat16=True, max_passes=1)
        return replace(self, objective=replace(objective, eot_samples=1))

    def get_hyperparameters(self, step_index: int) -> PGDHyperparameters:
        final_step_size = self.step_size if self.final_step_size is None else self.final_step_size
        decay = cosine_decay(step_index, self.steps)
        smoothing_decay = max(1 - step_index / (SMOOTHED_FRACTION * self.steps), 0)
        return PGDHyperparameters(
            step_size=final_step_size + (self.step_size - final_step_size) * decay,
            momentum=self.momentum,
            init_scale=self.init_scale,
            smoothing_radius=self.smoothing_radius * smoothing_decay,
        )

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: PGDHyperparameters,
    ) -> PGDState:
        x = estimator.sample_random_start(batch, start, hyperparameters.init_scale)
        return PGDState(x, velocity=ops.zeros_like(start))

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: PGDState,
        keys: Tensor,
        hyperparameters: PGDHyperparameters,
    ) -> StepOutput:
        x = state.x
        epsilon = broadcast_rows(batch.epsilon, x)
        query = x
        if self.is_smoothed:
            noise = estimator.ball.sample_boundary(prng.fold_in(keys, -1), tuple(x.shape[1:]))
            query = ops.clip(x + hyperparameters.smoothing_radius * epsilon * noise, 0.0, 1.0)
        gradient, value = estimator.estimate_gradient(
            self.objective, query, batch, batch.key if self.fixed_samples else keys
        )
        # The margin at an offset is not the margin of x.
        margin = ops.full_like(value.margin, np.inf) if self.is_smoothed else value.margin
        velocity = hyperparameters.momentum * state.velocity + l2_normalize(gradient)
        direction = velocity
        if estimator.ball.norm == "l2":
            # Pushing a value past 0 or 1 would waste some of the step's norm.
            direction = ops.where(ops.where(velocity > 0, x <= 0, x >= 1), 0.0, velocity)
        next_x = x - hyperparameters.step_size * epsilon * estimator.ball.get_steepest_direction(direction)
        return StepOutput(PGDState(estimator.project(next_x, batch), velocity), x, margin)
