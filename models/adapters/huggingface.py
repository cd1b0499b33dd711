"""Locates a Hugging Face image classifier and reads its JSON files. Imports no back end."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ...core.errors import ModelError, require

_CONFIG_FILE = "config.json"
_PROCESSOR_FILE = "preprocessor_config.json"
_WEIGHTS_PATTERN = "model*.safetensors*"
"""One weight file, or several with their index. Pickled weights and Python files are never downloaded."""
_REQUIRED_PATTERNS = (_CONFIG_FILE, _PROCESSOR_FILE, _WEIGHTS_PATTERN)
_SHORTEST_EDGE_PROCESSORS = ("Bit", "CLIP", "ConvNext", "Levit", "Mobile", "PoolFormer")
"""These read an integer `size` as the shortest edge. The others read it as the height and the width."""
_MAX_CONVNEXT_CROP_SIZE = 383
_LEVIT_CROP_FRACTION = 224 / 256


@dataclass(frozen=True, kw_only=True)
class ImageGeometry:
    """How an image processor resizes and crops.

    Attributes:
        size: The height and width of the model's input.
        resized_size: The side to which an image is resized before its center is cropped to `size`.
        preserves_aspect_ratio: `resized_size` applies to the shortest edge, and not to both.
        resample: The resampling filter.
    """

    size: int
    resized_size: int
    preserves_aspect_ratio: bool
    resample: Image.Resampling

    @property
    def crop(self) -> float:
        """The side of the center crop as a fraction of the resized image."""
        return self.size / self.resized_size


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A Hugging Face image classifier on disk. Its normalization is read when the model is loaded.

    Attributes:
        directory: The local directory, or the snapshot in the Hugging Face cache.
        geometry: The resizing and cropping of its image processor.
        class_names: The name of each class, or None if the configuration has none.
        files: Every file that determines its predictions, with the configuration first.
    """

    directory: Path
    geometry: ImageGeometry
    class_names: tuple[str, ...] | None
    files: tuple[Path, ...]


def _parse_side(size: Any, source: str) -> int:
    if isinstance(size, Mapping):
        sides: set[Any] = {size.get(key) for key in ("shortest_edge", "height", "width")} - {None}
    else:
        sides = set(size) if isinstance(size, list | tuple) else {size}
    require(
        len(sides) == 1 and all(isinstance(side, int) and side > 0 for side in sides),
        f"The image processor of {source} has size={size}, but only square inputs are supported. "
        "Write a module that does its own resizing, and pass that as the model.",
        ModelError,
    )
    return sides.pop()


def parse_geometry(settings: Mapping[str, Any], source: str) -> ImageGeometry:
    """Return the geometry of an image processor.

    Args:
        settings: The content of `preprocessor_config.json`.
        source: The name of the model, for error messages.

    Raises:
        ModelError: The processor has no size, or one that is not square.
    """
    processor_type = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    size_setting = settings.get("size")
    resized_size = _parse_side(size_setting, source)
    size = resized_size
    if settings.get("crop_size") and settings.get("do_center_crop", True):
        size = _parse_side(settings["crop_size"], source)
    if isinstance(size_setting, Mapping):
        preserves_aspect_ratio = size_setting.get("shortest_edge") is not None
    else:
        preserves_aspect_ratio = processor_type.startswith(_SHORTEST_EDGE_PROCESSORS)
    if processor_type.startswith("ConvNext") and size > _MAX_CONVNEXT_CROP_SIZE:
        preserves_aspect_ratio = False
    elif processor_type.startswith("Levit"):
        resized_size = int(resized_size / _LEVIT_CROP_FRACTION)
    else:
        resized_size = int(resized_size / (settings.get("crop_pct") or 1))
    return ImageGeometry(
        size=size,
        resized_size=max(resized_size, size),
        preserves_aspect_ratio=preserves_aspect_ratio,
        resample=Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)),
    )


def _list_missing_files(directory: Path) -> list[str]:
    return [pattern for pattern in _REQUIRED_PATTERNS if not any(directory.glob(pattern))]


def _find_snapshot(repository: str, download: bool) -> Path:
    # Deferred: the import is slow, and most commands use no pretrained model.
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached_config = try_to_load_from_cache(repository, _CONFIG_FILE)
        if isinstance(cached_config, str) and not _list_missing_files(Path(cached_config).parent):
            return Path(cached_config).parent
        patterns: list[str] = list(_REQUIRED_PATTERNS)
        return Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=not download))
    except Exception as error:
        # The client's transport errors share no base class.
        reason = f"it cannot be downloaded ({type(error).__name__})" if download else "download=false"
        raise ModelError(
            f"model.path={repository} is neither a directory nor a model in the Hugging Face cache, and "
            f"{reason}. Check the name, or give a directory that save_pretrained wrote."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{path} cannot be read as a JSON object ({error}). Replace it.") from error


def _read_class_names(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    names = config.get("id2label") or {}
    return tuple(str(names.get(str(index), index)) for index in range(len(names))) or None


def read_model_description(path: str, download: bool) -> ModelDescription:
    """Locate a `transformers` image classifier, downloading it if necessary, and describe it.

    Args:
        path: A directory that `save_pretrained` wrote, or the name of a repository such as
            "microsoft/resnet-50". A directory takes precedence.
        download: Whether a repository that is not cached may be downloaded.

    Raises:
        ModelError: The model is missing, has no safetensors weights, or has invalid JSON files.
    """
    directory = Path(path).expanduser()
    if not directory.is_dir():
        directory = _find_snapshot(path, download)
    missing_files = _list_missing_files(directory)
    require(
        not missing_files,
        f"model.path={path} has no {' and no '.join(missing_files)}. Call save_pretrained on the model and "
        "on its image processor, with the same directory. Pickled weights are never loaded.",
        ModelError,
    )
    return ModelDescription(
        directory=directory,
        geometry=parse_geometry(_read_json(directory / _PROCESSOR_FILE), path),
        class_names=_read_class_names(_read_json(directory / _CONFIG_FILE)),
        files=tuple(file for pattern in _REQUIRED_PATTERNS for file in sorted(directory.glob(pattern))),
    )
