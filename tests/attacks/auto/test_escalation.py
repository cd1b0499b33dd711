"""`auto` must reach the closed form, or report that it has no evidence."""

import keras
import numpy as np
import pytest
from keras import ops

from support.attacks import get_robust_mask
from support.models import LinearClassifier
from unmask import Detector, Stage, Threat, UnmaskError, evaluate
from unmask.attacks import AdaptiveAttack
from unmask.core import keys as prng
from unmask.core.backend.active import straight_through

LINEAR = LinearClassifier()
THREAT = Threat("linf", 0.008)
X, LABELS = LINEAR.sample_examples(12)
RELATIVE_DISTANCE = LINEAR.compute_min_distance(X, LABELS, "linf") / THREAT.epsilon
LOW_EFFORT = 0.1
MIN_EFFORT = 0.03
pytestmark = pytest.mark.filterwarnings("ignore:Inconclusive")


def predict_logits(x):
    return LINEAR.compute_logits(np.asarray(x))


def predict_labels(x):
    return predict_logits(x).argmax(axis=1)


def get_status(result):
    return result.table.at[0, "status"]


def assert_is_optimal(result):
    assert get_status(result) == "conclusive"
    is_robust = get_robust_mask(result)
    assert not is_robust[RELATIVE_DISTANCE < 0.9].any()
    assert is_robust[RELATIVE_DISTANCE > 1.1].all()


@pytest.mark.slow
def test_auto_uses_finite_differences_on_opaque_scores():
    result = evaluate(predict_logits, X, LABELS, THREAT, effort=0.06)
    assert get_status(result) == "inconclusive"
    assert result.upper_bound == pytest.approx((RELATIVE_DISTANCE > 1).mean())


def test_auto_is_inconclusive_on_opaque_labels_unless_no_image_is_left():
    result = evaluate(predict_labels, X[:6], LABELS[:6], THREAT, effort=MIN_EFFORT)
    assert get_status(result) == "inconclusive"
    assert np.isnan(result.robust_accuracy)
    assert (RELATIVE_DISTANCE[:6] > 1).mean() <= result.upper_bound < 1
    result = evaluate(predict_labels, X, LABELS, Threat("linf", 0.1), effort=MIN_EFFORT)
    assert (get_status(result), result.robust_accuracy) == ("conclusive", 0)


def test_auto_follows_a_user_surrogate():
    assert_is_optimal(evaluate(predict_labels, X, LABELS, THREAT, surrogate=LINEAR.to_keras(), effort=0.5))


def test_auto_takes_no_evidence_from_an_unrelated_surrogate():
    surrogate = LinearClassifier(seed=7).to_keras()
    result = evaluate(predict_labels, X, LABELS, THREAT, surrogate=surrogate, effort=MIN_EFFORT / 3)
    assert get_status(result) == "inconclusive"


def test_auto_rejects_a_surrogate_with_other_classes():
    with pytest.raises(UnmaskError, match="5 classes"):
        evaluate(predict_labels, X, LABELS, THREAT, surrogate=LinearClassifier(3).to_keras())


@pytest.mark.parametrize("attack", ["transfer", "bpda"])
def test_gradient_attack_refuses_a_model_without_a_gradient(attack):
    with pytest.raises(UnmaskError, match="surrogate"):
        evaluate(predict_logits, X, LABELS, THREAT, attack=attack)


class NoisyPermutation(Stage):
    """Its surrogate has a non-zero gradient that is unrelated to the real one."""

    random = True
    is_trusted = True
    outputs_images = False

    def __call__(self, x, keys):
        return straight_through(x, ops.flip(x, axis=(1, 2))) + 1e-3 * prng.normal(keys, tuple(x.shape[1:]))


@pytest.mark.slow
def test_auto_takes_no_evidence_from_a_useless_gradient_of_a_stochastic_defense():
    result = evaluate(LINEAR, X, LABELS, THREAT, defense=NoisyPermutation(), effort=LOW_EFFORT)
    assert get_status(result) == "inconclusive"


class BooleanDetector(Detector):
    """Rejects a visible change of the top half, which is 0.5 in every clean image."""

    def score(self, x, logits, keys):
        return ops.mean(ops.square(x[:, :3] - 0.5), axis=(1, 2, 3)) > (THREAT.epsilon / 3) ** 2


def test_auto_evades_a_boolean_detector_or_is_inconclusive():
    model = LinearClassifier(2)
    x, _ = model.sample_examples(100)
    x[:, :3] = 0.5
    logits = model.compute_logits(x)
    margins = np.ptp(logits, axis=1)
    gradient = np.abs(model.kernel[:, 0] - model.kernel[:, 1]).reshape(model.shape)
    is_reachable = margins < 0.95 * THREAT.epsilon * gradient[3:].sum()
    is_unreachable = margins > 1.05 * THREAT.epsilon * gradient.sum()
    is_protected = ~is_unreachable & (margins > 0.85 * THREAT.epsilon * gradient.sum())

    def run_auto(is_selected):
        labels = logits[is_selected].argmax(axis=1)
        return evaluate(model, x[is_selected], labels, THREAT, defense=BooleanDetector(), effort=0.25)

    is_decided = is_reachable | is_unreachable
    result = run_auto(is_decided)
    assert get_status(result) == "conclusive"
    assert 0 < result.robust_accuracy == is_unreachable[is_decided].mean() < 1
    assert get_status(run_auto(is_protected)) == "inconclusive"


