"""Selects the back end before Keras is imported."""

import os
import sys

from ..errors import require
from ..imports import require_extra

BACKENDS = ("tensorflow", "jax", "torch")


def get_loaded_backend() -> str | None:
    """Return the back end on which Keras runs, or None if Keras has not been imported."""
    return sys.modules["keras"].backend.backend() if "keras" in sys.modules else None


def require_backend(name: str) -> None:
    """Raise `ConfigError`, naming the extra to install, if the back end `name` is not installed."""
    require_extra(name, extra=name, purpose=f"backend={name}")


def select_backend(name: str) -> None:
    """Make Keras load the back end `name`. This sets `KERAS_BACKEND` and changes nothing else.

    Raises:
        ConfigError: That back end is not installed, or Keras already runs on another.
    """
    if loaded_name := get_loaded_backend():
        require(
            loaded_name == name, f"Keras already runs on {loaded_name}. Use a new process for backend={name}."
        )
        return
    require_backend(name)
    os.environ["KERAS_BACKEND"] = name
