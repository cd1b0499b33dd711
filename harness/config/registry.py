"""The options of each configuration group, read from the YAML files.

This module does not use Hydra, whose global state belongs to the caller of the Python interface.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ... import configs
from ...core.errors import make_unknown_name_error

COMPONENT_GROUPS = ("dataset", "model", "defense", "attack")
GROUPS = (*COMPONENT_GROUPS, "scale", "experiment")
RESERVED_KEYS = ("name", "_target_", "metadata")
"""The keys of a YAML file that describe the option. Every other key is a setting."""
_CONFIG_DIRECTORY = Path(configs.__file__).parent


@dataclass(frozen=True)
class GroupOption:
    """One YAML file of a component group.

    Attributes:
        name: The value that selects the option on the command line.
        description: The comment on the first line of the file, which `--help` shows.
        target: The import path of the class or function that builds the component, if there is one.
        settings: The default of each setting.
        metadata: Everything else about the option. It is never passed to `target`.
    """

    name: str
    description: str
    target: str | None
    settings: Mapping[str, Any]
    metadata: Mapping[str, Any]


def list_options(group: str) -> list[str]:
    """Return the sorted names of the options of `group`."""
    return sorted(path.stem for path in (_CONFIG_DIRECTORY / group).glob("*.yaml"))


def check_option_name(group: str, name: object) -> None:
    """Raise `ConfigError` unless `name` is an option of `group`."""
    if name not in list_options(group):
        raise make_unknown_name_error(group, name, list_options(group))


@cache
def _read_text(group: str, name: str) -> str:
    return (_CONFIG_DIRECTORY / group / f"{name}.yaml").read_text(encoding="utf-8")


def _merge_mappings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge_mappings(base[key], value) if is_nested else value
    return merged


@cache
def _read_yaml(group: str, name: str) -> dict[str, Any]:
    content = yaml.safe_load(_read_text(group, name))
    inherited: dict[str, Any] = {}
    for parent in content.pop("defaults", []):
        if parent != "_self_":
            inherited = _merge_mappings(inherited, _read_yaml(group, parent))
    return _merge_mappings(inherited, content)


def load_option(group: str, name: str) -> GroupOption:
    """Read the option `name` of a component group.

    Raises:
        ConfigError: `group` has no such option.
    """
    check_option_name(group, name)
    content = copy.deepcopy(_read_yaml(group, name))
    first_line = _read_text(group, name).partition("\n")[0]
    return GroupOption(
        name=name,
        description=first_line.removeprefix("#").strip() if first_line.startswith("#") else "",
        target=content.get("_target_"),
        settings={key: value for key, value in content.items() if key not in RESERVED_KEYS},
        metadata=content.get("metadata", {}),
    )


def resolve_scale(value: Any, scale: str) -> Any:
    """Return `value[scale]` for a metadata value of the form `{quick: ..., full: ...}`, else `value`."""
    return value[scale] if isinstance(value, Mapping) else value
