"""Calls from tensor code to NumPy functions.

TensorFlow and JAX replace a callback's exception with one of their own. A `HostCallbackScope` therefore
stores the original exception, and raises it once the results have reached the host.
"""

import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from . import Tensor
from .active import backend

_current_scope: ContextVar["HostCallbackScope | None"] = ContextVar("host_callback_scope", default=None)


class HostCallbackScope:
    """Serializes the callbacks of one classifier, and stores their exceptions."""

    def __init__(self) -> None:
        # A user's function need not be thread-safe.
        self._lock = threading.RLock()
        self._errors: list[BaseException] = []

    @contextmanager
    def activate(self) -> Generator[None]:
        """Bind every `call_numpy` that is run or traced inside the `with` statement to this scope."""
        token = _current_scope.set(self)
        try:
            yield
        finally:
            _current_scope.reset(token)

    def wrap_callback(self, function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        """Return a version of `function` that stores its exception, and then returns zeros."""

        def run_callback(x: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
            try:
                with self._lock:
                    return function(x, *arguments)
            except BaseException as error:
                self._errors.append(error)
                return np.zeros_like(x)

        return run_callback

    def raise_pending_error(self) -> None:
        """Raise the first stored exception, if there is one, and discard the others."""
        if errors := self._errors[:]:
            self._errors.clear()
            raise errors[0]


@contextmanager
def propagate_host_errors() -> Generator[None]:
    """Raise, on exit, the original exception of any callback in uncompiled code."""
    scope = HostCallbackScope()
    try:
        with scope.activate():
            yield
    finally:
        scope.raise_pending_error()


def call_numpy(function: Callable[..., np.ndarray], x: Tensor, *arguments: Tensor) -> Tensor:
    """Call a NumPy function from tensor code. The result has no gradient.

    Args:
        function: Takes `x` and `arguments` as arrays, and returns float32 with the shape of `x`.
        x: The first argument.
        arguments: Further tensors.
    """
    if scope := _current_scope.get():
        function = scope.wrap_callback(function)
    return backend.call_numpy(function, x, *arguments)
