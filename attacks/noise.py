"""Random search. If it succeeds where a gradient attack fails, the gradients are masked."""

from dataclasses import dataclass
from typing import ClassVar

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.norms import broadcast_rows
from .base import AttackStep, ImageState, StepOutput, require_positive
from .context import AttackContext
from .driver import run_attack_loop
from .objective import AttackBatch, GradientEstimator, Objective


@dataclass(frozen=True, kw_only=True)
class RandomNoiseStep(AttackStep[ImageState, tuple[()]]):
    """Evaluates one random point on the boundary of the threat model."""

    gradients_per_sample: ClassVar[int] = 0
    forwards_per_sample: ClassVar[int] = 1

    def init(
        self, estimator: GradientEstimator, batch: AttackBatch, start: Tensor, hyperparameters: tuple[()]
    ) -> ImageState:
        return ImageState(start)

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: ImageState,
        keys: Tensor,
        hyperparameters: tuple[()],
    ) -> StepOutput:
        direction = estimator.ball.sample_boundary(prng.fold_in(keys, 0), tuple(batch.x.shape[1:]))
        x = estimator.project(batch.x + broadcast_rows(batch.epsilon, batch.x) * direction, batch)
        value = estimator.evaluate_objective(self.objective, x, batch, prng.fold_in(keys, 1))
        return StepOutput(ImageState(x), x, value.margin)


@dataclass(frozen=True, kw_only=True)
class RandomNoiseAttack:
    """Tries random perturbations of norm epsilon.

    Args:
        steps: The number of perturbations for each image.

    Raises:
        ConfigError: `steps` is below 1.

    References:
        Athalye, Carlini and Wagner, 2018, section 3.1, https://arxiv.org/abs/1802.00420.
    """

    steps: int = 100
    name = "noise"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        run_attack_loop(context, RandomNoiseStep(objective=Objective(), steps=self.steps), self.name)
