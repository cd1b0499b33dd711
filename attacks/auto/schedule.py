"""The phases of `auto`, and its restart policy. Nothing here runs a model.

The schedule is successive halving over candidates, which are (image, target class) pairs: short phases
rank all candidates by margin, and each longer phase runs on fewer of the best.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One PGD run. `steps` holds for effort 1, and distances are fractions of epsilon; see `PGDStep`."""

    steps: int
    step_size: float
    final_step_size: float
    momentum: float = 0.5
    init_scale: float = 0.0
    smoothing_radius: float = 0.0
    use_bfloat16: bool = True
    loss: str = "pairwise_margin"


MIN_CANDIDATES = 12
"""A phase runs on at least this many candidates, since smaller batches are hardly faster."""
TARGET_CLASS_COUNT = 9

# Deterministic defenses, in the order in which they run.
WARM_UP = Phase(steps=5, step_size=0.8, final_step_size=0.2)
"""Untargeted. It removes the easy images before any work is multiplied by the number of classes."""
RANK_TARGETS = Phase(steps=1, step_size=1.0, final_step_size=0.5)
"""Runs on every candidate, so it has the fewest steps that give a ranking."""
REFINE_RANKING = Phase(steps=6, step_size=0.5, final_step_size=0.1)
REFINE_RANKING_CANDIDATES_PER_IMAGE = 2
REFINE = Phase(steps=16, step_size=0.4, final_step_size=0.02)
"""Brings the candidates with the lowest margins close to convergence."""
REFINE_CANDIDATES_PER_IMAGE = 0.4
SECOND_START = Phase(steps=12, step_size=1.0, final_step_size=0.1, init_scale=1.0)
"""Where the loss is flat, one start ranks badly. The improvement from a random start reveals that."""
ALTERNATIVE_GRADIENT = Phase(steps=20, step_size=0.5, final_step_size=0.02)
"""A run from the clean image on another gradient source, or on the undefended classifier."""
REFINE_TRANSFER = Phase(steps=10, step_size=0.2, final_step_size=0.02)
"""Adapts an example for the undefended classifier to the defense, in steps small enough to keep it."""
RANDOM_RESTART = Phase(steps=40, step_size=1.0, final_step_size=0.01, init_scale=1.0)
LOCAL_RESTART = Phase(steps=40, step_size=0.25, final_step_size=0.01, init_scale=0.1)
"""Continues from near the best iterate."""
FLOAT32_REFINE = Phase(steps=30, step_size=0.1, final_step_size=0.005, use_bfloat16=False)
"""bfloat16 cannot resolve the last hundredth of a margin."""
FLOAT32_REFINE_CANDIDATES_PER_IMAGE = 0.25
FLOAT32_REFINE_MAX_MARGIN = 0.03

TARGETED_REFINE = Phase(
    steps=100, step_size=0.1, final_step_size=0.002, momentum=0.9, use_bfloat16=False, loss="annealed_margin"
)
"""A target must exceed many classes at once. That needs a sharp loss, averaged by momentum."""
TARGETED_REFINE_ROUNDS = 4
TARGETED_REFINE_MAX_MARGIN = 0.3
"""It runs on candidates whose margin is below this fraction of its decrease from the clean image."""

# Stochastic defenses.
EOT = Phase(steps=100, step_size=0.25, final_step_size=0.02, momentum=0.8)
"""On a single-pass defense it equals `attack=bpda`, samples included, so later phases only improve on it."""
EOT_SAMPLES = 10
"""The number of passes in a step. A defense that averages more gets one sample of all its passes."""
EOT_LOW_COST_FRACTION = 0.7
LOW_VARIANCE_RATIO = 0.1
"""Noise below this fraction of the margin decrease so far is ignored: one sample represents them all."""
NOISY_RANK_TARGETS = Phase(steps=6, step_size=0.6, final_step_size=0.2, momentum=0.7)
"""More steps and momentum than `RANK_TARGETS`, which average the noise."""
NOISY_REFINE = Phase(steps=40, step_size=0.25, final_step_size=0.02, momentum=0.8)
NOISY_RESTART_ROUNDS = 4
NOISY_PILOT_CANDIDATES_PER_IMAGE = 0.2
NOISY_RESTART_CANDIDATES_PER_IMAGE = 2
NOISY_RESTART_MIN_SUCCESS_PERCENT = 1
HINGE_REFINE = Phase(steps=25, step_size=0.2, final_step_size=0.01, momentum=0.7)
"""Continues from the best examples, with a loss that concentrates on the samples that still fail."""
HINGE_REFINE_PASSES = 8
HINGE_REFINE_UNFILTERED_IMAGES = 4 * MIN_CANDIDATES

# Defenses without a reliable gradient, and defenses with a generator.
SQUARE_STEPS = 5000
STOCHASTIC_SQUARE_STEPS = 1000
"""Square holds one random sample fixed, so further queries would mostly overfit that sample."""
SPSA_STEPS = 30
FINITE_DIFFERENCE_STEPS = 12
FINITE_DIFFERENCE_MAX_VALUES = 64 * 64
"""A step costs one query for each input value. On larger images, SPSA makes better use of the queries."""
DECISION_BASED_QUERIES = 10_000
GUIDED_SEARCH_STEPS = 600
REPARAMETERIZATION_RESTARTS = 3


