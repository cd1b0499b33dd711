import numpy as np
import pytest

from unmask.harness.config.paper_result import Denominator
from unmask.harness.experiments.table1_columns import (
    RowRun,
    combine_worst_case,
    compute_measured_columns,
    derive_verdict,
)
from unmask.harness.experiments.table1_jobs import Role
from unmask.harness.storage.records import EvaluationRecord
from unmask.harness.storage.runner import CompletedRun


def create_record(*, predictions, ranks, clean_predictions=0, target=-1):
    """Every label is 0. `predictions` has shape (N,) or (N, samples)."""
    predictions = np.array(predictions).reshape(len(predictions), -1)
    arrays = {
        "label": np.zeros(len(predictions)),
        "target": np.full(len(predictions), target),
        "clean_pred": np.zeros_like(predictions) + np.reshape(clean_predictions, (-1, 1)),
        "adv_pred": predictions,
        "rank": np.array(ranks),
    }
    return EvaluationRecord(arrays, {}, {"detects": False})


@pytest.fixture
def create_run(tmp_path):
    """Runs on four images, of which the last is misclassified without an attack."""
    (tmp_path / "config.yaml").write_text("hashes: {code: abc}")

    def create(role, predictions, *, epsilon=0.2, overrides="", target=-1):
        ranks = -np.reshape(predictions, (4, -1)).mean(axis=1)
        record = create_record(
            predictions=predictions, ranks=ranks, clean_predictions=[0, 0, 0, 1], target=target
        )
        record.metadata["run"] = {
            **dict.fromkeys(["dataset", "model", "defense", "norm", "scale", "seed"], "same"),
            "attack": role.value,
            "epsilon": epsilon,
            "targeted": target >= 0,
            "n": 4,
            "overrides": overrides,
        }
        return RowRun.from_run(role, CompletedRun(tmp_path, record, []))

    return create


@pytest.mark.parametrize(("second_ranks", "expected_accuracy"), [([1, 1], 0.5), ([1, -1], 0), ([-1, 1], 1)])
def test_combine_worst_case_selects_by_rank_not_by_prediction(second_ranks, expected_accuracy):
    records = [
        create_record(predictions=[1, 0], ranks=[0, 0]),
        create_record(predictions=[0, 1], ranks=second_ranks),
    ]
    assert combine_worst_case(records).compute_metrics()["robust_accuracy"] == expected_accuracy


@pytest.mark.parametrize(
    ("other_predictions", "expected_status"), [([0, 1], "inconclusive"), ([1, 0], "conclusive")]
)
def test_combine_worst_case_is_conclusive_if_another_attack_breaks_unverified_image(
    other_predictions, expected_status
):
    other = create_record(predictions=other_predictions, ranks=-np.array(other_predictions))
    other.arrays["unverified"] = np.zeros(2, bool)
    auto = create_record(predictions=[0, 0], ranks=[0, 0])
    auto.arrays["unverified"] = np.array([True, False])
    auto.metadata["assessed"] = True
    metrics = combine_worst_case([other, auto]).compute_metrics()
    assert metrics["status"] == expected_status
    assert metrics["upper_bound"] == 0.5
    assert np.isnan(metrics["robust_accuracy"]) == (expected_status == "inconclusive")


@pytest.mark.parametrize(
    ("conditions", "expected_accuracy", "expected_matched_accuracy"),
    [
        ({"overrides": "attack.steps=3"}, 1 / 4, 1 / 4),
        ({"epsilon": 0.1}, 1 / 4, 2 / 4),
        ({"epsilon": 0.3}, 2 / 4, 1 / 4),
        ({"overrides": "defense.passes=100"}, 2 / 4, 2 / 4),
    ],
)
def test_compute_measured_columns_combines_only_runs_that_threat_model_allows(
    create_run, conditions, expected_accuracy, expected_matched_accuracy
):
    runs = [create_run(Role.PAPER, [1, 0, 0, 1]), create_run(Role.AUTHORS, [0, 1, 0, 1], **conditions)]
    columns = compute_measured_columns(runs, denominator=Denominator.ALL, paper_accuracy=0.0)
    assert columns["robust_accuracy"] == expected_accuracy
    assert columns["matched_accuracy"] == expected_matched_accuracy


def test_compute_measured_columns_uses_strongest_attack_and_denominator_of_authors(create_run):
    runs = [
        create_run(Role.PAPER, [1, 1, 0, 1]),
        create_run(Role.AUTHORS, [0, 0, 0, 1]),
        create_run(Role.AUTHORS, [1, 0, 0, 1], overrides="attack.steps=3"),
        create_run(Role.TARGETED, [[2, 2], [2, 1], [0, 0], [2, 2]], target=2),
    ]
    columns = compute_measured_columns(runs, denominator=Denominator.CORRECT, paper_accuracy=0.0)
    assert columns["authors_attack_results"] == "authors: 100.0%; authors attack.steps=3: 66.7%"
    expected = {
        "robust_accuracy": 1 / 4,
        "authors_attack_accuracy": 2 / 3,
        "contrast": 1 / 3,
        "targeted_n": 3,
        "targeted_success_rate": 1 / 3,
        "targeted_sample_success_rate": 3 / 6,
    }
    assert {column: columns[column] for column in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("interval", "paper_accuracy", "expected"),
    [
        ((0.002, 0.01), 0.0, "reproduced"),
        ((0.02, 0.28), 0.0, "not reproduced"),
        ((0.0, 0.004), 0.05, "stronger than the paper"),
        ((0.10, 0.147), 0.15, "reproduced"),
    ],
)
def test_derive_verdict_compares_interval_with_rounded_result(interval, paper_accuracy, expected):
    metrics = {"robust_low": interval[0], "robust_high": interval[1], "status": "conclusive"}
    assert derive_verdict(metrics, paper_accuracy) == expected
    assert derive_verdict(metrics | {"status": "inconclusive"}, paper_accuracy) == "inconclusive"
