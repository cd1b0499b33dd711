"""Support for a user's stage whose output has another height, width or channel count than its input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.backend.active import to_arrays, to_tensors
from ..core.classifier import Classifier, ClassifierWrapper, ForwardOptions, Prediction
from ..core.interpolation import resample
from ..core.stage import Stage, StraightThroughStage


@dataclass(frozen=True, kw_only=True)
class _Reshaping(Stage):
    """Converts images to `shape`, by bilinear resizing, or by cropping or padding around the center."""

    shape: tuple[int, ...]
    resizes: bool

    outputs_images = False

    def _compute_positions(self, x: Tensor, axis: int) -> Tensor:
        input_size = x.shape[axis]
        output_size = self.shape[axis - 1]
        indices = np.arange(output_size, dtype=np.float32)
        if self.resizes:
            positions = ((indices + 0.5) * input_size / output_size - 0.5).clip(0, input_size - 1)
        else:
            positions = indices + (input_size - output_size) // 2
        return ops.zeros_like(x[:, :1, 0, 0]) + to_tensors(positions)

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        channel_count = self.shape[-1]
        if x.shape[-1] != channel_count:
            x = ops.repeat(ops.mean(x, axis=-1, keepdims=True), channel_count, axis=-1)
        return resample(x, self._compute_positions(x, axis=1), self._compute_positions(x, axis=2))


class _ReshapingSurrogateStage(Stage):
    """Replaces the identity surrogate of `stage`, whose shape would be wrong."""

    def __init__(self, stage: Stage, reshaping: _Reshaping) -> None:
        self._stage = stage
        self._reshaping = reshaping
        self.random = stage.random
        self.uses_host_callback = stage.uses_host_callback
        self.relative_cost = stage.relative_cost

    @property
    def name(self) -> str:
        return self._stage.name

    def get_variables(self) -> list[Any]:
        return self._stage.get_variables()

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._stage(x, keys)

    def surrogate(self, x: Tensor, keys: Tensor) -> Tensor:
        return self._reshaping(x, keys)


class _ShapeChangingClassifier(ClassifierWrapper):
    def __init__(self, defended: Classifier, undefended: Classifier) -> None:
        super().__init__(defended)
        self._undefended = undefended

    def get_base_classifier(self) -> Classifier:
        return self._undefended

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        return self.inner.predict(x, keys, options)


class ShapeChange:
    """The defense `stage`, with the plain conversion to its output shape that approximates it best.

    That conversion feeds the undefended classifier, which cannot take the original images.

    Args:
        stage: The user's stage.
        images: Sample inputs, of shape (N, H, W, C).
        outputs: The stage's outputs for them.
    """

    def __init__(self, stage: Stage, images: np.ndarray, outputs: np.ndarray) -> None:
        def compute_error(reshaping: _Reshaping) -> float:
            return np.square(to_arrays(reshaping(to_tensors(images), None)) - outputs).mean()

        candidates = [_Reshaping(shape=outputs.shape[1:], resizes=resizes) for resizes in (True, False)]
        self._reshaping = min(candidates, key=compute_error)
        has_identity_surrogate = isinstance(stage, StraightThroughStage)
        self._stage = _ReshapingSurrogateStage(stage, self._reshaping) if has_identity_surrogate else stage

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return the defended classifier."""
        undefended = self._reshaping.wrap(classifier.get_base_classifier())
        return _ShapeChangingClassifier(self._stage.wrap(classifier), undefended)
