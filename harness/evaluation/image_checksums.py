"""Identifies the clean images of a run, so that a paired test can refuse runs on different images."""

import zlib
from pathlib import Path

import numpy as np

from ...data.dataset import ImageDataset
from ...data.image_files import LazyImageArray
from .pixel_grid import to_uint8


def compute_image_checksums(dataset: ImageDataset) -> np.ndarray:
    """Return the CRC-32 of each image, as uint32 of shape (N,).

    An image file is identified by its bytes, because each model may resize it differently. An array is
    identified by its 8-bit values, so that its dtype does not matter.
    """
    if isinstance(dataset.pixels, LazyImageArray):
        contents = (Path(path).read_bytes() for path in dataset.pixels.paths)
    else:
        contents = (image.tobytes() for image in to_uint8(dataset.to_float32()))
    return np.array([zlib.crc32(content) for content in contents], np.uint32)
