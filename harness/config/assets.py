"""Locates the files that a defended model is built from."""

import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...core.atomic_io import compute_sha256
from ...core.errors import ConfigError, require
from ...core.imports import parse_object_reference
from ...models.hub import get_pretrained_file
from ...models.weights import BUILTIN_WEIGHTS_DIRECTORY, DATASET_BY_SHAPE, Checkpoint
from .components import DefenseConfig
from .registry import resolve_scale
from .run_config import RunConfig
from .schema import DEFAULT_DEFENSE, DEFAULT_SCALE

STANDARD_RECIPE = "plain"
"""The recipe of an undefended classifier, as it appears in checkpoint names."""
_MODEL_HASH_LENGTH = 8


def _get_training_dataset(image_shape: tuple[int, ...], remedy: str) -> str:
    require(
        image_shape in DATASET_BY_SHAPE,
        f"unmask trains networks for CIFAR-10 and MNIST, but the images have shape {image_shape}. {remedy}",
    )
    return DATASET_BY_SHAPE[image_shape]


def _format_auxiliary_name(defense: DefenseConfig, image_shape: tuple[int, ...], scale: str) -> str:
    dataset_name = resolve_scale(defense.training.dataset, scale) or _get_training_dataset(
        image_shape, f"defense={defense.name} needs one of these data sets."
    )
    return f"{dataset_name}-{scale}-{defense.training.auxiliary_recipe}"


def find_builtin_checkpoint(defense: DefenseConfig, image_shape: tuple[int, ...]) -> Checkpoint | None:
    """Return the built-in weights that `defense` takes around any model, or None if it takes none.

    Raises:
        ConfigError: The defense has to be trained for the model or for images of `image_shape`.
    """
    training = defense.training
    message = (
        f"defense='{defense.name}' must be trained for this model and data. "
        "Use the command line, with task=train."
    )
    require(not training.classifier_recipe and not training.depends_on_model, message)
    if not training.auxiliary_recipe:
        return None
    require(training.dataset or image_shape in DATASET_BY_SHAPE, message)
    name = _format_auxiliary_name(defense, image_shape, DEFAULT_SCALE)
    checkpoint = Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, name)
    require(checkpoint.exists(), message)
    return checkpoint


