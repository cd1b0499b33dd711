"""A Keras model as a `Classifier` with forward hooks."""

from contextlib import ExitStack
from typing import Any

import keras
from keras import layers

from ...core.backend import Tensor
from ...core.backend.active import backend, has_fast_bfloat16
from ...core.classifier import Classifier, ForwardOptions, Prediction
from ...core.properties import ModelProperties
from .keras_hooks import install_hooks, list_operations, use_bfloat16, use_sliced_pooling
from .outputs import extract_logits


def _is_stock_operation(operation: keras.Operation) -> bool:
    """Return whether `operation` runs only code that is part of Keras."""
    return type(operation).__module__.startswith("keras.") and not isinstance(operation, layers.Lambda)


class KerasClassifier(Classifier):
    """Runs a deterministic Keras model in inference mode.

    For a model whose input layout, output type or randomness is unknown, use `user_model.adapt_model`.

    Args:
        model: A built model from images (N, H, W, C) to logits (N, class_count).
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._operations = list_operations(model)
        self._has_only_stock_operations = all(map(_is_stock_operation, self._operations))
        spatial_shape = tuple(getattr(model, "input_shape", ())[1:3])
        self.properties = ModelProperties(
            runs_user_tensor_code=not self._has_only_stock_operations,
            accepts_any_size=spatial_shape == (None, None),
        )

    def get_variables(self) -> list[Any]:
        return self.model.variables

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        with ExitStack() as stack:
            # A custom layer may not accept bfloat16 inputs.
            if options.use_bfloat16 and self._has_only_stock_operations and has_fast_bfloat16():
                stack.enter_context(use_bfloat16(self._operations))
            if backend.has_slow_pool_gradient:
                stack.enter_context(use_sliced_pooling(self._operations))
            # Last, so that the hooks wrap the replaced pooling.
            if options.hook is not None:
                stack.enter_context(install_hooks(self._operations, options))
            return Prediction(extract_logits(self.model(x, training=False)))
