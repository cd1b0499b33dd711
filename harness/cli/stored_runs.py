"""`task=export` and `task=compare`, which read finished runs and load no back end."""

from pathlib import Path

from ...core.errors import make_unknown_name_error, require
from ..config.run_config import RunConfig
from ..config.validation import resolve_path
from ..evaluation.comparison import compare_records
from ..reporting.export import export_examples
from ..storage.run_directory import check_writable, list_run_directories, require_finished_runs
from ..storage.runner import CompletedRun
from ..storage.saved_results import find_run_directory
from ..storage.summary import summarize_runs
from .console import print_stdout

_DEFAULT_EXPORT_DIRECTORY = "export"
_COMPARED_RUN_COUNT = 2


def _list_summary_runs(output_directory: Path) -> list[Path]:
    """Return the runs in the summary, which omits those that a later run of the same job replaced."""
    require_finished_runs(output_directory, len(list_run_directories(output_directory)))
    return [output_directory / name for name in summarize_runs(output_directory)["run"]]


def _select_run(reference: str, setting_name: str, output_directory: Path) -> Path:
    """Return the run that `reference` selects.

    Args:
        reference: The name of a run in `output_directory`, the directory of a run, or another output
            directory that has exactly one run.
        setting_name: The setting that holds `reference`, for error messages.
        output_directory: The value of `out`.

    Raises:
        ConfigError: `reference` selects no run, or several.
    """
    for directory in (output_directory / reference, resolve_path(reference)):
        if directory.is_dir():
            return find_run_directory(directory)
    run_names = [directory.name for directory in list_run_directories(output_directory)]
    require(run_names, f"{setting_name}={reference} is not a finished run. Give the directory of one.")
    raise make_unknown_name_error(setting_name, reference, run_names)


def run_export(config: RunConfig) -> None:
    """Write the examples of `export.run`, or else of each run in the summary, as PNG files with a CSV."""
    if config.export.run:
        run_directories = [_select_run(config.export.run, "export.run", config.output_directory)]
    else:
        run_directories = _list_summary_runs(config.output_directory)
    for run_directory in run_directories:
        if config.export.path is None:
            export_directory = run_directory.parent / _DEFAULT_EXPORT_DIRECTORY / run_directory.name
        else:
            export_directory = resolve_path(config.export.path)
            check_writable(export_directory, "export.path")
            if len(run_directories) > 1:
                export_directory /= run_directory.name
        print_stdout(f"Exported: {export_examples(run_directory, export_directory)}")


def _select_compared_runs(config: RunConfig) -> list[Path]:
    first = config.compare.first
    second = config.compare.second
    if first and second:
        return [
            _select_run(first, "compare.first", config.output_directory),
            _select_run(second, "compare.second", config.output_directory),
        ]
    require(not first and not second, "task=compare needs both compare.first and compare.second. Set both.")
    directories = _list_summary_runs(config.output_directory)
    require(
        len(directories) == _COMPARED_RUN_COUNT,
        f"task=compare needs two runs, but out={config.output_directory} has {len(directories)}: "
        f"{', '.join(directory.name for directory in directories)}. Set compare.first and compare.second.",
    )
    return directories


def run_comparison(config: RunConfig) -> None:
    """Print the paired test of `compare.first` and `compare.second`, or else of the two runs in `out`."""
    first, second = map(CompletedRun.from_directory, _select_compared_runs(config))
    comparison = compare_records(first.record, second.record)
    for title, run in {"First": first, "Second": second}.items():
        print_stdout(f"{title} run: {run.directory} {run.get_summary_row()['overrides']}".rstrip())
    print_stdout(str(comparison))
