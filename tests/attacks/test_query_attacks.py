"""The attacks that see only a model's outputs, against the closed form of a linear model."""

import numpy as np
import pytest

from support.attacks import EPSILONS, assert_matches_closed_form, get_linear_target, run_attack
from unmask import Threat
from unmask.attacks import FiniteDifferenceAttack, GeoDA


@pytest.mark.parametrize("norm", EPSILONS)
def test_finite_difference_attack_is_optimal_for_many_classes(norm):
    assert_matches_closed_form(FiniteDifferenceAttack(steps=4), norm, class_count=5, tolerance=0.01)


@pytest.mark.fast_cases("l2")
@pytest.mark.parametrize("norm", EPSILONS)
def test_geoda_is_nearly_optimal(norm):
    attack = GeoDA(steps=3, queries=1200)
    assert_matches_closed_form(attack, norm, class_count=2, tolerance=0.15, image_count=24)


@pytest.mark.parametrize(
    "attack", [GeoDA(steps=4, queries=800), FiniteDifferenceAttack()], ids=["geoda", "fd"]
)
def test_query_attack_reaches_the_target(attack):
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(12)
    result = run_attack(target, x, labels, Threat("linf", 0.1, targeted=True), attack)
    np.testing.assert_array_equal(result.arrays["adv_pred"][:, 0], result.arrays["target"])
