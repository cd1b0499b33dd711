"""The (image, target class) candidates among which `auto` allocates its budget."""

import math

import numpy as np

from ...core.classifier import Classifier
from ...core.criteria import compute_margins
from ...core.device_rows import DeviceRows
from ...core.keys import KeyStream
from ..base import AttackStep
from ..context import AttackContext
from ..driver import SearchResult, run_attack_loop, select_best_per_image
from ..success import MARGIN_TOLERANCE, SCREENING_SAMPLES
from .schedule import MIN_CANDIDATES

ATTACK_NAME = "auto"


def compute_mean_logits(context: AttackContext, classifier: Classifier, indices: np.ndarray) -> np.ndarray:
    """Return the logits of `classifier` on the clean images `indices`, averaged over a few samples."""
    model = context.model
    if classifier is model.classifier or not len(indices):
        return context.tracker.get_clean_logits()[indices]
    samples = range(SCREENING_SAMPLES if classifier.properties.is_stochastic else 1)
    keys = context.derive_keys(indices, KeyStream.CLASS_SELECTION)
    predictor = model.get_predictor(classifier)
    outputs = predictor.predict(context.shard.x[indices], keys, samples=samples, batch_size=model.batch_size)
    return outputs.logits.mean(axis=1)


def has_real_margins(context: AttackContext, classifier: Classifier) -> bool:
    """Return whether a positive margin on `classifier` shows that the real defense is not fooled."""
    return classifier is context.model.classifier and not context.is_stochastic and not context.quantize


class CandidatePool:
    """The best iterate and its margin for each active image and each of its target classes.

    Args:
        context: The shard and the model.
        indices: The images, of shape (N,).
        classes: The target classes of each image, of shape (N, classes per image).
        is_noisy: The lowest margin is mostly noise, so the latest iterate is kept instead.
    """

    def __init__(
        self, context: AttackContext, indices: np.ndarray, classes: np.ndarray, *, is_noisy: bool = False
    ) -> None:
        self.context = context
        self.is_noisy = is_noisy
        self.image_indices = np.repeat(indices, classes.shape[1])
        self.target_classes = classes.ravel()
        self.x = context.shard.device_x[self.image_indices]
        self.margin = np.full(len(self.image_indices), np.inf, np.float32)

    def is_adversarial(self, rows: np.ndarray) -> np.ndarray:
        """Return whether the image of each of `rows` has an adversarial example."""
        return self.context.tracker.is_adversarial[self.image_indices[rows]]

    def get_active_rows(self) -> np.ndarray:
        """Return the candidates of the active images, in ascending order of margin."""
        rows = np.flatnonzero(~self.is_adversarial(np.arange(len(self.margin))))
        return rows[np.argsort(self.margin[rows], kind="stable")]

    def get_best_per_image(self) -> np.ndarray:
        """Return the best candidate of each active image, in ascending order of margin."""
        rows = self.get_active_rows()
        return rows[np.isin(rows, select_best_per_image(self.image_indices, self.margin, rows))]

    def get_top_rows(self, candidates_per_image: float) -> np.ndarray:
        """Return the best candidates overall: on average `candidates_per_image` for each active image."""
        count = math.ceil(candidates_per_image * len(self.context.tracker.get_active_indices()))
        return self.get_active_rows()[: max(MIN_CANDIDATES, count)]

    def get_top_and_best_rows(self, candidates_per_image: float) -> np.ndarray:
        """Return the union of `get_top_rows` and `get_best_per_image`."""
        return np.union1d(self.get_top_rows(candidates_per_image), self.get_best_per_image())

    def compute_clean_margins(self, rows: np.ndarray, classifier: Classifier) -> np.ndarray:
        """Return the margins of the clean images on the logits of `classifier`, in the sense of `margin`."""
        indices = self.image_indices[rows]
        shard = self.context.shard
        logits = compute_mean_logits(self.context, classifier, indices)
        if self.context.threat.targeted:
            return compute_margins(logits[:, None], shard.labels[indices], shard.targets[indices])[:, 0]
        positions = np.arange(len(rows))
        return logits[positions, shard.labels[indices]] - logits[positions, self.target_classes[rows]]

    def run_loop(
        self, step: AttackStep, classifier: Classifier, rows: np.ndarray, *, start: DeviceRows | None = None
    ) -> SearchResult:
        """Run `step` on `classifier` for `rows`, from `start` or the clean images. The pool is unchanged."""
        return run_attack_loop(
            self.context,
            step,
            ATTACK_NAME,
            indices=self.image_indices[rows],
            target_classes=self.target_classes[rows],
            start=start,
            surrogate_model=classifier,
            submits_failures=not (step.evaluates_last_iterate and has_real_margins(self.context, classifier)),
        )

    def submit_best(self) -> None:
        """Submit the best candidate of each active image, which `run_loop` may have withheld."""
        tracker = self.context.tracker
        rows = self.get_best_per_image()
        rows = rows[self.margin[rows] < tracker.margin[self.image_indices[rows]] - MARGIN_TOLERANCE]
        tracker.submit_candidates(self.image_indices[rows], self.x[rows].download(), ATTACK_NAME)

    def update_best(self, rows: np.ndarray, result: SearchResult) -> np.ndarray:
        """Keep the improvements in `result`, and return the decrease of each row's margin."""
        old_margins = self.margin[rows]
        is_adversarial = self.is_adversarial(rows)
        # The final margin of an adversarial image is not known, but it is at most zero.
        improvements = old_margins - np.where(is_adversarial, 0, result.margin)
        is_better = ~is_adversarial & (self.is_noisy | (result.margin < old_margins))
        self.x = self.x.replace_rows(rows[is_better], result.device_x[is_better])
        self.margin[rows[is_better]] = result.margin[is_better]
        # One candidate is enough to make an image adversarial, so the decrease counts only for its best one.
        best_rows = select_best_per_image(self.image_indices[rows], old_margins, np.arange(len(rows)))
        improvements[np.setdiff1d(np.flatnonzero(is_adversarial), best_rows)] = 0
        return improvements
