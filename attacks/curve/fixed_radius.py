"""Runs `auto` at single radii, on the images whose closest example so far lies outside the radius."""

import math
from dataclasses import replace

import numpy as np

from ...core.threat import Threat
from ..auto import AdaptiveAttack
from ..context import AttackContext, limit_threat
from ..shard import Shard
from ..tracker import CLEAN, MAX_FAILURE_RATE
from .boundary_search import BoundarySearch
from .closest_tracker import CurveContext
from .intermediate import IntermediateExamples
from .line_search import shrink_examples

RADIUS_COUNT = 8
"""The radii are the multiples of this fraction of epsilon, and of the scale of the distances."""
_SCALE_TO_MEDIAN_RATIO = 1.5
_MAX_SCALE_HALVINGS = 12
_PILOT_RADIUS_FRACTION = 0.99
_PILOT_IMAGE_FRACTION = 0.04
_MIN_PILOT_IMAGES = 12
_RADIUS_TOLERANCE = 1e-5
"""An example at a radius can exceed it by this fraction through rounding."""


class FixedRadiusAttacks:
    """Attacks one shard at several radii, and records the examples, costs and assessments in `context`.

    Args:
        context: The shard and the model.
        attack: The attack to run at each radius.
        search: Refines the examples of `attack`. It is None if the defense is stochastic or has no gradient.
    """

    def __init__(self, context: CurveContext, attack: AdaptiveAttack, search: BoundarySearch | None) -> None:
        self.intermediate_examples = IntermediateExamples(context)
        self.is_unverified = np.zeros(len(context.shard.x), bool)
        self._context = context
        self._attack = attack
        self._search = search
        self._robust_radius = np.zeros(len(context.shard.x))
        """The largest radius at which each image was robust on every sample."""

    def attack_at_epsilon(self) -> None:
        """Attack the images without an example, as `task=evaluate` does."""
        self._attack_images(self._context.threat.epsilon, self._select_images(math.inf))

    def attack_below_median(self) -> None:
        """Attack the images just above the median distance, at a radius just below it."""
        distances = self._context.tracker.distance
        found_distances = distances[np.isfinite(distances) & (distances > 0)]
        if not len(found_distances):
            return
        radius = _PILOT_RADIUS_FRACTION * float(np.quantile(found_distances, 0.5, method="lower"))
        indices = self._select_images(radius)
        count = max(_MIN_PILOT_IMAGES, math.ceil(_PILOT_IMAGE_FRACTION * len(distances)))
        self._attack_images(radius, indices[np.argsort(distances[indices], kind="stable")[:count]])

    def attack_at_all_radii(self) -> None:
        """Attack each image at descending radii below its distance, until it is robust."""
        scale = self._context.threat.epsilon
        visited_radii = {scale}
        while True:
            scales = (scale, min(scale, self._get_distance_scale()))
            radii = {end * count / RADIUS_COUNT for end in scales for count in range(1, RADIUS_COUNT + 1)}
            if radii <= visited_radii:
                return
            for radius in sorted(radii - visited_radii, reverse=True):
                self._attack_images(radius, self._select_images(radius))
            visited_radii |= radii
            scale = min(scales)

    def _select_images(self, radius: float) -> np.ndarray:
        is_outside = self._context.tracker.distance >= radius * (1 + _RADIUS_TOLERANCE)
        return np.flatnonzero(is_outside & (self._robust_radius < radius))

    def _get_distance_scale(self) -> float:
        """Epsilon, halved for as long as it stays well above the median of the distances that are not 0."""
        distances = self._context.tracker.distance
        epsilon = self._context.threat.epsilon
        min_scale = (
            _SCALE_TO_MEDIAN_RATIO * np.median(distances[distances > 0]) if distances.any() else epsilon
        )
        scales = [epsilon / 2**halvings for halvings in range(_MAX_SCALE_HALVINGS)]
        return min((scale for scale in scales if scale >= min_scale), default=epsilon)

    def _create_context(self, radius: float, indices: np.ndarray) -> AttackContext:
        parent = self._context
        shard = parent.shard
        context = AttackContext.create(
            parent.model,
            limit_threat(parent.threat, radius),
            Shard(shard.index[indices], shard.x[indices], shard.labels[indices], shard.targets[indices]),
            seed=parent.seed,
            quantize=parent.quantize,
            report_progress=parent.report_progress,
        )
        return replace(context, threat=self._get_diagnostics_threat(radius), max_radius=radius)

    def _get_diagnostics_threat(self, radius: float) -> Threat:
        """Radii share diagnostics, and so compiled functions, unless epsilon is far above the distances."""
        threat = self._context.threat
        scale = self._get_distance_scale()
        return limit_threat(threat, scale) if radius <= scale < threat.epsilon / 2 else threat

    def _attack_images(self, radius: float, indices: np.ndarray) -> None:
        parent = self._context
        if not len(indices):
            return
        context = self._create_context(radius, indices)
        if context.epsilon == 0:
            # No other 8-bit image lies within the radius.
            return
        self._attack.run(context)
        self._record_cost_and_assessment(context, indices)

        tracker = context.tracker
        is_success = tracker.is_adversarial
        # An image that is robust at epsilon keeps the strongest attempt, as in `task=evaluate`.
        is_kept = is_success | (radius == parent.threat.epsilon)
        parent.tracker.copy_examples(indices, tracker, rows=np.flatnonzero(is_kept))
        is_robust = ~is_success
        if parent.is_stochastic:
            rows = np.flatnonzero(~is_success & (tracker.found_by != CLEAN))
            self.intermediate_examples.add(indices[rows], tracker.x_adv[rows], tracker.failure_rate[rows])
            is_robust &= tracker.failure_rate >= MAX_FAILURE_RATE
        self._robust_radius[indices[is_robust]] = radius
        shrink_examples(parent, indices[is_success])
        if self._search and is_success.any():
            self._search.refine(indices[is_success])

    def _record_cost_and_assessment(self, context: AttackContext, indices: np.ndarray) -> None:
        counter = self._context.counter
        counter.gradient_calls += context.counter.gradient_calls
        counter.forward_calls += context.counter.forward_calls
        counter.steps[indices] += context.counter.steps
        assessment = context.assessment
        if assessment.is_unverified is not None and assessment.is_unverified.any():
            self.is_unverified[indices[assessment.is_unverified]] = True
            self._context.assessment.reason = assessment.reason
