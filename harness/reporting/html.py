"""`task=report`: one self-contained HTML page for an output directory, with tables and plots beside it."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jinja2
import pandas as pd

from ...core.atomic_io import write_text
from ..config.run_config import RunConfig
from ..evaluation.audit_report import create_audit_report, format_audit_report
from ..evaluation.audit_result import is_audit
from ..storage.run_directory import require_finished_runs
from ..storage.summary import CONFIGURATION_COLUMNS, summarize_runs
from .curve_plot import plot_curves
from .formatting import (
    format_dataset,
    format_interval,
    format_percent,
    format_robust_accuracy,
    format_run_label,
    format_run_title,
    format_summary_row,
    get_nonempty_columns,
)
from .galleries import GALLERY_ROWS, create_gallery
from .methods import format_methods
from .plots import (
    SuccessCurve,
    compute_success_curve,
    plot_accuracy_against_epsilon,
    plot_success_against_steps,
    write_plot,
)
from .reported_run import ReportedRun
from .table1_text import format_table1_caption, format_table1_rows
from .tables import write_summary_tables

MAX_DETAILED_RUNS = 48
"""Limits the galleries and the tables by class, and so the size of the page."""
MAX_RUNS_WITH_OVERVIEWS = 3
"""In a larger report, only audits and runs with a warning get a box at the top."""
MAX_CURVES_PER_PLOT = 14
_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"

CurveT = TypeVar("CurveT")


class _Plot(NamedTuple):
    title: str
    files: dict[str, bytes]


class _Overview(NamedTuple):
    title: str
    conclusion: str
    metrics: dict[str, str]
    warnings: list[str]
    is_warning: bool


def _encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _format_full_title(run: ReportedRun) -> str:
    return f"{run.row['model']} on {format_dataset(run.row)}: {format_run_title(run.row)}"


def _create_overview(run: ReportedRun) -> _Overview:
    report = create_audit_report(run.record) if is_audit(run.record) else {}
    warnings = run.record.get_warnings()
    return _Overview(
        title=_format_full_title(run),
        conclusion=format_audit_report(report)[0] if report else "",
        metrics={
            "Clean accuracy": format_percent(run.row["clean_accuracy"]),
            "Robust accuracy": format_robust_accuracy(run.row),
            "95% interval": format_interval(run.row),
            "Standard PGD would report": format_percent(report["naive_accuracy"]) if report else "",
            "Images": str(run.row["n"]),
        },
        warnings=warnings,
        is_warning=bool(warnings or report.get("masked")),
    )


def _create_overviews(runs: Sequence[ReportedRun]) -> list[_Overview]:
    overviews = [_create_overview(run) for run in runs]
    if len(runs) <= MAX_RUNS_WITH_OVERVIEWS:
        return overviews
    return [overview for overview in overviews if overview.conclusion or overview.warnings]


def _format_class_rows(run: ReportedRun) -> list[dict[str, str]]:
    return [
        {
            "class": row["name"],
            "n": str(row["n"]),
            "clean": format_percent(row["clean_accuracy"]),
            "robust": format_robust_accuracy(row),
            "95% interval": format_interval(row),
        }
        for row in run.record.compute_class_accuracy().assign(status=run.row["status"]).to_dict("records")
    ]


def _create_accuracy_plots(table: pd.DataFrame) -> Iterator[_Plot]:
    """Yield a plot for each data set, model and norm that has a sweep over epsilon."""
    sweep_columns = [column for column in CONFIGURATION_COLUMNS if column != "epsilon"]
    for _, rows in table.groupby(["dataset", "model", "norm"]):
        curves = {}
        for _, sweep in rows.groupby(sweep_columns):
            # Saved results with the same epsilon are from different models that share a name.
            if len(sweep) > 1 and sweep["epsilon"].is_unique:
                first_row = sweep.iloc[0]
                label = f"{format_run_label(first_row)} (n={first_row['n']}, seed {first_row['seed']})"
                curves[label] = sweep
        if curves:
            title = "Accuracy against epsilon: {model} on {dataset}".format(**rows.iloc[0])
            yield _Plot(title, plot_accuracy_against_epsilon(curves, title))


def _create_curve_plots(runs: Sequence[ReportedRun]) -> Iterator[_Plot]:
    """Yield plots of the runs of `task=curve`, grouped by data set, model, norm and goal."""
    curves_by_group: dict[tuple[str, str, bool], dict[str, pd.DataFrame]] = {}
    for run in runs:
        if run.record.is_curve:
            title = "Robustness curve: {model} on {dataset}".format(**run.row)
            curves = curves_by_group.setdefault((title, run.row["norm"], bool(run.row["targeted"])), {})
            label = format_run_title(run.row)
            curves[run.row["run"] if label in curves else label] = run.record.compute_curve()
    for (title, norm, targeted), curves in curves_by_group.items():
        for plotted_curves in _split_curves(curves):
            yield _Plot(
                title, plot_curves(plotted_curves, norm=norm, title=title, shows_success_rate=targeted)
            )


def _split_curves(curves: dict[str, CurveT]) -> Iterator[dict[str, CurveT]]:
    items = list(curves.items())
    for start in range(0, len(items), MAX_CURVES_PER_PLOT):
        yield dict(items[start : start + MAX_CURVES_PER_PLOT])


def _create_step_plots(runs: Sequence[ReportedRun]) -> Iterator[_Plot]:
    """Yield plots of the runs that took attack steps, grouped by data set and model."""
    curves_by_title: dict[str, dict[str, SuccessCurve]] = {}
    for run in runs:
        # A robustness curve continues after an image's first success, so its step counts mean something else.
        if not run.record.is_curve and (curve := compute_success_curve(run.record.arrays)):
            title = "Success against steps: {model} on {dataset}".format(**run.row)
            curves = curves_by_title.setdefault(title, {})
            label = format_run_title(run.row)
            # Runs that differ only in `n` or `seed` have the same title.
            curves[run.row["run"] if label in curves else label] = curve
    for title, curves in curves_by_title.items():
        for plotted_curves in _split_curves(curves):
            yield _Plot(title, plot_success_against_steps(plotted_curves, title))


def _load_table1(output_directory: Path) -> dict[str, Any] | None:
    path = output_directory / "table1.csv"
    if not path.exists():
        return None
    table = pd.read_csv(path)
    return {"rows": format_table1_rows(table), "caption": format_table1_caption(table)}


def write_report(config: RunConfig) -> Path:
    """Write `report.html`, `summary.md`, `summary.tex` and `plots/`. Downloads nothing.

    Args:
        config: The current command, which supplies the output and data directories.

    Returns:
        The path of `report.html`.

    Raises:
        ConfigError: The output directory contains no finished run.
    """
    output_directory = config.output_directory
    table = summarize_runs(output_directory)
    require_finished_runs(output_directory, len(table))
    write_summary_tables(table, output_directory)
    runs = [ReportedRun.from_row(output_directory, row) for row in table.to_dict("records")]
    plots_by_kind = {
        "accuracy": list(_create_accuracy_plots(table)),
        "curve": list(_create_curve_plots(runs)),
        "steps": list(_create_step_plots(runs)),
    }
    for kind, plots in plots_by_kind.items():
        for number, plot in enumerate(plots, start=1):
            write_plot(plot.files, output_directory / "plots" / f"{kind}-{number}")
    perturbed_runs = [run for run in runs if run.record.arrays["distance"][GALLERY_ROWS].any()]
    galleries = list(
        filter(None, (create_gallery(run, config) for run in perturbed_runs[:MAX_DETAILED_RUNS]))
    )
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY), autoescape=True)
    environment.filters["data_url"] = _encode_data_url
    page = environment.get_template("report.html").render(
        get_nonempty_columns=get_nonempty_columns,
        overviews=_create_overviews(runs),
        table1=_load_table1(output_directory),
        runs=[format_summary_row(run.row) for run in runs],
        audits=[
            (format_run_title(run.row), format_audit_report(create_audit_report(run.record)))
            for run in runs
            if is_audit(run.record)
        ],
        plots=[plot for plots in plots_by_kind.values() for plot in plots],
        galleries=galleries,
        omitted_gallery_count=len(perturbed_runs) - len(galleries),
        max_galleries=MAX_DETAILED_RUNS,
        class_tables=[(_format_full_title(run), _format_class_rows(run)) for run in runs[:MAX_DETAILED_RUNS]],
        methods=format_methods(runs),
        platforms=sorted({"{backend} on {device} ({processor})".format(**run.stored_config) for run in runs}),
    )
    report_path = output_directory / "report.html"
    write_text(report_path, page)
    return report_path
