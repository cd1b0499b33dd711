"""Labelled images, in memory or on disk."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..core.numerics import UINT8_MAX
from .class_labels import check_class_count
from .image_files import LazyImageArray
from .spool import SpooledImageArray

_VALUES_PER_CHUNK = 2**20


@dataclass(frozen=True)
class ImageDataset:
    """Images with their labels. Indexing with a slice or an index array returns a subset.

    Attributes:
        pixels: Shape (N, H, W, C), either uint8 or float32 in [0, 1].
        labels: int32 class indices of shape (N,).
        source_indices: Index of each image in the complete data set, or None if this is the complete one.
        class_names: The name of each label, or None if the data has no names.
        has_inferred_labels: Whether the labels only number `class_names` in sorted order. They are then
            valid only for a model with exactly these classes.
    """

    pixels: np.ndarray | LazyImageArray | SpooledImageArray
    labels: np.ndarray
    source_indices: np.ndarray | None = None
    class_names: tuple[str, ...] | None = None
    has_inferred_labels: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: slice | np.ndarray) -> "ImageDataset":
        return replace(
            self, pixels=self.pixels[indices], labels=self.labels[indices], source_indices=self.index[indices]
        )

    @property
    def index(self) -> np.ndarray:
        """Index of each image in the complete data set, of shape (N,)."""
        return np.arange(len(self)) if self.source_indices is None else self.source_indices

    @property
    def shape(self) -> tuple[int, ...]:
        """Shape (H, W, C) of one image."""
        return tuple(self.pixels.shape[1:])

    @property
    def min_class_count(self) -> int:
        """The smallest number of classes that a model for this data can have."""
        if self.has_inferred_labels and self.class_names:
            return len(self.class_names)
        return int(self.labels.max()) + 1

    def check_class_count(self, class_count: int) -> None:
        """Raise `DataError` if the labels were inferred for other than the model's `class_count` classes."""
        if self.has_inferred_labels and self.class_names:
            check_class_count(self.class_names, class_count)

    def to_array(self) -> np.ndarray:
        """Return the images as an (N, H, W, C) array of their stored dtype, decoding files if needed."""
        return self.pixels if isinstance(self.pixels, np.ndarray) else self.pixels.read()

    def iterate_chunks(self) -> Iterator[np.ndarray]:
        """Yield the rows of `to_array` in order, a few megabytes at a time."""
        chunk_size = max(1, _VALUES_PER_CHUNK // math.prod(self.shape))
        for start in range(0, len(self), chunk_size):
            chunk = self.pixels[start : start + chunk_size]
            yield chunk if isinstance(chunk, np.ndarray) else chunk.read()

    def to_float32(self) -> np.ndarray:
        """Return a new C-contiguous float32 array of shape (N, H, W, C) in [0, 1]."""
        pixels = self.to_array()
        pixel_max = UINT8_MAX if pixels.dtype == np.uint8 else 1
        return pixels.astype(np.float32, order="C") / np.float32(pixel_max)

    def compute_sha256(self) -> str:
        """Return the hexadecimal digest of the shape, pixels and labels. Stored runs contain it."""
        digest = hashlib.sha256(str(self.pixels.shape).encode())
        if isinstance(self.pixels, LazyImageArray):
            digest.update(self.pixels.compute_sha256().encode())
        else:
            for chunk in self.iterate_chunks():
                digest.update(np.ascontiguousarray(chunk).data)
        digest.update(self.labels.astype("<i4").tobytes())
        return digest.hexdigest()
