"""Turns the phases of the schedule into attack loops."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...core.batching import get_filled_batch_size, take_rows
from ..base import AttackStep
from ..context import AttackContext
from ..diagnostics.gradient_sources import GradientDiagnostics, GradientSource
from ..driver import run_attack_loop
from ..geoda import GeoDA
from ..objective import Objective
from ..pgd_step import PGDStep
from ..square import SquareAttack
from .black_box_check import BlackBoxCheck
from .candidates import ATTACK_NAME, CandidatePool, has_real_margins
from .schedule import DECISION_BASED_QUERIES, RANK_TARGETS, TARGET_CLASS_COUNT, Phase
from .target_selection import select_target_classes


@dataclass(frozen=True)
class PhaseRunner:
    """Runs phases on one shard. The number of steps grows with the square root of `effort`."""

    context: AttackContext
    diagnostics: GradientDiagnostics
    effort: float

    @property
    def primary_source(self) -> GradientSource:
        """The most promising gradient source."""
        return self.diagnostics.sources[0]

    def scale_count(self, count: int) -> int:
        """Return `count` times the effort."""
        return math.ceil(count * self.effort)

    def scale_steps(self, steps: int) -> int:
        """Return the number of gradient steps at this effort."""
        return math.ceil(steps * self.effort**0.5)

    def count_active_images(self) -> int:
        """Return the number of images without an adversarial example."""
        return len(self.context.tracker.get_active_indices())

    def create_pool(self, *, is_noisy: bool = False) -> CandidatePool:
        """Return the candidates of the active images."""
        class_count = math.ceil(TARGET_CLASS_COUNT * max(1, self.effort))
        indices = self.context.tracker.get_active_indices()
        step = self.create_step(RANK_TARGETS, self.primary_source)
        classes = select_target_classes(self.context, self.primary_source.classifier, step, count=class_count)
        return CandidatePool(self.context, indices, classes, is_noisy=is_noisy)

    def create_step(self, phase: Phase, source: GradientSource, *, stops_early: bool = True) -> PGDStep:
        """Return the PGD step of `phase`, with one sample of one pass of `source`."""
        options = replace(source.options, use_bfloat16=phase.use_bfloat16, max_passes=1)
        return PGDStep(
            objective=Objective(loss=phase.loss, options=options, detector="alternate"),
            steps=self.scale_steps(phase.steps),
            stops_early=stops_early,
            evaluates_last_iterate=True,
            step_size=phase.step_size,
            final_step_size=phase.final_step_size,
            momentum=phase.momentum,
            init_scale=phase.init_scale,
            is_smoothed=phase.smoothing_radius > 0,
            smoothing_radius=phase.smoothing_radius,
        )

    def run_on_images(self, step: AttackStep, source: GradientSource) -> None:
        """Run `step` once for each active image, toward the threat model's own goal."""
        run_attack_loop(
            self.context,
            step,
            ATTACK_NAME,
            surrogate_model=source.classifier,
            submits_failures=not has_real_margins(self.context, source.classifier),
        )

    def run_on_candidates(
        self,
        phase: Phase,
        pool: CandidatePool,
        rows: np.ndarray,
        *,
        source: GradientSource | None = None,
        from_clean_image: bool = False,
    ) -> np.ndarray:
        """Run `phase` on `rows`, by default from their best iterates, and return each margin's decrease."""
        source = source or self.primary_source
        step = self.create_step(phase, source)
        run_count = self._count_parallel_runs(len(rows)) if phase.init_scale and not pool.is_noisy else 1
        all_rows = np.tile(rows, run_count)
        start = None if from_clean_image else pool.x[all_rows]
        result = pool.run_loop(step, source.classifier, all_rows, start=start)
        best_runs = result.margin.reshape(run_count, len(rows)).argmin(axis=0)
        return pool.update_best(rows, take_rows(result, best_runs * len(rows) + np.arange(len(rows))))

    def _count_parallel_runs(self, row_count: int) -> int:
        """A GPU runs a few rows no faster than a filled batch, so further random starts are free there."""
        return max(1, get_filled_batch_size(self.context.model.batch_size) // max(row_count, 1))

    def create_square_attack(self, queries: int) -> SquareAttack:
        """Return Square Attack with `queries` times the effort."""
        return SquareAttack(steps=self.scale_count(queries))

    def run_decision_based_attack(self, indices: np.ndarray | None = None) -> None:
        """Run GeoDA on the images `indices`, or on all active images."""
        GeoDA(queries=self.scale_count(DECISION_BASED_QUERIES)).run(self.context, indices)

    def restrict_to(self, source: GradientSource) -> "PhaseRunner":
        """Return a runner that has no other gradient than that of `source`."""
        return replace(self, diagnostics=replace(self.diagnostics, sources=[source], undefended=None))

    def check_with_black_box(self, pool: CandidatePool) -> None:
        """Compare a gradient that seems to work with Square. Any other gets the full Square later."""
        if self.diagnostics.is_consistent:
            # Square needs no repair of the backward pass, whose hooks would slow it down.
            classifier = self.diagnostics.score_source or self.context.model.classifier
            BlackBoxCheck(pool, classifier, self.effort).run()
