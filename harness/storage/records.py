"""The result of a shard or of a complete run, and its HDF5 file. Imports no back end."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from ...core.atomic_io import atomic_write
from ...core.errors import UnmaskError
from ..evaluation.curve_metrics import (
    CURVE_COLUMNS,
    INTERMEDIATE_EXAMPLE_ARRAY,
    INTERMEDIATE_PREDICTION_ARRAY,
    list_curve_epsilons,
    select_predictions,
)
from ..evaluation.metrics import (
    MIN_DISTANCE_ARRAY,
    ROBUST_METRICS,
    UNVERIFIED_ARRAY,
    Status,
    compute_metrics,
    count_unverified_images,
)

FORMAT_VERSION = 1

# Names in `results.h5`. Stored runs depend on these values.
FORMAT_VERSION_ATTRIBUTE = "format_version"
TOTALS_ATTRIBUTE = "totals"
METADATA_ATTRIBUTE = "facts"
HAS_DETECTOR_KEY = "detects"
CLASS_COUNT_KEY = "classes"
DESCRIPTION_KEY = "run"
FINISH_TIME_KEY = "finished"
IS_ASSESSED_KEY = "assessed"
REASON_KEY = "reason"
CLASS_NAMES_KEY = "class_names"
IS_QUANTIZED_KEY = "quantized"
IS_FALLBACK_KEY = "fallback"
MAX_EPSILON_KEY = "max_epsilon"
IMAGE_CHECKSUM_ARRAY = "image_crc32"
IMAGE_ARRAYS = ("x_adv", INTERMEDIATE_EXAMPLE_ARRAY)

CLASS_METRICS = ("clean_accuracy", "robust_accuracy", "robust_low", "robust_high", "upper_bound")

CHUNK_BYTES = 2**16
INTEGRITY_CHECK_ROWS = 100
"""The number of images that `is_intact` holds in memory."""
MIN_IMAGES_FOR_ACCURACY_WARNING = 20
ACCURACY_WARNING_STANDARD_ERRORS = 2.5
"""A clean accuracy within this many standard errors above random guessing causes a warning."""

_HDF5_READ_ERRORS = (OSError, KeyError, ValueError, RuntimeError, AttributeError, TypeError)


class CorruptResultError(UnmaskError):
    """A result file cannot be read completely."""


@dataclass(frozen=True)
class EvaluationRecord:
    """The result of evaluating N images.

    Attributes:
        arrays: The arrays of `results.h5`. The first axis of each has length N.
        totals: Costs that are summed over shards.
        metadata: JSON values that are the same for every shard, except for the reason of an assessment.
    """

    arrays: dict[str, np.ndarray]
    totals: dict[str, float]
    metadata: dict[str, Any]

    @property
    def is_curve(self) -> bool:
        """Whether the record holds a robustness curve."""
        return MIN_DISTANCE_ARRAY in self.arrays

    def compute_metrics(self, epsilon: float | None = None) -> dict[str, Any]:
        """Return the accuracies, rates, status and costs, by summary column.

        Args:
            epsilon: For a curve, the point to return. The default is the epsilon of the run.
        """
        metrics = self._compute_accuracies(epsilon)
        if self.is_curve:
            metrics["median_distance"] = self.compute_median_distance()
        return {**metrics, "status": self.get_status().value, **self.totals}

    def compute_median_distance(self) -> float:
        """Return the median of a curve's `min_distance`, which may be infinite, or NaN if inconclusive."""
        if self.get_status() == Status.INCONCLUSIVE:
            return math.nan
        return float(np.median(self.arrays[MIN_DISTANCE_ARRAY]))

    def compute_curve(self) -> pd.DataFrame:
        """Return the content of a curve's `curve.csv`, with `CURVE_COLUMNS`."""
        epsilons = list_curve_epsilons(self.arrays, self.metadata[MAX_EPSILON_KEY])
        rows = [{"epsilon": epsilon, **self._compute_accuracies(epsilon)} for epsilon in epsilons]
        return pd.DataFrame(rows, columns=list(CURVE_COLUMNS))

    def _compute_accuracies(self, epsilon: float | None) -> dict[str, float]:
        arrays = self.arrays
        # Scoring has accepted every example at the largest epsilon, whatever its rounding error.
        if epsilon is not None and epsilon < self.metadata[MAX_EPSILON_KEY]:
            arrays = arrays | {"adv_pred": select_predictions(arrays, epsilon)}
        return compute_metrics(arrays, has_detector=self.metadata[HAS_DETECTOR_KEY])

    def get_status(self) -> Status:
        """Return whether the robust accuracy rests on evidence that the attack worked."""
        if UNVERIFIED_ARRAY not in self.arrays:
            return Status.UNKNOWN
        if count_unverified_images(self.arrays):
            return Status.INCONCLUSIVE
        return Status.CONCLUSIVE if self.metadata[IS_ASSESSED_KEY] else Status.UNCHECKED

    def get_inconclusive_reason(self) -> str:
        """Return why the run is inconclusive and what to try, or an empty string for any other status."""
        unverified_count = count_unverified_images(self.arrays)
        if not unverified_count:
            return ""
        if self.is_curve:
            return (
                f"Inconclusive: on {unverified_count} of {len(self.arrays['label'])} images, the attack "
                "failed at some radius without evidence that it works. The measured curve is only an upper "
                f"bound, and the robust accuracy may be far lower. {self.metadata[REASON_KEY]}"
            )
        return (
            f"Inconclusive: on {unverified_count} of {len(self.arrays['label'])} images, the attack failed "
            f"without evidence that it works. The measured {self.compute_metrics()['upper_bound']:.1%} is "
            f"only an upper bound, and the robust accuracy may be far lower. {self.metadata[REASON_KEY]}"
        ).strip()

    def get_class_name(self, class_index: int) -> str:
        """Return the name of a class, or its index as text if the data set gave no name."""
        class_names = self.metadata.get(CLASS_NAMES_KEY) or ()
        return class_names[class_index] if 0 <= class_index < len(class_names) else str(class_index)

    def compute_class_accuracy(self) -> pd.DataFrame:
        """Return one row for each label that occurs, with `label`, `name`, `n` and `CLASS_METRICS`.

        In an inconclusive run, the robust accuracy of every class is NaN.
        """
        is_inconclusive = self.get_status() == Status.INCONCLUSIVE
        rows = []
        for label in np.unique(self.arrays["label"]).tolist():
            is_member = self.arrays["label"] == label
            arrays = {
                name: self.arrays[name][is_member] for name in ("label", "target", "clean_pred", "adv_pred")
            }
            metrics = compute_metrics(arrays, has_detector=False)
            if is_inconclusive:
                metrics |= dict.fromkeys(ROBUST_METRICS, math.nan)
            row = {"label": label, "name": self.get_class_name(label), "n": int(is_member.sum())}
            rows.append(row | {name: metrics[name] for name in CLASS_METRICS})
        return pd.DataFrame(rows)

    def get_warnings(self, pixel_max_setting: str = "model.white") -> list[str]:
        """Return a warning if the run is inconclusive, and one if it is no better than random guessing.

        Args:
            pixel_max_setting: The name under which the user sets the maximum pixel value of the model.
        """
        reason = self.get_inconclusive_reason()
        return self._get_accuracy_warnings(pixel_max_setting) + ([reason] if reason else [])

    def _get_accuracy_warnings(self, pixel_max_setting: str) -> list[str]:
        class_count = self.metadata[CLASS_COUNT_KEY]
        image_count = len(self.arrays["label"])
        accuracy = self.compute_metrics()["clean_accuracy"]
        standard_error = math.sqrt((class_count - 1) / image_count) / class_count
        threshold = 1 / class_count + ACCURACY_WARNING_STANDARD_ERRORS * standard_error
        if image_count < MIN_IMAGES_FOR_ACCURACY_WARNING or accuracy > threshold:
            return []
        return [
            f"The clean accuracy, {accuracy:.1%}, is no better than random guessing, so the robust accuracy "
            "is meaningless. Likely causes: the model expects normalized inputs or pixels up to 255 "
            f"(set {pixel_max_setting}=255), its class order differs from that of the labels, "
            "or its weights were not loaded."
        ]


