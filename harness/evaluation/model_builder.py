"""Builds a defended classifier. It imports no attack, so that verification is independent of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from ...core.backend.active import backend
from ...core.classifier import Classifier
from ...core.errors import require
from ...data.dataset import ImageDataset
from ...defenses.compose import SAMPLE_IMAGE_COUNT, DefenseChain, create_defense_chain
from ...models.adapters.introspection import is_transformers_model
from ...models.adapters.keras_classifier import KerasClassifier
from ...models.adapters.model_files import load_user_model
from ...models.adapters.normalization import Normalization
from ...models.adapters.user_model import adapt_model
from ...models.architectures import ARCHITECTURES
from ...models.imagenet import load_pretrained
from ...models.weights import Checkpoint, assign_weights
from ..config.assets import AssetResolver
from ..config.components import DefenseConfig
from ..config.run_spec import RunSpec

_FIRST_KERNEL_NAMES = ("down0_conv/kernel", "stem/kernel", "conv32/kernel")


class BuiltModel(NamedTuple):
    """A defended classifier, with the components from which it was built."""

    defended: Classifier
    undefended: Classifier
    chain: DefenseChain


@dataclass(frozen=True)
class ModelSource:
    """A model and its defenses before they are combined. Both interfaces produce one.

    Attributes:
        model: A `Classifier`, or a user's model in any form that `adapt_model` accepts.
        defenses: Arguments for `convert_to_defense`, outermost first.
        normalization: Maps the output of the defenses to the input of a user's model.
    """

    model: Any
    defenses: Sequence[Any] = ()
    normalization: Normalization = field(default_factory=Normalization)

    @property
    def has_unknown_normalization(self) -> bool:
        """Whether neither the user nor the model says how its input is normalized."""
        has_processor = is_transformers_model(self.model) and bool(self.model.name_or_path)
        return not (isinstance(self.model, Classifier) or self.normalization.is_stated or has_processor)

    def build_model(self, dataset: ImageDataset) -> BuiltModel:
        """Adapt the model and apply the defenses, inferring their properties from the start of `dataset`.

        Raises:
            UnmaskError: The model or a defense is invalid for these images.
        """
        chain = create_defense_chain(self.defenses, get_sample_images(dataset))
        undefended = self.adapt_model(chain.model_inputs, min_class_count=dataset.min_class_count)
        return BuiltModel(chain.wrap(undefended), undefended, chain)

    def adapt_model(self, sample_images: np.ndarray, *, min_class_count: int = 2) -> Classifier:
        """Return the undefended model as a `Classifier`. The arguments are those of `adapt_model`."""
        if isinstance(self.model, Classifier):
            require(
                not self.normalization.is_stated,
                "mean and std do not apply to an unmask Classifier, which takes images in [0, 1].",
            )
            return self.model
        return adapt_model(
            self.model, sample_images, normalization=self.normalization, min_class_count=min_class_count
        )


def get_sample_images(dataset: ImageDataset) -> np.ndarray:
    """Return the first images of `dataset` as float32, for inferring the properties of a model."""
    return dataset[:SAMPLE_IMAGE_COUNT].to_float32()


def instantiate_defense(defense: DefenseConfig, checkpoint: Checkpoint | None) -> Any:
    """Build `defense`, with the arrays of `checkpoint` as its `weights` if there is one."""
    if checkpoint is None:
        return defense.instantiate()
    return defense.instantiate(weights=checkpoint.read())


def _load_trained_network(architecture: str, weights_file: Path, image_shape: tuple[int, ...]) -> Any:
    arrays = load_file(weights_file)
    # A thermometer network takes more channels than the images have.
    first_kernel = next(arrays[name] for name in _FIRST_KERNEL_NAMES if name in arrays)
    height, width, _ = image_shape
    network = ARCHITECTURES[architecture]((height, width, first_kernel.shape[2]))
    assign_weights(network.weights, arrays)
    return network


def _load_model(assets: AssetResolver) -> Any:
    model = assets.config.model
    model_file = assets.model_file
    if description := assets.config.read_model_description():
        # Deferred: `transformers` is an optional dependency.
        from ...models.adapters.transformers_model import load_transformers_model

        return load_transformers_model(description)
    if model.path is not None:
        return load_user_model(model.name, model.path)
    if model.is_trainable:
        return KerasClassifier(_load_trained_network(model.name, model_file, assets.image_shape))
    return KerasClassifier(load_pretrained(model.name, model_file))


def load_model_source(assets: AssetResolver, *, include_defenses: bool = True) -> ModelSource:
    """Load the model and the defenses that `assets.config` selects.

    Raises:
        UnmaskError: A file is missing or invalid.
    """
    configs = assets.config.defenses if include_defenses else ()
    defenses = [instantiate_defense(config, assets.find_auxiliary_checkpoint(config)) for config in configs]
    model = assets.config.model
    normalization = Normalization.from_settings(
        white=model.pixel_max, mean=model.mean, std=model.std, setting_prefix="model."
    )
    return ModelSource(_load_model(assets), defenses, normalization)


def get_model_cache_key(run_spec: RunSpec) -> str:
    """Return a key that is equal for runs that can share one defended classifier."""
    config = run_spec.config
    settings = [component.get_hashed_settings() for component in (config.model, *config.defenses)]
    file_hashes = {name: digest for name, digest in run_spec.hashes.items() if name != "data"}
    sample_hash = run_spec.dataset[:SAMPLE_IMAGE_COUNT].compute_sha256()
    return json.dumps([settings, file_hashes, sample_hash, config.batch_size])


def build_defended_classifier(run_spec: RunSpec) -> Classifier:
    """Load the defended classifier of a run."""
    with backend.use_full_precision():
        return load_model_source(run_spec.assets).build_model(run_spec.dataset).defended
