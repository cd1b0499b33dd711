import keras
import numpy as np
import pytest

from support.models import LinearClassifier
from unmask.attacks.target_model import TargetModel
from unmask.core.errors import ConfigError
from unmask.core.threat import Threat
from unmask.data.arrays import create_dataset
from unmask.harness.evaluation.audit_attacks import create_trials, run_audit
from unmask.harness.evaluation.audit_result import AuditResult, Trial
from unmask.harness.evaluation.builder import build_evaluation
from unmask.harness.evaluation.evaluation import Evaluation
from unmask.harness.evaluation.model_builder import ModelSource

MODEL = LinearClassifier(2)
X, LABELS = MODEL.sample_examples(20)


def create_evaluation(epsilon):
    """The evaluation has no attack, so only the trials can lower its accuracy."""
    model = TargetModel(MODEL, batch_size=32, sample_images=X)
    return Evaluation(model, None, Threat("linf", epsilon), create_dataset(X, LABELS), seed=0)


def test_run_audit_matches_closed_form_and_keeps_only_examples_within_epsilon():
    epsilon = 0.005
    distances = MODEL.compute_min_distance(X, LABELS, "linf")
    record = run_audit(create_evaluation(epsilon), slice(0, len(X)))
    fractions = AuditResult.from_record(record).robust_fractions
    assert 0 < (distances > 4 * epsilon).mean() < (distances > epsilon).mean() < 1
    np.testing.assert_array_equal(fractions[Trial.PGD], distances > epsilon)
    np.testing.assert_array_equal(fractions[Trial.FGSM], distances > epsilon)
    np.testing.assert_array_equal(fractions[Trial.LARGER_EPSILON], distances > 4 * epsilon)
    assert not fractions[Trial.UNBOUNDED].any()
    assert record.compute_metrics()["robust_accuracy"] == (distances > epsilon).mean()
    assert record.totals["gradient_calls"] > 0
    assert record.metadata["symptoms"]["gradient"] == "faithful"
    stored_names = {name for name in record.arrays if name.startswith("trial_")}
    assert stored_names == {
        f"trial_{name}" for name in ("pgd", "fgsm", "square", "noise", "larger", "unbounded")
    }


def test_run_audit_rejects_zero_epsilon():
    with pytest.raises(ConfigError, match="epsilon above 0"):
        run_audit(create_evaluation(0), slice(0, len(X)))


@pytest.mark.parametrize(
    ("threat", "larger_epsilon", "unbounded_epsilon"),
    [
        (Threat("linf", 0.1), 0.4, 1),
        (Threat("linf", 0.3), 1, 1),
        (Threat("l2", 1), 4, 6),
        (Threat("l2", 2), 6, 6),
    ],
)
def test_create_trials_limits_epsilon_to_image_space(threat, larger_epsilon, unbounded_epsilon):
    trials = create_trials(threat, (6, 6, 1), has_defense=True)
    assert trials[Trial.LARGER_EPSILON].epsilon == larger_epsilon
    assert trials[Trial.UNBOUNDED].epsilon == unbounded_epsilon
    assert trials[Trial.TRANSFER].epsilon == threat.epsilon
    assert trials[Trial.TRANSFER].attack.ignore_defense


def run_trials(model, *defenses):
    evaluation = build_evaluation(
        ModelSource(model, defenses),
        attack=None,
        threat=Threat("linf", 0.3),
        dataset=create_dataset(X, LABELS),
        seed=0,
        batch_size=None,
    )
    return AuditResult.from_record(run_audit(evaluation, slice(0, len(X)))).robust_fractions


def test_run_audit_transfers_from_network_behind_hidden_defense():
    fractions = run_trials(MODEL.to_keras(keras.layers.Lambda(lambda x: keras.ops.round(16 * x) / 16)))
    assert fractions[Trial.TRANSFER].mean() == 0 < fractions[Trial.FGSM].mean()


@pytest.mark.slow
def test_run_audit_skips_transfer_from_model_without_gradient():
    assert Trial.TRANSFER not in run_trials(MODEL.compute_logits, np.sqrt)
