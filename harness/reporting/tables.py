"""Typesets tables as Markdown and LaTeX."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from ...core.atomic_io import write_text
from .formatting import format_summary_row, get_nonempty_columns

SUMMARY_TEXT_COLUMNS = ("data", "model", "defense", "attack", "threat", "settings")
SUMMARY_CAPTION = "Accuracy on clean images and under attack, with 95% Wilson intervals."
_LATEX_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def escape_markdown(text: str) -> str:
    """Escape the characters of `text` that are markup in a Markdown table."""
    return re.sub(r"([\\|<>*`$~\[\]]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def escape_latex(text: str) -> str:
    """Escape the characters of `text` that are special in LaTeX."""
    return re.sub(r"[\\~^<>|&%$#_{}]", lambda match: _LATEX_COMMANDS.get(match[0], "\\" + match[0]), text)


def _format_markdown_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(escape_markdown, cells))} |\n"


def _format_latex_line(cells: Iterable[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"


def format_markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format `rows`, each of which maps column headings to text, as a Markdown table."""
    headings = list(rows[0])
    lines = [headings, ["---"] * len(headings), *(row.values() for row in rows)]
    return "".join(map(_format_markdown_line, lines))


def format_latex_table(
    rows: Sequence[Mapping[str, str]], caption: str, *, text_columns: Sequence[str]
) -> str:
    """Format `rows`, each of which maps column headings to text, as a booktabs table with `caption`.

    The columns in `text_columns` are aligned left, and the others right.
    """
    headings = list(rows[0])
    alignment = "".join("l" if heading in text_columns else "r" for heading in headings)
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table*}",
        r"\centering\footnotesize",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _format_latex_line(headings),
        r"\midrule",
        *(_format_latex_line(row.values()) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def write_summary_tables(table: pd.DataFrame, output_directory: Path) -> None:
    """Write `table`, the content of `summary.csv`, as `summary.md` and `summary.tex`."""
    all_cells = [format_summary_row(dict(row)) for _, row in table.iterrows()]
    headings = get_nonempty_columns(all_cells)
    rows = [{heading: cells[heading] for heading in headings} for cells in all_cells]
    write_text(output_directory / "summary.md", f"{format_markdown_table(rows)}\n{SUMMARY_CAPTION}\n")
    latex = format_latex_table(rows, SUMMARY_CAPTION, text_columns=SUMMARY_TEXT_COLUMNS)
    write_text(output_directory / "summary.tex", latex)
