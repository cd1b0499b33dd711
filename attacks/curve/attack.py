"""Combines the search for the closest boundary with runs of `auto` at fixed radii."""

import numpy as np

from ...core.stage import LatentProjector, find_stage
from ..auto import AdaptiveAttack
from ..diagnostics.gradient_sources import GradientDiagnostics, get_diagnostics
from .boundary_search import ATTACK_NAME, BoundarySearch
from .closest_tracker import CurveContext
from .fixed_radius import FixedRadiusAttacks
from .line_search import EXTENSION_FACTORS, extend_examples

MAX_IMPROVED_FRACTION = 0.01
"""The search is trusted if the checks by `auto` improve on it for less than this fraction of the images."""
MAX_GREATLY_IMPROVED_FRACTION = 0.004
GREAT_IMPROVEMENT_RATIO = 0.95
"""A distance below this fraction of that of the search shows a failure, not just incomplete convergence."""
UNSTABLE_OUTPUT_REASON = (
    "The prediction for some examples near the decision boundary changes with their batch. "
    "Run the model in float32."
)


def find_curve_examples(context: CurveContext, attack: AdaptiveAttack) -> np.ndarray:
    """Leave the closest adversarial example of each image in `context.tracker`, and assess the result.

    Args:
        context: The shard and the model. The epsilon of its threat model is the largest radius.
        attack: Supplies the effort and the surrogate, and attacks at fixed radii.

    Returns:
        The intermediate examples, of shape (N, K, H, W, C); see `IntermediateExamples`.
    """
    diagnostics = get_diagnostics(
        context.model, context.threat, attack.surrogate_path or attack.surrogate_model
    )
    search = None
    is_search_trusted = False
    if diagnostics.sources and not context.is_stochastic and len(context.tracker.get_active_indices()):
        search = BoundarySearch(context, diagnostics.sources[0], attack.effort)
        indices_without_gradient = search.run()
        is_search_trusted = not len(indices_without_gradient) and _is_plain_network(context, diagnostics)

    fixed_radius_attacks = FixedRadiusAttacks(context, attack, search)
    search_distances = context.tracker.distance.copy()
    fixed_radius_attacks.attack_at_epsilon()
    if is_search_trusted and not _is_search_refuted(context, search_distances):
        fixed_radius_attacks.attack_below_median()
    if not is_search_trusted or _is_search_refuted(context, search_distances):
        fixed_radius_attacks.attack_at_all_radii()

    is_unverified = fixed_radius_attacks.is_unverified
    if len(unstable_indices := _confirm_examples(context)):
        is_unverified[unstable_indices] = True
        context.assessment.reason = UNSTABLE_OUTPUT_REASON
    context.assessment.is_unverified = is_unverified
    return fixed_radius_attacks.intermediate_examples.finish()


def _is_search_refuted(context: CurveContext, search_distances: np.ndarray) -> bool:
    """Whether `auto` has found closer examples than the search for too many images."""
    distances = context.tracker.distance
    is_greatly_improved = distances < GREAT_IMPROVEMENT_RATIO * np.minimum(search_distances, context.epsilon)
    return bool(
        (distances < search_distances).mean() >= MAX_IMPROVED_FRACTION
        or is_greatly_improved.mean() >= MAX_GREATLY_IMPROVED_FRACTION
    )


def _is_plain_network(context: CurveContext, diagnostics: GradientDiagnostics) -> bool:
    """Whether `auto` would follow only the gradient that the search follows, and would trust it."""
    classifier = context.model.classifier
    has_other_strategy = (
        len(diagnostics.sources) > 1
        or diagnostics.undefended
        or diagnostics.transfer_sources
        or diagnostics.evidence_test.is_discrete
        or classifier.properties.has_detector
        or find_stage(classifier, LatentProjector)
    )
    return diagnostics.is_consistent and not has_other_strategy and not context.quantize


def _confirm_examples(context: CurveContext) -> np.ndarray:
    """Enlarge the perturbations that scoring would not accept, and return the images for which that fails."""
    tracker = context.tracker
    revoked_indices = np.empty(0, int)
    for round_index in range(len(EXTENSION_FACTORS)):
        if not len(indices := tracker.revoke_unconfirmed_examples()):
            break
        revoked_indices = np.union1d(revoked_indices, indices)
        factors = EXTENSION_FACTORS[round_index:]
        extend_examples(context, indices, tracker.x_adv[indices], ATTACK_NAME, factors=factors)
    else:
        revoked_indices = np.union1d(revoked_indices, tracker.revoke_unconfirmed_examples())
    return revoked_indices[np.isinf(tracker.distance[revoked_indices])]
