"""Adam (Kingma and Ba, 2015) with a separate state for each row, so that images stay independent."""

from typing import NamedTuple

from ..core.backend import Tensor
from ..core.backend.active import ops

_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8


class AdamState(NamedTuple):
    """Moving averages of the gradient and of its square."""

    first_moment: Tensor
    second_moment: Tensor


def init_adam(parameters: Tensor) -> AdamState:
    """Return the initial state for `parameters`."""
    return AdamState(ops.zeros_like(parameters), ops.zeros_like(parameters))


def update_adam(state: AdamState, gradient: Tensor, step_index: Tensor) -> tuple[Tensor, AdamState]:
    """Return the update to subtract, before the learning rate, and the next state. Steps count from 0."""
    first_moment = _BETA_1 * state.first_moment + (1 - _BETA_1) * gradient
    second_moment = _BETA_2 * state.second_moment + (1 - _BETA_2) * ops.square(gradient)
    scale = ops.sqrt(second_moment / (1 - ops.power(_BETA_2, step_index + 1))) + _EPSILON
    update = first_moment / (1 - ops.power(_BETA_1, step_index + 1)) / scale
    return update, AdamState(first_moment, second_moment)
