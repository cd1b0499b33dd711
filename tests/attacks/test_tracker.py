from dataclasses import dataclass

import numpy as np
import pytest
from keras import ops

from support.attacks import FixedCandidatesAttack, get_linear_target, run_attack
from support.models import LinearClassifier, TrustedGaussianNoise
from unmask import Threat, evaluate
from unmask.core.classifier import Prediction
from unmask.core.errors import ThreatModelViolationError

NOISE = 0.01


@dataclass
class TrackerBypassingAttack:
    candidates: list

    def run(self, context):
        (context.tracker.x_adv[:],) = self.candidates


@pytest.mark.parametrize("attack_type", [FixedCandidatesAttack, TrackerBypassingAttack])
@pytest.mark.parametrize("perturbation", [0.011, np.nan])
def test_candidate_outside_the_threat_model_fails_the_run(perturbation, attack_type):
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(4)
    with pytest.raises(ThreatModelViolationError):
        run_attack(target, x, labels, Threat("linf", 0.01), attack_type([x + np.float32(perturbation)]))


def test_tracker_keeps_lower_margin_candidate_under_noise():
    model = LinearClassifier(2)
    x, labels = model.sample_examples(30)
    # The defense is correct on half of the samples for the first, and on a sixth for the second.
    worse = model.move_past_boundary(x, labels, distance=0)
    better = model.move_past_boundary(x, labels, distance=NOISE)
    attack = FixedCandidatesAttack([worse, *[better] * 5, *[worse] * 20])
    result = evaluate(model, x, labels, Threat("l2", 1), defense=TrustedGaussianNoise(NOISE), attack=attack)
    np.testing.assert_array_equal(result.x_adv, better)


class OneHotClassifier(LinearClassifier):
    def predict(self, x, keys, options):
        logits = super().predict(x, keys, options).logits
        return Prediction(ops.cast(logits == ops.max(logits, axis=1, keepdims=True), "float32"))


def test_tracker_needs_many_samples_to_accept_a_saturated_output():
    model = OneHotClassifier(2)
    x, labels = model.sample_examples(30)
    # The defense is correct on one sample in twenty for the first, so a third succeed 20 times in a row.
    likely = model.move_past_boundary(x, labels, distance=1.645 * NOISE)
    certain = model.move_past_boundary(x, labels, distance=6 * NOISE)
    attack = FixedCandidatesAttack([likely, certain])
    result = evaluate(model, x, labels, Threat("l2", 1), defense=TrustedGaussianNoise(NOISE), attack=attack)
    np.testing.assert_array_equal(result.x_adv, certain)
