"""The Hydra boundary: from `key=value` overrides to a `RunConfig`."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...core.errors import ConfigError, make_unknown_name_error, require
from .components import DatasetConfig, DefenseConfig, is_path_setting
from .registry import COMPONENT_GROUPS, GROUPS, check_option_name, list_options, load_option
from .run_config import RunConfig
from .schema import DEFAULT_ATTACK, DEFAULT_DEFENSE, DEFAULT_SCALE, SETTING_RULES, ConfigSchema
from .validation import PathRule

CONFIG_MODULE = "unmask.configs"
CONFIG_NAME = "config"
HYDRA_VERSION_BASE = "1.3"
_MAX_JOB_COUNT = 100_000
_OPTIONAL_GROUPS = ("dataset", "model", "experiment")
"""The groups for which null is the default."""
_DISCRETE_SWEEP_TYPES = (ValueType.CHOICE_SWEEP, ValueType.SIMPLE_CHOICE_SWEEP, ValueType.RANGE_SWEEP)

# An untyped node, so that Hydra converts no value before the setting's rule sees it.
ConfigStore.instance().store("unmask_schema", asdict(ConfigSchema()))


def get_override_key(override: str) -> str:
    """Return the key of `override`, without Hydra's `+` and `~` prefixes."""
    return override.partition("=")[0].lstrip("+~")


def is_hydra_override(override: str) -> bool:
    """Return whether `override` configures Hydra itself, for example its launcher."""
    return get_override_key(override).startswith(("hydra.", "hydra/"))


def get_launcher_name(overrides: Sequence[str]) -> str | None:
    """Return the value of `hydra/launcher` in `overrides`, if there is one."""
    for override in reversed(overrides):
        if get_override_key(override) == "hydra/launcher":
            return override.partition("=")[2]
    return None


