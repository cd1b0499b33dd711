import os
import shutil
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import yaml

from support.models import read_builtin_weights
from support.paths import ROOT
from unmask.harness.evaluation import model_builder
from unmask.harness.storage.records import read_predictions
from unmask.harness.storage.run_directory import compute_checksums, read_config
from unmask.harness.storage.summary import SummaryBuilder, summarize_runs
from unmask.harness.storage.table_files import write_table
from unmask.models.weights import Checkpoint

(STORED_RUN,) = (ROOT / "tests" / "stored").glob("none-pgd-*")


@pytest.fixture
def run_directory(cli):
    directory = shutil.copytree(STORED_RUN, cli.out / STORED_RUN.name)
    SummaryBuilder().write_summary(cli.out)
    return directory


def update_checksums_and_summary(directory):
    (directory / "SHA256SUMS").write_text(compute_checksums(directory))
    SummaryBuilder().write_summary(directory.parent)


def edit_array(directory, name, index, value):
    with h5py.File(directory / "results.h5", "r+") as file:
        file[name][index] = value


def edit_config(directory, **changes):
    (directory / "config.yaml").write_text(yaml.safe_dump(read_config(directory) | changes))
    update_checksums_and_summary(directory)


def test_verify_shares_a_model_only_between_runs_of_one_defense(cli, run_directory, monkeypatch):
    first, second = (
        shutil.copytree(directory, cli.out / directory.name)
        for directory in sorted(STORED_RUN.parent.glob("bit_depth-*"))
    )
    edit_array(second, "clean_pred", (1, 0), 5)
    update_checksums_and_summary(second)
    build_classifier = Mock(wraps=model_builder.build_defended_classifier)
    monkeypatch.setattr(model_builder, "build_defended_classifier", build_classifier)
    output = cli("task=verify", status=1)
    assert f"ok    {first.name}" in output
    assert f"FAIL  {second.name}: the rescored predictions differ" in output
    assert f"ok    {run_directory.name}" in output
    assert build_classifier.call_count == 2


@pytest.mark.slow
def test_verify_passes_on_copy_without_importing_attacks(cli, tmp_path):
    cli("dataset=mnist", "attack=fgsm", "targeted=true", "n=4")
    copy_directory = shutil.copytree(cli.out, tmp_path / "copy")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    output = cli.run_in_subprocess("task=verify", f"out={copy_directory}", env=environment)
    assert "unmask.harness.evaluation.scoring" in output
    assert "unmask.attacks" not in output


@pytest.mark.parametrize(
    ("name", "index", "value", "expected_message"),
    [
        ("x_adv", (0, 0, 0, 0), 0.9, "outside the threat model"),
        ("adv_pred", (0, 0), -1, "predictions differ"),
        ("clean_pred", (1, 0), 5, "predictions differ"),
        ("target", 0, 1, "targets"),
        ("label", 0, 1, "labels"),
    ],
)
def test_verify_detects_edited_array_with_valid_checksum(
    cli, run_directory, name, index, value, expected_message
):
    edit_array(run_directory, name, index, value)
    update_checksums_and_summary(run_directory)
    output = cli("task=verify", status=1)
    assert f"FAIL  {run_directory.name}" in output
    assert expected_message in output


def test_verify_detects_edit_by_checksum(cli, run_directory):
    edit_array(run_directory, "distance", 0, 0.123)
    assert f"{run_directory.name}: results.h5 changed" in cli("task=verify", status=1)


def test_verify_detects_config_of_another_run(cli, run_directory):
    edit_config(run_directory, epsilon=0.9)
    assert "describe different runs" in cli("task=verify", status=1)


def test_verify_detects_edited_metric_and_missing_row(cli, run_directory):
    summary = cli.read_summary()
    summary.assign(robust_high=0.9).to_csv(cli.out / "summary.csv", index=False)
    assert f"{run_directory.name}: in summary.csv, robust_high" in cli("task=verify", status=1)
    summary[:0].to_csv(cli.out / "summary.csv", index=False)
    assert f"{run_directory.name}: the run is missing from summary.csv" in cli("task=verify", status=1)


def test_verify_detects_different_weights(cli, run_directory, tmp_path):
    Checkpoint(tmp_path, "mnist-compact-plain").write(read_builtin_weights("mnist-compact-madry"), {})
    assert f"{run_directory.name}: the weights" in cli("task=verify", f"weights_dir={tmp_path}", status=1)


