"""Checkpoints: weight files and the model cards that describe them. Imports no back end."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image
from safetensors.numpy import load_file, save

from ..core.atomic_io import compute_sha256, write_bytes, write_text
from ..core.errors import ModelError, require

BUILTIN_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
FORMAT_VERSION = 1
DATASET_BY_SHAPE: dict[tuple[int, ...], str] = {(32, 32, 3): "cifar10", (28, 28, 1): "mnist"}
"""For each image shape (H, W, C), the data set that its built-in classifiers were trained on."""


def get_weight_arrays(variables: Iterable[Any]) -> dict[str, np.ndarray]:
    """Return the value of each Keras variable, keyed by the variable's path."""
    return {variable.path: variable.numpy() for variable in variables}


def assign_weights(variables: Iterable[Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Assign to each Keras variable the array that is stored under the variable's path.

    Raises:
        KeyError: `arrays` has no entry for a variable.
    """
    for variable in variables:
        variable.assign(arrays[variable.path])


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` to `path` atomically, in the safetensors format."""
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(path, save(contiguous_arrays))


@dataclass(frozen=True)
class Checkpoint:
    """The weight file `<name>.safetensors` and its model card `<name>.yaml`.

    Args:
        directory: Directory that contains both files.
        name: Their common file name, without a suffix.
    """

    directory: Path
    name: str

    @property
    def path(self) -> Path:
        """Path of the weight file."""
        return self.directory / f"{self.name}.safetensors"

    @property
    def model_card_path(self) -> Path:
        """Path of the model card."""
        return self.directory / f"{self.name}.yaml"

    def exists(self) -> bool:
        """Return whether both files exist."""
        return self.path.exists() and self.model_card_path.exists()

    def read_model_card(self) -> dict[str, Any]:
        """Return the model card: recipe, seed, data, accuracy and the weight file's hash.

        Raises:
            ModelError: The model card is corrupt, or has a newer format version.
        """
        corrupt_message = (
            f"The model card {self.model_card_path} is corrupt: expected a YAML mapping with the keys "
            "format_version and sha256. Restore it, or train the weights again."
        )
        try:
            model_card = yaml.safe_load(self.model_card_path.read_bytes())
        except yaml.YAMLError as error:
            raise ModelError(corrupt_message) from error
        is_valid = (
            isinstance(model_card, dict)
            and isinstance(model_card.get("format_version"), int)
            and "sha256" in model_card
        )
        require(is_valid, corrupt_message, ModelError)
        require(
            model_card["format_version"] <= FORMAT_VERSION,
            f"{self.path} has format_version={model_card['format_version']} and was written by a newer "
            f"unmask; this one reads versions up to {FORMAT_VERSION}. Upgrade unmask.",
            ModelError,
        )
        return model_card

    def compute_verified_sha256(self) -> str:
        """Return the SHA-256 digest of the weight file.

        Raises:
            ModelError: The digest differs from the one in the model card, or the model card is corrupt.
        """
        digest = compute_sha256(self.path)
        require(
            digest == self.read_model_card()["sha256"],
            f"{self.path} does not match the SHA-256 hash in its model card. "
            "Restore it, or train the weights again.",
            ModelError,
        )
        return digest

    def read(self) -> dict[str, np.ndarray]:
        """Verify the weight file and return its arrays by name.

        Raises:
            ModelError: The weight file or the model card is corrupt.
        """
        self.compute_verified_sha256()
        return load_file(self.path)

    def write(
        self,
        arrays: Mapping[str, np.ndarray],
        model_card: Mapping[str, Any],
        sample_image: np.ndarray | None = None,
    ) -> None:
        """Write the weight file, then the model card.

        Args:
            arrays: The weights by name.
            model_card: Metadata. The format version and the weight file's hash are added to it.
            sample_image: uint8 array of shape (H, W) or (H, W, 3), saved as `<name>.png`.
        """
        save_arrays(self.path, arrays)
        content = {"format_version": FORMAT_VERSION, **model_card}
        if sample_image is not None:
            image_name = f"{self.name}.png"
            Image.fromarray(sample_image).save(self.directory / image_name)
            content["picture"] = image_name
        content["sha256"] = compute_sha256(self.path)
        write_text(self.model_card_path, yaml.safe_dump(content, sort_keys=False))
