import numpy as np
import pytest
from scipy import ndimage

from support.models import apply_stage, make_keys
from unmask.core import keys as prng
from unmask.core.backend.active import to_arrays
from unmask.defenses.crop import RandomCrop, compute_crop_size


def test_random_crop_matches_scipy_bilinear_zoom(cifar):
    x = cifar.to_float32()[:1]
    top, left = (8 * to_arrays(prng.uniform(prng.fold_in(make_keys(x), axis))).item() for axis in (1, 2))
    offsets = np.linspace(0, 23, 32)
    coordinates = np.meshgrid(top + offsets, left + offsets, range(3), indexing="ij")
    expected = ndimage.map_coordinates(x[0], coordinates, order=1)
    np.testing.assert_allclose(apply_stage(RandomCrop(), x)[0], expected, atol=1e-4)


@pytest.mark.parametrize(("image_size", "expected"), [(32, 24), (224, 90), (299, 90), (598, 180)])
def test_compute_crop_size(image_size, expected):
    assert compute_crop_size(image_size) == expected
