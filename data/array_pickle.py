"""Reads pickles of arrays and plain values. No function that a pickle names is imported or called."""

import io
import pickle
from typing import Any

import numpy as np

_UINT8_CODE = "u1"


class _PickledDtype:
    """Replaces `numpy.dtype`, whose own state could declare fields of Python objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: Any) -> None:
        """Ignore the byte order and the fields."""


class _PickledArray:
    """Replaces a pickled uint8 `numpy.ndarray`, whose values it holds as `array`."""

    array: np.ndarray

    def __init__(self, *_: Any) -> None:
        """Ignore the placeholder shape and dtype. `__setstate__` receives the real ones."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran_order, content = state
        if dtype.code != _UINT8_CODE:
            raise ValueError(f"expected an array of uint8, found {dtype.code}")
        # Python 2 pickled bytes as str.
        buffer = _encode_latin1(content) if isinstance(content, str) else content
        self.array = np.frombuffer(buffer, np.uint8).reshape(shape, order="F" if is_fortran_order else "C")


def _encode_latin1(text: str, *_: Any) -> bytes:
    return text.encode("latin1")


def _create_from_buffer(content: Any, dtype: _PickledDtype, shape: Any, order: str) -> _PickledArray:
    array = _PickledArray()
    array.__setstate__((None, shape, dtype, order == "F", content))
    return array


_REPLACEMENTS = {
    "numpy.dtype": _PickledDtype,
    "numpy.ndarray": _PickledArray,
    "numpy.core.multiarray._reconstruct": _PickledArray,
    "numpy.core.numeric._frombuffer": _create_from_buffer,
    "_codecs.encode": _encode_latin1,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if qualified_name not in _REPLACEMENTS:
            raise ValueError(f"the pickle refers to {module}.{name}, but may contain only arrays")
        replacement = _REPLACEMENTS[qualified_name]
        # A pickle can set attributes on what it loads, so it gets a new function and not the class.
        return lambda *arguments: replacement(*arguments)


def load_array_dictionary(content: bytes) -> dict[str, Any]:
    """Unpickle a dictionary of uint8 arrays and built-in values, written by Python 2 or 3.

    Raises:
        ValueError: `content` is corrupt, or holds any other object.
    """
    try:
        values = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        return {
            key.decode() if isinstance(key, bytes) else key: (
                value.array if isinstance(value, _PickledArray) else value
            )
            for key, value in values.items()
        }
    except Exception as error:
        # Unpickling a corrupt file can raise almost any exception.
        raise ValueError(str(error) or type(error).__name__) from error
