"""Converts what earlier releases stored to the current settings. Stored files are never rewritten."""

import re
from collections.abc import Mapping
from typing import Any

from ...core.errors import ConfigError, require
from ..config.components import CHAIN_KEY, ComponentConfig
from ..config.registry import COMPONENT_GROUPS, list_options
from ..config.run_config import RunConfig
from ..config.run_spec import CONFIG_VERSION
from ..config.schema import ConfigSchema

# The attack settings of version 1 that were renamed. No old name is in use today.
_RENAMED_ATTACK_SETTINGS = {
    "cheap_share": "low_cost_fraction",
    "classes": "target_class_count",
    "cooling": "annealing_factor",
    "first_share": "initial_area_fraction",
    "noise": "noise_norm",
    "probe": "probe_size",
    "rate": "learning_rate",
    "watchful_restarts": "detector_restarts",
}
_RENAMED_LOSSES = {"duel": "pairwise_margin"}
# Version 1 stored import paths and metadata. Both now come only from the installed YAML files.
_REMOVED_KEYS = ("_target_", "usual", "paper", "trained")
_ATTACK_OVERRIDE = re.compile(r"(?<!\S)attack\.(\w+)=(\S*)")
# Version 1 wrote a chained defense with settings as a Python literal.
_CHAIN_OVERRIDE = re.compile(r"(?<!\S)defense\.then=\[.*?\](?= [\w.]+=|$)")

_ADDED_DEFENSE_SETTINGS = {"tv": ("solver", "converged"), "randomization": ("pad_value", 0.0)}
"""For each defense, a setting that earlier releases lacked, and the value that gives their behavior."""
_DEFAULTS_VERSION_KEY = "defaults_version"
_DEFAULTS_VERSION = 2
"""The defaults to which the `overrides` of a description refer. Version 1 has the values above."""
_AFTER_DEFENSE_OVERRIDES = re.compile(
    r"(?<!\S)(?=(?:attack\.\w+|quantize|batch_size|weights_dir|task|backend)=)|$"
)
_CHAIN_LINK = re.compile(r"\{name:(\w+)([^{}]*)\}|(?<=[\[,])(\w+)(?=[,\]])")


def _migrate_attack_setting(key: str, value: Any) -> tuple[str, Any]:
    if key == "loss":
        return key, _RENAMED_LOSSES.get(value, value)
    return _RENAMED_ATTACK_SETTINGS.get(key, key), value


def _migrate_component(values: Mapping[str, Any] | str) -> dict[str, Any]:
    if isinstance(values, str):
        return {"name": values}
    return {key: value for key, value in values.items() if key not in _REMOVED_KEYS}


def _migrate_defense(values: Mapping[str, Any] | str) -> dict[str, Any]:
    defense = _migrate_component(values)
    if added_setting := _ADDED_DEFENSE_SETTINGS.get(defense["name"]):
        defense.setdefault(*added_setting)
    return defense


