"""Training batches as a pure function of the step, so that a resumed run gets the same batches."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.backend.active import backend, to_tensors
from ..core.numerics import UINT8_MAX
from ..data.dataset import ImageDataset

MAX_SHIFT = 2
"""Largest random translation, in pixels."""


class SeedStream(IntEnum):
    """Independent NumPy random streams. The values determine the trained weights."""

    SHUFFLE = 0
    SHIFT = 1
    RECIPE_STEP = 2
    RECIPE_SETUP = 3


def create_rng(seed: int, stream: SeedStream, *counters: int) -> np.random.Generator:
    """Return the generator for `seed`, `stream` and `counters`, such as an epoch or a step."""
    return np.random.default_rng([seed, stream.value, *counters])


@lru_cache(maxsize=1)
def _get_epoch_permutation(image_count: int, seed: int, epoch: int) -> np.ndarray:
    return create_rng(seed, SeedStream.SHUFFLE, epoch).permutation(image_count)


@dataclass(frozen=True, kw_only=True)
class BatchSampler:
    """Shuffles `dataset` in each epoch, drops the incomplete last batch, and augments the images.

    Attributes:
        dataset: The training images.
        batch_size: Images per batch. A smaller data set forms one batch.
        seed: Seed of the shuffling and the augmentation.
        flip: Whether the augmentation includes horizontal flips.
    """

    dataset: ImageDataset
    batch_size: int
    seed: int
    flip: bool

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.dataset) // self.batch_size)

    def get_indices(self, step: int) -> np.ndarray:
        """Return the indices in `dataset` of the batch of `step`."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        start = batch_index * self.batch_size
        return _get_epoch_permutation(len(self.dataset), self.seed, epoch)[start : start + self.batch_size]

    def get_images(self, step: int) -> ImageDataset:
        """Return the batch of `step` without augmentation."""
        return self.dataset[self.get_indices(step)]

    def get_augmented_batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 images (N, H, W, C) and the labels (N,) of `step`."""
        images = self.get_images(step)
        return self.augment_images(step, images.to_float32()), images.labels

    def augment_images(self, step: int, x: np.ndarray) -> np.ndarray:
        """Return shifted and flipped copies of `x`, whose rows correspond to `get_indices(step)`."""
        rows, columns = self.get_source_coordinates(step)
        return x[np.arange(len(x))[:, None, None], rows[:, :, None], columns[:, None, :]]

    def get_source_coordinates(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the source row (N, H) and the source column (N, W) of each augmented pixel of `step`."""
        indices = self.get_indices(step)
        offsets = create_rng(self.seed, SeedStream.SHIFT, step).integers(
            2 * MAX_SHIFT + 1, size=(2, len(indices))
        )
        rows, columns = (
            np.pad(np.arange(size, dtype=np.int32), MAX_SHIFT, mode="reflect")[shifts[:, None] + range(size)]
            for size, shifts in zip(self.dataset.shape[:2], offsets, strict=True)
        )
        if self.flip:
            # Flipping each image in every second epoch covers both orientations sooner than random flips.
            epoch = step // self.steps_per_epoch
            is_flipped = (indices + epoch) % 2 == 1
            columns[is_flipped] = columns[is_flipped, ::-1]
        return rows, columns


def _gather_images(pixels: Tensor, indices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    images = ops.cast(ops.take(pixels, indices, axis=0), "float32")
    images = ops.take_along_axis(images, rows[:, :, None, None], axis=1)
    images = ops.take_along_axis(images, columns[:, None, :, None], axis=2)
    pixel_max = UINT8_MAX if ops.dtype(pixels) == "uint8" else 1
    return ops.reshape(images, (-1, *pixels.shape[1:])) / pixel_max


class DeviceSampler:
    """Makes the augmented batches of `sampler` on the device, to which it copies the data set once."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler = sampler
        self._pixels = to_tensors(sampler.dataset.to_array().copy())
        self._gather_images = backend.compile(_gather_images, variables=())

    def get_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the float32 images (N, H, W, C) and the int32 labels (N,) of `step`."""
        indices = self._sampler.get_indices(step).astype(np.int32)
        coordinates = to_tensors((indices, *self._sampler.get_source_coordinates(step)))
        labels = to_tensors(self._sampler.dataset.labels[indices].astype(np.int32))
        return self._gather_images(self._pixels, *coordinates), labels