class SmoothedRestartConfig(NamedTuple):
    """A restart for a non-smooth loss: large steps leave local minima; momentum and smoothing average."""

    step_size: float
    momentum: float
    smoothing_radius: float

    def create_phase(self, steps: int) -> Phase:
        """Return a phase of `steps` steps from a random start."""
        return Phase(
            steps=steps,
            step_size=self.step_size,
            final_step_size=RANDOM_RESTART.final_step_size,
            momentum=self.momentum,
            init_scale=1.0,
            smoothing_radius=self.smoothing_radius,
        )


SMOOTHED_RESTARTS = {
    # Sign steps oscillate without momentum. That already smooths the loss, so the radius is small.
    "linf": (
        SmoothedRestartConfig(step_size=1.0, momentum=0.8, smoothing_radius=0.05),
        SmoothedRestartConfig(step_size=2.0, momentum=0.0, smoothing_radius=0.05),
    ),
    # An l2 attack changes a few values greatly. Only a large radius crosses a model's learned thresholds.
    "l2": (
        SmoothedRestartConfig(step_size=2.0, momentum=0.0, smoothing_radius=2.0),
        SmoothedRestartConfig(step_size=1.0, momentum=0.5, smoothing_radius=7.0),
    ),
}
SHORT_SMOOTHED_STEPS = 30
MEDIUM_SMOOTHED_STEPS = 40
LONG_SMOOTHED_STEPS = 80

MAX_RESTARTS = 24
MAX_STALLED_RESTARTS = 2
MAX_STALLED_RESTARTS_AFTER_EXPLORATION = 4
UNDECIDED_MARGIN_FACTOR = 2
"""A candidate is undecided if its margin is below this many times the improvement quantile."""
_IMPROVEMENT_QUANTILE = 0.95


def compute_improvement_quantile(improvements: np.ndarray) -> float:
    """Return nearly the largest amount by which a run lowered a margin."""
    improvements = improvements[np.isfinite(improvements)]
    return float(np.quantile(improvements.clip(0), _IMPROVEMENT_QUANTILE)) if len(improvements) else 0.0


class RestartStatistics(NamedTuple):
    """The state of the restarts so far."""

    restart_index: int
    active_image_count: int
    undecided_count: int
    """The number of candidates whose margin another restart might plausibly make negative."""
    stalled_restarts: int
    """The number of consecutive restarts that made no image adversarial."""
    has_explored: bool
    """Whether every candidate has had a smoothed run."""


class Restart(NamedTuple):
    """The next restart."""

    phase: Phase
    candidate_count: int | None
    """It runs on this many candidates with the lowest margins. None explores them all."""
    gradient_source_index: int
    from_clean_image: bool


@dataclass(frozen=True, kw_only=True)
class RestartPolicy:
    """Decides whether and how to restart. `smoothed_restarts` has the most effective configuration first."""

    norm: str
    effort: float
    smoothed_restarts: tuple[SmoothedRestartConfig, ...]
    gradient_source_count: int

    def select_next_phase(self, statistics: RestartStatistics) -> Restart | None:
        """Return the next restart, or None to stop."""
        index, active_count, undecided_count, stalled_restarts, has_explored = statistics
        max_stalled = MAX_STALLED_RESTARTS_AFTER_EXPLORATION if has_explored else MAX_STALLED_RESTARTS
        is_exhausted = index >= math.ceil(MAX_RESTARTS * self.effort)
        if is_exhausted or not active_count or stalled_restarts >= max_stalled * self.effort:
            return None
        # Restarts come in pairs, a random and a local one, that use the same gradient source.
        pair_index, is_local = divmod(index, 2)
        source_index = pair_index % self.gradient_source_count
        if has_explored:
            phase = self._get_smoothed_restart(index).create_phase(LONG_SMOOTHED_STEPS)
            count = min(max(undecided_count, active_count) // 2, 2 * active_count)
            return Restart(phase, max(count, MIN_CANDIDATES), source_index, from_clean_image=True)
        if undecided_count > max(MIN_CANDIDATES, active_count / 2):
            # The loss is non-smooth, so the short phases have ranked the candidates badly.
            phase = self.smoothed_restarts[0].create_phase(SHORT_SMOOTHED_STEPS)
            return Restart(phase, None, source_index, from_clean_image=True)
        if is_local:
            phase = LOCAL_RESTART
        elif self.norm == "l2":
            # A random point of an l2 ball is nearly orthogonal to the gradient, so it alone changes little.
            phase = self._get_smoothed_restart(pair_index).create_phase(MEDIUM_SMOOTHED_STEPS)
        else:
            phase = RANDOM_RESTART
        return Restart(
            phase, max(undecided_count, MIN_CANDIDATES), source_index, from_clean_image=not is_local
        )

    def _get_smoothed_restart(self, index: int) -> SmoothedRestartConfig:
        return self.smoothed_restarts[index % len(self.smoothed_restarts)]
