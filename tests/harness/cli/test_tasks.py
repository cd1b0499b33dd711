"""Evaluations and audits of the built-in defenses and of users' files, through the command line."""

import json

import keras
import numpy as np
import pytest
from PIL import Image

from support.models import LinearClassifier, load_builtin_model
from unmask.attacks import AdaptiveAttack
from unmask.harness.config.registry import list_options
from unmask.models.weights import BUILTIN_WEIGHTS_DIRECTORY, Checkpoint

MNIST = "dataset=mnist epsilon=0.4"
LOW_ACCURACY = (0, 0.34)
# The overrides that make a defense cheap, its minimum clean accuracy, and the range of its robust accuracy.
DEFENSE_CASES = {
    "none": (MNIST, 0.9, (0, 0)),
    "bit_depth": (MNIST, 0.9, (0, 0)),
    "cascade": ("epsilon=8/255", 0.6, LOW_ACCURACY),
    "crop": (f"{MNIST} defense.passes=2", 0.4, LOW_ACCURACY),
    "defense_gan": ("norm=linf epsilon=0.8 defense.steps=20 defense.restarts=2", 0.6, (0, 0.5)),
    "jpeg": (MNIST, 0.9, (0, 0)),
    "lid": ("", 0.6, LOW_ACCURACY),
    "madry": ("dataset=mnist", 0.9, (0.6, 1)),
    "pixeldefend": ("epsilon=16/255 n=3 attack.steps=5", 0.6, LOW_ACCURACY),
    "quilting": (MNIST, 0.4, LOW_ACCURACY),
    "randomization": (MNIST, 0.8, LOW_ACCURACY),
    "rotation": ("dataset=mnist epsilon=0.5", 0.6, LOW_ACCURACY),
    "sap": (MNIST, 0.9, (0, 0.1)),
    "thermometer": ("", 0.6, (0, 0)),
    "thermometer_adv": ("", 0.5, (0.2, 0.8)),
    "tv": ("dataset=mnist epsilon=0.5", 0.6, LOW_ACCURACY),
}
SHORT_RUN = ("n=6", "attack.steps=8", "attack.low_cost_fraction=0", "attack.draws=1")
SHORT_BPDA = ("attack=bpda", *SHORT_RUN)

TORCH_MODEL_SOURCE = """
import numpy as np
import torch
from models import KERNEL


class MaskedNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout()
        self.kernel = torch.nn.Parameter(torch.tensor(KERNEL))

    def forward(self, x):
        x = torch.from_numpy(np.round(x.detach().numpy() * 2000) / 2000)
        x = torch.nn.functional.relu(x.permute(0, 2, 3, 1).contiguous(), inplace=True)
        return torch.softmax(1e4 * self.dropout(x.view(len(x), -1) - 0.5) @ self.kernel, 1)


def build():
    return MaskedNetwork()
"""


@pytest.mark.fast_cases("none", "jpeg", "lid", "madry", "quilting", "randomization", "sap", "thermometer")
@pytest.mark.parametrize("defense", sorted(set(list_options("defense")) - {"custom"}))
def test_evaluate_task_gives_expected_accuracies_for_defense(cli, defense):
    overrides, min_clean_accuracy, (min_robust_accuracy, max_robust_accuracy) = DEFENSE_CASES[defense]
    cli.call(f"defense={defense}", *SHORT_BPDA, *overrides.split())
    (row,) = cli.read_summary().to_dict("records")
    assert row["clean_accuracy"] >= min_clean_accuracy
    assert min_robust_accuracy <= row["robust_accuracy"] <= max_robust_accuracy


@pytest.mark.slow
def test_evaluate_task_applies_every_chained_defense(cli):
    cli.call("defense=bit_depth", "defense.then=[jpeg,sap]", "dataset=mnist", *SHORT_BPDA)
    (row,) = cli.read_summary().to_dict("records")
    assert row["overrides"].startswith("defense.then=[jpeg,sap] ")
    assert row["epsilon"] == 0.3
    assert row["robust_accuracy"] < 0.3 < 0.8 < row["clean_accuracy"]


def test_audit_task_writes_and_prints_findings(cli):
    output = cli.call("task=audit", "defense=bit_depth", "dataset=mnist", "n=4")
    report = json.loads((cli.get_run_directory() / "audit.json").read_text())
    assert (report["masked"], report["kinds"], report["robust_accuracy"]) == (True, ["shattered"], 0)
    assert report["naive_accuracy"] > 0.5
    assert len(report["checks"]) == 5
    assert "BitDepthReduction" in output


def test_evaluate_task_reruns_user_code_that_reads_other_files(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "def scale(x): return x * float(Path(__file__).with_name('gain').read_text())\n"
    )

    def measure_accuracy(gain):
        (tmp_path / "gain").write_text(str(gain))
        reference = f"{tmp_path / 'mine.py'}:scale"
        cli.call("dataset=mnist", "n=8", "attack=none", "defense=custom", f"defense.path={reference}")
        return cli.read_summary()["clean_accuracy"].item()

    assert measure_accuracy(gain=1) == 1
    assert measure_accuracy(gain=0) <= 0.25


