"""Plots robustness curves: the accuracy as a step function of epsilon, with its interval."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any

import pandas as pd

from ..storage.records import DESCRIPTION_KEY, EvaluationRecord
from .formatting import format_median_distance
from .plots import INTERVAL_OPACITY, MAX_LABEL_LENGTH, get_epsilon_axis, open_axes, write_plot


def plot_curves(
    curves: Mapping[str, pd.DataFrame], *, norm: str, title: str, shows_success_rate: bool = False
) -> dict[str, bytes]:
    """Plot each curve with its confidence interval, or its upper bound as a dotted line if inconclusive.

    Args:
        curves: The content of `curve.csv` by legend label.
        norm: The norm of all curves.
        title: The title of the plot.
        shows_success_rate: Add the success rate of each curve, which a targeted attack needs.

    Returns:
        The content of a file for each of `PLOT_FORMATS`.
    """
    scale, x_label = get_epsilon_axis(norm, max(curve["epsilon"].iloc[-1] for curve in curves.values()))
    files: dict[str, bytes] = {}
    with open_axes(files, title=title, x_label=x_label, y_label="accuracy, with 95% interval") as axes:
        for full_label, curve in curves.items():
            label = shorten(full_label, MAX_LABEL_LENGTH)
            epsilons = curve["epsilon"] * scale
            style: dict[str, Any] = {"label": label}
            if curve["robust_accuracy"].hasnans:
                style = {"label": f"{label} (inconclusive: upper bound)", "linestyle": ":"}
            (line,) = axes.step(epsilons, curve["upper_bound"], where="post", **style)
            axes.fill_between(
                epsilons,
                curve["robust_low"],
                curve["robust_high"],
                step="post",
                color=line.get_color(),
                alpha=INTERVAL_OPACITY,
                linewidth=0,
            )
            if shows_success_rate:
                axes.step(
                    epsilons,
                    curve["attack_success_rate"],
                    where="post",
                    color=line.get_color(),
                    linestyle="--",
                    label="targeted success rate",
                )
    return files


def write_curve_plot(curve: pd.DataFrame, record: EvaluationRecord, stem: Path) -> None:
    """Plot `curve`, the curve of the stored run `record`, to `<stem>.png` and `<stem>.pdf`."""
    description = record.metadata[DESCRIPTION_KEY]
    title = "{model}, {n} images".format(**description)
    if median_distance := format_median_distance(description | record.compute_metrics()):
        title += f": median distance {median_distance}"
    files = plot_curves(
        {f"defense={description['defense']}": curve},
        norm=description["norm"],
        title=title,
        shows_success_rate=description["targeted"],
    )
    write_plot(files, stem)
