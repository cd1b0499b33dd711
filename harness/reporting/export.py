"""`task=export`: the adversarial examples of a run as PNG files with a CSV. Imports no back end."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ...core.atomic_io import write_bytes
from ...core.errors import DataError, require
from ..evaluation.metrics import compute_robust_mask
from ..evaluation.pixel_grid import is_on_grid
from ..storage.records import EvaluationRecord, read_examples, read_predictions
from ..storage.run_directory import RESULTS_FILE
from ..storage.table_files import write_csv
from .images import PNG_CHANNEL_COUNTS, encode_png

CSV_FILE = "labels.csv"
READ_BATCH_SIZE = 100


def _iterate_batches(results_path: Path, image_count: int) -> Iterator[np.ndarray]:
    for start in range(0, image_count, READ_BATCH_SIZE):
        yield read_examples(results_path, slice(start, start + READ_BATCH_SIZE))


def _check_exportable(x_adv: np.ndarray, run_name: str) -> None:
    require(
        x_adv.shape[-1] in PNG_CHANNEL_COUNTS,
        f"The images of {run_name} have {x_adv.shape[-1]} channels, but a PNG file holds 1 to 4. "
        f"Read x_adv from {RESULTS_FILE}.",
        DataError,
    )
    require(
        is_on_grid(x_adv).all(),
        f"The examples of {run_name} are not 8-bit images. Rounding them could leave the threat model and "
        "change their predictions. Run the evaluation again with quantize=true.",
        DataError,
    )


def _create_table(record: EvaluationRecord) -> pd.DataFrame:
    arrays = record.arrays
    return pd.DataFrame(
        {
            "filename": [f"{index:06d}.png" for index in arrays["index"]],
            "label": arrays["label"],
            "label_name": [record.get_class_name(label) for label in arrays["label"]],
            "index": arrays["index"],
            "target": arrays["target"],
            "clean_pred": arrays["clean_pred"][:, 0],
            "adv_pred": arrays["adv_pred"][:, 0],
            "robust": compute_robust_mask(arrays).mean(axis=1),
            "distance": arrays["distance"],
            "found_by": arrays["found_by"].astype(str),
        }
    )


def export_examples(run_directory: Path, output_directory: Path) -> Path:
    """Write each adversarial example of a run as `<index>.png`, and list them in `labels.csv`.

    Args:
        run_directory: A finished run whose examples are 8-bit images, as with `quantize=true`.
        output_directory: Is created if necessary. Files with the same names are replaced.

    Returns:
        The path of the CSV file, which is written last.

    Raises:
        DataError: A PNG file cannot hold the examples exactly. Nothing is written.
        CorruptResultError: The result file is missing or unreadable.
    """
    results_path = run_directory / RESULTS_FILE
    table = _create_table(read_predictions(results_path))
    for x_adv in _iterate_batches(results_path, len(table)):
        _check_exportable(x_adv, run_directory.name)
    images = (image for x_adv in _iterate_batches(results_path, len(table)) for image in x_adv)
    for file_name, image in zip(table["filename"], images, strict=True):
        write_bytes(output_directory / file_name, encode_png(image))
    csv_path = output_directory / CSV_FILE
    write_csv(table, csv_path)
    return csv_path
