"""The base models and the case type of wrapped_models.py. Importing this module loads no back end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unmask.models.weights import BUILTIN_WEIGHTS_DIRECTORY, Checkpoint

IMAGE_SIZE = 28
CLASS_COUNT = 10
PIXEL_MAX = 255


class BaseModel(NamedTuple):
    """The name of a built-in checkpoint, and the linf epsilon at which it is attacked."""

    name: str
    epsilon: float

    def read_weights(self) -> dict[str, np.ndarray]:
        return Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, self.name).read()


class WrapperCase(NamedTuple):
    """A wrapper and the base model that it is applied to.

    Attributes:
        wrap: Takes the base network, which it may modify, and returns the wrapped model.
        base_model: The weights of the base network.
        is_stochastic: Whether the output of the wrapped model differs between calls.
    """

    wrap: Callable[[Any], Any]
    base_model: BaseModel
    is_stochastic: bool = False


ROBUST_MODEL = BaseModel("mnist-compact-madry", epsilon=0.3)
PLAIN_MODEL = BaseModel("mnist-compact-plain", epsilon=0.1)
