import numpy as np

from support.models import LinearClassifier
from unmask import Threat, evaluate
from unmask.attacks import AdaptiveAttack
from unmask.attacks.diagnostics.bypasses import estimate_linear_filter


def test_estimate_linear_filter_recovers_the_kernel():
    perturbation = np.random.default_rng(0).choice([-0.03, 0.03], (8, 32, 32, 3))
    kernel = np.zeros((5, 5, 3, 3))
    kernel[1, 3, 0, 2] = 0.7
    kernel[2, 2, 1, 1] = -0.4
    response = np.zeros_like(perturbation)
    response[:, 1:, :-1, 2] = 0.7 * perturbation[:, :-1, 1:, 0]
    response[..., 1] = -0.4 * perturbation[..., 1]
    np.testing.assert_allclose(estimate_linear_filter(perturbation, response), kernel, atol=0.05)
    assert estimate_linear_filter(perturbation, 0.5 * perturbation) is None


def test_filter_bypass_reaches_the_closed_form_behind_a_numpy_shift():
    model = LinearClassifier(shape=(16, 16, 3))
    shifted_x, labels = model.sample_examples(40)
    # The kernel misses the column that wraps around, and the larger epsilon compensates for that.
    threat = Threat("linf", 1.1 * float(np.median(model.compute_min_distance(shifted_x, labels, "linf"))))
    result = evaluate(
        model,
        np.roll(shifted_x, -1, axis=2),
        labels,
        threat,
        defense=lambda x: np.roll(x, 1, axis=2),
        attack=AdaptiveAttack(effort=0.25),
    )
    assert result.clean_accuracy == 1
    assert result.robust_accuracy <= 0.5
