"""Reader for MNIST, as IDX files or as Keras's `.npz` archive."""

import gzip
import math
from itertools import product
from pathlib import Path

import numpy as np

from .dataset import ImageDataset
from .validation import translate_read_errors, validate_labels

ARCHIVE_NAME = "mnist.npz"
DIRECTORY_NAMES = ("mnist", "MNIST/raw")
"""The second is where torchvision puts the IDX files."""
CLASS_NAMES = tuple(str(digit) for digit in range(10))
_IMAGE_SIZE = (28, 28)
_IMAGE_COUNTS = {"train": 60_000, "test": 10_000}
_IDX_PREFIXES = {"train": "train", "test": "t10k"}
_IDX_UINT8_MAGIC = 0x800
"""The magic number of an IDX file of uint8 values is this plus the number of dimensions."""


def _read_idx(path: Path, expected_shape: tuple[int, ...]) -> np.ndarray:
    content = path.read_bytes()
    if path.suffix == ".gz":
        content = gzip.decompress(content)
    header = np.array([_IDX_UINT8_MAGIC + len(expected_shape), *expected_shape], ">u4").tobytes()
    if not content.startswith(header) or len(content) != len(header) + math.prod(expected_shape):
        raise ValueError(f"expected an IDX file of uint8 values with shape {expected_shape}")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(expected_shape)


def _read_idx_pair(images_path: Path, labels_path: Path, image_count: int) -> ImageDataset:
    with translate_read_errors(images_path):
        pixels = _read_idx(images_path, (image_count, *_IMAGE_SIZE))
    with translate_read_errors(labels_path):
        labels = validate_labels(_read_idx(labels_path, (image_count,)), image_count)
    return ImageDataset(pixels[..., None], labels)


def _read_archive(path: Path, split: str) -> ImageDataset:
    image_count = _IMAGE_COUNTS[split]
    expected_shape = (image_count, *_IMAGE_SIZE)
    with translate_read_errors(path), np.load(path, allow_pickle=False) as archive:
        pixels = archive[f"x_{split}"]
        if pixels.shape != expected_shape or pixels.dtype != np.uint8:
            raise ValueError(f"expected x_{split} to be uint8 with shape {expected_shape}")
        return ImageDataset(pixels[..., None], validate_labels(archive[f"y_{split}"], image_count))


def read_mnist(data_dir: Path, split: str) -> ImageDataset | None:
    """Read a split of MNIST.

    Args:
        data_dir: Directory that contains one of `DIRECTORY_NAMES`, with IDX files, or `ARCHIVE_NAME`.
        split: "train" or "test".

    Returns:
        uint8 images of shape (N, 28, 28, 1), or None if the files do not exist.

    Raises:
        DataError: A file is truncated or corrupt.
    """
    prefix = _IDX_PREFIXES[split]
    for directory_name, suffix in product(DIRECTORY_NAMES, (".gz", "")):
        images_path = data_dir / directory_name / f"{prefix}-images-idx3-ubyte{suffix}"
        labels_path = data_dir / directory_name / f"{prefix}-labels-idx1-ubyte{suffix}"
        if images_path.exists() and labels_path.exists():
            return _read_idx_pair(images_path, labels_path, _IMAGE_COUNTS[split])
    archive_path = data_dir / ARCHIVE_NAME
    return _read_archive(archive_path, split) if archive_path.exists() else None
