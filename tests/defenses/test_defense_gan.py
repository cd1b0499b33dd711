import numpy as np
import pytest

from support.models import make_keys, read_builtin_weights
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.defenses import DefenseGAN


@pytest.fixture(scope="module")
def weights():
    return read_builtin_weights("mnist-quick-gan")


def test_defense_gan_reconstructs_generated_image(weights):
    stage = DefenseGAN(weights)
    x = to_arrays(stage.decode(np.random.default_rng(0).standard_normal((3, 128), np.float32)))
    project = backend.compile(stage, stage.get_variables())
    first, second = (to_arrays(project(to_tensors(x), make_keys(x, sample))) for sample in range(2))
    assert np.square(first - x).mean() < 0.1 * np.square(x - x[[1, 2, 0]]).mean()
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("tangent", [True, False])
def test_defense_gan_surrogate_is_projection_or_identity(weights, digits, tangent):
    stage = DefenseGAN(weights, restarts=1, steps=5, tangent=tangent)
    x = digits.to_float32()[:1]
    direction = np.random.default_rng(0).standard_normal(x.shape, np.float32)

    def compute_loss(images):
        output = stage.bpda(images, make_keys(x))
        return output * direction, output

    gradient, output = to_arrays(backend.compute_input_gradient(compute_loss, to_tensors(x)))
    np.testing.assert_allclose(output, to_arrays(stage(to_tensors(x), make_keys(x))), atol=1e-6)
    if tangent:
        # A contraction onto 128 of 784 dimensions keeps at most about 16% of a random direction.
        assert 0 < np.sum(gradient * direction) < 0.25 * np.square(direction).sum()
    else:
        np.testing.assert_array_equal(gradient, direction)
