import numpy as np
import pytest

from support.models import read_builtin_weights
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.models.pixelcnn import PixelCNN, compute_log_probabilities

SHAPE = (5, 5, 3)
VALUE_COUNT = 75


@pytest.fixture(scope="module")
def model():
    return PixelCNN.from_arrays(read_builtin_weights("cifar10-quick-pixelcnn"))


def test_pixelcnn_is_causal(model, cifar):
    def predict_parameters(pixels):
        mixtures = to_arrays(model.call(to_tensors(pixels.reshape(-1, *SHAPE))))
        parameters = np.stack([np.concatenate(mixture, axis=-1) for mixture in mixtures], axis=3)
        return parameters.reshape(len(pixels), VALUE_COUNT, -1)

    pixels = cifar.pixels[0, :5, :5].astype(np.float32).reshape(1, VALUE_COUNT)
    perturbed = pixels + 40 * np.eye(VALUE_COUNT, dtype=np.float32)
    # Entry (i, j): whether value i affects the distribution of value j.
    affects = np.abs(predict_parameters(perturbed) - predict_parameters(pixels)).max(axis=-1) > 1e-3
    assert not np.tril(affects).any()
    assert np.diagonal(affects, offset=15).all()


def test_compute_log_probabilities_is_normalized(model, cifar):
    mixture = model.call(to_tensors(cifar.pixels[:1].astype(np.float32)))[2]
    log_probabilities = compute_log_probabilities(mixture, to_tensors(np.arange(256, dtype=np.float32)))
    np.testing.assert_allclose(np.exp(to_arrays(log_probabilities)).sum(axis=-1), 1, atol=1e-4)


def test_compute_bits_per_value_separates_natural_images_from_noise(model, cifar):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3))
    pixels = np.float32([cifar.pixels[0], noise])
    natural_bits, noise_bits = to_arrays(model.compute_bits_per_value(to_tensors(pixels)))
    # No model compresses uniform noise to less than 8 bits for each value.
    assert 1 < natural_bits < 5
    assert noise_bits > 8
