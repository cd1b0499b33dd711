"""Renders plots as PNG and PDF files."""

import io
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, PercentFormatter

from ...core.atomic_io import write_bytes
from ...core.numerics import UINT8_MAX
from ..evaluation.metrics import compute_attackable_mask, compute_success_mask
from .formatting import MAX_EPSILON_IN_UINT8_UNITS

PLOT_FORMATS = ("png", "pdf")
MAX_LABEL_LENGTH = 48

_FIGURE_SIZE_INCHES = (6.4, 4)
_DOTS_PER_INCH = 130
_Y_LIMITS = (-0.02, 1.02)
INTERVAL_OPACITY = 0.15
_COLORBLIND_SAFE_COLORS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#333333"]
_STYLE: Any = {
    # Labels contain users' file names, in which "$" is not markup.
    "text.parse_math": False,
    # Many publishers reject the default, Type 3 fonts.
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 11,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=_COLORBLIND_SAFE_COLORS),
}


class SuccessCurve(NamedTuple):
    """The success rate that an attack reached within each of the increasing `step_counts`."""

    step_counts: np.ndarray
    success_rates: np.ndarray


def compute_success_curve(arrays: Mapping[str, np.ndarray]) -> SuccessCurve | None:
    """Return the curve of the run with `arrays`, which ends at its `attack_success_rate`.

    Returns:
        None if the run took no step on an image that is classified correctly.
    """
    is_attackable = compute_attackable_mask(arrays)
    steps = arrays["steps"][is_attackable]
    if not steps.any():
        return None
    is_successful = compute_success_mask(arrays)[is_attackable]
    # The logarithmic axis starts at one step.
    step_counts = np.union1d(steps.clip(min=1), [1])
    success_counts = np.searchsorted(np.sort(steps[is_successful]), step_counts, side="right")
    return SuccessCurve(step_counts, success_counts / len(steps))


@contextmanager
def open_axes(files: dict[str, bytes], *, title: str, x_label: str, y_label: str) -> Generator[Axes]:
    """Yield axes with a percentage scale, and render them into `files` on exit."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=_FIGURE_SIZE_INCHES, dpi=_DOTS_PER_INCH, layout="constrained")
        axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label, ylim=_Y_LIMITS)
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        yield axes
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
        for file_format in PLOT_FORMATS:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format)
            files[file_format] = buffer.getvalue()


def write_plot(files: Mapping[str, bytes], stem: Path) -> None:
    """Write `files`, the result of a plot function, to `<stem>.png` and `<stem>.pdf`."""
    for file_format, content in files.items():
        write_bytes(stem.with_suffix(f".{file_format}"), content)


def get_epsilon_axis(norm: str, max_epsilon: float) -> tuple[int, str]:
    """Return the factor by which to multiply each epsilon, and the label of the axis."""
    if norm == "linf" and max_epsilon < MAX_EPSILON_IN_UINT8_UNITS:
        return UINT8_MAX, f"{norm} epsilon (multiples of 1/255)"
    return 1, f"{norm} epsilon"


def plot_accuracy_against_epsilon(curves: Mapping[str, pd.DataFrame], title: str) -> dict[str, bytes]:
    """Plot the robust accuracy and its confidence interval against epsilon. Inconclusive rows are gaps.

    Args:
        curves: Summary rows by legend label. All rows have the same norm.
        title: The title of the plot.

    Returns:
        The content of a file for each of `PLOT_FORMATS`.
    """
    first_curve = next(iter(curves.values()))
    scale, x_label = get_epsilon_axis(first_curve["norm"].iloc[0], first_curve["epsilon"].max())
    files: dict[str, bytes] = {}
    with open_axes(files, title=title, x_label=x_label, y_label="accuracy, with 95% interval") as axes:
        for label, curve in curves.items():
            rows = curve.sort_values("epsilon")
            epsilons = rows["epsilon"] * scale
            (line,) = axes.plot(
                epsilons,
                rows["robust_accuracy"],
                marker="o",
                markersize=4,
                label=shorten(label, MAX_LABEL_LENGTH),
            )
            axes.fill_between(
                epsilons,
                rows["robust_low"],
                rows["robust_high"],
                color=line.get_color(),
                alpha=INTERVAL_OPACITY,
                linewidth=0,
            )
    return files


def plot_success_against_steps(curves: Mapping[str, SuccessCurve], title: str) -> dict[str, bytes]:
    """Plot the success rate of attacks against their number of steps.

    Args:
        curves: The curve of each run by legend label.
        title: The title of the plot.

    Returns:
        The content of a file for each of `PLOT_FORMATS`.
    """
    files: dict[str, bytes] = {}
    with open_axes(
        files, title=title, x_label="attack steps per image", y_label="attack success rate"
    ) as axes:
        for label, curve in curves.items():
            axes.plot(
                curve.step_counts,
                curve.success_rates,
                drawstyle="steps-post",
                marker=".",
                markevery=[-1],
                label=shorten(label, MAX_LABEL_LENGTH),
            )
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    return files
