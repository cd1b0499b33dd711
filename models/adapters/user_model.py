"""Adapts a user's model to take images (N, H, W, C) in [0, 1] and to return logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np

from ...core.backend import Tensor
from ...core.backend.active import has_fast_bfloat16, ops, to_arrays, to_tensors
from ...core.classifier import Classifier, ForwardOptions, HookPoint, Prediction
from ...core.errors import ModelError, require
from ...core.properties import ModelProperties
from . import callables
from .callables import CallingConvention, run_network
from .introspection import check_model_type, is_torch_model, is_transformers_model
from .keras_classifier import KerasClassifier
from .label_output import OneHotOutputClassifier, are_class_indices, infer_class_count
from .normalization import Normalization
from .numpy_function import NumpyClassifier

_NO_NORMALIZATION = Normalization()
_MIN_PROBABILITY = 1e-30
_PROBABILITY_SUM_TOLERANCE = 1e-2
_MAX_BFLOAT16_ERROR = 0.02
"""Mean error of the scores in bfloat16, as a fraction of their mean deviation between images."""


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """The input that a user's model expects.

    Args:
        normalization: The mapping of pixel values.
        channels_first: Whether the channel axis precedes the spatial axes.
        reduced_shape: The shape of one input if it has fewer than three axes: (H, W) or (H * W * C,).
    """

    normalization: Normalization
    channels_first: bool = False
    reduced_shape: tuple[int, ...] | None = None

    def convert_images(self, x: Tensor) -> Tensor:
        """Convert images (N, H, W, C) in [0, 1] to this format."""
        if self.normalization.is_stated or self.normalization.pixel_max != 1:
            scale, offset = to_tensors(self.normalization.compute_scale_and_offset(x.shape[-1]))
            x = x * scale + offset
        if self.channels_first:
            x = ops.transpose(x, callables.CHANNELS_FIRST)
        return x if self.reduced_shape is None else ops.reshape(x, (-1, *self.reduced_shape))

    def convert_array(self, images: np.ndarray) -> np.ndarray:
        """Apply `convert_images` to a NumPy array."""
        return np.array(to_arrays(self.convert_images(to_tensors(images))), order="C")


def _is_compatible_shape(declared_shape: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    return len(declared_shape) == len(shape) and all(
        declared_size in (None, size) for declared_size, size in zip(declared_shape, shape, strict=True)
    )


def _infer_input_format(model: keras.Layer, images: np.ndarray, normalization: Normalization) -> InputFormat:
    """Select the first layout of `images` that matches the model's declared input shape."""
    _, height, width, channels = images.shape
    default_format = InputFormat(normalization=normalization)
    flat_shape = (height * width * channels,)
    candidates = [
        ((height, width, channels), default_format),
        ((channels, height, width), replace(default_format, channels_first=True)),
        (flat_shape, replace(default_format, reduced_shape=flat_shape)),
    ]
    if channels == 1:
        candidates.append(((height, width), replace(default_format, reduced_shape=(height, width))))
    batch_shape = getattr(model, "input_shape", None)
    if not isinstance(batch_shape, tuple):
        return default_format
    for shape, input_format in candidates:
        if _is_compatible_shape(batch_shape[1:], shape):
            return input_format
    raise ModelError(
        f"The model takes images of shape {batch_shape[1:]}, but it receives shape {images.shape[1:]}. "
        "Check that the model matches the data set and the output of the defense; with dataset=folder, set "
        "dataset.size and dataset.channels."
    )


