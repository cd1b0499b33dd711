"""`dataset=folder`: image files in class directories, or beside a table of labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.errors import DataError, require
from .class_labels import CLASS_LIST_NAME, ModelClasses, format_names, map_class_names
from .dataset import ImageDataset
from .file_listing import iterate_image_paths, list_entries
from .image_files import LazyImageArray
from .image_format import infer_image_format
from .label_table import mentions_image_files, read_label_table
from .resizing import DEFAULT_RESIZE_METHOD, ResizeMethod

LABEL_TABLE_NAME = "labels.csv"
_TABLE_SUFFIXES = (".csv", ".tsv")
_SPLIT_NAMES = ("test", "testing", "val", "valid", "validation", "dev", "eval", "train", "training")
"""In order of preference for an evaluation."""


class LabelledFiles(NamedTuple):
    """A data set, and the label that each class name of its directories or table received."""

    images: ImageDataset
    label_by_name: dict[str, int]


def _check_not_splits(root: Path, names: Sequence[str]) -> None:
    splits = [name for split in _SPLIT_NAMES for name in names if name.lower() == split]
    # One such name among others is a class: CIFAR-100 has "train".
    if len(splits) > 1 or (splits and len(names) == 1):
        raise DataError(
            f"dataset.path={root} contains the splits {' and '.join(splits)}, and not classes. "
            f"Select one split, as in dataset.path={root / splits[0]}, or its CSV file of labels."
        )


def _find_label_table(root: Path, class_directory_names: Sequence[str]) -> Path | None:
    """Return the CSV file in `root` that gives the labels, or None if the subdirectories give them."""
    tables = [
        Path(entry.path) for entry in list_entries(root) if entry.name.lower().endswith(_TABLE_SUFFIXES)
    ]
    named_tables = [table for table in tables if table.name.lower() == LABEL_TABLE_NAME]
    if len(class_directory_names) > 1 or any(name.isdecimal() for name in class_directory_names):
        return next((table for table in named_tables if mentions_image_files(table)), None)
    tables = named_tables or tables
    if len(tables) > 1:
        raise DataError(
            f"dataset.path={root} contains several tables: {format_names([table.name for table in tables])}. "
            f"Select one, as in dataset.path={tables[0]}."
        )
    return tables[0] if tables else None


def _list_paths_by_class(root: Path) -> dict[str, list[str]]:
    """Return the images of each class name. The list of an empty class directory is empty."""
    if root.is_file():
        return read_label_table(root)
    require(
        root.is_dir(),
        f"dataset.path={root} is not a directory. Expected one with a subdirectory for each class, "
        "or a CSV file of labels.",
        DataError,
    )
    directories = [entry for entry in list_entries(root) if entry.is_dir()]
    paths_by_class = {entry.name: list(iterate_image_paths(entry.path)) for entry in directories}
    names = [name for name, paths in paths_by_class.items() if paths]
    if table := _find_label_table(root, names):
        return read_label_table(table)
    require(
        names,
        f"dataset.path={root} has no subdirectory with images. Put each class's images in a subdirectory, "
        f"or add {LABEL_TABLE_NAME} with the columns filename and label.",
        DataError,
    )
    _check_not_splits(root, names)
    return paths_by_class


def _check_empty_directories(root: Path, paths_by_class: Mapping[str, Sequence[str]]) -> None:
    last_name = max(name for name, paths in paths_by_class.items() if paths)
    for name, paths in paths_by_class.items():
        require(
            paths or name > last_name,
            f"{root / name} contains no image, and counting it as a class would shift the following labels. "
            f"Remove it, or list the model's classes in {root / CLASS_LIST_NAME}.",
            DataError,
        )


def flatten_classes(classes: Sequence[tuple[int, Sequence[str]]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the paths and the int32 labels of `classes`, which are (label, paths) pairs."""
    paths = np.array(list(chain.from_iterable(class_paths for _, class_paths in classes)), object)
    labels = np.repeat([label for label, _ in classes], [len(class_paths) for _, class_paths in classes])
    return paths, labels.astype(np.int32)


def read_image_folder(
    root: Path,
    *,
    size: int | None = None,
    channels: int | None = None,
    bit_depth: int | None = None,
    crop: float = 1.0,
    resize_method: ResizeMethod = DEFAULT_RESIZE_METHOD,
    get_model_classes: Callable[[tuple[int, ...]], ModelClasses] = lambda image_shape: ModelClasses(),
) -> LabelledFiles:
    """Index a user's image files. Only a sample of them is opened, and the rest are decoded on demand.

    Args:
        root: A directory with a subdirectory for each class or with a CSV file of labels, or that file.
        size: Side to which images are resized and cropped. None requires files of equal size.
        channels: 1 or 3. None infers it from the files.
        bit_depth: The number of bits that files with more than 8 bits per value use, or None for 16.
        crop: See `resize_and_crop`.
        resize_method: See `resize_and_crop`.
        get_model_classes: Returns the classes of the model for images of shape (H, W, C). See
            `map_class_names` for the labels.

    Raises:
        DataError: The layout, a file or an image size is invalid, or the labels would be ambiguous.
        ConfigError: `channels` or `bit_depth` is out of range.
    """
    paths_by_class = _list_paths_by_class(root)
    names = sorted(name for name, paths in paths_by_class.items() if paths)
    image_format = infer_image_format(
        [path for name in names for path in paths_by_class[name]],
        size=size,
        channels=channels,
        bit_depth=bit_depth,
    )
    directory = root.parent if root.is_file() else root
    mapping = map_class_names(names, directory, get_model_classes(image_format.shape))
    if mapping.has_inferred_labels:
        _check_empty_directories(directory, paths_by_class)
    label_by_name = dict(sorted(mapping.label_by_name.items(), key=lambda item: item[1]))
    paths, labels = flatten_classes([(label, paths_by_class[name]) for name, label in label_by_name.items()])
    pixels = LazyImageArray(paths, replace(image_format, crop=crop, resize_method=resize_method))
    dataset = ImageDataset(
        pixels, labels, class_names=mapping.class_names, has_inferred_labels=mapping.has_inferred_labels
    )
    return LabelledFiles(dataset, label_by_name)
