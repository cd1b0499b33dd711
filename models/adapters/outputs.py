"""Conventions that the Keras and PyTorch adapters share for the outputs of layers and models."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from ...core.backend import Tensor
from ...core.errors import ModelError, require

ACTIVATION_NAMES = frozenset(
    {
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "gelu",
        "silu",
        "swish",
        "mish",
        "hard_silu",
        "hardswish",
        "prelu",
    }
)
"""Functions whose output is a hidden activation, which SAP prunes and LID reads."""


def select_logits(outputs: Any) -> Any:
    """Return the class scores in a model's outputs: the entry named `logits`, or else the first.

    Raises:
        ModelError: `outputs` is a mapping with several entries, none of which is named `logits`.
    """
    if isinstance(outputs, Mapping):
        logits = outputs.get("logits")
        require(
            logits is not None or len(outputs) == 1,
            f"The model returns the outputs {', '.join(map(str, outputs))}. "
            "Name its class scores 'logits', or return only them.",
            ModelError,
        )
    else:
        logits = getattr(outputs, "logits", None)
    return keras.tree.flatten(outputs)[0] if logits is None else logits


def extract_logits(outputs: Any) -> Tensor:
    """Return `select_logits(outputs)` as a float32 tensor.

    Raises:
        ModelError: `outputs` is None, or does not identify its class scores.
    """
    require(outputs is not None, "The model or defense returned None. It must return its result.", ModelError)
    return ops.cast(select_logits(outputs), "float32")
