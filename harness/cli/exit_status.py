"""The exit statuses of the `unmask` command. `docs/settings.md` lists them."""

from collections.abc import Iterable

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
"""A verification or a row of an experiment failed."""
EXIT_INVALID_INPUT = 2
EXIT_INCONCLUSIVE = 3
EXIT_BELOW_THRESHOLD = 4
"""A robust accuracy is lower than `fail_below`."""
EXIT_INTERRUPTED = 130
EXIT_TERMINATED = 143

_PRECEDENCE = (EXIT_FAILURE, EXIT_BELOW_THRESHOLD, EXIT_INCONCLUSIVE, EXIT_SUCCESS)


def combine_exit_statuses(statuses: Iterable[int]) -> int:
    """Return the status of a command whose jobs ended with `statuses`."""
    return min(statuses, key=_PRECEDENCE.index, default=EXIT_SUCCESS)
