"""Images in an unnamed temporary file, so that memory use does not grow with their number."""

import tempfile
import weakref
from dataclasses import dataclass, replace

import numpy as np


class SpoolFile:
    """A temporary file of images with the shape and dtype of `template`. It is deleted with this object."""

    def __init__(self, template: np.ndarray) -> None:
        self.image_shape: tuple[int, ...] = template.shape[1:]
        self.dtype = template.dtype
        self.image_count = 0
        self._file = tempfile.TemporaryFile(prefix="unmask-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, images: np.ndarray) -> None:
        """Write `images` of shape (N, H, W, C) at the end of the file."""
        self._file.write(np.ascontiguousarray(images).data)
        self._file.flush()
        self.image_count += len(images)

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Return a copy of the images at `indices`."""
        # A lasting memory map would keep every page that was ever read in the resident set.
        mapped = np.memmap(self._file, self.dtype, mode="r", shape=(self.image_count, *self.image_shape))
        return np.asarray(mapped)[indices]


@dataclass(frozen=True)
class SpooledImageArray:
    """The (N, H, W, C) array of the images at `indices` in `file`. Only `read` loads them."""

    file: SpoolFile
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.indices), *self.file.image_shape)

    def __getitem__(self, indices: slice | np.ndarray) -> "SpooledImageArray":
        return replace(self, indices=self.indices[indices])

    def read(self) -> np.ndarray:
        """Load the images into one array."""
        return self.file.read(self.indices)
