"""Typesets Table 1 as text cells, Markdown and LaTeX."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ...core.atomic_io import write_text
from ...core.threat import Threat
from ..config.paper_result import Denominator, Masking
from .formatting import (
    format_dataset,
    format_interval,
    format_percent,
    format_perturbation_bound,
    format_robust_accuracy,
    has_text,
)
from .tables import escape_markdown, format_latex_table, format_markdown_table

MIN_CONTRAST = 0.25
"""The drop from the authors' protocol to our attack from which a row shows the paper's contrast."""
SHORT_FILE = "table1_short.md"
_CONTRAST_TOLERANCE = 1e-9
_TEXT_COLUMNS = ("Defense", "Masking", "Our model", "Threat", "Verdict")
_SHORT_COLUMNS = ("Defense", "Clean", "Claimed", "Authors' protocol", "Paper", "Ours", "Verdict")
_LATEX_OMITTED_COLUMNS = ("Masking", "Non-adaptive")

Row = Mapping[str, Any]
Cells = dict[str, str]


def _list_rows(table: pd.DataFrame) -> list[Row]:
    return [dict(row) for _, row in table.iterrows()]


def _list_measured_rows(table: pd.DataFrame) -> list[Row]:
    return [row for row in _list_rows(table) if not has_text(row["error"])]


def _has_protocol_columns(table: pd.DataFrame) -> bool:
    """The table of an earlier release has neither the authors' protocols nor verdicts."""
    return "verdict" in table


def _format_count(count: Any) -> str:
    return "" if pd.isna(count) else str(int(count))


def _format_accuracy_with_interval(row: Row) -> str:
    interval = format_interval(row)
    return format_robust_accuracy(row) + (f" ({interval})" if interval else "")


def _format_claim(row: Row, *, include_conditions: bool) -> str:
    claimed = "none" if pd.isna(row["claimed_accuracy"]) else f"{row['claimed_accuracy']:.0%}"
    return f"{claimed} ({row['claim']})" if include_conditions and has_text(row["claim"]) else claimed


def _format_verdict(row: Row) -> str:
    if not has_text(row["verdict"]):
        return ""
    shows_contrast = row["contrast"] >= MIN_CONTRAST - _CONTRAST_TOLERANCE
    return (
        row["verdict"]
        if shows_contrast or row["masking"] == Masking.NONE
        else f"{row['verdict']}; no contrast"
    )


def _format_row(row: Row, *, include_claims: bool) -> Cells:
    has_failed = has_text(row["error"])
    has_protocol = "verdict" in row
    cells = {"Defense": row["defense"]}
    if has_protocol:
        cells["Masking"] = row["masking"]
    cells |= {
        "Our model": "" if has_failed else f"{row['model']}, {format_dataset(row)}",
        "Threat": "" if has_failed else format_perturbation_bound(row),
        "n": _format_count(row["n"]),
        "Clean": format_percent(row["clean_accuracy"]),
        "Claimed": _format_claim(row, include_conditions=include_claims),
        "Authors' protocol" if has_protocol else "Authors' attack": format_percent(
            row["authors_attack_accuracy"]
        ),
    }
    if has_protocol:
        cells["Non-adaptive"] = format_percent(row["nonadaptive_accuracy"])
    cells["Paper"] = f"{row['paper_accuracy']:.0%}"
    cells["Ours"] = "FAILED" if has_failed else _format_accuracy_with_interval(row)
    if has_protocol:
        cells["Verdict"] = _format_verdict(row)
    return cells


def format_table1_rows(table: pd.DataFrame, *, include_claims: bool = True) -> list[Cells]:
    """Format Table 1 as text.

    Args:
        table: The content of `table1.csv`, of any release.
        include_claims: Whether to append the conditions of each claim to the claimed accuracy.

    Returns:
        For each row, the text by column heading.
    """
    return [_format_row(row, include_claims=include_claims) for row in _list_rows(table)]


def format_short_rows(table: pd.DataFrame) -> list[Cells]:
    """Format the columns of Table 1 that fit a terminal or a README."""
    rows = []
    for row, cells in zip(_list_rows(table), format_table1_rows(table, include_claims=False), strict=True):
        if has_text(row["fallback"]):
            cells["Defense"] += f" ({row['fallback']})"
        rows.append({heading: cells[heading] for heading in _SHORT_COLUMNS})
    return rows


