"""Checks `auto`'s gradients: Square Attack gets more images and queries only while it is competitive."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.classifier import Classifier
from ..driver import SearchResult
from ..square import SquareAttack, SquareStep
from .candidates import CandidatePool
from .schedule import MIN_CANDIDATES, UNDECIDED_MARGIN_FACTOR

_PILOT_STAGES = ((60, 0.4), (500, 0.8))
"""The queries of each pilot run, and the fraction of the gradients' margin decrease that it must reach."""
_FULL_QUERIES = 3000
_FULL_STAGES = ((0, 400, 1), (400, 1400, 1 / 2), (1400, _FULL_QUERIES, 1 / 3))
"""The first and the last query of each stage of a full run, and the fraction of the rows that it gets."""
_REFINE_QUERIES = 500
_REFINE_FIRST_QUERY = 25
"""Skips the largest windows, which would only undo the work of the gradients."""
_FIRST_GROUP_SIZE = 3 * MIN_CANDIDATES
_MIN_DECREASE = 1e-6
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class BlackBoxCheck:
    """Runs Square Attack on `classifier` for the best candidates of `pool`."""

    pool: CandidatePool
    classifier: Classifier
    effort: float

    def run(self) -> None:
        """Run the pilots. If Square is competitive, continue in doubling groups, the lowest margins first.

        If Square beats the gradients on most pilot images, every image of a group gets a full run. Otherwise
        Square refines the gradients' results, and full runs go only to the images within reach of its gain:
        the largest amount by which it has lowered a margin below that of the gradients.
        """
        pool = self.pool
        pilot_rows = pool.get_best_per_image()[:MIN_CANDIDATES]
        if not len(pilot_rows):
            return
        advantages = np.zeros(len(pilot_rows))
        for queries, fraction in _PILOT_STAGES:
            square_decrease, gradient_decrease = self._measure_margin_decrease(pilot_rows, queries)
            # A low effort shortens the pilot, whose decrease grows about as the root of its length.
            required_fraction = fraction * min(self.effort, 1) ** 0.5
            if not (square_decrease >= required_fraction * gradient_decrease.clip(min=_MIN_DECREASE)).any():
                return
            advantages = square_decrease - gradient_decrease
        # The margins of a noisy pool cannot be compared with those of Square's one fixed sample.
        is_exhaustive = pool.is_noisy or (advantages > 0).mean() > 0.5
        gain = np.minimum(advantages, pool.margin[pilot_rows]).max(initial=0)
        remaining_rows = pool.get_best_per_image()
        group_size = _FIRST_GROUP_SIZE
        while len(remaining_rows):
            rows, remaining_rows = np.split(remaining_rows, [group_size])
            if is_exhaustive:
                self._run_square(rows, _FULL_QUERIES)
            else:
                gain = max(gain, self._refine(rows))
                gain = max(gain, self._run_staged_search(self._select_undecided(rows, gain)))
                remaining_rows = self._select_undecided(remaining_rows, gain)
            # Only a success in the harder half suggests that the next group has successes too.
            if not pool.is_adversarial(rows[len(rows) // 2 :]).any():
                return
            group_size *= 2

    def _select_undecided(self, rows: np.ndarray, gain: float) -> np.ndarray:
        return rows[self.pool.margin[rows] <= UNDECIDED_MARGIN_FACTOR * gain]

    def _create_step(self, queries: int) -> SquareStep:
        return SquareAttack(steps=self._scale(queries)).create_step(self.pool.context)

    def _scale(self, queries: int) -> int:
        return math.ceil(queries * self.effort)

    def _run_square(self, rows: np.ndarray, queries: int) -> SearchResult:
        return self.pool.run_loop(self._create_step(queries), self.classifier, rows)

    def _refine(self, rows: np.ndarray) -> float:
        """Continue from the best iterates, and return the gain."""
        step = self._create_step(_REFINE_QUERIES)
        step = step.select_queries(self._scale(_REFINE_FIRST_QUERY), step.total_queries)
        result = self.pool.run_loop(step, self.classifier, rows, start=self.pool.x[rows])
        return float(self.pool.update_best(rows, result).max())

    def _run_staged_search(self, rows: np.ndarray) -> float:
        """Search from the clean images, and return the gain. Each stage continues the best rows."""
        step = self._create_step(_FULL_QUERIES)
        initial_count = len(rows)
        x = self.pool.context.shard.device_x[self.pool.image_indices[rows]]
        margins = np.zeros(len(rows))
        gain = 0.0
        for start, stop, fraction in _FULL_STAGES:
            order = np.argsort(margins, kind="stable")
            order = order[~self.pool.is_adversarial(rows[order])]
            order = order[: max(MIN_CANDIDATES, math.ceil(fraction * initial_count))]
            rows = rows[order]
            stage = step.select_queries(self._scale(start), self._scale(stop))
            x, margins = self.pool.run_loop(stage, self.classifier, rows, start=x[order])
            gain = (self.pool.margin[rows] - margins.clip(min=0)).max(initial=gain)
        return gain

    def _measure_margin_decrease(self, rows: np.ndarray, queries: int) -> tuple[np.ndarray, np.ndarray]:
        """How far Square lowers each margin from the clean image, and how far the gradients have."""
        pool = self.pool
        if not pool.is_noisy:
            clean_margins = pool.compute_clean_margins(rows, self.classifier)
            return clean_margins - self._run_square(rows, queries).margin, clean_margins - pool.margin[rows]
        # Square overfits its one fixed sample, so only a significant decrease on other samples counts.
        tracker = pool.context.tracker
        indices = pool.image_indices[rows]
        gradient_x = tracker.x_adv[indices]
        square_x = self._run_square(rows, queries).x
        clean_margins = tracker.measure_margins(indices, pool.context.shard.x[indices])
        gradient_decrease = clean_margins - tracker.measure_margins(indices, gradient_x)
        decrease = clean_margins - tracker.measure_margins(indices, square_x)
        error_bound = _STANDARD_ERRORS * decrease.std(axis=1, ddof=1) / decrease.shape[1] ** 0.5
        lower_bound = np.where(pool.is_adversarial(rows), np.inf, decrease.mean(axis=1) - error_bound)
        return lower_bound, gradient_decrease.mean(axis=1)
