"""Properties that every stochastic preprocessing stage must have."""

import numpy as np
import pytest

from support.models import LinearClassifier, apply_stage, make_keys, predict_logits, read_builtin_weights
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.core.classifier import ForwardOptions
from unmask.defenses import Quilting, RandomRotation, TotalVariationMinimization
from unmask.defenses.crop import RandomCrop
from unmask.defenses.randomization import ResizeAndPad

STEP_SIZE = 1e-2


@pytest.fixture(scope="module")
def stages():
    patches = read_builtin_weights("cifar10-quick-patches")["patches"][:2000]
    return {
        "crop": RandomCrop(),
        "randomization": ResizeAndPad(preserve_size=True),
        "rotation": RandomRotation(),
        "tv": TotalVariationMinimization(),
        "quilting": Quilting({"patches": patches}),
    }


@pytest.mark.parametrize("name", ["crop", "randomization", "rotation", "tv", "quilting"])
def test_stage_output_depends_on_key_but_not_on_batch(stages, cifar, name):
    stage = stages[name]
    x = cifar.to_float32()[[0] * 6]
    outputs = apply_stage(stage, x)
    assert stage.random
    assert len({image.tobytes() for image in outputs}) > 3
    assert not np.array_equal(outputs, apply_stage(stage, x, 1))
    np.testing.assert_allclose(outputs[:2], apply_stage(stage, x[:2]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("crop", 1e-2), ("randomization", 1e-2), ("rotation", 1e-2), ("tv", 0.5)]
)
def test_stage_gradient_belongs_to_sample_of_forward_pass(stages, cifar, name, tolerance):
    defended = stages[name].wrap(LinearClassifier(shape=(32, 32, 3)))
    x = cifar.to_float32()[:3]

    def compute_gradient(sample):
        def compute_first_logit(images):
            options = ForwardOptions(use_surrogate=True)
            return defended.predict(images, make_keys(x, sample), options).logits[:, 0], ()

        return to_arrays(backend.compute_input_gradient(compute_first_logit, to_tensors(x))[0])

    def measure_derivative(direction):
        change = predict_logits(defended, x + STEP_SIZE * direction) - predict_logits(defended, x)
        return change[:, 0].sum() / STEP_SIZE

    gradient = compute_gradient(sample=0)
    derivative = measure_derivative(gradient)
    assert derivative == pytest.approx(np.square(gradient).sum(), rel=tolerance)
    assert measure_derivative(compute_gradient(sample=1)) < 0.8 * derivative
