"""The stored content of a run that the sections of the report share."""

from pathlib import Path
from typing import Any, NamedTuple

from ..storage.migrations import migrate_config
from ..storage.records import EvaluationRecord, read_predictions
from ..storage.run_directory import RESULTS_FILE, read_config


class ReportedRun(NamedTuple):
    """A finished run, with its summary row, its record without `x_adv` and its migrated `config.yaml`."""

    directory: Path
    row: dict[Any, Any]
    record: EvaluationRecord
    stored_config: dict[str, Any]

    @classmethod
    def from_row(cls, output_directory: Path, row: dict[Any, Any]) -> "ReportedRun":
        """Read the run of `row`, a row of the summary of `output_directory`."""
        directory = output_directory / row["run"]
        record = read_predictions(directory / RESULTS_FILE)
        return cls(directory, row, record, migrate_config(read_config(directory)))
