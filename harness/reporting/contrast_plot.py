"""Plots the lesson of Table 1: each defense under its authors' protocol, and under our attack."""

import numpy as np
import pandas as pd

from .plots import open_axes

_BAR_WIDTH = 0.38
_LABEL_ROTATION_DEGREES = 40
_LABEL_FONT_SIZE = 6
_TICK_FONT_SIZE = 8
_MARKER_COLOR = "#333333"
_Y_LIMITS = (0, 1.08)
"""Leaves room for the label of a bar at 100%."""


def plot_contrast(table: pd.DataFrame) -> dict[str, bytes]:
    """Plot two bars under the authors' conditions for each row of `table`, and their claim.

    Args:
        table: The content of `table1.csv`. A failed row has no bars.

    Returns:
        The content of a file for each of `PLOT_FORMATS`.
    """
    positions = np.arange(len(table))
    bars = (
        ("authors_attack_accuracy", "the authors' protocol, on our model", positions - _BAR_WIDTH / 2),
        ("matched_accuracy", "our attacks, under the same conditions", positions + _BAR_WIDTH / 2),
    )
    files: dict[str, bytes] = {}
    title = "Each defense under its authors' attack and under an adaptive one"
    with open_axes(files, title=title, x_label="", y_label="accuracy under attack") as axes:
        for column, label, bar_positions in bars:
            accuracies = table[column].to_numpy(float)
            container = axes.bar(bar_positions, accuracies, _BAR_WIDTH, label=label)
            # A bar at 0% is visible only by its label.
            labels = ["" if np.isnan(accuracy) else f"{100 * accuracy:.0f}" for accuracy in accuracies]
            axes.bar_label(container, labels, fontsize=_LABEL_FONT_SIZE)
        axes.plot(
            positions,
            table["claimed_accuracy"].to_numpy(float),
            linestyle="",
            marker="D",
            markerfacecolor="white",
            markersize=4,
            color=_MARKER_COLOR,
            label="the authors' claim, on their model",
        )
        axes.set_xticks(
            positions,
            table["defense"],
            rotation=_LABEL_ROTATION_DEGREES,
            rotation_mode="anchor",
            horizontalalignment="right",
            fontsize=_TICK_FONT_SIZE,
        )
        axes.set_ylim(*_Y_LIMITS)
        axes.grid(visible=False, axis="x")
        axes.set_axisbelow(True)
    return files
