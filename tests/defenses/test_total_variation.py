import numpy as np
import pytest
from scipy import optimize, sparse

from support.models import apply_stage, make_keys
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.defenses import TotalVariationMinimization
from unmask.defenses.total_variation_solvers import solve_split_bregman

SIZE = 10


@pytest.fixture(scope="module")
def stage():
    return TotalVariationMinimization(solver="converged")


@pytest.fixture(scope="module")
def x(cifar):
    return cifar.to_float32()[:1, 8 : 8 + SIZE, 8 : 8 + SIZE, :1]


def test_converged_solver_reaches_objective_of_lbfgs(stage, x):
    mask = to_arrays(stage.sample_mask(x, make_keys(x))).ravel()
    values = x.ravel().astype(float)
    difference = sparse.diags([-1.0, 1.0], [0, 1], (SIZE - 1, SIZE))
    identity = sparse.eye(SIZE)
    differences = sparse.vstack([sparse.kron(difference, identity), sparse.kron(identity, difference)])

    def compute_objective(u, smoothing=0.0):
        return np.sum(mask * (u - values) ** 2) + 0.03 * np.sqrt((differences @ u) ** 2 + smoothing).sum()

    solution = optimize.minimize(
        compute_objective, values, args=(1e-8,), method="L-BFGS-B", options={"maxfun": 10**5}
    ).x
    assert 0.3 < mask.mean() < 0.7
    assert compute_objective(apply_stage(stage, x).ravel()) < 1.01 * compute_objective(solution)


def test_converged_solver_is_independent_of_dropped_pixels(stage, x):
    mask = to_arrays(stage.sample_mask(x, make_keys(x)))
    np.testing.assert_array_equal(apply_stage(stage, x * mask), apply_stage(stage, x))


def solve_pixel_by_pixel(image, mask, weight):
    """Split Bregman (Goldstein and Osher, 2009) with Gauss-Seidel sweeps, on `image` of shape (H, W, C)."""
    data_weight = 2 / weight
    penalty = 2 * data_weight
    u = np.pad(image.astype(float), [(1, 1), (1, 1), (0, 0)], mode="reflect")
    split = np.zeros((2, *u.shape))
    bregman = np.zeros((2, *u.shape))
    while True:
        previous = u.copy()
        for row, column in np.ndindex(mask.shape):
            pixel = (row + 1, column + 1)
            successors = [(row + 2, column + 1), (row + 1, column + 2)]
            predecessors = [(row, column + 1), (row + 1, column)]
            total = sum(u[neighbor] for neighbor in successors + predecessors)
            for axis in range(2):
                total += (split[axis] - bregman[axis])[predecessors[axis]] - (split[axis] - bregman[axis])[
                    pixel
                ]
                shifted = u[successors[axis]] - u[pixel] + bregman[axis][pixel]
                split[axis][pixel] = np.sign(shifted) * np.maximum(np.abs(shifted) - 1 / penalty, 0)
                bregman[axis][pixel] = shifted - split[axis][pixel]
            fidelity = data_weight * mask[row, column]
            u[pixel] = (penalty * total + fidelity * image[row, column]) / (4 * penalty + fidelity)
        if np.sqrt(np.square(u - previous).sum() / image.size) <= 1e-3:
            return u[1:-1, 1:-1].clip(0, 1)


def test_paper_solver_matches_sequential_sweeps(cifar):
    x = cifar.to_float32()[:2, 8:20, 8:17]
    # The image with less contrast stops after fewer sweeps.
    x[1] = 0.5 + x[1] / 10
    stage = TotalVariationMinimization()
    masks = to_arrays(stage.sample_mask(x, make_keys(x)))
    expected = np.stack(
        [solve_pixel_by_pixel(image, mask[..., 0], 0.03) for image, mask in zip(x, masks, strict=True)]
    )
    np.testing.assert_allclose(apply_stage(stage, x), expected, atol=1e-4)
    # A GPU solves the whole batch at once.
    batched = solve_split_bregman(*to_tensors([x.transpose(0, 3, 1, 2), masks.transpose(0, 3, 1, 2)]), 0.03)
    np.testing.assert_allclose(to_arrays(batched).transpose(0, 2, 3, 1), expected, atol=1e-4)