def _format_protocol_row(row: Row) -> Cells:
    is_conditional = row["authors_denominator"] == Denominator.CORRECT
    return {
        "Defense": row["defense"],
        "Protocol": row["authors_protocol"],
        "Threat": str(Threat(row["authors_norm"], row["authors_epsilon"])),
        "Images": ("the correct ones of " if is_conditional else "") + _format_count(row["authors_n"]),
        "Each attack": row["authors_attack_results"],
        "Authors' protocol": format_percent(row["authors_attack_accuracy"]),
        "Ours, same conditions": format_percent(row["matched_accuracy"]),
        "Contrast": "" if pd.isna(row["contrast"]) else f"{100 * row['contrast']:.1f} points",
    }


def _format_variant_row(row: Row, *, result: Row, targeted_prefix: str, settings: Any = None) -> Cells:
    bound = format_perturbation_bound(result)
    return {
        "Defense": row["defense"],
        "Conditions": f"{bound}, {settings}" if has_text(settings) else bound,
        "n": _format_count(result["n"]),
        "Ours": _format_accuracy_with_interval(result),
        "Targeted images": _format_count(row[f"{targeted_prefix}_n"]),
        "Success on one sample": format_percent(row[f"{targeted_prefix}_sample_success_rate"]),
        "Success on all samples": format_percent(row[f"{targeted_prefix}_success_rate"]),
    }


def _format_variant_rows(row: Row) -> Iterator[Cells]:
    if pd.notna(row["targeted_n"]):
        yield _format_variant_row(row, result=row, targeted_prefix="targeted")
    if pd.notna(row["second_n"]):
        result = {
            "norm": row["norm"],
            "epsilon": row["second_epsilon"],
            "n": row["second_n"],
            **{f"robust_{name}": row[f"second_{name}"] for name in ("accuracy", "low", "high")},
        }
        yield _format_variant_row(
            row, result=result, targeted_prefix="second_targeted", settings=row["second_settings"]
        )


def format_table1_caption(table: pd.DataFrame) -> str:
    """Return a caption that says which columns of `table` are measured, on which models and by which code."""
    sentences = [
        "Accuracy under attack, with 95% Wilson intervals.",
        "Claimed and Paper are published results, for other networks.",
    ]
    has_protocol = _has_protocol_columns(table)
    if (table["scale"] == "quick").any():
        measured = "The other accuracies" if has_protocol else "Clean, Authors' attack and Ours"
        sentences.append(f"{measured} are measured on compact models, not on the paper's networks.")
    if not has_protocol:
        return " ".join(sentences)
    sentences += [
        "Authors' protocol uses the authors' own attack, radius and denominator.",
        'The verdict compares the interval of Ours with Paper; "stronger" means a lower accuracy.',
        f'"No contrast" means that our attack leaves less than {100 * MIN_CONTRAST:.0f} points below the '
        "authors' protocol, under the same conditions.",
    ]
    sentences += [f"{row['defense']}: {row['note']}." for row in _list_rows(table) if has_text(row["note"])]
    if has_text(commit := table["commit"].iloc[0]):
        sentences.append(f"Commit {commit}.")
    return " ".join(sentences)


def _format_markdown(table: pd.DataFrame) -> str:
    caption = escape_markdown(format_table1_caption(table))
    text = f"{format_markdown_table(format_table1_rows(table))}\n{caption}\n"
    if not _has_protocol_columns(table):
        return text
    measured_rows = _list_measured_rows(table)
    sections = {
        "The authors' protocols": [_format_protocol_row(row) for row in measured_rows],
        "Second conditions and targeted attacks": [
            cells for row in measured_rows for cells in _format_variant_rows(row)
        ],
    }
    return text + "".join(
        f"\n## {title}\n\n{format_markdown_table(rows)}" for title, rows in sections.items() if rows
    )


def _format_latex(table: pd.DataFrame) -> str:
    # The conditions of the claims would make the table too wide, so they go in its caption.
    claims = table.dropna(subset="claim").drop_duplicates(["source", "claim"])
    footnotes = "".join(f" {row['source']} claim: {row['claim']}." for row in _list_rows(claims))
    rows = [
        {heading: text for heading, text in cells.items() if heading not in _LATEX_OMITTED_COLUMNS}
        for cells in format_table1_rows(table, include_claims=False)
    ]
    return format_latex_table(rows, format_table1_caption(table) + footnotes, text_columns=_TEXT_COLUMNS)


def write_table1(table: pd.DataFrame, output_directory: Path) -> None:
    """Write `table`, the content of `table1.csv`, to `table1.md`, `table1.tex` and `SHORT_FILE`."""
    write_text(output_directory / "table1.md", _format_markdown(table))
    write_text(output_directory / "table1.tex", _format_latex(table))
    if _has_protocol_columns(table):
        write_text(output_directory / SHORT_FILE, format_markdown_table(format_short_rows(table)))
