import inspect
import pkgutil

import pytest

from unmask.harness.config.components import AttackConfig, DefenseConfig
from unmask.harness.config.overrides import compose_config, load_run_config, to_plain_dict
from unmask.harness.config.registry import RESERVED_KEYS, list_options, load_option

# Each of these is another option's class with different settings.
DERIVED_ATTACKS = {"bpda", "eot_pgd", "high_confidence", "transfer"}
PYTHON_ONLY_PARAMETERS = ("name", "surrogate_model")


def list_configs_with_target(config_type, excluded_names):
    configs = [config_type.from_name(name) for name in list_options(config_type.group)]
    return [config for config in configs if config.option.target and config.name not in excluded_names]


def get_parameter_defaults(config):
    parameters = inspect.signature(pkgutil.resolve_name(config.option.target)).parameters
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not inspect.Parameter.empty and name not in PYTHON_ONLY_PARAMETERS
    }


@pytest.mark.parametrize(
    "config",
    list_configs_with_target(AttackConfig, DERIVED_ATTACKS)
    + list_configs_with_target(DefenseConfig, {"custom"}),
    ids=lambda config: f"{config.group}={config.name}",
)
def test_yaml_defaults_equal_dataclass_defaults(config):
    assert config.settings == get_parameter_defaults(config)


@pytest.mark.parametrize("name", sorted(set(list_options("attack")) - {"none"}))
def test_attack_option_instantiates_with_its_settings_and_name(name):
    config = AttackConfig.from_name(name)
    attack = config.instantiate()
    assert {key: getattr(attack, key) for key in config.settings} == config.settings
    assert attack.name == name


def test_load_option_resolves_inheritance_like_hydra():
    composed = to_plain_dict(compose_config(["attack=bpda"]))["attack"]
    expected = {key: value for key, value in composed.items() if key not in RESERVED_KEYS}
    option = load_option("attack", "bpda")
    assert list(option.settings.items()) == list(expected.items())
    assert option.target == composed["_target_"]


def test_load_option_returns_independent_copies():
    load_option("defense", "sap").metadata["defaults"]["epsilon"] = 1
    assert load_option("defense", "sap").metadata["defaults"]["epsilon"] == "8/255"


def test_paper_attacks_are_valid_overrides():
    papers = [DefenseConfig.from_name(name).paper for name in list_options("defense")]
    attacks = {
        tuple(attack)
        for paper in filter(None, papers)
        for attack in (paper.attack, paper.nonadaptive_attack, *paper.authors.attacks, *paper.further_attacks)
    }
    for overrides in attacks:
        assert f"attack={load_run_config(overrides).attack.instantiate().name}" == overrides[0]
