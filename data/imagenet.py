"""Readers of ImageNet, and of the NIPS 2017 photographs with ImageNet labels."""

import csv
import io
from pathlib import Path

import numpy as np

from ..core.errors import DataError, require
from .class_labels import WORDNET_ID
from .dataset import ImageDataset
from .file_listing import iterate_image_paths
from .image_files import ImageFormat, LazyImageArray
from .image_folder import flatten_classes
from .text_files import read_text

IMAGENET_CLASS_COUNT = 1000


def find_split_directory(root: Path, split: str) -> Path:
    """Return the directory of `split`, where `root` either contains `val` or is that directory.

    Raises:
        DataError: The training directory is a link to the validation directory.
    """
    validation_directory = root if root.name == "val" else root / "val"
    if split == "test":
        return validation_directory
    training_directory = validation_directory.with_name("train")
    require(
        training_directory.resolve() != validation_directory.resolve(),
        f"{training_directory} is the same directory as {validation_directory}, but training must not use "
        "the evaluation images. Put the ILSVRC 2012 training images there.",
        DataError,
    )
    return training_directory


def read_imagenet(root: Path, image_format: ImageFormat) -> ImageDataset:
    """Index an ImageNet split, with one subdirectory of `root` for each WordNet ID.

    Raises:
        DataError: `root` does not have 1,000 class directories, or they are all empty.
    """
    directories = sorted(
        path for path in root.glob("n*") if WORDNET_ID.fullmatch(path.name) and path.is_dir()
    )
    require(
        len(directories) == IMAGENET_CLASS_COUNT,
        f"ImageNet needs {IMAGENET_CLASS_COUNT} class directories, such as {root / 'n01440764'}, "
        f"but {len(directories)} exist. Register at image-net.org, download the ILSVRC 2012 images, "
        "and sort them into a directory for each WordNet ID. "
        "Or use dataset=nips17, which needs no registration.",
        DataError,
    )
    paths, labels = flatten_classes(
        [(label, list(iterate_image_paths(directory))) for label, directory in enumerate(directories)]
    )
    require(
        len(paths),
        f"The class directories in {root} contain no images. Put the JPEG files in them.",
        DataError,
    )
    class_names = tuple(directory.name for directory in directories)
    return ImageDataset(LazyImageArray(paths, image_format), labels, class_names=class_names)


def read_nips17(csv_path: Path, image_format: ImageFormat) -> ImageDataset:
    """Index the NIPS 2017 images that `csv_path` lists. The files, in `images/` next to it, may be missing.

    Raises:
        DataError: The columns ImageId and TrueLabel are missing or invalid.
    """
    invalid_message = (
        f"{csv_path} must have the columns ImageId (alphanumeric) and TrueLabel "
        f"(1 to {IMAGENET_CLASS_COUNT}). Delete it so that it is downloaded again."
    )
    reader = csv.DictReader(io.StringIO(read_text(csv_path), newline=""))
    try:
        rows = [(row["ImageId"], int(row["TrueLabel"])) for row in reader]
    except (csv.Error, KeyError, TypeError, ValueError) as error:
        raise DataError(invalid_message) from error
    # An alphanumeric ID cannot refer to a file outside the directory.
    is_valid = all(image_id.isalnum() and 1 <= label <= IMAGENET_CLASS_COUNT for image_id, label in rows)
    require(rows and is_valid, invalid_message, DataError)
    paths = np.array([str(csv_path.parent / "images" / f"{image_id}.png") for image_id, _ in rows], object)
    labels = np.array([label - 1 for _, label in rows], np.int32)
    return ImageDataset(LazyImageArray(paths, image_format), labels)
