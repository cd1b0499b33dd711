"""Differentiable floating-point versions of PyTorch's quantized operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ...core.backend.active import straight_through


def _unpack_weights(parameters: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    if hasattr(parameters, "unpack"):
        weight, bias = parameters.unpack()
    else:
        weight, bias = torch.ops.quantized.linear_unpack(parameters)
    return weight.dequantize(), None if bias is None else bias.detach()


def _run_linear(x: torch.Tensor, parameters: Any, *_: Any) -> torch.Tensor:
    return functional.linear(x, *_unpack_weights(parameters))


def _run_convolution(x: torch.Tensor, parameters: Any, *_: Any) -> torch.Tensor:
    return functional.conv2d(
        x,
        *_unpack_weights(parameters),
        stride=parameters.stride(),
        padding=parameters.padding(),
        dilation=parameters.dilation(),
        groups=parameters.groups(),
    )


def _run_batch_norm(x: torch.Tensor, *parameters: Any) -> torch.Tensor:
    weight, bias, mean, variance, epsilon, *_ = parameters
    return functional.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


_FLOAT_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "linear": _run_linear,
    "conv2d": _run_convolution,
    "batch_norm2d": _run_batch_norm,
    "add": lambda first, second, *_: first + second,
    "mul": lambda first, second, *_: first * second,
    "cat": lambda tensors, axis, *_: torch.cat(tensors, axis),
    "hardswish": lambda x, *_: functional.hardswish(x),
    "relu6": lambda x, *_: functional.relu6(x),
    "max_pool2d": lambda x, *options: functional.max_pool2d(x, *options),
}
_CONVERSION_NAMES = ("quantize_per_tensor", "quantize_per_tensor_dynamic", "dequantize")


def run_in_floating_point(
    function: Any, args: list[Any], kwargs: dict[str, Any], *, recorded_result: Any
) -> torch.Tensor:
    """Run a quantized ATen operation on floating-point arguments.

    Args:
        function: The operation.
        args: Its arguments, with each quantized tensor replaced by a floating-point one.
        kwargs: Its keyword arguments.
        recorded_result: The result of the quantized operation.

    Returns:
        The quantized result as floats, with the derivative of the floating-point operation. An operation
        that has no floating-point version here gets no derivative.
    """
    name = function.overloadpacket.__name__
    if name in _CONVERSION_NAMES:
        result = args[0]
    elif function.namespace != "quantized" and not name.startswith("quantized_"):
        return function(*args, **kwargs)
    else:
        base_name = name.removeprefix("quantized_").removesuffix("_fp16").removesuffix("_dynamic")
        float_function = _FLOAT_FUNCTIONS.get(base_name.removesuffix("_relu"))
        if float_function is None:
            return recorded_result.dequantize()
        result = float_function(*args)
        if base_name.endswith("_relu"):
            result = functional.relu(result)
    return straight_through(recorded_result.dequantize(), result)
