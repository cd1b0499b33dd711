"""`RunSpec`: everything that determines the result of a run, and the hash that decides its reuse."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from ...core.atomic_io import compute_sha256
from ...core.backend.selection import require_backend
from ...core.threat import Threat
from ...data.catalog import DatasetSubset
from ...data.dataset import ImageDataset
from .assets import AssetResolver
from .run_config import RunConfig

CONFIG_VERSION = 2
"""The layout of `config.yaml`. `storage/migrations.py` converts the earlier ones."""
HASHED_PATTERNS = (
    "attacks/**/*.py",
    # An audit builds its attacks from these files, whatever the settings of the run are.
    "configs/attack/*.yaml",
    "core/**/*.py",
    "data/**/*.py",
    "defenses/**/*.py",
    "harness/config/**/*.py",
    "harness/evaluation/**/*.py",
    "harness/storage/**/*.py",
    "models/**/*.py",
)
"""A change to any of these files invalidates stored runs. Training acts only through weights."""
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_RUN_HASH_LENGTH = 12


def _hash_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def compute_source_hash(package_directory: Path) -> str:
    """Hash the path and content of every file that matches `HASHED_PATTERNS`.

    Raises:
        FileNotFoundError: One of the patterns matches no file, so the list is out of date.
    """
    file_hashes = {}
    for pattern in HASHED_PATTERNS:
        paths = list(package_directory.glob(pattern))
        if not paths:
            raise FileNotFoundError(f"The pattern '{pattern}' matches no file in {package_directory}.")
        for path in paths:
            file_hashes[path.relative_to(package_directory).as_posix()] = compute_sha256(path)
    return _hash_json(file_hashes)


@cache
def _get_source_hash() -> str:
    return compute_source_hash(_PACKAGE_DIRECTORY)


@cache
def _get_versions(backend: str) -> dict[str, str]:
    return {name: version(name) for name in ("unmask", "keras", backend, "numpy", "pillow")}


@dataclass(frozen=True)
class RunSpec:
    """A configuration together with the images and files that it selects.

    Attributes:
        config: The settings.
        subset: The images to evaluate, and how they were selected.
    """

    config: RunConfig
    subset: DatasetSubset

    @classmethod
    def from_config(cls, config: RunConfig) -> Self:
        """Select the images of `config`, downloading them if necessary.

        Raises:
            UnmaskError: The back end is not installed, or the data set is missing, invalid or too small.
        """
        # The model comes first, so that the message names the extra that installs everything for it.
        config.read_model_description()
        require_backend(config.backend)
        subset = config.create_dataset_loader().select(config.n, config.default_n, config.seed)
        return cls(config, subset)

    @property
    def dataset(self) -> ImageDataset:
        return self.subset.images

    @property
    def is_fallback(self) -> bool:
        """Whether the built-in sample images replace a data set that is unavailable."""
        return self.subset.is_fallback

    @property
    def warnings(self) -> list[str]:
        """Messages for the user about the selection of the images and the weights."""
        return self.subset.warnings + self.assets.list_shadowing_warnings(self.assets.list_checkpoints())

    @property
    def threat(self) -> Threat:
        return self.config.threat

    @cached_property
    def assets(self) -> AssetResolver:
        return AssetResolver(self.config, self.dataset.shape)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of the images, the package and each file of the defended model: what scoring reads."""
        return {
            "data": self.dataset.compute_sha256(),
            **self.assets.compute_hashes(),
            "code": _get_source_hash(),
        }

    @cached_property
    def _all_hashes(self) -> dict[str, str]:
        return self.hashes | self.assets.compute_attack_hashes()

    @cached_property
    def name(self) -> str:
        """The name of the run's directory. A run with the same name can be reused."""
        config = self.config
        components = (config.model, *config.defenses, config.attack)
        identity = {
            "description": self.describe(),
            "settings": [component.get_hashed_settings() for component in components],
            "hashes": self._all_hashes,
            "versions": _get_versions(config.backend),
        }
        run_hash = _hash_json(identity)[:_RUN_HASH_LENGTH]
        return f"{config.defenses[0].name}-{config.attack.name}-{config.dataset.name}-{run_hash}"

    def validate(self) -> None:
        """Raise `UnmaskError` if a weights file or source file of the run is missing or corrupt."""
        self.assets.compute_hashes()
        self.assets.compute_attack_hashes()

    def describe_weights(self) -> str:
        """Return a line that names the weights of the model and of its defenses."""
        return f"Weights: {', '.join(self.assets.list_weight_sources())}"

    def describe(self) -> dict[str, Any]:
        """Return the columns of the summary that identify the configuration."""
        config = self.config
        return {
            **{component.group: component.name for component in config.components},
            **asdict(config.threat),
            "scale": config.scale,
            "n": len(self.dataset),
            "seed": config.seed,
            "overrides": config.format_overrides(),
        }

    def to_stored_config(self) -> dict[str, Any]:
        """Return the content of `config.yaml`, apart from the description of the hardware."""
        return {
            "config_version": CONFIG_VERSION,
            **self.config.to_dict(),
            "n": len(self.dataset),
            "versions": _get_versions(self.config.backend),
            "weights": self.assets.list_weight_sources(),
            "hashes": self._all_hashes,
        }
