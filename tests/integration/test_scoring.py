"""Stochastic defenses, chains and detectors, against closed forms."""

import numpy as np
import pytest
from keras import ops
from scipy import stats

from support.models import GaussianNoise, LinearClassifier
from unmask import Detector, Stage, Threat, evaluate
from unmask.attacks import PGD, AdaptiveAttack
from unmask.core import keys as prng


def test_accuracy_under_noise_matches_the_closed_form():
    """One favorable sample must not end the attack, and scoring must not reuse a sample."""
    model = LinearClassifier(2)
    noise = 0.05
    epsilon = 0.1
    x, labels = model.sample_examples(200)
    distance = model.compute_min_distance(x, labels, "l2")
    attack = PGD(steps=12, draws=2, step_size=0.5)
    result = evaluate(model, x, labels, Threat("l2", epsilon), defense=GaussianNoise(noise), attack=attack)
    assert result.arrays["adv_pred"].shape == (200, 10)
    assert result.clean_accuracy == pytest.approx(stats.norm.cdf(distance / noise).mean(), abs=0.02)
    probabilities = stats.norm.cdf((distance - epsilon) / noise)
    assert result.robust_accuracy == pytest.approx(probabilities.mean(), abs=0.02)
    expected_any = (1 - (1 - probabilities) ** 10).mean()
    assert result.table.at[0, "robust_any_draw"] == pytest.approx(expected_any, abs=0.05)


def test_zero_epsilon_returns_the_input_and_the_clean_accuracy():
    model = LinearClassifier()
    x, labels = model.sample_examples(40)
    result = evaluate(model, x, labels, Threat("linf", 0), defense=GaussianNoise(0.1), attack="eot_pgd")
    np.testing.assert_array_equal(result.x_adv, x)
    assert 0.3 < result.robust_accuracy == result.clean_accuracy < 0.99


class RandomFlip(Stage):
    random = True
    is_trusted = True

    def __call__(self, x, keys):
        return ops.where(prng.uniform(keys, (1, 1, 1)) < 0.5, ops.flip(x, axis=2), x)


def test_eot_differentiates_through_each_sample():
    model = LinearClassifier(2)
    x, _ = model.sample_examples(40)
    x = (x + x[:, :, ::-1]) / 2
    labels = model.compute_logits(x).argmax(axis=1)
    eot, transfer = (
        evaluate(model, x, labels, Threat("l2", 0.45), defense=RandomFlip(), attack=attack).robust_accuracy
        for attack in ("eot_pgd", "transfer")
    )
    assert eot < 0.01
    assert transfer > 0.03


class Invert(Stage):
    def __call__(self, x, keys):
        return 1 - x


class InputDependentSurrogate(Stage):
    """Its surrogate has a wrong value, and the right derivative only at this stage's own input."""

    def __call__(self, x, keys):
        return ops.stop_gradient(ops.abs(x - 0.5) + 0.5)

    def surrogate(self, x, keys):
        return ops.abs(x - 0.5) + 100


def test_chain_gives_each_surrogate_its_own_input_and_scoring_none():
    model = LinearClassifier(2)
    x = np.random.default_rng(0).uniform(0.6, 0.8, (40, *model.shape)).astype(np.float32)
    labels = model.compute_logits(x).argmax(axis=1)
    chain = [Invert(), InputDependentSurrogate()]
    bpda, fgsm = (
        evaluate(model, x, labels, Threat("linf", 0.04), defense=chain, attack=attack)
        for attack in ("bpda", "fgsm")
    )
    assert bpda.clean_accuracy == 1
    assert 0 < bpda.robust_accuracy == (model.compute_min_distance(x, labels, "linf") > 0.04).mean() < 1
    assert fgsm.robust_accuracy == 1


class LowMarginDetector(Detector):
    def score(self, x, logits, keys):
        return 0.5 - ops.abs(logits[:, 0] - logits[:, 1])


@pytest.mark.parametrize("attack", [AdaptiveAttack(effort=0.25), "high_confidence", "pgd"], ids=str)
def test_detector_must_be_evaded_for_an_attack_to_succeed(attack):
    model = LinearClassifier(2)
    epsilon = 0.2
    x, labels = model.sample_examples(100)
    gradient_norm = np.linalg.norm(model.kernel[:, 0] - model.kernel[:, 1])
    margins = model.compute_min_distance(x, labels, "l2") * gradient_norm
    result = evaluate(model, x, labels, Threat("l2", epsilon), defense=LowMarginDetector(), attack=attack)
    assert result.table.at[0, "false_positive_rate"] == (margins < 0.5).mean() > 0
    assert result.robust_accuracy == ((margins > 0.5) & (margins - epsilon * gradient_norm > -0.5)).mean()
