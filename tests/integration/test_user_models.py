"""Users' Keras models and NumPy defenses, through `evaluate` and `audit`."""

import warnings
from itertools import cycle

import keras
import numpy as np
import pytest
from keras import layers, ops

from support.attacks import get_robust_mask, run_attack
from support.models import LinearClassifier
from unmask import Threat, UnmaskError, audit, evaluate
from unmask.attacks import PGD, AdaptiveAttack
from unmask.attacks.diagnostics.indicators import get_indicators
from unmask.attacks.target_model import TargetModel
from unmask.defenses.compose import apply_defenses
from unmask.models.adapters.user_model import adapt_model

LINEAR = LinearClassifier()
THREAT = Threat("linf", 0.008)
X, LABELS = LINEAR.sample_examples(40)
RELATIVE_DISTANCE = LINEAR.compute_min_distance(X, LABELS, "linf") / THREAT.epsilon
LOW_EFFORT = 0.25
SHORT_PGD = PGD(steps=10, loss="margin", surrogate=True)


class InlineMaskedModel(keras.Model):
    """Masks its gradient outside any layer."""

    def __init__(self, preprocess=lambda x: x, postprocess=lambda logits: logits):
        super().__init__()
        self.network = LINEAR.to_keras()
        self.preprocess = preprocess
        self.postprocess = postprocess

    def call(self, x):
        return self.postprocess(self.network(self.preprocess(x)))


def build_integer_cast_model():
    images = keras.Input(LINEAR.shape)
    quantized = ops.cast(ops.cast(images * 4000, "int32"), "float32") / 4000
    return keras.Model(images, LINEAR.to_keras()(quantized))


def round_finely(x):
    return ops.round(x * 2000) / 2000


def convert_to_one_hot(logits):
    return ops.one_hot(ops.argmax(logits, axis=1), 5)


MASKED_MODELS = {
    "rounding": (lambda: LINEAR.to_keras(layers.Lambda(round_finely)), "shattered"),
    "integer cast": (build_integer_cast_model, "shattered"),
    "stop_gradient": (lambda: LINEAR.to_keras(layers.Lambda(ops.stop_gradient)), "shattered"),
    "reversed": (lambda: InlineMaskedModel(lambda x: 2 * ops.stop_gradient(x) - x), "shattered"),
    "inline rounding": (lambda: InlineMaskedModel(round_finely), "shattered"),
    "high frequency": (lambda: InlineMaskedModel(lambda x: x + 1e-4 * ops.sin(2e5 * x)), "shattered"),
    "detached output": (lambda: InlineMaskedModel(postprocess=ops.stop_gradient), "shattered"),
    "saturated": (lambda: LINEAR.to_keras(activation="softmax", scale=1e4), "vanishing"),
    "one-hot": (lambda: InlineMaskedModel(postprocess=convert_to_one_hot), "vanishing"),
}


def assert_is_optimal(result):
    is_robust = get_robust_mask(result)
    assert not is_robust[RELATIVE_DISTANCE < 0.9].any()
    assert is_robust[RELATIVE_DISTANCE > 1.1].all()


def assert_is_repaired(result):
    assert_is_optimal(result)
    assert result.table.at[0, "status"] == "conclusive"
    # Gradients must have found the examples, and not the black-box attacks.
    assert set(result.arrays["found_by"][RELATIVE_DISTANCE < 0.9]) == {b"auto"}


def create_target(model):
    return TargetModel(apply_defenses(adapt_model(model, X), [], X), batch_size=128, sample_images=X)


AUDITED_NAMES = ("rounding", "reversed", "saturated", "one-hot")


@pytest.mark.fast_cases("saturated")
@pytest.mark.parametrize("name", AUDITED_NAMES)
def test_audit_detects_and_repairs_masking(name):
    build_model, kind = MASKED_MODELS[name]
    result = audit(build_model(), X, LABELS, THREAT, effort=LOW_EFFORT)
    assert_is_repaired(result)
    assert result.audit["masked"]
    assert result.audit["naive_accuracy"] > result.robust_accuracy + 0.1
    assert kind in result.audit["kinds"]


@pytest.mark.fast_cases("integer cast", "stop_gradient")
@pytest.mark.parametrize("name", [name for name in MASKED_MODELS if name not in AUDITED_NAMES])
def test_auto_repairs_masking_that_the_indicators_show(name):
    target = create_target(MASKED_MODELS[name][0]())
    assert_is_repaired(run_attack(target, X, LABELS, THREAT, AdaptiveAttack(effort=LOW_EFFORT)))
    indicators = get_indicators(target, THREAT)
    assert indicators["gradient"] in ("zero", "misleading")


def test_audit_clears_an_unmasked_model():
    result = audit(LINEAR.to_keras(activation="softmax"), X, LABELS, THREAT, effort=LOW_EFFORT)
    assert_is_optimal(result)
    assert (result.audit["masked"], result.audit["kinds"]) == (False, [])


