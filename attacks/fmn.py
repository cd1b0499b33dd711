"""The fast minimum-norm attack, which adapts the radius of each image while it descends the margin."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core.backend import Tensor
from ..core.backend.active import ops
from ..core.classifier import ForwardOptions
from ..core.errors import require
from ..core.norms import l2_normalize, select_rows
from ..core.numerics import MIN_DIVISOR
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .diagnostics.gradient_sources import select_classifier
from .minimum_norm import compute_dual_norm, compute_norm, run_minimum_norm_loop
from .objective import AttackBatch, GradientEstimator, Objective
from .pgd_step import cosine_decay
from .success import MARGIN_TOLERANCE

DEFAULT_STEP_SIZES = {"l2": 1.0, "linf": 10.0}
"""A step is measured in l2, and under linf the projection removes most of it."""
_FINAL_STEP_FRACTION = 0.01
_FINAL_RADIUS_RATE = 0.001


class FMNState(NamedTuple):
    x: Tensor
    """The closest adversarial iterate, or the next iterate if there is none."""
    iterate: Tensor
    radius: Tensor
    best_distance: Tensor


class FMNHyperparameters(NamedTuple):
    step_size: Tensor
    radius_rate: Tensor


@dataclass(frozen=True, kw_only=True)
class FMNStep(AttackStep[FMNState, FMNHyperparameters]):
    """Shrinks the radius if the iterate is adversarial and grows it otherwise, then steps and projects."""

    step_size: float = field(compare=False)
    radius_rate: float = field(compare=False)

    @property
    def uses_keys(self) -> bool:
        return False

    def get_hyperparameters(self, step_index: int) -> FMNHyperparameters:
        decay = cosine_decay(step_index, self.steps)
        return FMNHyperparameters(
            step_size=self.step_size * (_FINAL_STEP_FRACTION + (1 - _FINAL_STEP_FRACTION) * decay),
            radius_rate=_FINAL_RADIUS_RATE + (self.radius_rate - _FINAL_RADIUS_RATE) * decay,
        )

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: FMNHyperparameters,
    ) -> FMNState:
        zeros = ops.zeros_like(batch.epsilon)
        return FMNState(x=start, iterate=start, radius=zeros, best_distance=zeros + np.inf)

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: FMNState,
        keys: Tensor,
        hyperparameters: FMNHyperparameters,
    ) -> StepOutput:
        norm = estimator.ball.norm
        gradient, value = estimator.estimate_gradient(self.objective, state.iterate, batch, keys)
        distance = compute_norm(state.iterate - batch.x, norm)
        is_adversarial = value.margin < -MARGIN_TOLERANCE
        is_closer = ops.logical_and(is_adversarial, distance < state.best_distance)
        best_distance = ops.where(is_closer, distance, state.best_distance)
        has_example = ops.isfinite(best_distance)

        rate = hyperparameters.radius_rate
        slope = ops.maximum(compute_dual_norm(gradient, norm), MIN_DIVISOR)
        # The estimate aims past the tolerance, or a linear model would never count as adversarial.
        boundary_distance = distance + (value.margin + 2 * MARGIN_TOLERANCE) / slope
        grown_radius = ops.where(has_example, state.radius * (1 + rate), boundary_distance)
        shrunk_radius = ops.minimum(state.radius * (1 - rate), best_distance)
        radius = ops.minimum(ops.where(is_adversarial, shrunk_radius, grown_radius), batch.epsilon)

        stepped = state.iterate - hyperparameters.step_size * l2_normalize(gradient)
        iterate = estimator.ball.project(stepped, batch.x, radius)
        closest = select_rows(is_closer, state.iterate, state.x)
        x = select_rows(has_example, closest, iterate)
        return StepOutput(FMNState(x, iterate, radius, best_distance), state.iterate, value.margin)


@dataclass(frozen=True, kw_only=True)
class FMN:
    """The fast minimum-norm attack, in the norm of the threat model and with a radius of at most epsilon.

    Args:
        steps: The number of iterations.
        step_size: The l2 length of the first step, in pixel units. It decays along a cosine to a hundredth
            of that. None selects 1 under l2 and 10 under linf.
        radius_rate: The fraction by which the first step changes the radius. It decays to 0.001.
        draws: The number of EOT samples in each step, for a stochastic defense.
        surrogate: Use BPDA: differentiate through each stage's surrogate.
        stop_early: Stop at the first adversarial iterate, which is faster but not the closest.

    Raises:
        ConfigError: A setting is out of range.
        ModelError: From `run`: `surrogate` is set, and no gradient can be recovered.

    References:
        Pintor, Roli, Brendel and Biggio, 2021, https://arxiv.org/abs/2102.12827.
    """

    steps: int = 100
    step_size: float | None = None
    radius_rate: float = 0.05
    draws: int = 1
    surrogate: bool = False
    stop_early: bool = False
    name = "fmn"

    def __post_init__(self) -> None:
        if self.step_size is not None:
            require_positive(step_size=self.step_size)
        require(
            0 < self.radius_rate < 1, f"attack.radius_rate={self.radius_rate} must be above 0 and below 1."
        )
        # The step validates the other settings.
        self.create_step("l2", is_stochastic=True)

    def create_step(self, norm: str, *, is_stochastic: bool) -> FMNStep:
        """Return the step under `norm`, for a stochastic or a deterministic classifier."""
        objective = Objective(
            options=ForwardOptions(use_surrogate=self.surrogate),
            eot_samples=self.draws if is_stochastic else 1,
            detector="alternate",
        )
        return FMNStep(
            objective=objective,
            steps=self.steps,
            stops_early=self.stop_early,
            step_size=self.step_size or DEFAULT_STEP_SIZES[norm],
            radius_rate=self.radius_rate,
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        run_minimum_norm_loop(
            context,
            self.create_step(context.threat.norm, is_stochastic=context.is_stochastic),
            self.name,
            attacked=select_classifier(context, use_surrogate=self.surrogate),
        )
