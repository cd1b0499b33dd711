"""A residual PixelCNN that predicts a mixture of logistic distributions for each channel value.

Each masked convolution reads five positions: the three pixels above, the left neighbor, and the pixel
itself. Every other operation acts on the last axis only, so PixelDefend's decoder reuses it on a wavefront
of pixels. Pixel values are floats on the uint8 scale, 0 to 255.

References:
    Salimans et al., "PixelCNN++", 2017, for the discretized logistic mixture.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops

from ..core.backend import Tensor
from .weights import assign_weights

KERNEL_TAP_COUNT = 5
MAX_PIXEL_VALUE = 255.0

_NEIGHBOR_COUNT = 4
_PARAMETERS_PER_CHANNEL = 3
"""Mixture logits, mean offsets and log scales."""
_RESIDUAL_SCALE = 16.0
"""uint8 values for each unit of the network, which models small differences between neighbors."""
_PRIOR_WEIGHT = 1e-3
"""Weight of mid-gray in the base prediction. It only matters for the first pixel, which has no neighbor."""
_BRANCH_SCALE = 0.5
_HEAD_VARIANCE_SCALE = 1e-3
_LOG_SCALE_OFFSET = 1.5
_MIN_LOG_SCALE = -2.2
_MAX_LOG_SCALE = 7.0


class LogisticMixture(NamedTuple):
    """Parameters of a mixture on the uint8 scale. Each has shape (..., component_count)."""

    log_weights: Tensor
    means: Tensor
    log_scales: Tensor


def compute_log_probabilities(mixture: LogisticMixture, values: Tensor) -> Tensor:
    """Evaluate the discretized mixture, whose tails belong to the values 0 and 255.

    Args:
        mixture: Parameters of shape (..., component_count).
        values: Integers from 0 to 255 as floats, broadcastable to (..., value_count).

    Returns:
        Log probabilities of shape (..., value_count).
    """
    log_weights, means, log_scales = (parameter[..., None] for parameter in mixture)
    values = values[..., None, :]
    inverse_scales = ops.exp(-log_scales)
    upper = (values + 0.5 - means) * inverse_scales
    lower = (values - 0.5 - means) * inverse_scales
    has_upper_edge = ops.cast(values < MAX_PIXEL_VALUE, "float32")
    has_lower_edge = ops.cast(values > 0, "float32")
    # sigmoid(upper) - sigmoid(lower) is factored into a product, which stays accurate in the tails.
    log_bin_width = ops.log(-ops.expm1(-inverse_scales))
    component_log_probabilities = (
        has_upper_edge * has_lower_edge * log_bin_width
        - has_upper_edge * ops.softplus(-upper)
        - has_lower_edge * ops.softplus(lower)
    )
    return ops.logsumexp(log_weights + component_log_probabilities, axis=-2)


def _count_couplings(channel_count: int) -> int:
    """Count the pairs of channels: the mean of each channel depends linearly on every earlier one."""
    return channel_count * (channel_count - 1) // 2


def _count_outputs_per_component(channel_count: int) -> int:
    return _PARAMETERS_PER_CHANNEL * channel_count + _count_couplings(channel_count)


def _pad_causally(features: Tensor) -> Tensor:
    """Add one row of zeros above, and one column on each side."""
    return ops.pad(features, [(0, 0), (1, 0), (1, 1), (0, 0)])


class PixelCNN(keras.Model):
    """An autoregressive density model of images. Variable names are the keys of the weight files.

    Args:
        channels: Number of image channels.
        filters: Number of filters in each masked convolution.
        depth: Number of masked convolutions.
        components: Number of logistic components in each mixture.
    """

    def __init__(self, channels: int, *, filters: int, depth: int, components: int) -> None:
        super().__init__(name="pixelcnn")
        self.channels = channels
        self.filters = filters
        self.components = components
        # Each neighbor contributes its channels and a validity flag; the base prediction adds its channels.
        input_size = _NEIGHBOR_COUNT * (channels + 1) + channels
        output_size = _count_outputs_per_component(channels) * components
        kernel_shape = (KERNEL_TAP_COUNT, 1, filters, filters)
        self.stem = self._add_kernel("stem", (input_size, filters))
        self.kernels = [self._add_kernel(f"kernel{index}", kernel_shape) for index in range(depth)]
        self.biases = [self.add_weight((filters,), "zeros", name=f"bias{index}") for index in range(depth)]
        self.head = self._add_kernel("head", (2 * filters, output_size), variance_scale=_HEAD_VARIANCE_SCALE)
        self.head_bias = self.add_weight((output_size,), "zeros", name="head_bias")
        self.built = True

    def _add_kernel(self, name: str, shape: tuple[int, ...], variance_scale: float = 1.0) -> keras.Variable:
        return self.add_weight(shape, keras.initializers.VarianceScaling(variance_scale), name=name)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Build the model whose weights are `arrays`. Their shapes determine its size."""
        input_size, filters = arrays["pixelcnn/stem"].shape
        channels = (input_size - _NEIGHBOR_COUNT) // (_NEIGHBOR_COUNT + 1)
        model = cls(
            channels,
            filters=filters,
            depth=sum("kernel" in name for name in arrays),
            components=len(arrays["pixelcnn/head_bias"]) // _count_outputs_per_component(channels),
        )
        assign_weights(model.weights, arrays)
        return model

    def embed_neighbors(self, neighbors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Compute the input features of each pixel from the pixels before it.

        Args:
            neighbors: The upper-left, upper, upper-right and left neighbors, each (..., channels + 1): the
                pixel values followed by a validity flag of 1, or all zeros outside the image.

        Returns:
            The features (..., filters), and the base prediction (..., channels), which is the mean of the
            upper and left neighbors.
        """
        _, upper, _, left = neighbors
        adjacent_sum = upper + left
        base_prediction = (adjacent_sum[..., :-1] + _PRIOR_WEIGHT * (MAX_PIXEL_VALUE / 2)) / (
            adjacent_sum[..., -1:] + _PRIOR_WEIGHT
        )
        residuals = [
            (neighbor[..., :-1] - base_prediction) * neighbor[..., -1:] / _RESIDUAL_SCALE
            for neighbor in neighbors
        ]
        centered_prediction = base_prediction / 64 - 2  # From [0, 256) to [-2, 2).
        validity_flags = [neighbor[..., -1:] for neighbor in neighbors]
        inputs = ops.concatenate([*residuals, centered_prediction, *validity_flags], axis=-1)
        return ops.matmul(inputs, self.stem), base_prediction

    def add_residual(self, layer_index: int, features: Tensor, convolved: Tensor) -> Tensor:
        """Add the output `convolved` of a masked convolution, and its bias, to `features` (..., filters)."""
        return features + _BRANCH_SCALE * (convolved + self.biases[layer_index])

    def apply_head(self, features: Tensor) -> list[Tensor]:
        """Map `features` (..., filters) to raw mixture parameters, each of shape (..., components)."""
        activations = ops.concatenate([ops.relu(features), ops.relu(-features)], axis=-1)
        outputs = ops.matmul(activations, self.head) + self.head_bias
        return ops.split(outputs, outputs.shape[-1] // self.components, axis=-1)

    def compute_mixture(
        self, head_outputs: list[Tensor], base_prediction: Tensor, previous_values: list[Tensor]
    ) -> LogisticMixture:
        """Compute the distribution of the next channel of each pixel.

        Args:
            head_outputs: The result of `apply_head`.
            base_prediction: From `embed_neighbors`, of shape (..., channels).
            previous_values: The values of the pixel's earlier channels, each of shape (..., 1).
        """
        channel = len(previous_values)
        start = _PARAMETERS_PER_CHANNEL * channel
        logits, mean_offsets, log_scales = head_outputs[start : start + _PARAMETERS_PER_CHANNEL]
        means = base_prediction[..., channel : channel + 1] + _RESIDUAL_SCALE * mean_offsets
        first_coupling = _PARAMETERS_PER_CHANNEL * self.channels + _count_couplings(channel)
        for index, value in enumerate(previous_values):
            previous_offsets = head_outputs[_PARAMETERS_PER_CHANNEL * index + 1]
            residual = value - base_prediction[..., index : index + 1] - _RESIDUAL_SCALE * previous_offsets
            # Adjacent channels are strongly correlated, so their coupling is learned relative to 1.
            initial_coupling = 1.0 if index == channel - 1 else 0.0
            means = means + (head_outputs[first_coupling + index] + initial_coupling) * residual
        log_scales = ops.clip(log_scales + _LOG_SCALE_OFFSET, _MIN_LOG_SCALE, _MAX_LOG_SCALE)
        return LogisticMixture(ops.log_softmax(logits), means, log_scales)

    def call(self, pixels: Tensor) -> list[LogisticMixture]:
        """Return one mixture (N, H, W, components) for each channel of `pixels` (N, H, W, channels)."""
        padded = _pad_causally(ops.concatenate([pixels, ops.ones_like(pixels[..., :1])], axis=-1))
        neighbors = [padded[:, :-1, :-2], padded[:, :-1, 1:-1], padded[:, :-1, 2:], padded[:, 1:, :-2]]
        features, base_prediction = self.embed_neighbors(neighbors)
        for layer_index, kernel in enumerate(self.kernels):
            # The sixth tap of the 2 x 3 window is the right neighbor, which must stay zero.
            masked_kernel = ops.pad(kernel, [(0, 1), (0, 0), (0, 0), (0, 0)])
            masked_kernel = ops.reshape(masked_kernel, (2, 3, self.filters, self.filters))
            convolved = ops.conv(_pad_causally(ops.relu(features)), masked_kernel)
            features = self.add_residual(layer_index, features, convolved)
        head_outputs = self.apply_head(features)
        values = ops.split(pixels, self.channels, axis=-1)
        return [
            self.compute_mixture(head_outputs, base_prediction, values[:channel])
            for channel in range(self.channels)
        ]

    def compute_bits_per_value(self, pixels: Tensor) -> Tensor:
        """Return the negative log-likelihood (N,) of `pixels` (N, H, W, channels), in bits per dimension."""
        values = ops.split(pixels, self.channels, axis=-1)
        log_probabilities = [
            compute_log_probabilities(mixture, value)
            for mixture, value in zip(self.call(pixels), values, strict=True)
        ]
        nats = -ops.mean(ops.concatenate(log_probabilities, axis=-1), axis=(1, 2, 3))
        return nats / np.float32(np.log(2))