@pytest.mark.fast_cases("eot_pgd")
@pytest.mark.parametrize("attack", ["eot_pgd", "bpda"])
def test_evaluate_task_applies_builtin_defense_to_saved_keras_model(cli, tmp_path, attack):
    load_builtin_model("mnist-compact-plain").save(tmp_path / "mine.keras")
    path = (tmp_path / "mine.keras").rename(tmp_path / "MINE.KERAS")
    cli.call(
        "dataset=mnist", "model=keras", f"model.path={path}", "defense=sap", f"attack={attack}", *SHORT_RUN
    )
    (row,) = cli.read_summary().to_dict("records")
    assert row["robust_accuracy"] < 0.1 < 0.9 < row["clean_accuracy"]


def test_evaluate_task_rejects_saved_keras_model_that_contains_code(cli, tmp_path):
    LinearClassifier().to_keras(keras.layers.Lambda(lambda x: x)).save(tmp_path / "mine.keras")
    assert "file.py:function" in cli.expect_error("model=keras", f"model.path={tmp_path / 'mine.keras'}")


@pytest.mark.slow
def test_audit_task_repairs_torch_model_that_imports_its_own_models_module(cli, tmp_path):
    pytest.importorskip("torch")
    epsilon = 0.008
    linear = LinearClassifier()
    x, labels = linear.sample_examples(20)
    relative_distances = linear.compute_min_distance(x, labels, "linf") / epsilon
    (tmp_path / "models.py").write_text(f"KERNEL = {linear.kernel.tolist()}")
    (tmp_path / "network.py").write_text(TORCH_MODEL_SOURCE)
    np.savez(tmp_path / "set.npz", x=x.transpose(0, 3, 1, 2), y=labels)
    output = cli.run_in_subprocess(
        "task=audit",
        "model=torch",
        "model.path=network.py:build",
        "dataset=npz",
        "dataset.path=set.npz",
        f"epsilon={epsilon}",
        "attack.effort=0.1",
        cwd=tmp_path,
    )
    assert "The gradients are masked" in output
    robust_accuracy = cli.read_summary()["robust_accuracy"].item()
    assert (relative_distances > 1.1).mean() <= robust_accuracy <= (relative_distances > 0.9).mean()


def test_evaluate_task_names_weights_and_warns_about_unused_trained_ones(cli):
    job = ("dataset=mnist", "attack=none", "n=8")
    assert "Weights: mnist-compact-plain (built-in)" in cli.call(*job)
    arrays = Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, "mnist-compact-plain").read()
    trained = Checkpoint(cli.data / "weights", "mnist-compact-plain")
    trained.write({name: np.zeros_like(array) for name, array in arrays.items()}, {})
    assert f"add weights_dir={trained.directory}" in cli.call(*job)
    assert cli.read_summary()["clean_accuracy"].item() == 1

    output = cli.call(*job, f"weights_dir={trained.directory}")
    assert f"Weights: {trained.path}" in output
    assert "built-in weights" not in output
    assert cli.read_summary()["clean_accuracy"].min() <= 0.25


def test_evaluate_task_exit_status_follows_fail_below(cli):
    job = ("dataset=mnist", "attack=pgd", "attack.steps=8", "n=4")
    cli.call(*job, "epsilon=0", "fail_below=1")
    output = cli.call("-m", *job, "epsilon=0.5,0", "fail_below=0.3", status=4)
    assert output.count("lower than fail_below=0.3") == 1


def test_evaluate_task_exits_with_3_for_inconclusive_run(cli, monkeypatch):
    def mark_unverified(_, context):
        context.assessment.is_unverified = np.ones(len(context.shard.x), bool)
        context.assessment.reason = "No gradient works."

    monkeypatch.setattr(AdaptiveAttack, "run", mark_unverified)
    assert "No gradient works." in cli.call("dataset=mnist", "n=2", status=3)
    assert "reused" in cli.call("dataset=mnist", "n=2", "fail_below=0", status=3)


def test_export_and_compare_tasks_read_stored_runs(cli, digits, tmp_path):
    cli.call("-m", "dataset=mnist", "attack=pgd", "attack.steps=8", "n=6", "epsilon=0,0.5", "quantize=true")
    clean_run, attacked_run = cli.read_summary().sort_values("epsilon")["run"]
    # All six images are discordant, so the exact two-sided p-value is 2 / 2**6.
    assert "p = 0.031" in cli.call("task=compare")
    output = cli.call(
        "task=compare", f"compare.first={attacked_run}", f"compare.second={cli.out / clean_run}"
    )
    assert "Difference: -100.0" in output
    assert clean_run in cli.expect_error("task=export", f"export.run={clean_run[:-1]}")

    cli.call("task=export")
    assert len(list(cli.out.glob("export/*/*.png"))) == 12
    cli.call("task=export", f"export.run={clean_run}", f"export.path={tmp_path / 'images'}")
    exported = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "images").glob("*.png"))]
    np.testing.assert_array_equal(exported, digits.pixels[:6, ..., 0])
