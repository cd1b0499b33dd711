"""Conversion of any framework's tensors to NumPy arrays. Imports no framework."""

from typing import Any

import numpy as np

from ..core.errors import DataError

_FLOAT32_BYTES = 4
_EXTENSION_FLOAT_PREFIXES = ("bfloat", "float8")
"""Names of the dtypes that TensorFlow and JAX add to NumPy."""


def _convert_value(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < _FLOAT32_BYTES:
            value = value.float()
        return value.numpy()
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return np.asarray([_convert_value(item) for item in value])
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name.startswith(_EXTENSION_FLOAT_PREFIXES) else array


def convert_to_numpy(value: Any, name: str) -> np.ndarray:
    """Return `value` as an array in host memory. bfloat16 becomes float32.

    Args:
        value: An array, a Pillow image, a tensor on any device and in any autograd state, or a list of those.
        name: What `value` holds, such as "images", for the error message.

    Raises:
        DataError: `value` is ragged, or has no dense values.
    """
    try:
        return _convert_value(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"The {name} cannot be converted to an array ({error}). Pass dense {name} of one shape."
        ) from error
