"""Infers the framework of a user's model or defense, and runs it as a `Classifier`.

The `logits` of that classifier are the callable's raw output: scores for a model, and images for a defense.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import BACKEND_NAME, to_arrays, to_tensors
from ...core.backend.host_callback import propagate_host_errors
from ...core.classifier import Classifier, ClassifierWrapper, ForwardOptions, HookPoint, Prediction
from ...core.errors import ModelError, require
from .introspection import list_captured_objects
from .keras_classifier import KerasClassifier
from .outputs import select_logits

CHANNELS_FIRST = (0, 3, 1, 2)
CHANNELS_LAST = (0, 2, 3, 1)


class WrongFrameworkError(Exception):
    """A callable is not written in the framework that was tried."""


class CallingConvention(NamedTuple):
    """One way to call a function. `adapt` raises an exception if the function does not follow it."""

    description: str
    adapt: Callable[[], Any]


def ensure_two_images(images: np.ndarray) -> np.ndarray:
    """Repeat a single image, because a batch axis of size 1 is ambiguous in a callable's output."""
    return images if len(images) > 1 else np.repeat(images, 2, axis=0)


def run_network(network: Classifier, inputs: Any) -> np.ndarray:
    """Return the raw output of `network` for a batch, without compiling it."""
    keys = np.arange(len(inputs), dtype=np.int32)
    with propagate_host_errors():
        return to_arrays(network.predict(to_tensors(inputs), to_tensors(keys), ForwardOptions()).logits)


def _rank_error(error: Exception) -> tuple[bool, bool]:
    """A `ModelError` means that the function ran. A `TypeError` usually means only a foreign array type."""
    return isinstance(error, ModelError), not isinstance(error, TypeError | AttributeError)


def adapt_with_first_convention(conventions: Sequence[CallingConvention]) -> Any:
    """Return the result of the first convention that a function follows.

    Raises:
        Exception: The function follows none. It is the most specific error, with a note for each convention.
    """
    errors: dict[str, Exception] = {}
    for convention in conventions:
        try:
            return convention.adapt()
        except WrongFrameworkError:
            continue
        except Exception as error:
            errors[convention.description] = error
    error = max(errors.values(), key=_rank_error)
    for description, other_error in errors.items():
        error.add_note(f"Called with {description}, it raised {other_error!r}.")
    raise error


def _require_torch_backend(role: str) -> None:
    require(
        BACKEND_NAME == "torch",
        f"The {role} is written in PyTorch, but Keras runs on {BACKEND_NAME}. On the command line, set "
        "backend=torch. In Python, set KERAS_BACKEND=torch before Keras is first imported.",
        ModelError,
    )


def create_torch_network(model: Any, role: str) -> Classifier:
    """Return a PyTorch module, exported program or function as a classifier that takes (N, C, H, W).

    Args:
        model: The module, program or function.
        role: "model" or "defense", for error messages.

    Raises:
        ModelError: The back end is not PyTorch.
    """
    _require_torch_backend(role)
    # Deferred: PyTorch is an optional dependency.
    from .torch_classifier import TorchClassifier
    from .torch_function import convert_to_module

    return TorchClassifier(convert_to_module(model))


def check_torch_function(function: Callable[..., Any], inputs: np.ndarray) -> None:
    """Raise an exception unless `function` may be written in PyTorch, and takes `inputs`."""
    if "torch" not in sys.modules:
        raise WrongFrameworkError
    if BACKEND_NAME != "torch":
        # Deferred: PyTorch is an optional dependency.
        from .torch_function import convert_to_module

        convert_to_module(function).eval()(sys.modules["torch"].tensor(inputs))


class _FunctionLayer(keras.Layer):
    """The layers that the function captures are its sublayers, so that hooks reach them."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__(name="function")
        self._captured_layers = [
            value for value in list_captured_objects(function) if isinstance(value, keras.Layer)
        ]
        self._function = function
        self.built = True

    def call(self, x: Tensor) -> Any:
        return self._function(x)


def create_keras_function_network(function: Callable[..., Any], inputs: np.ndarray) -> Classifier:
    """Return a function that is written in `keras.ops` as a classifier.

    Args:
        function: Like every Keras operation, it returns a tensor when it receives a NumPy array or a tensor.
        inputs: A batch that it takes.

    Raises:
        WrongFrameworkError: It returns something else. The function's own exceptions propagate.
    """
    for batch in (inputs.copy(), to_tensors(inputs.copy())):
        if not ops.is_tensor(select_logits(function(batch))):
            raise WrongFrameworkError
    return KerasClassifier(_FunctionLayer(function))


class _PairedBatchClassifier(ClassifierWrapper):
    """Runs a single image as a batch of two copies. Hooks still see a batch of one."""

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        if x.shape[0] != 1:
            return self.inner.predict(x, keys, options)

        def apply_hook_to_first_copy(point: HookPoint, tensor: Tensor) -> Tensor:
            if tensor.shape[0] != 2:
                return options.apply_hook(point, tensor)
            return ops.repeat(options.apply_hook(point, tensor[:1]), 2, axis=0)

        paired_options = replace(options, hook=options.hook and apply_hook_to_first_copy)
        pair = ops.repeat(x, 2, axis=0)
        return Prediction(self.inner.predict(pair, ops.repeat(keys, 2), paired_options).logits[:1])


def support_single_image(network: Classifier, inputs: Any, output_shape: tuple[int, ...]) -> Classifier:
    """Return `network`, wrapped if it mishandles a batch of one, as code that calls `squeeze()` does.

    Args:
        network: A user's model or defense.
        inputs: A batch of at least two inputs, which `network` has processed without error.
        output_shape: The shape of its output for that batch.
    """
    try:
        keeps_batch_axis = run_network(network, inputs[:1]).shape == (1, *output_shape[1:])
    except Exception:
        keeps_batch_axis = False
    return network if keeps_batch_axis else _PairedBatchClassifier(network)