@dataclass(frozen=True)
class AssetResolver:
    """Finds the weights and source files that `config` refers to, for images of shape (H, W, C).

    Its methods raise `ConfigError` for a missing file, with the command that creates it.
    """

    config: RunConfig
    image_shape: tuple[int, ...]

    def get_classifier_name(self, recipe: str) -> str:
        """Return the checkpoint name of the classifier that `recipe` trains."""
        dataset_name = _get_training_dataset(
            self.image_shape, "Select your own model with model=keras or model=torch, and model.path=…"
        )
        return f"{dataset_name}-{self.config.model.name}-{recipe}"

    def get_auxiliary_name(self, defense: DefenseConfig) -> str:
        """Return the checkpoint name of the auxiliary weights of `defense`."""
        if not defense.training.depends_on_model:
            return _format_auxiliary_name(defense, self.image_shape, self.config.scale)
        dataset_name = _get_training_dataset(
            self.image_shape, f"defense={defense.name} needs one of these data sets."
        )
        model_hash = self._compute_model_hash()[:_MODEL_HASH_LENGTH]
        return f"{dataset_name}-{self.config.model.name}-{defense.training.auxiliary_recipe}-{model_hash}"

    def find_checkpoint(self, name: str, defense_name: str) -> Checkpoint:
        """Return the checkpoint `name`, which `task=train defense=<defense_name>` creates."""
        for directory in self._get_search_path():
            checkpoint = Checkpoint(directory, name)
            if checkpoint.exists():
                return checkpoint
        command = self._format_training_command(name, defense_name)
        raise ConfigError(f"The weights {name} are not built in. Create them with: {command}")

    def find_auxiliary_checkpoint(self, defense: DefenseConfig) -> Checkpoint | None:
        """Return the `weights` argument of `defense`, or None if it takes none."""
        if not defense.training.auxiliary_recipe:
            return None
        return self.find_checkpoint(self.get_auxiliary_name(defense), defense.name)

    @cached_property
    def model_file(self) -> Path:
        """The weights file of the classifier, or the Python or JSON file that defines it."""
        config = self.config
        model = config.model
        training_defenses = [defense for defense in config.defenses if defense.training.classifier_recipe]
        names = " and ".join(defense.name for defense in training_defenses)
        require(len(training_defenses) < 2, f"{names} each have their own classifier. Keep one of them.")
        if model.is_trainable:
            defense = training_defenses[0] if training_defenses else DefenseConfig.from_name(DEFAULT_DEFENSE)
            name = self.get_classifier_name(defense.training.classifier_recipe or STANDARD_RECIPE)
            checkpoint = self.find_checkpoint(name, defense.name)
            checkpoint.compute_verified_sha256()
            return checkpoint.path
        require(
            not training_defenses,
            f"defense={names} trains its own classifier, so it cannot be applied to model={model.name}. "
            "Remove one of the two settings.",
        )
        if description := config.read_model_description():
            return description.files[0]
        if not model.accepts_path:
            return get_pretrained_file(
                model.name, model.repository, config.data_directory, download=config.download
            )
        if model.path is None:
            raise ConfigError(f"model={model.name} needs model.path=…")
        return parse_object_reference(model.path, "model.path")[0]

    def compute_hashes(self) -> dict[str, str]:
        """Return the SHA-256 of each file, under the keys of `hashes` in `config.yaml`."""
        hashes = {"model": self._compute_model_hash()}
        for index, defense in enumerate(self.config.defenses):
            if checkpoint := self.find_auxiliary_checkpoint(defense):
                hashes[f"defense {index}"] = checkpoint.compute_verified_sha256()
            elif defense.accepts_path:
                if defense.path is None:
                    raise ConfigError(f"defense={defense.name} needs defense.path=file.py:name")
                source_file = parse_object_reference(defense.path, "defense.path")[0]
                hashes[f"defense {index}"] = compute_sha256(source_file)
        return hashes

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the weights that come from `task=train` or are built in."""
        checkpoints = [self.find_auxiliary_checkpoint(defense) for defense in self.config.defenses]
        if self.config.model.is_trainable:
            checkpoints.insert(0, Checkpoint(self.model_file.parent, self.model_file.stem))
        return [checkpoint for checkpoint in checkpoints if checkpoint]

    def list_weight_sources(self) -> list[str]:
        """Return where the model and the weights of each defense come from."""
        model = self.config.model
        sources = [] if model.is_trainable else [model.path or str(self.model_file)]
        for checkpoint in self.list_checkpoints():
            is_builtin = checkpoint.directory == BUILTIN_WEIGHTS_DIRECTORY
            sources.append(f"{checkpoint.name} (built-in)" if is_builtin else str(checkpoint.path))
        return sources

    def list_shadowing_warnings(self, checkpoints: Sequence[Checkpoint]) -> list[str]:
        """Return a message for each of `checkpoints` that is used although the user trained another."""
        directory = self.config.weights_directory
        return [
            f"Warning: the built-in weights {checkpoint.name} were used, not those that you trained. "
            f"To use yours, add weights_dir={shlex.quote(str(directory))}"
            for checkpoint in checkpoints
            if checkpoint.directory != directory and Checkpoint(directory, checkpoint.name).exists()
        ]

    def compute_attack_hashes(self) -> dict[str, str]:
        """Return the SHA-256 of the user's surrogate, if there is one. The file is not imported."""
        reference = self.config.attack.surrogate_path
        if reference is None:
            return {}
        return {"surrogate": compute_sha256(parse_object_reference(reference, "attack.surrogate_path")[0])}

    def _compute_model_hash(self) -> str:
        model_hash = compute_sha256(self.model_file)
        description = self.config.read_model_description()
        if description is None:
            return model_hash
        return hashlib.sha256("".join(map(compute_sha256, description.files)).encode()).hexdigest()

    def _get_search_path(self) -> Sequence[Path]:
        if self.config.has_explicit_weights_directory:
            return self.config.weights_directory, BUILTIN_WEIGHTS_DIRECTORY
        return BUILTIN_WEIGHTS_DIRECTORY, self.config.weights_directory

    def _format_training_command(self, checkpoint_name: str, defense_name: str) -> str:
        config = self.config
        dataset_name = checkpoint_name.partition("-")[0]
        overrides = [f"defense={defense_name}", f"dataset={dataset_name}", f"scale={config.scale}"]
        if f"-{config.model.name}-" in checkpoint_name:
            overrides.append(f"model={config.model.name}")
            if config.model.accepts_path:
                overrides.append(f"model.path={config.model.path}")
        if config.has_explicit_weights_directory:
            overrides.append(f"weights_dir={config.weights_directory}")
        return " ".join(["unmask task=train", *overrides])
