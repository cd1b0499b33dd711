import numpy as np
import pytest
from scipy import special

from support.models import make_keys, read_builtin_weights
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.defenses import PixelDefend

RADIUS = 16


def select_value(log_weights, means, log_scales, value):
    """Maximize the mixture's probability mass within `RADIUS` of `value`, in float64."""
    candidates = np.arange(max(value - RADIUS, 0), min(value + RADIUS, 255) + 1)
    upper = (np.where(candidates == 255, np.inf, candidates + 0.5) - means) / np.exp(log_scales)
    lower = (np.where(candidates == 0, -np.inf, candidates - 0.5) - means) / np.exp(log_scales)
    # Above the mean, the mirrored difference avoids cancellation.
    mass = np.where(
        lower > 0, special.expit(-lower) - special.expit(-upper), special.expit(upper) - special.expit(lower)
    )
    return candidates[(np.exp(log_weights) * mass).sum(axis=0).argmax()]


def decode_naively(model, pixels):
    """PixelDefend as its paper defines it: one pass of the whole network for each value."""
    pixels = pixels.astype(np.float32)
    predict_mixtures = backend.compile(model.call, model.weights)
    for row, column, channel in np.ndindex(pixels.shape[1:]):
        mixture = to_arrays(predict_mixtures(to_tensors(pixels))[channel])
        for index, image in enumerate(pixels):
            parameters = (parameter[index, row, column, :, None].astype(float) for parameter in mixture)
            image[row, column, channel] = select_value(*parameters, int(image[row, column, channel]))
    return pixels


@pytest.mark.parametrize(("height", "width"), [(12, 6), (5, 9)])
def test_pixeldefend_matches_naive_decoder(cifar, height, width):
    stage = PixelDefend(read_builtin_weights("cifar10-quick-pixelcnn"), radius=RADIUS)
    pixels = cifar.pixels[:3, 10 : 10 + height, :width]
    purify = backend.compile(stage, stage.get_variables())
    purified = np.rint(255 * to_arrays(purify(to_tensors(pixels / np.float32(255)), make_keys(pixels))))
    np.testing.assert_array_equal(purified, decode_naively(stage.model, pixels))
    assert 0 < np.abs(purified - pixels).max() <= RADIUS
