"""Reads a CSV file that gives the class of each image file, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..core.errors import DataError, require
from .class_labels import normalize_name
from .file_listing import iterate_image_paths
from .image_files import SUPPORTED_SUFFIXES
from .text_files import read_text

FILE_COLUMNS = (
    "filename",
    "file",
    "filepath",
    "path",
    "imagepath",
    "imagefile",
    "imagename",
    "image",
    "img",
    "imageid",
    "name",
    "id",
)
LABEL_COLUMNS = (
    "label",
    "labels",
    "truelabel",
    "classindex",
    "classid",
    "class",
    "classname",
    "category",
    "target",
    "y",
)
"""Header names in order of preference, in lower case and without spaces or punctuation."""
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_NUMBER = re.compile(r"\+?\d{1,20}([.,]\d+)?(e[-+]?\d{1,2})?", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""The separator in 1.000 is a decimal point in some locales, and groups thousands in others."""
_NUMBER_OR_MISSING_VALUE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|#.*|n/?a|nan|null|[-?]?", re.IGNORECASE)


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


class _Layout(NamedTuple):
    file_column: int
    label_column: int
    first_row: int


class _Entry(NamedTuple):
    line_number: int
    file_name: str
    label: str


def _has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(SUPPORTED_SUFFIXES)


def _clean_cell(cell: str) -> str:
    """Remove padding, and the markers with which spreadsheets keep a value as text."""
    cell = cell.strip().removeprefix("'")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _split_rows(text: str, delimiter: str, max_count: int | None = None) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for raw_cells in reader:
        cells = [_clean_cell(cell) for cell in raw_cells]
        if any(cells):
            rows.append(_Row(reader.line_num, cells))
        if len(rows) == max_count:
            break
    return rows


def _find_column(header: Sequence[str], known_names: Sequence[str]) -> int | None:
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    name = next((name for name in known_names if name in names), None)
    if name is None:
        return None
    if names.count(name) > 1:
        raise csv.Error(f"it has {names.count(name)} columns named {name}")
    return names.index(name)


def _find_layout(rows: Sequence[_Row]) -> _Layout | None:
    """Find the header. A table of only a file name and a label needs none."""
    for row_index, row in enumerate(rows):
        file_column = _find_column(row.cells, FILE_COLUMNS)
        label_column = _find_column(row.cells, LABEL_COLUMNS)
        if file_column is not None and label_column is not None:
            return _Layout(file_column, label_column, first_row=row_index + 1)
        file_columns = [index for index, cell in enumerate(row.cells) if _has_image_suffix(cell)]
        other_columns = [index for index, cell in enumerate(row.cells) if cell and index not in file_columns]
        if len(file_columns) == len(other_columns) == 1:
            return _Layout(file_columns[0], other_columns[0], first_row=row_index)
        if file_columns:
            return None
    return None


def _extract_entries(rows: Sequence[_Row], layout: _Layout) -> list[_Entry]:
    header = rows[max(layout.first_row - 1, 0)].cells
    column_count = max(len(header), len(rows[min(layout.first_row, len(rows) - 1)].cells))
    entries = []
    for row in rows[layout.first_row :]:
        if layout.first_row and row.cells == header:
            continue
        if any(row.cells[column_count:]):
            raise csv.Error(f"line {row.line_number} has more than {column_count} columns")
        cells = row.cells + [""] * column_count
        entries.append(_Entry(row.line_number, cells[layout.file_column], cells[layout.label_column]))
    return entries


def _read_entries(path: Path) -> list[_Entry]:
    text = read_text(path)
    try:
        for delimiter in _DELIMITERS:
            if layout := _find_layout(_split_rows(text, delimiter, max_count=_MAX_TITLE_ROWS)):
                return _extract_entries(_split_rows(text, delimiter), layout)
    except csv.Error as error:
        raise DataError(f"{path} cannot be read as a table: {error}. Correct it.") from error
    raise DataError(f"{path} has no columns of file names and labels. Name them filename and label.")


def _normalize_file_name(name: str) -> str:
    # A spreadsheet turns the ID 0012 into 12.
    return str(int(name)) if name.isdecimal() else unicodedata.normalize("NFKC", name).casefold()


