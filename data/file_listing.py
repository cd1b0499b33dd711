"""Lists image files without opening them."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import DataError
from .image_files import SUPPORTED_SUFFIXES, UNSUPPORTED_SUFFIXES

_HIDDEN_PREFIXES = (".", "__", "@eaDir")
"""Names of the metadata files and directories that macOS, Jupyter and Synology create."""


def list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` that are not hidden, sorted by name, or raise `DataError`."""
    try:
        with os.scandir(directory) as entries:
            visible_entries = [entry for entry in entries if not entry.name.startswith(_HIDDEN_PREFIXES)]
    except OSError as error:
        raise DataError(f"{directory} cannot be listed ({error.strerror}). Check its permissions.") from error
    return sorted(visible_entries, key=lambda entry: entry.name)


def iterate_image_paths(directory: Path | str) -> Iterator[str]:
    """Yield the images under `directory` in sorted order, as strings, which are much cheaper than `Path`s.

    Raises:
        DataError: A directory cannot be listed, or an image has an unsupported format.
    """
    for entry in list_entries(directory):
        name = entry.name.lower()
        if entry.is_dir(follow_symlinks=False):
            yield from iterate_image_paths(entry.path)
        elif name.endswith(SUPPORTED_SUFFIXES) and entry.is_file():
            yield entry.path
        elif name.endswith(UNSUPPORTED_SUFFIXES) and entry.is_file():
            raise DataError(
                f"unmask cannot read {Path(entry.name).suffix} images such as {entry.path}. "
                "Convert them to PNG, or remove them."
            )
