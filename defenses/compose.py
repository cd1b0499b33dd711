"""Wraps a classifier in a sequence of defenses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.backend.active import to_arrays, to_tensors
from ..core.backend.host_callback import propagate_host_errors
from ..core.classifier import Classifier, Defense
from ..core.errors import require
from ..core.property_inference import infer_properties
from ..core.stage import Stage, list_stages
from .custom import NumpyStage, convert_to_defense
from .shape_change import ShapeChange

SAMPLE_IMAGE_COUNT = 16
"""Number of clean images that suffices for `apply_defenses` and `adapt_model`."""


def _is_trusted(defense: Defense) -> bool:
    """Trust is not inherited: a subclass of a built-in defense may add undeclared randomness."""
    return vars(type(defense)).get("is_trusted", False)


def _apply_defense(classifier: Classifier, defense: Defense) -> Classifier:
    defended = defense.wrap(classifier)
    if _is_trusted(defense):
        return defended
    return defended.with_properties(
        replace(defended.properties, uses_explicit_keys=False, runs_user_tensor_code=True)
    )


def _resolve_properties(classifier: Classifier, sample_images: np.ndarray) -> Classifier:
    """Replace declared properties by measured ones, unless all randomness derives from the PRNG keys."""
    if classifier.properties.uses_explicit_keys:
        return classifier
    return classifier.with_properties(infer_properties(classifier, sample_images))


def _apply_stage(stage: Stage, images: np.ndarray) -> np.ndarray:
    keys = np.arange(len(images), dtype=np.int32)
    with propagate_host_errors():
        return to_arrays(stage(to_tensors(images), to_tensors(keys)))


class DefenseChain(NamedTuple):
    """Defenses that are ready to wrap a classifier.

    Attributes:
        defenses: From the outermost to the innermost.
        user_stages: The user's own stages among them, which may change the shape and range of the images.
        sample_images: A few clean images, as a float32 array (N, H, W, C) in [0, 1].
        model_inputs: The result of `user_stages` for `sample_images`.
    """

    defenses: list[Defense]
    user_stages: list[Stage]
    sample_images: np.ndarray
    model_inputs: np.ndarray

    def apply_user_stages(self, images: np.ndarray) -> np.ndarray:
        """Return `images`, a float32 array (N, H, W, C), in the shape and range that the model receives."""
        for stage in self.user_stages:
            images = _apply_stage(stage, images)
        return images

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return the defended classifier. `apply_defenses` describes its properties and the errors."""
        undefended = _resolve_properties(classifier, self.model_inputs)
        if not self.defenses:
            return undefended
        defended = undefended
        for defense in reversed(self.defenses):
            defended = _apply_defense(defended, defense)
        for stage in list_stages(defended)[:-1]:
            require(
                stage.outputs_images,
                f"{stage.name} outputs an encoding, not images, so it must be the last stage. "
                "Move it to the end of defense.then.",
            )
        return _resolve_properties(defended, self.sample_images)


def create_defense_chain(defenses: Sequence[Any], sample_images: np.ndarray) -> DefenseChain:
    """Convert the `defenses` of `apply_defenses`, and find the shape of the images that reach the model."""
    converted = []
    user_stages = []
    images = sample_images
    for value in defenses:
        if value is None:
            continue
        defense = convert_to_defense(value, images)
        if isinstance(defense, Stage) and (isinstance(defense, NumpyStage) or not _is_trusted(defense)):
            user_stages.append(defense)
            outputs = _apply_stage(defense, images)
            if outputs.shape != images.shape and outputs.ndim == images.ndim and defense.outputs_images:
                defense = ShapeChange(defense, images, outputs)
            images = outputs
        converted.append(defense)
    return DefenseChain(converted, user_stages, sample_images, model_inputs=images)


def apply_defenses(classifier: Classifier, defenses: Sequence[Any], sample_images: np.ndarray) -> Classifier:
    """Wrap `classifier` in `defenses`.

    A defense whose class body sets `is_trusted = True` is taken to declare its properties correctly. For any
    other defense, and for a user's model, randomness and traceability are measured on `sample_images`.

    Args:
        classifier: The undefended classifier. It is not modified.
        defenses: From the outermost to the innermost. Each is an argument for `convert_to_defense`, or
            None, which is skipped.
        sample_images: A few clean images, as a float32 array (N, H, W, C) in [0, 1].

    Returns:
        The defended classifier.

    Raises:
        ConfigError: An element of `defenses` is not a defense, or an encoding stage precedes another stage.
        ModelError: The model's output for an image depends on the other images in its batch.
    """
    return create_defense_chain(defenses, sample_images).wrap(classifier)
