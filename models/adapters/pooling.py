"""Max pooling as comparisons of strided slices. On a CPU, XLA differentiates these much faster."""

from functools import reduce

from keras import layers, ops

from ...core.backend import Tensor


def _select_maximum(first: Tensor, second: Tensor) -> Tensor:
    """On a tie, `first` receives the whole gradient, as in the back ends' native pooling."""
    return ops.where(ops.logical_or(second > first, ops.isnan(second)), second, first)


def _slice_axis(x: Tensor, axis: int, axis_slice: slice) -> Tensor:
    leading_slices = (slice(None),) * axis
    return x[(*leading_slices, axis_slice)]


def _pool_axis(x: Tensor, *, axis: int, window: int, stride: int, padding: str) -> Tensor:
    if padding == "same":
        total_padding = max(window - 1 - (x.shape[axis] - 1) % stride, 0)
        pad_widths = [(0, 0)] * len(x.shape)
        pad_widths[axis] = (total_padding // 2, total_padding - total_padding // 2)
        x = ops.pad(x, pad_widths, constant_values=-float("inf"))
    length = x.shape[axis] - window + 1
    shifted = (_slice_axis(x, axis, slice(offset, offset + length, stride)) for offset in range(window))
    return reduce(_select_maximum, shifted)


def sliced_max_pool(layer: layers.MaxPooling2D, x: Tensor) -> Tensor:
    """Compute `layer(x)`, with the same value and gradient, without a pooling kernel.

    Args:
        layer: Supplies the window, strides, padding and data format.
        x: Tensor of shape (N, H, W, C), or (N, C, H, W) for a channels-first layer.
    """
    axes = (1, 2) if layer.data_format == "channels_last" else (2, 3)
    # Width before height, so that a tie goes to the first element in row-major order.
    for axis, window, stride in reversed(list(zip(axes, layer.pool_size, layer.strides, strict=True))):
        x = _pool_axis(x, axis=axis, window=window, stride=stride, padding=layer.padding)
    return x
