"""The audit: an evaluation, plus the baseline attacks behind the five checks for masked gradients."""

from typing import NamedTuple

import numpy as np

from ...attacks import Attack
from ...attacks.context import AttackContext
from ...attacks.diagnostics.gradient_sources import get_diagnostics
from ...attacks.diagnostics.indicators import get_indicators
from ...attacks.tracker import CLEAN
from ...core.backend.active import backend
from ...core.errors import require
from ...core.threat import Threat
from ..config.components import AttackConfig
from ..storage.records import EvaluationRecord
from .audit_result import AuditResult, Trial
from .evaluation import Evaluation, ProgressCallback, ignore_progress
from .metrics import compute_robust_mask

SQUARE_QUERY_COUNT = 200
NOISE_SAMPLE_COUNT = 50
LARGER_EPSILON_FACTOR = 4
LARGER_EPSILON_STEPS = 30
UNBOUNDED_STEP_SIZE = 0.1
UNBOUNDED_FINAL_STEP_SIZE = 0.01


class TrialSpec(NamedTuple):
    """The attack and the perturbation bound of one trial."""

    attack: Attack
    epsilon: float


def _create_attack(name: str, **settings: float | bool) -> Attack:
    """Build the attack that `attack=<name>` selects, so that the command line can repeat a trial."""
    return AttackConfig.from_name(name, settings).instantiate()


def create_trials(
    threat: Threat, image_shape: tuple[int, ...], *, has_defense: bool
) -> dict[Trial, TrialSpec]:
    """Create the baseline attacks of an audit.

    Args:
        threat: The threat model of the audit.
        image_shape: (H, W, C).
        has_defense: Whether there is an undefended model with a gradient, from which to transfer examples.

    Returns:
        The trials, in the order in which they run.
    """
    epsilon = threat.epsilon
    max_epsilon = threat.get_max_distance(image_shape)
    larger_epsilon = min(LARGER_EPSILON_FACTOR * epsilon, max_epsilon)
    unbounded_attack = _create_attack(
        "pgd", step_size=UNBOUNDED_STEP_SIZE, final_step_size=UNBOUNDED_FINAL_STEP_SIZE, random_start=False
    )
    trials = {
        Trial.PGD: TrialSpec(_create_attack("pgd"), epsilon),
        Trial.FGSM: TrialSpec(_create_attack("fgsm"), epsilon),
        Trial.SQUARE: TrialSpec(_create_attack("square", steps=SQUARE_QUERY_COUNT), epsilon),
        Trial.NOISE: TrialSpec(_create_attack("noise", steps=NOISE_SAMPLE_COUNT), epsilon),
        Trial.LARGER_EPSILON: TrialSpec(_create_attack("pgd", steps=LARGER_EPSILON_STEPS), larger_epsilon),
        Trial.UNBOUNDED: TrialSpec(unbounded_attack, max_epsilon),
    }
    if has_defense:
        trials[Trial.TRANSFER] = TrialSpec(_create_attack("transfer"), epsilon)
    return trials


def _run_trial(evaluation: Evaluation, context: AttackContext, trial: Trial, spec: TrialSpec) -> np.ndarray:
    """Run one trial on the shard of `context`, and return the robust fraction of samples of each image."""
    threat = Threat(context.threat.norm, spec.epsilon, context.threat.targeted)
    trial_context = AttackContext.create(
        context.model, threat, context.shard, seed=context.seed, quantize=evaluation.quantize
    )
    spec.attack.run(trial_context)
    scores = evaluation.score(trial_context)
    context.counter.gradient_calls += trial_context.counter.gradient_calls
    context.counter.forward_calls += trial_context.counter.forward_calls
    if threat == context.threat:
        # The reported accuracy is the worst case over every attack that respects the threat model.
        perturbed_indices = np.flatnonzero(trial_context.tracker.found_by != CLEAN)
        indices = np.intersect1d(context.tracker.get_active_indices(), perturbed_indices)
        context.tracker.submit_candidates(indices, trial_context.tracker.x_adv[indices], trial.value)
    predictions = {
        "label": context.shard.labels,
        "clean_pred": scores.clean.get_predictions(),
        "adv_pred": scores.adversarial.get_predictions(),
    }
    return compute_robust_mask(predictions).mean(axis=1)


def run_audit(
    evaluation: Evaluation, shard_slice: slice, report_progress: ProgressCallback = ignore_progress
) -> EvaluationRecord:
    """Evaluate one shard, and measure what `audit_report.create_audit_report` needs.

    Args:
        evaluation: Its attack is the strongest available one, with which the trials are compared.
        shard_slice: The rows of the data set to audit.
        report_progress: Receives the completed fraction of the attack of `evaluation`.

    Returns:
        The record of the shard, which also holds an `AuditResult`.

    Raises:
        ConfigError: Epsilon is 0.
        UnmaskError: See `Evaluation.run`.
    """
    model = evaluation.model
    threat = evaluation.threat
    require(threat.epsilon > 0, "An audit needs an epsilon above 0, but epsilon=0.")
    with backend.use_full_precision():
        shard_run = evaluation.start_shard(shard_slice, report_progress)
        indicators = get_indicators(model, threat)
        evaluation.run_attack(shard_run.context)
        has_defense = get_diagnostics(model, threat).undefended is not None
        trials = create_trials(threat, evaluation.dataset.shape, has_defense=has_defense)
        robust_fractions = {
            trial: _run_trial(evaluation, shard_run.context, trial, spec) for trial, spec in trials.items()
        }
        record = evaluation.finish_shard(shard_run)
    return AuditResult(indicators, robust_fractions).add_to_record(record)