@pytest.mark.parametrize("activation", [None, "log_softmax"])
def test_indicators_clear_an_unmasked_model(activation):
    indicators = get_indicators(create_target(LINEAR.to_keras(activation=activation)), THREAT)
    assert (indicators["gradient"], indicators["places"], indicators["saturated"]) == ("faithful", [], False)


@pytest.mark.slow
def test_auto_breaks_a_numpy_function_far_from_the_identity():
    model = LinearClassifier(2)
    x, _ = model.sample_examples(20)
    labels = model.compute_logits(x[:, ::-1]).argmax(axis=1)
    result = evaluate(
        model, x, labels, THREAT, defense=lambda x: x[:, ::-1], attack=AdaptiveAttack(effort=0.25)
    )
    relative_distance = model.compute_min_distance(x[:, ::-1], labels, "linf") / THREAT.epsilon
    assert (relative_distance > 1).mean() <= result.robust_accuracy <= (relative_distance > 0.98).mean() < 1


def test_evaluate_does_not_freeze_a_random_choice_made_in_python():
    # A seeded generator could give ten equal signs, depending on the number of batches before them.
    signs = cycle([1, 1, -1])
    model = InlineMaskedModel(postprocess=lambda logits: logits * next(signs))
    result = evaluate(model, X, LABELS, THREAT, attack="none")
    assert result.arrays["clean_pred"].shape == (40, 10)
    assert 0.2 < result.clean_accuracy < 1


def build_reshaping_model(input_shape, layer):
    return keras.Sequential([keras.Input(input_shape), layer, LINEAR.to_keras()])


EQUIVALENT_MODELS = {
    "channels first": (lambda: build_reshaping_model((3, 6, 6), layers.Permute((2, 3, 1))), 1),
    "flat": (lambda: build_reshaping_model((108,), layers.Reshape(LINEAR.shape)), 1),
    "dict": (lambda: InlineMaskedModel(postprocess=lambda z: {"features": z * 0, "logits": z}), 1),
    "tuple": (lambda: InlineMaskedModel(postprocess=lambda z: (z, z * 0)), 1),
    "range 255": (lambda: LINEAR.to_keras(layers.Rescaling(1 / 255)), 255),
}


@pytest.mark.parametrize("name", EQUIVALENT_MODELS)
def test_evaluate_accepts_other_input_and_output_formats(name):
    build_model, pixel_max = EQUIVALENT_MODELS[name]
    assert_is_optimal(evaluate(build_model(), X, LABELS, THREAT, attack=SHORT_PGD, white=pixel_max))


@pytest.mark.fast_cases("sigmoid")
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_evaluate_treats_a_single_output_as_two_classes(activation):
    model = LinearClassifier(1)
    model.kernel *= 10
    x, _ = model.sample_examples(40)
    scores = model.compute_logits(x)[:, 0]
    keras_model = model.to_keras(activation=activation)
    result = evaluate(keras_model, x, scores > 0, THREAT, attack=AdaptiveAttack(effort=LOW_EFFORT))
    expected = (np.abs(scores) > THREAT.epsilon * np.abs(model.kernel).sum()).mean()
    assert 0 < result.robust_accuracy == expected < 1


def test_evaluate_rejects_a_model_that_depends_on_its_batch():
    with pytest.raises(UnmaskError, match="training=False"):
        evaluate(InlineMaskedModel(lambda x: x - ops.mean(x, axis=0) + 0.5), X, LABELS, THREAT)


def test_evaluate_warns_if_clean_accuracy_equals_random_guessing():
    with pytest.warns(UserWarning, match="up to 255"):
        evaluate(LINEAR.to_keras(layers.Rescaling(1 / 255)), X, np.arange(40) % 5, THREAT, attack="none")


def test_evaluate_rejects_one_based_labels():
    with pytest.raises(UnmaskError, match="subtract 1"):
        evaluate(LINEAR, X, LABELS + 1, THREAT)


def mutate_input(x):
    result = x.copy()
    x[:] = 0
    return result


def test_numpy_defense_may_modify_its_input_during_an_attack():
    assert_is_optimal(evaluate(LINEAR, X, LABELS, THREAT, defense=mutate_input, attack=SHORT_PGD))


def restrict_to_perturbed_images(function):
    """Apply `function` only once the attack runs, and so inside compiled code."""
    return lambda x: function(x) if x.max() > X.max() else x


@pytest.mark.parametrize("restrict", [lambda f: f, restrict_to_perturbed_images], ids=["always", "in attack"])
@pytest.mark.parametrize(
    ("function", "error_type", "cause"),
    [(lambda x: {}["key"], KeyError, "key"), (lambda x: x * np.nan, UnmaskError, "NaN")],
)
def test_numpy_defense_error_reaches_the_caller(restrict, function, error_type, cause):
    with pytest.raises(error_type, match=cause):
        evaluate(LINEAR, X, LABELS, THREAT, defense=restrict(function), attack="bpda")


