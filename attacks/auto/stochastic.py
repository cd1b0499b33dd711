"""The strategy of `auto` for a stochastic defense: few samples first, and more only where they are needed."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..driver import run_attack_loop
from ..objective import Objective
from ..success import is_saturated
from . import schedule
from .candidates import ATTACK_NAME, CandidatePool
from .deterministic import attack_deterministic
from .phase_runner import PhaseRunner


def attack_stochastic(runner: PhaseRunner) -> None:
    """Run EOT on each gradient source, then the strategies that suit the noise, then a hinge refinement."""
    for source in dict.fromkeys(filter(None, [runner.diagnostics.surrogate, *runner.diagnostics.sources])):
        step = runner.create_step(schedule.EOT, source)
        # Each pass of an ensemble is a random sample already.
        sample_count = math.ceil(
            schedule.EOT_SAMPLES / source.classifier.count_forward_passes(source.options)
        )
        objective = replace(step.objective, options=source.options, eot_samples=sample_count)
        low_cost_steps = round(schedule.EOT_LOW_COST_FRACTION * step.steps)
        step = replace(step, objective=objective, low_cost_steps=low_cost_steps, evaluates_last_iterate=False)
        runner.run_on_images(step, source)
    for run_strategy in _select_strategies(runner):
        run_strategy(runner)
    _refine_with_eot(runner)


def _select_strategies(runner: PhaseRunner) -> list[Callable[[PhaseRunner], None]]:
    tracker = runner.context.tracker
    indices = tracker.get_active_indices()[: schedule.MIN_CANDIDATES]
    if not len(indices):
        return []
    clean_margins = tracker.measure_margins(indices, runner.context.shard.x[indices])
    margins = tracker.measure_margins(indices, tracker.x_adv[indices])
    if is_saturated(margins).mean() > 0.5:
        # The variance of a saturated output says nothing about the noise.
        return [_attack_high_variance, attack_deterministic]
    noise = np.median(margins.std(axis=1))
    decrease = np.median((clean_margins - margins).mean(axis=1))
    return [attack_deterministic if noise < schedule.LOW_VARIANCE_RATIO * decrease else _attack_high_variance]


def _attack_high_variance(runner: PhaseRunner) -> None:
    pool = runner.create_pool(is_noisy=True)
    runner.run_on_candidates(schedule.NOISY_RANK_TARGETS, pool, pool.get_active_rows())
    runner.run_on_candidates(schedule.NOISY_REFINE, pool, pool.get_top_rows(runner.effort))
    _run_smoothed_restarts(runner, pool)
    if undefended := runner.diagnostics.undefended:
        step = runner.create_step(schedule.ALTERNATIVE_GRADIENT, undefended, stops_early=False)
        runner.run_on_images(step, undefended)
    runner.check_with_black_box(pool)


def _run_smoothed_restarts(runner: PhaseRunner, pool: CandidatePool) -> None:
    """The defense's noise does not always smooth the loss. Rounds continue while they succeed."""
    for round_index in range(math.ceil(schedule.NOISY_RESTART_ROUNDS * runner.effort)):
        active_count = runner.count_active_images()
        for config in schedule.SMOOTHED_RESTARTS[runner.context.threat.norm]:
            if round_index:
                rows = pool.get_top_and_best_rows(schedule.NOISY_RESTART_CANDIDATES_PER_IMAGE)
            else:
                rows = pool.get_top_rows(schedule.NOISY_PILOT_CANDIDATES_PER_IMAGE)
            phase = config.create_phase(schedule.MEDIUM_SMOOTHED_STEPS)
            runner.run_on_candidates(phase, pool, rows, from_clean_image=True)
        success_count = active_count - runner.count_active_images()
        if 100 * success_count <= schedule.NOISY_RESTART_MIN_SUCCESS_PERCENT * active_count:
            return


def _refine_with_eot(runner: PhaseRunner) -> None:
    tracker = runner.context.tracker
    source = runner.primary_source
    indices = tracker.get_active_indices()
    if len(indices) > schedule.HINGE_REFINE_UNFILTERED_IMAGES:
        # A less noisy gradient does not overcome a large margin.
        max_margin = np.median(tracker.margin[indices].clip(0)) * runner.effort
        indices = indices[tracker.margin[indices] <= max_margin]
    passes_per_sample = source.classifier.count_forward_passes(source.options)
    relative_cost = source.classifier.properties.relative_cost
    objective = Objective(
        loss="hinge",
        options=replace(source.options, use_bfloat16=True),
        eot_samples=math.ceil(schedule.HINGE_REFINE_PASSES / passes_per_sample / relative_cost**0.5),
        detector="alternate",
    )
    run_attack_loop(
        runner.context,
        replace(
            runner.create_step(schedule.HINGE_REFINE, source),
            objective=objective,
            evaluates_last_iterate=False,
        ),
        ATTACK_NAME,
        indices=indices,
        start=tracker.x_adv[indices],
        surrogate_model=source.classifier,
    )
