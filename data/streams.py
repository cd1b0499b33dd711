"""Data sets from data loaders and other iterables of batches. Imports no framework."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import DataError, require
from .arrays import IMAGE_KEYS, LABEL_KEYS, convert_images, convert_labels, is_binary
from .dataset import ImageDataset
from .limits import MAX_IMAGE_COUNT
from .spool import SpooledImageArray, SpoolFile
from .tensors import convert_to_numpy

_INFINITE_CARDINALITY = -1
"""The value of `tf.data.INFINITE_CARDINALITY`."""
_ITEM_REMEDY = "Pass images and labels, or an iterable of (images, labels) pairs such as a DataLoader."


def _iterate_items(source: Any) -> Iterator[Any]:
    if hasattr(source, "__iter__") and not isinstance(source, str | bytes | Mapping):
        return iter(source)
    require(
        hasattr(source, "__len__") and hasattr(source, "__getitem__") and not hasattr(source, "__iter__"),
        f"The data has type {type(source).__name__}. {_ITEM_REMEDY}",
        DataError,
    )
    # A map-style data set need not raise IndexError after its last item.
    return (source[index] for index in range(len(source)))


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return the images and labels of `item`, without further fields such as sample weights."""
    if isinstance(item, Mapping):
        image_key = next((key for key in IMAGE_KEYS if key in item), None)
        label_key = next((key for key in LABEL_KEYS if key in item), None)
        require(
            image_key and label_key,
            f"An item of the data has the keys {list(item)}. Expected one of {', '.join(IMAGE_KEYS)} "
            f"and one of {', '.join(LABEL_KEYS)}.",
            DataError,
        )
        return item[image_key], item[label_key]
    if isinstance(item, list | tuple) and len(item) >= 2:
        return item[0], item[1]
    raise DataError(f"An item of the data is a {type(item).__name__} without labels. {_ITEM_REMEDY}")


def _is_single_image(images: np.ndarray, labels: np.ndarray) -> bool:
    if images.ndim != 3 or labels.ndim != 1:
        return labels.ndim == 0 or images.ndim == 2
    # Three axes are a batch of grayscale images with their labels, or one image with a one-hot label.
    is_one_hot = labels.dtype.kind == "f" and len(labels) > 1 and labels.sum() == labels.max() == 1
    has_channel_axis = bool({images.shape[0], images.shape[2]} & {1, 3})
    return has_channel_axis and (len(labels) != len(images) or bool(is_one_hot))


def _convert_item(item: Any) -> tuple[np.ndarray, np.ndarray]:
    raw_images, raw_labels = _split_item(item)
    images = convert_to_numpy(raw_images, "images")
    labels = convert_to_numpy(raw_labels, "labels")
    if _is_single_image(images, labels):
        images = images[None]
        labels = labels[None]
    return convert_images(images), convert_labels(labels, len(images))


def _iterate_batches(source: Any, max_count: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    image_count = 0
    for item_index, item in enumerate(_iterate_items(source)):
        try:
            images, labels = _convert_item(item)
        except DataError as error:
            raise DataError(f"Item {item_index} of the data is invalid. {error}") from error
        remaining_count = None if max_count is None else max_count - image_count
        yield images[:remaining_count], labels[:remaining_count]
        image_count += len(images)
        if max_count is not None and image_count >= max_count:
            return
        require(
            image_count <= MAX_IMAGE_COUNT,
            f"The data has more than {MAX_IMAGE_COUNT:,} images. Pass a finite subset.",
            DataError,
        )


def _append_images(spool: SpoolFile | None, images: np.ndarray) -> SpoolFile:
    """Append `images` to `spool`, or to a new file if it is None."""
    try:
        spool = spool or SpoolFile(images)
        require(
            images.shape[1:] == spool.image_shape and images.dtype == spool.dtype,
            f"Image {spool.image_count} is {images.dtype} with shape {images.shape[1:]}, but the earlier "
            f"ones are {spool.dtype} with shape {spool.image_shape}. Convert them to one dtype and size.",
            DataError,
        )
        spool.append(images)
    except OSError as error:
        raise DataError(
            f"The images cannot be written to a temporary file in {tempfile.gettempdir()} ({error}). "
            "Set TMPDIR to a directory with more space, or pass fewer images."
        ) from error
    return spool


def _convert_to_float(dataset: ImageDataset) -> SpooledImageArray:
    spool = None
    for chunk in dataset.iterate_chunks():
        spool = _append_images(spool, chunk.astype(np.float32))
    assert spool is not None
    return SpooledImageArray(spool, np.arange(spool.image_count))


def _find_class_names(source: Any, max_label: int) -> tuple[str, ...] | None:
    """Return the names that torchvision (`classes`) or Keras (`class_names`) attaches to a data set."""
    names = getattr(source, "classes", None) or getattr(source, "class_names", None)
    if isinstance(names, Sequence) and len(names) > max_label:
        return tuple(str(name) for name in names)
    return _find_class_names(source.dataset, max_label) if hasattr(source, "dataset") else None


def create_dataset_from_batches(source: Any, max_count: int | None = None) -> ImageDataset:
    """Read `source` once into a temporary file, holding one batch in memory at a time.

    Args:
        source: A `DataLoader`, a PyTorch `Dataset`, a `tf.data.Dataset` or any iterable. Each item is a
            batch or a single image, as an (images, labels) pair or a dictionary. See `create_dataset`
            for the shapes and dtypes.
        max_count: The number of images after which to stop, or None to read them all.

    Returns:
        A data set with the same contents and hash as `create_dataset` gives for the concatenated batches.

    Raises:
        DataError: `source` is empty or infinite, an item is invalid, or the temporary file cannot be written.
    """
    is_infinite = hasattr(source, "cardinality") and int(source.cardinality()) == _INFINITE_CARDINALITY
    require(
        max_count is not None or not is_infinite,
        "The tf.data.Dataset is infinite. Remove repeat(), or add take().",
        DataError,
    )
    spool = None
    label_batches = []
    are_all_binary = True
    for images, labels in _iterate_batches(source, max_count):
        spool = _append_images(spool, images)
        label_batches.append(labels)
        are_all_binary = are_all_binary and is_binary(images)
    if spool is None:
        raise DataError(
            "The data has no images. If it is an iterator that was already used, create it again."
        )
    labels = np.concatenate(label_batches)
    pixels = SpooledImageArray(spool, np.arange(spool.image_count))
    if are_all_binary:
        pixels = _convert_to_float(ImageDataset(pixels, labels))
    return ImageDataset(pixels, labels, class_names=_find_class_names(source, int(labels.max())))