def test_numpy_defense_samples_for_each_image_from_the_seed():
    def add_noise(x):
        return x + np.random.normal(0, 0.1, x.shape[1:])

    indices = [0] * 8
    first, second = (
        evaluate(
            LINEAR, X[indices], LABELS[indices], THREAT, defense=add_noise, attack="none", batch_size=size
        )
        for size in (8, 3)
    )
    np.testing.assert_array_equal(first.arrays["clean_pred"], second.arrays["clean_pred"])
    assert len(np.unique(first.arrays["clean_pred"], axis=0)) > 4


def test_evaluate_rejects_randomness_that_appears_only_under_attack():
    model = LinearClassifier(2)
    rng = np.random.default_rng(0)
    x, labels = model.sample_examples(40)

    def add_noise_if_perturbed(batch):
        is_perturbed = np.abs(batch - 0.5).max(axis=(1, 2, 3), keepdims=True) > 0.21
        return batch + is_perturbed * rng.normal(size=batch.shape)

    with pytest.raises(UnmaskError, match="random = True"):
        evaluate(model, x, labels, Threat("linf", 0.1), defense=add_noise_if_perturbed, attack="transfer")


def test_evaluate_uses_surrogate_for_numpy_model_that_returns_labels():
    model = LinearClassifier(shape=(24, 24, 3))
    x, labels = model.sample_examples(16)
    distances = model.compute_min_distance(x, labels, "linf")
    threat = Threat("linf", float(np.median(distances)))
    result = evaluate(
        lambda x: model.compute_logits(x).argmax(axis=1),
        x,
        labels,
        threat,
        surrogate=lambda x: ops.matmul(ops.reshape(x - 0.5, (-1, len(model.kernel))), model.kernel),
        effort=LOW_EFFORT,
    )
    assert result.status == "conclusive"
    np.testing.assert_array_equal(get_robust_mask(result), distances > threat.epsilon)


def add_border(x):
    return np.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0)), constant_values=0.5)


SHAPE_CHANGING_DEFENSES = {
    "numpy crop": (lambda x: x[:, 2:-2, 2:-2], "bpda"),
    "keras layer": (layers.Cropping2D(2), "pgd"),
    "keras function": (lambda x: ops.flip(x, axis=1)[:, 2:-2, 2:-2][:, ::-1], "pgd"),
    "transfer": (lambda x: x[:, 2:-2, 2:-2], "transfer"),
}


@pytest.mark.parametrize("name", SHAPE_CHANGING_DEFENSES)
def test_evaluate_attacks_through_defense_that_changes_shape(name):
    defense, attack_name = SHAPE_CHANGING_DEFENSES[name]
    attack = PGD(
        steps=10, loss="margin", surrogate=attack_name == "bpda", ignore_defense=attack_name == "transfer"
    )
    assert_is_optimal(
        evaluate(LINEAR.to_keras(), add_border(X), LABELS, THREAT, defense=defense, attack=attack)
    )


def test_evaluate_refuses_model_that_needs_another_normalization():
    model = LINEAR.to_keras(layers.Rescaling(0.5, offset=0.5))
    with pytest.raises(
        UnmaskError, match=r"100% with pixels in \[-1, 1\].*mean=0\.5, std=0\.5\..*mean=0, std=1"
    ):
        evaluate(model, X, LABELS, THREAT, attack="none")
    assert_is_optimal(evaluate(model, X, LABELS, THREAT, attack=SHORT_PGD, mean=0.5, std=0.5))
    with warnings.catch_warnings(action="ignore"):
        assert evaluate(model, X, LABELS, THREAT, attack="none", mean=0, std=1).clean_accuracy < 0.8
    assert evaluate(model, X, LABELS, THREAT, attack="none", defense=lambda x: 2 * x - 1).clean_accuracy == 1


def test_command_line_refuses_model_that_needs_another_pixel_range(cli, tmp_path):
    LINEAR.to_keras(layers.Rescaling(1 / 255)).save(tmp_path / "mine.keras")
    np.savez(tmp_path / "mine.npz", x=X, y=LABELS)
    overrides = ["model=keras", f"model.path={tmp_path / 'mine.keras'}", "attack=none"]
    overrides += ["dataset=npz", f"dataset.path={tmp_path / 'mine.npz'}", "epsilon=0.01"]
    assert "model.white=255" in cli.expect_error(*overrides)
    cli.call(*overrides, "model.std=[0.0039216,0.0039216,0.0039216]")
    assert cli.read_summary()["clean_accuracy"].item() == 1


def test_evaluate_completes_if_numpy_functions_call_predict():
    model = LINEAR.to_keras()
    identity = keras.Sequential([keras.Input(LINEAR.shape), layers.Identity()])
    cases = [(lambda x: model.predict_on_batch(x), None), (LINEAR, lambda x: identity.predict_on_batch(x))]
    for classify, defense in cases:
        result = evaluate(classify, X, LABELS, THREAT, defense=defense, attack="none", batch_size=4)
        assert result.clean_accuracy == 1