@dataclass(frozen=True)
class _ScoreFunction:
    """Maps images (N, H, W, C) in [0, 1] to the network's unprocessed scores (N, output_count)."""

    network: Classifier
    input_format: InputFormat

    def __call__(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Tensor:
        x = options.apply_hook(HookPoint("the model's input"), self.input_format.convert_images(x))
        scores = self.network.predict(x, keys, options).logits
        if len(scores.shape) != 2:
            scores = ops.reshape(scores, (-1, math.prod(scores.shape[1:])))
        return scores


class UserModelAdapter(Classifier):
    """Converts the input and the output of a user's model. `adapt_model` infers the arguments.

    Args:
        network: The user's model as a `KerasClassifier`, a `TorchClassifier` or a `NumpyClassifier`.
        input_format: The input that it expects.
        outputs_probabilities: Whether it returns probabilities, whose logarithms then serve as logits.
        supports_bfloat16: Whether attacks may run it in bfloat16.
        accepts_any_size: Whether it takes images of any height and width.
    """

    def __init__(
        self,
        network: Classifier,
        input_format: InputFormat,
        *,
        outputs_probabilities: bool,
        supports_bfloat16: bool,
        accepts_any_size: bool,
    ) -> None:
        self._compute_scores = _ScoreFunction(network, input_format)
        self._outputs_probabilities = outputs_probabilities
        self._supports_bfloat16 = supports_bfloat16
        self.properties = ModelProperties(
            uses_explicit_keys=False,
            uses_host_callback=network.properties.uses_host_callback,
            runs_user_tensor_code=network.properties.runs_user_tensor_code,
            is_traceable=network.properties.is_traceable,
            accepts_any_size=accepts_any_size,
        )

    def get_variables(self) -> list[Any]:
        return self._compute_scores.network.get_variables()

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        if not self._supports_bfloat16:
            options = replace(options, use_bfloat16=False)
        scores = self._compute_scores(x, keys, options)
        if scores.shape[1] == 1:
            # A binary classifier with one output, which scores class 1.
            class_0_scores = 1 - scores if self._outputs_probabilities else ops.zeros_like(scores)
            scores = ops.concatenate([class_0_scores, scores], axis=1)
        if self._outputs_probabilities:
            scores = ops.log(ops.maximum(scores, _MIN_PROBABILITY))
        return Prediction(scores)


def _adapt_function(function: Callable[..., Any], images: np.ndarray, normalization: Normalization) -> Any:
    """Infer the framework and the layout of `function` by calling it."""
    channels_last = InputFormat(normalization=normalization)
    channels_first = replace(channels_last, channels_first=True)

    def adapt_keras() -> _ScoreFunction:
        network = callables.create_keras_function_network(function, channels_last.convert_array(images))
        return _ScoreFunction(network, channels_last)

    def adapt_numpy(input_format: InputFormat) -> _ScoreFunction:
        return _ScoreFunction(NumpyClassifier(function, input_format.convert_array(images)), input_format)

    def adapt_torch() -> _ScoreFunction:
        inputs = channels_first.convert_array(images)
        callables.check_torch_function(function, inputs)
        network = callables.create_torch_network(function, role="model")
        run_network(network, inputs)
        return _ScoreFunction(network, channels_first)

    # A normalization that does not fit the images is an error under every convention.
    normalization.compute_scale_and_offset(images.shape[-1])
    return callables.adapt_with_first_convention(
        [
            CallingConvention("a Keras tensor (N, H, W, C)", adapt_keras),
            CallingConvention("a NumPy array (N, H, W, C)", partial(adapt_numpy, channels_last)),
            CallingConvention("a PyTorch tensor (N, C, H, W)", adapt_torch),
            CallingConvention("a NumPy array (N, C, H, W)", partial(adapt_numpy, channels_first)),
        ]
    )


def _create_score_function(model: Any, images: np.ndarray, normalization: Normalization) -> _ScoreFunction:
    check_model_type(model)
    if isinstance(model, keras.Layer):
        input_format = _infer_input_format(model, images, normalization)
        if not model.built:
            model(input_format.convert_array(images))
        return _ScoreFunction(KerasClassifier(model), input_format)
    if not is_torch_model(model):
        return _adapt_function(model, images, normalization)
    if is_transformers_model(model):
        # Deferred: `transformers` is an optional dependency.
        from .transformers_model import attach_image_processor

        model = attach_image_processor(model, normalizes=not normalization.is_stated)
    input_format = InputFormat(normalization=normalization, channels_first=True)
    return _ScoreFunction(callables.create_torch_network(model, role="model"), input_format)


def _are_probabilities(scores: np.ndarray) -> bool:
    is_normalized = scores.shape[1] == 1 or np.allclose(
        scores.sum(axis=1), 1, atol=_PROBABILITY_SUM_TOLERANCE
    )
    return bool(is_normalized and scores.min() >= 0 and scores.max() <= 1)


def _supports_bfloat16(compute_scores: _ScoreFunction, images: np.ndarray, scores: np.ndarray) -> bool:
    """Test whether bfloat16 reproduces the float32 `scores`. If it does not, it could mask gradients."""
    if not has_fast_bfloat16():
        return False
    options = ForwardOptions(use_bfloat16=True)
    keys = np.arange(len(images), dtype=np.int32)
    try:
        bfloat16_scores = to_arrays(compute_scores(to_tensors(images), to_tensors(keys), options))
    except (TypeError, RuntimeError):
        return False
    mean_error = np.abs(bfloat16_scores - scores).mean()
    mean_deviation = np.abs(scores - scores.mean(axis=0)).mean()
    return bool(mean_error < _MAX_BFLOAT16_ERROR * mean_deviation)


def _accepts_any_size(network: Classifier, inputs: np.ndarray, output_count: int) -> bool:
    """Test a declaration of any size, which skip connections or custom layers may not honor."""
    if not network.properties.accepts_any_size or inputs.ndim != 4:
        return False
    enlarged = np.pad(inputs[:2], ((0, 0), (0, 1), (0, 1), (0, 0)))
    try:
        return run_network(network, enlarged).size == len(enlarged) * output_count
    except Exception:
        return False


def adapt_model(
    model: Any,
    sample_images: np.ndarray,
    *,
    normalization: Normalization = _NO_NORMALIZATION,
    min_class_count: int = 2,
) -> Classifier:
    """Infer the framework, input layout and output type of a user's model, and wrap it as a classifier.

    Args:
        model: A Keras model, a PyTorch module or exported program, a `transformers` classifier, or a function
            written in one of `keras.ops`, NumPy and PyTorch. It may return logits, probabilities, one score
            for two classes, or class indices.
        sample_images: A few clean images, as a float32 array (N, H, W, C) in [0, 1].
        normalization: The mapping from pixels in [0, 1] to the model's input.
        min_class_count: The number of classes in the data set, for a model that returns class indices.

    Returns:
        A classifier from images (N, H, W, C) in [0, 1] to logits (N, class_count). Whether it is stochastic
        and traceable is still unknown; `apply_defenses` infers that.

    Raises:
        ModelError: The model's type, input shape or output shape is not supported.
    """
    images = callables.ensure_two_images(sample_images)
    compute_scores = _create_score_function(model, images, normalization)
    input_format = compute_scores.input_format
    inputs = input_format.convert_array(images)
    outputs = run_network(compute_scores.network, inputs)
    require(
        outputs.shape[:1] == (len(images),),
        f"The model returned shape {outputs.shape} for {len(images)} images. "
        "It must return one score for each class of each image.",
        ModelError,
    )
    network = callables.support_single_image(compute_scores.network, inputs, outputs.shape)
    scores = outputs.reshape(len(images), -1)
    accepts_any_size = _accepts_any_size(compute_scores.network, inputs, output_count=scores.shape[1])
    returns_labels = are_class_indices(scores)
    if returns_labels:
        class_count = infer_class_count(network, to_tensors(inputs), scores[:, 0], min_class_count)
        network = OneHotOutputClassifier(network, class_count)
    return UserModelAdapter(
        network,
        input_format,
        outputs_probabilities=returns_labels or _are_probabilities(scores),
        supports_bfloat16=not returns_labels and _supports_bfloat16(compute_scores, images, scores),
        accepts_any_size=accepts_any_size,
    )
