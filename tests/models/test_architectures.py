import numpy as np
import pytest

from support.models import predict_logits, read_builtin_weights
from unmask.core.backend.active import to_arrays
from unmask.models.adapters.keras_classifier import KerasClassifier
from unmask.models.architectures import ARCHITECTURES
from unmask.models.weights import get_weight_arrays


def count_trainable_parameters(model):
    return sum(np.prod(variable.shape) for variable in model.trainable_variables)


def test_compact_variables_match_builtin_checkpoint():
    actual = get_weight_arrays(ARCHITECTURES["compact"]((28, 28, 1)).weights)
    expected = read_builtin_weights("mnist-compact-plain")
    assert {name: array.shape for name, array in actual.items()} == {
        name: array.shape for name, array in expected.items()
    }


def test_madry_cnn_has_expected_parameter_count():
    convolutions = (5 * 5 * 1 + 1) * 32 + (5 * 5 * 32 + 1) * 64
    dense_layers = (7 * 7 * 64 + 1) * 1024 + (1024 + 1) * 10
    assert count_trainable_parameters(ARCHITECTURES["madry_cnn"]((28, 28, 1))) == convolutions + dense_layers


def test_wrn_34_10_has_46_million_parameters_and_standardizes_input():
    model = ARCHITECTURES["wrn_34_10"]((8, 8, 3))
    x = np.random.default_rng(0).random((1, 8, 8, 3), np.float32)
    logits = to_arrays(model(np.concatenate([x, 0.5 * x + 0.25])))
    assert round(count_trainable_parameters(model) / 1e6) == 46
    np.testing.assert_allclose(logits[0], logits[1], atol=1e-3 * np.abs(logits).max())


@pytest.mark.parametrize("channels", [1, 3, 48])
def test_resnet20_has_expected_parameter_count(channels):
    stem = 9 * channels * 16
    stages = 9 * (6 * 16 * 16 + 16 * 32 + 5 * 32 * 32 + 32 * 64 + 5 * 64 * 64)
    batch_norms = 2 * (7 * 16 + 6 * 32 + 6 * 64)
    head = (64 + 1) * 10
    model = ARCHITECTURES["resnet20"]((32, 32, channels))
    # 269,722 for RGB images: the 0.27 million of He et al.
    assert count_trainable_parameters(model) == stem + stages + batch_norms + head
    assert get_weight_arrays(model.weights)["stem/kernel"].shape == (3, 3, channels, 16)


def test_resnet20_exposes_19_activations_at_three_resolutions():
    classifier = KerasClassifier(ARCHITECTURES["resnet20"]((32, 32, 3)))
    shapes = []

    def record_shape(point, tensor):
        if point.is_activation:
            shapes.append(tuple(tensor.shape[1:]))
        return tensor

    logits = predict_logits(classifier, np.zeros((2, 32, 32, 3), np.float32), hook=record_shape)
    assert logits.shape == (2, 10)
    assert shapes == [(32, 32, 16)] * 7 + [(16, 16, 32)] * 6 + [(8, 8, 64)] * 6
    assert not classifier.properties.runs_user_tensor_code
