"""The examples that lower the accuracy before an image's closest adversarial example is reached.

Under a stochastic defense they succeed on some samples. In a targeted attack they reach another wrong class.
"""

from dataclasses import replace

import numpy as np

from ...core.criteria import UNTARGETED
from ...core.keys import KeyStream
from ..quantization import round_to_grid
from ..success import MARGIN_TOLERANCE, SELECTION_SAMPLES, MarginSampler
from ..tracker import MAX_FAILURE_RATE
from .closest_tracker import CurveContext
from .line_search import find_smallest_scale, scale_perturbations

STOCHASTIC_EXAMPLE_COUNT = 8
"""The number of intermediate examples that are kept for each image under a stochastic defense."""
_MIN_SUCCESS_FRACTION = 0.8
"""High enough that the example usually succeeds on most scoring samples too."""


class IntermediateExamples:
    """Collects the intermediate examples of one shard."""

    def __init__(self, context: CurveContext) -> None:
        self._context = context
        self._examples: list[list[np.ndarray]] = [[] for _ in context.shard.x]
        self._mostly_adversarial: dict[int, np.ndarray] = {}

    def add(self, indices: np.ndarray, x: np.ndarray, failure_rates: np.ndarray) -> None:
        """Keep `x`, whose failure rates are those of `BestExampleTracker`."""
        for index, image, failure_rate in zip(indices, x, failure_rates, strict=True):
            self._examples[index].append(image)
            if failure_rate <= MAX_FAILURE_RATE * (1 - _MIN_SUCCESS_FRACTION):
                self._mostly_adversarial[index] = image

    def finish(self) -> np.ndarray:
        """Return the examples, of shape (N, K, H, W, C), padded with the clean image.

        K is 0 for an untargeted attack on a deterministic defense. Each example is closer than `x_adv`.
        """
        context = self._context
        shard = context.shard
        if context.is_stochastic:
            self._add_scaled_examples(shard.targets)
        if context.threat.targeted:
            self._add_scaled_examples(np.full_like(shard.targets, UNTARGETED))
        count = STOCHASTIC_EXAMPLE_COUNT if context.is_stochastic else int(context.threat.targeted)
        examples = np.repeat(shard.x[:, None], count, axis=1)
        max_distances = context.threat.compute_distance(shard.x, context.tracker.x_adv)
        for index, images in enumerate(self._examples):
            distances = context.threat.compute_distance(shard.x[[index] * len(images)], np.array(images))
            order = np.argsort(distances, kind="stable")
            order = order[distances[order] < max_distances[index]]
            if len(order) > count:
                order = order[np.linspace(0, len(order) - 1, count).round().astype(int)]
            for position, image_position in enumerate(order):
                examples[index, position] = images[image_position]
        return examples

    def _add_scaled_examples(self, targets: np.ndarray) -> None:
        """Add the smallest multiple of each perturbation that reaches `targets` on most samples."""
        context = self._context
        shard = context.shard
        sampler = MarginSampler(context.model, replace(shard, targets=targets), context.seed)
        samples = range(SELECTION_SAMPLES if context.is_stochastic else 1)

        def round_examples(indices: np.ndarray, x: np.ndarray) -> np.ndarray:
            return round_to_grid(x, shard.x[indices], context.threat) if context.quantize else x

        def measure_violations(indices: np.ndarray, x: np.ndarray) -> np.ndarray:
            _, margins = sampler.sample_margins(
                indices, round_examples(indices, x), stream=KeyStream.MARGIN_MEASUREMENT, samples=samples
            )
            return np.where((margins < -MARGIN_TOLERANCE).mean(axis=1) >= _MIN_SUCCESS_FRACTION, -1.0, 1.0)

        x_adv = context.tracker.x_adv.copy()
        for index, image in self._mostly_adversarial.items():
            x_adv[index] = image
        indices = np.flatnonzero((x_adv != shard.x).any(axis=(1, 2, 3)))
        if len(indices):
            indices = indices[measure_violations(indices, x_adv[indices]) < 0]
        if len(indices):
            factors = find_smallest_scale(context, indices, x_adv[indices], measure_violations)
            scaled = round_examples(indices, scale_perturbations(shard.x[indices], x_adv[indices], factors))
            for index, image in zip(indices, scaled, strict=True):
                self._examples[index].append(image)
