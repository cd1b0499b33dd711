"""Turns a user's differentiable approximation of a defense into a classifier."""

import inspect
from typing import Any

import numpy as np

from ...core.backend.active import to_tensors
from ...core.classifier import Classifier, ForwardOptions
from ...core.errors import ModelError, require
from ...core.imports import load_object
from ...core.property_inference import infer_properties
from ...models.adapters.user_model import adapt_model


def load_surrogate(reference: str) -> Any:
    """Load `attack.surrogate_path`: a surrogate, or a callable without arguments that creates one."""
    value = load_object(reference, "attack.surrogate_path")
    is_factory = inspect.isclass(value) or (
        inspect.isfunction(value) and not inspect.signature(value).parameters
    )
    return value() if is_factory else value


def adapt_surrogate(surrogate: Any, sample_images: np.ndarray, class_count: int) -> Classifier:
    """Return `surrogate` as a classifier.

    Args:
        surrogate: A model, in any form that `evaluate` accepts, from images in [0, 1] to class scores.
        sample_images: A few clean images, of shape (N, H, W, C).
        class_count: The number of classes of the defended model.

    Raises:
        ModelError: `surrogate` is no such model.
    """
    classifier = adapt_model(surrogate, sample_images)
    keys = np.zeros(len(sample_images), np.int32)
    prediction = classifier.predict(to_tensors(sample_images), to_tensors(keys), ForwardOptions())
    output_count = prediction.logits.shape[1]
    require(
        output_count == class_count,
        f"The surrogate returns {output_count} scores, but the model has {class_count} classes. "
        "It must approximate the whole defended model, from images to class scores.",
        ModelError,
    )
    return classifier.with_properties(infer_properties(classifier, sample_images))
