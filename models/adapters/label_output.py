"""Turns a model that returns class indices into one that returns one-hot scores."""

import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import to_arrays, to_tensors
from ...core.classifier import Classifier, ClassifierWrapper, ForwardOptions, HookPoint, Prediction

_MIN_CLASS_COUNT = 2


def are_class_indices(outputs: np.ndarray) -> bool:
    """Return whether `outputs`, of shape (N, output_count), holds one non-negative integer for each image."""
    return outputs.shape[1] == 1 and bool((outputs == np.round(outputs.clip(0))).all())


def infer_class_count(network: Classifier, inputs: Tensor, labels: np.ndarray, min_count: int) -> int:
    """Return the width of the scores from which `network` takes `labels`, or else the least possible count.

    Args:
        network: Returns class indices.
        inputs: A batch in the format of `network`.
        labels: The outputs for that batch, of shape (N,).
        min_count: The number of classes in the data set.
    """
    min_count = max(min_count, int(labels.max()) + 1, _MIN_CLASS_COUNT)
    counts = [min_count]

    def record_width(point: HookPoint, tensor: Tensor) -> Tensor:
        is_score_shape = (
            len(tensor.shape) == 2 and len(tensor) == len(labels) and tensor.shape[1] >= min_count
        )
        if is_score_shape and (to_arrays(ops.argmax(tensor, axis=1)) == labels).mean() > 0.5:
            counts.append(tensor.shape[1])
        return tensor

    keys = to_tensors(np.zeros(len(labels), np.int32))
    network.predict(inputs, keys, ForwardOptions(restore_gradients=True, hook=record_width))
    return counts[-1]


class OneHotOutputClassifier(ClassifierWrapper):
    """Converts the class indices of `inner`. An index beyond `class_count` gives NaN, which is an error."""

    def __init__(self, inner: Classifier, class_count: int) -> None:
        super().__init__(inner)
        self.class_count = class_count

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        labels = ops.reshape(self.inner.predict(x, keys, options).logits, (-1, 1))
        if self.class_count == _MIN_CLASS_COUNT:
            # A saturated sigmoid also returns 0 and 1 on clean images, and returns fractions under attack.
            return Prediction(ops.where(labels <= 1, ops.concatenate([1 - labels, labels], axis=1), np.nan))
        scores = ops.cast(labels == ops.arange(self.class_count, dtype="float32"), "float32")
        return Prediction(ops.where(ops.max(scores, axis=1, keepdims=True) > 0, scores, np.nan))
