"""Any value of any setting is either rejected by name or appears in the resolved configuration."""

import functools
import math
import operator
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unmask.attacks.losses import LOSSES
from unmask.attacks.objective import DETECTOR_MODES
from unmask.core.errors import ConfigError
from unmask.core.threat import parse_epsilon
from unmask.defenses.sap import SAMPLING_MODES
from unmask.harness.cli.exit_status import EXIT_INCONCLUSIVE, EXIT_INVALID_INPUT, EXIT_SUCCESS
from unmask.harness.cli.main import main
from unmask.harness.config.components import get_setting_rule
from unmask.harness.config.overrides import expand_sweep, list_setting_names, load_run_config
from unmask.harness.config.registry import COMPONENT_GROUPS, list_options, load_option
from unmask.harness.config.run_config import RunConfig
from unmask.harness.config.schema import SETTING_RULES, ConfigSchema
from unmask.harness.config.validation import IntegerRule, NumberRule, format_value, resolve_path
from unmask.harness.experiments.table1_jobs import IMAGE_COUNTS
from unmask.training.recipes.lid import NOISE_STD_BY_ATTACK

DEFAULT_OPTIONS = {"dataset": "cifar10", "model": "compact", "defense": "none", "attack": "auto"}
# Each setting, with the options that it needs.
SETTINGS = [(name, {}) for name in list_setting_names([]) if name not in COMPONENT_GROUPS] + [
    (f"{group}.{key}", {group: name})
    for group in COMPONENT_GROUPS
    for name in list_options(group)
    for key in load_option(group, name).settings
]
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 0.5, -0.5, 1e-300, 1e300, 2**63, 10**400, math.inf, math.nan),
    *("", "text", "é", "~nobody", "x" * 5000, [], [0], ["text"], [[1]], [None], {}, {"name": 1}),
]
OVERRIDE_SYNTAX = ["???", "${missing}", "${seed}", "${", "[", "'", "0,03", "1/0", "range(3)", "a b", "="]


def get_nested_value(mapping, name):
    return functools.reduce(operator.getitem, name.split("."), mapping)


def assert_value_is_used(config, name, value):
    actual = get_nested_value(config.to_dict(), name)
    if value is None:
        # Null selects the default, and must not replace a default that is not null.
        assert actual is None or get_nested_value(asdict(ConfigSchema()), name) is None
    elif name == "epsilon":
        assert actual == parse_epsilon(value)
    elif name == "norm":
        assert actual == f"l{value}"
    else:
        assert actual in (value, [value]) or actual == str(resolve_path(value))
        assert isinstance(actual, bool) == isinstance(value, bool)


@pytest.mark.parametrize("group", [None, *COMPONENT_GROUPS])
def test_every_setting_rejects_or_uses_every_value(group):
    for name, options in SETTINGS:
        if next(iter(options), None) != group:
            continue
        for value in VALUES:
            values = asdict(ConfigSchema())
            values |= {key: {"name": option} for key, option in (DEFAULT_OPTIONS | options).items()}
            section_name, _, key = name.rpartition(".")
            (values[section_name] if section_name else values)[key] = value
            try:
                config = RunConfig.from_schema(ConfigSchema.from_mapping(values))
            except ConfigError as error:
                assert name.removesuffix(".then") in str(error)
            else:
                assert_value_is_used(config, name, value)


def check_command_line_value(setting, value):
    name, options = setting
    overrides = [f"{group}={option}" for group, option in options.items()]
    try:
        (job,) = expand_sweep([*overrides, f"{name}={format_value(value)}"], is_sweep=False)
        config = load_run_config(job)
    except ConfigError as error:
        assert name.removesuffix(".then") in str(error)
        return
    # The command line has no types: a path or a string takes the text as it is.
    text = format_value(value)
    actual = get_nested_value(config.to_dict(), name)
    if value != "${seed}" and actual not in (text, str(resolve_path(text))):
        assert_value_is_used(config, name, value)


@pytest.mark.parametrize("example_count", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_command_line_rejects_or_uses_any_value(example_count):
    strategies = {"setting": st.sampled_from(SETTINGS), "value": st.sampled_from(VALUES + OVERRIDE_SYNTAX)}
    settings(max_examples=example_count)(given(**strategies)(check_command_line_value))()


def test_choices_equal_those_of_the_implementation():
    pgd_choices = load_option("attack", "pgd").metadata["choices"]
    assert set(pgd_choices["loss"]) == set(LOSSES)
    assert set(pgd_choices["detector"]) == set(DETECTOR_MODES)
    assert set(load_option("attack", "cw").metadata["choices"]["detector"]) == set(DETECTOR_MODES)
    assert set(load_option("defense", "sap").metadata["choices"]["sampling"]) == set(SAMPLING_MODES)
    assert set(SETTING_RULES["table1.size"].choices) == set(IMAGE_COUNTS)
    assert set(SETTING_RULES["train.examples_from"].choices) == set(NOISE_STD_BY_ATTACK)


# Small jobs that each option applies to. Derived attacks share the code of `pgd`.
SMALL_DEFENSE_GAN = "defense=defense_gan defense.steps=2 defense.restarts=1"
BOUNDARY_JOBS = {
    **{("attack", name): "attack.steps=2" for name in ("apgd", "fmn", "geoda", "pgd", "spsa", "square")},
    ("attack", "auto"): "",
    ("attack", "cw"): "attack.steps=2 attack.rounds=1",
    ("attack", "ls_pga"): "defense=thermometer dataset=cifar10 attack.steps=2",
    ("attack", "reparam"): f"{SMALL_DEFENSE_GAN} attack.steps=2 attack.restarts=1",
    **{("defense", name): "attack=none" for name in ("bit_depth", "crop", "jpeg", "rotation", "sap", "tv")},
}


@pytest.mark.slow
@pytest.mark.parametrize(("group", "name"), BOUNDARY_JOBS)
def test_values_at_range_boundaries_run(cli, group, name):
    option = load_option(group, name)
    for key in option.settings:
        rule = get_setting_rule(group, option, key)
        if not isinstance(rule, NumberRule):
            continue
        # The largest counts are valid, but take hours.
        is_count = isinstance(rule, IntegerRule) or key == "effort"
        for value in [rule.minimum] if is_count else [rule.minimum, rule.maximum]:
            job = ["dataset=mnist", "n=2", f"{group}={name}", *BOUNDARY_JOBS[group, name].split()]
            status = main(cli.build_argv([*job, f"{group}.{key}={value}"]))
            assert status in (EXIT_SUCCESS, EXIT_INVALID_INPUT, EXIT_INCONCLUSIVE)
