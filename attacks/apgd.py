"""Auto-PGD: PGD with momentum, whose step size halves for each image that stops improving."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import ops
from ..core.classifier import ForwardOptions
from ..core.norms import broadcast_rows, linf_norm, select_rows
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .diagnostics.gradient_sources import select_classifier
from .driver import run_attack_loop
from .losses import DLR_MIN_CLASS_COUNT
from .objective import INIT_KEY_INDEX, AttackBatch, GradientEstimator, Objective

# The constants of Croce and Hein. The windows are fractions of the number of steps.
_FIRST_WINDOW = 0.22
_WINDOW_DECREMENT = 0.03
_MIN_WINDOW = 0.06
_ALPHA = 0.75
_MIN_IMPROVEMENT_FRACTION = 0.75
_INITIAL_STEP_SIZE = 2


def get_checkpoints(steps: int) -> dict[int, int]:
    """Map each step at which the step size may halve to the length of the window that ends there."""
    window, decrement, min_window = (
        max(int(fraction * steps), 1) for fraction in (_FIRST_WINDOW, _WINDOW_DECREMENT, _MIN_WINDOW)
    )
    checkpoints = {}
    step_index = window
    while step_index < steps:
        checkpoints[step_index] = window
        window = max(window - decrement, min_window)
        step_index += window
    return checkpoints


class APGDState(NamedTuple):
    x: Tensor
    previous_x: Tensor
    step_size: Tensor
    loss: Tensor
    best_loss: Tensor
    best_x: Tensor
    best_gradient: Tensor
    improvement_count: Tensor
    """The number of steps since the last checkpoint that lowered the loss."""
    halved_at_checkpoint: Tensor
    best_loss_at_checkpoint: Tensor


class APGDHyperparameters(NamedTuple):
    window: Tensor
    """The length of the window that ends at this step, or 0 if this is no checkpoint."""
    alpha: Tensor
    """The weight of the new step, against the previous one."""


@dataclass(frozen=True, kw_only=True)
class APGDStep(AttackStep[APGDState, APGDHyperparameters]):
    """One step of APGD. The first `low_cost_steps` run in bfloat16."""

    low_cost_steps: int = field(default=0, compare=False)

    @property
    def uses_keys(self) -> bool:
        return False

    def get_variant(self, step_index: int) -> Self:
        # The EOT samples stay, because the step size rule needs an accurate loss.
        objective = self.objective.with_options(use_bfloat16=step_index < self.low_cost_steps)
        return replace(self, objective=objective)

    def get_hyperparameters(self, step_index: int) -> APGDHyperparameters:
        return APGDHyperparameters(
            window=get_checkpoints(self.steps).get(step_index, 0), alpha=_ALPHA if step_index else 1.0
        )

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: APGDHyperparameters,
    ) -> APGDState:
        keys = prng.fold_in(batch.key, INIT_KEY_INDEX)
        shape = tuple(start.shape[1:])
        if estimator.ball.norm == "linf":
            noise = estimator.ball.sample_uniform(keys, shape)
            noise = noise / linf_norm(noise)
        else:
            noise = estimator.ball.sample_boundary(keys, shape)
        x = estimator.project(start + broadcast_rows(batch.epsilon, start) * noise, batch)
        zeros = ops.zeros_like(batch.epsilon)
        return APGDState(
            x=x,
            previous_x=x,
            step_size=_INITIAL_STEP_SIZE * batch.epsilon,
            loss=zeros - np.inf,
            best_loss=zeros + np.inf,
            best_x=x,
            best_gradient=ops.zeros_like(x),
            improvement_count=zeros,
            halved_at_checkpoint=zeros + 1,
            best_loss_at_checkpoint=zeros + np.inf,
        )

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: APGDState,
        keys: Tensor,
        hyperparameters: APGDHyperparameters,
    ) -> StepOutput:
        window, alpha = hyperparameters
        gradient, (loss, margin) = estimator.estimate_gradient(self.objective, state.x, batch, keys)
        is_best = loss < state.best_loss
        best_loss = ops.where(is_best, loss, state.best_loss)
        best_x = select_rows(is_best, state.x, state.best_x)
        best_gradient = select_rows(is_best, gradient, state.best_gradient)
        improvement_count = state.improvement_count + ops.cast(loss < state.loss, "float32")

        is_checkpoint = window > 0
        is_oscillating = improvement_count <= _MIN_IMPROVEMENT_FRACTION * window
        is_stalled = ops.logical_and(
            state.halved_at_checkpoint == 0, best_loss >= state.best_loss_at_checkpoint
        )
        halves = ops.logical_and(is_checkpoint, ops.logical_or(is_oscillating, is_stalled))
        step_size = ops.where(halves, state.step_size / 2, state.step_size)
        x = select_rows(halves, best_x, state.x)
        direction = estimator.ball.get_steepest_direction(select_rows(halves, best_gradient, gradient))

        stepped_x = estimator.project(x - broadcast_rows(step_size, x) * direction, batch)
        next_x = x + alpha * (stepped_x - x) + (1 - alpha) * (x - state.previous_x)
        next_state = APGDState(
            x=estimator.project(next_x, batch),
            previous_x=x,
            step_size=step_size,
            loss=loss,
            best_loss=best_loss,
            best_x=best_x,
            best_gradient=best_gradient,
            improvement_count=ops.where(is_checkpoint, 0.0, improvement_count),
            halved_at_checkpoint=ops.where(
                is_checkpoint, ops.cast(halves, "float32"), state.halved_at_checkpoint
            ),
            best_loss_at_checkpoint=ops.where(is_checkpoint, best_loss, state.best_loss_at_checkpoint),
        )
        return StepOutput(next_state, state.x, margin)


@dataclass(frozen=True, kw_only=True)
class APGD:
    """Auto-PGD on cross-entropy, and then on the targeted DLR loss.

    Args:
        steps: The number of iterations of each run.
        target_class_count: The number of wrong classes, by clean logit, that get a targeted run.
        draws: The number of EOT samples in each step, for a stochastic defense.
        surrogate: Use BPDA: differentiate through each stage's surrogate.
        low_cost_fraction: This initial fraction of the steps runs in bfloat16 where that is faster.

    Raises:
        ConfigError: A setting is out of range.

    References:
        Croce and Hein, 2020, https://arxiv.org/abs/2003.01690.
    """

    steps: int = 100
    target_class_count: int = 9
    draws: int = 20
    surrogate: bool = False
    low_cost_fraction: float = 0.8
    name = "apgd"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, draws=self.draws)

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        tracker = context.tracker
        objective = Objective(
            loss="cross_entropy",
            options=ForwardOptions(use_surrogate=self.surrogate),
            eot_samples=self.draws if context.is_stochastic else 1,
        )
        low_cost_steps = round(self.low_cost_fraction * self.steps)
        step = APGDStep(objective=objective, steps=self.steps, low_cost_steps=low_cost_steps)
        classifier = select_classifier(context, use_surrogate=self.surrogate)
        run_loop = partial(run_attack_loop, context, attack_name=self.name, surrogate_model=classifier)
        run_loop(step)
        loss = "dlr" if tracker.get_clean_logits().shape[1] >= DLR_MIN_CLASS_COUNT else "pairwise_margin"
        step = replace(step, objective=replace(objective, loss=loss))
        if context.is_stochastic or context.threat.targeted:
            run_loop(step)
            return
        # The first class accounts for most successes. The other classes then run together in full batches.
        for ranks in (slice(min(self.target_class_count, 1)), slice(1, self.target_class_count)):
            indices = tracker.get_active_indices()
            classes = tracker.rank_wrong_classes(indices)[:, ranks]
            row_indices = np.repeat(indices, classes.shape[1])
            run_loop(step, indices=row_indices, target_classes=classes.ravel())
