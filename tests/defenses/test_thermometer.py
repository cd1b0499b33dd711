import numpy as np
import pytest

from support.models import apply_stage, load_builtin_classifier, make_keys, predict_logits
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.defenses import ThermometerEncoding

ALL_UINT8_VALUES = (np.arange(256, dtype=np.float32) / 255).reshape(1, 16, 16, 1)
LEVELS = np.arange(256) // 16
EXPECTED_BITS = np.arange(16) <= LEVELS[:, None]


def test_thermometer_sets_one_bit_for_each_level_reached():
    encoded = apply_stage(ThermometerEncoding(), ALL_UINT8_VALUES)
    np.testing.assert_array_equal(encoded.reshape(256, 16), EXPECTED_BITS)


def test_thermometer_encodes_one_hot_probabilities_exactly():
    probabilities = np.eye(16, dtype=np.float32)[LEVELS].reshape(1, 16, 16, 1, 16)
    encoded = to_arrays(ThermometerEncoding().encode_probabilities(to_tensors(probabilities)))
    np.testing.assert_array_equal(encoded.reshape(256, 16), EXPECTED_BITS)


def test_thermometer_matches_art_up_to_bit_order(cifar):
    preprocessors = pytest.importorskip("art.defences.preprocessor")
    x = cifar.to_float32()[:4]
    expected, _ = preprocessors.ThermometerEncoding((0.0, 1.0), num_space=16, channels_first=False)(x)
    actual = apply_stage(ThermometerEncoding(), x)

    def sort_bit_planes(encoded):
        return sorted(map(bytes, encoded.reshape(-1, 48).T.astype(bool)))

    np.testing.assert_array_equal(actual.reshape(-1, 16).sum(axis=1), expected.reshape(-1, 16).sum(axis=1))
    assert sort_bit_planes(actual) == sort_bit_planes(expected)


def test_thermometer_bpda_uses_exact_encoding_in_forward_pass(cifar):
    defended = ThermometerEncoding().wrap(load_builtin_classifier("cifar10-compact-thermometer"))
    x = cifar.to_float32()[:4]
    np.testing.assert_array_equal(
        predict_logits(defended, x, use_surrogate=True), predict_logits(defended, x)
    )


def test_thermometer_surrogate_has_gradient_at_every_level():
    def encode(x):
        return ThermometerEncoding().bpda(x, make_keys(ALL_UINT8_VALUES)), ()

    gradient, _ = backend.compute_input_gradient(encode, to_tensors(ALL_UINT8_VALUES))
    np.testing.assert_array_equal(to_arrays(gradient), 16)
