"""What the attacks that minimize the distance share: `cw`, `fmn` and the search of a robustness curve."""

from dataclasses import replace

import numpy as np

from ..core.backend import Tensor
from ..core.backend.active import ops
from ..core.classifier import Classifier
from ..core.norms import l2_norm, linf_norm, sum_rows
from .base import AttackStep
from .context import AttackContext
from .driver import run_attack_loop
from .success import MARGIN_TOLERANCE


def compute_norm(perturbation: Tensor, norm: str) -> Tensor:
    """Return the `norm` of each row, of shape (N,)."""
    return ops.reshape(linf_norm(perturbation) if norm == "linf" else l2_norm(perturbation), (-1,))


def compute_dual_norm(gradient: Tensor, norm: str) -> Tensor:
    """Return the largest inner product of each row with a perturbation whose `norm` is 1, of shape (N,)."""
    return sum_rows(ops.abs(gradient)) if norm == "linf" else compute_norm(gradient, "l2")


def run_minimum_norm_loop(
    context: AttackContext,
    attack_step: AttackStep,
    attack_name: str,
    *,
    attacked: Classifier,
) -> None:
    """Run `attack_step`, whose state holds the closest adversarial iterate in `x`, on the active images.

    The first adversarial iterate is far from the closest one, so every step runs unless the step stops
    early or the defense is stochastic.

    Args:
        context: The shard and the model.
        attack_step: The iteration to run.
        attack_name: Stored with each example.
        attacked: The classifier to differentiate.
    """
    # An example at the decision boundary of one random sample fails on half of the others.
    stops_early = attack_step.stops_early or context.is_stochastic
    indices = context.tracker.get_active_indices()
    result = run_attack_loop(
        context,
        replace(attack_step, stops_early=stops_early),
        attack_name,
        indices=indices,
        surrogate_model=attacked,
    )
    if not stops_early:
        # Projection or rounding can make the closest iterate fail where the one with the lowest margin works.
        rows = np.flatnonzero((result.margin < -MARGIN_TOLERANCE) & ~context.tracker.is_adversarial[indices])
        context.tracker.submit_candidates(indices[rows], result.device_x[rows].download(), attack_name)
