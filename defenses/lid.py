"""Detection by local intrinsic dimensionality (LID)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.backend.active import to_arrays, to_tensors
from ..core.classifier import Classifier, ClassifierWrapper, ForwardOptions, HookPoint, Prediction
from ..core.errors import ModelError, require
from ..core.numerics import UINT8_MAX
from ..core.properties import ModelProperties
from ..core.stage import combine_detector_scores

NEIGHBOR_COUNT = 20

_WEIGHT_NAMES = ("references", "coefficients", "threshold")
_MAX_DIRECT_DISTANCE_SIZE = 1000
"""Layers with at most this many units compute distances from differences, not from a matrix product."""
_RELATIVE_DISTANCE_FLOOR = 1e-5
"""Bounds the cancellation error of the matrix product, relative to the sum of the squared norms."""
_MIN_SQUARED_DISTANCE = 1e-24
_MIN_MEAN_LOG_RATIO = 1e-4
"""Keeps the estimate finite when all neighbors are equidistant."""


def _predict_with_activations(
    classifier: Classifier, x: Tensor, *, keys: Tensor, options: ForwardOptions
) -> tuple[Prediction, list[Tensor]]:
    """Return the prediction, and the input, hidden activations, logits and softmax, each as (N, units)."""
    hidden_activations = []

    def record_activation(point: HookPoint, tensor: Tensor) -> Tensor:
        if point.is_activation:
            hidden_activations.append(tensor)
        return tensor

    prediction = classifier.predict(x, keys, options.with_hook(record_activation))
    require(
        len(hidden_activations) > 0,
        "defense=lid found no activation in the model. Make each activation a separate layer, such as ReLU.",
        ModelError,
    )
    activations = [x, *hidden_activations, prediction.logits, ops.softmax(prediction.logits)]
    return prediction, [
        ops.reshape(ops.cast(tensor, "float32"), (-1, math.prod(tensor.shape[1:]))) for tensor in activations
    ]


class _ReferenceActivations:
    """The activations (reference_count, units) of the reference images at one layer."""

    def __init__(self, activations: np.ndarray) -> None:
        # A variable, because each compiled function would hold several copies of a constant.
        self.transposed = keras.Variable(np.ascontiguousarray(activations.T), trainable=False)
        self._squared_norms = np.square(activations).sum(axis=1)

    def _compute_squared_distances(self, activations: Tensor) -> Tensor:
        references = self.transposed.value
        if activations.shape[1] <= _MAX_DIRECT_DISTANCE_SIZE:
            # Softmax outputs are so close together that the matrix product would cancel catastrophically.
            return ops.sum(ops.square(activations[:, :, None] - references), axis=1)
        squared_norms = ops.sum(ops.square(activations), axis=1, keepdims=True)
        norm_sums = squared_norms + ops.convert_to_tensor(self._squared_norms)
        return ops.maximum(
            norm_sums - 2 * ops.matmul(activations, references), _RELATIVE_DISTANCE_FLOOR * norm_sums
        )

    def estimate_lid(self, activations: Tensor) -> Tensor:
        """Return the maximum-likelihood estimate (N,) of the LID of `activations` (N, units)."""
        negated_nearest, _ = ops.top_k(-self._compute_squared_distances(activations), NEIGHBOR_COUNT)
        log_distances = ops.log(-negated_nearest + _MIN_SQUARED_DISTANCE) / 2
        mean_log_ratio = log_distances[:, -1] - ops.mean(log_distances, axis=1)
        return 1 / ops.maximum(mean_log_ratio, _MIN_MEAN_LOG_RATIO)


class LidFeatures:
    """Estimates the LID of an image at the input, each hidden activation, the logits and the softmax.

    Args:
        classifier: The classifier whose activations are measured.
        reference_images: float32 array (M, H, W, C) in [0, 1], with at least `NEIGHBOR_COUNT` images.

    Raises:
        ConfigError: `classifier` averages several forward passes.
        ModelError: `classifier` has no activation that a hook can reach.
    """

    def __init__(self, classifier: Classifier, reference_images: np.ndarray) -> None:
        options = ForwardOptions()
        require(
            classifier.count_forward_passes(options) == 1,
            "defense=lid cannot read the activations of a defense that averages several passes. "
            "Put that defense before lid.",
        )
        self._classifier = classifier
        _, activations = _predict_with_activations(
            classifier.get_base_classifier(),
            to_tensors(reference_images),
            keys=to_tensors(np.zeros(len(reference_images), np.int32)),
            options=options,
        )
        self._references = [_ReferenceActivations(layer) for layer in to_arrays(activations)]

    def get_variables(self) -> list[Any]:
        """Return the Keras variables that hold the reference activations."""
        return [references.transposed for references in self._references]

    def __call__(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> tuple[Prediction, Tensor]:
        """Return the classifier's prediction for `x` (N, H, W, C), and the estimates (N, layer_count)."""
        prediction, activations = _predict_with_activations(self._classifier, x, keys=keys, options=options)
        estimates = [
            references.estimate_lid(layer)
            for layer, references in zip(activations, self._references, strict=True)
        ]
        return prediction, ops.stack(estimates, axis=1)


class _LidClassifier(ClassifierWrapper):
    def __init__(self, inner: Classifier, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(inner, ModelProperties(has_detector=True))
        self._features = LidFeatures(inner, weights["references"] / np.float32(UINT8_MAX))
        self._coefficients = weights["coefficients"][:, None]
        self._threshold = float(weights["threshold"][0])

    def get_variables(self) -> list[Any]:
        return self.inner.get_variables() + self._features.get_variables()

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        prediction, features = self._features(x, keys, options)
        score = ops.matmul(features, self._coefficients)[:, 0] - self._threshold
        return Prediction(prediction.logits, combine_detector_scores(score, prediction.detector_score))


@dataclass(frozen=True)
class LidDetector:
    """Rejects an image if a linear function of its LID estimates exceeds a threshold.

    The neighbors come from a fixed set of training images, so a decision is independent of the batch.

    Args:
        weights: The arrays that the `lid` recipe fits to one model: `references`, uint8 images (M, H, W, C);
            `coefficients` (layer_count,); and `threshold` (1,).

    Raises:
        ModelError: `weights` lacks one of these arrays.

    References:
        Ma et al., "Characterizing Adversarial Subspaces Using Local Intrinsic Dimensionality", ICLR 2018.
        https://openreview.net/forum?id=B1gJ1L2aW
    """

    weights: Mapping[str, np.ndarray]

    is_trusted = True

    def __post_init__(self) -> None:
        for name in _WEIGHT_NAMES:
            require(
                name in self.weights,
                f"The weights of defense=lid have no array '{name}'. Run task=train defense=lid.",
                ModelError,
            )

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return the defended classifier. See `LidFeatures` for the errors."""
        return _LidClassifier(classifier, self.weights)
