"""Threads for the stages that run in NumPy or a codec, and the lock that serializes access to a model."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from .backend.hardware import count_usable_cores

_MAX_THREADS = 16
THREAD_COUNT = min(_MAX_THREADS, count_usable_cores())
MODEL_LOCK = threading.RLock()
"""Locked while a model's Python code runs, because forward hooks patch the attributes of its layers."""


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Cached, because finding the loaded libraries takes milliseconds."""
    return ThreadpoolController()


def parallel_map(function: Callable[[np.ndarray], None], index_groups: Iterable[np.ndarray]) -> None:
    """Call `function` on each group of row indices, in up to `THREAD_COUNT` threads."""
    # BLAS threads would busy-wait against these threads and the back end's.
    with (
        _get_threadpool_controller().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(THREAD_COUNT) as pool,
    ):
        list(pool.map(function, index_groups))
