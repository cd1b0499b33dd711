"""Iterative FGSM, the test of several defenses: signed steps that never query the real defense."""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, Protocol, runtime_checkable

from keras import ops, tree

from ..core.backend import Tensor
from ..core.backend.active import backend
from ..core.classifier import Classifier, average_repeats, repeat_rows
from ..core.errors import ConfigError
from ..core.norms import broadcast_rows
from ..core.stage import find_stage
from .base import AttackStep, ImageState, StepOutput, require_positive
from .context import AttackContext
from .diagnostics.gradient_sources import select_classifier
from .driver import run_attack_loop
from .objective import AttackBatch, GradientEstimator, Objective, ObjectiveValue, zero_non_finite


@runtime_checkable
class PatternEnsemble(Protocol):
    """A stochastic stage with a small fixed set of representative transformations."""

    pattern_count: int

    def apply_patterns(self, x: Tensor) -> Tensor:
        """Return `pattern_count` transformations of each image, in the order of `repeat_rows`."""
        ...


def _find_patterns(classifier: Classifier) -> tuple[PatternEnsemble, Classifier]:
    if found := find_stage(classifier, PatternEnsemble):
        return found
    raise ConfigError(
        "attack.fixed_patterns=true needs a defense with fixed patterns, such as randomization. "
        "For another stochastic defense, try attack=pgd attack.fixed_draws=true."
    )


class IterativeFGSMHyperparameters(NamedTuple):
    step_size: Tensor


@dataclass(frozen=True, kw_only=True)
class IterativeFGSMStep(AttackStep[ImageState, IterativeFGSMHyperparameters]):
    """One step along the sign of the gradient, under either norm. See `IterativeFGSM` for the fields."""

    step_size: float = field(compare=False)
    fixed_patterns: bool

    def get_hyperparameters(self, step_index: int) -> IterativeFGSMHyperparameters:
        return IterativeFGSMHyperparameters(step_size=self.step_size)

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: IterativeFGSMHyperparameters,
    ) -> ImageState:
        return ImageState(start)

    def _estimate_pattern_gradient(
        self, classifier: Classifier, x: Tensor, batch: AttackBatch
    ) -> tuple[Tensor, ObjectiveValue]:
        stage, network = _find_patterns(classifier)
        repeated_batch = tree.map_structure(lambda tensor: repeat_rows(tensor, stage.pattern_count), batch)

        def compute_loss(x: Tensor) -> tuple[Tensor, ObjectiveValue]:
            prediction = network.predict(stage.apply_patterns(x), repeated_batch.key, self.objective.options)
            values = self.objective.evaluate(prediction, repeated_batch)
            value = ObjectiveValue(*(average_repeats(tensor, stage.pattern_count) for tensor in values))
            return value.loss, value

        gradient, value = backend.compute_input_gradient(compute_loss, x)
        return zero_non_finite(gradient), value

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: ImageState,
        keys: Tensor,
        hyperparameters: IterativeFGSMHyperparameters,
    ) -> StepOutput:
        x = state.x
        if self.fixed_patterns:
            gradient, value = self._estimate_pattern_gradient(estimator.classifier, x, batch)
        else:
            gradient, value = estimator.estimate_gradient(self.objective, x, batch, keys)
        sign_norm = 1.0 if estimator.ball.norm == "linf" else prod(x.shape[1:]) ** 0.5
        step_length = hyperparameters.step_size * broadcast_rows(batch.epsilon, x) / sign_norm
        next_x = estimator.project(x - step_length * ops.sign(gradient), batch)
        return StepOutput(ImageState(next_x), x, value.margin)


@dataclass(frozen=True, kw_only=True)
class IterativeFGSM:
    """Signed steps on cross-entropy from the clean image, against the classifier without its defense.

    Only the last iterate is submitted. Under l2, each sign vector is scaled to the step size.

    Args:
        steps: The number of iterations.
        step_size: The norm of a step, as a fraction of epsilon.
        fixed_patterns: Average the loss over the fixed transformations of a `PatternEnsemble`, instead of
            removing the defense.

    Raises:
        ConfigError: A setting is out of range; or, from `run`, `fixed_patterns` is set and no stage has any.

    References:
        Kurakin, Goodfellow and Bengio, 2017, https://arxiv.org/abs/1607.02533.
        Fixed patterns: Xie et al., 2018, https://openreview.net/forum?id=Sk9yuql0Z.
    """

    steps: int = 10
    step_size: float = 0.25
    fixed_patterns: bool = False
    name = "ifgsm"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, step_size=self.step_size)

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        attacked = select_classifier(context, ignore_defense=not self.fixed_patterns)
        sample_count = _find_patterns(attacked)[0].pattern_count if self.fixed_patterns else 1
        step = IterativeFGSMStep(
            objective=Objective(loss="cross_entropy", eot_samples=sample_count),
            steps=self.steps,
            stops_early=False,
            step_size=self.step_size,
            fixed_patterns=self.fixed_patterns,
        )
        run_attack_loop(context, step, self.name, surrogate_model=attacked)
