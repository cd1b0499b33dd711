"""`keras.ops` for PyTorch, with the operations of an attack step bound directly to PyTorch's.

PyTorch runs eagerly, so the argument checks of Keras would run at every step. They take about 50 µs for
each operation, which is more than a small network needs for an image. These functions take only tensors
and Python numbers. Every other name resolves to `keras.ops`.
"""

from typing import Any

import keras
import torch
from torch import Tensor

Axis = int | tuple[int, ...]

abs = torch.abs
concatenate = torch.cat
floor = torch.floor
full_like = torch.full_like
logical_and = torch.logical_and
logical_or = torch.logical_or
nan_to_num = torch.nan_to_num
relu = torch.relu
reshape = torch.reshape
right_shift = torch.bitwise_right_shift
sign = torch.sign
sqrt = torch.sqrt
square = torch.square
where = torch.where
zeros_like = torch.zeros_like


def __getattr__(name: str) -> Any:
    return getattr(keras.ops, name)


def cast(x: Any, dtype: str) -> Tensor:
    return x.to(getattr(torch, dtype)) if isinstance(x, Tensor) else keras.ops.cast(x, dtype)


def clip(x: Tensor, x_min: Any, x_max: Any) -> Tensor:
    return torch.clamp(x, x_min, x_max)


def logsumexp(x: Tensor, axis: Axis) -> Tensor:
    return torch.logsumexp(x, axis)


def max(x: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    return torch.amax(x, axis, keepdims)


def maximum(x1: Tensor, x2: Tensor | float) -> Tensor:
    return torch.maximum(x1, x2) if isinstance(x2, Tensor) else torch.clamp_min(x1, x2)


def minimum(x1: Tensor, x2: Tensor | float) -> Tensor:
    return torch.minimum(x1, x2) if isinstance(x2, Tensor) else torch.clamp_max(x1, x2)


def sum(x: Tensor, axis: Axis, keepdims: bool = False) -> Tensor:
    return torch.sum(x, axis, keepdims)


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.permute(axes)


def tile(x: Tensor, repeats: tuple[int, ...]) -> Tensor:
    return torch.tile(x, repeats)
