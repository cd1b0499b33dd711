"""Checks the tables and `audit.json` against the runs from which they derive. Imports no back end."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import UnmaskError, VerificationError, require
from ..config.paper_result import Denominator
from ..evaluation.audit_report import REPORTED_METRICS, create_audit_report
from ..evaluation.audit_result import is_audit
from ..evaluation.metrics import Status
from ..experiments.table1_columns import (
    OPTIONAL_COLUMNS,
    PROTOCOL_COLUMNS,
    RowRun,
    compute_measured_columns,
    parse_run_names,
)
from ..experiments.table1_jobs import Role
from .migrations import migrate_overrides
from .records import DESCRIPTION_KEY, EvaluationRecord
from .run_directory import AUDIT_FILE
from .runner import CompletedRun
from .summary import SUMMARY_STEM, summarize_runs
from .table_files import FORMULA_ESCAPE, TABLE_SUFFIXES, read_table_rows

TABLE_STEMS = (SUMMARY_STEM, "table1", "figure1")
ADDED_COLUMNS = ("status", "upper_bound", "fallback")
"""The columns that a table lacks if it was written by a release that stored no status."""
PROVENANCE_COLUMNS = ("commit", "source_hash")
"""Every row of Table 1 must have the same value in these."""
RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12


def check_audit_file(directory: Path, record: EvaluationRecord) -> None:
    """Raise `VerificationError` if `record` is an audit, and its `audit.json` has other metrics."""
    if not is_audit(record) or record.get_status() == Status.UNKNOWN:
        return
    path = directory / AUDIT_FILE
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    expected = create_audit_report(record)
    for key in ("status", *REPORTED_METRICS):
        require(
            stored.get(key) == expected[key],
            f"in {AUDIT_FILE}, {key} is {stored.get(key)}, not {expected[key]}.",
            VerificationError,
        )


def _cell_matches(cell: Any, expected: Any) -> bool:
    if isinstance(expected, str | bool):
        text = "" if pd.isna(cell) else str(cell)
        return text.removeprefix(FORMULA_ESCAPE) == str(expected)
    number = pd.to_numeric(cell, errors="coerce")
    return bool(
        np.isclose(number, expected, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE, equal_nan=True)
    )


def _recompute_table1_row(row: Mapping[Any, Any], output_directory: Path) -> tuple[str, dict[str, Any]]:
    run_names = parse_run_names(row["runs"])
    if not run_names:
        # A failed row has no measurements.
        return row["defense"], {}
    expected_row = compute_measured_columns(
        [
            RowRun.from_run(role, CompletedRun.from_directory(output_directory / name))
            for role, name in run_names
        ],
        denominator=Denominator(row.get("authors_denominator", Denominator.ALL)),
        paper_accuracy=float(row["paper_accuracy"]),
    )
    # A measurement without a run must be empty. The published columns have no run to compare with.
    expected_row = dict.fromkeys(OPTIONAL_COLUMNS, math.nan) | expected_row
    if not set(PROTOCOL_COLUMNS) & set(row):
        expected_row = {
            column: value for column, value in expected_row.items() if column not in PROTOCOL_COLUMNS
        }
    return dict(run_names)[Role.PAPER], expected_row


def _recompute_row(row: Mapping[Any, Any], output_directory: Path) -> tuple[str, dict[str, Any]]:
    """Return the name of the run behind `row`, and the values that the stored runs give for `row`."""
    if "run" in row:
        run = CompletedRun.from_directory(output_directory / row["run"])
        expected_row = run.get_summary_row(float(row["epsilon"]))
        # An earlier release wrote the overrides that differed from its own defaults.
        stored_overrides = migrate_overrides(run.record.metadata[DESCRIPTION_KEY]["overrides"])
        if _cell_matches(row.get("overrides"), stored_overrides):
            expected_row["overrides"] = stored_overrides
        return row["run"], expected_row
    return _recompute_table1_row(row, output_directory)


def _list_provenance_failures(rows: Sequence[Mapping[Any, Any]], file_name: str) -> list[str]:
    """A row's `source_hash` lists those of all its runs."""
    failures = []
    for column in PROVENANCE_COLUMNS:
        values = {value for row in rows if isinstance(row.get(column), str) for value in row[column].split()}
        if len(values) > 1:
            failures.append(f"{file_name} combines several values of {column}: {', '.join(sorted(values))}.")
    return failures


def verify_table(path: Path, *, run_name: str | None = None) -> list[str]:
    """Return a message for each cell of the table `path` that disagrees with its runs, or with `run_name`."""
    rows = read_table_rows(path)
    failures = _list_provenance_failures(rows, path.name)
    for row in rows:
        if run_name not in (None, row.get("run")):
            continue
        if isinstance(row.get("overrides"), str):
            row["overrides"] = migrate_overrides(row["overrides"])
        row_name, expected_row = _recompute_row(row, path.parent)
        skipped_columns = () if expected_row.get("status") else set(ADDED_COLUMNS) - set(row)
        failures += [
            f"{row_name}: in {path.name}, {column} is {row.get(column)}, not {expected}."
            for column, expected in expected_row.items()
            if column not in skipped_columns and not _cell_matches(row.get(column), expected)
        ]
    if path.stem == SUMMARY_STEM and run_name is None:
        missing_runs = set(summarize_runs(path.parent)["run"]) - {row["run"] for row in rows}
        failures += [f"{name}: the run is missing from {path.name}." for name in sorted(missing_runs)]
    return failures


def verify_tables(output_directory: Path) -> list[str]:
    """Return a message for each failure in the tables of `output_directory`."""
    paths = [output_directory / f"{stem}{suffix}" for stem in TABLE_STEMS for suffix in TABLE_SUFFIXES]
    failures = []
    for path in paths:
        # The summary is required. The other tables exist only after an experiment.
        if path.stem != SUMMARY_STEM and not path.exists():
            continue
        try:
            failures += verify_table(path)
        except (UnmaskError, OSError, KeyError, ValueError) as error:
            failures.append(f"{path.name} cannot be checked: {error}")
    return failures
