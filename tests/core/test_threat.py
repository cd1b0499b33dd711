import numpy as np
import pytest

from unmask import Threat


def test_compute_distance_l2_is_euclidean_norm():
    x = np.zeros((1, 10, 10, 1), np.float32)
    assert Threat("l2", 1).compute_distance(x, x + 0.5) == pytest.approx(5)


@pytest.mark.parametrize("value", [0.5 + 8 / 255 + 1e-6, np.nan])
def test_contains_rejects_one_invalid_value(value):
    x = np.full((1, 2, 2, 1), 0.5, np.float32)
    x_adv = x.copy()
    x_adv[0, 0, 0] = value
    assert not Threat("linf", "8/255").contains(x, x_adv)[0]


def test_contains_rejects_values_outside_pixel_range():
    x = np.zeros((1, 2, 2, 1), np.float32)
    assert not Threat("linf", 0.1).contains(x, x - 0.01)[0]


@pytest.mark.parametrize(
    ("norm", "epsilon", "cause"),
    [
        ("l1", 1, "Unknown norm"),
        ("linf", 8, "8/255"),
        ("l2", -1, "negative"),
        *[("l2", text, "not a number") for text in ("1/0", "1/", "/2", "1/2/3", "1/inf", "1/nan", "nan")],
    ],
)
def test_threat_raises_value_error_for_invalid_argument(norm, epsilon, cause):
    with pytest.raises(ValueError, match=cause):
        Threat(norm, epsilon)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8/255", 8 / 255),
        ("0.25/255", 1 / 1020),
        ("8. / 255.", 8 / 255),
        (".5/255.0", 1 / 510),
        ("1e-2", 0.01),
    ],
)
def test_threat_parses_decimals_on_both_sides_of_a_fraction(text, expected):
    assert Threat("linf", text).epsilon == expected
