"""The `Backend` for TensorFlow: graph mode on a CPU, where XLA is slower, and XLA on a GPU."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from ..threads import MODEL_LOCK
from .hardware import MAX_CONCURRENT_BATCHES, count_usable_cores, has_cpu_flag
from .random_state import preserve_host_random_state, serialize_host_random_state

_gpus = tf.config.get_visible_devices("GPU")
_gpu_details: dict[str, Any] = tf.config.experimental.get_device_details(_gpus[0]) if _gpus else {}

uses_tracing = True
uses_xla = bool(_gpus)
requires_static_shapes = uses_xla
# One small operation parallelizes badly over threads. A second batch uses the time that they would idle.
concurrent_batch_count = 1 if _gpus else min(MAX_CONCURRENT_BATCHES, count_usable_cores())
# Without AVX-512, oneDNN convolves one image up to 100 times slower than two.
min_batch_size = 1 if _gpus or has_cpu_flag("avx512f") else 2
has_slow_pool_gradient = False
preserve_random_state = preserve_host_random_state
serialize_random_state = serialize_host_random_state


def get_device_name() -> str:
    return _gpu_details.get("device_name", "gpu") if _gpus else "cpu"


def get_compute_capability() -> int:
    return _gpu_details.get("compute_capability", (0,))[0]


def get_free_memory() -> int | None:
    # TensorFlow reports only the memory that is in use.
    return None


def take_rows(tensor: Any, indices: Any) -> Any:
    return tf.gather(tensor, indices)


@contextmanager
def use_full_precision() -> Generator[None]:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def _get_spec_with_dynamic_batch(tensor: Any) -> tf.TensorSpec:
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else [], tensor.dtype)


def compile(
    function: Callable[..., Any], variables: Sequence[Any], *, uses_host_callback: bool = False
) -> Callable[..., Any]:
    graph_function: Any = tf.function(
        lambda *arguments: function(*arguments),
        autograph=False,
        jit_compile=uses_xla and not uses_host_callback,
    )
    concrete_functions: dict[tuple[tf.TensorSpec, ...], Any] = {}

    def run_compiled(*arguments: Any) -> Any:
        signature = tuple(map(_get_spec_with_dynamic_batch, tf.nest.flatten(arguments)))
        with MODEL_LOCK:
            if signature not in concrete_functions:
                specs = tf.nest.pack_sequence_as(arguments, signature)
                concrete_functions[signature] = graph_function.get_concrete_function(*specs)
        return concrete_functions[signature](*arguments)

    return run_compiled


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, autograph=False, jit_compile=True)


def reuse_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, autograph=False, reduce_retracing=True)


def compute_input_gradient(
    function: Callable[[Any], tuple[Any, Any]], x: Any, *, create_graph: bool = False
) -> tuple[Any, Any]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        losses, auxiliary = function(x)
    gradient = tape.gradient(losses, x)
    return tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient), auxiliary


def compute_weight_gradients(loss: Callable[[], Any], model: Any) -> tuple[Any, Any]:
    with tf.GradientTape() as tape:
        value = loss()
    return value, tape.gradient(value, model.trainable_variables)


def call_numpy(function: Callable[..., Any], x: Any, *arguments: Any) -> Any:
    result = tf.numpy_function(function, [tf.stop_gradient(x), *arguments], tf.float32, stateful=False)
    return tf.ensure_shape(result, x.shape)
