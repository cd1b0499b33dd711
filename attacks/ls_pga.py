"""Logit-space projected gradient ascent: an optimization over the quantization level of each value."""

from dataclasses import dataclass, field
from typing import NamedTuple

from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import backend
from ..core.classifier import Classifier
from ..core.errors import ConfigError, require
from ..core.norms import broadcast_rows
from ..core.stage import Quantizer, find_stage
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .driver import run_attack_loop
from .objective import INIT_KEY_INDEX, AttackBatch, GradientEstimator, Objective

_MASKED_LOGIT = -1e9


def _find_quantizer(classifier: Classifier) -> tuple[Quantizer, Classifier]:
    if found := find_stage(classifier, Quantizer):
        return found
    raise ConfigError(
        "attack=ls_pga needs a defense that encodes levels, such as thermometer. Try attack=bpda."
    )


def _get_level_mask(quantizer: Quantizer, batch: AttackBatch) -> Tensor:
    """Logits that are 0 for the levels within epsilon of each value, and exclude the other levels."""
    epsilon = broadcast_rows(batch.epsilon, batch.x)
    levels = ops.arange(quantizer.levels, dtype="float32")
    lowest = quantizer.quantize(ops.clip(batch.x - epsilon, 0.0, 1.0))[..., None]
    highest = quantizer.quantize(ops.clip(batch.x + epsilon, 0.0, 1.0))[..., None]
    return ops.where(ops.logical_and(lowest <= levels, levels <= highest), 0.0, _MASKED_LOGIT)


class LSPGAState(NamedTuple):
    x: Tensor
    level_logits: Tensor


class LSPGAHyperparameters(NamedTuple):
    step_size: Tensor
    temperature: Tensor


@dataclass(frozen=True, kw_only=True)
class LSPGAStep(AttackStep[LSPGAState, LSPGAHyperparameters]):
    """One step on the logits of a softmax over levels. See `LSPGA` for the fields."""

    step_size: float = field(compare=False)
    annealing_factor: float = field(compare=False)
    signed: bool = True
    random_start: bool = False

    def get_hyperparameters(self, step_index: int) -> LSPGAHyperparameters:
        return LSPGAHyperparameters(step_size=self.step_size, temperature=self.annealing_factor**-step_index)

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: LSPGAHyperparameters,
    ) -> LSPGAState:
        quantizer, _ = _find_quantizer(estimator.classifier)
        level_logits = _get_level_mask(quantizer, batch)
        if self.random_start:
            shape = (*batch.x.shape[1:], quantizer.levels)
            level_logits = level_logits + prng.normal(prng.fold_in(batch.key, INIT_KEY_INDEX), shape)
        return LSPGAState(start, level_logits)

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: LSPGAState,
        keys: Tensor,
        hyperparameters: LSPGAHyperparameters,
    ) -> StepOutput:
        quantizer, network = _find_quantizer(estimator.classifier)

        def compute_loss(level_logits: Tensor) -> tuple[Tensor, Tensor]:
            encoding = quantizer.encode_probabilities(ops.softmax(level_logits / hyperparameters.temperature))
            prediction = network.predict(encoding, prng.fold_in(keys, 0), self.objective.options)
            value = self.objective.evaluate(prediction, batch)
            return value.loss, value.margin

        gradient, margin = backend.compute_input_gradient(compute_loss, state.level_logits)
        direction = ops.sign(gradient) if self.signed else gradient
        level_logits = state.level_logits - hyperparameters.step_size * direction
        levels = ops.cast(ops.argmax(level_logits, axis=-1), "float32")
        x = estimator.project(quantizer.get_level_center(levels), batch)
        return StepOutput(LSPGAState(x, level_logits), x, margin)


@dataclass(frozen=True, kw_only=True)
class LSPGA:
    """Logit-space projected gradient ascent, for thermometer encoding under linf.

    Args:
        name: The name stored with the examples that it finds.
        steps: The number of iterations.
        step_size: The step on the logits of the levels.
        annealing_factor: The softmax temperature is divided by this after each step.
        signed: Step along the sign of the gradient. If false, step along the gradient itself.
        random_start: Start from standard normal logits. If false, start from zeros.

    Raises:
        ConfigError: A setting is out of range; or, from `run`, the norm is l2 or no stage is a `Quantizer`.

    References:
        Buckman et al., 2018, https://openreview.net/forum?id=S18Su--CW.
    """

    name: str = "ls_pga"
    steps: int = 7
    step_size: float = 0.01
    annealing_factor: float = 1.2
    signed: bool = True
    random_start: bool = False

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, step_size=self.step_size, annealing_factor=self.annealing_factor)

    def create_step(self) -> LSPGAStep:
        """Return the step."""
        # The margin of a relaxed encoding says little about the discrete one, so no image stops early.
        return LSPGAStep(
            objective=Objective(loss="cross_entropy"),
            steps=self.steps,
            stops_early=False,
            step_size=self.step_size,
            annealing_factor=self.annealing_factor,
            signed=self.signed,
            random_start=self.random_start,
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        require(context.threat.norm == "linf", "attack=ls_pga is an linf attack. For l2, try attack=bpda.")
        _find_quantizer(context.model.classifier)
        run_attack_loop(context, self.create_step(), self.name)
