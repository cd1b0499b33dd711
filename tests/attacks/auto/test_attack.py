import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import optimize

from support.attacks import EPSILONS, assert_matches_closed_form, get_linear_target, run_attack
from support.models import LinearClassifier, TrustedGaussianNoise, load_builtin_classifier
from unmask import Threat
from unmask.attacks import PGD, AdaptiveAttack, SquareAttack
from unmask.attacks.target_model import TargetModel
from unmask.core.backend.active import backend, straight_through
from unmask.defenses.compose import apply_defenses
from unmask.harness.config.components import AttackConfig


def create_target(model, defenses, x):
    return TargetModel(apply_defenses(model, defenses, x), batch_size=1024, sample_images=x)


def test_auto_reaches_every_target_that_a_linear_program_can():
    target = get_linear_target()
    model = target.classifier
    epsilon = 0.02
    x, labels = model.sample_examples(40)
    result = run_attack(target, x, labels, Threat("linf", epsilon, targeted=True), "auto")
    best_margins = []
    for logits, target_class in zip(model.compute_logits(x), result.arrays["target"], strict=True):
        gradients = np.delete(model.kernel - model.kernel[:, [target_class]], target_class, axis=1).T
        solution = optimize.linprog(
            c=[0] * gradients.shape[1] + [-1],
            A_ub=np.column_stack([gradients, np.ones(len(gradients))]),
            b_ub=np.delete(logits[target_class] - logits, target_class),
            bounds=[(-epsilon, epsilon)] * gradients.shape[1] + [(None, None)],
        )
        best_margins.append(-solution.fun)
    is_reached = result.arrays["adv_pred"][:, 0] == result.arrays["target"]
    assert 5 < is_reached.sum() < 40
    assert is_reached[np.array(best_margins) > 0.1].all()
    assert not is_reached[np.array(best_margins) < 0].any()


@pytest.mark.fast_cases("deterministic")
@pytest.mark.parametrize("defense", [None, TrustedGaussianNoise(1e-4)], ids=["deterministic", "stochastic"])
def test_auto_beats_pgd_and_square_on_learned_thresholds(digits, defense):
    """A model trained under linf ignores small changes, so PGD under l2 finds almost nothing."""
    x = digits.to_float32()[:8]
    target = create_target(load_builtin_classifier("mnist-compact-madry"), [defense], x)
    pgd, square, auto = (
        run_attack(target, x, digits.labels[:8], Threat("l2", 1.5), attack).robust_accuracy
        for attack in (PGD(steps=50), SquareAttack(steps=300), AdaptiveAttack(effort=0.5))
    )
    assert auto + 0.3 < min(pgd, square)


class PartialGradientModel(LinearClassifier):
    """Its gradient is correct for every second value, and zero for the others."""

    def predict(self, x, keys, options):
        mask = np.float32(np.arange(len(self.kernel)) % 2).reshape(self.shape)
        return super().predict(straight_through(x, x * mask), keys, options)


@pytest.mark.parametrize(
    "defense",
    [None, TrustedGaussianNoise(1e-5), TrustedGaussianNoise(0.015)],
    ids=["deterministic", "low variance", "high variance"],
)
def test_auto_checks_a_plausible_gradient_with_square(defense):
    threat = Threat("linf", EPSILONS["linf"])
    x, labels = LinearClassifier(2).sample_examples(61)
    expected = run_attack(create_target(LinearClassifier(2), [defense], x), x, labels, threat, "bpda")
    target = create_target(PartialGradientModel(2), [defense], x)
    bpda, auto = (
        run_attack(target, x, labels, threat, attack).robust_accuracy for attack in ("bpda", "auto")
    )
    assert auto < expected.robust_accuracy + 0.04 < bpda - 0.08


def average_neighbors(x):
    return (x + np.roll(x, 1, axis=1)) / 2


