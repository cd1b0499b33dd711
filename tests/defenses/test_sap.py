import numpy as np
import pytest
from keras import ops
from scipy import special

from support.models import LinearClassifier, load_builtin_classifier, make_keys, predict_logits
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.core.classifier import ForwardOptions
from unmask.core.errors import ModelError
from unmask.defenses import StochasticActivationPruning
from unmask.defenses.sap import SAMPLING_MODES, prune_activations
from unmask.models.adapters.keras_classifier import KerasClassifier


@pytest.fixture(scope="module")
def network():
    return load_builtin_classifier("mnist-compact-plain")


def test_prune_activations_matches_sampling_with_replacement():
    activations = np.float32([0, 0.1, 0.5, 1, -2, 4])
    rows = np.tile(activations, (20_000, 1))
    pruned = to_arrays(prune_activations(to_tensors(rows), make_keys(rows)))
    probabilities = np.abs(activations) / np.abs(activations).astype(float).sum()
    is_sampled = np.random.default_rng(0).multinomial(len(activations), probabilities, size=len(rows)) > 0
    np.testing.assert_allclose((pruned != 0).mean(axis=0), is_sampled.mean(axis=0), atol=0.015)
    np.testing.assert_allclose(pruned.mean(axis=0), activations, atol=0.03)


def test_prune_activations_handles_all_zero_activations():
    assert not to_arrays(prune_activations(ops.zeros((2, 5)), make_keys(range(2)))).any()


@pytest.mark.parametrize("sampling", SAMPLING_MODES)
def test_sap_samples_for_each_image_independently_of_batch(network, digits, sampling):
    defended = StochasticActivationPruning(sampling=sampling).wrap(network)
    x = digits.to_float32()[[0, 0, 1]]
    logits = predict_logits(defended, x)
    assert np.abs(logits[0] - logits[1]).max() > 0.05
    np.testing.assert_allclose(predict_logits(defended, x[:1])[0], logits[0], atol=1e-3)
    np.testing.assert_allclose(predict_logits(defended, x, use_surrogate=True), logits, atol=1e-5)


def test_sap_surrogate_has_gradient_of_unpruned_network(network, digits):
    x = digits.to_float32()[:2]

    def compute_gradient(classifier):
        def compute_first_logit(images):
            options = ForwardOptions(use_surrogate=True)
            return classifier.predict(images, make_keys(x), options).logits[:, 0], ()

        return to_arrays(backend.compute_input_gradient(compute_first_logit, to_tensors(x))[0])

    defended = StochasticActivationPruning().wrap(network)
    np.testing.assert_allclose(compute_gradient(defended), compute_gradient(network), atol=1e-5)


def test_sap_averaging_reduces_variance(network, digits):
    x = digits.to_float32()[:3]

    def measure_deviation(passes):
        defended = StochasticActivationPruning(passes=passes).wrap(network)
        samples = [special.log_softmax(predict_logits(defended, x, sample), axis=1) for sample in range(4)]
        return np.std(samples, axis=0).mean()

    assert measure_deviation(passes=30) < measure_deviation(passes=1) / 2


def test_sap_rejects_model_without_activations():
    model = LinearClassifier()
    x, _ = model.sample_examples(2)
    with pytest.raises(ModelError, match="no activation"):
        predict_logits(StochasticActivationPruning().wrap(KerasClassifier(model.to_keras())), x)
