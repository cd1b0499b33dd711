"""Random rotation."""

import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.errors import require
from ..core.stage import Stage


def _compute_source_coordinates(angles: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the source row and column, each (N, H * W), of every pixel of the rotated images."""
    center_row = (height - 1) / 2
    center_column = (width - 1) / 2
    rows, columns = np.indices((height, width), np.float32).reshape(2, 1, -1)
    row_offsets = ops.convert_to_tensor(rows - center_row)
    column_offsets = ops.convert_to_tensor(columns - center_column)
    cos = ops.cos(angles)[:, None]
    sin = ops.sin(angles)[:, None]
    source_rows = cos * row_offsets + sin * column_offsets + center_row
    source_columns = cos * column_offsets - sin * row_offsets + center_column
    return source_rows, source_columns


def rotate_images(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate each image counterclockwise about its center, with bilinear interpolation and zero padding.

    Args:
        x: Images of shape (N, H, W, C).
        angles: Angles in radians, of shape (N,).

    Returns:
        Images of shape (N, H, W, C).
    """
    _, height, width, channels = x.shape
    source_rows, source_columns = _compute_source_coordinates(angles, height, width)
    # A cumulative sum replaces `arange`, because the batch size is unknown while the function is traced.
    image_offsets = (ops.cumsum(ops.ones_like(angles, "int32"))[:, None] - 1) * (height * width)
    pixels = ops.reshape(x, (-1, channels))
    rotated = 0
    # A rotation is not separable, so `resample` does not apply: gather the four surrounding pixels.
    for row in (ops.floor(source_rows), ops.floor(source_rows) + 1):
        for column in (ops.floor(source_columns), ops.floor(source_columns) + 1):
            clipped_row = ops.clip(row, 0.0, height - 1.0)
            clipped_column = ops.clip(column, 0.0, width - 1.0)
            is_inside = ops.logical_and(row == clipped_row, column == clipped_column)
            weight = (1 - ops.abs(source_rows - row)) * (1 - ops.abs(source_columns - column))
            weight = ops.where(is_inside, weight, 0.0)
            indices = image_offsets + ops.cast(clipped_row * width + clipped_column, "int32")
            rotated = rotated + weight[..., None] * ops.take(pixels, indices, axis=0)
    return ops.reshape(rotated, (-1, height, width, channels))


@dataclass(frozen=True)
class RandomRotation(Stage):
    """Rotates each image by a uniform random angle.

    Args:
        degrees: Maximum angle in either direction.

    Raises:
        ConfigError: `degrees` is negative or not finite.

    References:
        Athalye et al., "Synthesizing Robust Adversarial Examples", 2017, which introduces the attack on it.
        https://arxiv.org/abs/1707.07397
    """

    degrees: float = 45.0

    is_trusted = True
    accepts_any_size = True
    random = True

    def __post_init__(self) -> None:
        require(
            0 <= self.degrees < math.inf, f"defense.degrees={self.degrees} must be finite and at least 0."
        )

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        return rotate_images(x, (2 * prng.uniform(keys) - 1) * math.radians(self.degrees))
