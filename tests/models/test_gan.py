import numpy as np
import pytest

from unmask.core.backend.active import to_arrays
from unmask.models import gan


@pytest.mark.parametrize("build_generator", [gan.build_dense_generator, gan.build_convolutional_generator])
def test_generator_outputs_valid_images_for_critic(build_generator):
    latents = 10 * np.random.default_rng(0).standard_normal((2, gan.LATENT_SIZE), np.float32)
    images = to_arrays(build_generator()(latents))
    assert images.shape == (2, 28, 28, 1)
    assert 0 <= images.min() < images.max() <= 1
    assert gan.build_critic(base_filters=4)(images).shape == (2, 1)
