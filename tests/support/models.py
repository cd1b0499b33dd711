"""Small classifiers and stages with known answers."""

import keras
import numpy as np
from keras import ops

from unmask.core import keys as prng
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.backend.host_callback import propagate_host_errors
from unmask.core.classifier import Classifier, ForwardOptions, Prediction
from unmask.core.stage import Stage
from unmask.models.adapters.keras_classifier import KerasClassifier
from unmask.models.architectures import ARCHITECTURES
from unmask.models.weights import BUILTIN_WEIGHTS_DIRECTORY, Checkpoint, assign_weights

SHAPE = (6, 6, 3)


class LinearClassifier(Classifier):
    """A linear model, whose minimum adversarial distance has a closed form."""

    def __init__(self, class_count=5, shape=SHAPE, seed=0):
        self.shape = shape
        self.bias = np.zeros(class_count, np.float32)
        self.kernel = (
            np.random.default_rng(seed).normal(size=(np.prod(shape), class_count)).astype(np.float32)
        )

    def predict(self, x, keys, options):
        return Prediction(
            ops.matmul(ops.reshape(x - 0.5, (-1, len(self.kernel))), self.kernel)
            + ops.convert_to_tensor(self.bias)
        )

    def compute_logits(self, x):
        return (x.reshape(len(x), -1) - 0.5) @ self.kernel + self.bias

    def sample_examples(self, count, seed=1):
        """Images far enough from 0 and 1 that the closed form holds, and their predicted labels."""
        x = np.random.default_rng(seed).uniform(0.3, 0.7, (count, *self.shape)).astype(np.float32)
        return x, self.compute_logits(x).argmax(axis=1)

    def compute_min_distance(self, x, labels, norm):
        """The minimum over classes of the logit difference, divided by the dual norm of its gradient."""
        logits = self.compute_logits(x)
        differences = logits[np.arange(len(x)), labels, None] - logits
        gradients = self.kernel.T[labels, :, None] - self.kernel
        dual_norms = np.linalg.norm(gradients, 1 if norm == "linf" else 2, axis=1)
        return np.where(dual_norms > 0, differences / (dual_norms + 1e-30), np.inf).min(axis=1)

    def move_past_boundary(self, x, labels, distance):
        """For two classes: the images at the signed l2 `distance` beyond the boundary."""
        normal = (self.kernel[:, 1] - self.kernel[:, 0]).reshape(self.shape)
        direction = (1 - 2 * labels)[:, None, None, None] * normal / np.linalg.norm(normal)
        boundary_distance = self.compute_min_distance(x, labels, "l2")[:, None, None, None]
        return (x + (boundary_distance + distance) * direction).astype(np.float32)

    def to_keras(self, *input_layers, activation=None, scale=1.0):
        dense = keras.layers.Dense(self.kernel.shape[1], activation=activation)
        model = keras.Sequential([keras.Input(self.shape), *input_layers, keras.layers.Flatten(), dense])
        dense.set_weights([scale * self.kernel, scale * (self.bias - 0.5 * self.kernel.sum(axis=0))])
        return model


class GaussianNoise(Stage):
    """Treated as a user's stochastic code, so it runs eagerly."""

    random = True

    def __init__(self, standard_deviation):
        self.standard_deviation = standard_deviation

    def __call__(self, x, keys):
        return x + self.standard_deviation * prng.normal(keys, tuple(x.shape[1:]))


class TrustedGaussianNoise(GaussianNoise):
    """Treated as a built-in stage, so it is compiled."""

    is_trusted = True


def read_builtin_weights(name):
    return Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, name).read()


def load_builtin_model(name="cifar10-compact-plain"):
    arrays = read_builtin_weights(name)
    side = 32 if name.startswith("cifar10") else 28
    model = ARCHITECTURES["compact"]((side, side, arrays["down0_conv/kernel"].shape[2]))
    assign_weights(model.weights, arrays)
    return model


def load_builtin_classifier(name="cifar10-compact-plain"):
    return KerasClassifier(load_builtin_model(name))


def make_keys(x, sample=0):
    return to_tensors(prng.derive_image_keys(0, np.arange(len(x)), "test", sample))


def apply_stage(stage, x, sample=0):
    with propagate_host_errors():
        return to_arrays(stage(to_tensors(x), make_keys(x, sample)))


def predict_logits(classifier, x, sample=0, **options):
    with propagate_host_errors():
        return to_arrays(
            classifier.predict(to_tensors(x), make_keys(x, sample), ForwardOptions(**options)).logits
        )
