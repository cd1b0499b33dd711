"""Reads and writes a table as a CSV file and an HDF5 file."""

import io
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from ...core.atomic_io import write_bytes, write_text
from .records import FORMAT_VERSION, FORMAT_VERSION_ATTRIBUTE

TABLE_SUFFIXES = (".csv", ".h5")
FORMULA_PREFIXES = tuple("=+-@\t\r")
FORMULA_ESCAPE = "'"


def _escape_formula(cell: Any) -> Any:
    """Keep a spreadsheet from evaluating text as a formula."""
    if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES):
        return FORMULA_ESCAPE + cell
    return cell


def _encode_hdf5(table: pd.DataFrame) -> bytes:
    # Built in memory, because HDF5 can crash on a full disk.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", track_order=True) as file:
        file.attrs[FORMAT_VERSION_ATTRIBUTE] = FORMAT_VERSION
        for name, column in table.items():
            if not pd.api.types.is_numeric_dtype(column):
                file.create_dataset(name, data=column.fillna("").tolist(), dtype=h5py.string_dtype())
            elif column.hasnans:
                file[name] = column.to_numpy(float, na_value=np.nan)
            else:
                file[name] = column.to_numpy()
    return buffer.getvalue()


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path` atomically, so that a spreadsheet shows all text as text."""
    write_text(path, table.map(_escape_formula).to_csv(index=False, lineterminator="\n"))


def write_table(table: pd.DataFrame, stem: Path) -> None:
    """Write `table` to `<stem>.csv`, and to `<stem>.h5` with one HDF5 data set for each column."""
    write_csv(table, stem.with_suffix(".csv"))
    write_bytes(stem.with_suffix(".h5"), _encode_hdf5(table))


def read_table_rows(path: Path) -> list[dict[Any, Any]]:
    """Read a file that `write_table` wrote. The cells of a CSV file are strings, or NaN if empty."""
    if path.suffix == ".csv":
        return pd.read_csv(path, dtype=str).to_dict("records")
    with h5py.File(path, "r", locking=False) as file:
        columns = {
            name: dataset.asstr()[:] if dataset.dtype == object else dataset[:]
            for name, dataset in file.items()
        }
    return pd.DataFrame(columns).to_dict("records")
