"""Randomization: random resizing and random padding."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.classifier import Classifier, repeat_rows
from ..core.errors import require
from ..core.interpolation import resample
from ..core.stage import Stage

GRAY = 0.5

_REFERENCE_IMAGE_SIZE = 299
_REFERENCE_PADDED_SIZE = 331
_PADDING_COORDINATE = -2.0
"""A coordinate outside the image, where `resample` returns zero."""
_PATTERN_ENLARGEMENTS = (0.0, 0.25, 0.5, 0.75)
_PATTERN_ALIGNMENTS = ((0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (1.0, 1.0), (0.5, 0.5))
"""The four corners and the center, as fractions of the vertical and the horizontal padding."""
_PATTERNS = np.array(
    [
        *(
            (enlargement, *alignment)
            for enlargement in _PATTERN_ENLARGEMENTS
            for alignment in _PATTERN_ALIGNMENTS
        ),
        # At the full size there is no padding, so all alignments coincide.
        (1.0, 0.0, 0.0),
    ],
    np.float32,
)


def compute_padded_size(image_size: int) -> int:
    """Return 331 for 299, and a proportional size, with at least one pixel of padding, for other sizes."""
    return max(round(image_size * _REFERENCE_PADDED_SIZE / _REFERENCE_IMAGE_SIZE), image_size + 1)


def _compute_padding(image_size: int, enlargement: Tensor) -> Tensor:
    """Return the number of padding pixels along one axis. `enlargement` is in [0, 1]."""
    max_padding = compute_padded_size(image_size) - image_size
    return max_padding - ops.floor(enlargement * max_padding)


@dataclass(frozen=True)
class ResizeAndPad(Stage):
    """Enlarges each image by a random factor, and pads it at a random offset.

    Args:
        preserve_size: Whether to scale the padded image back to the size of the input.
        pad_value: The value of the padding.
    """

    preserve_size: bool
    pad_value: float = GRAY

    is_trusted = True
    accepts_any_size = True
    random = True
    pattern_count = len(_PATTERNS)

    def _compute_coordinates(self, image_size: int, *, padding: Tensor, offset: Tensor) -> Tensor:
        """Return the source coordinate of each output pixel along one axis."""
        padded_size = compute_padded_size(image_size)
        resized_size = padded_size - padding
        output_size = image_size if self.preserve_size else padded_size
        spacing = (padded_size - 1) / max(output_size - 1, 1)
        resized_coordinates = ops.arange(output_size, dtype="float32") * spacing - offset
        is_inside = ops.logical_and(resized_coordinates > -0.5, resized_coordinates < resized_size - 0.5)
        coordinates = resized_coordinates * (image_size - 1) / (resized_size - 1)
        return ops.where(is_inside, ops.clip(coordinates, 0.0, image_size - 1.0), _PADDING_COORDINATE)

    def _resample(self, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return resample(x - self.pad_value, rows, columns) + self.pad_value

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        enlargement = prng.uniform(prng.fold_in(keys, 0), (1,))
        coordinates = []
        for axis in (1, 2):
            padding = _compute_padding(x.shape[axis], enlargement)
            offset = prng.randint(prng.fold_in(keys, axis), padding + 1, (1,))
            coordinates.append(self._compute_coordinates(x.shape[axis], padding=padding, offset=offset))
        return self._resample(x, *coordinates)

    def apply_patterns(self, x: Tensor) -> Tensor:
        """Return `pattern_count` fixed transformations of each image, in the order of `repeat_rows`."""
        # Broadcasting against the images repeats the table for a batch size that is not static.
        patterns = ops.zeros_like(x[:, :1, :1, 0]) + ops.convert_to_tensor(_PATTERNS)
        patterns = ops.reshape(patterns, (-1, _PATTERNS.shape[1]))
        coordinates = []
        for axis in (1, 2):
            padding = _compute_padding(x.shape[axis], patterns[:, :1])
            offset = ops.floor(patterns[:, axis : axis + 1] * padding)
            coordinates.append(self._compute_coordinates(x.shape[axis], padding=padding, offset=offset))
        return self._resample(repeat_rows(x, self.pattern_count), *coordinates)


@dataclass(frozen=True)
class Randomization:
    """Enlarges each image by a random factor of up to 331/299, and pads it at a random offset.

    For a classifier with a fixed input size, the padded image is scaled back to that size.

    Args:
        pad_value: The value of the padding, in [0, 1]. Xie et al. and Athalye et al. pad with gray.

    Raises:
        ConfigError: `pad_value` is out of range.

    References:
        Xie et al., "Mitigating Adversarial Effects Through Randomization", ICLR 2018.
        https://openreview.net/forum?id=Sk9yuql0Z
    """

    pad_value: float = GRAY

    is_trusted = True

    def __post_init__(self) -> None:
        require(0 <= self.pad_value <= 1, f"defense.pad_value={self.pad_value} must be between 0 and 1.")

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return the defended classifier."""
        preserve_size = not classifier.properties.accepts_any_size
        return ResizeAndPad(preserve_size=preserve_size, pad_value=self.pad_value).wrap(classifier)
