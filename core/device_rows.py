"""Rows of tensors that stay on the device while the host selects and reorders them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .backend import Tensor
from .backend.active import backend, ops, to_arrays, to_tensors
from .norms import select_rows
from .trees import tree_leaves, tree_map


def _take_rows(tensors: Any, indices: np.ndarray) -> Any:
    index_tensor = to_tensors(indices.astype(np.int32))
    return tree_map(lambda tensor: backend.take_rows(tensor, index_tensor), tensors)


@dataclass(frozen=True)
class DeviceRows:
    """A sequence of references to rows of batches on the device. Only `gather` and `download` copy data.

    Attributes:
        batches: Nested tensors of equal structure. A batch may have rows to which nothing refers.
        batch_indices: For each row, its batch.
        row_indices: For each row, its index in that batch.
    """

    batches: tuple[Any, ...]
    batch_indices: np.ndarray
    row_indices: np.ndarray

    @classmethod
    def from_batches(cls, batches: Sequence[Any], row_counts: Sequence[int]) -> "DeviceRows":
        """Return the first `row_counts[i]` rows of each `batches[i]`."""
        return cls(
            batches=tuple(batches),
            batch_indices=np.repeat(np.arange(len(batches)), row_counts),
            row_indices=np.concatenate([np.arange(row_count) for row_count in row_counts]),
        )

    @classmethod
    def upload(cls, array: np.ndarray) -> "DeviceRows":
        """Copy `array` to the device."""
        return cls.from_batches([to_tensors(array.copy())], [len(array)])

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, selection: np.ndarray | slice) -> "DeviceRows":
        return DeviceRows(self.batches, self.batch_indices[selection], self.row_indices[selection])

    def select_field(self, get_field: Callable[[Any], Any]) -> "DeviceRows":
        """Return the same rows of the part of each batch that `get_field` returns."""
        return replace(self, batches=tuple(map(get_field, self.batches)))

    def replace_rows(self, rows: np.ndarray, new_rows: "DeviceRows") -> "DeviceRows":
        """Return a copy with `new_rows` at the indices `rows`, which releases each unused batch."""
        batch_indices = self.batch_indices.copy()
        batch_indices[rows] = new_rows.batch_indices + len(self.batches)
        row_indices = self.row_indices.copy()
        row_indices[rows] = new_rows.row_indices
        used_indices, batch_indices = np.unique(batch_indices, return_inverse=True)
        batches = self.batches + new_rows.batches
        return DeviceRows(tuple(batches[index] for index in used_indices), batch_indices, row_indices)

    def gather(self, padded_size: int) -> Any:
        """Return the rows as nested tensors, followed by valid filler rows up to `padded_size`."""
        first_batch = self.batches[self.batch_indices[0]]
        is_whole_batch = (
            len(tree_leaves(first_batch)[0]) == padded_size
            and (self.batch_indices == self.batch_indices[0]).all()
            and (self.row_indices == np.arange(len(self))).all()
        )
        if is_whole_batch:
            return first_batch
        padded = self[np.arange(padded_size).clip(max=len(self) - 1)]
        return padded._merge_batches() if backend.requires_static_shapes else padded._concatenate_batches()

    def download(self) -> np.ndarray:
        """Copy the rows to the host. Each batch must be a single tensor."""
        if not len(self):
            shape = self.batches[0].shape[1:] if self.batches else ()
            return np.empty((0, *shape), np.float32)
        # With static shapes, each size costs a compilation.
        padded_size = 1 << (len(self) - 1).bit_length() if backend.requires_static_shapes else len(self)
        return to_arrays(self.gather(padded_size))[: len(self)]

    def _concatenate_batches(self) -> Any:
        parts = [
            _take_rows(self.batches[index], self.row_indices[self.batch_indices == index])
            for index in np.unique(self.batch_indices)
        ]
        if len(parts) == 1:
            return parts[0]
        tensors = tree_map(lambda *leaves: ops.concatenate(leaves), *parts)
        if (np.diff(self.batch_indices) >= 0).all():
            return tensors
        return _take_rows(tensors, np.argsort(np.argsort(self.batch_indices, kind="stable")))

    def _merge_batches(self) -> Any:
        """Equal to `_concatenate_batches`, but every intermediate tensor has the shape of the result."""
        result = None
        for index in np.unique(self.batch_indices):
            is_selected = self.batch_indices == index
            part = _take_rows(self.batches[index], np.where(is_selected, self.row_indices, 0))
            result = part if result is None else _select_nested(to_tensors(is_selected), part, result)
        return result


def _select_nested(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    return tree_map(lambda first, second: select_rows(condition, first, second), if_true, if_false)
