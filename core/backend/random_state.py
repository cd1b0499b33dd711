"""Saves and restores the global generators of Python and NumPy."""

import pickle
import random
from collections.abc import Generator
from contextlib import contextmanager

import numpy as np


@contextmanager
def preserve_host_random_state() -> Generator[None]:
    """Restore the states of `random` and `numpy.random` on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def serialize_host_random_state() -> bytes:
    """Return bytes that change whenever `random` or `numpy.random` generates a number."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
