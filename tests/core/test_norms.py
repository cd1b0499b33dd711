import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.models import make_keys
from unmask import Threat
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.norms import LpBall, l2_normalize

SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]))


def project(norm, x_adv, x, epsilon):
    return to_arrays(LpBall(norm).project(*to_tensors((x_adv, x, np.full(len(x), epsilon, np.float32)))))


@given(st.sampled_from(["linf", "l2"]), SHAPES, st.floats(0, 1), st.integers(0, 99))
def test_project_is_inside_ball_and_idempotent(norm, shape, epsilon, seed):
    rng = np.random.default_rng(seed)
    x = rng.random((4, *shape), np.float32)
    projected = project(norm, x + rng.standard_normal(x.shape, np.float32), x, epsilon)
    assert Threat(norm, epsilon).contains(x, projected).all()
    np.testing.assert_allclose(project(norm, projected, x, epsilon), projected, atol=1e-6)


@pytest.mark.parametrize("epsilon", [1e-3, 2.59, 14.95])
def test_project_l2_is_within_tolerance_on_large_images(epsilon):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.4, 0.6, (4, 299, 299, 3)).astype(np.float32)
    projected = project("l2", x + rng.standard_normal(x.shape, np.float32), x, epsilon)
    assert Threat("l2", epsilon).contains(x, projected).all()
    assert not Threat("l2", 0.9 * epsilon).contains(x, projected).any()


def test_project_l2_keeps_interior_points():
    x = np.full((1, 2, 2, 1), 0.5, np.float32)
    np.testing.assert_array_equal(project("l2", x + 0.01, x, epsilon=1.0), x + 0.01)


def test_l2_normalize_handles_zero_and_tiny_rows():
    rows = np.float32([[0, 0], [3e-30, 4e-30], [3, -4]])
    np.testing.assert_allclose(to_arrays(l2_normalize(to_tensors(rows))), [[0, 0], [0.6, 0.8], [0.6, -0.8]])


def test_sample_uniform_l2_has_a_quarter_of_the_disk_within_half_the_radius():
    points = to_arrays(LpBall("l2").sample_uniform(make_keys(range(4000)), (2,)))
    assert (np.linalg.norm(points, axis=1) < 0.5).mean() == pytest.approx(0.25, abs=0.025)
