import numpy as np

from unmask.harness.evaluation.curve_metrics import compute_min_distances
from unmask.harness.storage.records import EvaluationRecord


def create_stochastic_record(*, unverified=(False, False)):
    """Two images of class 0 with four samples. The first has two intermediate examples, the second none."""
    arrays = {
        "label": np.zeros(2, int),
        "target": np.full(2, -1),
        "clean_pred": np.zeros((2, 4), int),
        "adv_pred": np.array([[1, 1, 1, 1], [1, 1, 1, 1]]),
        "distance": np.float32([0.3, 0.4]),
        "intermediate_pred": np.array([[[1, 0, 0, 0], [1, 1, 1, 0]], [[0, 0, 0, 0], [0, 0, 0, 0]]]),
        "intermediate_distance": np.float32([[0.1, 0.2], [0, 0]]),
        "unverified": np.array(unverified),
    }
    arrays["min_distance"] = compute_min_distances(arrays)
    metadata = {"detects": False, "assessed": True, "reason": "", "max_epsilon": 0.5}
    return EvaluationRecord(arrays, {}, metadata)


def test_curve_averages_the_samples_of_the_farthest_example_within_each_radius():
    record = create_stochastic_record()
    np.testing.assert_array_equal(record.arrays["min_distance"], np.float32([0.2, 0.4]))
    accuracies = [record.compute_metrics(radius)["robust_accuracy"] for radius in (0.099, 0.1, 0.2, 0.3, 0.4)]
    assert accuracies == [1, 7 / 8, 5 / 8, 4 / 8, 0]


def test_curve_is_inconclusive_if_an_unverified_image_is_robust_at_a_smaller_radius():
    record = create_stochastic_record(unverified=(True, False))
    curve = record.compute_curve()
    assert record.get_status() == "inconclusive"
    assert curve["robust_accuracy"].isna().all()
    assert list(curve["upper_bound"].iloc[[0, -1]]) == [1, 0]
    assert np.isnan(record.compute_median_distance())
