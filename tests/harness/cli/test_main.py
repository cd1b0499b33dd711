import json
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import h5py
import numpy as np
import pytest
import yaml

from unmask.harness.cli import console
from unmask.harness.config.registry import list_options, load_option
from unmask.harness.storage import records

FAST_JOB = ("dataset=mnist", "attack=none", "n=2")
BACKEND_MODULES = {"keras", "tensorflow", "jax", "torch"}


def test_main_writes_documented_files_for_readme_command(cli, cifar):
    output = cli.run_in_subprocess("defense=sap", "attack=eot_pgd", "n=4")
    assert "on cpu" in output or "GPU" in output
    assert len(output.splitlines()) < 12, "a back end is logging"
    (row,) = cli.read_summary().to_dict("records")
    assert (row["dataset"], row["norm"], row["n"], row["overrides"]) == ("cifar10", "linf", 4, "")
    assert row["epsilon"] == pytest.approx(8 / 255)
    assert row["clean_accuracy"] > 0.7
    assert row["robust_low"] <= row["robust_accuracy"] < 0.05 < row["robust_high"]
    with h5py.File(cli.get_run_directory() / "results.h5") as file:
        assert file["x_adv"].dtype == np.float32
        assert np.abs(file["x_adv"][:] - cifar[:4].to_float32()).max() == pytest.approx(8 / 255, abs=1e-6)
        assert file["adv_pred"].shape == file["clean_pred"].shape == (4, 10)
        assert (file["adv_pred"][:] == cifar.labels[:4, None]).mean() == row["robust_accuracy"]
        assert (file["target"][:] == -1).all()
    with h5py.File(cli.out / "summary.h5") as file:
        assert list(file) == list(row)
    stored_config = yaml.safe_load((cli.get_run_directory() / "config.yaml").read_text())
    assert {"data", "model", "code"} <= stored_config["hashes"].keys()


def test_main_falls_back_to_builtin_samples_without_data(cli):
    assert "sample images" in cli.call("dataset=mnist", "attack=none")
    assert cli.read_summary()["n"].item() == 20


def test_main_writes_one_summary_row_for_each_sweep_job(cli):
    cli.call("-m", "dataset=mnist", "n=8", "attack=pgd", "attack.steps=2,5", "epsilon=0,3/10")
    summary = cli.read_summary()
    assert len(summary) == 4
    assert set(summary["overrides"]) == {"attack.steps=2", "attack.steps=5"}
    for _, rows in summary.groupby("overrides"):
        unperturbed, perturbed = rows.to_dict("records")
        assert unperturbed["robust_accuracy"] == unperturbed["clean_accuracy"] > perturbed["robust_accuracy"]
    assert (cli.out / "plots" / "accuracy-1.png").exists()


