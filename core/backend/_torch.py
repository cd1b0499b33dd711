"""The `Backend` for PyTorch, which runs eagerly."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import keras
import torch

from .random_state import preserve_host_random_state, serialize_host_random_state

uses_tracing = False
requires_static_shapes = False
concurrent_batch_count = 1
min_batch_size = 1
has_slow_pool_gradient = False


def get_device_name() -> str:
    # Keras chooses among KERAS_TORCH_DEVICE, MPS, CUDA and XPU, so a tensor of its own shows the device.
    device = keras.ops.zeros(()).device
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def get_compute_capability() -> int:
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0


def get_free_memory() -> int | None:
    device = keras.ops.zeros(()).device
    if device.type != "cuda":
        return None
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def take_rows(tensor: Any, indices: Any) -> Any:
    return torch.index_select(tensor, 0, indices)


def _list_precision_owners() -> list[Any]:
    """The objects that have an `fp32_precision` setting, which PyTorch 2.9 introduced."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    cuda_owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [*cuda_owners, backends.mkldnn.matmul, backends.mkldnn.conv]


@contextmanager
def use_full_precision() -> Generator[None]:
    # PyTorch has two interfaces for these settings and raises where they disagree, so both are set.
    owners = _list_precision_owners()
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        # The older interface cannot be read once the caller has used the newer one.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cudnn.allow_tf32 = False
        for owner in owners:
            owner.fp32_precision = "ieee"
        stack.enter_context(torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        yield


@contextmanager
def preserve_random_state() -> Generator[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with preserve_host_random_state(), torch.random.fork_rng(devices):
        yield


def serialize_random_state() -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_available() else [])]
    return serialize_host_random_state() + torch.cat(states).numpy().tobytes()


def compile(
    function: Callable[..., Any], variables: Sequence[Any], *, uses_host_callback: bool = False
) -> Callable[..., Any]:
    return torch.no_grad()(function)


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def reuse_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def compute_input_gradient(
    function: Callable[[Any], tuple[Any, Any]], x: Any, *, create_graph: bool = False
) -> tuple[Any, Any]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        losses, auxiliary = function(x)
        if not losses.requires_grad:
            return torch.zeros_like(x), auxiliary
        (gradient,) = torch.autograd.grad(losses.sum(), x, create_graph=create_graph, materialize_grads=True)
        return gradient, auxiliary


def compute_weight_gradients(loss: Callable[[], Any], model: Any) -> tuple[Any, Any]:
    with torch.enable_grad():
        value = loss()
        weights = [variable.value for variable in model.trainable_variables]
        return value.detach(), list(torch.autograd.grad(value, weights))


def call_numpy(function: Callable[..., Any], x: Any, *arguments: Any) -> Any:
    arrays = [tensor.detach().cpu().numpy() for tensor in (x, *arguments)]
    return torch.as_tensor(function(*arrays), device=x.device)
