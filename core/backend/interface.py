"""The interface that each of `_tensorflow`, `_jax` and `_torch` implements as a module."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from . import Tensor


class Backend(Protocol):
    """The operations that `keras.ops` does not provide."""

    uses_tracing: bool
    """Whether `compile` runs the Python code only once, to record it."""
    requires_static_shapes: bool
    """Whether each new batch size costs a compilation."""
    concurrent_batch_count: int
    """The number of batches to run at a time, each from its own thread."""
    min_batch_size: int
    """Smaller batches are padded to this size, because they would be slower."""
    has_slow_pool_gradient: bool
    """Whether the gradient of max pooling costs more than the convolutions around it."""

    def get_device_name(self) -> str:
        """Return "cpu", or the name of the accelerator on which Keras creates tensors."""
        ...

    def get_compute_capability(self) -> int:
        """Return the major compute capability of the NVIDIA GPU in use, or 0."""
        ...

    def get_free_memory(self) -> int | None:
        """Return the bytes of GPU memory that this process can still use, or None if that is unknown."""
        ...

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """Index the first axis with int32 `indices` that are in range, outside a compiled function."""
        ...

    def use_full_precision(self) -> AbstractContextManager[None]:
        """Suspend the caller's TF32, autocast and inference mode, and restore them on exit."""
        ...

    def preserve_random_state(self) -> AbstractContextManager[None]:
        """Restore the state of the global generators of Python, NumPy and the back end on exit."""
        ...

    def serialize_random_state(self) -> bytes:
        """Return bytes that change whenever a generator that `preserve_random_state` restores is used."""
        ...

    def compile(
        self, function: Callable[..., Any], variables: Sequence[Any], *, uses_host_callback: bool = False
    ) -> Callable[..., Any]:
        """Compile a function of nested tensors whose first axes may vary from call to call.

        Args:
            function: The function to compile.
            variables: The Keras variables that it reads or assigns.
            uses_host_callback: It uses `call_numpy`, which TensorFlow cannot compile with XLA.
        """
        ...

    def fuse(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Compile a long chain of element-wise operations that needs no gradient into one kernel."""
        ...

    def reuse_trace(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Trace a small function of tensors once, and not at each of its many calls."""
        ...

    def compute_input_gradient(
        self, function: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor, *, create_graph: bool = False
    ) -> tuple[Tensor, Any]:
        """Differentiate `function` at `x`.

        Args:
            function: Returns (losses, auxiliary outputs).
            x: The input.
            create_graph: The gradient will itself be differentiated.

        Returns:
            The gradient of the summed losses, and the auxiliary outputs.
        """
        ...

    def compute_weight_gradients(self, loss: Callable[[], Tensor], model: Any) -> tuple[Tensor, list[Tensor]]:
        """Return the loss, and its gradient for each trainable variable of the Keras `model`."""
        ...

    def call_numpy(self, function: Callable[..., np.ndarray], x: Tensor, *arguments: Tensor) -> Tensor:
        """The primitive behind `host_callback.call_numpy`, which also handles exceptions."""
        ...
