import keras
import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist

from support.models import LinearClassifier, load_builtin_classifier, make_keys
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.classifier import ForwardOptions
from unmask.core.errors import ConfigError, ModelError
from unmask.defenses import CropEnsemble, LidDetector
from unmask.defenses.lid import LidFeatures


@pytest.fixture(scope="module")
def network():
    return load_builtin_classifier("cifar10-compact-plain")


@pytest.fixture(scope="module")
def references(cifar):
    images = np.random.default_rng(0).random((30, 32, 32, 3), np.float32)
    images[:20] = 0.8 * cifar.to_float32()
    return images


def compute_features(features, x):
    return to_arrays(features(to_tensors(x), make_keys(x), ForwardOptions())[1])


def estimate_lid_in_numpy(model, x, references):
    relu_outputs = [layer.output for layer in model.layers if isinstance(layer, keras.layers.ReLU)]
    extractor = keras.Model(model.input, [*relu_outputs, model.output])

    def compute_activations(images):
        outputs = to_arrays(extractor(images))
        activations = [images, *outputs, special.softmax(outputs[-1], axis=1)]
        return [layer.reshape(len(images), -1) for layer in activations]

    estimates = []
    for queries, points in zip(compute_activations(x), compute_activations(references), strict=True):
        distances = np.sort(cdist(queries, points))[:, :20]
        estimates.append(-20 / np.log(distances / distances[:, -1:]).sum(axis=1))
    return np.stack(estimates, axis=1)


def test_lid_features_match_numpy(network, references, cifar):
    x = cifar.to_float32()[:5]
    expected = estimate_lid_in_numpy(network.model, x, references)
    np.testing.assert_allclose(compute_features(LidFeatures(network, references), x), expected, rtol=5e-3)


def test_lid_detector_score_is_linear_in_features(network, references, cifar):
    x = cifar.to_float32()[:3]
    pixels = np.rint(255 * references).astype(np.uint8)
    coefficients = np.linspace(0.1, 1, 9, dtype=np.float32)
    weights = {"references": pixels, "coefficients": coefficients, "threshold": np.float32([7])}
    defended = LidDetector(weights).wrap(network)
    scores = to_arrays(defended.predict(to_tensors(x), make_keys(x), ForwardOptions()).detector_score)
    expected = estimate_lid_in_numpy(network.model, x, pixels / np.float32(255)) @ coefficients
    assert defended.properties.has_detector
    np.testing.assert_allclose(scores + 7, expected, rtol=5e-3)


@pytest.mark.parametrize("indices", [[0] * 25, [*range(20)] * 2], ids=["identical", "pairs"])
def test_lid_features_are_finite_and_batch_independent_with_duplicate_references(network, cifar, indices):
    x = cifar.to_float32()
    features = LidFeatures(network, x[indices])
    in_batch = compute_features(features, x[[0, 0, 5]])
    assert np.isfinite(in_batch).all()
    np.testing.assert_allclose(compute_features(features, x[:1])[0, :7], in_batch[0, :7], rtol=1e-2)


def test_lid_features_reject_model_without_activations(references):
    with pytest.raises(ModelError, match="no activation"):
        LidFeatures(LinearClassifier(shape=(32, 32, 3)), references)


def test_lid_features_reject_averaging_defense(network, references):
    with pytest.raises(ConfigError, match="averages several passes"):
        LidFeatures(CropEnsemble(passes=2).wrap(network), references)
