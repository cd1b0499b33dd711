import numpy as np
from scipy import stats

from unmask.core.criteria import UNTARGETED
from unmask.core.threat import Threat
from unmask.data.arrays import create_dataset
from unmask.harness.evaluation.targets import sample_targets

TARGETED = Threat("linf", 0.1, targeted=True)
DATASET = create_dataset(np.full((2000, 4, 4, 1), 0.5, np.float32), np.full(2000, 2))


def test_sample_targets_is_uniform_over_wrong_classes():
    counts = np.bincount(sample_targets(DATASET, TARGETED, class_count=5, seed=0))
    assert len(counts) == 5
    assert counts[2] == 0
    assert stats.chisquare(np.delete(counts, 2)).pvalue > 0.001


def test_sample_targets_depends_on_seed_but_not_on_shard():
    targets = sample_targets(DATASET, TARGETED, class_count=5, seed=0)
    shard_targets = sample_targets(DATASET[500:600], TARGETED, class_count=5, seed=0)
    np.testing.assert_array_equal(shard_targets, targets[500:600])
    assert (sample_targets(DATASET, TARGETED, class_count=5, seed=1) != targets).mean() > 0.5


def test_sample_targets_marks_untargeted_threat():
    assert (sample_targets(DATASET, Threat("linf", 0.1), class_count=5, seed=0) == UNTARGETED).all()
