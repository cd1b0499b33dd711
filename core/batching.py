"""Compiles functions of a classifier, and runs them over arrays of any length."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .backend.active import backend, is_on_gpu, to_arrays, to_tensors
from .backend.host_callback import HostCallbackScope
from .classifier import Classifier
from .device_rows import DeviceRows
from .threads import MODEL_LOCK
from .trees import tree_leaves, tree_map

_CPU_VALUES_PER_BATCH = 128 * 32 * 32 * 3
"""128 CIFAR-10 images. On a CPU, larger batches only overflow the cache."""
_GPU_VALUES_PER_BATCH = 8 * _CPU_VALUES_PER_BATCH
"""For a GPU whose free memory is unknown."""
_GPU_BYTES_PER_VALUE = 8192
"""The memory of a float32 gradient of a wide ResNet, for each input value. Larger models halve the batch."""
_MIN_CPU_BATCH_SIZE = 4
_MIN_GPU_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 1024
_MIN_BATCH_SIZE_TO_SUBDIVIDE = 64
_CPU_BATCH_DIVISOR = 8
_PADDED_SIZE_DIVISORS = (16, 4, 1)
_GPU_BATCH_DIVISOR = 4
_OUT_OF_MEMORY_ERROR_NAMES = ("ResourceExhaustedError", "OutOfMemoryError")


def get_default_batch_size(image_shape: tuple[int, ...]) -> int:
    """Return the batch size for images of `image_shape` on the current device."""
    values_per_image = math.prod(image_shape)
    if not is_on_gpu():
        return min(max(_CPU_VALUES_PER_BATCH // values_per_image, _MIN_CPU_BATCH_SIZE), _MAX_BATCH_SIZE)
    free_bytes = backend.get_free_memory()
    value_count = _GPU_VALUES_PER_BATCH if free_bytes is None else free_bytes // _GPU_BYTES_PER_VALUE
    batch_size = min(max(value_count // values_per_image, _MIN_GPU_BATCH_SIZE), _MAX_BATCH_SIZE)
    # A power of two, so that a small change of the free memory does not change the results.
    return 1 << (batch_size.bit_length() - 1)


def get_filled_batch_size(batch_size: int) -> int:
    """Return the number of rows below which a smaller batch saves little time."""
    if not is_on_gpu():
        return 1
    return max(batch_size // _GPU_BATCH_DIVISOR, min(batch_size, _MIN_GPU_BATCH_SIZE))


@dataclass(frozen=True)
class IndexedArray:
    """A lazy `array[indices]`, which is copied only one batch at a time."""

    array: np.ndarray
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: np.ndarray | slice) -> np.ndarray:
        return self.array[self.indices[selection]]


def take_rows(arrays: Any, selection: np.ndarray | slice) -> Any:
    """Index the first axis of each array in a nested structure."""
    return tree_map(lambda array: array[selection], arrays)


@dataclass(frozen=True)
class _BatchPlan:
    """Splits rows into batches of at most `batch_size` rows, and pads them to at least `min_size`."""

    batch_size: int
    min_size: int

    def get_padded_size(self, row_count: int) -> int:
        return next(size for size in self._get_padded_sizes() if size >= row_count)

    def split_rows(self, row_count: int) -> list[range]:
        """Where several batches run concurrently, each thread gets equal work."""
        if backend.requires_static_shapes:
            stride = self._get_padded_sizes()[-1]
        else:
            thread_count = backend.concurrent_batch_count
            batch_count = thread_count * math.ceil(row_count / self.batch_size / thread_count)
            stride = self.get_padded_size(math.ceil(row_count / batch_count))
        return [range(start, min(start + stride, row_count)) for start in range(0, row_count, stride)]

    def _get_padded_sizes(self) -> Sequence[int]:
        """In ascending order. With static shapes, each size costs a compilation."""
        batch_size = self.batch_size
        if not backend.requires_static_shapes:
            return range(min(self.min_size, batch_size), batch_size + 1)
        if is_on_gpu():
            # Compiling a second size takes longer than running the filler rows of this one.
            return [get_filled_batch_size(batch_size)]
        if batch_size >= _MIN_BATCH_SIZE_TO_SUBDIVIDE:
            # A CPU is as efficient on small batches as on large ones, so one size is enough.
            return [batch_size // _CPU_BATCH_DIVISOR]
        return [batch_size // divisor for divisor in _PADDED_SIZE_DIVISORS]


def _load_batch(leaf: Any, rows: range, padded_size: int) -> Any:
    if isinstance(leaf, DeviceRows):
        return leaf[rows.start : rows.stop].gather(padded_size)
    selection = slice(rows.start, rows.stop) if padded_size == len(rows) else np.resize(rows, padded_size)
    return to_tensors(leaf[selection])


def _is_out_of_memory(error: Exception) -> bool:
    return type(error).__name__ in _OUT_OF_MEMORY_ERROR_NAMES or "RESOURCE_EXHAUSTED" in str(error)


class BatchExecutor:
    """Runs functions of one classifier. It owns the threads, the memory limit and the callback errors."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._pool = ThreadPoolExecutor(backend.concurrent_batch_count)
        self._callback_scope = HostCallbackScope()
        self._oom_batch_limits: dict[int, int] = {}
        """For each batch size at which the device ran out of memory, the batch size that replaces it."""

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a function of tensors that calls the classifier, for use in `map_batches`."""
        properties = self._classifier.properties

        def run_in_scope(*arguments: Any) -> Any:
            with self._callback_scope.activate():
                return function(*arguments)

        def run_eagerly(*arguments: Any) -> Any:
            with MODEL_LOCK:
                return run_in_scope(*arguments)

        if backend.uses_tracing and not properties.is_traceable:
            return run_eagerly
        return backend.compile(
            run_in_scope, self._classifier.get_variables(), uses_host_callback=properties.uses_host_callback
        )

    def map_batches(
        self, function: Callable[..., Any], *arguments: Any, batch_size: int, passes_per_row: int = 1
    ) -> Any:
        """Apply `function` to batches of `arguments`, and concatenate its results.

        A batch that exhausts the device's memory is halved until it fits.

        Args:
            function: Takes and returns nested tensors with one row for each row of the batch.
            arguments: Nested arrays or `DeviceRows` of equal length.
            batch_size: The maximum number of network passes in a call.
            passes_per_row: The number of images that the network sees for each row.

        Returns:
            NumPy arrays, nested as the result of `function`.
        """
        return self.map_resident_batches(
            lambda *tensors: (None, function(*tensors)),
            *arguments,
            batch_size=batch_size,
            passes_per_row=passes_per_row,
        )[1]

    def map_resident_batches(
        self, function: Callable[..., Any], *arguments: Any, batch_size: int, passes_per_row: int = 1
    ) -> tuple[DeviceRows, Any]:
        """Like `map_batches`, for a `function` that returns a pair, whose first part stays on the device."""
        row_count = len(tree_leaves(arguments)[0])
        max_rows = max(1, batch_size // passes_per_row)
        min_rows = math.ceil(backend.min_batch_size / passes_per_row)
        while True:
            plan = _BatchPlan(self._oom_batch_limits.get(max_rows, max_rows), min_rows)
            ranges = plan.split_rows(row_count)
            jobs = [
                partial(self._run_batch, function, arguments, rows, plan.get_padded_size(len(rows)))
                for rows in ranges
            ]
            try:
                with backend.use_full_precision():
                    resident_batches, host_batches = zip(*self._run_concurrently(jobs), strict=True)
                return (
                    DeviceRows.from_batches(resident_batches, [len(rows) for rows in ranges]),
                    tree_map(lambda *batches: np.concatenate(batches), *host_batches),
                )
            except Exception as error:
                failed_size = plan.get_padded_size(len(ranges[0]))
                if failed_size == 1 or not _is_out_of_memory(error):
                    raise
                self._oom_batch_limits[max_rows] = failed_size // 2

    def _run_batch(self, function: Callable[..., Any], arguments: Any, rows: range, padded_size: int) -> Any:
        try:
            tensors = tree_map(lambda leaf: _load_batch(leaf, rows, padded_size), arguments)
            resident, outputs = function(*tensors)
            arrays = to_arrays(outputs)
        finally:
            self._callback_scope.raise_pending_error()
        return resident, take_rows(arrays, slice(len(rows)))

    def _run_concurrently(self, jobs: list[Callable[[], Any]]) -> list[Any]:
        properties = self._classifier.properties
        # A user's callback may run a graph itself, which needs a thread that a second batch would occupy.
        has_user_callback = properties.uses_host_callback and not properties.uses_explicit_keys
        if has_user_callback or min(backend.concurrent_batch_count, len(jobs)) == 1:
            return [job() for job in jobs]
        futures = [self._pool.submit(job) for job in jobs]
        try:
            return [future.result() for future in futures]
        finally:
            # After an error, no job may still be running when the caller regains control.
            wait([future for future in futures if not future.cancel()])
