"""Solvers for min |mask * (u - x)|^2 + weight * TV(u), where TV is the anisotropic total variation.

Both take channels-first images `x` of shape (..., C, H, W), and a `mask` of shape (..., 1, H, W) that is 1
for retained pixels and 0 for dropped ones. Both return images with the shape of `x`, clipped to [0, 1].
"""

from keras import ops

from ..core.backend import Tensor

PRIMAL_DUAL_ITERATIONS = 80
MAX_BREGMAN_SWEEPS = 100
BREGMAN_TOLERANCE = 1e-3
"""The RMS change of one sweep at which split Bregman stops."""
PRIOR_WEIGHT = 1e-3
"""Keeps the mean over the retained neighbors defined where there are none."""

_VERTICAL = -2
_HORIZONTAL = -1
_PRIMAL_STEP_SCALE = 0.05
_DIFFERENCE_SQUARED_NORM = 8
"""Bound on the squared operator norm of the image gradient, which limits the product of the step sizes."""
_PRIOR_VALUE = 0.5
_NEIGHBOR_COUNT = 4
_SUBSTITUTION_ITERATIONS = 12
"""Each iteration at least halves the error of the triangular solve in a sweep."""


def _pad_axis(images: Tensor, axis: int, *, before: int = 0, after: int = 0) -> Tensor:
    pad_widths = [(0, 0)] * len(images.shape)
    pad_widths[axis] = (before, after)
    return ops.pad(images, pad_widths)


def _slice_axis(images: Tensor, axis: int, *, start: int | None = None, stop: int | None = None) -> Tensor:
    return images[..., start:stop, :] if axis == _VERTICAL else images[..., start:stop]


def _compute_differences(images: Tensor, axis: int) -> Tensor:
    return _slice_axis(images, axis, start=1) - _slice_axis(images, axis, stop=-1)


