"""PixelDefend: greedy decoding under a PixelCNN.

A naive decoder runs the network once for each value. However, a pixel depends only on pixels with a smaller
step t = column + 2 * row. So the pixels with equal t, a wavefront, are decoded together from each layer's
cached activations at the three preceding steps. Wavefront tensors have shape (slot_count, N, channels).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.errors import require
from ..core.numerics import UINT8_MAX
from ..core.stage import StraightThroughStage, quantize_to_uint8
from ..models.pixelcnn import (
    KERNEL_TAP_COUNT,
    MAX_PIXEL_VALUE,
    LogisticMixture,
    PixelCNN,
    compute_log_probabilities,
)


def select_most_likely_value(mixture: LogisticMixture, value: Tensor, radius: int) -> Tensor:
    """Return the most likely uint8 value within `radius` of `value` (..., 1). A tie selects the lowest."""
    candidates = ops.clip(value + ops.arange(-radius, radius + 1, dtype="float32"), 0.0, MAX_PIXEL_VALUE)
    best_index = ops.cast(ops.argmax(compute_log_probabilities(mixture, candidates), axis=-1), "float32")
    return ops.clip(value + best_index[..., None] - radius, 0.0, MAX_PIXEL_VALUE)


class _WavefrontSchedule(NamedTuple):
    pixel_indices: np.ndarray
    """(step_count, slot_count): the row-major index of the pixel that each slot decodes at each step."""
    is_occupied: np.ndarray
    """(step_count, slot_count): 1.0 where the slot has a pixel, and 0.0 where it is idle."""
    table_indices: np.ndarray
    """(H * W,): the index of each pixel in the flattened `pixel_indices`."""


def _create_schedule(height: int, width: int) -> _WavefrontSchedule:
    """Assign rows to slots cyclically. A slot is idle for two steps between rows, and acts as the padding."""
    slot_count = (width + 1) // 2 + 1
    step_count = width + 2 * height - 2
    rows, columns = np.indices((height, width)).reshape(2, -1)
    table_indices = (columns + 2 * rows) * slot_count + rows % slot_count
    pixel_indices = np.zeros((step_count, slot_count), np.int32)
    pixel_indices.flat[table_indices] = np.arange(height * width)
    is_occupied = np.zeros((step_count, slot_count), np.float32)
    is_occupied.flat[table_indices] = 1
    return _WavefrontSchedule(pixel_indices, is_occupied, table_indices)


class _NeighborCache(NamedTuple):
    """The inputs of one layer at the neighbors of the wavefront at step t."""

    left: Tensor
    """The wavefront at t - 1."""
    upper_right: Tensor
    """The wavefront at t - 1, shifted down by one row."""
    upper: Tensor
    """The wavefront at t - 2, shifted down by one row."""
    upper_left: Tensor
    """The wavefront at t - 3, shifted down by one row."""

    def get_neighbors(self) -> list[Tensor]:
        """Return the neighbors in the order of the kernel's taps."""
        return [self.upper_left, self.upper, self.upper_right, self.left]

    def advance(self, wavefront: Tensor) -> "_NeighborCache":
        """Return the cache for step t + 1, given the wavefront at step t."""
        shifted = ops.concatenate([wavefront[-1:], wavefront[:-1]])
        return _NeighborCache(
            left=wavefront, upper_right=shifted, upper=self.upper_right, upper_left=self.upper
        )


def _pack_state(decoded: Tensor, caches: list[_NeighborCache]) -> list[Tensor]:
    """Flatten the loop state to a list of tensors, which `ops.fori_loop` accepts on every back end."""
    return [decoded, *(tensor for cache in caches for tensor in cache)]


def _unpack_state(state: list[Tensor]) -> tuple[Tensor, list[_NeighborCache]]:
    size = len(_NeighborCache._fields)
    return state[0], [_NeighborCache(*state[start : start + size]) for start in range(1, len(state), size)]


