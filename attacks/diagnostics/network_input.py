"""Finds the input of the network inside a model that contains its own preprocessing defense."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.numerics import MIN_DIVISOR
from .activations import CopyOrder, HookLocation, Recording

_CHANNELS_FIRST = (0, 3, 1, 2)
_MIN_CORRELATION = 0.3
_AFFINE_TOLERANCE = 2e-6
"""The root mean square residual, in pixel units, that float32 rounding explains."""
_IDENTITY_TOLERANCE = 0.25
"""A fit that is this close to the identity at the pixel values 0 and 1 is no normalization."""
_PIXEL_SCALES = (1.0, 255.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkInput:
    """A tensor that is, for each channel, approximately `scale` times the input image plus `offset`.

    Attributes:
        is_exact: The approximation has no error, so no defense precedes the tensor.
    """

    location: HookLocation
    channels_first: bool
    copy_order: CopyOrder
    scale: np.ndarray
    offset: np.ndarray
    is_exact: bool

    def approximate(self, x: Tensor, like: Tensor) -> Tensor:
        """Return the approximation of the tensor `like` at `location`, from the input images `x`."""
        row_size = int(np.prod(x.shape[1:]))
        x = x * ops.convert_to_tensor(self.scale) + ops.convert_to_tensor(self.offset)
        rows = ops.reshape(ops.transpose(x, _CHANNELS_FIRST) if self.channels_first else x, (-1, row_size))
        zeros = self.copy_order.reshape_tensor(ops.zeros_like(like, "float32"), ops.shape(x)[0], row_size)
        copies = zeros + ops.expand_dims(rows, self.copy_order.get_copy_axis())
        return ops.cast(ops.reshape(copies, ops.shape(like)), like.dtype)


def _list_layouts(shape: tuple[int, ...], image_shape: tuple[int, ...]) -> list[bool]:
    """The values of `channels_first` under which a tensor of `shape` may hold images."""
    height, width, channels = image_shape
    if shape[-1] == height * width * channels or (channels == 1 and shape[1:] == (height, width)):
        return [False, True]
    layouts = {False: image_shape, True: (channels, height, width)}
    return [
        channels_first for channels_first, layout in layouts.items() if shape[-3:] == layout and shape[:-3]
    ]


def _fit_input(
    location: HookLocation, tensor: np.ndarray, x: np.ndarray, *, channels_first: bool, order: CopyOrder
) -> tuple[float, NetworkInput]:
    """Regress `tensor` on `x` for each channel, and also return their correlation."""
    channels = x.shape[-1]
    if channels_first:
        copies = np.moveaxis(order.split_copies(tensor, len(x), (channels, *x.shape[1:3])), 2, -1)
    else:
        copies = order.split_copies(tensor, len(x), x.shape[1:])
    values = copies.reshape(-1, channels).astype(np.float64)
    pixels = np.broadcast_to(x, copies.shape).reshape(-1, channels).astype(np.float64)
    covariance = ((values - values.mean(axis=0)) * (pixels - pixels.mean(axis=0))).mean(axis=0)
    correlation = float(np.abs(covariance / (values.std(axis=0) * pixels.std(axis=0) + MIN_DIVISOR)).mean())
    scale = covariance / (pixels.var(axis=0) + MIN_DIVISOR)
    offset = values.mean(axis=0) - scale * pixels.mean(axis=0)
    residual = (values - scale * pixels - offset).std(axis=0) / (np.abs(scale) + MIN_DIVISOR)
    is_exact = bool(residual.max() < _AFFINE_TOLERANCE)
    for pixel_scale in _PIXEL_SCALES:
        # A denoiser reduces the contrast, but the undefended network takes the image itself.
        endpoint_errors = np.abs([offset, scale + offset - pixel_scale]) / pixel_scale
        if not is_exact and endpoint_errors.max() < _IDENTITY_TOLERANCE:
            scale = np.full(channels, pixel_scale)
            offset = np.zeros(channels)
    network_input = NetworkInput(
        location=location,
        channels_first=channels_first,
        copy_order=order,
        scale=scale.astype(np.float32),
        offset=offset.astype(np.float32),
        is_exact=is_exact,
    )
    return correlation, network_input


def find_network_inputs(recording: Recording, x: np.ndarray) -> Iterator[NetworkInput]:
    """Yield each tensor of `recording` that resembles its input images `x`, the last one first."""
    for location, tensor in reversed(recording.activations.items()):
        if tensor.size % x.size or not np.isfinite(tensor).all():
            continue
        fits = [
            _fit_input(location, tensor, x, channels_first=channels_first, order=order)
            for channels_first in _list_layouts(tensor.shape, x.shape[1:])
            for order in (CopyOrder if tensor.size > x.size else [CopyOrder.TILED])
        ]
        correlation, network_input = max(fits, key=lambda fit: fit[0], default=(0, None))
        if network_input and correlation >= _MIN_CORRELATION:
            yield network_input
