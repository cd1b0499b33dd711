"""Restores the gradient of a PyTorch computation by recording its ATen operations and replaying them.

The recording also covers `no_grad`, inference mode, TorchScript, custom autograd functions and calls of
`autograd.grad`. The replay runs the same operations with autograd on, and with a straight-through derivative
for those that have none.
"""

from collections.abc import Callable, Generator, Hashable
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.backend.active import straight_through
from ...core.classifier import ForwardOptions, HookPoint
from .outputs import ACTIVATION_NAMES
from .torch_quantization import run_in_floating_point

_STRAIGHT_THROUGH_NAMES = ("round", "floor", "ceil", "trunc")
_CAST_NAME = "to_copy"
_INTEGER_PASS_THROUGH_NAMES = (
    *(_CAST_NAME, "clone", "view", "unsafe_view", "permute", "squeeze", "unsqueeze", "slice", "select"),
    *("cat", "stack", "add", "sub", "mul", "div", "clamp"),
)
_DETACH_NAME = "detach"
_FROM_HOST_NAME = "lift_fresh"
"""The operation that wraps the result of `torch.from_numpy` and `torch.tensor`."""


class _Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    result_keys: list[Hashable]
    argument_keys: dict[int, Hashable]
    """By the `id` of each tensor argument. An in-place operation may change a tensor's key later."""


