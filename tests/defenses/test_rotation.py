import numpy as np
from scipy import ndimage

from unmask.core.backend.active import to_arrays, to_tensors
from unmask.defenses.rotation import rotate_images


def test_rotate_images_matches_scipy(cifar):
    x = cifar.to_float32()[:2, :, :27]
    degrees = np.float32([20, -45])
    rotated = to_arrays(rotate_images(to_tensors(x), to_tensors(np.radians(degrees))))
    for image, angle, actual in zip(x, degrees, rotated, strict=True):
        expected = ndimage.rotate(image, angle, reshape=False, order=1, mode="grid-constant")
        np.testing.assert_allclose(actual, expected, atol=1e-4)
