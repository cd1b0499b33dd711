"""A user's own defense: a function, a PyTorch module, a Keras layer, a `Stage` or a `Detector`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from ..core.backend import Tensor
from ..core.classifier import Classifier, Defense
from ..core.errors import ModelError, require
from ..core.imports import load_object
from ..core.numerics import UINT8_MAX
from ..core.stage import Stage, StraightThroughStage
from ..models.adapters import callables
from ..models.adapters.callables import CallingConvention
from ..models.adapters.introspection import (
    get_display_name,
    is_factory,
    is_torch_model,
    list_captured_objects,
)
from ..models.adapters.keras_classifier import KerasClassifier
from ..models.adapters.numpy_function import NUMERIC_DTYPE_KINDS, SeededBatchFunction
from .network_stage import NetworkStage, check_image_shape


class NumpyStage(StraightThroughStage):
    """Runs a NumPy function as a stage, with the identity as its surrogate.

    `SeededBatchFunction` describes how a stochastic function is called.

    Args:
        function: Maps a float32 array (N, H, W, C) in [0, 1] to images, either in [0, 1] or as uint8 from 0
            to 255. It may modify its argument.
        output_shape: (H, W, C) of its output, or None if that is the shape of its input.
    """

    is_trusted = True
    uses_host_callback = True
    uses_explicit_keys = False

    def __init__(
        self, function: Callable[[np.ndarray], Any], output_shape: tuple[int, ...] | None = None
    ) -> None:
        self.function = function
        self.output_shape = output_shape
        self._batch_function = SeededBatchFunction(self._call_and_validate)

    @property
    def name(self) -> str:
        return get_display_name(self.function)

    def _call_and_validate(self, x: np.ndarray) -> np.ndarray:
        images = _call_numpy_defense(self.function, x)
        shape = (len(x), *(self.output_shape or x.shape[1:]))
        require(
            np.squeeze(images).shape == tuple(size for size in shape if size != 1),
            f"The defense {self.name} received shape {x.shape} and returned shape {images.shape}, where "
            f"{shape} was expected. It must return images of the same shape in every call.",
            ModelError,
        )
        pixel_max = UINT8_MAX if images.dtype == np.uint8 and images.max() > 1 else 1
        return images.reshape(shape).astype(np.float32) / np.float32(pixel_max)

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._batch_function(x, keys, self.output_shape or tuple(x.shape[1:]))

    def wrap(self, classifier: Classifier) -> Classifier:
        defended = super().wrap(classifier)
        if not any(isinstance(value, keras.Layer) for value in list_captured_objects(self.function)):
            return defended
        # `Model.predict` inside a compiled callback can deadlock, as `NumpyClassifier` explains.
        return defended.with_properties(replace(defended.properties, is_traceable=False))


def _call_numpy_defense(function: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    name = get_display_name(function)
    output = function(x.copy())
    require(
        output is not None,
        f"The defense {name} returned None. It must return the batch of images.",
        ModelError,
    )
    images = np.asarray(output)
    require(
        images.dtype.kind in NUMERIC_DTYPE_KINDS,
        f"The defense {name} returned dtype {images.dtype}. It must return numeric images.",
        ModelError,
    )
    require(
        np.isfinite(images).all(),
        f"The defense {name} returned NaN or infinity. It must return finite values.",
        ModelError,
    )
    return images


def _create_numpy_stage(function: Callable[[np.ndarray], Any], images: np.ndarray) -> Stage:
    outputs = _call_numpy_defense(function, images)
    if np.squeeze(outputs).shape == np.squeeze(images).shape:
        return NumpyStage(function)
    shape = (*outputs.shape, 1) if outputs.ndim == 3 else outputs.shape
    check_image_shape(get_display_name(function), input_shape=images.shape, output_shape=shape)
    return NumpyStage(function, output_shape=shape[1:])


def _create_stage(function: Any, images: np.ndarray) -> Stage:
    """Infer the framework of `function` from its type, or else by calling it."""
    name = get_display_name(function)

    def create_keras_stage(network: Classifier) -> Stage:
        return NetworkStage(network, images, name=name, channels_first=False)

    def create_torch_stage() -> Stage:
        network = callables.create_torch_network(function, role="defense")
        return NetworkStage(network, images, name=name, channels_first=True)

    def adapt_torch_function() -> Stage:
        callables.check_torch_function(function, images.transpose(callables.CHANNELS_FIRST))
        return create_torch_stage()

    if isinstance(function, keras.Layer):
        if not function.built:
            function(images)
        return create_keras_stage(KerasClassifier(function))
    if is_torch_model(function):
        return create_torch_stage()
    return callables.adapt_with_first_convention(
        [
            CallingConvention(
                "a Keras tensor (N, H, W, C)",
                lambda: create_keras_stage(callables.create_keras_function_network(function, images)),
            ),
            CallingConvention("a NumPy array (N, H, W, C)", lambda: _create_numpy_stage(function, images)),
            CallingConvention("a PyTorch tensor (N, C, H, W)", adapt_torch_function),
        ]
    )


def convert_to_defense(value: Any, sample_images: np.ndarray) -> Defense:
    """Return `value` as a `Defense`.

    Args:
        value: An object with a `wrap` method, such as a `Stage` or a `Detector`; a PyTorch module or a Keras
            layer; a function written in one of `keras.ops`, NumPy and PyTorch; or a class that creates one of
            these without arguments.
        sample_images: A few of the images that it receives, as a float32 array (N, H, W, C).

    Raises:
        ConfigError: `value` is none of these.
        ModelError: It does not return images, or it needs another back end.
    """
    if isinstance(value, type):
        value = value()
    if isinstance(value, Defense):
        return value
    require(
        callable(value),
        f"defense has type {type(value).__name__}. Expected a function, a module, a Stage or a Detector.",
    )
    return _create_stage(value, callables.ensure_two_images(sample_images))


def load_defense(path: str) -> Any:
    """Load the argument for `convert_to_defense` that the setting `defense.path` refers to.

    Args:
        path: "file.py:name", where `name` is a defense, or a class or a function without arguments that
            creates one.

    Raises:
        ConfigError: The file or the attribute does not exist, or the attribute is None.
    """
    value = load_object(path, "defense.path")
    defense = value() if is_factory(value) else value
    require(defense is not None, f"defense.path={path} is None or returned None. It must give a defense.")
    return defense
