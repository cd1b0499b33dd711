"""File locks, which the operating system releases when their process dies."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def create_lock(path: Path) -> BaseFileLock:
    """Return the lock at `path`. Acquiring it raises `OSError` on a file system without `flock`."""
    # The fallback is a marker file, which a crashed node would hold forever.
    return FileLock(path, fallback_to_soft=False)


def is_locked(path: Path) -> bool:
    """Return whether a live process or thread holds the lock at `path`."""
    try:
        with create_lock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True
