"""Process-wide performance tuning. The command line applies it; a Python program has to opt in."""

import ctypes
import gc
import os
import platform
import re
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from typing import IO

from platformdirs import user_cache_path

from ...core.backend.devices import explain_unused_gpu
from ...core.backend.hardware import MAX_CONCURRENT_BATCHES, count_usable_cores, hash_cpu_flags
from ...core.backend.selection import get_loaded_backend, select_backend
from ..config.schema import check_setting
from .console import print_stderr

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MALLOC_THRESHOLD_BYTES = 2**30
_STDERR_DESCRIPTOR = 2
_JAX_CACHE_BYTES = 2**30
_GPU_LOG_PATTERN = re.compile(r"^.*(?:cuda|gpu|dlopen).*$", re.IGNORECASE | re.MULTILINE)


def configure_process(backend_name: str, *, training: bool = False) -> None:
    """Tune the whole process for speed and import the back end. The changes cannot be undone.

    This raises glibc's thresholds for returning memory to the kernel. If Keras is not imported yet, it
    also sets the back end's environment variables that are still unset, imports the back end with its
    log output suppressed, selects Keras's `channels_last` and `float32` defaults whatever `keras.json`
    says, and calls `gc.freeze()`. JAX then keeps its compiled programs in the user's cache directory.
    If a GPU stays unused, it prints why.

    Args:
        backend_name: "tensorflow", "jax" or "torch".
        training: Whether the process trains a model, which runs one batch at a time on all cores.

    Raises:
        ConfigError: The back end is unknown or not installed, or Keras already uses another one.
    """
    check_setting("backend", str(backend_name))
    select_backend(backend_name)
    _configure_malloc(backend_name)
    if get_loaded_backend():
        return
    is_log_requested = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"
    for name, value in get_environment_defaults(count_usable_cores(), training=training).items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryFile() as log_file:
        # TensorFlow's C++ libraries write to the descriptor before they read their log level.
        with _redirect_stderr(log_file), _suspend_gc():
            device_name = _import_backend()
        log_file.seek(0)
        log = log_file.read().decode(errors="replace")
    if is_log_requested:
        print_stderr(log.rstrip())
    if explanation := explain_unused_gpu(backend_name, device_name):
        gpu_log_lines = [] if is_log_requested else _GPU_LOG_PATTERN.findall(log)
        print_stderr("\n  ".join([f"Warning: {explanation}", *gpu_log_lines]))


def _import_backend() -> str:
    """Import Keras and its back end, and return the name of the device."""
    import keras

    from ...core.backend.active import backend

    keras.config.set_image_data_format("channels_last")
    keras.config.set_floatx("float32")
    return backend.get_device_name()


def get_environment_defaults(core_count: int, *, training: bool) -> dict[str, str]:
    """Return the environment variables that tune the back ends for `core_count` usable cores."""
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        # TensorFlow disables oneDNN on some CPUs on which it doubles the speed of a gradient.
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Nodes with different CPUs may share a home directory.
        "JAX_COMPILATION_CACHE_DIR": str(user_cache_path("unmask") / f"jax-{hash_cpu_flags()}"),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(_JAX_CACHE_BYTES),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if core_count <= MAX_CONCURRENT_BATCHES and not training:
        # One core for each concurrent batch is much faster than splitting every operation across cores.
        defaults["TF_NUM_INTRAOP_THREADS"] = "1"
    return defaults


def _configure_malloc(backend_name: str) -> None:
    """Keep freed memory in the process: page faults on large arrays can take half of an attack step."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
    mallopt(_M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
    if backend_name == "jax":
        # XLA allocates in its own threads, and only the main arena can hold more than 64 MB.
        mallopt(_M_ARENA_MAX, 1)


@contextmanager
def _suspend_gc() -> Generator[None]:
    """Exclude the imported modules from garbage collection, which takes a quarter of the import time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def _redirect_stderr(file: IO[bytes]) -> Generator[None]:
    sys.stderr.flush()
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        os.dup2(file.fileno(), _STDERR_DESCRIPTOR)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
