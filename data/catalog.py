"""Loading of a data set by name, and selection of the images to evaluate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import DataError, require
from . import cifar10, mnist
from .arrays import read_npz
from .class_labels import ModelClasses
from .dataset import ImageDataset
from .download import DownloadError, DownloadSource, download_file
from .image_files import SIZE_REMEDY, ImageFormat, LazyImageArray, decode_image
from .image_folder import LabelledFiles, read_image_folder
from .imagenet import IMAGENET_CLASS_COUNT, find_split_directory, read_imagenet, read_nips17
from .limits import check_image_size
from .resizing import DEFAULT_RESIZE_METHOD, ResizeMethod

SAMPLES = Path(__file__).parent / "samples"
"""Directory of the built-in sample images: `cifar10.npz`, `mnist.npz` and `cat.jpg`."""
DEFAULT_IMAGENET_SIZE = 224


class _ArchiveFormat(NamedTuple):
    read: Callable[[Path, str], ImageDataset | None]
    file_name: str
    image_shape: tuple[int, ...]
    class_names: tuple[str, ...]


_ARCHIVE_FORMATS = {
    "cifar10": _ArchiveFormat(cifar10.read_cifar10, cifar10.ARCHIVE_NAME, (32, 32, 3), cifar10.CLASS_NAMES),
    "mnist": _ArchiveFormat(mnist.read_mnist, mnist.ARCHIVE_NAME, (28, 28, 1), mnist.CLASS_NAMES),
}
_SHUFFLED_DATASETS = ("cifar10", "mnist", "nips17")
"""Data sets that are not sorted by class, so that a prefix is a representative subset."""


class DatasetSubset(NamedTuple):
    """The images to evaluate.

    Attributes:
        images: The selected images.
        warnings: Messages for the user about them.
        is_fallback: Whether they are the built-in samples, because the data set could not be downloaded.
    """

    images: ImageDataset
    warnings: list[str]
    is_fallback: bool = False


def sample_subset(images: ImageDataset, count: int, seed: int) -> ImageDataset:
    """Return the first `count` images of a permutation, since users' files are often sorted by class."""
    return images[np.random.default_rng(seed).permutation(len(images))[:count]]


