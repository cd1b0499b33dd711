"""The default attack."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.errors import require
from ...core.stage import LatentProjector, find_stage
from ..base import require_positive
from ..context import AttackContext
from ..diagnostics.gradient_sources import get_diagnostics
from ..reparameterization import ReparameterizationAttack
from . import schedule
from .candidates import ATTACK_NAME
from .deterministic import attack_deterministic, minimize_margins
from .escalation import attack_images_without_gradient, escalate_to_black_box
from .hard_detector import attack_hard_detector
from .phase_runner import PhaseRunner
from .stochastic import attack_stochastic

NO_GRADIENT_REASON = (
    "No gradient of the model, exact or repaired, was shown to work, and attacks without gradients left some "
    "images correct. Supply a differentiable approximation of the model as surrogate= or "
    "attack.surrogate_path=file.py:function, or return logits that are computed with tensor operations."
)
NO_GRADIENT_AT_IMAGE_REASON = (
    "The gradient of the model is zero or not finite at some images, and attacks without gradients left them "
    "correct. Supply a differentiable approximation of the model as surrogate= or "
    "attack.surrogate_path=file.py:function."
)
UNRELATED_SURROGATE_REASON = (
    "Steps along the gradient of the surrogate did not affect the model much more than random steps, and "
    "attacks without gradients left some images correct. Supply a surrogate that is closer to the model, and "
    "check that it takes images in [0, 1]."
)
HARD_DETECTOR_REASON = (
    "Some images can be misclassified within epsilon, but the detector rejected every such example that was "
    "found, and its score has no gradient. Return the real-valued score from Detector.score, before the "
    "comparison with its threshold."
)


@dataclass(frozen=True, kw_only=True)
class AdaptiveAttack:
    """`attack=auto`: diagnoses and repairs the gradients, and then runs PGD by successive halving.

    It is not AutoAttack. `docs/attacks.md` describes the algorithm.

    Args:
        effort: Scales the numbers of steps, target classes and restarts.
        surrogate_path: "file.py:name" of a surrogate, or of a function without arguments that returns one.
        surrogate_model: The surrogate itself: a differentiable model from images in [0, 1] to class scores
            that approximates the defended model. It supplies gradients, and never a reported prediction.

    Raises:
        ConfigError: `effort` is not above 0, or both forms of the surrogate are given.

    References:
        BPDA, EOT and reparameterization: Athalye, Carlini and Wagner, 2018, https://arxiv.org/abs/1802.00420.
        Successive halving: Jamieson and Talwalkar, 2016, https://arxiv.org/abs/1502.07943.
    """

    effort: float = 1.0
    surrogate_path: str | None = None
    surrogate_model: Any = field(default=None, repr=False)
    name = ATTACK_NAME

    def __post_init__(self) -> None:
        require_positive(effort=self.effort)
        require(
            self.surrogate_path is None or self.surrogate_model is None,
            "Both surrogate_path and surrogate_model are given. Pass only one of them.",
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`, and assess whether the remaining ones are robust."""
        user_surrogate = self.surrogate_path or self.surrogate_model
        diagnostics = get_diagnostics(context.model, context.threat, user_surrogate)
        runner = PhaseRunner(context, diagnostics, self.effort)
        if diagnostics.sources:
            attack = attack_stochastic if context.is_stochastic else attack_deterministic
            attack(runner)
        for source in diagnostics.transfer_sources:
            minimize_margins(runner.restrict_to(source))
        has_evidence = escalate_to_black_box(runner)
        if find_stage(context.model.classifier, LatentProjector):
            restarts = runner.scale_count(schedule.REPARAMETERIZATION_RESTARTS)
            ReparameterizationAttack(restarts=restarts).run(context)

        if not has_evidence:
            reason = NO_GRADIENT_REASON if user_surrogate is None else UNRELATED_SURROGATE_REASON
            unverified_indices = {reason: context.tracker.get_active_indices()}
        else:
            unverified_indices = {
                NO_GRADIENT_AT_IMAGE_REASON: attack_images_without_gradient(runner),
                HARD_DETECTOR_REASON: attack_hard_detector(runner),
            }
        is_unverified = np.zeros(len(context.shard.x), bool)
        for reason, indices in unverified_indices.items():
            if len(indices := indices[~context.tracker.is_adversarial[indices]]):
                is_unverified[indices] = True
                context.assessment.reason = reason
        context.assessment.is_unverified = is_unverified
