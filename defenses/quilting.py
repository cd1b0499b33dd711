"""Image quilting: reconstruction of an image from a database of clean patches."""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import straight_through
from ..core.backend.host_callback import call_numpy
from ..core.errors import DataError, require
from ..core.numerics import UINT8_MAX
from ..core.stage import Stage
from ..core.threads import parallel_map
from .quilting_surrogate import apply_local_jacobians, estimate_temperatures

PATCH_SIZE = 5
PATCH_STRIDE = 3
PATCH_OVERLAP = PATCH_SIZE - PATCH_STRIDE

_MIN_SURROGATE_NEIGHBORS = 20
_SURROGATE_NEIGHBORS_PER_NEIGHBOR = 2
"""The surrogate also needs the patches that a perturbation could bring among the nearest."""
_MAX_CACHED_SEARCHES = 16
_GROUP_SIZE = 32
_QUERY_BATCH_SIZE = 64
_INITIAL_MARGIN_PER_NEIGHBOR = 16
"""Patches on each side of a batch's brightness range that the first pass examines, for each neighbor."""
_SQUARED_DISTANCE_TOLERANCE = 1e-4
"""Covers the float32 rounding error of a squared distance."""


def _flatten_and_center(patches: np.ndarray) -> np.ndarray:
    return patches.reshape(len(patches), -1) - np.float32(0.5)


def _compute_brightness(vectors: np.ndarray) -> np.ndarray:
    """Project onto the constant unit vector. A difference in brightness is a lower bound on the distance."""
    return vectors.sum(axis=1) / np.float32(vectors.shape[1] ** 0.5)


def _split_into_batches(indices: np.ndarray) -> list[np.ndarray]:
    return np.array_split(indices, math.ceil(len(indices) / _QUERY_BATCH_SIZE))


