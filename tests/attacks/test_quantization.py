import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmask import Threat
from unmask.attacks.quantization import round_to_grid


@given(st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.integers(0, 99))
def test_round_to_grid_is_on_the_grid_and_inside_the_threat_model(norm, epsilon, seed):
    rng = np.random.default_rng(seed)
    x = rng.choice(np.float32([0, 1, 77, 254, 255]), (3, 4, 5, 3)) / np.float32(255)
    threat = Threat(norm, epsilon)
    noise = rng.normal(size=x.shape)
    x_adv = (x + epsilon * noise / threat.compute_distance(0 * x, noise)[:, None, None, None]).clip(0, 1)
    rounded = round_to_grid(x_adv.astype(np.float32), x, threat)
    np.testing.assert_array_equal(rounded, np.rint(rounded * 255).astype(np.uint8) / np.float32(255))
    assert threat.contains(x, rounded).all()
    assert np.abs(rounded - x_adv).max() < 1.001 / 255


def test_round_to_grid_keeps_the_l2_norm_of_changes_below_half_a_level():
    x = np.full((1, 10, 10, 1), 100, np.float32) / np.float32(255)
    threat = Threat("l2", 4 / 255)
    rounded = round_to_grid(x + np.float32(0.4 / 255), x, threat)
    assert threat.compute_distance(x, rounded) == pytest.approx(threat.epsilon, rel=0.04)
