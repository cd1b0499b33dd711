"""The losses that attacks minimize.

Each takes `logits` of shape (N, classes), and `labels` and `targets` of shape (N,), and returns shape (N,).
A target of `UNTARGETED` stands for any wrong class.
"""

from collections.abc import Callable

from ..core.backend import Tensor
from ..core.backend.active import get_range, ops
from ..core.criteria import UNTARGETED
from ..core.errors import require

DLR_MIN_CLASS_COUNT = 4
_MASKED_LOGIT = -1e30
_HINGE_SHARPNESS = 2
_ANNEALING_FRACTION = 0.5
_MIN_TEMPERATURE = 1e-3
_DLR_MIN_SCALE = 1e-12

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _get_class_mask(logits: Tensor, classes: Tensor) -> Tensor:
    return classes[:, None] == get_range(logits.shape[-1], "int32")


def _select_logits(logits: Tensor, mask: Tensor) -> Tensor:
    return ops.sum(ops.where(mask, logits, 0.0), axis=1)


class LogitDifferences:
    """The differences between the logit of a goal class and the others, which share their operations.

    The goal class is the target, or the label if there is no target.
    """

    def __init__(self, logits: Tensor, labels: Tensor, targets: Tensor) -> None:
        is_untargeted = targets == UNTARGETED
        mask = _get_class_mask(logits, ops.where(is_untargeted, labels, targets))
        self._logits = logits
        self._sign = ops.where(is_untargeted, 1.0, -1.0)
        self._goal_logit = _select_logits(logits, mask)
        self._other_logits = ops.where(mask, _MASKED_LOGIT, logits)

    def compute_margin(self) -> Tensor:
        """See `margin`."""
        return self._sign * (self._goal_logit - ops.max(self._other_logits, axis=1))

    def compute_log_odds(self) -> Tensor:
        """See `log_odds`."""
        return self._sign * (self._goal_logit - ops.logsumexp(self._other_logits, axis=1))

    def compute_lead_over(self, classes: Tensor) -> Tensor:
        """Return the goal class's logit minus that of each row's entry of `classes`."""
        return self._goal_logit - _select_logits(self._logits, _get_class_mask(self._logits, classes))


def margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Negative exactly when the prediction is the target, or is wrong if there is no target."""
    return LogitDifferences(logits, labels, targets).compute_margin()


def log_odds(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Has the gradient direction of cross-entropy, but never saturates."""
    return LogitDifferences(logits, labels, targets).compute_log_odds()


def cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of the target, or the negated cross-entropy of the label."""
    is_untargeted = targets == UNTARGETED
    mask = _get_class_mask(logits, ops.where(is_untargeted, labels, targets))
    log_probability = _select_logits(ops.log_softmax(logits), mask)
    return ops.where(is_untargeted, log_probability, -log_probability)


def hinge(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Decays once the margin is negative, so that an EOT mean concentrates on the samples that still fail."""
    return ops.softplus(_HINGE_SHARPNESS * margin(logits, labels, targets))


def pairwise_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The label's logit minus the target's, ignoring other classes. Without a target it is `log_odds`."""
    differences = LogitDifferences(logits, labels, ops.full_like(targets, UNTARGETED))
    return ops.where(
        targets == UNTARGETED, differences.compute_log_odds(), differences.compute_lead_over(targets)
    )


def annealed_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """`log_odds` at a temperature proportional to the margin, which makes it independent of scale."""
    absolute_margin = ops.stop_gradient(ops.abs(margin(logits, labels, targets)))
    temperature = (_ANNEALING_FRACTION * absolute_margin + _MIN_TEMPERATURE)[:, None]
    return temperature[:, 0] * log_odds(logits / temperature, labels, targets)


def dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The difference of logits ratio (Croce and Hein, 2020). It needs `DLR_MIN_CLASS_COUNT` classes."""
    require(
        logits.shape[-1] >= DLR_MIN_CLASS_COUNT,
        f"attack.loss=dlr needs {DLR_MIN_CLASS_COUNT} classes or more; the model has {logits.shape[-1]}. "
        "Use attack.loss=margin.",
    )
    top = ops.top_k(logits, DLR_MIN_CLASS_COUNT)[0]
    untargeted_scale = top[:, 0] - top[:, 2] + _DLR_MIN_SCALE
    targeted_scale = top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + _DLR_MIN_SCALE
    return ops.where(
        targets == UNTARGETED,
        margin(logits, labels, targets) / untargeted_scale,
        pairwise_margin(logits, labels, targets) / targeted_scale,
    )


LOSSES: dict[str, Loss] = {
    "margin": margin,
    "log_odds": log_odds,
    "cross_entropy": cross_entropy,
    "hinge": hinge,
    "pairwise_margin": pairwise_margin,
    "annealed_margin": annealed_margin,
    "dlr": dlr,
}