def migrate_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a `config.yaml` in the current layout. A current file is returned unchanged.

    Raises:
        ConfigError: The file is malformed, or a newer release wrote it.
    """
    try:
        stored_version = stored.get("config_version", 1)
        require(
            stored_version <= CONFIG_VERSION,
            f"config.yaml has config_version={stored_version}, but this release reads up to "
            f"{CONFIG_VERSION}. Upgrade unmask.",
        )
        groups = {group: _migrate_component(stored[group]) for group in COMPONENT_GROUPS}
        groups["defense"] = _migrate_defense(groups["defense"])
        groups["defense"][CHAIN_KEY] = [_migrate_defense(link) for link in groups["defense"][CHAIN_KEY]]
        groups["attack"] = dict(_migrate_attack_setting(*item) for item in groups["attack"].items())
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"config.yaml is malformed: {error!r}.") from error
    return {**stored, **groups, "config_version": CONFIG_VERSION}


def migrate_overrides(overrides: str) -> str:
    """Return a stored `overrides` column as this release formats it for the same configuration."""

    def rename_setting(match: re.Match[str]) -> str:
        key, value = _migrate_attack_setting(match[1], match[2])
        return f"attack.{key}={value}"

    def reformat_chain(match: re.Match[str]) -> str:
        if "{'" not in match[0]:
            return match[0]
        chain = re.sub(r"'|(?<=[:,]) ", "", match[0])
        return chain.replace(":True", ":true").replace(":False", ":false")

    return _CHAIN_OVERRIDE.sub(reformat_chain, _ATTACK_OVERRIDE.sub(rename_setting, overrides))


def _add_former_defaults(overrides: str, defense_name: str) -> str:
    """Add the settings that were defaults of version 1, where `RunConfig.format_overrides` puts them."""

    def extend_link(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        if name not in _ADDED_DEFENSE_SETTINGS:
            return match[0]
        key, value = _ADDED_DEFENSE_SETTINGS[name]
        return f"{{name:{name}{match[2] or ''},{key}:{value}}}"

    overrides = _CHAIN_OVERRIDE.sub(lambda chain: _CHAIN_LINK.sub(extend_link, chain[0]), overrides)
    if defense_name not in _ADDED_DEFENSE_SETTINGS:
        return overrides
    key, value = _ADDED_DEFENSE_SETTINGS[defense_name]
    before, after = _AFTER_DEFENSE_OVERRIDES.split(overrides, maxsplit=1)
    return f"{before.rstrip()} defense.{key}={value} {after}".strip()


def add_defaults_version(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `run` attribute to store for `description`, whose `overrides` refer to today's defaults."""
    return {**description, _DEFAULTS_VERSION_KEY: _DEFAULTS_VERSION}


def migrate_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `run` attribute of a `results.h5` as summary columns, with current names and defaults."""
    columns = dict(description)
    columns["overrides"] = migrate_overrides(columns["overrides"])
    # A result that was saved from Python records no defense setting, and its data set is not an option.
    if columns.pop(_DEFAULTS_VERSION_KEY, None) is None and columns["dataset"] in list_options("dataset"):
        columns["overrides"] = _add_former_defaults(columns["overrides"], columns["defense"])
    return columns


def _resolve_stored_path(values: dict[str, Any], current: ComponentConfig) -> dict[str, Any]:
    """Prefer the path on the current command line, and never accept a stored path to Python code."""
    if current.path and current.name == values["name"]:
        return values | {"path": current.path}
    require(
        ".py:" not in str(values.get("path")),
        f"the run uses the Python file {values.get('path')}, which is imported only if the command names "
        f"it. If you trust it, add: {current.group}={values['name']} {current.group}.path=…",
    )
    return values


def restore_run_config(stored: Mapping[str, Any], current: RunConfig) -> RunConfig:
    """Rebuild the configuration of a stored run. The stored file never selects code to import.

    Args:
        stored: The content of the run's `config.yaml`, of any version.
        current: The current command, which supplies the back end, the directories and the user's files.

    Raises:
        ConfigError: The file is invalid, or refers to Python code that `current` does not name.
    """
    values = migrate_config(stored)
    user_defense = next((item for item in current.defenses if item.accepts_path), current.defenses[0])
    try:
        schema = ConfigSchema.from_mapping(values)
        schema.dataset = _resolve_stored_path(schema.dataset, current.dataset)
        schema.model = _resolve_stored_path(schema.model, current.model)
        chain = [_resolve_stored_path(link, user_defense) for link in schema.defense[CHAIN_KEY]]
        schema.defense = _resolve_stored_path(schema.defense, user_defense) | {CHAIN_KEY: chain}
        schema.backend = current.backend
        schema.data_dir = str(current.data_directory)
        schema.download = current.download
        if current.has_explicit_weights_directory:
            schema.weights_dir = str(current.weights_directory)
        config = RunConfig.from_schema(schema)
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"config.yaml is malformed: {error!r}.") from error
    # Resolving a stored path follows symbolic links, which can lead to a Python file.
    named_paths = (current.model.path, user_defense.path)
    for component in (config.model, *config.defenses):
        require(
            not component.is_user_code or component.path in named_paths,
            f"{component.group}.path resolves to the Python file {component.path}, which is imported only "
            "if the command names it.",
        )
    return config
