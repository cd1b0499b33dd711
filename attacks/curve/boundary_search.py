"""Finds close examples of a deterministic defense, by successive halving over (image, class) candidates."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...core.device_rows import DeviceRows
from ..diagnostics.gradient_sources import GradientSource
from ..driver import SearchResult, run_attack_loop, select_best_per_image
from ..objective import Objective
from .boundary_step import MAX_RELATIVE_ESTIMATE, BoundaryStep
from .closest_tracker import CurveContext
from .line_search import extend_examples, shrink_examples

ATTACK_NAME = "curve"


class SearchPhase(NamedTuple):
    """One run of `BoundaryStep`. `steps` holds for effort 1.

    A candidate takes part if its estimated distance is at most `min_ratio` times the smallest estimate of
    its image, or a larger ratio if the previous phase changed the estimates greatly.
    """

    steps: int
    step_size: float
    final_step_size: float
    momentum: float
    min_ratio: float = 1.0


LINEARIZE = SearchPhase(steps=1, step_size=1.0, final_step_size=1.0, momentum=0.0)
"""One gradient at the clean image. It gives the exact distance to each class of a linear model."""
PHASES = {
    "linf": (
        SearchPhase(steps=3, step_size=2.0, final_step_size=1.0, momentum=0.3, min_ratio=1.5),
        SearchPhase(steps=4, step_size=1.5, final_step_size=0.3, momentum=0.7, min_ratio=1.1),
        SearchPhase(steps=16, step_size=1.2, final_step_size=0.03, momentum=0.8, min_ratio=1.015),
    ),
    "l2": (
        SearchPhase(steps=3, step_size=2.0, final_step_size=1.0, momentum=0.3, min_ratio=1.35),
        SearchPhase(steps=4, step_size=2.0, final_step_size=0.3, momentum=0.5, min_ratio=1.08),
        SearchPhase(steps=10, step_size=1.5, final_step_size=0.03, momentum=0.5, min_ratio=1.01),
    ),
}
RESTART = SearchPhase(steps=30, step_size=0.5, final_step_size=0.01, momentum=0.7, min_ratio=1.01)
TARGETED_RESTART = SearchPhase(steps=50, step_size=0.2, final_step_size=0.005, momentum=0.9)
"""A target must exceed many classes at once, so momentum must average the gradients of those classes."""
MAX_CLASS_COUNT = 20
"""The number of wrong classes, those with the highest clean logits, that are candidates at effort 1."""
MAX_RESTARTS = 3
MIN_RESTART_CHANGE = 0.03
"""An image gets a restart if the previous phase changed its estimated distance by this fraction."""
VOLATILITY_QUANTILE = 0.8
VOLATILITY_FACTOR = 1.0
"""The ratio of a phase is at least 1 plus this many times the previous phase's change of the estimates."""