def _compute_divergence(vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Apply the negative adjoint of `_compute_differences` along both axes."""
    return (
        _pad_axis(vertical, _VERTICAL, after=1)
        - _pad_axis(vertical, _VERTICAL, before=1)
        + _pad_axis(horizontal, _HORIZONTAL, after=1)
        - _pad_axis(horizontal, _HORIZONTAL, before=1)
    )


def _sum_neighborhood(images: Tensor) -> Tensor:
    """Sum the 3 x 3 neighborhood of each pixel, with zero padding."""
    for axis in (_VERTICAL, _HORIZONTAL):
        padded = _pad_axis(images, axis, before=1, after=1)
        images = images + _slice_axis(padded, axis, stop=-2) + _slice_axis(padded, axis, start=2)
    return images


def _fill_dropped_pixels(x: Tensor, mask: Tensor) -> Tensor:
    """Replace each dropped pixel by the mean of its retained neighbors."""
    neighbor_sum = _sum_neighborhood(mask * x) + PRIOR_WEIGHT * _PRIOR_VALUE
    neighbor_count = _sum_neighborhood(mask) + PRIOR_WEIGHT
    return mask * x + (1 - mask) * neighbor_sum / neighbor_count


def solve_primal_dual(x: Tensor, mask: Tensor, weight: float) -> Tensor:
    """Approach the minimum with `PRIMAL_DUAL_ITERATIONS` steps of the method of Chambolle and Pock."""
    primal_step = _PRIMAL_STEP_SCALE / weight
    dual_step = 1 / (_DIFFERENCE_SQUARED_NORM * primal_step)
    proximal_weight = 2 * primal_step * mask / (1 + 2 * primal_step * mask)

    def update_dual(dual: Tensor, extrapolated: Tensor, axis: int) -> Tensor:
        return ops.clip(dual + dual_step * _compute_differences(extrapolated, axis), -weight, weight)

    def run_iteration(_: Tensor, state: list[Tensor]) -> list[Tensor]:
        primal, extrapolated, vertical_dual, horizontal_dual = state
        vertical_dual = update_dual(vertical_dual, extrapolated, _VERTICAL)
        horizontal_dual = update_dual(horizontal_dual, extrapolated, _HORIZONTAL)
        updated = primal + primal_step * _compute_divergence(vertical_dual, horizontal_dual)
        updated = updated + proximal_weight * (x - updated)
        return [updated, 2 * updated - primal, vertical_dual, horizontal_dual]

    # Starting from `x` would leak the dropped pixels into the result of a finite number of iterations.
    initial = _fill_dropped_pixels(x, mask)
    initial_duals = [ops.zeros_like(_compute_differences(x, axis)) for axis in (_VERTICAL, _HORIZONTAL)]
    final_state = ops.fori_loop(0, PRIMAL_DUAL_ITERATIONS, run_iteration, [initial, initial, *initial_duals])
    return ops.clip(final_state[0], 0.0, 1.0)


def _shift_forward(images: Tensor, axis: int) -> Tensor:
    """Give each pixel the value of its predecessor along `axis`, and the first pixel zero."""
    return _pad_axis(_slice_axis(images, axis, stop=-1), axis, before=1)


def _solve_raster_order(residual: Tensor, coupling: Tensor) -> Tensor:
    """Solve `change = residual + coupling * (upper change + left change)` for all pixels in parallel.

    This is the change of a Gauss-Seidel sweep, which would otherwise visit one pixel at a time.
    """

    def substitute(_: Tensor, change: Tensor) -> Tensor:
        return residual + coupling * (_shift_forward(change, _VERTICAL) + _shift_forward(change, _HORIZONTAL))

    return ops.fori_loop(0, _SUBSTITUTION_ITERATIONS, substitute, residual)


def _compute_border_differences(u: Tensor, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the differences from each pixel of `u` to its successor and to its predecessor along `axis`.

    The values beyond the border are those of `x`, reflected.
    """
    size = x.shape[axis]
    first, last = (
        _slice_axis(x, axis, start=index, stop=index + 1) for index in (min(1, size - 1), max(size - 2, 0))
    )
    successors = ops.concatenate([_slice_axis(u, axis, start=1), last], axis=axis)
    predecessors = ops.concatenate([first, _slice_axis(u, axis, stop=-1)], axis=axis)
    return successors - u, predecessors - u


def solve_split_bregman(x: Tensor, mask: Tensor, weight: float) -> Tensor:
    """Run raster-order split Bregman sweeps from the whole image, as the code of Athalye et al. does.

    Each image stops once a sweep changes it by at most `BREGMAN_TOLERANCE`, which is far from the minimum.
    So the result still depends on the dropped pixels.
    """
    # The penalty on the split variables is twice the weight of the data term, 2 / weight.
    shrink_threshold = weight / 4
    data_weight = mask / 2
    coupling = 1 / (_NEIGHBOR_COUNT + data_weight)

    def run_sweep(
        sweep_index: Tensor, is_active: Tensor, u: Tensor, *axis_states: Tensor
    ) -> tuple[Tensor, ...]:
        residual = data_weight * (x - u)
        next_states = []
        # For each axis: the Bregman variable b, and the split variable minus b.
        for axis, bregman, offset in ((_VERTICAL, *axis_states[:2]), (_HORIZONTAL, *axis_states[2:])):
            forward, backward = _compute_border_differences(u, x, axis)
            next_bregman = ops.clip(forward + bregman, -shrink_threshold, shrink_threshold)
            next_offset = forward + bregman - 2 * next_bregman
            # In raster order, the predecessor's variables are already updated and the pixel's own are not.
            residual = residual + forward + backward + _shift_forward(next_offset, axis) - offset
            next_states += [next_bregman, next_offset]
        change = is_active * _solve_raster_order(coupling * residual, coupling)
        mean_squared_change = ops.mean(ops.square(change), axis=(-3, -2, -1), keepdims=True)
        is_active = ops.cast(mean_squared_change > BREGMAN_TOLERANCE**2, "float32")
        return sweep_index + 1, is_active, u + change, *next_states

    def needs_sweep(sweep_index: Tensor, is_active: Tensor, *_: Tensor) -> Tensor:
        return ops.logical_and(sweep_index < MAX_BREGMAN_SWEEPS, ops.max(is_active) > 0)

    zeros = ops.zeros_like(x)
    initial_state = (ops.zeros((), "int32"), ops.ones_like(x[..., :1, :1, :1]), x, zeros, zeros, zeros, zeros)
    _, _, u, *_ = ops.while_loop(needs_sweep, run_sweep, initial_state)
    return ops.clip(u, 0.0, 1.0)