class PatchIndex:
    """An index for exact nearest-neighbor search, in Euclidean distance, over image patches.

    The patches are sorted by brightness. A first pass over patches of similar brightness gives an upper bound
    on the distance to the k-th neighbor. The second pass searches only the brightness range within it.

    Args:
        patches: float32 array (patch_count, H, W, C) in [0, 1].

    Attributes:
        patches: The same patches, sorted by brightness.
    """

    def __init__(self, patches: np.ndarray) -> None:
        vectors = _flatten_and_center(patches)
        order = np.argsort(_compute_brightness(vectors), kind="stable")
        vectors = vectors[order]
        self.patches = patches[order]
        self._brightness = _compute_brightness(vectors)
        # The product of a row with [query, 1] is the squared distance minus the query's squared norm.
        self._score_matrix = np.column_stack([-2 * vectors, np.square(vectors).sum(axis=1)])

    def _search_range(
        self, queries: np.ndarray, *, start: int, stop: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted indices and scores of the `count` nearest patches in a superset of the range."""
        range_size = math.ceil(max(stop - start, _GROUP_SIZE * count) / _GROUP_SIZE) * _GROUP_SIZE
        start = max(0, min(start, len(self._score_matrix) - range_size))
        scores = queries @ self._score_matrix[start : start + range_size].T
        offsets = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
        if scores.shape[1] == range_size:
            # The `count` lowest scores are in the `count` groups with the lowest minima, and partitioning
            # the minima is much cheaper than partitioning all scores.
            group_minima = scores.reshape(len(scores), _GROUP_SIZE, -1).min(axis=1)
            best_groups = np.argpartition(group_minima, count - 1)[:, :count]
            member_offsets = np.arange(0, range_size, range_size // _GROUP_SIZE)
            offsets = (best_groups[:, :, None] + member_offsets).reshape(len(scores), -1)
            scores = np.take_along_axis(scores, offsets, axis=1)
        best = np.argpartition(scores, count - 1)[:, :count]
        order = np.take_along_axis(scores, best, axis=1).argsort(axis=1)
        best = np.take_along_axis(best, order, axis=1)
        return start + np.take_along_axis(offsets, best, axis=1), np.take_along_axis(scores, best, axis=1)

    def find_nearest(self, patches: np.ndarray, count: int) -> np.ndarray:
        """Find the nearest neighbors of each query patch.

        Args:
            patches: The queries, as a float32 array (query_count, H, W, C) in [0, 1].
            count: Number of neighbors, at most the size of the index.

        Returns:
            Indices into `self.patches`, of shape (query_count, count), nearest first.
        """
        vectors = _flatten_and_center(patches)
        brightness = _compute_brightness(vectors)
        queries = np.column_stack([vectors, np.ones(len(vectors), np.float32)])
        search_radius = np.empty(len(vectors), np.float32)
        neighbor_indices = np.empty((len(vectors), count), np.intp)
        margin = _INITIAL_MARGIN_PER_NEIGHBOR * count

        def bound_search_radius(rows: np.ndarray) -> None:
            start, stop = np.searchsorted(self._brightness, brightness[rows[[0, -1]]])
            _, scores = self._search_range(
                queries[rows], start=max(0, start - margin), stop=stop + margin, count=count
            )
            squared_distances = np.maximum(scores[:, -1] + np.square(vectors[rows]).sum(axis=1), 0)
            search_radius[rows] = np.sqrt(squared_distances + _SQUARED_DISTANCE_TOLERANCE)

        def search_within_radius(rows: np.ndarray) -> None:
            min_brightness = (brightness[rows] - search_radius[rows]).min()
            max_brightness = (brightness[rows] + search_radius[rows]).max()
            start, stop = np.searchsorted(self._brightness, (min_brightness, max_brightness))
            neighbor_indices[rows], _ = self._search_range(queries[rows], start=start, stop=stop, count=count)

        parallel_map(bound_search_radius, _split_into_batches(np.argsort(brightness)))
        # A batch searches the union of its ranges, so queries with a small radius are batched separately.
        has_large_radius = search_radius > np.median(search_radius)
        parallel_map(search_within_radius, _split_into_batches(np.lexsort((brightness, has_large_radius))))
        return neighbor_indices


def _compute_visibility(patches: np.ndarray) -> np.ndarray:
    """Return which pixels of each patch lie on its own side of its left and upper seams.

    In an overlap of two pixels every path is connected, so the minimum-error seam passes through the pixel
    with the lower error in each row or column.
    """
    is_visible = np.ones(patches.shape[:-1], bool)
    left_error = np.square(patches[:, 1:, :, :PATCH_OVERLAP] - patches[:, :-1, :, PATCH_STRIDE:]).sum(axis=-1)
    is_visible[:, 1:, :, 0] = left_error[..., 0] <= left_error[..., 1]
    upper_error = np.square(patches[1:, :, :PATCH_OVERLAP] - patches[:-1, :, PATCH_STRIDE:]).sum(axis=-1)
    is_visible[1:, :, 0] &= upper_error[:, :, 0] <= upper_error[:, :, 1]
    return is_visible


def stitch_patches(patches: np.ndarray) -> np.ndarray:
    """Join a grid of overlapping patches in raster order, along minimum-error seams.

    Args:
        patches: Array of shape (row_count, column_count, 5, 5, C).

    Returns:
        float32 image (3 * row_count + 3, 3 * column_count + 3, C), whose last row and column are zero.
    """
    row_count, column_count, _, _, channels = patches.shape
    is_visible = _compute_visibility(patches)
    canvas = np.zeros((row_count + 1, PATCH_STRIDE, column_count + 1, PATCH_STRIDE, channels), np.float32)
    # Up to four patches cover a pixel. Writing one quadrant of all patches at a time preserves raster order.
    for row_offset, column_offset in ((1, 1), (1, 0), (0, 1), (0, 0)):
        patch_rows = slice(row_offset * PATCH_STRIDE, (row_offset + 1) * PATCH_STRIDE)
        patch_columns = slice(column_offset * PATCH_STRIDE, (column_offset + 1) * PATCH_STRIDE)
        source = patches[:, :, patch_rows, patch_columns].swapaxes(1, 2)
        mask = is_visible[:, :, patch_rows, patch_columns].swapaxes(1, 2)
        destination = canvas[
            row_offset : row_offset + row_count,
            : source.shape[1],
            column_offset : column_offset + column_count,
            : source.shape[3],
        ]
        np.copyto(destination, source, where=mask[..., None])
    return canvas.reshape((row_count + 1) * PATCH_STRIDE, (column_count + 1) * PATCH_STRIDE, channels)


def _count_patches(image_size: int) -> int:
    """Count the patches that cover an axis of `image_size` pixels."""
    return max(1, math.ceil((image_size - PATCH_OVERLAP) / PATCH_STRIDE))


def _extract_patches(image: np.ndarray) -> np.ndarray:
    """Return the patches (patch_count, 5, 5, C) that cover `image` (H, W, C), in raster order."""
    patch_shape = (PATCH_SIZE, PATCH_SIZE, image.shape[-1])
    pad_widths = [(0, _count_patches(size) * PATCH_STRIDE + PATCH_OVERLAP - size) for size in image.shape[:2]]
    padded = np.pad(image, [*pad_widths, (0, 0)], mode="edge")
    return sliding_window_view(padded, patch_shape)[::PATCH_STRIDE, ::PATCH_STRIDE].reshape(-1, *patch_shape)


def _search_image(
    patch_index: PatchIndex, image_bytes: bytes, shape: tuple[int, ...], count: int
) -> np.ndarray:
    """Return a row for each patch of a float32 image: its `count` nearest indices, then its temperature."""
    queries = _extract_patches(np.frombuffer(image_bytes, np.float32).reshape(shape))
    indices = patch_index.find_nearest(queries, count)
    temperatures = estimate_temperatures(queries, patch_index.patches[indices])
    return np.column_stack([indices, temperatures]).astype(np.float32)


class Quilting(Stage):
    """Replaces each 5 x 5 patch of a grayscale or RGB image by a random near neighbor from a database.

    The surrogate for BPDA is a linear model of each patch's neighbors; see `quilting_surrogate`.

    Args:
        weights: Contains the database `patches`, a uint8 array (patch_count, 5, 5, 3).
        neighbours: Number of nearest patches to sample from uniformly.

    Raises:
        ConfigError: `neighbours` is less than 1 or exceeds the size of the database.

    References:
        Guo et al., "Countering Adversarial Images using Input Transformations", ICLR 2018.
        https://openreview.net/forum?id=SyJ7ClWCb
    """

    is_trusted = True
    accepts_any_size = True
    random = True
    uses_host_callback = True
    relative_cost = 5

    def __init__(self, weights: Mapping[str, np.ndarray], neighbours: int = 10) -> None:
        patches = weights["patches"] / np.float32(UINT8_MAX)
        require(
            1 <= neighbours <= len(patches),
            f"defense.neighbours={neighbours} must be between 1 and {len(patches)}, the number of patches.",
        )
        self.neighbours = neighbours
        self._index_by_channel_count = {
            3: PatchIndex(patches),
            1: PatchIndex(patches.mean(axis=-1, keepdims=True)),
        }
        self._surrogate_neighbor_count = min(
            max(_SURROGATE_NEIGHBORS_PER_NEIGHBOR * neighbours, _MIN_SURROGATE_NEIGHBORS), len(patches)
        )
        # The random samples of one image span several batches, and all reuse one search.
        self._search_image = lru_cache(_MAX_CACHED_SEARCHES)(_search_image)
        # Variables, because each compiled function would hold several copies of a constant.
        self._vectors_by_channel_count = {
            channels: keras.Variable(index.patches.reshape(len(patches), -1), trainable=False)
            for channels, index in self._index_by_channel_count.items()
        }

    def get_variables(self) -> list[Any]:
        return list(self._vectors_by_channel_count.values())

    def _search_batch(self, template: np.ndarray, x: np.ndarray, *, count: int) -> np.ndarray:
        patch_index = self._index_by_channel_count[x.shape[-1]]
        results = [self._search_image(patch_index, image.tobytes(), image.shape, count) for image in x]
        return np.stack(results).reshape(template.shape)

    def _find_neighbors(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the indices (N, row_count, column_count, count), as floats, and the temperatures."""
        require(
            x.shape[-1] in self._index_by_channel_count,
            f"defense=quilting requires images with 1 or 3 channels, but these have {x.shape[-1]}.",
            DataError,
        )
        x = ops.stop_gradient(x)
        # A callback returns the shape of its first argument.
        template_shape = (1, _count_patches(x.shape[1]), _count_patches(x.shape[2]), count + 1)
        template = ops.tile(x[:, :1, :1, :1], template_shape)
        output = call_numpy(partial(self._search_batch, count=count), template, x)
        return output[..., :-1], output[..., -1]

    def _stitch_batch(self, x: np.ndarray, indices: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """`ranks` (N, row_count, column_count) selects one of each patch's `indices`; 0 is the nearest."""
        _, height, width, channels = x.shape
        patches = self._index_by_channel_count[channels].patches
        selected = np.take_along_axis(indices, ranks[..., None].astype(int), axis=-1)[..., 0].astype(int)
        return np.stack([stitch_patches(patches[grid])[:height, :width] for grid in selected])

    def _quilt(self, x: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
        ranks = prng.randint(keys, float(self.neighbours), tuple(indices.shape[1:3]))
        return call_numpy(self._stitch_batch, x, indices, ranks)

    def _linearize(self, x: Tensor, indices: Tensor, temperatures: Tensor) -> Tensor:
        vectors = self._vectors_by_channel_count[x.shape[-1]].value
        neighbors = ops.take(vectors, ops.cast(indices, "int32"), axis=0)
        return apply_local_jacobians(x, neighbors, temperatures, size=PATCH_SIZE, stride=PATCH_STRIDE)

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        indices, _ = self._find_neighbors(x, self.neighbours)
        return self._quilt(x, keys, indices)

    def surrogate(self, x: Tensor, keys: Tensor) -> Tensor:
        return straight_through(
            x, self._linearize(x, *self._find_neighbors(x, self._surrogate_neighbor_count))
        )

    def bpda(self, x: Tensor, keys: Tensor) -> Tensor:
        indices, temperatures = self._find_neighbors(x, self._surrogate_neighbor_count)
        return straight_through(self._quilt(x, keys, indices), self._linearize(x, indices, temperatures))
