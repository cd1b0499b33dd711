"""The back end in use. Importing this module imports Keras."""

import os
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any, cast

import keras

from . import Tensor
from .hardware import has_cpu_bfloat16
from .interface import Backend

BACKEND_NAME: str = keras.backend.backend()
backend = cast(Backend, import_module(f"._{BACKEND_NAME}", __package__))
ops: Any = import_module("._torch_ops", __package__) if BACKEND_NAME == "torch" else keras.ops
"""`keras.ops` for the code that runs at every attack step. Its arguments must not be NumPy arrays."""
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8
_MAX_CACHED_CONSTANTS = 64


def is_on_gpu() -> bool:
    """Return whether tensors are on a GPU."""
    return backend.get_device_name() != "cpu"


def has_fast_bfloat16() -> bool:
    """Return whether the device and the back end run convolutions faster in bfloat16."""
    if is_on_gpu():
        return backend.get_compute_capability() >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    if BACKEND_NAME == "tensorflow":
        return has_cpu_bfloat16() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return BACKEND_NAME == "torch" and has_cpu_bfloat16()


def to_tensors(arrays: Any) -> Any:
    """Convert each array in a nested structure to a tensor."""
    return keras.tree.map_structure(keras.ops.convert_to_tensor, arrays)


def to_arrays(tensors: Any) -> Any:
    """Convert each tensor in a nested structure to a NumPy array."""
    return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors)


def cache_constant(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cache a function of Python values that creates a tensor. A traced back end folds it instead."""
    return function if backend.uses_tracing else lru_cache(_MAX_CACHED_CONSTANTS)(function)


@cache_constant
def get_range(length: int, dtype: str) -> Tensor:
    """Return the numbers from 0 to `length` - 1."""
    return keras.ops.arange(length, dtype=dtype)


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """BPDA: return exactly `value` in the forward pass, with the derivative of `surrogate`."""
    return keras.ops.stop_gradient(value) + (surrogate - keras.ops.stop_gradient(surrogate))
