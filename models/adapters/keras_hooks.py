"""Temporary patches to the layers of a Keras model: forward hooks, bfloat16 and sliced max pooling.

Keras has no forward hooks, so these context managers replace attributes of the live layers and restore
them on exit. No other module modifies a layer. Threads that share a model must hold `MODEL_LOCK`.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import keras
from keras import layers, ops

from ...core.classifier import ForwardOptions, HookPoint
from ...core.stage import name_input_hook_point
from .outputs import ACTIVATION_NAMES
from .pooling import sliced_max_pool

_BFLOAT16_LAYER_TYPES = (
    layers.Conv2D,
    layers.BatchNormalization,
    layers.MaxPooling2D,
    layers.ZeroPadding2D,
    layers.ReLU,
    layers.LeakyReLU,
    layers.Activation,
    layers.Add,
)


def list_operations(model: keras.Layer) -> list[keras.Operation]:
    """List `model`, its layers at any depth, and the `keras.ops` nodes of its functional models.

    Each appears once. Input layers are omitted, because they are never called.
    """
    operations_by_id = {}
    # The only private Keras API in use: the public `Model.layers` omits the sublayers of a plain `Layer`.
    for layer in model._flatten_layers():
        for operation in (layer, *getattr(layer, "operations", ())):
            if not isinstance(operation, layers.InputLayer):
                operations_by_id[id(operation)] = operation
    return list(operations_by_id.values())


@contextmanager
def _patch_attribute(owner: Any, name: str, value: Any) -> Generator[None]:
    """Set an instance attribute, bypassing Keras's `__setattr__`, which would track `value` as state."""
    attributes = vars(owner)
    had_attribute = name in attributes
    original_value = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_attribute:
            attributes[name] = original_value
        else:
            del attributes[name]


def _is_activation(operation: Any) -> bool:
    """Return whether `operation`, which is a layer, a `keras.ops` node or a function, is an activation."""
    name = getattr(operation, "__name__", type(operation).__name__)
    return name.lower().replace("leakyrelu", "leaky_relu") in ACTIVATION_NAMES


def _is_float_batch(value: Any) -> bool:
    return ops.is_tensor(value) and keras.backend.is_float_dtype(value.dtype) and len(value.shape) > 1


def _add_hooks(
    function: Callable[..., Any], output_point: HookPoint, options: ForwardOptions
) -> Callable[..., Any]:
    """Wrap `function` so that its first argument and its result pass through `options.hook`."""
    input_point = HookPoint(name_input_hook_point(output_point.name))

    def apply_hook(point: HookPoint, value: Any) -> Any:
        return options.apply_hook(point, value) if _is_float_batch(value) else value

    @wraps(function)
    def call_with_hooks(*args: Any, **kwargs: Any) -> Any:
        if args:
            args = (apply_hook(input_point, args[0]), *args[1:])
        return apply_hook(output_point, function(*args, **kwargs))

    return call_with_hooks


@contextmanager
def install_hooks(operations: Iterable[keras.Operation], options: ForwardOptions) -> Generator[None]:
    """Pass the input and output of each operation through `options.hook`.

    The hook points are named "input of <name>" and "<name>". An activation that is fused into a layer, as in
    `Dense(activation="relu")`, has its own pair, with the name "relu of <layer name>". Only floating-point
    tensors with at least two axes reach the hook.
    """
    with ExitStack() as stack:
        for operation in operations:
            point = HookPoint(
                operation.name,
                is_activation=_is_activation(operation),
                is_convolution=isinstance(operation, layers.Conv2D),
            )
            hooked_call = _add_hooks(operation.call, point, options)
            stack.enter_context(_patch_attribute(operation, "call", hooked_call))

            activation = getattr(operation, "activation", None)
            # An activation that is a layer is an element of `operations` itself.
            if callable(activation) and not isinstance(activation, keras.Layer):
                name = f"{getattr(activation, '__name__', 'activation')} of {operation.name}"
                point = HookPoint(name, is_activation=_is_activation(activation))
                hooked_activation = _add_hooks(activation, point, options)
                stack.enter_context(_patch_attribute(operation, "activation", hooked_activation))
        yield


@contextmanager
def use_bfloat16(operations: Iterable[keras.Operation]) -> Generator[None]:
    """Compute the convolutional layers among `operations` in bfloat16. Their variables stay in float32."""
    original_policies = [
        (operation, operation.dtype_policy)
        for operation in operations
        if isinstance(operation, _BFLOAT16_LAYER_TYPES)
    ]
    try:
        for layer, _ in original_policies:
            layer.dtype_policy = "mixed_bfloat16"
        yield
    finally:
        for layer, policy in original_policies:
            layer.dtype_policy = policy


@contextmanager
def use_sliced_pooling(operations: Iterable[keras.Operation]) -> Generator[None]:
    """Compute each `MaxPooling2D` among `operations` with `sliced_max_pool`."""
    with ExitStack() as stack:
        for operation in operations:
            # A subclass may override `call`, so only the exact type is replaced.
            if type(operation) is layers.MaxPooling2D:
                stack.enter_context(_patch_attribute(operation, "call", partial(sliced_max_pool, operation)))
        yield
