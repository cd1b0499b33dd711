"""The attacks that reproduce the evaluations of the defenses' authors."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from support.attacks import get_linear_target, run_attack
from support.models import LinearClassifier
from unmask import Threat
from unmask.attacks import LSPGA, CarliniWagnerLid, IterativeFGSM
from unmask.attacks.carlini_wagner_lid import estimate_logit_lid
from unmask.attacks.driver import generate_examples
from unmask.attacks.target_model import TargetModel
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.errors import ConfigError
from unmask.defenses import BitDepthReduction, ThermometerEncoding
from unmask.defenses.randomization import ResizeAndPad


@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.01), ("l2", 0.01 * 108**0.5)])
def test_iterative_fgsm_takes_signed_steps_on_undefended_classifier(norm, epsilon):
    model = LinearClassifier(class_count=2)
    x, _ = model.sample_examples(6)
    x = np.round(255 * x) / 255
    labels = model.compute_logits(x).argmax(axis=1)
    target = TargetModel(BitDepthReduction(bits=8).wrap(model), batch_size=8)
    x_adv = run_attack(target, x, labels, Threat(norm, epsilon), IterativeFGSM(steps=5)).x_adv
    expected = 0.01 * np.sign(model.kernel.T[1 - labels] - model.kernel.T[labels])
    np.testing.assert_allclose((x_adv - x).reshape(6, -1), expected, atol=1e-6)


def test_iterative_fgsm_averages_cross_entropy_over_fixed_patterns():
    model = LinearClassifier(class_count=3, shape=(20, 20, 1))
    stage = ResizeAndPad(preserve_size=True, pad_value=0.0)
    model.kernel /= 10
    x, labels = model.sample_examples(1)
    # Each pattern is a linear map, so the images of the basis vectors give its matrix.
    basis = np.eye(400, dtype=np.float32).reshape(400, 20, 20, 1)
    matrices = to_arrays(stage.apply_patterns(to_tensors(basis))).reshape(400, 21, 400).swapaxes(0, 1)
    probabilities = softmax(model.compute_logits(x.ravel() @ matrices), axis=1)
    gradient = np.einsum("pij,jc,pc->i", matrices, model.kernel, probabilities - np.eye(3)[labels])
    attack = IterativeFGSM(steps=1, step_size=1.0, fixed_patterns=True)
    x_adv = run_attack(
        TargetModel(stage.wrap(model), batch_size=32), x, labels, Threat("linf", 0.05), attack
    ).x_adv
    np.testing.assert_allclose((x_adv - x).ravel(), 0.05 * np.sign(gradient), atol=1e-6)


def test_iterative_fgsm_rejects_fixed_patterns_without_such_defense():
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(2)
    with pytest.raises(ConfigError, match="needs a defense with fixed patterns"):
        run_attack(target, x, labels, Threat("linf", 0.1), IterativeFGSM(fixed_patterns=True))


def test_estimate_logit_lid_matches_maximum_likelihood_formula():
    logits, references = np.split(np.random.default_rng(0).normal(size=(55, 4)).astype(np.float32), [5])
    distances = np.sort(cdist(logits, references), axis=1)[:, 1:21]
    expected = -20 / np.log(distances / distances[:, -1:]).sum(axis=1)
    np.testing.assert_allclose(
        to_arrays(estimate_logit_lid(*to_tensors([logits, references]))), expected, rtol=1e-3
    )


def test_carlini_wagner_lid_ends_at_boundary_of_random_classes():
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(30)
    x_adv = run_attack(target, x, labels, Threat("l2", 2.0), CarliniWagnerLid(learning_rate=0.003)).x_adv
    logits = target.classifier.compute_logits(x_adv)
    assert (logits.argmax(axis=1) != labels).all()
    assert np.median(np.diff(np.sort(logits)[:, -2:])) < 0.02
    runners_up = np.argsort(target.classifier.compute_logits(x))[:, -2]
    assert (logits.argmax(axis=1) == runners_up).mean() < 0.5


def test_carlini_wagner_lid_penalty_lowers_lid_of_logits():
    target = get_linear_target()
    model = target.classifier
    x, labels = model.sample_examples(30)
    references = model.compute_logits(x)
    step = CarliniWagnerLid(steps=40, rounds=1).create_step(references)
    # An unreachable confidence makes the last iterate the result.
    step = replace(step, confidence=1e3)

    def measure_lid(lid_scale):
        keys = np.arange(30, dtype=np.int32)
        x_adv = generate_examples(
            target, replace(step, lid_scale=lid_scale), x, labels, norm="l2", epsilon=9.0, keys=keys
        )
        return to_arrays(estimate_logit_lid(*to_tensors([model.compute_logits(x_adv), references]))).mean()

    assert measure_lid(10.0) < 0.7 * measure_lid(0.0)


def test_ls_pga_random_start_is_uniform_over_reachable_levels():
    target = TargetModel(ThermometerEncoding().wrap(LinearClassifier(shape=(6, 6, 48))), batch_size=8)
    x = np.full((8, 6, 6, 3), 8.5 / 16, np.float32)
    step = LSPGA(steps=1, step_size=1e-6, random_start=True).create_step()
    x_adv = generate_examples(
        target, step, x, np.zeros(8), norm="linf", epsilon=1 / 16, keys=np.arange(8, dtype=np.int32)
    )
    levels, counts = np.unique(np.floor(16 * x_adv), return_counts=True)
    assert levels.tolist() == [7, 8, 9]
    np.testing.assert_allclose(counts / x.size, 1 / 3, atol=0.06)
