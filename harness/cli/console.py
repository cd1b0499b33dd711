"""Terminal output. Markup is disabled everywhere, so that a user's text is printed verbatim."""

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table

_REDIRECTED_TABLE_WIDTH = 240
# Shards can take hours, so the remaining time is estimated over the whole run.
_SPEED_ESTIMATE_SECONDS = 24 * 3600
LOG_INTERVAL_SECONDS = 30
"""The minimum time between two lines of progress when standard error is not a terminal."""


def _create_console(**options: Any) -> Console:
    return Console(markup=False, highlight=False, emoji=False, **options)


_stdout = _create_console()
_stderr = _create_console(stderr=True)
_progress = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TimeElapsedColumn(),
    TextColumn("remaining:"),
    TimeRemainingColumn(),
    console=_stderr,
    transient=True,
    refresh_per_second=2,
    speed_estimate_period=_SPEED_ESTIMATE_SECONDS,
    redirect_stdout=False,
    disable=not _stderr.is_terminal,
)


def print_stdout(text: str) -> None:
    """Print a result."""
    _stdout.print(text, soft_wrap=True)


def print_stderr(text: str) -> None:
    """Print a status or error message."""
    _stderr.print(text, soft_wrap=True)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Print `rows`, which share their keys, omitting the columns that are empty in every row."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    for name in columns:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(row[name] for name in columns))
    console = _stdout if _stdout.is_terminal else _create_console(width=_REDIRECTED_TABLE_WIDTH)
    console.print(table)


class ProgressBar:
    """One line of the progress display. Without a terminal, it prints a line at intervals."""

    def __init__(self, title: str, total: float) -> None:
        self.task_id = _progress.add_task(title, total=total)
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time

    def update(self, completed: float, total: float | None = None, title: str | None = None) -> None:
        """Set the completed amount, and the total and the title if they are given."""
        _progress.update(self.task_id, completed=completed, total=total, description=title)
        now = time.monotonic()
        if _progress.disable and now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            task = next(task for task in _progress.tasks if task.id == self.task_id)
            elapsed = timedelta(seconds=round(now - self._start_time))
            print_stderr(f"{task.description}: {task.percentage:.0f}% after {elapsed}")


@contextmanager
def show_progress(title: str, total: float) -> Generator[ProgressBar]:
    """Display progress on standard error for the duration of the context. Bars can be nested."""
    bar = ProgressBar(title, total)
    _progress.start()
    try:
        yield bar
    finally:
        _progress.remove_task(bar.task_id)
        if not _progress.tasks:
            _progress.live.stop()