def _sum_totals(shard_totals: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: sum(totals[name] for totals in shard_totals) for name in shard_totals[0]}


def _merge_metadata(merged: Mapping[str, Any], shard_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the first value of each key that is not empty: only some shards may have a reason."""
    return dict(merged) | {key: value for key, value in shard_metadata.items() if not merged.get(key)}


def concatenate_records(records: Sequence[EvaluationRecord]) -> EvaluationRecord:
    """Concatenate the arrays and sum the totals of `records`, which are the shards of one run."""
    first = records[0]
    arrays = {name: np.concatenate([record.arrays[name] for record in records]) for name in first.arrays}
    metadata = functools.reduce(_merge_metadata, (record.metadata for record in records), {})
    return EvaluationRecord(arrays, _sum_totals([record.totals for record in records]), metadata)


def _preallocate(path: Path, record: EvaluationRecord, row_count: int) -> None:
    """HDF5 can crash on a full disk, so test the space first with writes that raise `OSError`."""
    byte_count = sum(row_count * array[:1].nbytes + CHUNK_BYTES for array in record.arrays.values())
    with path.open("wb") as file:
        for _ in range(byte_count // CHUNK_BYTES + 1):
            file.write(bytes(CHUNK_BYTES))


def _write_rows(file: h5py.File, record: EvaluationRecord, *, start: int, row_count: int) -> None:
    for name, array in record.arrays.items():
        row_shape = array.shape[1:]
        chunk_row_count = min(row_count, max(1, CHUNK_BYTES // array[:1].nbytes))
        dataset = file.require_dataset(
            name, (row_count, *row_shape), array.dtype, chunks=(chunk_row_count, *row_shape), fletcher32=True
        )
        dataset[start : start + len(array)] = array


def write_records(
    path: Path,
    records: Iterable[EvaluationRecord],
    *,
    row_count: int,
    extra_metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write the concatenation of `records` atomically, without holding all of them in memory.

    Args:
        path: The HDF5 file to create or replace.
        records: At least one record, in order.
        row_count: The total number of images in `records`.
        extra_metadata: JSON values to store with the metadata of the records.

    Raises:
        OSError: The disk is full or not writable. An existing file is unchanged.
    """
    remaining = iter(records)
    first = next(remaining)
    with atomic_write(path) as temporary_path:
        _preallocate(temporary_path, first, row_count)
        with h5py.File(temporary_path, "w", libver=("v110", "v110"), locking=False) as file:
            start = 0
            shard_totals = []
            metadata = {}
            for record in itertools.chain([first], remaining):
                _write_rows(file, record, start=start, row_count=row_count)
                start += len(record.arrays["index"])
                shard_totals.append(record.totals)
                metadata = _merge_metadata(metadata, record.metadata)
            metadata |= extra_metadata or {}
            file.attrs[FORMAT_VERSION_ATTRIBUTE] = FORMAT_VERSION
            # Fixed-length strings are stored in the object header, which has a checksum.
            file.attrs[TOTALS_ATTRIBUTE] = np.bytes_(json.dumps(_sum_totals(shard_totals)))
            file.attrs[METADATA_ATTRIBUTE] = np.bytes_(json.dumps(metadata))


def read_record(
    path: Path, *, rows: slice = slice(None), include_array: Callable[[str], bool] = lambda name: True
) -> EvaluationRecord:
    """Read a file that `write_records` wrote.

    Args:
        path: The HDF5 file.
        rows: The images to read.
        include_array: Selects the arrays to read by name.

    Returns:
        The selected arrays, with the totals and the metadata of the complete file.

    Raises:
        CorruptResultError: The file is missing or truncated, or fails a checksum.
        UnmaskError: The file has a newer format.
    """
    try:
        with h5py.File(path, "r", locking=False) as file:
            attributes: Any = file.attrs
            format_version = attributes[FORMAT_VERSION_ATTRIBUTE]
            if format_version > FORMAT_VERSION:
                raise UnmaskError(
                    f"{path} has format_version={format_version}, from a newer unmask; this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade unmask, or set out to another directory."
                )
            arrays = {name: dataset[rows] for name, dataset in file.items() if include_array(name)}
            totals = json.loads(attributes[TOTALS_ATTRIBUTE])
            metadata = json.loads(attributes[METADATA_ATTRIBUTE])
    except _HDF5_READ_ERRORS as error:
        raise CorruptResultError(
            f"{path} is corrupt ({error}). Run its command again to recompute it."
        ) from error
    return EvaluationRecord(arrays, totals, metadata)


def read_predictions(path: Path) -> EvaluationRecord:
    """Read everything but `IMAGE_ARRAYS`, which are large. Raises the errors of `read_record`."""
    return read_record(path, include_array=lambda name: name not in IMAGE_ARRAYS)


def read_examples(path: Path, rows: slice, array_name: str = "x_adv") -> np.ndarray:
    """Read `rows` of one of `IMAGE_ARRAYS`. Raises the errors of `read_record`."""
    arrays = read_record(path, rows=rows, include_array=lambda name: name == array_name).arrays
    if array_name not in arrays:
        raise CorruptResultError(f"{path} has no array {array_name}. Run its command again to recompute it.")
    return arrays[array_name]


def is_intact(path: Path) -> bool:
    """Return whether `path` exists and every array in it passes its checksum."""
    try:
        arrays = read_predictions(path).arrays
        array_names = IMAGE_ARRAYS if INTERMEDIATE_PREDICTION_ARRAY in arrays else ("x_adv",)
        for start, name in itertools.product(
            range(0, len(arrays["index"]), INTEGRITY_CHECK_ROWS), array_names
        ):
            read_examples(path, slice(start, start + INTEGRITY_CHECK_ROWS), name)
    except (CorruptResultError, KeyError):
        return False
    return True
