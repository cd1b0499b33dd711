"""Robustness curves of models whose curve has a closed form."""

import numpy as np
import pytest
from keras import ops
from scipy.optimize import minimize
from scipy.stats import norm as normal_distribution

from support.attacks import AUTO_EFFORT, EPSILONS, get_linear_target
from support.models import LinearClassifier, TrustedGaussianNoise
from unmask import Threat
from unmask.attacks import AdaptiveAttack
from unmask.attacks.curve.boundary_search import BoundarySearch
from unmask.attacks.target_model import TargetModel
from unmask.core.classifier import Prediction
from unmask.data.arrays import create_dataset
from unmask.defenses import BitDepthReduction
from unmask.harness.evaluation.curve_attack import run_curve
from unmask.harness.evaluation.evaluation import Evaluation


def compute_record(target, x, labels, threat, *, effort=AUTO_EFFORT, quantize=False):
    attack = AdaptiveAttack(effort=effort)
    return run_curve(
        Evaluation(target, attack, threat, create_dataset(x, labels), 0, quantize), slice(len(x))
    )


def create_target(classifier, x):
    return TargetModel(classifier, batch_size=128, sample_images=x[:8])


@pytest.mark.fast_cases("l2")
@pytest.mark.parametrize("norm", EPSILONS)
def test_curve_distances_are_within_one_percent_of_the_closed_form(norm):
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(80)
    expected = target.classifier.compute_min_distance(x, labels, norm)
    labels[:3] = (labels[:3] + 1) % 5
    expected[:3] = 0
    epsilon = 2 * EPSILONS[norm]
    expected[expected > epsilon] = np.inf
    assert 0 < np.isinf(expected).sum() < 40
    record = compute_record(target, x, labels, Threat(norm, epsilon))
    np.testing.assert_allclose(record.arrays["min_distance"], expected, rtol=0.01)
    assert record.get_status() == "conclusive"
    curve = record.compute_curve()
    fractions_above = (record.arrays["min_distance"] > curve["epsilon"].to_numpy()[:, None]).mean(axis=1)
    np.testing.assert_allclose(curve["robust_accuracy"], fractions_above)


def test_curve_falls_back_to_auto_if_the_search_finds_distant_examples(monkeypatch):
    target = get_linear_target(2)
    x, labels = target.classifier.sample_examples(30)
    expected = target.classifier.compute_min_distance(x, labels, "linf")
    direction = np.sign(np.diff(target.classifier.kernel)).reshape(x.shape[1:])
    offsets = (2 * expected * (1 - 2 * labels))[:, None, None, None] * direction

    def submit_distant_examples(search):
        search.context.tracker.submit_candidates(np.arange(30), (x + offsets).astype(np.float32), "distant")
        return []

    monkeypatch.setattr(BoundarySearch, "run", submit_distant_examples)
    record = compute_record(target, x, labels, Threat("linf", 0.2))
    for radius in np.array([1, 2, 3]) * 0.2 / 32:
        assert record.compute_metrics(radius)["robust_accuracy"] == (expected > radius).mean()


@pytest.mark.slow
def test_targeted_curve_reaches_the_target_at_the_distance_of_a_quadratic_program():
    target = get_linear_target()
    model = target.classifier
    x, labels = model.sample_examples(8)
    record = compute_record(target, x, labels, Threat("l2", 1, targeted=True), effort=1)
    expected = []
    for logits, target_class in zip(model.compute_logits(x), record.arrays["target"], strict=True):
        # The dual problem: one multiplier for each class that the target must exceed.
        normals = np.delete(model.kernel.T[target_class] - model.kernel.T, target_class, axis=0).astype(float)
        gaps = np.delete(logits - logits[target_class], target_class)
        solution = minimize(
            lambda weights, normals=normals, gaps=gaps: (
                np.square(weights @ normals).sum() / 2 - weights @ gaps
            ),
            np.zeros(4),
            bounds=[(0, None)] * 4,
            tol=1e-12,
        )
        expected.append(np.linalg.norm(solution.x @ normals))
    np.testing.assert_allclose(record.arrays["min_distance"], expected, rtol=0.01)


@pytest.mark.slow
def test_curve_of_a_masked_gradient_on_the_pixel_grid_matches_whole_levels():
    model = LinearClassifier(2)
    x = np.rint(255 * model.sample_examples(16)[0]).astype(np.float32) / 255
    labels = model.compute_logits(x).argmax(axis=1)
    target = create_target(BitDepthReduction(bits=8).wrap(model), x)
    record = compute_record(target, x, labels, Threat("linf", "16/255"), quantize=True)
    expected_levels = np.ceil(255 * model.compute_min_distance(x, labels, "linf"))
    expected_levels[expected_levels > 16] = np.inf
    np.testing.assert_allclose(255 * record.arrays["min_distance"], expected_levels, rtol=1e-4)


@pytest.mark.slow
def test_curve_of_a_stochastic_defense_matches_the_gaussian_closed_form():
    model = LinearClassifier(2)
    x, labels = model.sample_examples(30)
    noise = 0.1
    target = create_target(TrustedGaussianNoise(noise).wrap(model), x)
    record = compute_record(target, x, labels, Threat("l2", 0.4), effort=0.05)
    distances = model.compute_min_distance(x, labels, "l2")
    for radius in (0, 0.1, 0.2, 0.3, 0.4):
        expected = normal_distribution.cdf((distances - radius) / noise).mean()
        assert record.compute_metrics(radius)["robust_accuracy"] == pytest.approx(expected, abs=0.06)
    assert record.compute_median_distance() == pytest.approx(np.median(distances), abs=0.05)


class BatchDependentClassifier(LinearClassifier):
    """Has a rounding error, far above the tolerance, that depends on the position in the batch."""

    def predict(self, x, keys, options):
        positions = ops.cumsum(ops.ones_like(x[:, 0, 0, :1]), axis=0)
        errors = 0.004 * ops.sin(ops.concatenate([positions, 2 * positions], axis=1))
        return Prediction(super().predict(x, keys, options).logits + errors)


@pytest.mark.slow
def test_curve_keeps_its_examples_if_the_batch_changes_the_logits():
    model = BatchDependentClassifier(2)
    x, labels = model.sample_examples(40)
    record = compute_record(create_target(model, x), x, labels, Threat("l2", 1))
    expected = model.compute_min_distance(x, labels, "l2")
    np.testing.assert_allclose(record.arrays["min_distance"], expected, rtol=0.03, atol=3e-3)
