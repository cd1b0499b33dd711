"""The rules that a setting's value has to satisfy. Every setting is validated by one of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError, make_unknown_name_error

_MAX_FILE_NAME_BYTES = 255
_MAX_PATH_BYTES = 3000
"""Leaves room below the operating system's limit for the files inside a directory."""


def format_value(value: Any) -> str:
    """Format `value` in the syntax of an override."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "[" + ",".join(map(format_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    return str(value)


def resolve_path(path: str) -> Path:
    """Expand `~` in `path` and make it absolute."""
    return Path(os.path.realpath(os.path.expanduser(path)))


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The allowed values of a setting.

    Attributes:
        is_optional: Whether None is allowed too.
    """

    is_optional: bool = False

    def describe(self) -> str:
        """Return the allowed values, as the end of a sentence that starts with "It must be"."""
        raise NotImplementedError

    def accepts(self, value: Any) -> bool:
        """Return whether `value` is allowed."""
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        """Return the canonical form of an allowed `value`."""
        return value

    def create_error(self, name: str, value: Any) -> ConfigError:
        """Return the error for a `value` that is not allowed."""
        return ConfigError(f"{name}={format_value(value)} must be {self.describe()}.")

    def validate(self, name: str, value: Any) -> Any:
        """Return the canonical form of `value`.

        Raises:
            ConfigError: `value` is not allowed. The message has `name`, `value` and the allowed values.
        """
        if value is None and self.is_optional:
            return None
        if not self.accepts(value):
            raise self.create_error(name, value)
        return self.convert(value)


@dataclass(frozen=True, kw_only=True)
class BooleanRule(Rule):
    """True or false."""

    def describe(self) -> str:
        return "true or false"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, bool)


@dataclass(frozen=True, kw_only=True)
class NumberRule(Rule):
    """A real number from `minimum` to `maximum`, both included."""

    minimum: float
    maximum: float

    def describe(self) -> str:
        return f"a number from {self.minimum:g} to {self.maximum:g}"

    def accepts(self, value: Any) -> bool:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return is_number and self.minimum <= value <= self.maximum  # pyright: ignore[reportOperatorIssue]

    def convert(self, value: Any) -> Any:
        return float(value)


@dataclass(frozen=True, kw_only=True)
class IntegerRule(NumberRule):
    """An integer from `minimum` to `maximum`, both included, or the string `keyword`."""

    keyword: str | None = None

    def describe(self) -> str:
        suffix = f", or {self.keyword}" if self.keyword else ""
        return f"an integer from {self.minimum} to {self.maximum}{suffix}"

    def accepts(self, value: Any) -> bool:
        if isinstance(value, str):
            return value == self.keyword
        return isinstance(value, Integral) and super().accepts(value)

    def convert(self, value: Any) -> Any:
        return value if isinstance(value, str) else int(value)


@dataclass(frozen=True, kw_only=True)
class ChoiceRule(Rule):
    """One of `choices`."""

    choices: Sequence[Any]

    def describe(self) -> str:
        return "one of " + ", ".join(map(str, self.choices))

    def accepts(self, value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in self.choices)

    def create_error(self, name: str, value: Any) -> ConfigError:
        return make_unknown_name_error(name, format_value(value), map(str, self.choices))


@dataclass(frozen=True, kw_only=True)
class TextRule(Rule):
    """A string that is not empty."""

    def describe(self) -> str:
        return "a string that is not empty"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) and value != ""


@dataclass(frozen=True, kw_only=True)
class PathRule(Rule):
    """A path that the operating system can represent. The file need not exist."""

    def describe(self) -> str:
        return f"a path of 1 to {_MAX_PATH_BYTES} bytes, with at most {_MAX_FILE_NAME_BYTES} in each name"

    def accepts(self, value: Any) -> bool:
        if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
            return False
        return 0 < len(os.fsencode(value)) <= _MAX_PATH_BYTES and all(
            len(os.fsencode(name)) <= _MAX_FILE_NAME_BYTES for name in Path(value).parts
        )

    def convert(self, value: Any) -> Any:
        return os.fspath(value)


@dataclass(frozen=True, kw_only=True)
class ListRule(Rule):
    """A list whose elements satisfy `element_rule`, if there is one. A single element stands for a list."""

    element_rule: Rule | None = None
    allows_empty: bool = True

    def describe(self) -> str:
        if self.element_rule is None:
            return "a list"
        return f"{self.element_rule.describe()}, or a list of such values"

    def accepts(self, value: Any) -> bool:
        if self.element_rule is None:
            return isinstance(value, list | tuple)
        elements = _convert_to_list(value)
        return (self.allows_empty or bool(elements)) and all(map(self.element_rule.accepts, elements))

    def convert(self, value: Any) -> Any:
        elements = _convert_to_list(value)
        return list(map(self.element_rule.convert, elements)) if self.element_rule else elements


def _convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
