"""Recognizes PyTorch objects, and finds the models that a function uses. Imports no back end."""

import functools
import inspect
import itertools
import sys
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from typing import Any

from ...core.errors import ModelError, require


def is_torch_module(value: Any) -> bool:
    """Test for a PyTorch module. On that back end Keras layers are modules too, and are excluded."""
    torch = sys.modules.get("torch")
    keras = sys.modules.get("keras")
    is_keras_layer = keras is not None and isinstance(value, keras.Layer)
    return torch is not None and isinstance(value, torch.nn.Module) and not is_keras_layer


def is_exported_program(value: Any) -> bool:
    """Test for a result of `torch.export.export`."""
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(value, export.ExportedProgram)


def is_torch_model(value: Any) -> bool:
    """Test for a PyTorch module or an exported program."""
    return is_torch_module(value) or is_exported_program(value)


def is_transformers_model(value: Any) -> bool:
    """Test for a model of the `transformers` library."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(value, modeling.PreTrainedModel)


def check_model_type(model: Any, parameter_name: str = "model") -> None:
    """Raise `ModelError` unless `model` is an instance that can be called."""
    require(
        callable(model) and not inspect.isclass(model),
        f"{parameter_name} has type {type(model).__name__}. Expected a Keras model, a PyTorch module or a "
        "function of a batch of images. Create the model and load its weights first.",
        ModelError,
    )


def is_factory(value: Any) -> bool:
    """Test for a class, or a function that needs no argument and so cannot be a function of images."""
    if inspect.isclass(value):
        return True
    if not (inspect.isroutine(value) or isinstance(value, functools.partial)):
        return False
    try:
        inspect.signature(value).bind()
    except (TypeError, ValueError):
        return False
    return True


def list_captured_objects(function: Any) -> list[Any]:
    """List the objects to which a callable refers directly: its variables, arguments or attributes."""
    if isinstance(function, functools.partial):
        arguments = [function.func, *function.args, *function.keywords.values()]
        return [*arguments, *list_captured_objects(function.func)]
    if inspect.ismethod(function):
        return [function.__self__, *list_captured_objects(function.__self__)]
    if inspect.isfunction(function):
        # A decorator such as `torch.no_grad` hides the variables of the function inside.
        function = inspect.unwrap(function)
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        return [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
    return list(getattr(function, "__dict__", {}).values())


def list_torch_modules(value: Any) -> list[Any]:
    """Return `[value]` for a PyTorch module, and otherwise the modules that the callable `value` captures."""
    if is_torch_module(value):
        return [value]
    return list(filter(is_torch_module, list_captured_objects(value))) if callable(value) else []


@contextmanager
def preserve_model_state(*models: Any) -> Generator[None]:
    """Restore the mode and the device of each submodule of PyTorch modules on exit.

    Args:
        models: Models and defenses. One that neither is nor captures a PyTorch module is ignored.
    """
    roots: Iterable[Any] = itertools.chain.from_iterable(map(list_torch_modules, models))
    saved_states = []
    for module in itertools.chain.from_iterable(root.modules() for root in roots):
        own_tensors = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
        device = next((tensor.device for tensor in own_tensors), None)
        # A frozen TorchScript module has no `training` attribute.
        if hasattr(module, "training"):
            saved_states.append((module, module.training, device))
    try:
        yield
    finally:
        # Both calls are recursive. Parents precede their children, so each child's own state is set last.
        for module, was_training, device in saved_states:
            # An exported module has no modes.
            with suppress(NotImplementedError):
                module.train(was_training)
            module.training = was_training
            if device is not None:
                module.to(device)


def get_display_name(value: Any) -> str:
    """Return the name of a function or class, or else that of the object's class."""
    return getattr(value, "__name__", type(value).__name__)