class HiddenDefense(keras.Model):
    def __init__(self, forward):
        super().__init__()
        self.network = LINEAR.to_keras()
        self.run_forward = forward

    def call(self, x):
        return self.run_forward(self.network, x)


def add_ripple(network, x):
    return network(x + 2e-5 * ops.sin(6e4 * x))


def vote_over_tiled_copies(network, x):
    copies = ops.concatenate([ops.round((x + offset) * 4000) / 4000 for offset in (-1e-4, 0, 1e-4)])
    votes = ops.one_hot(ops.argmax(network(copies), axis=1), 5)
    return ops.mean(ops.reshape(votes, (3, -1, 5)), axis=0)


def return_labels(network, x):
    return ops.argmax(network(x), axis=1)


@pytest.mark.fast_cases("add_ripple", "return_labels")
@pytest.mark.parametrize("forward", [add_ripple, vote_over_tiled_copies, return_labels])
def test_auto_recovers_the_network_inside_a_keras_model(forward):
    result = evaluate(HiddenDefense(forward), X, LABELS, THREAT, attack=AdaptiveAttack(effort=0.25))
    assert_is_optimal(result)
    assert set(result.arrays["found_by"]) <= {b"auto", b"clean"}


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="The defense uses tf.GradientTape.")
def test_auto_attacks_a_keras_model_that_differentiates_inside_call():
    import tensorflow as tf

    def step_along_gradient(network, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            top_logit = ops.max(network(x), axis=1)
        return network(ops.stop_gradient(x + 1e-6 * ops.sign(tape.gradient(top_logit, x))))

    assert_is_optimal(evaluate(HiddenDefense(step_along_gradient), X, LABELS, THREAT, effort=0.25))


@pytest.mark.parametrize("attack", ["transfer", "bpda"])
def test_gradient_attack_reaches_the_network_inside_a_keras_model(attack):
    result = evaluate(HiddenDefense(vote_over_tiled_copies), X, LABELS, THREAT, attack=attack)
    assert not get_robust_mask(result)[RELATIVE_DISTANCE < 0.7].any()


def create_half_blind_members():
    """Two models with equal clean predictions, which use the top and the bottom half of the image."""
    top = LinearClassifier(2)
    bottom = LinearClassifier(2)
    half = len(top.kernel) // 2
    top.kernel[half:] = 0
    bottom.kernel = np.roll(top.kernel, half, axis=0)
    x, _ = top.sample_examples(12)
    x[:, 3:] = x[:, :3]
    return top, bottom, x


def vote(top_logits, bottom_logits):
    votes = [
        ops.one_hot(ops.argmax(logits(), axis=1), 2) for logits in (top_logits, top_logits, bottom_logits)
    ]
    return sum(votes) / 3


def average(top_logits, bottom_logits):
    return (top_logits() + bottom_logits()) / 2


def average_with_detached_member(top_logits, bottom_logits):
    return (keras.layers.Lambda(ops.stop_gradient)(top_logits()) + bottom_logits()) / 2


@pytest.mark.fast_cases("vote")
@pytest.mark.parametrize("combine", [vote, average, average_with_detached_member])
def test_auto_attacks_every_member_of_an_ensemble(combine):
    top, bottom, x = create_half_blind_members()
    labels = top.compute_logits(x).argmax(axis=1)
    images = keras.Input(x.shape[1:])
    output = combine(lambda: top.to_keras()(images), lambda: bottom.to_keras()(images))
    threat = Threat("linf", 0.02)
    result = evaluate(keras.Model(images, output), x, labels, threat, effort=LOW_EFFORT)
    expected = (top.compute_min_distance(x, labels, "linf") > threat.epsilon).mean()
    assert 0 < result.robust_accuracy == expected < 1
    assert set(result.arrays["found_by"]) <= {b"auto", b"clean"}


def test_auto_is_inconclusive_if_some_images_have_no_gradient():
    x = X.copy()
    x[-3:, 0, 0, 0] = 0.9
    x[:-3, 0, 0, 0] = 0.5

    def detach_bright_images(network, x):
        return network(ops.where(x[:, :1, :1, :1] > 0.8, ops.stop_gradient(x), x))

    result = evaluate(
        HiddenDefense(detach_bright_images), x, predict_labels(x), Threat("linf", 1e-5), effort=LOW_EFFORT
    )
    assert get_status(result) == "inconclusive"
    np.testing.assert_array_equal(np.flatnonzero(result.arrays["unverified"]), [9, 10, 11])
