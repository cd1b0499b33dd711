import numpy as np
import pytest

from unmask.core.backend.active import to_arrays, to_tensors
from unmask.training.muon import orthogonalize_matrix
from unmask.training.schedule import OptimizerConfig


def test_orthogonalize_matrix_approximates_the_polar_factor():
    matrix = np.random.default_rng(0).normal(size=(36, 8)).astype(np.float32)
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    result = to_arrays(orthogonalize_matrix(to_tensors(matrix)))
    np.testing.assert_allclose(left.T @ result @ right.T, np.eye(8), atol=0.35)


@pytest.mark.parametrize(
    ("optimizer", "expected_rates"), [("sgd", [1, 0.1, 0.1, 0.01]), ("muon", [1, 0.75, 0.5, 0.25])]
)
def test_get_learning_rate_follows_the_schedule(optimizer, expected_rates):
    config = OptimizerConfig(
        optimizer=optimizer,
        steps=4,
        batch_size=1,
        learning_rate=1,
        learning_rate_changes=((1, 0.1), (3, 0.01)),
    )
    assert [config.get_learning_rate(step) for step in range(4)] == expected_rates
