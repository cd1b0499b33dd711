"""The interfaces of an attack: `Attack` chooses what to run, and `AttackStep` is one iteration."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from ..core.backend import Tensor
from ..core.errors import require
from .objective import AttackBatch, GradientEstimator, Objective

if TYPE_CHECKING:
    from .context import AttackContext

StateT = TypeVar("StateT")
HyperparametersT = TypeVar("HyperparametersT")


class Attack(Protocol):
    """Proposes adversarial examples. It never produces a reported prediction."""

    def run(self, context: "AttackContext") -> None:
        """Attack the images of `context.shard`, and submit the results to `context.tracker`."""
        ...


class ImageState(NamedTuple):
    """The state of a step that needs only the current image."""

    x: Tensor


class StepOutput(NamedTuple):
    """The result of `AttackStep.step`."""

    state: Any
    """The next state."""
    x: Tensor
    """The image that this step evaluated. It lies inside the threat model."""
    margin: Tensor
    """The margin of `x`, of shape (N,)."""


def require_positive(**settings: float) -> None:
    """Raise `ConfigError` for the first of the attack's `settings` that is not above 0."""
    for name, value in settings.items():
        remedy = "1 or more" if isinstance(value, int) else "above 0"
        require(value > 0, f"attack.{name}={value} must be {remedy}.")


@dataclass(frozen=True, kw_only=True)
class AttackStep(ABC, Generic[StateT, HyperparametersT]):
    """One iteration of an attack, as pure functions of tensors that the driver compiles and batches.

    The state is a `NamedTuple` of tensors with one row for each row of the batch. Its field `x` is always
    an image inside the threat model, and the last `x` is submitted as a candidate.

    Equal instances reuse one compiled function. So `init` and `step` must not read a field that has
    `compare=False`: pass its value through `get_hyperparameters`.

    Attributes:
        objective: The loss, and how its gradient is estimated.
        steps: The number of iterations.
        stops_early: Drop each image as soon as it is adversarial.
        evaluates_last_iterate: Follow the last step with a forward pass, so that its result has a margin.
    """

    objective: Objective
    steps: int = field(compare=False)
    stops_early: bool = field(default=True, compare=False)
    evaluates_last_iterate: bool = field(default=False, compare=False)
    gradients_per_sample: ClassVar[int] = 1
    forwards_per_sample: ClassVar[int] = 0

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)

    @property
    def uses_keys(self) -> bool:
        """Whether `step` samples random numbers, apart from those of a stochastic classifier."""
        return True

    def count_proposals(self) -> int:
        """Return how many images a step evaluates side by side for each row."""
        return 1

    def get_variant(self, step_index: int) -> Self:
        """Return the step to run from `step_index` on. Its state must have the same structure."""
        return self

    def get_hyperparameters(self, step_index: int) -> Any:
        """Return a `NamedTuple` of numbers, which `step` gets as float32 tensors. `init` gets step 0's."""
        return ()

    @abstractmethod
    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: HyperparametersT,
    ) -> StateT:
        """Return the initial state, given the images to `start` from."""

    @abstractmethod
    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: StateT,
        keys: Tensor,
        hyperparameters: HyperparametersT,
    ) -> StepOutput:
        """Run one iteration. `keys` are new for each row and iteration, if anything uses them."""
