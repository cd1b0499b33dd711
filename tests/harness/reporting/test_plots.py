import numpy as np

from support.records import create_record
from unmask.harness.reporting.plots import compute_success_curve


def test_compute_success_curve_ends_at_attack_success_rate():
    record = create_record([0, 0, 1, 1, 0])
    record.arrays["steps"] = np.array([3, 8, 20, 20, 0])
    # An image that is already misclassified is no success of the attack.
    record.arrays["clean_pred"][4] = 1
    curve = compute_success_curve(record.arrays)
    assert dict(zip(*curve, strict=True)) == {1: 0, 3: 0.25, 8: 0.5, 20: 0.5}
    assert curve.success_rates[-1] == record.compute_metrics()["attack_success_rate"]


def test_compute_success_curve_is_none_without_correct_images():
    record = create_record([0])
    assert compute_success_curve(record.arrays | {"steps": np.array([5]), "label": np.array([7])}) is None
