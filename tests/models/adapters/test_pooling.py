from functools import partial

import keras
import numpy as np
import pytest

from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.models.adapters.pooling import sliced_max_pool


def compute_gradient_and_output(pool, x):
    return to_arrays(backend.compute_input_gradient(lambda images: (pool(images) ** 2, pool(images)), x))


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("window", "stride"), [(2, 2), (3, 2), (3, 1), (2, 3), ((1, 4), (2, 3))])
def test_sliced_max_pool_matches_layer_on_ties(window, stride, padding):
    layer = keras.layers.MaxPooling2D(window, stride, padding)
    x = to_tensors(np.random.default_rng(0).integers(-4, 0, (2, 8, 11, 3)).astype(np.float32))
    actual_gradient, actual_output = compute_gradient_and_output(partial(sliced_max_pool, layer), x)
    expected_gradient, expected_output = compute_gradient_and_output(layer, x)
    np.testing.assert_array_equal(actual_output, expected_output)
    np.testing.assert_array_equal(actual_gradient, expected_gradient)
