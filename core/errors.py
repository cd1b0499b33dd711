"""The exceptions that unmask raises deliberately."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_SUGGESTIONS = 3
_MIN_SUGGESTION_SIMILARITY = 0.5


class UnmaskError(Exception):
    """Invalid input. The message names the cause and the remedy, and is shown without a traceback."""


class ConfigError(UnmaskError, ValueError):
    """A setting or an argument is invalid."""


class DataError(UnmaskError, ValueError):
    """Images, labels or a file that holds them are invalid."""


class ModelError(UnmaskError, ValueError):
    """A model or a defense cannot be evaluated as it is."""


class VerificationError(UnmaskError):
    """A stored result disagrees with its checksums, its data or the defense."""


class ThreatModelViolationError(RuntimeError):
    """An attack left its threat model. This is a bug, so it never counts as a robust image."""


def make_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> ConfigError:
    """Return an error that suggests the `known_names` nearest to `name`, or lists them all."""
    known_names = sorted(known_names)
    suggestions = get_close_matches(
        str(name).lower(), known_names, n=_MAX_SUGGESTIONS, cutoff=_MIN_SUGGESTION_SIMILARITY
    )
    if suggestions:
        remedy = f"Did you mean {' or '.join(suggestions)}?"
    else:
        remedy = f"Choose from {', '.join(known_names)}."
    return ConfigError(f"Unknown {kind} '{name}'. {remedy}")


def require(condition: object, message: str, error_type: type[UnmaskError] = ConfigError) -> None:
    """Raise `error_type(message)` unless `condition` is true."""
    if not condition:
        raise error_type(message)
