"""Carlini and Wagner's minimum-l2 attack. Its result is projected into the threat model."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core.backend import Tensor
from ..core.backend.active import backend, ops
from ..core.norms import select_rows, sum_rows
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .diagnostics.gradient_sources import select_classifier
from .losses import margin
from .minimum_norm import run_minimum_norm_loop
from .objective import AttackBatch, GradientEstimator, Objective, zero_non_finite
from .optimizers import AdamState, init_adam, update_adam
from .success import MARGIN_TOLERANCE

_UNKNOWN_MARGIN = 1e6
"""The margin reported for an iterate outside the threat model, whose projection was not evaluated."""
_PROJECTION_TOLERANCE = 1e-4
_TANH_SCALE = 0.999999
"""Keeps arctanh finite at pixel values 0 and 1."""
_WEIGHT_GROWTH = 10
_HINGE_OFFSET = MARGIN_TOLERANCE


class CarliniWagnerState(NamedTuple):
    x: Tensor
    perturbation: Tensor
    """In arctanh space."""
    adam: AdamState
    best_squared_distance: Tensor
    weight: Tensor
    weight_lower_bound: Tensor
    weight_upper_bound: Tensor
    succeeded_in_round: Tensor


class CarliniWagnerHyperparameters(NamedTuple):
    step_in_round: Tensor
    continues_round: Tensor
    """0 at the last step of a round, and otherwise 1."""
    learning_rate: Tensor
    first_weight: Tensor
    confidence: Tensor


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerStep(AttackStep[CarliniWagnerState, CarliniWagnerHyperparameters]):
    """One Adam step on distance + weight * margin. Each row's weight is bisected between rounds."""

    steps_per_round: int = field(compare=False)
    learning_rate: float = field(compare=False)
    first_weight: float = field(compare=False)
    confidence: float = field(compare=False)

    @property
    def uses_keys(self) -> bool:
        return False

    def get_hyperparameters(self, step_index: int) -> CarliniWagnerHyperparameters:
        step_in_round = step_index % self.steps_per_round
        return CarliniWagnerHyperparameters(
            step_in_round=step_in_round,
            continues_round=step_in_round < self.steps_per_round - 1,
            learning_rate=self.learning_rate,
            first_weight=self.first_weight,
            confidence=self.confidence,
        )

    def compute_logit_penalty(self, logits: Tensor) -> Tensor | float:
        """Return a further term (N,) of the weighted penalty, which has no part in the success criterion."""
        return 0.0

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: CarliniWagnerHyperparameters,
    ) -> CarliniWagnerState:
        zeros = ops.zeros_like(batch.epsilon)
        return CarliniWagnerState(
            x=start,
            perturbation=ops.zeros_like(start),
            adam=init_adam(start),
            best_squared_distance=zeros + np.inf,
            weight=zeros + hyperparameters.first_weight,
            weight_lower_bound=zeros,
            weight_upper_bound=zeros + np.inf,
            succeeded_in_round=zeros,
        )

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: CarliniWagnerState,
        keys: Tensor,
        hyperparameters: CarliniWagnerHyperparameters,
    ) -> StepOutput:
        origin = ops.arctanh(_TANH_SCALE * (2 * batch.x - 1))

        def compute_loss(perturbation: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            x = (ops.tanh(origin + perturbation) + 1) / 2
            logits, detector_score = estimator.classifier.predict(x, keys, self.objective.options)
            squared_distance = sum_rows(ops.square(x - batch.x))
            violation = margin(logits, batch.label, batch.target) + hyperparameters.confidence
            # The hinge lies past the tolerance, so that the iterates converge to examples that count.
            penalty = ops.relu(violation + _HINGE_OFFSET)
            if detector_score is not None and self.objective.detector != "ignore":
                penalty = penalty + ops.relu(detector_score + _HINGE_OFFSET)
                violation = ops.maximum(violation, detector_score)
            penalty = penalty + self.compute_logit_penalty(logits)
            return squared_distance + state.weight * penalty, (x, squared_distance, violation)

        gradient, outputs = backend.compute_input_gradient(compute_loss, state.perturbation)
        x, squared_distance, violation = map(ops.stop_gradient, outputs)
        update, adam = update_adam(state.adam, zero_non_finite(gradient), hyperparameters.step_in_round)
        projected_x = estimator.project(x, batch)
        is_adversarial = violation < -MARGIN_TOLERANCE
        is_closer = ops.logical_and(is_adversarial, squared_distance < state.best_squared_distance)
        # Until a row succeeds, its latest iterate is its best.
        is_best = ops.logical_or(is_closer, ops.isinf(state.best_squared_distance))

        continues = hyperparameters.continues_round
        ends_round = continues == 0
        succeeded = ops.logical_or(state.succeeded_in_round > 0, is_adversarial)
        upper_bound = ops.where(
            ops.logical_and(ends_round, succeeded), state.weight, state.weight_upper_bound
        )
        lower_bound = ops.where(
            ops.logical_and(ends_round, ops.logical_not(succeeded)), state.weight, state.weight_lower_bound
        )
        next_weight = ops.where(
            ops.isinf(upper_bound), _WEIGHT_GROWTH * lower_bound, (lower_bound + upper_bound) / 2
        )
        next_state = CarliniWagnerState(
            x=select_rows(is_best, projected_x, state.x),
            # Multiplying by `continues` resets the optimization at the end of a round.
            perturbation=(state.perturbation - hyperparameters.learning_rate * update) * continues,
            adam=AdamState(*(moment * continues for moment in adam)),
            succeeded_in_round=ops.cast(succeeded, "float32") * continues,
            best_squared_distance=ops.where(is_closer, squared_distance, state.best_squared_distance),
            weight=ops.where(ends_round, next_weight, state.weight),
            weight_lower_bound=lower_bound,
            weight_upper_bound=upper_bound,
        )
        is_inside = sum_rows(ops.abs(projected_x - x)) < _PROJECTION_TOLERANCE
        return StepOutput(next_state, projected_x, ops.where(is_inside, violation, _UNKNOWN_MARGIN))


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerL2:
    """Carlini and Wagner's attack for the minimum l2 distance, projected into the threat model.

    Args:
        steps: The number of Adam steps in each round.
        rounds: The number of binary search steps on the weight of the margin.
        learning_rate: Adam's learning rate, in arctanh space.
        first_weight: The weight of the margin in the first round.
        confidence: The logit difference by which an example must be adversarial.
        detector: "ignore", or "penalty" to add a positive detector score to the margin term.
        ignore_defense: Attack the undefended classifier, and transfer the result.
        stop_early: Stop at the first adversarial iterate, which is faster but not the closest.

    Raises:
        ConfigError: A setting is out of range.

    References:
        Carlini and Wagner, 2017, https://arxiv.org/abs/1608.04644.
    """

    steps: int = 200
    rounds: int = 6
    learning_rate: float = 0.01
    first_weight: float = 0.1
    confidence: float = 0.0
    detector: str = "ignore"
    ignore_defense: bool = False
    stop_early: bool = False
    name = "cw"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, rounds=self.rounds)
        # The step validates the other settings.
        self.create_step()

    def create_step(self) -> CarliniWagnerStep:
        """Return the step, whose iterations span all rounds."""
        return CarliniWagnerStep(
            objective=Objective(detector=self.detector),
            steps=self.steps * self.rounds,
            # An example at the decision boundary hardly transfers, so a transfer tries earlier iterates too.
            stops_early=self.stop_early or self.ignore_defense,
            steps_per_round=self.steps,
            learning_rate=self.learning_rate,
            first_weight=self.first_weight,
            confidence=self.confidence,
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        attacked = select_classifier(context, ignore_defense=self.ignore_defense)
        run_minimum_norm_loop(context, self.create_step(), self.name, attacked=attacked)