@dataclass(frozen=True)
class DatasetLoader:
    """Reads one data set, and downloads its missing files.

    Attributes:
        dataset_settings: The `dataset` group of the configuration.
        data_dir: Directory of the downloaded data sets.
        download: Whether missing files may be downloaded.
        size: The model's input size, for image files. `dataset.size` takes precedence.
        crop: Fraction of a resized image's shorter side that the model's center crop covers.
        resize_method: How the model's own pipeline resizes image files. None selects the default.
        class_names: The model's class names, if they are known before it is loaded.
        class_count: The model's number of classes, if it is known before it is loaded.
        has_builtin_model: Whether the model has the classes of CIFAR-10 or MNIST, by the image shape.
    """

    dataset_settings: Mapping[str, Any]
    data_dir: Path
    download: bool
    size: int | None = None
    crop: float = 1.0
    _: KW_ONLY
    resize_method: ResizeMethod | None = None
    class_names: Sequence[str] | None = None
    class_count: int | None = None
    has_builtin_model: bool = False

    @property
    def name(self) -> str:
        return self.dataset_settings["name"]

    def read(self, split: str) -> ImageDataset:
        """Return the complete split "train" or "test".

        Raises:
            ConfigError: The data set has no such split, or `dataset.path` is not set.
            DownloadError: A file is missing and cannot be downloaded.
            DataError: A file is invalid.
        """
        if self.name in _ARCHIVE_FORMATS:
            return self._read_archive(split)
        require(
            split == "test" or self.name == "imagenet",
            f"dataset={self.name} has no training images. Train on dataset=cifar10 or dataset=mnist.",
        )
        if self.name == "npz":
            return read_npz(self._get_required_path())
        if self.name == "folder":
            return self._read_image_files().images
        images = self._read_imagenet(split) if self.name == "imagenet" else self._read_nips17()
        if self.class_names and len(self.class_names) == IMAGENET_CLASS_COUNT:
            return replace(images, class_names=tuple(self.class_names))
        return images

    def select(self, n: int | str | None, default_n: int | str, seed: int) -> DatasetSubset:
        """Select the test images to evaluate.

        Args:
            n: The requested number of images, "all", or None.
            default_n: The number, or "all", that applies if `n` is None. A smaller data set is used in full.
            seed: Seed of the permutation, for data sets that may be sorted by class.

        Raises:
            ConfigError: `n` exceeds the size of the data set.
            DataError: See `read`. If MNIST or CIFAR-10 cannot be downloaded, the built-in sample images
                are used instead, with a warning, unless `n` exceeds their number.
        """
        test_split = self._read_test_split_or_samples(n)
        images = test_split.images
        requested_count = n or default_n
        count = len(images) if requested_count == "all" else int(requested_count)
        require(
            n is None or count <= len(images),
            f"n={n}, but dataset={self.name} has {len(images):,} images. Use n=all, or a smaller n.",
        )
        images = images[:count] if self.name in _SHUFFLED_DATASETS else sample_subset(images, count, seed)
        if self.name == "nips17":
            self._download_missing_images(images)
        return test_split._replace(images=images)

    def _read_test_split_or_samples(self, n: int | str | None) -> DatasetSubset:
        if self.name == "folder":
            images, label_by_name = self._read_image_files()
            assignments = [f"{label} = {name}" for name, label in label_by_name.items()]
            return DatasetSubset(images, warnings=[f"Labels: {', '.join(assignments)}"])
        try:
            return DatasetSubset(self.read("test"), warnings=[])
        except DownloadError as error:
            if self.name not in _ARCHIVE_FORMATS:
                raise
            samples = read_npz(SAMPLES / f"{self.name}.npz")
            if n == "all" or int(n or 0) > len(samples):
                raise DataError(f"n={n} needs the {self.name} test set. {error}") from error
            samples = replace(samples, class_names=_ARCHIVE_FORMATS[self.name].class_names)
            warning = f"Only the {len(samples)} sample images built into unmask are available. {error}"
            return DatasetSubset(samples, [warning], is_fallback=True)

    def _read_archive(self, split: str) -> ImageDataset:
        archive_format = _ARCHIVE_FORMATS[self.name]
        images = archive_format.read(self.data_dir, split)
        if images is not None:
            return replace(images, class_names=archive_format.class_names)
        url = self.dataset_settings["url"]
        sources = [DownloadSource(url, self.dataset_settings["sha256"])]
        if url in cifar10.MIRRORS:
            sources.append(cifar10.MIRRORS[url])
        download_file(sources, self.data_dir / archive_format.file_name, is_enabled=self.download)
        return self._read_archive(split)

    def _read_image_files(self) -> LabelledFiles:
        return read_image_folder(
            self._get_required_path(),
            size=self.dataset_settings.get("size") or self.size,
            channels=self.dataset_settings.get("channels"),
            bit_depth=self.dataset_settings.get("bit_depth"),
            crop=self.crop,
            resize_method=self.resize_method or DEFAULT_RESIZE_METHOD,
            get_model_classes=self._get_model_classes,
        )

    def _get_model_classes(self, image_shape: tuple[int, ...]) -> ModelClasses:
        for archive_format in _ARCHIVE_FORMATS.values():
            if self.has_builtin_model and image_shape == archive_format.image_shape:
                return ModelClasses(archive_format.class_names, len(archive_format.class_names))
        return ModelClasses(self.class_names, self.class_count)

    def _get_required_path(self) -> Path:
        path = self.dataset_settings["path"]
        require(path, f"dataset={self.name} needs dataset.path. Add dataset.path=<path>.")
        return Path(path)

    def _get_photograph_format(self) -> ImageFormat:
        size = self.dataset_settings.get("size") or self.size or DEFAULT_IMAGENET_SIZE
        check_image_size(size, size, remedy=SIZE_REMEDY)
        resize_method = self.resize_method or DEFAULT_RESIZE_METHOD
        return ImageFormat(shape=(size, size, 3), crop=self.crop, resize_method=resize_method)

    def _read_imagenet(self, split: str) -> ImageDataset:
        root = Path(self.dataset_settings["path"] or self.data_dir / "imagenet")
        return read_imagenet(find_split_directory(root, split), self._get_photograph_format())

    def _read_nips17(self) -> ImageDataset:
        csv_path = self.data_dir / "nips17" / "dev_dataset.csv"
        read_table = partial(read_nips17, image_format=self._get_photograph_format())
        if not csv_path.exists():
            source = DownloadSource(self.dataset_settings["url"])
            download_file([source], csv_path, is_enabled=self.download, validate=read_table)
        return read_table(csv_path)

    def _download_missing_images(self, images: ImageDataset) -> None:
        assert isinstance(images.pixels, LazyImageArray)
        validate = partial(decode_image, image_format=images.pixels.image_format)
        for available_count, path in enumerate(map(Path, images.pixels.paths)):
            if path.exists():
                continue
            source = DownloadSource(self.dataset_settings["images_url"] + path.name)
            try:
                download_file(
                    [source], path, is_enabled=self.download, validate=validate, show_progress=False
                )
            except DownloadError as error:
                if available_count == 0:
                    raise
                raise DownloadError(
                    f"{error} The first {available_count} of {len(images)} images are saved, so the same "
                    f"command continues from there, and n={available_count} works now."
                ) from error
