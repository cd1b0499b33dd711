"""Selects the target classes of an untargeted attack by their estimated distance.

MALT (Melamed et al., 2024, https://arxiv.org/abs/2407.02240) ranks a class by its logit difference divided
by the norm of the gradient of that difference, which costs a backward pass for each class. Here, random
probes estimate those norms for all classes at once, and only the classes that may be within reach get a
gradient step.
"""

import numpy as np

from ...core.classifier import Classifier
from ...core.keys import KeyStream
from ...core.numerics import MIN_DIVISOR
from ..base import AttackStep
from ..context import AttackContext
from ..driver import MAX_VALUES_PER_CHUNK, run_attack_loop
from .candidates import ATTACK_NAME, compute_mean_logits, has_real_margins

PROBE_COUNT = 32
"""The estimate of a norm has a relative standard deviation of 1 / sqrt(2 * PROBE_COUNT)."""
_MAX_RELATIVE_DISTANCE = 1.6
"""A class gets a gradient step if its estimated distance is below this many times epsilon."""
_MIN_SHORTLIST_FACTOR = 3
_MAX_SHORTLIST_VALUES = 2**22
"""Limits the shortlist times the image size: about 1,300 classes at 32 x 32 x 3, and 27 at 224 x 224 x 3."""


def select_target_classes(
    context: AttackContext, classifier: Classifier, step: AttackStep, *, count: int
) -> np.ndarray:
    """Return the target classes of the active images, of shape (images, at most `count`).

    Args:
        context: The shard and the model.
        classifier: The source of logits and gradients.
        step: A short attack, whose margins rank the shortlisted classes. It may make images adversarial.
        count: The number of classes for each image, if the threat is untargeted.
    """
    indices = context.tracker.get_active_indices()
    if context.threat.targeted:
        return context.shard.targets[indices, None]
    classes = context.tracker.rank_wrong_classes(indices)
    if classes.shape[1] <= count or not len(indices):
        return classes[:, :count]
    logits = compute_mean_logits(context, classifier, indices)
    shortlists = [
        _shortlist_classes(context, classifier, index, logits=image_logits, count=count)
        for index, image_logits in zip(indices, logits, strict=True)
    ]
    row_indices = np.repeat(indices, [len(shortlist) for shortlist in shortlists])
    row_classes = np.concatenate(shortlists)
    margins = np.empty(len(row_indices))
    # In chunks, because the loop returns an image for each row.
    chunk_size = max(1, MAX_VALUES_PER_CHUNK // context.shard.x[0].size)
    for start in range(0, len(row_indices), chunk_size):
        rows = slice(start, start + chunk_size)
        margins[rows] = run_attack_loop(
            context,
            step,
            ATTACK_NAME,
            indices=row_indices[rows],
            target_classes=row_classes[rows],
            surrogate_model=classifier,
            submits_failures=not has_real_margins(context, classifier),
        ).margin
    ranked_classes = row_classes[np.lexsort((margins, row_indices))]
    return ranked_classes[np.searchsorted(row_indices, indices)[:, None] + np.arange(count)]


def _shortlist_classes(
    context: AttackContext, classifier: Classifier, index: int, *, logits: np.ndarray, count: int
) -> np.ndarray:
    """The `count` wrong classes with the highest logits, the `count` nearest, and others within reach."""
    label = context.shard.labels[index]
    wrong_classes = np.delete(np.arange(len(logits)), label)
    if len(wrong_classes) <= _MIN_SHORTLIST_FACTOR * count:
        return wrong_classes
    margins = logits[label] - logits[wrong_classes]
    decreases = _estimate_margin_decreases(context, classifier, index, logits=logits)[wrong_classes]
    relative_distances = margins / (decreases + MIN_DIVISOR)
    max_size = max(_MIN_SHORTLIST_FACTOR * count, _MAX_SHORTLIST_VALUES // context.shard.x[0].size)
    size = np.clip(np.count_nonzero(relative_distances < _MAX_RELATIVE_DISTANCE), count, max_size)
    return wrong_classes[np.union1d(np.argsort(margins)[:count], np.argsort(relative_distances)[:size])]


def _estimate_margin_decreases(
    context: AttackContext, classifier: Classifier, index: int, *, logits: np.ndarray
) -> np.ndarray:
    """For each class, an estimate of the largest decrease of its margin within epsilon, if it is linear.

    A random vertex of norm epsilon changes a linear margin by a root mean square that is sqrt(values) times
    smaller than that decrease under l2. Under linf, the same product is an upper bound.
    """
    x = context.shard.x[index]
    key = context.derive_keys(np.array([index]), KeyStream.CLASS_SELECTION)
    generator = np.random.default_rng(key.view(np.uint32))
    signs = generator.choice(np.array([-1, 1], np.float32), (PROBE_COUNT, *x.shape))
    probes = (x + np.float32(context.epsilon_per_value) * signs).clip(0, 1)
    predictor = context.model.get_predictor(classifier)
    outputs = predictor.predict(
        probes, np.repeat(key, PROBE_COUNT), samples=range(1), batch_size=context.model.batch_size
    )
    changes = np.nan_to_num(outputs.logits[:, 0] - logits, posinf=0, neginf=0)
    margin_changes = changes[:, context.shard.labels[index], None] - changes
    return np.sqrt(np.square(margin_changes).mean(axis=0) * x.size)
