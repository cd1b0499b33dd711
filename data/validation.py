"""Checks that the readers of the official MNIST and CIFAR-10 files have in common."""

import tarfile
import zipfile
import zlib
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..core.errors import DataError

CLASS_COUNT = 10
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Convert I/O and parsing errors inside the `with` statement to a `DataError` that names `path`."""
    try:
        yield
    except PermissionError as error:
        raise DataError(
            f"{path} cannot be read ({error.strerror}). Ask its owner to run chmod a+r on it, "
            "or set data_dir to another directory."
        ) from error
    except _READ_ERRORS as error:
        raise DataError(
            f"{path} is truncated or corrupt ({error}). "
            "Replace it with a complete copy, or delete it so that it is downloaded again."
        ) from error


def validate_labels(labels: np.ndarray, expected_count: int) -> np.ndarray:
    """Return `labels` as int32, or raise `ValueError` if their count or range is wrong."""
    if labels.shape != (expected_count,) or not np.isin(labels, range(CLASS_COUNT)).all():
        raise ValueError(f"expected {expected_count:,} labels from 0 to {CLASS_COUNT - 1}")
    return labels.astype(np.int32)