def quote_value(text: str) -> str:
    """Quote `text` so that Hydra reads it as one string without interpolation."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def quote_override(override: str, *, is_sweep: bool) -> str:
    """Quote the value of `override` if it is a path, since Hydra's grammar rejects many valid paths.

    Raises:
        ConfigError: `override` does not have the form `key=value`.
    """
    key, separator, value = override.partition("=")
    require(
        separator or override.startswith("~"),
        f"'{override}' is not a setting. Write settings as key=value; see --help.",
    )
    is_path = is_path_setting(key) or isinstance(SETTING_RULES.get(key), PathRule)
    is_quoted = re.fullmatch(r"""(['"]).*\1""", value)
    if not is_path or is_quoted or value == "null":
        return override
    if is_sweep and is_path_setting(key) and not os.path.exists(value):
        return f"{key}=" + ",".join(map(quote_value, value.split(",")))
    return f"{key}={quote_value(value)}"


def _check_comma(override: str, *, is_sweep: bool) -> None:
    """Raise `ConfigError` unless the commas in `override` separate the values of an intended sweep."""
    key, _, value = override.partition("=")
    require(
        not re.search(r"(^|,)\d+,0\d+(,|$)", value),
        f"{override} has a comma inside a number. Write a decimal point and no thousands separator, "
        "as in epsilon=0.03 and n=1000.",
    )
    if is_sweep:
        return
    if re.fullmatch(r"\d+,\d+", value) and (key in ("epsilon", "fail_below") or value.startswith("0,")):
        raise ConfigError(
            f"{override} has a comma. For a decimal number, write {key}={value.replace(',', '.')}. "
            "For two separate values, add -m."
        )
    raise ConfigError(f"{override} has several values. Add -m to run each of them.")


def _list_sweep_values(parsed: Override, override: str) -> list[str]:
    require(
        parsed.value_type in _DISCRETE_SWEEP_TYPES,
        f"{override} is not a list of values. Write key=a,b or key=range(start,stop).",
    )
    try:
        values = list(itertools.islice(parsed.sweep_string_iterator(), _MAX_JOB_COUNT + 1))
    except (HydraException, ValueError) as error:
        raise ConfigError(f"{override} is not a valid sweep: {error}.") from error
    require(values, f"{override} has no values. Give at least one.")
    return values


def expand_sweep(overrides: Sequence[str], *, is_sweep: bool) -> list[list[str]]:
    """Return the quoted overrides of each job, one job for each combination of the swept values.

    Raises:
        ConfigError: An override cannot be parsed, or has several values although `is_sweep` is false.
    """
    parser = OverridesParser.create()
    alternatives = []
    for override in overrides:
        quoted_override = quote_override(override, is_sweep=is_sweep)
        try:
            parsed = parser.parse_override(quoted_override)
        except HydraException as error:
            raise ConfigError(
                f"'{override}' cannot be parsed. Write key=value, key=a,b or key=[a,b]; see --help."
            ) from error
        if parsed.is_sweep_override():
            _check_comma(override, is_sweep=is_sweep)
            key = parsed.get_key_element()
            alternatives.append([f"{key}={value}" for value in _list_sweep_values(parsed, override)])
        else:
            alternatives.append([quoted_override])
    require(
        math.prod(map(len, alternatives)) <= _MAX_JOB_COUNT,
        f"The sweep has more than {_MAX_JOB_COUNT} jobs. Give fewer values.",
    )
    return [list(job) for job in itertools.product(*alternatives)]


def _select_options(overrides: Sequence[str]) -> dict[str, str]:
    """Return the option of each group, including the data set and model that the defense implies."""
    selected = {"defense": DEFAULT_DEFENSE, "attack": DEFAULT_ATTACK, "scale": DEFAULT_SCALE}
    for override in overrides:
        key = get_override_key(override)
        name = override.partition("=")[2].strip("'\"")
        if key in _OPTIONAL_GROUPS and name == "null":
            selected.pop(key, None)
        elif key in GROUPS:
            check_option_name(key, name)
            selected[key] = name
    scale = selected["scale"]
    selected.setdefault("dataset", DefenseConfig.from_name(selected["defense"]).get_default_dataset(scale))
    selected.setdefault("model", DatasetConfig.from_name(selected["dataset"]).get_default_model(scale))
    return selected


def list_setting_names(options: Sequence[tuple[str, str]]) -> list[str]:
    """Return the keys of the schema, and those of each (component group, option name) in `options`."""
    names = []
    for key, default in asdict(ConfigSchema()).items():
        if isinstance(default, dict):
            names += [f"{key}.{nested_key}" for nested_key in default]
        else:
            names.append(key)
    for group, name in options:
        names += [f"{group}.{key}" for key in load_option(group, name).settings]
    return names


def _check_setting_name(key: str, known_names: Sequence[str]) -> None:
    if key in known_names:
        return
    group, _, setting = key.partition(".")
    if group in COMPONENT_GROUPS:
        owners = [name for name in list_options(group) if setting in load_option(group, name).settings]
        require(not owners, f"{key} is a setting of {group}={' or '.join(owners)}. Select one of them too.")
    raise make_unknown_name_error("setting", key, known_names)


def to_plain_dict(config: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    """Convert `config` to built-in containers. `resolve` evaluates its interpolations."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve))


def compose_config(overrides: Sequence[str], *, include_hydra: bool = False) -> DictConfig:
    """Compose `configs/config.yaml` with `overrides`.

    Raises:
        ConfigError: Hydra rejects an override.
    """
    try:
        with initialize_config_module(CONFIG_MODULE, version_base=HYDRA_VERSION_BASE):
            return compose(CONFIG_NAME, list(overrides), return_hydra_config=include_hydra)
    except HydraException as error:
        causes = [str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause]
        raise ConfigError(f"{': '.join(causes)}. See --help.") from error


def load_run_config(overrides: Sequence[str]) -> RunConfig:
    """Build the configuration of one job.

    Args:
        overrides: One job of `expand_sweep`. Of two overrides with the same key, the later one applies.

    Raises:
        ConfigError: A setting is unknown or invalid.
    """
    overrides = [override for override in overrides if not is_hydra_override(override)]
    for override in overrides:
        require(not override.startswith("~"), f"'{override}' deletes a setting. Set it with key=value.")
    selected = _select_options(overrides)
    known_names = list_setting_names([(group, selected[group]) for group in COMPONENT_GROUPS])
    value_overrides = [override for override in overrides if get_override_key(override) not in GROUPS]
    for override in value_overrides:
        _check_setting_name(get_override_key(override), known_names)
    group_overrides = [f"{group}={name}" for group, name in selected.items()]
    try:
        values = to_plain_dict(compose_config([*group_overrides, *value_overrides]))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}. See --help.") from error
    for group in COMPONENT_GROUPS:
        values[group].pop("_target_", None)
        values[group].pop("metadata", None)
    return RunConfig.from_schema(ConfigSchema.from_mapping(values))
