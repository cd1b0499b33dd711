import numpy as np
import pytest

from support.models import LinearClassifier, TrustedGaussianNoise
from unmask.core.errors import ThreatModelViolationError
from unmask.core.predictor import Predictor
from unmask.core.threat import Threat
from unmask.harness.evaluation.scoring import score_examples

MODEL = LinearClassifier()
X = MODEL.sample_examples(3)[0]


def score(classifier, x_adv, *, quantize=False):
    return score_examples(
        Predictor(classifier),
        Threat("linf", 0.1),
        index=np.array([10, 11, 12]),
        x=X,
        x_adv=x_adv,
        seed=0,
        batch_size=32,
        quantize=quantize,
    )


@pytest.mark.parametrize("perturbation", [0.101, np.nan])
def test_score_examples_rejects_example_outside_threat_model(perturbation):
    x_adv = X.copy()
    x_adv[1, 0, 0, 0] += perturbation
    with pytest.raises(ThreatModelViolationError, match="index 11"):
        score(MODEL, x_adv)


def test_score_examples_uses_same_distinct_samples_for_clean_and_adversarial_images():
    x_adv = X.copy()
    x_adv[:2] += 0.05
    scores = score(TrustedGaussianNoise(0.1).wrap(MODEL), x_adv)
    assert len(np.unique(scores.clean.logits[0, :, 0])) == 10
    # The model is linear, so shared noise cancels in the difference.
    expected = np.repeat((MODEL.compute_logits(x_adv) - MODEL.compute_logits(X))[:, None], 10, axis=1)
    np.testing.assert_allclose(scores.adversarial.logits - scores.clean.logits, expected, atol=1e-4)


def test_score_examples_rejects_example_off_the_grid_if_quantized():
    x_adv = np.rint(255 * X) / np.float32(255)
    score(MODEL, x_adv, quantize=True)
    x_adv[2, 0, 0, 0] += 0.01 / 255
    with pytest.raises(ThreatModelViolationError, match="index 12 is not on the 8-bit grid"):
        score(MODEL, x_adv, quantize=True)
