"""A decision-based attack: it estimates the normal of the decision boundary from labels alone."""

import math
from dataclasses import dataclass

import numpy as np

from .base import require_positive
from .context import AttackContext
from .queries import ImageQueries, attack_each_image

_MAX_START_IMAGES = 128
_NOISE_START_COUNT = 16
_START_CANDIDATE_COUNT = 8
_BISECTION_STEPS = 14
_RAY_SCALES = np.geomspace(0.25, 4, 17)
"""The distances at which a ray is tested, as multiples of the current distance."""
_QUERY_GROWTH = 1.15
"""Later estimates are nearer to the final boundary point, so they get more queries."""
_PROBES_PER_QUERY = 100
_PROBE_NORM_FRACTION = 0.3
_SATURATED_SCALE_STEP = 0.05
_NORMAL_DECAY = 0.8


def _bisect_segments(queries: ImageQueries, ends: np.ndarray) -> np.ndarray:
    """An adversarial point near the boundary, between the clean image and each of the adversarial `ends`."""
    starts = np.broadcast_to(queries.x, ends.shape)
    for _ in range(_BISECTION_STEPS):
        middles = (starts + ends) / 2
        is_adversarial = queries.is_adversarial(middles.clip(0, 1))[:, None, None, None]
        starts = np.where(is_adversarial, starts, middles)
        ends = np.where(is_adversarial, middles, ends)
    return ends.clip(0, 1)


def _find_start(queries: ImageQueries) -> np.ndarray | None:
    """The nearest boundary point toward other images of the shard and toward noise."""
    other_images = queries.context.shard.x[: min(_MAX_START_IMAGES, queries.max_query_rows)]
    noise = queries.rng.integers(2, size=(_NOISE_START_COUNT, *queries.x.shape))
    candidates = np.concatenate([other_images, noise], dtype=np.float32)
    candidates = candidates[queries.is_adversarial(candidates)]
    if not len(candidates):
        return None
    nearest = np.argsort(queries.compute_norm(candidates - queries.x))[:_START_CANDIDATE_COUNT]
    points = _bisect_segments(queries, candidates[nearest])
    return points[queries.compute_norm(points - queries.x).argmin()]


def _estimate_normal(queries: ImageQueries, point: np.ndarray, query_count: int) -> np.ndarray:
    """A vector that points to the adversarial side at `point`, with a norm proportional to `query_count`."""
    perturbation = point - queries.x
    deviation = _PROBE_NORM_FRACTION * np.linalg.norm(perturbation) / math.sqrt(point.size)
    # A change of the scale by this much moves the probes by about one standard deviation.
    scale_step = _PROBE_NORM_FRACTION / math.sqrt(point.size)
    probe_count = max(2, min(_PROBES_PER_QUERY, queries.max_query_rows))
    scale = 1.0
    normal = np.zeros(point.shape)
    for _ in range(math.ceil(query_count / probe_count)):
        noise = queries.rng.standard_normal((probe_count, *point.shape), np.float32)
        signs = (
            2.0 * queries.is_adversarial((queries.x + scale * perturbation + deviation * noise).clip(0, 1))
            - 1
        )
        normal += np.tensordot(signs - signs.mean(), noise, axes=1)
        # Clipping and curvature move the probes off the boundary, where their labels would all agree.
        imbalance = signs.mean()
        scale -= _SATURATED_SCALE_STEP * imbalance if abs(imbalance) == 1 else 2 * scale_step * imbalance
    return normal


def _search_ray(queries: ImageQueries, direction: np.ndarray, distance: float) -> np.ndarray | None:
    """The first boundary point along `direction` from the clean image."""
    points = (queries.x + distance * _RAY_SCALES[:, None, None, None] * direction).astype(np.float32)
    points = points[queries.is_adversarial(points.clip(0, 1))]
    return _bisect_segments(queries, points[:1])[0] if len(points) else None


@dataclass(frozen=True, kw_only=True)
class GeoDA:
    """The geometric decision-based attack. It needs only the predicted label, or a detector's rejection.

    Each iteration estimates the normal of the decision boundary from random probes around a boundary point,
    and moves that point to where the steepest ray from the clean image crosses the boundary.

    Args:
        steps: The number of iterations.
        queries: The total number of probes for each image.

    Raises:
        ConfigError: A setting is below 1.

    References:
        Rahmati et al., 2020, https://arxiv.org/abs/2003.06468.
    """

    steps: int = 12
    queries: int = 10_000
    name = "geoda"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, queries=self.queries)

    def run(self, context: AttackContext, indices: np.ndarray | None = None) -> None:
        """Attack the images `indices` of `context`, which are by default the active ones."""
        attack_each_image(context, self.name, self._attack_image, indices)

    def _attack_image(self, queries: ImageQueries) -> None:
        point = _find_start(queries)
        if point is None or queries.submit(point):
            return
        weights = _QUERY_GROWTH ** np.arange(self.steps)
        normal = np.zeros(point.shape)
        for query_count in np.ceil(self.queries * weights / weights.sum()).astype(int):
            normal = _NORMAL_DECAY * normal + _estimate_normal(queries, point, query_count)
            direction = queries.get_steepest_direction(normal, queries.x)
            if queries.submit(queries.x + queries.context.epsilon * direction):
                return
            next_point = _search_ray(queries, direction, float(queries.compute_norm(point - queries.x)))
            if next_point is not None:
                point = next_point
                if queries.submit(point):
                    return