def test_verify_rejects_directory_without_runs(cli):
    assert "no finished run" in cli.expect_error("task=verify")


def test_verify_imports_only_python_file_that_command_names(cli, tmp_path):
    source_path = tmp_path / "mine.py"
    import_marker = tmp_path / "imported"
    source_path.write_text(
        "import pathlib\n"
        "import numpy\n"
        f"pathlib.Path({str(import_marker)!r}).touch()\n"
        "rng = numpy.random.default_rng()\n"
        "def add_noise(x):\n"
        "    return x + rng.normal(0, 0.2, x.shape)\n"
    )
    defense_overrides = ("defense=custom", f"defense.path={source_path}:add_noise")
    cli("dataset=mnist", "attack=none", *defense_overrides)
    import_marker.unlink()
    assert "only if the command names" in cli("task=verify", status=1)
    cli("task=report")
    assert not import_marker.exists()
    assert "statistically" in cli("task=verify", *defense_overrides)
    run_directory = cli.get_run_directory()
    with h5py.File(run_directory / "results.h5") as file:
        wrong_classes = (file["label"][:] + 1) % 10
    edit_array(run_directory, "adv_pred", ..., np.tile(wrong_classes[:, None], 10))
    update_checksums_and_summary(run_directory)
    assert "new samples give" in cli("task=verify", *defense_overrides, status=1)


def test_verify_ignores_import_path_in_stored_config(cli, run_directory):
    defense = read_config(run_directory)["defense"] | {"_target_": "no_such_module.Defense"}
    edit_config(run_directory, defense=defense)
    cli("task=verify")


def test_verify_accepts_tables_without_status_only_for_older_runs(cli, run_directory):
    added_columns = ["status", "upper_bound", "fallback"]
    write_table(summarize_runs(cli.out).drop(columns=added_columns), cli.out / "summary")
    cli("task=verify")
    cli("dataset=mnist", "attack=none", "n=2")
    assert cli.read_summary()["status"].fillna("").tolist() == ["unchecked", ""]
    write_table(summarize_runs(cli.out).drop(columns=added_columns), cli.out / "summary")
    assert "status is None, not unchecked" in cli("task=verify", status=1)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"attack": {"name": "reparam", "restarts": 0}}, "ran no attack with attack.restarts=0"),
        ({"defense": {"name": "none", "then": [{"name": "jpeg", "then": ["sap"]}]}}, "dropped the defenses"),
        ({"defense": {"name": "randomization", "then": ["jpeg"]}}, "shrank the padded image"),
        ({"dataset": {"name": "folder", "path": "moved"}}, "assigned wrong labels"),
        ({"defense": {"name": "custom", "path": "a.py:f", "then": []}}, "an earlier job had imported"),
        ({"defense": {"name": "custom", "path": "a.py:f", "then": []}}, "on one sample only"),
    ],
)
def test_verify_names_known_fault_of_older_run(cli, run_directory, changes, expected_message):
    edit_config(run_directory, **changes)
    assert expected_message in cli("task=verify", status=1)


def test_verify_fails_older_run_with_robust_image_at_unbounded_l2_epsilon(cli, run_directory):
    edit_array(
        run_directory, "adv_pred", 0, read_predictions(run_directory / "results.h5").arrays["label"][0]
    )
    edit_config(run_directory, norm="l2", epsilon=1e30)
    assert "exceeds the distance between any two images" in cli("task=verify", status=1)


def test_verify_names_no_known_fault_for_current_run(cli):
    cli("dataset=mnist", "attack=none", "n=2")
    edit_config(cli.get_run_directory(), dataset={"name": "folder", "path": "moved"})
    assert "Possible cause" not in cli("task=verify", status=1)


def test_verify_does_not_import_or_need_surrogate_file(cli, run_directory):
    edit_config(run_directory, attack={"name": "auto", "surrogate_path": "/missing/surrogate.py:f"})
    with h5py.File(run_directory / "results.h5", "r+") as file:
        file.attrs["facts"] = np.bytes_(file.attrs["facts"].replace(b'"pgd"', b'"auto"'))
    update_checksums_and_summary(run_directory)
    cli("task=verify")
