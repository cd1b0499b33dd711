"""Results of the Python interface, through storage, the report and verification."""

import json
from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd
import pytest

from support.models import LinearClassifier
from unmask.attacks import PGD
from unmask.attacks.target_model import TargetModel
from unmask.core.errors import ConfigError, VerificationError
from unmask.core.threat import Threat
from unmask.data.dataset import ImageDataset
from unmask.harness.evaluation.audit_attacks import run_audit
from unmask.harness.evaluation.evaluation import Evaluation
from unmask.harness.storage.run_directory import compute_checksums
from unmask.harness.storage.saved_results import ResultSource, save_result, verify_saved_result

MODEL = LinearClassifier(2)
X, LABELS = MODEL.sample_examples(12)
DATASET = ImageDataset(X, LABELS.astype(np.int32), class_names=("<cat>", "dog"))
TARGET_MODEL = TargetModel(MODEL, batch_size=32, sample_images=X)
EPSILON = 0.005
REASON = "Supply a surrogate."


@dataclass
class UnverifiedAttack:
    """Stands for `auto` on a model that it cannot attack."""

    def run(self, context):
        context.assessment.is_unverified = np.ones(len(context.shard.x), bool)
        context.assessment.reason = REASON


def save_evaluation(directory, attack, *, run_shard=Evaluation.run):
    evaluation = Evaluation(TARGET_MODEL, attack, Threat("linf", EPSILON), DATASET, seed=3)
    source = ResultSource.from_evaluation(
        evaluation, model_name="../Linear", defense_name="none", attack_name="pgd"
    )
    return save_result(directory, run_shard(evaluation, slice(0, len(X))), source)


@pytest.fixture
def run_directory(cli):
    return save_evaluation(cli.out, PGD(steps=9))


def test_save_result_appears_in_summary_and_report(cli, run_directory):
    is_robust = MODEL.compute_min_distance(X, LABELS, "linf") > EPSILON
    assert run_directory.parent == cli.out
    assert cli.read_summary()["robust_accuracy"].item() == pytest.approx(is_robust.mean())
    class_accuracy = pd.read_csv(run_directory / "class_accuracy.csv").set_index("name")
    assert class_accuracy.at["dog", "robust_accuracy"] == pytest.approx(is_robust[LABELS == 1].mean())
    cli("task=report")
    page = (cli.out / "report.html").read_text(encoding="utf-8")
    assert page.count('alt="Adversarial image') == 4
    assert "&lt;cat&gt;" in page
    assert "the model ../Linear without a defense on 12 images" in page
    assert "pgd (steps=9," in page
    assert "unmask.verify" in cli("task=verify", status=1)


def test_save_result_keeps_one_row_for_each_distinct_result(cli, run_directory):
    assert save_evaluation(cli.out, PGD(steps=9)) == run_directory
    save_evaluation(cli.out, PGD(steps=1))
    assert len(cli.read_summary()) == 2
    with pytest.raises(ConfigError, match="contains 2 runs"):
        verify_saved_result(cli.out, MODEL, DATASET)
    assert verify_saved_result(run_directory, MODEL, DATASET) == []


def test_verify_saved_result_rejects_other_model_or_data(cli, run_directory):
    assert verify_saved_result(cli.out, MODEL, DATASET) == []
    with pytest.raises(VerificationError, match=r"predictions differ|targets"):
        verify_saved_result(cli.out, LinearClassifier(5), DATASET)
    for dataset in (ImageDataset(1 - X, LABELS), ImageDataset(X, 1 - LABELS), DATASET[:5]):
        with pytest.raises(VerificationError, match="images or labels differ"):
            verify_saved_result(cli.out, MODEL, dataset)


def test_verify_saved_result_detects_edited_example_and_summary(cli, run_directory):
    with h5py.File(run_directory / "results.h5", "r+") as file:
        file["x_adv"][0] = 1 - X[0]
    with pytest.raises(VerificationError, match=r"results\.h5 changed"):
        verify_saved_result(run_directory, MODEL, DATASET)
    (run_directory / "SHA256SUMS").write_text(compute_checksums(run_directory))
    with pytest.raises(VerificationError, match="outside the threat model"):
        verify_saved_result(run_directory, MODEL, DATASET)
    cli.read_summary().assign(robust_accuracy=0.99).to_csv(cli.out / "summary.csv", index=False)
    with pytest.raises(VerificationError, match=r"robust_accuracy is 0\.99"):
        verify_saved_result(run_directory, MODEL, DATASET)


def test_inconclusive_audit_has_no_robust_accuracy_in_any_output(cli):
    directory = save_evaluation(cli.out, UnverifiedAttack(), run_shard=run_audit)
    expected_bound = (MODEL.compute_min_distance(X, LABELS, "linf") > EPSILON).mean()
    row = cli.read_summary().iloc[0]
    assert row["status"] == "inconclusive"
    assert row[["robust_accuracy", "robust_low", "robust_high"]].isna().all()
    assert row["upper_bound"] == pytest.approx(expected_bound)
    report = json.loads((directory / "audit.json").read_text(), parse_constant=pytest.fail)
    assert (report["status"], report["robust_accuracy"]) == ("inconclusive", None)
    assert REASON in report["reason"]
    cli("task=report")
    for file_name in ("report.html", "summary.md", "summary.tex"):
        text = (cli.out / file_name).read_text(encoding="utf-8")
        assert f"inconclusive (at most {100 * expected_bound:.1f}" in text
        assert "nan%" not in text
    assert REASON in (cli.out / "report.html").read_text(encoding="utf-8").partition("<h2>")[0]
    assert verify_saved_result(directory, MODEL, DATASET) == []
    (directory / "audit.json").write_text(json.dumps(report | {"robust_accuracy": expected_bound}))
    (directory / "SHA256SUMS").write_text(compute_checksums(directory))
    with pytest.raises(VerificationError, match=r"in audit\.json, robust_accuracy"):
        verify_saved_result(directory, MODEL, DATASET)
