"""SPSA: Adam on a gradient that is estimated from finite differences along random directions."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.classifier import Classifier
from ..core.norms import broadcast_rows
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .driver import run_attack_loop
from .objective import AttackBatch, GradientEstimator, Objective, ObjectiveValue
from .optimizers import AdamState, init_adam, update_adam


class SPSAState(NamedTuple):
    x: Tensor
    adam: AdamState


class SPSAHyperparameters(NamedTuple):
    step_index: Tensor
    learning_rate: Tensor
    probe_size: Tensor


@dataclass(frozen=True, kw_only=True)
class SPSAStep(AttackStep[SPSAState, SPSAHyperparameters]):
    """One step of SPSA. See `SPSA` for the fields."""

    learning_rate: float = field(compare=False)
    probe_size: float = field(compare=False)
    gradients_per_sample: ClassVar[int] = 0
    forwards_per_sample: ClassVar[int] = 2

    def get_hyperparameters(self, step_index: int) -> SPSAHyperparameters:
        return SPSAHyperparameters(step_index, self.learning_rate, self.probe_size)

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: SPSAHyperparameters,
    ) -> SPSAState:
        return SPSAState(estimator.sample_random_start(batch, start, scale=1.0), init_adam(start))

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: SPSAState,
        keys: Tensor,
        hyperparameters: SPSAHyperparameters,
    ) -> StepOutput:
        probe_size = hyperparameters.probe_size

        def compute_finite_difference(
            x: Tensor, batch: AttackBatch, keys: Tensor
        ) -> tuple[Tensor, ObjectiveValue]:
            direction = prng.rademacher(prng.fold_in(keys, 0), tuple(x.shape[1:]))

            def evaluate_probe(sign: int) -> ObjectiveValue:
                # Both probes get the same keys, and stay in [0, 1] because a user's code may rely on that.
                probe = ops.clip(x + sign * probe_size * direction, 0.0, 1.0)
                return estimator.evaluate_objective(self.objective, probe, batch, prng.fold_in(keys, 1))

            forward_value = evaluate_probe(1)
            difference = forward_value.margin - evaluate_probe(-1).margin
            return direction * broadcast_rows(difference, x) / (2 * probe_size), forward_value

        gradient, _ = estimator.average_over_samples(
            self.objective, compute_finite_difference, state.x, batch, keys
        )
        update, adam = update_adam(state.adam, gradient, hyperparameters.step_index)
        x = estimator.project(state.x - hyperparameters.learning_rate * update, batch)
        value = estimator.evaluate_objective(self.objective, x, batch, prng.fold_in(keys, -1))
        return StepOutput(SPSAState(x, adam), x, value.margin)


@dataclass(frozen=True, kw_only=True)
class SPSA:
    """Simultaneous perturbation stochastic approximation. It needs scores, but no gradients.

    Args:
        steps: The number of iterations.
        draws: The number of pairs of probes in each step.
        learning_rate: Adam's learning rate, in pixel units.
        probe_size: The linf size of each probe, in pixel units.

    Raises:
        ConfigError: A setting is not above 0.

    References:
        Uesato et al., 2018, https://arxiv.org/abs/1802.05666.
    """

    steps: int = 100
    draws: int = 64
    learning_rate: float = 0.01
    probe_size: float = 0.01
    name = "spsa"

    def __post_init__(self) -> None:
        require_positive(
            steps=self.steps, draws=self.draws, learning_rate=self.learning_rate, probe_size=self.probe_size
        )

    def run(self, context: AttackContext, surrogate_model: Classifier | None = None) -> None:
        """Attack the active images of `context`, querying `surrogate_model` if it is given."""
        step = SPSAStep(
            objective=Objective(eot_samples=self.draws),
            steps=self.steps,
            learning_rate=self.learning_rate,
            probe_size=self.probe_size,
        )
        run_attack_loop(context, step, self.name, surrogate_model=surrogate_model)
