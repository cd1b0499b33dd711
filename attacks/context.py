"""Everything that an attack on one shard needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..core.keys import derive_image_keys
from ..core.threat import Threat
from .quantization import get_grid_epsilon
from .shard import Shard
from .target_model import TargetModel
from .tracker import BestExampleTracker


@dataclass
class QueryCounter:
    """The cost of the attack loops on one shard. The predictor counts its own passes.

    Attributes:
        steps: The number of iterations spent on each image.
        gradient_calls: Image passes with a gradient.
        forward_calls: Image passes without one.
        loop_count: The number of loops started, which selects the key stream of the next.
    """

    steps: np.ndarray
    gradient_calls: int = 0
    forward_calls: int = 0
    loop_count: int = 0


@dataclass
class Assessment:
    """Whether the failure of an attack on an image is evidence of robustness. Only `auto` assesses that.

    Attributes:
        is_unverified: For each image, whether the attack failed without evidence that it works.
            It is None if the attack makes no assessment.
        reason: Why images are unverified, and what to try.
    """

    is_unverified: np.ndarray | None = None
    reason: str = ""


def limit_threat(threat: Threat, max_radius: float) -> Threat:
    """Return `threat` with an epsilon of at most `max_radius`."""
    return threat if threat.epsilon <= max_radius else Threat(threat.norm, max_radius, threat.targeted)


def _ignore_progress(fraction: float) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class AttackContext:
    """The inputs of an attack, and the tracker, counter and assessment that receive its results.

    Attributes:
        max_radius: Restricts the attack to a smaller ball than that of `threat`, whose gradient
            diagnostics still apply. A robustness curve attacks at several radii in this way.
    """

    model: TargetModel
    threat: Threat
    shard: Shard
    seed: int
    quantize: bool
    tracker: BestExampleTracker
    counter: QueryCounter
    assessment: Assessment = field(default_factory=Assessment)
    report_progress: Callable[[float], None]
    max_radius: float = math.inf

    @classmethod
    def create(
        cls,
        model: TargetModel,
        threat: Threat,
        shard: Shard,
        *,
        seed: int,
        quantize: bool = False,
        report_progress: Callable[[float], None] = _ignore_progress,
    ) -> "AttackContext":
        """Return a context with a new tracker and counter. `report_progress` gets fractions from 0 to 1."""
        return cls(
            model=model,
            threat=threat,
            shard=shard,
            seed=seed,
            tracker=BestExampleTracker(model, threat, shard, seed=seed, quantize=quantize),
            quantize=quantize,
            counter=QueryCounter(steps=np.zeros(len(shard.x), np.int32)),
            report_progress=report_progress,
        )

    @property
    def is_stochastic(self) -> bool:
        """Whether the defended classifier is stochastic."""
        return self.model.classifier.properties.is_stochastic

    @property
    def epsilon(self) -> float:
        """The bound from which attacks derive their step sizes. It never exceeds the range of the images."""
        threat = limit_threat(self.threat, self.max_radius)
        epsilon = threat.get_effective_epsilon(self.shard.x.shape[1:])
        return min(epsilon, float(get_grid_epsilon(threat))) if self.quantize else epsilon

    @property
    def epsilon_per_value(self) -> float:
        """The magnitude of each value of a perturbation of norm `epsilon` whose magnitudes are all equal."""
        return self.epsilon if self.threat.norm == "linf" else self.epsilon / math.sqrt(self.shard.x[0].size)

    def derive_keys(self, indices: np.ndarray, stream: str, attempts: np.ndarray | int = 0) -> np.ndarray:
        """Return the PRNG keys of the images `indices` of the shard."""
        return derive_image_keys(self.seed, self.shard.index[indices], stream, attempts)
