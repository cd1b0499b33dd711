import numpy as np
import pytest

from unmask.core.errors import VerificationError
from unmask.core.predictor import PredictionBatch
from unmask.harness.storage.rescoring import check_accuracies_agree, is_near_tie


@pytest.mark.parametrize(
    ("second_logit", "detector_score", "stored_prediction", "expected"),
    [
        (0.9995, -np.inf, 1, True),
        (0.998, -np.inf, 1, False),
        (0.0, -0.0005, -1, True),
        (0.0, -0.002, -1, False),
        (0.0, 0.0005, 0, True),
        (0.0, 0.002, 0, False),
    ],
)
def test_is_near_tie_allows_only_rounding(second_logit, detector_score, stored_prediction, expected):
    outputs = PredictionBatch(np.array([[[1.0, second_logit]]]), np.array([[detector_score]]))
    assert is_near_tie(outputs, np.array([[stored_prediction]])).item() == expected


def test_check_accuracies_agree_accepts_sampling_noise_and_rejects_bias():
    rng = np.random.default_rng(0)

    def sample_arrays(robust_accuracy):
        return {
            "label": np.zeros(100, int),
            "clean_pred": (rng.random((100, 10)) > 0.9).astype(int),
            "adv_pred": (rng.random((100, 10)) > robust_accuracy).astype(int),
        }

    for _ in range(100):
        check_accuracies_agree(sample_arrays(0.5), sample_arrays(0.5))
    with pytest.raises(VerificationError, match="stored robust accuracy"):
        check_accuracies_agree(sample_arrays(0.65), sample_arrays(0.5))
