"""Bilinear sampling at positions that differ for each image, with static shapes so that XLA compiles it."""

from keras import ops

from .backend import Tensor

_SWAP_SPATIAL_AXES = (0, 2, 1, 3)


def _build_interpolation_matrix(positions: Tensor, size: int) -> Tensor:
    """A position outside the image reads zero."""
    return ops.relu(1 - ops.abs(positions[..., None] - ops.arange(size, dtype="float32")))


def resample(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Read pixel (i, j) of each output image from position (rows[i], columns[j]) of its input image.

    Args:
        x: Images of shape (N, H, W, C).
        rows: Vertical positions in pixels, of shape (N, output height).
        columns: Horizontal positions in pixels, of shape (N, output width).
    """
    _, height, width, channels = x.shape
    output_height = rows.shape[1]
    output_width = columns.shape[1]
    x = ops.matmul(_build_interpolation_matrix(rows, height), ops.reshape(x, (-1, height, width * channels)))
    x = ops.transpose(ops.reshape(x, (-1, output_height, width, channels)), _SWAP_SPATIAL_AXES)
    x = ops.matmul(
        _build_interpolation_matrix(columns, width), ops.reshape(x, (-1, width, output_height * channels))
    )
    return ops.transpose(ops.reshape(x, (-1, output_width, output_height, channels)), _SWAP_SPATIAL_AXES)