class _ImageLocator:
    """Finds the image that a cell of the table at `table_path` refers to."""

    def __init__(self, table_path: Path) -> None:
        self._table_path = table_path
        self._directory = str(table_path.parent)

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """Each image under the table's directory, by its relative path, its name and its stem."""
        paths_by_name = defaultdict(list)
        prefix_length = len(os.path.join(self._directory, ""))
        for path in iterate_image_paths(self._directory):
            relative_path = path[prefix_length:].replace(os.sep, "/")
            name = relative_path.rpartition("/")[2]
            for key in {relative_path, name, name.rpartition(".")[0]}:
                paths_by_name[_normalize_file_name(key)].append(path)
        return paths_by_name

    def find_path(self, entry: _Entry) -> str:
        name = entry.file_name.replace("\\", "/")
        path = os.path.normpath(os.path.join(self._directory, name))
        if os.path.isfile(path):
            return path
        paths = self._paths_by_name.get(_normalize_file_name(name), [])
        if len(paths) > 1:
            # test.csv describes test/, even if train/ has files of the same names.
            paths = [path for path in paths if Path(path).parent.name == self._table_path.stem] or paths
        if len(paths) == 1:
            return paths[0]
        problem = f"matches both {paths[0]} and {paths[1]}" if paths else "is not an existing image"
        raise DataError(
            f"{self._table_path}, line {entry.line_number}: '{entry.file_name}' {problem}. "
            f"Give its path relative to {self._directory}, or remove the line."
        )


def _parse_class_index(label: str) -> int | None:
    """Return the integer that `label` spells, as 7, 7.0, 7,00 or 7E+00, or None."""
    if not _NUMBER.fullmatch(label) or _AMBIGUOUS_NUMBER.fullmatch(label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None


def _unify_spellings(names: Sequence[str]) -> list[str]:
    """Replace each name with its most frequent spelling, because one "Dog" would sort before "cat"."""
    counts = Counter(unicodedata.normalize("NFKC", name) for name in names)
    # Later entries overwrite earlier ones. Among equal counts, lower case and then the shorter one wins.
    ranked_names = sorted(counts, key=lambda name: (counts[name], -len(name), name))
    spelling_by_key = {normalize_name(name): name for name in ranked_names}
    return [spelling_by_key[normalize_name(name)] for name in names]


def _parse_class_names(entries: Sequence[_Entry], path: Path) -> list[str]:
    """Return each entry's class, with one spelling for each class."""
    indices = [_parse_class_index(entry.label) for entry in entries]
    has_mostly_indices = 2 * indices.count(None) < len(entries)
    names = []
    for entry, index in zip(entries, indices, strict=True):
        if index is None and (has_mostly_indices or _NUMBER_OR_MISSING_VALUE.fullmatch(entry.label)):
            raise DataError(
                f"{path}, line {entry.line_number}: the label '{entry.label}' is invalid. The labels must "
                "all be class indices, starting at 0, or all be class names. Correct or remove the line."
            )
        names.append(entry.label if index is None else str(index))
    return _unify_spellings(names)


def mentions_image_files(path: Path) -> bool:
    """Return whether the text of `path` contains the name of an image file."""
    text = read_text(path).lower()
    return any(suffix in text for suffix in SUPPORTED_SUFFIXES)


def read_label_table(path: Path) -> dict[str, list[str]]:
    """Return the paths of the images of each class name or class index in the CSV file `path`.

    Raises:
        DataError: The columns cannot be identified, or a line has an invalid label or image.
    """
    entries = _read_entries(path)
    require(entries, f"{path} lists no images. Add a line for each image.", DataError)
    locator = _ImageLocator(path.absolute())
    image_paths = [locator.find_path(entry) for entry in entries]
    line_by_path: dict[str, int] = {}
    paths_by_class = defaultdict(list)
    for entry, image_path, name in zip(entries, image_paths, _parse_class_names(entries, path), strict=True):
        first_line = line_by_path.setdefault(image_path, entry.line_number)
        if first_line != entry.line_number:
            raise DataError(
                f"{path} lists '{entry.file_name}' on lines {first_line} and {entry.line_number}. Remove one."
            )
        paths_by_class[name].append(image_path)
    return {name: sorted(paths) for name, paths in paths_by_class.items()}