class PixelDefend(StraightThroughStage):
    """Replaces each value, in raster order, by the nearby value that is most likely under a PixelCNN.

    Args:
        weights: The arrays of a `PixelCNN`, by variable path.
        radius: Maximum change of a value on the uint8 scale, from 0 to 255.

    Raises:
        ConfigError: `radius` is out of range.

    References:
        Song et al., "PixelDefend: Leveraging Generative Models to Understand and Defend against Adversarial
        Examples", ICLR 2018. https://openreview.net/forum?id=rJUYGxbCW
    """

    is_trusted = True
    accepts_any_size = True
    relative_cost = 4

    def __init__(self, weights: Mapping[str, np.ndarray], radius: int = 16) -> None:
        require(
            0 <= radius <= MAX_PIXEL_VALUE,
            f"defense.radius={radius} must be between 0 and 255, on the uint8 scale.",
        )
        self.model = PixelCNN.from_arrays(weights)
        self.radius = radius

    def get_variables(self) -> list[Any]:
        return self.model.weights

    def _decode_wavefront(
        self, wavefront: Tensor, is_occupied: Tensor, caches: list[_NeighborCache]
    ) -> tuple[Tensor, list[_NeighborCache]]:
        """Return the decoded wavefront and the next caches: that of the pixels, then one for each layer."""
        model = self.model
        pixel_cache, *layer_caches = caches
        features, base_prediction = model.embed_neighbors(pixel_cache.get_neighbors())
        activations = []
        for layer_index, (kernel, cache) in enumerate(zip(model.kernels, layer_caches, strict=True)):
            activation = ops.relu(features) * is_occupied
            activations.append(activation)
            receptive_field = ops.concatenate([*cache.get_neighbors(), activation], axis=-1)
            flat_kernel = ops.reshape(kernel, (KERNEL_TAP_COUNT * model.filters, -1))
            features = model.add_residual(layer_index, features, ops.matmul(receptive_field, flat_kernel))

        head_outputs = model.apply_head(features)
        decoded_values = []
        for value in ops.split(wavefront, model.channels, axis=-1):
            mixture = model.compute_mixture(head_outputs, base_prediction, decoded_values)
            decoded_values.append(select_most_likely_value(mixture, value, self.radius))

        validity_flag = ops.ones_like(decoded_values[0])
        flagged_pixels = ops.concatenate([*decoded_values, validity_flag], axis=-1) * is_occupied
        next_caches = [
            cache.advance(layer_input)
            for cache, layer_input in zip(caches, [flagged_pixels, *activations], strict=True)
        ]
        return ops.concatenate(decoded_values, axis=-1), next_caches

    def _create_empty_caches(self, wavefronts: Tensor) -> list[_NeighborCache]:
        channel_counts = [self.model.channels + 1] + [self.model.filters] * len(self.model.kernels)
        caches = []
        for channel_count in channel_counts:
            # Tiled, because the batch size is unknown while the function is traced.
            zeros = ops.tile(ops.zeros_like(wavefronts[0, :, :, :1]), (1, 1, channel_count))
            caches.append(_NeighborCache(zeros, zeros, zeros, zeros))
        return caches

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        schedule = _create_schedule(height, width)
        pixels = ops.reshape(quantize_to_uint8(ops.stop_gradient(x)), (-1, height * width, channels))
        wavefronts = ops.take(ops.transpose(pixels, (1, 0, 2)), schedule.pixel_indices, axis=0)
        is_occupied = ops.convert_to_tensor(schedule.is_occupied[..., None, None])

        def run_step(step: Tensor, state: list[Tensor]) -> list[Tensor]:
            decoded, caches = _unpack_state(state)
            wavefront, caches = self._decode_wavefront(wavefronts[step], is_occupied[step], caches)
            decoded = ops.scatter_update(decoded, ops.reshape(step, (1, 1)), wavefront[None])
            return _pack_state(decoded, caches)

        initial_state = _pack_state(ops.zeros_like(wavefronts), self._create_empty_caches(wavefronts))
        decoded, _ = _unpack_state(ops.fori_loop(0, len(schedule.pixel_indices), run_step, initial_state))
        decoded = ops.reshape(decoded, (schedule.pixel_indices.size, -1, channels))
        pixels = ops.transpose(ops.take(decoded, schedule.table_indices, axis=0), (1, 0, 2))
        return ops.reshape(pixels, (-1, height, width, channels)) / UINT8_MAX
