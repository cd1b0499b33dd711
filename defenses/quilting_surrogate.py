"""The local linear model of image quilting, whose derivative BPDA uses.

A patch can only be replaced by patches of the database, so the output responds to a perturbation only in
the directions in which the nearby patches differ. With the weights exp(-squared distance / T), the Jacobian
of the neighbors' mean is their covariance times 2 / T. The identity would spend most of an l2 budget on
directions that the defense removes.
"""

import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.interpolation import resample

_MIN_TEMPERATURE = 1e-4


def estimate_temperatures(queries: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the T of each of `queries` (patch_count, H, W, C), from `neighbors` (patch_count, M, H, W, C).

    Where the number of patches grows as exp(squared distance / T), the mean squared distance of the nearest
    ones is T less than that of the farthest of them.
    """
    differences = (neighbors - queries[:, None]).reshape(*neighbors.shape[:2], -1)
    squared_distances = np.einsum("pmv,pmv->pm", differences, differences)
    return squared_distances.max(axis=1) - squared_distances.mean(axis=1) + _MIN_TEMPERATURE


def _get_patch_coordinates(image_size: int, *, count: int, size: int, stride: int) -> Tensor:
    """Return the image coordinate of each pixel of `count` patches that are laid side by side."""
    coordinates = (stride * np.arange(count)[:, None] + np.arange(size)).clip(max=image_size - 1)
    return ops.convert_to_tensor(coordinates.reshape(1, -1), "float32")


def _get_seam_coordinates(image_size: int, *, count: int, stride: int) -> Tensor:
    """Return the position of each image pixel among patches of side `stride + 1` that are laid side by side.

    The first pixel of a patch is on either side of the seam, so it is the mean of two patches.
    """
    patch_indices, offsets = np.divmod(np.arange(image_size), stride)
    coordinates = (stride + 1) * patch_indices + np.where(offsets == 0, -0.5, offsets)
    return ops.convert_to_tensor(coordinates.clip(0, (stride + 1) * count - 1)[None], "float32")


def apply_local_jacobians(
    x: Tensor, neighbors: Tensor, temperatures: Tensor, *, size: int, stride: int
) -> Tensor:
    """Multiply each patch of `x` by the Jacobian of its expected replacement, and join the results.

    Args:
        x: Images of shape (N, H, W, C).
        neighbors: The nearest patches, flattened, of shape (N, row_count, column_count, M, size * size * C).
        temperatures: Shape (N, row_count, column_count).
        size: The side of a patch.
        stride: The distance between adjacent patches.

    Returns:
        A tensor with the shape of `x`. Only its derivative is meaningful.
    """
    _, height, width, channels = x.shape
    _, row_count, column_count, neighbor_count, value_count = neighbors.shape
    swap_inner_axes = (0, 1, 3, 2, 4, 5)
    patches = resample(
        x,
        _get_patch_coordinates(height, count=row_count, size=size, stride=stride),
        _get_patch_coordinates(width, count=column_count, size=size, stride=stride),
    )
    patches = ops.transpose(
        ops.reshape(patches, (-1, row_count, size, column_count, size, channels)), swap_inner_axes
    )
    neighbors = ops.reshape(neighbors, (-1, neighbor_count, value_count))
    deviations = neighbors - ops.mean(neighbors, axis=1, keepdims=True)
    projections = ops.matmul(deviations, ops.reshape(patches, (-1, value_count, 1)))[:, :, 0]
    coefficients = projections * 2 / (neighbor_count * ops.reshape(temperatures, (-1, 1)))
    responses = ops.matmul(coefficients[:, None], deviations)
    visible_size = stride + 1
    responses = ops.reshape(responses, (-1, row_count, column_count, size, size, channels))
    responses = ops.transpose(responses[:, :, :, :visible_size, :visible_size], swap_inner_axes)
    return resample(
        ops.reshape(responses, (-1, row_count * visible_size, column_count * visible_size, channels)),
        _get_seam_coordinates(height, count=row_count, stride=stride),
        _get_seam_coordinates(width, count=column_count, stride=stride),
    )
