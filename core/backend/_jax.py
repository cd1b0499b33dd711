"""The `Backend` for JAX. Variables are passed as arguments, because JAX embeds the arrays it captures."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
import numpy as np

from .random_state import preserve_host_random_state, serialize_host_random_state

uses_tracing = True
requires_static_shapes = True
concurrent_batch_count = 1
min_batch_size = 1
has_slow_pool_gradient = jax.default_backend() == "cpu"
preserve_random_state = preserve_host_random_state
serialize_random_state = serialize_host_random_state


def get_device_name() -> str:
    return jax.devices()[0].device_kind


def get_compute_capability() -> int:
    major = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def get_free_memory() -> int | None:
    statistics = jax.devices()[0].memory_stats()
    return statistics["bytes_limit"] - statistics["bytes_in_use"] if statistics else None


@jax.jit
def take_rows(tensor: Any, indices: Any) -> Any:
    return tensor[indices]


def use_full_precision() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def _run_stateless(
    variables: Sequence[Any], values: Sequence[Any], function: Callable[[], Any]
) -> tuple[Any, dict[int, Any]]:
    """Run `function` with `variables` set to `values`. Also return what it assigned, by variable index."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        old_values = [scope.get_current_value(variable) for variable in variables]
        result = function()
        new_values = [scope.get_current_value(variable) for variable in variables]
    return result, {index: value for index, value in enumerate(new_values) if value is not old_values[index]}


def _apply_assignments(variables: Sequence[Any], assignments: dict[int, Any]) -> None:
    for index, value in assignments.items():
        variables[index].assign(value)


def compile(
    function: Callable[..., Any], variables: Sequence[Any], *, uses_host_callback: bool = False
) -> Callable[..., Any]:
    @jax.jit
    def run_pure(values: list[Any], arguments: tuple[Any, ...]) -> tuple[Any, dict[int, Any]]:
        return _run_stateless(variables, values, lambda: function(*arguments))

    def run_compiled(*arguments: Any) -> Any:
        result, assignments = run_pure([variable.value for variable in variables], arguments)
        _apply_assignments(variables, assignments)
        return result

    return run_compiled


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def reuse_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function)


def compute_input_gradient(
    function: Callable[[Any], tuple[Any, Any]], x: Any, *, create_graph: bool = False
) -> tuple[Any, Any]:
    def compute_total_loss(x: Any) -> tuple[Any, Any]:
        losses, auxiliary = function(x)
        return losses.sum(), auxiliary

    return jax.grad(compute_total_loss, has_aux=True)(x)


def compute_weight_gradients(loss: Callable[[], Any], model: Any) -> tuple[Any, Any]:
    variables = model.trainable_variables + model.non_trainable_variables
    non_trainable_values = [variable.value for variable in model.non_trainable_variables]
    (value, assignments), gradients = jax.value_and_grad(
        lambda weights: _run_stateless(variables, weights + non_trainable_values, loss), has_aux=True
    )([variable.value for variable in model.trainable_variables])
    _apply_assignments(variables, assignments)
    return value, gradients


def call_numpy(function: Callable[..., Any], x: Any, *arguments: Any) -> Any:
    return jax.pure_callback(
        lambda *arrays: function(*map(np.asarray, arrays)),
        jax.ShapeDtypeStruct(x.shape, np.float32),
        jax.lax.stop_gradient(x),
        *arguments,
    )