def test_main_imports_no_backend_for_help_errors_or_reused_runs(cli):
    cli.call(*FAST_JOB)
    commands = [cli.build_argv(argv) for argv in (["--help"], ["--cfg"], ["defense=spa"], FAST_JOB)]
    code = (
        "import json, sys\n"
        "from unmask import Result, Threat, UnmaskError, audit, configure_process, evaluate\n"
        "from unmask.harness.cli.main import main\n"
        f"statuses = [main(argv) for argv in {commands!r}]\n"
        "print(json.dumps([statuses, list(sys.modules)]))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    statuses, module_names = json.loads(process.stdout.splitlines()[-1])
    assert statuses == [0, 0, 2, 0]
    assert not BACKEND_MODULES & set(module_names)


def test_main_prints_help_and_version(cli):
    help_text = cli.call("--help")
    assert all(name in help_text for name in (*list_options("defense"), *list_options("attack"), "--cfg"))
    assert re.search(r"^  sap +Stochastic activation pruning\.$", help_text, re.MULTILINE)
    assert all(
        load_option(group, name).description
        for group in ("defense", "attack")
        for name in list_options(group)
    )
    assert cli.call("--version").strip() == version("unmask")


def test_main_cfg_prints_resolved_settings_without_running(cli):
    first, second = yaml.safe_load_all(cli.call("defense=jpeg", "--cfg", "job", "dataset.size=64,32", "-m"))
    assert (first["dataset"]["name"], first["model"]["name"]) == ("nips17", "resnet18")
    assert (first["dataset"]["size"], second["dataset"]["size"]) == (64, 32)
    assert (first["norm"], first["epsilon"], first["n"], first["backend"]) == ("l2", 0.5543, 8, "tensorflow")
    assert not cli.out.exists()


def test_main_cfg_matches_stored_config(cli):
    printed_config = yaml.safe_load(cli.call("--cfg", *FAST_JOB))
    cli.call(*FAST_JOB)
    stored_config = yaml.safe_load((cli.get_run_directory() / "config.yaml").read_text())
    assert {key: stored_config[key] for key in printed_config} == printed_config


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("defense=spa", "sap"),
        ("--multi", "key=value"),
        ("attack=pgd attack.steps=0", "from 1"),
        ("attack=pgd attack.loss=marginal", "margin"),
        ("n=21", "cifar-10-binary.tar.gz"),
        ("dataset=mnist defense=cascade", "task=train defense=cascade dataset=mnist"),
        ("-m dataset=mnist defense=none,cascade", "task=train defense=cascade dataset=mnist"),
        ("scale=full", "task=train defense=none dataset=cifar10 scale=full"),
        ("defense=madry defense.then=[cascade]", "Keep one"),
        ("defense=madry model=resnet18", "its own classifier"),
        ("model=keras", "model.path"),
        ("defense=custom", "defense.path"),
        ("model=resnet18 model.repository=timm/missing", "pretrained/resnet18.safetensors"),
        ("dataset=imagenet", "n01440764"),
        ("defense=jpeg", "dev_dataset.csv"),
        ("dataset=mnist n=2 attack=ls_pga", "thermometer"),
        ("dataset=mnist n=2 attack=reparam", "defense_gan"),
        ("defense=thermometer defense.then=[jpeg]", "last stage"),
        ("-m backend=jax,tensorflow", "backend=jax"),
        ("workers=2", "hydra/launcher=ray"),
        ("hydra/launcher=ray", "Add -m"),
        ("-m hydra/launcher=rey", "ray"),
        ("-m hydra/launcher=ray task=report", "without one"),
        ("-m hydra/launcher=ray workers=2 reuse=false", "reuse=true"),
        ("task=verify", "no finished run"),
        ("task=export", "no finished run"),
        ("task=compare compare.first=a", "compare.second"),
        ("train.steps=5", "task=train"),
        ("experiment=table1 fail_below=0.5", "not an experiment"),
        ("hydra.run.dir=elsewhere", "out="),
        ("weights_dir=no/such/directory", "not a directory"),
    ],
)
def test_main_names_remedy_and_stores_nothing_for_invalid_job(cli, command, remedy):
    assert remedy in cli.expect_error(*command.split())
    assert not list(cli.out.glob("[!.]*"))


def test_main_rejects_n_above_dataset_size(cli, digits, tmp_path):
    np.savez(tmp_path / "set.npz", x=digits.pixels, y=digits.labels)
    assert "20 images" in cli.expect_error("dataset=npz", f"dataset.path={tmp_path / 'set.npz'}", "n=21")


def test_main_rejects_unwritable_output_directory(cli, tmp_path):
    (tmp_path / "file").touch()
    assert "out=" in cli.expect_error(f"out={tmp_path / 'file' / 'runs'}")


def test_main_accepts_paths_with_special_characters(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli.call(*FAST_JOB, "out=~/l'été [a=1], ${x} (2)")
    assert (tmp_path / "l'été [a=1], ${x} (2)" / "summary.csv").exists()


def test_main_logs_progress_when_output_is_piped(cli, monkeypatch):
    assert "% after" not in cli.call(*FAST_JOB)
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    assert "attacking: 100% after" in cli.call(*FAST_JOB, "reuse=false")


def test_main_removes_private_shards_on_sigterm(cli, monkeypatch):
    write_records = records.write_records

    def write_then_terminate(*arguments, **options):
        write_records(*arguments, **options)
        assert list(cli.out.glob("*/shards-*/*.h5"))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(records, "write_records", write_then_terminate)
    original_handler = signal.getsignal(signal.SIGTERM)
    assert "Interrupted" in cli.call(*FAST_JOB, "reuse=false", status=128 + signal.SIGTERM)
    assert not list(cli.out.rglob("*.h5"))
    assert signal.getsignal(signal.SIGTERM) == original_handler
