"""Validation and conversion of users' arrays and `.npz` files."""

import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from ..core.errors import DataError, require
from ..core.numerics import UINT8_MAX
from .class_labels import LABEL_LIMIT
from .dataset import ImageDataset
from .limits import check_array_size, check_image_size
from .tensors import convert_to_numpy

IMAGE_KEYS = ("x", "images", "image", "imgs", "img", "pixel_values", "inputs", "data")
LABEL_KEYS = ("y", "labels", "label", "targets", "target")
_CLASS_NAME_KEYS = ("class_names", "classes", "label_names")
_SPLIT_TEMPLATES = (("{}",), ("{}_test", "test_{}"), ("{}_val", "val_{}", "{}_valid", "valid_{}"))
"""The array names of each split of an `.npz` file, in order of preference."""
_POSITIONAL_MEMBERS = ("arr_0.npy", "arr_1.npy")
_NUMERIC_KINDS = "buif"
_MAX_CHANNEL_COUNT = 4
_PIXEL_TOLERANCE = 1e-6
_ONE_HOT_TOLERANCE = 1e-2

_SAVE_REMEDY = "Save it with np.savez(path, x=images, y=labels)."


def _convert_to_channels_last(images: np.ndarray) -> np.ndarray:
    require(
        images.ndim in (3, 4) and images.size,
        f"The images have shape {images.shape}. Expected a non-empty array of shape (N, H, W, C), "
        "(N, C, H, W) or, for grayscale, (N, H, W).",
        DataError,
    )
    if images.ndim == 3:
        images = images[..., None]
    elif images.shape[1] <= _MAX_CHANNEL_COUNT < images.shape[3]:
        images = np.moveaxis(images, 1, 3)
    check_image_size(images.shape[1], images.shape[2], remedy="Downscale them.")
    return images


def _convert_pixels(images: np.ndarray) -> np.ndarray:
    """Return `images` as uint8, or as float32 in [0, 1]."""
    require(
        images.dtype.kind in _NUMERIC_KINDS,
        f"The images have dtype {images.dtype}. Expected uint8, or floats in [0, 1].",
        DataError,
    )
    minimum = images.min()
    maximum = images.max()
    require(
        np.isfinite(minimum) and np.isfinite(maximum),
        "The images contain NaN or infinity. Remove those images.",
        DataError,
    )
    range_description = f"The pixel values range from {minimum:g} to {maximum:g}"
    require(
        minimum >= -_PIXEL_TOLERANCE,
        f"{range_description}, so they appear to be normalized already. "
        "Pass values in [0, 1], and state the normalization with mean and std (model.mean, model.std).",
        DataError,
    )
    if images.dtype.kind != "f":
        require(
            maximum <= UINT8_MAX,
            f"{range_description}, but integers must be in [0, 255]. "
            "Divide them by the largest possible value, so that they are in [0, 1].",
            DataError,
        )
        return images.astype(np.uint8, copy=False)
    require(
        maximum <= 1 + _PIXEL_TOLERANCE,
        f"{range_description}, but floats must be in [0, 1]. "
        "For values in [0, 255], divide by 255 or convert them to uint8.",
        DataError,
    )
    if minimum < 0 or maximum > 1:
        images = images.clip(0, 1)
    return images.astype(np.float32, copy=False)


def convert_images(images: np.ndarray) -> np.ndarray:
    """Return `images` with channels last, as uint8 or as float32 in [0, 1], or raise `DataError`."""
    return _convert_pixels(_convert_to_channels_last(images))


def is_binary(pixels: np.ndarray) -> bool:
    """Return whether `pixels` are the integers 0 and 1, which stand for black and white."""
    return bool(pixels.dtype == np.uint8 and pixels.max() <= 1)


def _decode_one_hot(labels: np.ndarray) -> np.ndarray:
    is_distribution = (labels >= 0).all() and np.allclose(labels.sum(axis=1), 1, atol=_ONE_HOT_TOLERANCE)
    require(
        is_distribution and (labels.max(axis=1) > 0.5).all(),
        f"The labels have shape {labels.shape} but are not one-hot. Pass one class index for each image.",
        DataError,
    )
    return labels.argmax(axis=1)


def convert_labels(labels: np.ndarray, image_count: int) -> np.ndarray:
    """Return `labels` as int32 class indices of shape (`image_count`,), or raise `DataError`."""
    require(
        labels.dtype.kind in _NUMERIC_KINDS,
        f"The labels have dtype {labels.dtype}. Expected class indices, starting at 0.",
        DataError,
    )
    if labels.ndim == 2 and labels.shape[1] > 1 and len(labels) == image_count:
        labels = _decode_one_hot(labels)
    require(
        labels.size == image_count,
        f"There are {image_count} images, but the labels have shape {labels.shape}. "
        "Pass one label for each image.",
        DataError,
    )
    labels = labels.reshape(image_count).astype(np.float64)
    is_valid = (labels >= 0) & (labels < LABEL_LIMIT) & (labels == np.rint(labels))
    index = is_valid.argmin()
    require(
        is_valid.all(),
        f"The label at index {index} is {labels[index]:g}. Labels must be non-negative 32-bit integers.",
        DataError,
    )
    return labels.astype(np.int32)


