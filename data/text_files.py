"""Reads text files in the encodings that editors and spreadsheets write."""

from pathlib import Path

from charset_normalizer import from_bytes

from ..core.errors import DataError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """Return the text of `path`, or raise `DataError`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(
            f"{path} cannot be read ({error.strerror}). Check its path and permissions."
        ) from error
    decoded = from_bytes(content, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise DataError(f"{path} is not a text file. Save it as CSV or text, in UTF-8.")
    return str(decoded)
