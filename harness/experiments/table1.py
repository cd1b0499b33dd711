"""`experiment=table1`: each defense of the paper's Table 1, under its authors' protocol and ours."""

import traceback
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...core.errors import ConfigError, UnmaskError, make_unknown_name_error, require
from ..cli.console import print_stderr, print_stdout, print_table, show_progress
from ..config.components import DefenseConfig
from ..config.paper_result import Denominator, Masking
from ..config.run_config import RunConfig
from ..reporting.table1_text import format_short_rows, write_table1
from ..storage.locks import create_lock
from ..storage.run_directory import check_writable
from ..storage.runner import Session
from ..storage.table_files import write_table
from .commit import describe_commit
from .common import get_shared_overrides, run_experiment_job
from .table1_columns import COLUMNS, COUNT_COLUMNS, RowRun, compute_measured_columns
from .table1_jobs import IMAGE_COUNTS, RowSpec, list_jobs

LOCK_FILE = ".table1.lock"
RELATIVE_COSTS = {
    "crop": 20,
    "quilting": 10,
    "sap": 6,
    "defense_gan": 6,
    "tv": 4,
    "randomization": 4,
    "lid": 4,
}
"""The approximate cost of the slow rows, which only weights the progress bar. Every other row has 1."""


def _create_row_specs(config: RunConfig) -> list[RowSpec]:
    if config.table1.size not in IMAGE_COUNTS:
        raise make_unknown_name_error("table1.size", config.table1.size, IMAGE_COUNTS)
    require(config.table1.rows, "table1.rows is empty. Name at least one defense.")
    row_specs = []
    for name in dict.fromkeys(config.table1.rows):
        defense = DefenseConfig.from_name(name)
        if defense.paper is None:
            raise ConfigError(f"{name} is not in the paper's Table 1. Remove it from table1.rows.")
        row_specs.append(RowSpec(defense, defense.get_default_dataset(config.scale), defense.paper))
    return row_specs


def _compute_row(
    row_spec: RowSpec, config: RunConfig, *, shared_overrides: Sequence[str], session: Session
) -> dict[str, Any]:
    paper = row_spec.paper
    denominator = Denominator(paper.authors.denominator)
    published_columns = {
        "defense": row_spec.defense.name,
        "dataset": row_spec.dataset,
        "source": paper.source,
        "masking": Masking(paper.masking).value,
        "note": paper.note if config.scale == "quick" else None,
        "claimed_accuracy": paper.claimed_accuracy,
        "claim": paper.claim,
        "authors_protocol": paper.authors.description,
        "authors_denominator": denominator.value,
        "paper_accuracy": paper.accuracy,
    }
    try:
        runs = [
            RowRun.from_run(job.role, run_experiment_job(job.overrides, session))
            for job in list_jobs(row_spec, config, shared_overrides)
        ]
        return published_columns | compute_measured_columns(
            runs, denominator=denominator, paper_accuracy=paper.accuracy
        )
    except Exception as error:
        # A failure in one row must not discard the other rows, which can take hours.
        details = error if isinstance(error, UnmaskError) else traceback.format_exc()
        print_stderr(f"Error in {row_spec.defense.name}: {details}")
        return published_columns | {"error": str(error) or type(error).__name__}


def run_table1(config: RunConfig, overrides: Sequence[str], session: Session) -> bool:
    """Run the jobs of Table 1, and write the files `table1*` that `docs/table1.md` lists.

    Args:
        config: The configuration of the command.
        overrides: The overrides from which `config` was composed.
        session: The state that the jobs share.

    Returns:
        Whether every row succeeded. A failed row is written with its error message.

    Raises:
        ConfigError: A `table1.*` setting is invalid, or an override conflicts with the experiment.
    """
    # Deferred because Matplotlib is slow to import, and every command imports this module.
    from ..reporting.contrast_plot import plot_contrast
    from ..reporting.plots import write_plot

    shared_overrides = get_shared_overrides("table1", overrides)
    row_specs = _create_row_specs(config)
    output_directory = config.output_directory
    check_writable(output_directory)
    commit = describe_commit()
    costs = [RELATIVE_COSTS.get(row_spec.defense.name, 1) for row_spec in row_specs]
    rows = []
    with show_progress("Table 1", sum(costs)) as bar:
        for row_spec in row_specs:
            row = _compute_row(row_spec, config, shared_overrides=shared_overrides, session=session)
            rows.append(row | {"commit": commit})
            bar.update(sum(costs[: len(rows)]))
    column_types = {**dict.fromkeys(COUNT_COLUMNS, "Int64"), "claimed_accuracy": float}
    table = pd.DataFrame(rows, columns=list(COLUMNS)).astype(column_types)
    stem = output_directory / "table1"
    # Commands with different rows may share `out`, and all files must come from the same one.
    with create_lock(output_directory / LOCK_FILE):
        write_table(table, stem)
        write_table1(table, output_directory)
        write_plot(plot_contrast(table), stem)
    print_table(format_short_rows(table))
    print_stdout(f"Table 1: {stem}.csv (also .h5, .md, .tex, .png and .pdf)")
    return not any("error" in row for row in rows)
