"""PGD on a Jacobian from finite differences, for a model that returns scores but has no gradient."""

from dataclasses import dataclass

import numpy as np

from ..core.criteria import UNTARGETED
from ..core.numerics import UINT8_MAX
from .base import require_positive
from .context import AttackContext
from .pgd_step import cosine_decay
from .queries import ImageQueries, attack_each_image

_MIN_PROBE_SIZE = 1.01 / UINT8_MAX
"""A smaller probe would not change an input that the model rounds to 8 bits."""
_PROBE_SIZE_FRACTION = 0.25
_MAX_PROBE_SIZE = 0.5
_STEP_SIZE = 0.75
_FINAL_STEP_SIZE = 0.05
_MOMENTUM = 0.5


def _estimate_jacobian(queries: ImageQueries, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logits at `x`, and their Jacobian of shape (classes, H, W, C)."""
    value_epsilon = queries.context.epsilon_per_value
    probe_size = min(max(_PROBE_SIZE_FRACTION * value_epsilon, _MIN_PROBE_SIZE), _MAX_PROBE_SIZE)
    probes = np.where(x.ravel() < 0.5, probe_size, -probe_size).astype(np.float32)
    logits = queries.predict(x[None]).logits[0, 0]
    derivatives = []
    for start in range(0, x.size, queries.max_query_rows):
        positions = np.arange(start, min(start + queries.max_query_rows, x.size))
        probed = np.tile(x.ravel(), (len(positions), 1))
        probed[np.arange(len(positions)), positions] += probes[positions]
        probed_logits = queries.predict(probed.reshape(-1, *x.shape)).logits[:, 0]
        derivatives.append((probed_logits - logits) / probes[positions, None])
    return logits, np.nan_to_num(np.concatenate(derivatives).T.reshape(-1, *x.shape), posinf=0, neginf=0)


def _select_class_pair(
    queries: ImageQueries, x: np.ndarray, logits: np.ndarray, jacobian: np.ndarray
) -> tuple[int, int]:
    """The class whose logit must fall, and the class whose logit must rise."""
    if queries.target != UNTARGETED:
        return int(
            np.where(np.arange(len(logits)) == queries.target, -np.inf, logits).argmax()
        ), queries.target
    gradients = jacobian[queries.label] - jacobian
    clean_margins = logits[queries.label] - logits + (gradients * (queries.x - x)).sum(axis=(1, 2, 3))
    lowest_margins = clean_margins - queries.context.epsilon * queries.compute_norm(gradients, is_dual=True)
    lowest_margins[queries.label] = np.inf
    return queries.label, int(lowest_margins.argmin())


@dataclass(frozen=True, kw_only=True)
class FiniteDifferenceAttack:
    """PGD on a Jacobian that costs one query for each input value. It needs deterministic scores.

    Each step optimizes toward the class that the Jacobian predicts to be nearest.

    Args:
        steps: The number of iterations.

    Raises:
        ConfigError: `steps` is below 1.

    References:
        Bhagoji et al., 2017, https://arxiv.org/abs/1712.09491.
    """

    steps: int = 12
    name = "finite_difference"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        attack_each_image(context, self.name, self._attack_image)

    def _attack_image(self, queries: ImageQueries) -> None:
        x = queries.x
        velocity = np.zeros_like(x)
        for step_index in range(self.steps):
            logits, jacobian = _estimate_jacobian(queries, x)
            falling_class, rising_class = _select_class_pair(queries, x, logits, jacobian)
            gradient = jacobian[falling_class] - jacobian[rising_class]
            if not gradient.any():
                break
            velocity = _MOMENTUM * velocity + gradient / np.linalg.norm(gradient)
            decay = cosine_decay(step_index, self.steps)
            step_size = _FINAL_STEP_SIZE + (_STEP_SIZE - _FINAL_STEP_SIZE) * decay
            direction = queries.get_steepest_direction(-velocity, x)
            x = queries.project(x + step_size * queries.context.epsilon * direction)
            if queries.submit(x):
                break
