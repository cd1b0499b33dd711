"""The attacks without gradients, to which `auto` escalates if its gradients may not work."""

from dataclasses import replace

import numpy as np

from ...core.keys import KeyStream
from ..diagnostics.evidence import GradientSource
from ..driver import generate_examples, run_attack_loop
from ..finite_difference import FiniteDifferenceAttack
from ..spsa import SPSA
from ..square import SquareAttack
from . import schedule
from .phase_runner import PhaseRunner


def escalate_to_black_box(runner: PhaseRunner) -> bool:
    """Run the black-box attacks that the diagnostics call for.

    Returns:
        Whether there is evidence that an attack works on this model, or no image is left to attack.
    """
    diagnostics = runner.diagnostics
    context = runner.context
    if not runner.count_active_images():
        return True
    has_evidence = diagnostics.has_evidence()
    if has_evidence and diagnostics.is_consistent:
        return True
    if score_source := diagnostics.score_source:
        if not has_evidence:
            _run_finite_differences(runner)
        square_steps = schedule.STOCHASTIC_SQUARE_STEPS if context.is_stochastic else schedule.SQUARE_STEPS
        runner.create_square_attack(square_steps).run(context, score_source)
        SPSA(steps=runner.scale_count(schedule.SPSA_STEPS)).run(context, score_source)
    elif not has_evidence:
        # Votes and quantized scores still guide a random search, if only coarsely.
        runner.create_square_attack(schedule.STOCHASTIC_SQUARE_STEPS).run(context)
    if not has_evidence:
        # A defense can distort its scores, so this attack uses only the predicted labels.
        runner.run_decision_based_attack()
    return has_evidence


def _run_finite_differences(runner: PhaseRunner) -> None:
    """The steps that are affordable break fewer images than the full schedule, so they are no evidence."""
    context = runner.context
    if context.is_stochastic or runner.diagnostics.evidence_test.is_discrete:
        return
    if context.shard.x[0].size <= schedule.FINITE_DIFFERENCE_MAX_VALUES:
        FiniteDifferenceAttack(steps=runner.scale_steps(schedule.FINITE_DIFFERENCE_STEPS)).run(context)


def attack_images_without_gradient(runner: PhaseRunner) -> np.ndarray:
    """Run the black-box attacks on each active image at which every gradient is zero, and return those.

    The diagnostics test a few images, but a defense may mask the gradient for only some inputs.
    """
    context = runner.context
    indices = context.tracker.get_active_indices()
    diagnostics = runner.diagnostics
    sources = [*diagnostics.sources, *diagnostics.transfer_sources]
    if context.model.classifier.properties.uses_explicit_keys:
        return indices[:0]
    for source in sources:
        if len(indices):
            indices = indices[~_has_gradient(runner, source, indices)]
    if len(indices):
        step = runner.create_square_attack(schedule.SQUARE_STEPS).create_step(context)
        run_attack_loop(context, step, SquareAttack.name, indices=indices)
        indices = indices[~context.tracker.is_adversarial[indices]]
        runner.run_decision_based_attack(indices)
    return indices


def _has_gradient(runner: PhaseRunner, source: GradientSource, indices: np.ndarray) -> np.ndarray:
    """Whether one step from the clean image, or from the best example so far, moves the image at all."""
    context = runner.context
    has_gradient = np.zeros(len(indices), bool)
    for images in (context.tracker.x_adv, context.shard.x):
        if not len(rows := np.flatnonzero(~has_gradient)):
            break
        x = images[indices[rows]]
        x_adv = generate_examples(
            context.model,
            replace(runner.create_step(schedule.RANK_TARGETS, source), steps=1, evaluates_last_iterate=False),
            x,
            context.shard.labels[indices[rows]],
            norm=context.threat.norm,
            epsilon=context.epsilon,
            keys=context.derive_keys(indices[rows], KeyStream.GRADIENT_CHECK),
            surrogate_model=source.classifier,
        )
        context.counter.gradient_calls += len(rows)
        has_gradient[rows] = (x_adv != x).any(axis=(1, 2, 3))
    return has_gradient
