"""Properties of every attack, on a linear model whose minimum adversarial distance has a closed form."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from support.attacks import (
    EPSILONS,
    assert_matches_closed_form,
    get_linear_target,
    get_robust_mask,
    run_attack,
)
from support.models import LinearClassifier
from unmask import Threat
from unmask.attacks import APGD, FGSM, FMN, PGD, SPSA, CarliniWagnerL2, RandomNoiseAttack, SquareAttack
from unmask.attacks.apgd import get_checkpoints
from unmask.attacks.target_model import TargetModel
from unmask.core.backend.active import is_on_gpu

for_each_norm = pytest.mark.parametrize("norm", EPSILONS)


def get_attack_id(attack):
    return attack.name


@for_each_norm
@pytest.mark.parametrize(
    "attack", ["fgsm", "pgd", "eot_pgd", "bpda", "transfer", "high_confidence", "apgd", "auto"]
)
def test_gradient_attack_is_optimal_for_two_classes(attack, norm):
    assert_matches_closed_form(attack, norm, class_count=2, tolerance=0.01)


@pytest.mark.fast_cases("apgd-linf", "auto-l2")
@for_each_norm
@pytest.mark.parametrize("attack", ["apgd", "auto"])
def test_multi_target_attack_is_optimal_for_many_classes(attack, norm):
    assert_matches_closed_form(attack, norm, class_count=5, tolerance=0.01)


@pytest.mark.fast_cases("square-linf", "spsa-l2")
@for_each_norm
@pytest.mark.parametrize(
    ("attack", "tolerance"),
    [(SquareAttack(steps=1500), 0.5), (SPSA(steps=60, learning_rate=0.002), 0.15)],
    ids=["square", "spsa"],
)
def test_black_box_attack_is_nearly_optimal(attack, tolerance, norm):
    assert_matches_closed_form(attack, norm, class_count=2, tolerance=tolerance)


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        (CarliniWagnerL2(steps=100, rounds=5, learning_rate=0.002), "l2"),
        (FMN(step_size=0.1), "l2"),
        (FMN(), "linf"),
    ],
    ids=["cw", "fmn-l2", "fmn-linf"],
)
def test_minimum_norm_attack_reports_the_closest_example_unless_it_stops_early(attack, norm):
    target = get_linear_target(2)
    x, labels = target.classifier.sample_examples(20)
    expected = target.classifier.compute_min_distance(x, labels, norm)
    closest, first = (
        run_attack(target, x, labels, Threat(norm, 1), replace(attack, stop_early=stop_early))
        for stop_early in (False, True)
    )
    assert closest.robust_accuracy == first.robust_accuracy == 0
    np.testing.assert_allclose(closest.arrays["distance"], expected, rtol=0.02, atol=EPSILONS[norm] / 40)
    assert first.table.at[0, "gradient_calls"] < closest.table.at[0, "gradient_calls"] / 2


def test_apgd_checkpoints_match_the_paper():
    assert list(get_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.fast_cases("pgd", "apgd", "auto", "square")
@pytest.mark.parametrize("attack", ["pgd", "apgd", "auto", "cw", "fmn", "square"])
def test_targeted_attack_reaches_the_target(attack):
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(30)
    result = run_attack(target, x, labels, Threat("linf", 0.25, targeted=True), attack)
    assert (result.arrays["target"] != labels).all()
    assert len(set(result.arrays["target"])) == 5
    predictions = target.classifier.compute_logits(result.x_adv).argmax(axis=1)
    np.testing.assert_array_equal(predictions, result.arrays["target"])


@pytest.mark.fast_cases("pgd", "square")
@pytest.mark.parametrize(
    "attack",
    [
        PGD(restarts=2, steps=5),
        APGD(steps=10, target_class_count=2),
        CarliniWagnerL2(steps=10, rounds=2),
        SquareAttack(steps=20),
    ],
    ids=get_attack_id,
)
def test_attack_is_independent_of_batch_size(attack):
    """No step size, best iterate, restart or Adam state may leak between rows."""
    x, labels = LinearClassifier().sample_examples(23)
    single, batched = (
        run_attack(target, x, labels, Threat("l2", 0.07), attack)
        for target in (get_linear_target(batch_size=1), get_linear_target())
    )
    np.testing.assert_array_equal(batched.arrays["index"], np.arange(23))
    np.testing.assert_array_equal(get_robust_mask(single), get_robust_mask(batched))
    assert np.median(np.abs(single.x_adv - batched.x_adv).max(axis=(1, 2, 3))) < 1e-4


@pytest.mark.parametrize(
    ("attack", "norm", "shape"),
    [
        (PGD(steps=4, step_size=3), "l2", (1, 1, 1)),
        (RandomNoiseAttack(steps=3), "linf", (7, 2, 3)),
        (APGD(steps=4, target_class_count=1), "l2", (3, 5, 1)),
        (SquareAttack(steps=6), "l2", (1, 7, 3)),
        (SquareAttack(steps=6), "linf", (2, 1, 1)),
        (SPSA(steps=2, draws=2), "linf", (4, 1, 3)),
        (CarliniWagnerL2(steps=3, rounds=2), "linf", (2, 3, 1)),
    ],
)
def test_attack_stays_inside_the_threat_model_on_extreme_images(attack, norm, shape):
    model = LinearClassifier(shape=shape)
    target = TargetModel(model, batch_size=16)
    x = np.random.default_rng(0).choice(np.float32([0, 0.5, 1]), (6, *shape))
    labels = model.compute_logits(x).argmax(axis=1)
    for epsilon in (1e-9, 0.01, 0.4, 1):
        x_adv = run_attack(target, x, labels, Threat(norm, epsilon), attack).x_adv
        assert 0 <= x_adv.min() <= x_adv.max() <= 1
        distances = np.linalg.norm((x_adv - x).reshape(6, -1), np.inf if norm == "linf" else 2, axis=1)
        assert distances.max() <= epsilon + 1e-5


def test_attack_is_determined_by_the_seed():
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(10)
    first, repeated, other = (
        run_attack(target, x, labels, Threat("l2", 0.05), RandomNoiseAttack(steps=3), seed)
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first.x_adv, repeated.x_adv)
    assert not np.array_equal(first.x_adv, other.x_adv)


def test_attack_loop_drops_adversarial_images():
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(50)
    result = run_attack(target, x, labels, Threat("linf", 0.2), "pgd")
    assert result.robust_accuracy == 0
    steps_per_image = result.table.at[0, "gradient_calls"] / 50
    # A GPU takes five steps before its first success check.
    assert steps_per_image <= 5 if is_on_gpu() else steps_per_image < 5


def test_attack_covers_every_shard_in_order():
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(1001)
    result = run_attack(target, x, labels, Threat("linf", 0.01), "fgsm")
    predictions = target.classifier.compute_logits(result.x_adv).argmax(axis=1)
    np.testing.assert_array_equal(predictions, result.arrays["adv_pred"][:, 0])
    assert np.abs(result.x_adv - x).max() < 0.0101


@dataclass
class SequentialAttack:
    attacks: list

    def run(self, context):
        for attack in self.attacks:
            attack.run(context)


@pytest.mark.parametrize("seed", range(4))
def test_combined_attacks_give_the_worst_case_for_each_image(seed):
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(60, seed)
    labels[:5] = (labels[:5] + 1) % 5
    attacks = [FGSM(loss="margin"), FGSM(loss="cross_entropy")]
    first, second, combined = (
        get_robust_mask(run_attack(target, x, labels, Threat("linf", 0.01), attack))
        for attack in (*attacks, SequentialAttack(attacks))
    )
    np.testing.assert_array_equal(combined, first & second)
    assert not combined[:5].any()
