"""Formats metrics as text for the console, HTML, Markdown and LaTeX."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.numerics import UINT8_MAX
from ...core.threat import Threat
from ..evaluation.metrics import Status

MAX_EPSILON_IN_UINT8_UNITS = 0.1
"""Smaller linf bounds are conventionally given in multiples of 1/255."""


def has_text(cell: Any) -> bool:
    """Return whether `cell` is a string that is not empty. Pandas represents a missing string as NaN."""
    return isinstance(cell, str) and bool(cell)


def format_percent(fraction: float) -> str:
    """Format `fraction` with one decimal, as in "12.5%". NaN gives an empty string."""
    return "" if math.isnan(fraction) else f"{fraction:.1%}"


def format_interval(row: Mapping[str, Any]) -> str:
    """Format the confidence interval of a summary row, as in "10.0-20.5%". NaN gives an empty string."""
    if math.isnan(row["robust_low"]):
        return ""
    return f"{100 * row['robust_low']:.1f}-{row['robust_high']:.1%}"


def format_robust_accuracy(row: Mapping[str, Any]) -> str:
    """Format the robust accuracy of a summary row, or say that it is inconclusive."""
    if row.get("status") == Status.INCONCLUSIVE:
        return f"inconclusive (at most {format_percent(row['upper_bound'])})"
    return format_percent(row["robust_accuracy"])


def format_dataset(row: Mapping[str, Any]) -> str:
    """Format the data set of a summary row, with a suffix if the run fell back to the sample images."""
    return f"{row['dataset']} ({row['fallback']})" if has_text(row.get("fallback")) else row["dataset"]


def format_perturbation_bound(row: Mapping[str, Any]) -> str:
    """Format the norm and the epsilon of a summary row, as in "linf 8/255"."""
    return str(Threat(row["norm"], row["epsilon"]))


def format_threat(row: Mapping[str, Any]) -> str:
    """Format the threat model of a summary row, as in "linf 8/255, targeted"."""
    return str(Threat(row["norm"], row["epsilon"], targeted=bool(row["targeted"])))


def format_median_distance(row: Mapping[str, Any]) -> str:
    """Format the median distance of a summary row, as in "6.52/255". It is empty unless a curve has one."""
    distance = row.get("median_distance", math.nan)
    if math.isnan(distance):
        return ""
    if math.isinf(distance):
        return f"above {Threat(row['norm'], row['epsilon']).format_epsilon()}"
    if row["norm"] == "linf" and 0 < distance < MAX_EPSILON_IN_UINT8_UNITS:
        return f"{UINT8_MAX * distance:.3g}/255"
    return f"{distance:.3g}"


def format_summary_row(row: Mapping[str, Any]) -> dict[str, str]:
    """Format a summary row as text by column heading. A metric that does not apply is empty."""
    return {
        "data": format_dataset(row),
        "model": row["model"],
        "defense": row["defense"],
        "attack": row["attack"],
        "threat": format_threat(row),
        "n": str(row["n"]),
        "clean": format_percent(row["clean_accuracy"]),
        "robust": format_robust_accuracy(row),
        "95% interval": format_interval(row),
        "median distance": format_median_distance(row),
        "targeted success": format_percent(row["attack_success_rate"]) if row["targeted"] else "",
        "false positives": format_percent(row["false_positive_rate"]),
        "settings": row["overrides"],
    }


def format_run_label(row: Mapping[str, Any]) -> str:
    """Format the defense, the attack and the changed settings of a summary row."""
    targeted_suffix = ", targeted" if row["targeted"] else ""
    return f"{row['defense']}, {row['attack']}{targeted_suffix} {row['overrides']}".strip()


def format_run_title(row: Mapping[str, Any]) -> str:
    """Format the label of a summary row, followed by its perturbation bound."""
    return f"{format_run_label(row)}, {format_perturbation_bound(row)}"


def get_nonempty_columns(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the headings of the columns that have text in at least one of `rows`."""
    return [heading for heading in rows[0] if any(row[heading] for row in rows)]
