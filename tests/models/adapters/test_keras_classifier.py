import keras
import numpy as np
import pytest
from keras import layers

from support.models import predict_logits
from unmask.models.adapters.keras_classifier import KerasClassifier


class CustomLayer(layers.Layer):
    def call(self, x):
        return x


def create_classifier(layer, size=4):
    return KerasClassifier(
        keras.Sequential([keras.Input((size, size, 2)), layer, layers.GlobalAveragePooling2D()])
    )


@pytest.mark.parametrize(
    ("create_layer", "expected"),
    [(layers.ReLU, False), (CustomLayer, True), (lambda: layers.Lambda(lambda x: x), True)],
    ids=["stock", "custom", "lambda"],
)
def test_keras_classifier_detects_user_tensor_code(create_layer, expected):
    assert create_classifier(create_layer()).properties.runs_user_tensor_code == expected


def test_keras_classifier_runs_in_inference_mode():
    x = np.random.default_rng(0).random((3, 4, 4, 2), np.float32)
    logits = predict_logits(create_classifier(layers.Dropout(0.5)), x)
    np.testing.assert_allclose(logits, x.mean(axis=(1, 2)), atol=1e-6)
