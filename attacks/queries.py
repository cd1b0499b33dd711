"""Queries to the real defense about one image, for the attacks that run on the host."""

from collections.abc import Callable

import numpy as np

from ..core.criteria import is_adversarial
from ..core.keys import KeyStream
from ..core.numerics import MIN_DIVISOR
from ..core.predictor import PredictionBatch
from .context import AttackContext

MAX_VALUES_PER_QUERY = 2**22
"""Attacks pass at most this many pixel values to `predict` at a time, which bounds their memory."""


class ImageQueries:
    """Classifies versions of the image `index` of the shard. Each query gets new random samples.

    Attributes:
        x: The clean image, of shape (H, W, C).
        rng: A generator that depends only on the seed, the image's index and the attack loop.
    """

    def __init__(self, context: AttackContext, index: int, attack_name: str) -> None:
        self.context = context
        self.x = context.shard.x[index]
        self.label = int(context.shard.labels[index])
        self.target = int(context.shard.targets[index])
        self._indices = np.array([index])
        self._attack_name = attack_name
        stream = KeyStream.QUERY_ATTACK.get_substream(context.counter.loop_count)
        self.rng = np.random.default_rng(context.derive_keys(self._indices, stream).view(np.uint32))

    @property
    def max_query_rows(self) -> int:
        """The number of images to pass to `predict` at a time."""
        return max(1, MAX_VALUES_PER_QUERY // self.x.size)

    def predict(self, x: np.ndarray) -> PredictionBatch:
        """Classify `x`, of shape (N, H, W, C), on one sample each."""
        model = self.context.model
        keys = self.rng.integers(-(2**31), 2**31, len(x), np.int32)
        return model.predictor.predict(
            x.astype(np.float32), keys, samples=range(1), batch_size=model.batch_size
        )

    def is_adversarial(self, x: np.ndarray) -> np.ndarray:
        """Return whether each of `x` is accepted and meets the goal, however far it is from the image."""
        labels = np.full(len(x), self.label)
        return is_adversarial(self.predict(x).get_predictions(), labels, np.full(len(x), self.target))[:, 0]

    def compute_norm(self, perturbation: np.ndarray, *, is_dual: bool = False) -> np.ndarray:
        """Return the threat model's norm, or its dual, over the last three axes."""
        order = 2 if self.context.threat.norm == "l2" else 1 if is_dual else np.inf
        return np.linalg.norm(perturbation.reshape(*perturbation.shape[:-3], -1), order, axis=-1)

    def get_steepest_direction(self, gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the direction of norm 1 that ascends `gradient` most, without leaving [0, 1] at `x`."""
        if self.context.threat.norm == "linf":
            return np.sign(gradient)
        gradient = np.where(np.where(gradient > 0, x >= 1, x <= 0), 0, gradient)
        return gradient / (np.linalg.norm(gradient) + MIN_DIVISOR)

    def project(self, x_adv: np.ndarray) -> np.ndarray:
        """Project one image into the threat model."""
        epsilon = self.context.epsilon
        perturbation = x_adv.clip(0, 1) - self.x.astype(np.float64)
        if self.context.threat.norm == "linf":
            perturbation = perturbation.clip(-epsilon, epsilon)
        else:
            perturbation *= min(1, epsilon / (np.linalg.norm(perturbation) + MIN_DIVISOR))
        return (self.x + perturbation).clip(0, 1).astype(np.float32)

    def submit(self, x_adv: np.ndarray) -> bool:
        """Submit the projection of `x_adv` as one step, and return whether the image is now adversarial."""
        self.context.counter.steps[self._indices] += 1
        tracker = self.context.tracker
        tracker.submit_candidates(self._indices, self.project(x_adv)[None], self._attack_name)
        return bool(tracker.is_adversarial[self._indices].all())


def attack_each_image(
    context: AttackContext,
    attack_name: str,
    attack_image: Callable[[ImageQueries], None],
    indices: np.ndarray | None = None,
) -> None:
    """Call `attack_image` for each of `indices`, which are by default the active images."""
    context.counter.loop_count += 1
    if indices is None:
        indices = context.tracker.get_active_indices()
    for position, index in enumerate(indices):
        attack_image(ImageQueries(context, index, attack_name))
        context.report_progress((position + 1) / len(indices))
