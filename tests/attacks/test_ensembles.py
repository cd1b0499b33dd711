"""The success checks on a defense that averages many passes."""

import numpy as np
import pytest

from support.attacks import FixedCandidatesAttack, run_attack
from support.models import LinearClassifier, TrustedGaussianNoise
from unmask import Threat
from unmask.attacks import PGD
from unmask.attacks.target_model import TargetModel
from unmask.core.classifier import SoftmaxAveragingClassifier

NOISE = 0.01
PASS_COUNT = 25
ENSEMBLE_NOISE = NOISE / PASS_COUNT**0.5
IMAGE_COUNT = 16
MODEL = LinearClassifier(2)


@pytest.fixture(scope="module")
def target():
    ensemble = SoftmaxAveragingClassifier(TrustedGaussianNoise(NOISE).wrap(MODEL), PASS_COUNT)
    target = TargetModel(ensemble, batch_size=1024)
    target.get_class_count(MODEL.sample_examples(1)[0])
    return target


@pytest.fixture
def examples(target):
    target.predictor.clear_cache()
    x, labels = MODEL.sample_examples(IMAGE_COUNT)
    return MODEL.move_past_boundary(x, labels, distance=-10 * NOISE), labels


def count_samples_per_image(result):
    return result.record.totals["forward_calls"] / PASS_COUNT / IMAGE_COUNT


def test_ensemble_accepts_a_distant_candidate_on_five_samples(target, examples):
    x, labels = examples
    distant = MODEL.move_past_boundary(x, labels, distance=10 * NOISE)
    result = run_attack(target, x, labels, Threat("l2", 1), FixedCandidatesAttack([distant]))
    assert result.robust_accuracy == 0
    clean_samples = 3
    scoring_samples = 2 * 10
    assert count_samples_per_image(result) == clean_samples + 5 + scoring_samples


def test_ensemble_does_not_stop_on_a_candidate_that_often_fails(target, examples):
    x, labels = examples
    # The defense is correct on a sixth of the samples, so two fifths succeed five times in a row.
    likely = MODEL.move_past_boundary(x, labels, distance=ENSEMBLE_NOISE)
    certain = MODEL.move_past_boundary(x, labels, distance=20 * ENSEMBLE_NOISE)
    result = run_attack(target, x, labels, Threat("l2", 1), FixedCandidatesAttack([likely, certain]))
    np.testing.assert_array_equal(result.x_adv, certain)


def test_ensemble_is_checked_once_before_the_costly_steps(target, examples):
    x, labels = examples
    attack = PGD(steps=40, step_size=0.1, random_start=False, low_cost_fraction=0.5)
    result = run_attack(target, x, labels, Threat("l2", 20 * NOISE), attack)
    assert result.robust_accuracy == 0
    # A check follows the first interval that ends after the 20 single-pass steps.
    assert 20 <= result.record.totals["gradient_calls"] / IMAGE_COUNT <= 25
    assert count_samples_per_image(result) == 3 + 5 + 2 * 10
