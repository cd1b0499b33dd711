"""The strategy of `auto` for a deterministic defense, or one whose noise is negligible."""

from dataclasses import replace

import numpy as np

from ..diagnostics.gradient_sources import GradientSource
from . import schedule
from .candidates import CandidatePool, has_real_margins
from .phase_runner import PhaseRunner
from .schedule import RestartPolicy, RestartStatistics, SmoothedRestartConfig, compute_improvement_quantile


def attack_deterministic(runner: PhaseRunner) -> None:
    """Minimize the margins with gradients, and check the result with Square."""
    runner.check_with_black_box(minimize_margins(runner))


def minimize_margins(runner: PhaseRunner) -> CandidatePool:
    """Rank the candidates by successive halving, and restart while that helps."""
    primary_source, *other_sources = runner.diagnostics.sources
    runner.run_on_images(runner.create_step(schedule.WARM_UP, primary_source), primary_source)
    pool = runner.create_pool()
    runner.run_on_candidates(schedule.RANK_TARGETS, pool, pool.get_active_rows())
    rows = pool.get_top_and_best_rows(schedule.REFINE_RANKING_CANDIDATES_PER_IMAGE * runner.effort)
    runner.run_on_candidates(schedule.REFINE_RANKING, pool, rows)
    rows = pool.get_top_rows(schedule.REFINE_CANDIDATES_PER_IMAGE * runner.effort)
    improvements = [runner.run_on_candidates(schedule.REFINE, pool, rows)]
    new_starts = [(schedule.SECOND_START, primary_source)]
    new_starts += [(schedule.ALTERNATIVE_GRADIENT, source) for source in other_sources]
    for phase, source in new_starts:
        rows = pool.get_best_per_image()
        improvements.append(runner.run_on_candidates(phase, pool, rows, source=source, from_clean_image=True))
    if undefended := runner.diagnostics.undefended:
        _transfer_from_undefended(runner, pool, undefended)

    improvement_quantile = max(map(compute_improvement_quantile, improvements))
    norm = runner.context.threat.norm
    smoothed_restarts = schedule.SMOOTHED_RESTARTS[norm]
    if norm == "l2":
        # Under l2 a random start converges to the same point as the clean image, so it is uninformative.
        quantiles = _evaluate_restart_configs(runner, pool, smoothed_restarts)
        smoothed_restarts = tuple(sorted(smoothed_restarts, key=quantiles.__getitem__, reverse=True))
        improvement_quantile = max(improvement_quantile, *quantiles.values())
    policy = RestartPolicy(
        norm=norm,
        effort=runner.effort,
        smoothed_restarts=smoothed_restarts,
        gradient_source_count=len(runner.diagnostics.sources),
    )
    _run_restarts(runner, pool, policy, improvement_quantile=improvement_quantile)

    rows = pool.get_top_rows(schedule.FLOAT32_REFINE_CANDIDATES_PER_IMAGE)
    rows = rows[pool.margin[rows] < schedule.FLOAT32_REFINE_MAX_MARGIN]
    runner.run_on_candidates(schedule.FLOAT32_REFINE, pool, rows)
    if runner.context.threat.targeted:
        _refine_targeted(runner, pool)
    if any(has_real_margins(runner.context, source.classifier) for source in runner.diagnostics.sources):
        pool.submit_best()
    return pool


def _refine_targeted(runner: PhaseRunner, pool: CandidatePool) -> None:
    """Continue on the candidates that are nearly adversarial, while their margins fall fast enough."""
    rows = pool.get_active_rows()
    decreases = pool.compute_clean_margins(rows, runner.primary_source.classifier) - pool.margin[rows]
    rows = rows[pool.margin[rows] < schedule.TARGETED_REFINE_MAX_MARGIN * decreases]
    phase = schedule.TARGETED_REFINE
    for _ in range(runner.scale_count(schedule.TARGETED_REFINE_ROUNDS)):
        improvements = runner.run_on_candidates(phase, pool, rows)
        is_promising = pool.margin[rows] < schedule.UNDECIDED_MARGIN_FACTOR * improvements
        rows = rows[is_promising & ~pool.is_adversarial(rows)]
        phase = replace(phase, steps=2 * phase.steps, step_size=phase.step_size / 2)


def _transfer_from_undefended(runner: PhaseRunner, pool: CandidatePool, undefended: GradientSource) -> None:
    """An example for the undefended classifier often transfers, or is a good starting point."""
    rows = pool.get_best_per_image()
    step = runner.create_step(schedule.ALTERNATIVE_GRADIENT, undefended, stops_early=False)
    transferred = pool.run_loop(step, undefended.classifier, rows)
    step = runner.create_step(schedule.REFINE_TRANSFER, runner.primary_source)
    pool.update_best(
        rows, pool.run_loop(step, runner.primary_source.classifier, rows, start=transferred.device_x)
    )


def _evaluate_restart_configs(
    runner: PhaseRunner, pool: CandidatePool, configs: tuple[SmoothedRestartConfig, ...]
) -> dict[SmoothedRestartConfig, float]:
    """The improvement quantile of each configuration, on its own few images across the range of margins."""
    rows = pool.get_best_per_image()
    stride = max(len(rows) // schedule.MIN_CANDIDATES, 1)
    quantiles = {}
    for index, config in enumerate(configs):
        phase = config.create_phase(schedule.SHORT_SMOOTHED_STEPS)
        pilot_rows = rows[index % stride :: stride]
        improvements = runner.run_on_candidates(phase, pool, pilot_rows, from_clean_image=True)
        quantiles[config] = compute_improvement_quantile(improvements)
    return quantiles


def _run_restarts(
    runner: PhaseRunner, pool: CandidatePool, policy: RestartPolicy, *, improvement_quantile: float
) -> None:
    restart_index = 0
    stalled_restarts = 0
    has_explored = False
    while True:
        rows = pool.get_active_rows()
        is_undecided = pool.margin[rows] < schedule.UNDECIDED_MARGIN_FACTOR * improvement_quantile
        statistics = RestartStatistics(
            restart_index=restart_index,
            active_image_count=runner.count_active_images(),
            undecided_count=int(np.count_nonzero(is_undecided)),
            stalled_restarts=stalled_restarts,
            has_explored=has_explored,
        )
        restart = policy.select_next_phase(statistics)
        if restart is None:
            return
        improvements = runner.run_on_candidates(
            restart.phase,
            pool,
            rows[: restart.candidate_count],
            source=runner.diagnostics.sources[restart.gradient_source_index],
            from_clean_image=restart.from_clean_image,
        )
        improvement_quantile = (improvement_quantile + compute_improvement_quantile(improvements)) / 2
        has_succeeded = runner.count_active_images() < statistics.active_image_count
        stalled_restarts = 0 if has_succeeded else stalled_restarts + 1
        has_explored |= restart.candidate_count is None
        restart_index += 1
