"""Thermometer encoding."""

import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.stage import Stage

_QUANTIZATION_FACTOR = 0.99999
"""Just below 1, so that the value 1.0 belongs to the highest level."""


def _merge_level_axis(bits: Tensor) -> Tensor:
    """Reshape (N, H, W, C, levels) to (N, H, W, C * levels)."""
    return ops.reshape(bits, (-1, *bits.shape[1:3], bits.shape[3] * bits.shape[4]))


class ThermometerEncoding(Stage):
    """Encodes each value as 16 bits, where bit k is 1 if the value's quantization level is at least k.

    Images (N, H, W, C) become encodings (N, H, W, 16 * C), so the classifier must be trained on encodings.
    The stage implements the `Quantizer` protocol, which LS-PGA requires.

    References:
        Buckman et al., "Thermometer Encoding: One Hot Way To Resist Adversarial Examples", ICLR 2018.
        https://openreview.net/forum?id=S18Su--CW
    """

    is_trusted = True
    accepts_any_size = True
    outputs_images = False
    levels = 16

    def quantize(self, x: Tensor) -> Tensor:
        """Return the level, from 0 to 15 as a float, of each value of `x` in [0, 1]."""
        return ops.floor(_QUANTIZATION_FACTOR * self.levels * x)

    def get_level_center(self, level: Tensor) -> Tensor:
        """Return the midpoint, in [0, 1], of each quantization level."""
        return (level + 0.5) / self.levels

    def encode_probabilities(self, probabilities: Tensor) -> Tensor:
        """Return the expected encoding (N, H, W, 16 * C) under level probabilities (N, H, W, C, 16)."""
        encoding_by_level = np.tril(np.ones((self.levels, self.levels), np.float32))
        bits = ops.matmul(ops.reshape(probabilities, (-1, self.levels)), encoding_by_level)
        return _merge_level_axis(ops.reshape(bits, (-1, *probabilities.shape[1:])))

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        level = ops.stop_gradient(self.quantize(x))
        bits = ops.arange(self.levels, dtype="float32") <= level[..., None]
        return _merge_level_axis(ops.cast(bits, "float32"))

    def surrogate(self, x: Tensor, keys: Tensor) -> Tensor:
        """Model each bit as a ramp centered on its threshold: a value gets the gradient of its nearest bit.

        The ramps of Athalye et al. end at the thresholds, which leaves the highest level with no gradient.
        """
        bit_indices = np.arange(self.levels, dtype=np.float32)
        nearest_bit = ops.stop_gradient(ops.clip(ops.round(self.levels * x), 1.0, self.levels - 1.0))
        is_nearest = ops.cast(nearest_bit[..., None] == bit_indices, "float32")
        return _merge_level_axis(is_nearest * (self.levels * x)[..., None])