def _get_key(tensor: torch.Tensor) -> Hashable:
    """Identifies a tensor by its memory, because `detach` and `.data` return aliases."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _map_arguments(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors of an ATen argument, which is at most a list of tensors."""
    if isinstance(value, list | tuple):
        return [_map_arguments(function, element) for element in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def _list_tensors(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    _map_arguments(tensors.append, value)
    return tensors


class _Recorder(TorchDispatchMode):
    """Records every operation. It keeps all tensors alive, so that no two have the same memory."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.constants: dict[Hashable, torch.Tensor] = {}
        """The tensors that no recorded operation created, as they were when first used."""
        self._known_keys = {_get_key(x)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        argument_keys = {}
        for tensor in _list_tensors([*args, *kwargs.values()]):
            key = _get_key(tensor)
            argument_keys[id(tensor)] = key
            if key not in self._known_keys:
                self._known_keys.add(key)
                # The model may modify a buffer later, and the replay must not modify it again.
                self.constants[key] = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.clone()
        result = func(*args, **kwargs)
        result_keys = [_get_key(tensor) for tensor in _list_tensors(result)]
        self._known_keys.update(result_keys)
        self.operations.append(_Operation(func, args, kwargs, result, result_keys, argument_keys))
        return result


class _Replay:
    """Maps each recorded tensor to its differentiable counterpart."""

    def __init__(self, recorder: _Recorder, options: ForwardOptions) -> None:
        self.values = {
            key: tensor.clone().detach() if tensor.is_inference() else tensor.detach()
            for key, tensor in recorder.constants.items()
        }
        self._float_values: dict[Hashable, torch.Tensor] = {}
        """For an integer tensor that was cast from floats, a differentiable tensor with the same values."""
        self._options = options

    def run_operation(self, operation: _Operation, batch_size: int) -> None:
        name = operation.function.overloadpacket.__name__.strip("_")
        if name == _DETACH_NAME or not operation.result_keys:
            return

        def get_replayed_tensor(tensor: torch.Tensor) -> torch.Tensor:
            value = self.values[operation.argument_keys[id(tensor)]]
            return value.dequantize() if value.is_quantized else value

        args = _map_arguments(get_replayed_tensor, operation.args)
        kwargs = {key: _map_arguments(get_replayed_tensor, value) for key, value in operation.kwargs.items()}
        recorded_results = _list_tensors(operation.result)
        is_quantized = operation.function.namespace == "quantized" or any(
            tensor.is_quantized for tensor in (*recorded_results, *_list_tensors(operation.args))
        )
        is_rounding = name in _STRAIGHT_THROUGH_NAMES and args[0].is_floating_point()
        if is_quantized:
            result = run_in_floating_point(operation.function, args, kwargs, recorded_result=operation.result)
        elif is_rounding:
            result = straight_through(
                operation.function(args[0].detach().clone(), *args[1:], **kwargs), args[0]
            )
        else:
            result = operation.function(*args, **kwargs)
            if name in _INTEGER_PASS_THROUGH_NAMES and not _is_in_place(operation):
                result = self._pass_through_integers(operation, name, args, kwargs, result)
        for key, value in zip(operation.result_keys, _list_tensors(result), strict=False):
            if value.is_floating_point() and value.ndim > 1:
                is_batch = len(value) == batch_size
                point = HookPoint(
                    "from_numpy" if name == _FROM_HOST_NAME else name,
                    is_activation=is_batch and name in ACTIVATION_NAMES,
                    is_convolution=is_batch and name == "convolution",
                    has_restored_gradient=is_rounding or is_quantized,
                )
                value = self._options.apply_hook(point, value)
            self.values[key] = value

    def _pass_through_integers(
        self, operation: _Operation, name: str, args: list[Any], kwargs: dict[str, Any], result: torch.Tensor
    ) -> torch.Tensor:
        """Carry the derivative of floats across a cast to integers, arithmetic on those, and a cast back."""
        keys = [operation.argument_keys[id(tensor)] for tensor in _list_tensors(operation.args)]
        is_cast = name == _CAST_NAME
        is_cast_to_integers = is_cast and args[0].requires_grad and not result.is_floating_point()
        if result.dtype == torch.bool or not (
            is_cast_to_integers or any(key in self._float_values for key in keys)
        ):
            return result

        def get_replayed_tensor(tensor: torch.Tensor) -> torch.Tensor:
            key = operation.argument_keys[id(tensor)]
            return self._float_values.get(key, self.values[key])

        float_args = _map_arguments(get_replayed_tensor, operation.args)
        if is_cast:
            surrogate = float_args[0].to(result.device)
        else:
            # Division with rounding has no derivative.
            exact_kwargs = {key: None if key == "rounding_mode" else value for key, value in kwargs.items()}
            surrogate = operation.function(*float_args, **exact_kwargs)
        if result.is_floating_point():
            return straight_through(result, surrogate.to(result.dtype))
        self._float_values[operation.result_keys[0]] = straight_through(result.float(), surrogate.float())
        return result


def _copy_saved_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


@contextmanager
def _disable_attention_fast_path() -> Generator[None]:
    """Without autograd, attention layers select fused operations that have no derivative."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def replay_with_gradients(
    forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, options: ForwardOptions
) -> torch.Tensor:
    """Return `forward(x)`, differentiable with respect to `x` whatever `forward` does with autograd.

    Args:
        forward: The computation. It receives a copy of `x` that needs no gradient.
        x: The input, whose first axis is the batch.
        options: Its hook receives the result of each replayed operation.
    """
    recorded_x = x.detach().clone()
    recorder = _Recorder(recorded_x)
    x_key = _get_key(recorded_x)
    # Restoring the generators makes the replay sample the same random numbers as the recording.
    devices = [x.device] if x.is_cuda else []
    with (
        torch.random.fork_rng(devices),
        torch.jit.optimized_execution(False),  # pyright: ignore[reportPrivateImportUsage]
        _disable_attention_fast_path(),
        torch.no_grad(),
        recorder,
    ):
        recorded_output = forward(recorded_x)
    replay = _Replay(recorder, options)
    replay.values[x_key] = x.clone()
    with ExitStack() as stack:
        if any(map(_is_in_place, recorder.operations)):
            # Code that was written for inference may overwrite a tensor that the backward pass needs.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(_copy_saved_tensor, lambda saved: saved)
            )
        for operation in recorder.operations:
            replay.run_operation(operation, batch_size=len(x))
    return replay.values.get(_get_key(recorded_output), recorded_output)


def _is_in_place(operation: _Operation) -> bool:
    return operation.function.overloadpacket.__name__.endswith("_")