@dataclass(frozen=True)
class BoundarySearch:
    """Searches along the gradient of `source`. The steps grow with the square root of `effort`."""

    context: CurveContext
    source: GradientSource
    effort: float

    def run(self) -> np.ndarray:
        """Search from the clean images, and return the indices of those at which the gradient is zero."""
        context = self.context
        pool = _CandidatePool(self, *self._list_candidates())
        # An estimate near its limit, up to rounding, means that the gradient is zero.
        lacks_gradient = pool.get_image_estimates() > MAX_RELATIVE_ESTIMATE * context.epsilon / 2
        changes = np.zeros(len(context.shard.x))
        for phase in PHASES[context.threat.norm]:
            changes = pool.advance(phase, context.tracker.get_active_indices())
        for _ in range(math.ceil(MAX_RESTARTS * self.effort)):
            changes = pool.advance(self._get_restart_phase(), np.flatnonzero(changes > MIN_RESTART_CHANGE))
        rows = pool.get_best_rows()
        self._finish(pool.image_indices[rows], pool.x[rows].download())
        return np.flatnonzero(lacks_gradient)

    def refine(self, indices: np.ndarray) -> None:
        """Search from the stored examples of `indices`, which another attack has found."""
        targets = self.context.shard.targets[indices]
        start = self.context.tracker.x_adv[indices]
        result = self.run_phase(self._get_restart_phase(), indices, targets, start, loss="annealed_margin")
        self._finish(indices, result.x)

    def run_phase(
        self,
        phase: SearchPhase,
        indices: np.ndarray,
        classes: np.ndarray,
        start: np.ndarray | DeviceRows,
        *,
        loss: str = "pairwise_margin",
    ) -> SearchResult:
        """Run one row for each of `indices`, and return its next iterate and its estimated distance."""
        objective = Objective(
            loss="annealed_margin" if self.context.threat.targeted else loss,
            options=replace(self.source.options, max_passes=1),
            detector="alternate",
        )
        step = BoundaryStep(
            objective=objective,
            steps=phase.steps if phase is LINEARIZE else math.ceil(phase.steps * self.effort**0.5),
            step_size=phase.step_size,
            final_step_size=phase.final_step_size,
            momentum=phase.momentum,
        )
        return run_attack_loop(
            self.context,
            step,
            ATTACK_NAME,
            indices=indices,
            target_classes=classes,
            start=start,
            surrogate_model=self.source.classifier,
        )

    def _list_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The image index and the class of each candidate."""
        tracker = self.context.tracker
        indices = tracker.get_active_indices()
        if self.context.threat.targeted:
            return indices, self.context.shard.targets[indices]
        classes = tracker.rank_wrong_classes(indices)[:, : math.ceil(MAX_CLASS_COUNT * max(1, self.effort))]
        return np.repeat(indices, classes.shape[1]), classes.ravel()

    def _get_restart_phase(self) -> SearchPhase:
        return TARGETED_RESTART if self.context.threat.targeted else RESTART

    def _finish(self, indices: np.ndarray, last_iterates: np.ndarray) -> None:
        """The iterates end near the boundary, on either side of it."""
        extend_examples(self.context, indices, last_iterates, ATTACK_NAME)
        shrink_examples(self.context, indices)


class _CandidatePool:
    """The last iterate and the estimated distance of each candidate, starting with those of `LINEARIZE`."""

    def __init__(self, search: BoundarySearch, image_indices: np.ndarray, classes: np.ndarray) -> None:
        self.image_indices = image_indices
        self._search = search
        self._classes = classes
        start = search.context.shard.device_x[image_indices]
        self.x, self._estimates = search.run_phase(LINEARIZE, image_indices, classes, start)
        self._is_current = np.ones(len(classes), bool)
        """Whether a candidate took part in the last phase of its image. Older estimates may be too low."""
        self._volatility = 0.0

    def get_best_rows(self) -> np.ndarray:
        """Return the current candidate with the smallest estimate for each image."""
        return select_best_per_image(self.image_indices, self._estimates, np.flatnonzero(self._is_current))

    def advance(self, phase: SearchPhase, indices: np.ndarray) -> np.ndarray:
        """Run `phase` on the best candidates of `indices`, and return each image's relative change."""
        old_estimates = self.get_image_estimates()
        ratio = max(phase.min_ratio, 1 + VOLATILITY_FACTOR * self._volatility)
        # An image that is out of reach is left to the attack at epsilon.
        is_selected = self._estimates <= ratio * old_estimates[self.image_indices]
        is_selected &= old_estimates[self.image_indices] <= self._get_max_estimate(ratio)
        rows = np.flatnonzero(is_selected & np.isin(self.image_indices, indices))
        if len(rows):
            result = self._search.run_phase(
                phase, self.image_indices[rows], self._classes[rows], self.x[rows]
            )
            row_changes = _compute_relative_change(self._estimates[rows], result.margin)
            self._volatility = float(np.quantile(row_changes, VOLATILITY_QUANTILE))
            self.x = self.x.replace_rows(rows, result.device_x)
            self._estimates[rows] = result.margin
            self._is_current[np.isin(self.image_indices, self.image_indices[rows])] = False
            self._is_current[rows] = True
        return _compute_relative_change(old_estimates, self.get_image_estimates())

    def _get_max_estimate(self, ratio: float) -> float:
        # One gradient at the clean image can overestimate a distance many times.
        return ratio**2 * self._search.context.epsilon if self._volatility else math.inf

    def get_image_estimates(self) -> np.ndarray:
        """The smallest current estimate of each image of the shard, or 0 if it has no candidate."""
        estimates = np.zeros(len(self._search.context.shard.x))
        rows = self.get_best_rows()
        estimates[self.image_indices[rows]] = self._estimates[rows]
        return estimates


def _compute_relative_change(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The absolute difference as a fraction of the larger value, or 0 where that is not defined."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(new - old) / np.maximum(old, new))
