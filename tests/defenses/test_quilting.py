import numpy as np
import pytest
from scipy.spatial.distance import cdist

from support.models import apply_stage, make_keys, read_builtin_weights
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.core.errors import DataError
from unmask.defenses.quilting import PatchIndex, Quilting, stitch_patches


@pytest.mark.parametrize("patch_count", [40, 5000])
def test_patch_index_matches_brute_force(cifar, patch_count):
    index = PatchIndex(
        read_builtin_weights("cifar10-quick-patches")["patches"][:patch_count] / np.float32(255)
    )
    images = cifar.to_float32()[:10, :30, :30]
    queries = images.reshape(10, 6, 5, 6, 5, 3).swapaxes(2, 3).reshape(-1, 5, 5, 3)
    distances = cdist(
        queries.reshape(len(queries), -1), index.patches.reshape(patch_count, -1), "sqeuclidean"
    )
    actual = np.take_along_axis(distances, index.find_nearest(queries, count=10), axis=1)
    np.testing.assert_allclose(actual, np.sort(distances, axis=1)[:, :10], atol=1e-4)


def test_stitch_patches_matches_sequential_raster_order():
    patches = np.random.default_rng(0).random((3, 4, 5, 5, 3), np.float32)
    expected = np.zeros((11, 14, 3))
    for row, column, i, j in np.ndindex(3, 4, 5, 5):
        patch = patches[row, column]
        left_seam = 0
        if column > 0:
            left_seam = np.square(patch[i, :2] - patches[row, column - 1, i, 3:]).sum(axis=1).argmin()
        upper_seam = 0
        if row > 0:
            upper_seam = np.square(patch[:2, j] - patches[row - 1, column, 3:, j]).sum(axis=1).argmin()
        if j >= left_seam and i >= upper_seam:
            expected[3 * row + i, 3 * column + j] = patch[i, j]
    np.testing.assert_array_equal(stitch_patches(patches)[:11, :14], expected)


def test_quilting_reconstructs_image_from_its_own_patches(cifar):
    pixels = cifar.pixels[0, :11, :11]
    patches = np.stack([pixels[top : top + 5, left : left + 5] for top in (0, 3, 6) for left in (0, 3, 6)])
    x = pixels[None] / np.float32(255)
    np.testing.assert_array_equal(apply_stage(Quilting({"patches": patches}, neighbours=1), x), x)


def test_quilting_rejects_unsupported_channel_count():
    stage = Quilting({"patches": np.zeros((10, 5, 5, 3), np.uint8)})
    with pytest.raises(DataError, match="1 or 3 channels, but these have 4"):
        apply_stage(stage, np.zeros((1, 8, 8, 4), np.float32))


def test_quilting_surrogate_moves_output_further_than_identity(cifar):
    stage = Quilting({"patches": read_builtin_weights("cifar10-quick-patches")["patches"][:4000]})
    x = cifar.to_float32()[:4, :, :29]
    output_gradient = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)

    def project_output(images):
        outputs = stage.bpda(images, make_keys(x))
        return outputs * to_tensors(output_gradient), outputs

    def measure_response(direction):
        step = 0.02 * direction / np.sqrt(np.square(direction).mean())
        changes = [apply_stage(stage, x + step, key) - apply_stage(stage, x - step, key) for key in range(3)]
        return np.sum(changes * output_gradient)

    gradient, outputs = to_arrays(backend.compute_input_gradient(project_output, to_tensors(x)))
    np.testing.assert_array_equal(outputs, apply_stage(stage, x))
    assert measure_response(gradient) > 2 * measure_response(output_gradient) > 0
