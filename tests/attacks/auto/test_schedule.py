from dataclasses import replace

import numpy as np
import pytest

from unmask.attacks.auto import schedule
from unmask.attacks.auto.schedule import RestartPolicy, RestartStatistics

POLICY = RestartPolicy(
    norm="linf", effort=1, smoothed_restarts=schedule.SMOOTHED_RESTARTS["linf"], gradient_source_count=2
)
INITIAL = RestartStatistics(
    restart_index=0, active_image_count=100, undecided_count=20, stalled_restarts=0, has_explored=False
)


def select_restart(policy=POLICY, **changes):
    return policy.select_next_phase(INITIAL._replace(**changes))


def test_restart_policy_alternates_starts_and_cycles_gradient_sources():
    restarts = [select_restart(restart_index=index) for index in range(6)]
    assert [restart.phase for restart in restarts] == [schedule.RANDOM_RESTART, schedule.LOCAL_RESTART] * 3
    assert [restart.from_clean_image for restart in restarts] == [True, False] * 3
    assert [restart.gradient_source_index for restart in restarts] == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(("undecided_count", "expected"), [(0, 12), (20, 20), (50, 50), (51, None)])
def test_restart_policy_explores_all_candidates_only_if_most_are_undecided(undecided_count, expected):
    assert select_restart(undecided_count=undecided_count).candidate_count == expected


@pytest.mark.parametrize(("undecided_count", "expected"), [(0, 50), (300, 150), (900, 200)])
def test_restart_policy_bounds_long_runs_after_exploration(undecided_count, expected):
    restart = select_restart(undecided_count=undecided_count, has_explored=True, restart_index=1)
    assert (restart.candidate_count, restart.phase.steps, restart.from_clean_image) == (expected, 80, True)
    assert restart.phase.step_size == POLICY.smoothed_restarts[1].step_size


@pytest.mark.parametrize(
    "changes",
    [{"stalled_restarts": 2}, {"stalled_restarts": 4, "has_explored": True}, {"restart_index": 24}],
    ids=str,
)
def test_restart_policy_stops_at_a_limit_that_effort_raises(changes):
    counter_name, limit = next(iter(changes.items()))
    assert select_restart(**changes) is None
    assert select_restart(**changes | {counter_name: limit - 1}) is not None
    assert select_restart(replace(POLICY, effort=2), **changes) is not None


def test_restart_policy_stops_without_active_images():
    assert select_restart(active_image_count=0, undecided_count=0) is None


def test_restart_policy_smooths_random_restarts_under_l2():
    policy = replace(POLICY, norm="l2", smoothed_restarts=schedule.SMOOTHED_RESTARTS["l2"])
    radii = [select_restart(policy, restart_index=index).phase.smoothing_radius for index in range(4)]
    assert radii == [2, 0, 7, 0]


def test_compute_improvement_quantile_ignores_infinite_and_negative_values():
    assert schedule.compute_improvement_quantile(np.array([np.inf, -5, 1])) == pytest.approx(0.95)
    assert schedule.compute_improvement_quantile(np.array([np.inf])) == 0
