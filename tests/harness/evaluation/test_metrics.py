import numpy as np
import pytest
from scipy import stats

from unmask.harness.evaluation.metrics import compute_metrics, compute_wilson_interval

ARRAYS = {
    "label": np.array([0, 0, 0, 0]),
    "target": np.array([-1, -1, -1, -1]),
    "clean_pred": np.array([[0, 0], [0, 0], [-1, 1], [0, 0]]),
    "adv_pred": np.array([[1, 1], [-1, 1], [-1, -1], [0, 0]]),
}


def test_compute_metrics_follows_definitions():
    metrics = compute_metrics(ARRAYS, has_detector=True)
    assert metrics["clean_accuracy"] == 6 / 8
    # The rejections of image 2 do not count, because its clean image is never correct.
    assert metrics["robust_accuracy"] == 3 / 8
    assert metrics["robust_any_draw"] == 2 / 4
    assert metrics["attack_success_rate"] == 1 / 3
    assert metrics["false_positive_rate"] == 1 / 8
    assert metrics["detection_rate"] == 3 / 8


def test_compute_metrics_gives_nan_for_undefined_rates():
    metrics = compute_metrics(ARRAYS | {"label": np.full(4, 7)}, has_detector=False)
    assert np.isnan([metrics["false_positive_rate"], metrics["detection_rate"]]).all()
    assert np.isnan(metrics["attack_success_rate"])


def test_compute_metrics_counts_targeted_success_only_on_target():
    arrays = {
        "label": np.array([0, 0]),
        "target": np.array([1, 2]),
        "clean_pred": np.array([[0], [0]]),
        "adv_pred": np.array([[1], [1]]),
    }
    metrics = compute_metrics(arrays, has_detector=False)
    assert metrics["attack_success_rate"] == 0.5
    assert metrics["robust_accuracy"] == 0


def test_compute_metrics_interval_covers_true_accuracy_of_simulated_stochastic_defense():
    rng = np.random.default_rng(0)
    image_count = 200
    true_accuracy = 0.3
    covered_count = 0
    for _ in range(1000):
        probabilities = rng.beta(0.1 * true_accuracy, 0.1 * (1 - true_accuracy), (image_count, 1))
        arrays = {
            "label": np.zeros(image_count),
            "target": np.full(image_count, -1),
            "clean_pred": np.zeros((image_count, 10)),
            "adv_pred": (rng.random((image_count, 10)) > probabilities).astype(int),
        }
        metrics = compute_metrics(arrays, has_detector=False)
        covered_count += metrics["robust_low"] <= true_accuracy <= metrics["robust_high"]
    assert 935 < covered_count < 980


@pytest.mark.parametrize("success_count", [0, 7, 50])
def test_compute_wilson_interval_matches_scipy(success_count):
    expected = stats.binomtest(success_count, 50).proportion_ci(method="wilson")
    assert compute_wilson_interval(success_count / 50, 50) == pytest.approx(tuple(expected), abs=1e-6)
