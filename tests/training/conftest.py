import keras
import pytest
from keras import layers

from support.models import load_builtin_classifier
from unmask import Threat
from unmask.models.architectures import ARCHITECTURES
from unmask.models.weights import get_weight_arrays
from unmask.training.job import TrainingJob


def build_tiny_model(input_shape):
    """A classifier that compiles quickly, with a convolution, batch normalization and a dense layer."""
    images = keras.Input(input_shape)
    features = layers.Conv2D(8, kernel_size=8, strides=4, name="convolution")(images)
    features = layers.BatchNormalization(momentum=0.5, name="normalization")(features)
    features = layers.Flatten()(layers.ReLU()(features))
    return keras.Model(images, layers.Dense(10, name="logits")(features))


@pytest.fixture
def job(tmp_path, digits, monkeypatch):
    """A job on the sample digits. Warm starts get random weights, so accuracy can only come from training."""
    monkeypatch.setitem(ARCHITECTURES, "tiny", build_tiny_model)

    def create_initial_weights(recipe_name):
        channel_count = 16 if recipe_name == "thermometer" else 1
        return get_weight_arrays(build_tiny_model((28, 28, channel_count)).weights)

    return TrainingJob(
        dataset_name="mnist",
        train_set=digits,
        test_set=digits,
        architecture="tiny",
        is_full_scale=False,
        threat=Threat("linf", 0.05),
        seed=0,
        checkpoint_directory=tmp_path / "checkpoints",
        report_progress=lambda *progress: None,
        load_initial_weights=create_initial_weights,
        build_classifier=load_builtin_classifier,
        steps=2,
        attack_steps=1,
    )
