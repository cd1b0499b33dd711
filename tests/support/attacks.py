"""Runs attacks on models whose compiled functions all tests of a process reuse."""

from dataclasses import asdict, dataclass
from functools import cache

import numpy as np
import pandas as pd

from support.models import LinearClassifier
from unmask import Result, Threat
from unmask.attacks.target_model import TargetModel
from unmask.data.arrays import create_dataset
from unmask.harness.config.components import AttackConfig
from unmask.harness.evaluation.evaluation import Evaluation
from unmask.harness.storage.records import concatenate_records

AUTO_EFFORT = 0.25
"""A lower effort only weakens `auto`, and its black-box check is most of the time on a linear model."""
EPSILONS = {"linf": 0.008, "l2": 0.07}
"""At these, about half of the examples of a `LinearClassifier` are robust."""


@cache
def get_linear_target(class_count=5, batch_size=128):
    classifier = LinearClassifier(class_count)
    return TargetModel(classifier, batch_size=batch_size, sample_images=classifier.sample_examples(8)[0])


def run_attack(target, x, labels, threat, attack, seed=0):
    """As `evaluate`, but on an existing `TargetModel`."""
    if isinstance(attack, str):
        settings = {"effort": AUTO_EFFORT} if attack == "auto" else {}
        attack = AttackConfig.from_name(attack, settings).instantiate()
    evaluation = Evaluation(target, attack, threat, create_dataset(x, labels), seed)
    record = concatenate_records([evaluation.run(shard) for shard in evaluation.split_into_shards()])
    return Result(
        pd.DataFrame([{"attack": "test", **asdict(threat), "n": len(x), **record.compute_metrics()}]),
        record=record,
        source=None,
    )


def get_robust_mask(result):
    return result.arrays["adv_pred"][:, 0] == result.arrays["label"]


def assert_matches_closed_form(attack, norm, *, class_count, tolerance, image_count=61):
    """The attack must succeed where the minimum distance is below (1 - tolerance) * epsilon."""
    target = get_linear_target(class_count)
    x, labels = target.classifier.sample_examples(image_count)
    relative_distance = target.classifier.compute_min_distance(x, labels, norm) / EPSILONS[norm]
    is_reachable = relative_distance < 1 - tolerance
    assert 0.15 < is_reachable.mean() < 0.85
    is_robust = get_robust_mask(run_attack(target, x, labels, Threat(norm, EPSILONS[norm]), attack))
    assert is_robust[relative_distance > 1.001].all()
    assert not is_robust[is_reachable].any()


@dataclass
class FixedCandidatesAttack:
    """Submits each batch of `candidates` in turn."""

    candidates: list

    def run(self, context):
        for x in self.candidates:
            context.tracker.submit_candidates(np.arange(len(x)), x, "fixed")
