"""Reader for the binary and Python versions of CIFAR-10, archived or extracted."""

import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .array_pickle import load_array_dictionary
from .dataset import ImageDataset
from .download import DownloadSource
from .validation import translate_read_errors, validate_labels

ARCHIVE_NAME = "cifar-10-binary.tar.gz"
IMAGES_PER_FILE = 10_000
CLASS_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
MIRRORS = {
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": DownloadSource(
        "https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com/gluon/dataset/cifar10/cifar-10-binary.tar.gz",
        digest="fab780a1e191a7eda0f345501ccd62d20f7ed891",
        algorithm="sha1",
    )
}
"""The mirror of each URL. Apache MXNet hosts the same batch files, and publishes this digest."""
_STORED_IMAGE_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3 * 32 * 32
_BATCH_NAMES = {"test": ["test_batch"], "train": [f"data_batch_{number}" for number in range(1, 6)]}


def _create_batch(planes: np.ndarray, labels: np.ndarray) -> ImageDataset:
    pixels = planes.reshape(IMAGES_PER_FILE, *_STORED_IMAGE_SHAPE).transpose(0, 2, 3, 1)
    return ImageDataset(pixels, validate_labels(labels, IMAGES_PER_FILE))


def _parse_binary_batch(content: bytes) -> ImageDataset:
    """Parse records of one label byte followed by the red, green and blue planes."""
    expected_size = IMAGES_PER_FILE * (1 + _IMAGE_BYTES)
    if len(content) != expected_size:
        raise ValueError(f"expected {expected_size:,} bytes, found {len(content):,}")
    records = np.frombuffer(content, np.uint8).reshape(IMAGES_PER_FILE, -1)
    return _create_batch(records[:, 1:], records[:, 0])


def _parse_pickled_batch(content: bytes) -> ImageDataset:
    batch = load_array_dictionary(content)
    planes = batch.get("data")
    expected_shape = (IMAGES_PER_FILE, _IMAGE_BYTES)
    if not isinstance(planes, np.ndarray) or planes.shape != expected_shape:
        raise ValueError(f"expected data with shape {expected_shape}")
    return _create_batch(planes, np.asarray(batch.get("labels")))


class _Version(NamedTuple):
    directory_name: str
    archive_name: str
    suffix: str
    parse_batch: Callable[[bytes], ImageDataset]


_VERSIONS = (
    _Version("cifar-10-batches-bin", ARCHIVE_NAME, ".bin", _parse_binary_batch),
    _Version("cifar-10-batches-py", "cifar-10-python.tar.gz", "", _parse_pickled_batch),
)


def _read_batch_file(path: Path, version: _Version) -> ImageDataset:
    with translate_read_errors(path):
        return version.parse_batch(path.read_bytes())


def _read_archive(path: Path, file_names: list[str], version: _Version) -> list[ImageDataset]:
    batches: dict[str, ImageDataset] = {}
    with translate_read_errors(path), tarfile.open(path) as archive:
        for member in archive:
            file_name = Path(member.name).name
            if file_name in file_names and (file := archive.extractfile(member)):
                batches[file_name] = version.parse_batch(file.read())
            if len(batches) == len(file_names):
                return [batches[name] for name in file_names]
        raise ValueError(f"expected the members {', '.join(file_names)}")


def _read_batches(data_dir: Path, split: str) -> list[ImageDataset] | None:
    for version in _VERSIONS:
        file_names = [name + version.suffix for name in _BATCH_NAMES[split]]
        paths = [data_dir / version.directory_name / name for name in file_names]
        if all(path.exists() for path in paths):
            return [_read_batch_file(path, version) for path in paths]
        if (data_dir / version.archive_name).exists():
            return _read_archive(data_dir / version.archive_name, file_names, version)
    return None


def read_cifar10(data_dir: Path, split: str) -> ImageDataset | None:
    """Read a split of CIFAR-10.

    Args:
        data_dir: Directory that contains the archive or the extracted directory of either version.
        split: "train" or "test".

    Returns:
        uint8 images of shape (N, 32, 32, 3), or None if the files do not exist.

    Raises:
        DataError: A file is truncated or corrupt, or a pickle holds anything but arrays and plain values.
    """
    batches = _read_batches(data_dir, split)
    if batches is None:
        return None
    return ImageDataset(
        pixels=np.concatenate([batch.to_array() for batch in batches]),
        labels=np.concatenate([batch.labels for batch in batches]),
    )
