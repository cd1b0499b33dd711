"""Identifies the Git commit of the running package."""

import subprocess
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2]
MODIFIED_SUFFIX = "-dirty"
_EXCLUDED_PATHSPECS = (":!results", ":!*.md")
"""Publishing a table changes these files, and no result depends on them."""


def _run_git(directory: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def describe_commit(directory: Path = PACKAGE_DIRECTORY) -> str:
    """Return the commit of the checkout `directory`, with `MODIFIED_SUFFIX` if a tracked file has changed.

    Returns:
        An empty string if `directory` is not the root of a checkout, or if Git is unavailable.
    """
    # An installed package can lie inside the checkout of an unrelated project.
    if not (directory / ".git").exists():
        return ""
    try:
        commit = _run_git(directory, "rev-parse", "HEAD")
        changes = _run_git(
            directory, "status", "--porcelain", "--untracked-files=no", "--", *_EXCLUDED_PATHSPECS
        )
    except (OSError, subprocess.CalledProcessError):
        return ""
    return commit + MODIFIED_SUFFIX if changes else commit
