import shutil

import pytest
import yaml

from support.paths import ROOT
from unmask.core.errors import ConfigError
from unmask.harness.config.overrides import load_run_config
from unmask.harness.config.run_spec import CONFIG_VERSION
from unmask.harness.storage.migrations import (
    add_defaults_version,
    migrate_config,
    migrate_description,
    migrate_overrides,
    restore_run_config,
)
from unmask.harness.storage.records import read_predictions
from unmask.harness.storage.summary import summarize_runs
from unmask.harness.storage.table_checks import verify_tables
from unmask.harness.storage.table_files import write_table

STORED_DIRECTORY = ROOT / "tests" / "stored"
STORED_RUNS = sorted(path.parent for path in STORED_DIRECTORY.glob("*/config.yaml"))


def read_stored_config(name_prefix):
    (path,) = STORED_DIRECTORY.glob(f"{name_prefix}*/config.yaml")
    return yaml.safe_load(path.read_text())


@pytest.fixture(scope="module")
def current_config():
    return load_run_config([])


@pytest.mark.parametrize("directory", STORED_RUNS, ids=lambda directory: directory.name)
def test_restore_run_config_agrees_with_stored_description(directory, current_config):
    config = restore_run_config(read_stored_config(directory.name), current_config)
    description = read_predictions(directory / "results.h5").metadata["run"]
    assert config.format_overrides() == migrate_description(description)["overrides"]
    assert config.threat.epsilon == description["epsilon"]
    assert restore_run_config(config.to_dict(), current_config) == config


def test_migrate_config_renames_keys_and_values():
    stored = read_stored_config("lid")
    stored["attack"] |= {"loss": "duel", "cheap_share": 0.25}
    migrated = migrate_config(stored)
    assert migrated["attack"]["loss"] == "pairwise_margin"
    assert migrated["attack"]["low_cost_fraction"] == 0.25
    assert migrated["defense"] == {"name": "lid", "then": []}
    assert migrate_config(migrated) == migrated


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            "attack.loss=duel attack.cheap_share=0.5",
            "attack.loss=pairwise_margin attack.low_cost_fraction=0.5",
        ),
        (
            "dataset.path=/a/attack.rate=1 attack.rate=0.1",
            "dataset.path=/a/attack.rate=1 attack.learning_rate=0.1",
        ),
        (
            "defense.then=['sap', {'name': 'jpeg,quality': 50}] task=audit",
            "defense.then=[sap,{name:jpeg,quality:50}] task=audit",
        ),
        ("defense.then=[jpeg,sap]", "defense.then=[jpeg,sap]"),
    ],
)
def test_migrate_overrides_matches_current_format(stored, expected):
    assert migrate_overrides(stored) == expected
    assert migrate_overrides(expected) == expected


@pytest.mark.parametrize(
    ("defense", "stored", "expected"),
    [
        ("tv", "", "defense.solver=converged"),
        ("tv", "defense.keep=0.9 attack.steps=3", "defense.keep=0.9 defense.solver=converged attack.steps=3"),
        ("randomization", "backend=jax", "defense.pad_value=0.0 backend=jax"),
        (
            "jpeg",
            "defense.then=[{name:tv,keep:0.9},sap,randomization]",
            "defense.then=[{name:tv,keep:0.9,solver:converged},sap,{name:randomization,pad_value:0.0}]",
        ),
    ],
)
def test_migrate_description_names_former_defaults(defense, stored, expected):
    description = {"dataset": "mnist", "defense": defense, "overrides": stored}
    assert migrate_description(description) == description | {"overrides": expected}
    assert migrate_description(add_defaults_version(description)) == description


def test_verify_accepts_summary_that_omits_former_default(cli):
    (directory,) = STORED_DIRECTORY.glob("tv-*")
    shutil.copytree(directory, cli.out / directory.name)
    table = summarize_runs(cli.out)
    former_overrides = read_predictions(directory / "results.h5").metadata["run"]["overrides"]
    assert "defense.solver=converged" in table.at[0, "overrides"]
    write_table(table.assign(overrides=former_overrides), cli.out / "summary")
    assert verify_tables(cli.out) == []
    write_table(table.assign(overrides="defense.keep=0.1"), cli.out / "summary")
    assert "overrides is defense.keep=0.1" in verify_tables(cli.out)[0]


def test_migrate_config_rejects_newer_version():
    with pytest.raises(ConfigError, match="Upgrade"):
        migrate_config(read_stored_config("lid") | {"config_version": CONFIG_VERSION + 1})


@pytest.mark.parametrize("replacement", [{"attack": None}, {"seed": "x"}, {"train": {"unknown": 1}}])
def test_restore_run_config_rejects_malformed_file(replacement, current_config):
    with pytest.raises(ConfigError, match=r"malformed|seed=x"):
        restore_run_config(read_stored_config("lid") | replacement, current_config)


def test_restore_run_config_ignores_stored_import_paths(current_config):
    stored = read_stored_config("sap")
    stored["defense"] |= {"_target_": "other.Class", "then": [{"name": "jpeg", "_target_": "other.Class"}]}
    config = restore_run_config(stored, current_config)
    assert [defense.option.target for defense in config.defenses] == [
        "unmask.defenses.StochasticActivationPruning",
        "unmask.defenses.JpegCompression",
    ]


def test_restore_run_config_uses_only_python_files_that_command_names(current_config, tmp_path):
    stored = read_stored_config("sap")
    stored["defense"]["then"] = [{"name": "custom", "path": "/stored/theirs.py:purify"}]
    with pytest.raises(ConfigError, match=r"defense=custom defense\.path="):
        restore_run_config(stored, current_config)
    reference = f"{tmp_path.resolve() / 'mine.py'}:purify"
    command_config = load_run_config(["defense=custom", f"defense.path='{reference}'"])
    assert restore_run_config(stored, command_config).defenses[1].path == reference


def test_restore_run_config_rejects_link_to_python_file(current_config, tmp_path):
    (tmp_path / "model.keras").symlink_to(tmp_path / "theirs.py:build")
    stored = read_stored_config("sap") | {"model": {"name": "keras", "path": str(tmp_path / "model.keras")}}
    with pytest.raises(ConfigError, match="only if the command names it"):
        restore_run_config(stored, current_config)


def test_summary_replaces_old_run_with_new_run_of_same_configuration(cli):
    (old_directory,) = STORED_DIRECTORY.glob("none-pgd-*")
    shutil.copytree(old_directory, cli.out / old_directory.name)
    stored = read_stored_config(old_directory.name)
    assert (stored["attack"]["loss"], stored["attack"]["cheap_share"]) == ("duel", 0.5)
    cli.call(
        "dataset=mnist",
        "attack=pgd",
        "attack.steps=3",
        "attack.loss=pairwise_margin",
        "attack.low_cost_fraction=0.5",
        f"epsilon={stored['epsilon']}",
        f"targeted={stored['targeted']}",
        f"n={stored['n']}",
    )
    assert cli.get_run_directory().name != old_directory.name