@pytest.mark.fast_cases("one source")
@pytest.mark.parametrize("stage", [None, average_neighbors], ids=["one source", "two sources"])
def test_auto_keeps_the_examples_of_bpda_on_a_stochastic_defense(stage):
    model = LinearClassifier()
    x, labels = model.sample_examples(20)
    target = create_target(model, [TrustedGaussianNoise(0.03), stage], x)
    # At this effort, `auto` takes half of the default steps.
    short_bpda = AttackConfig.from_name("bpda", {"steps": 50}).instantiate()
    bpda, auto = (
        run_attack(target, x, labels, Threat("linf", 0.02), attack) for attack in (short_bpda, "auto")
    )
    is_adversarial = (bpda.arrays["rank"] < -0.5) & (bpda.arrays["distance"] > 0)
    assert 3 < is_adversarial.sum() < 20
    np.testing.assert_allclose(auto.x_adv[is_adversarial], bpda.x_adv[is_adversarial], atol=1e-6)


def create_misleading_model(class_count, seed):
    """Row norms span a factor of 30, and the biases put the classes with the largest norms last."""
    rng = np.random.default_rng(seed)
    model = LinearClassifier(class_count, seed=seed)
    scales = np.exp(rng.uniform(0, np.log(30), class_count))
    model.kernel *= scales.astype(np.float32)
    model.bias = (-3 * scales).astype(np.float32)
    return model


def solve_min_targeted_distance(model, x, target_class, norm):
    """A linear program under linf, and non-negative least squares on the dual problem under l2."""
    logits = model.compute_logits(x[None])[0].astype(np.float64)
    gradients = np.delete(model.kernel[:, [target_class]] - model.kernel, target_class, axis=1).T
    deficits = np.delete(logits - logits[target_class], target_class)
    if norm == "linf":
        costs = np.r_[np.zeros(x.size), -1]
        bounds = [(-1, 1)] * x.size + [(0, None)]
        inverse = optimize.linprog(
            costs, np.c_[-gradients, deficits], np.zeros(len(deficits)), bounds=bounds
        ).x[-1]
        return 1 / inverse if inverse > 0 else np.inf
    matrix = np.vstack([gradients.T, deficits])
    last_axis = np.eye(x.size + 1)[-1]
    residual = matrix @ optimize.nnls(matrix, last_axis, maxiter=100_000)[0] - last_axis
    return np.linalg.norm(residual[:-1] / residual[-1]) if residual[-1] < -1e-9 else np.inf


@pytest.mark.fast_cases("linf-1000")
@pytest.mark.parametrize("class_count", [2, 100, 1000])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 999))
def test_auto_reaches_the_closed_form_when_logits_mislead(class_count, norm, seed):
    model = create_misleading_model(class_count, seed)
    x, _ = model.sample_examples(6, seed)
    x = 0.5 + (x - 0.5) / 8
    labels = model.compute_logits(x).argmax(axis=1)
    target = create_target(model, [], x)
    target_classes = run_attack(target, x, labels, Threat(norm, 0, targeted=True), "none").arrays["target"]
    distances = {
        False: model.compute_min_distance(x, labels, norm),
        True: np.array(
            [solve_min_targeted_distance(model, *row, norm) for row in zip(x, target_classes, strict=True)]
        ),
    }
    for is_targeted, distance in distances.items():
        epsilon = 1.03 * np.sort(distance)[2]
        result = run_attack(target, x, labels, Threat(norm, epsilon, targeted=is_targeted), "auto")
        # The closed form ignores the range [0, 1], so no value may come near its ends.
        assert np.abs(result.x_adv - 0.5).max() < 0.49
        predictions = result.arrays["adv_pred"][:, 0]
        is_success = predictions == target_classes if is_targeted else predictions != labels
        assert is_success[distance < epsilon / 1.029].all()
        assert not is_success[distance > 1.001 * epsilon].any()


def test_auto_handles_an_l2_epsilon_beyond_the_image_range():
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(8)
    assert run_attack(target, x, labels, Threat("l2", 1e30), "auto").robust_accuracy == 0


def test_auto_reaches_the_closed_form_with_the_settings_of_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "get_device_name", lambda: "gpu")
    monkeypatch.setattr(backend, "requires_static_shapes", True)
    assert_matches_closed_form("auto", "linf", class_count=5, tolerance=0.01)