def create_dataset(images: Any, labels: Any) -> ImageDataset:
    """Validate images and labels, given as arrays, lists or tensors of any framework and device.

    Args:
        images: Shape (N, H, W, C), (N, C, H, W) or (N, H, W). Integers in [0, 255], or floats in [0, 1].
        labels: Class indices of shape (N,) or (N, 1), or one-hot rows of shape (N, class count).

    Returns:
        The data set, with channels last.

    Raises:
        DataError: A shape, dtype or value is invalid.
    """
    pixels = convert_images(convert_to_numpy(images, "images"))
    if is_binary(pixels):
        pixels = pixels.astype(np.float32)
    return ImageDataset(pixels, convert_labels(convert_to_numpy(labels, "labels"), len(pixels)))


def _read_header(archive: zipfile.ZipFile, member: str) -> tuple[int, ...]:
    """Check the dtype and size of the array `member` without reading it, and return its shape."""
    with archive.open(member) as file:
        if npy_format.read_magic(file) == (1, 0):
            shape, _, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy_format.read_array_header_2_0(file)
    description = f"{Path(member).stem} in {archive.filename}"
    require(
        not dtype.hasobject,
        f"{description} contains Python objects. Save it as one numeric array.",
        DataError,
    )
    check_array_size(description, shape, dtype.itemsize)
    return shape


def _read_member(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    _read_header(archive, member)
    with archive.open(member) as file:
        return npy_format.read_array(file, allow_pickle=False)


def _find_member(archive: zipfile.ZipFile, array_names: Iterable[str]) -> str | None:
    """Return the member for the first of `array_names` that `archive` contains, in any letter case."""
    for array_name in array_names:
        matches = [member for member in archive.namelist() if member.lower() == f"{array_name}.npy"]
        require(
            len(matches) < 2,
            f"{archive.filename} contains both {' and '.join(matches)}. {_SAVE_REMEDY}",
            DataError,
        )
        if matches:
            return matches[0]
    return None


def _find_images_and_labels(archive: zipfile.ZipFile) -> tuple[str, str]:
    for templates in _SPLIT_TEMPLATES:
        image_names = [template.format(key) for key in IMAGE_KEYS for template in templates]
        label_names = [template.format(key) for key in LABEL_KEYS for template in templates]
        images_member = _find_member(archive, image_names)
        labels_member = _find_member(archive, label_names)
        if images_member and labels_member:
            return images_member, labels_member
    if sorted(archive.namelist()) == list(_POSITIONAL_MEMBERS):
        return _POSITIONAL_MEMBERS
    array_names = ", ".join(Path(member).stem for member in archive.namelist())
    raise DataError(
        f"{archive.filename} must contain arrays such as x and y, images and labels, or x_test and y_test, "
        f"but contains: {array_names}. {_SAVE_REMEDY}"
    )


def _read_class_names(archive: zipfile.ZipFile, max_label: int) -> tuple[str, ...] | None:
    member = _find_member(archive, _CLASS_NAME_KEYS)
    if member is None:
        return None
    try:
        names = _read_member(archive, member)
    except DataError:
        # The names are optional, so pickled ones are skipped like any other array.
        return None
    is_usable = names.dtype.kind in "US" and names.ndim == 1 and len(names) > max_label
    return tuple(names.astype(str).tolist()) if is_usable else None


def _read_archive(archive: zipfile.ZipFile) -> ImageDataset:
    images_member, labels_member = _find_images_and_labels(archive)
    # A broadcast view has the shape of the images and allocates nothing.
    _convert_to_channels_last(np.broadcast_to(np.uint8(0), _read_header(archive, images_member)))
    labels = _read_member(archive, labels_member)
    dataset = create_dataset(_read_member(archive, images_member), labels)
    return replace(dataset, class_names=_read_class_names(archive, int(dataset.labels.max())))


def read_npz(path: Path) -> ImageDataset:
    """Read the test images and labels of an `.npz` file, without unpickling. See `create_dataset`.

    Raises:
        DataError: The file is missing, corrupt or too large, or its arrays are invalid.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive)
    except DataError:
        raise
    except MemoryError as error:
        raise DataError(f"{path} does not fit in memory. Save a subset, or use dataset=folder.") from error
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as an .npz file ({error}). {_SAVE_REMEDY}") from error
