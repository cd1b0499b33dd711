"""The table of all finished runs in an output directory, always derived from the runs themselves."""

import json
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ...core.atomic_io import TEMPORARY_SUFFIX, write_text
from ..cli.console import print_stderr
from ..config.run_spec import compute_source_hash
from .locks import create_lock
from .migrations import migrate_description
from .records import (
    DESCRIPTION_KEY,
    FINISH_TIME_KEY,
    IS_FALLBACK_KEY,
    CorruptResultError,
    EvaluationRecord,
    read_predictions,
)
from .run_directory import RESULTS_FILE, get_last_request_time, list_run_directories
from .table_files import TABLE_SUFFIXES, write_table

SUMMARY_STEM = "summary"
CACHE_FILE = ".summary-cache.json"
LOCK_FILE = ".summary.lock"
MAX_SUMMARY_TIME_FRACTION = 0.05
"""A sweep spends at most this fraction of its time on rewriting the summary between its jobs."""
PYTHON_DATASET = "python"
"""The `dataset` of a result that was saved from Python."""
FALLBACK_LABEL = "sample images"
CONFIGURATION_COLUMNS = [
    "dataset",
    "model",
    "defense",
    "attack",
    "norm",
    "epsilon",
    "targeted",
    "scale",
    "n",
    "seed",
    "overrides",
]
"""Runs that agree in these columns share one summary row."""


class _Entry(NamedTuple):
    file_version: list[int]
    finish_time: float
    row: dict[str, Any]


def create_summary_row(directory: Path, record: EvaluationRecord) -> dict[str, Any]:
    """Return the summary row of the finished run in `directory`, whose content is `record`."""
    description = migrate_description(record.metadata[DESCRIPTION_KEY])
    fallback = FALLBACK_LABEL if record.metadata.get(IS_FALLBACK_KEY) else ""
    return {"run": directory.name, **description, **record.compute_metrics(), "fallback": fallback}


def _get_file_version(path: Path) -> list[int]:
    """Return a value that changes when `path` is modified, replaced or removed."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]


@cache
def _get_cache_version() -> str:
    """Other code may compute other rows from the same files."""
    return compute_source_hash(Path(__file__).parents[2])


def _read_cache(output_directory: Path) -> dict[str, _Entry]:
    """A missing or corrupt cache is empty, because the runs hold all of its content."""
    try:
        entries = json.loads((output_directory / CACHE_FILE).read_bytes())[_get_cache_version()]
        return {name: _Entry(*entry) for name, entry in entries.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _read_entries(output_directory: Path, cached_entries: dict[str, _Entry]) -> dict[str, _Entry]:
    """Return the entry of each finished run by name. Only new and changed result files are opened."""
    entries = {}
    for directory in list_run_directories(output_directory):
        path = directory / RESULTS_FILE
        file_version = _get_file_version(path)
        entry = cached_entries.get(directory.name)
        if entry is None or entry.file_version != file_version:
            try:
                record = read_predictions(path)
            except CorruptResultError as error:
                print_stderr(f"Omitted from the summary: {error}")
                continue
            row = create_summary_row(directory, record)
            entry = _Entry(file_version, record.metadata[FINISH_TIME_KEY], row)
        entries[directory.name] = entry
    return entries


def _create_table(output_directory: Path, entries: dict[str, _Entry]) -> pd.DataFrame:
    def get_request_time(name: str) -> float:
        return max(entries[name].finish_time, get_last_request_time(output_directory / name))

    rows = [entries[name].row for name in sorted(entries, key=get_request_time)]
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["run", *CONFIGURATION_COLUMNS])
    # Two models of a Python program can have the same name, so each saved result keeps its row.
    is_superseded = table.duplicated(CONFIGURATION_COLUMNS, keep="last") & (
        table["dataset"] != PYTHON_DATASET
    )
    return table.loc[~is_superseded].sort_values([*CONFIGURATION_COLUMNS, "run"], ignore_index=True)


def summarize_runs(output_directory: Path) -> pd.DataFrame:
    """Return one row for the most recently requested run of each configuration, without using the cache.

    A run with a corrupt result file is omitted, with a message on standard error.
    """
    return _create_table(output_directory, _read_entries(output_directory, cached_entries={}))


class SummaryBuilder:
    """Writes the summaries of one command, at a cost for each job that does not grow with the runs."""

    def __init__(self) -> None:
        self._outdated_directories: set[Path] = set()
        self._next_write_times: dict[Path, float] = {}

    def write_summary(self, output_directory: Path) -> None:
        """Replace `summary.csv` and `summary.h5` in `output_directory`."""
        with create_lock(output_directory / LOCK_FILE):
            start_time = time.monotonic()
            # These files are written only under the lock, so a temporary one is from a killed process.
            for name in (CACHE_FILE, *(SUMMARY_STEM + suffix for suffix in TABLE_SUFFIXES)):
                for temporary_path in output_directory.glob(f".{name}.*{TEMPORARY_SUFFIX}"):
                    temporary_path.unlink()
            entries = _read_entries(output_directory, _read_cache(output_directory))
            write_text(output_directory / CACHE_FILE, json.dumps({_get_cache_version(): entries}))
            try:
                write_table(_create_table(output_directory, entries), output_directory / SUMMARY_STEM)
            except PermissionError as error:
                # Windows cannot replace a file that a spreadsheet has open.
                print_stderr(
                    f"The runs are stored, but the summary is out of date: {error}. Close any program that "
                    "has the file open, and run the same command again."
                )
        duration = time.monotonic() - start_time
        self._next_write_times[output_directory] = start_time + duration / MAX_SUMMARY_TIME_FRACTION
        self._outdated_directories.discard(output_directory)

    def update_summary(self, output_directory: Path) -> None:
        """Write the summary, or leave that to `write_outdated_summaries` if it was written just before."""
        if time.monotonic() >= self._next_write_times.get(output_directory, 0):
            self.write_summary(output_directory)
        else:
            self._outdated_directories.add(output_directory)

    def write_outdated_summaries(self) -> None:
        """Write each summary that `update_summary` postponed."""
        for output_directory in sorted(self._outdated_directories):
            self.write_summary(output_directory)
