"""Per-row norms and the Lp ball. Epsilon is a tensor, so one compiled function serves every value."""

import math
from dataclasses import dataclass

from . import keys as prng
from .backend import Tensor
from .backend.active import ops
from .numerics import MIN_DIVISOR


def _get_feature_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(x.shape)))


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values`, of shape (N,), so that it broadcasts over `like`, of shape (N, ...)."""
    return ops.reshape(values, (-1,) + (1,) * (len(like.shape) - 1))


def sum_rows(x: Tensor) -> Tensor:
    """Return the sum of each row, of shape (N,)."""
    return ops.sum(x, axis=_get_feature_axes(x))


def linf_norm(x: Tensor) -> Tensor:
    """Return the linf norm of each row, in a shape that broadcasts over `x`."""
    return ops.max(ops.abs(x), axis=_get_feature_axes(x), keepdims=True)


def l2_norm(x: Tensor) -> Tensor:
    """Return the l2 norm of each row, in a shape that broadcasts over `x`."""
    return broadcast_rows(ops.sqrt(sum_rows(ops.square(x))), x)


def l2_normalize(x: Tensor) -> Tensor:
    """Scale each row to l2 norm 1. A row of zeros stays zero."""
    # Dividing by the largest value first prevents underflow. XLA may multiply the two divisors together,
    # so a tiny lower bound on both would give 0 / 0.
    largest = linf_norm(x)
    x = x / ops.where(largest > 0, largest, 1.0)
    return x / ops.maximum(l2_norm(x), 1.0)


def select_rows(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Apply `ops.where` to whole rows. `condition` has shape (N,)."""
    return ops.where(broadcast_rows(condition, if_true), if_true, if_false)


@dataclass(frozen=True)
class LpBall:
    """The geometry of a threat model. `norm` is "linf" or "l2"."""

    norm: str

    def project(self, x_adv: Tensor, x: Tensor, epsilon: Tensor) -> Tensor:
        """Project `x_adv` into the ball around `x`, and then into [0, 1]. `epsilon` has shape (N,)."""
        epsilon = broadcast_rows(epsilon, x)
        if self.norm == "linf":
            x_adv = ops.minimum(ops.maximum(x_adv, x - epsilon), x + epsilon)
        else:
            distance = l2_norm(x_adv - x)
            on_boundary = x + (x_adv - x) * (epsilon / ops.maximum(distance, MIN_DIVISOR))
            x_adv = ops.where(distance > epsilon, on_boundary, x_adv)
        return ops.clip(x_adv, 0.0, 1.0)

    def get_steepest_direction(self, gradient: Tensor) -> Tensor:
        """Return the direction of norm 1 that has the largest inner product with `gradient`."""
        return ops.sign(gradient) if self.norm == "linf" else l2_normalize(gradient)

    def sample_boundary(self, keys: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Sample a direction of norm 1: a vertex of the cube, or a point on the sphere."""
        if self.norm == "linf":
            return prng.rademacher(keys, shape)
        return l2_normalize(prng.normal(keys, shape))

    def sample_uniform(self, keys: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Sample uniformly from the unit ball."""
        if self.norm == "linf":
            return 2 * prng.uniform(keys, shape) - 1
        direction = self.sample_boundary(keys, shape)
        magnitude = ops.power(prng.uniform(prng.fold_in(keys, -1)), 1 / math.prod(shape))
        return direction * broadcast_rows(magnitude, direction)
