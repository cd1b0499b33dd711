"""Keeps the best adversarial example so far for each image of a shard."""

from typing import NamedTuple

import numpy as np

from ..core.criteria import is_adversarial, is_robust
from ..core.errors import ThreatModelViolationError
from ..core.keys import KeyStream
from ..core.predictor import PredictionBatch
from ..core.threat import Threat
from .quantization import round_to_grid
from .shard import Shard
from .success import (
    CONFIRMATION_SAMPLES,
    SCREENING_SAMPLES,
    SELECTION_SAMPLES,
    DeterministicCriterion,
    MarginSampler,
    StochasticCriterion,
    SuccessCriterion,
)
from .target_model import TargetModel

CLEAN = "clean"
"""The `found_by` of an image whose best candidate is the clean image."""
MAX_FAILURE_RATE = 2
"""The failure rate of a candidate on which every sample is robust."""
_ADVERSARIAL_RANK = -1
_MARGIN_RANK_DIVISOR = 100
"""Makes the margin's term of a rank too small to outweigh a difference in the failure rate."""


class _CandidateScore(NamedTuple):
    """Orders the candidates of an image, by `failure_rate` and then by `margin`. Lower is better."""

    failure_rate: np.ndarray
    """The fraction of samples that are robust, plus the fraction on which the attack's goal is not met."""
    margin: np.ndarray

    def is_better_than(self, other: "_CandidateScore") -> np.ndarray:
        is_tied = self.failure_rate == other.failure_rate
        return (self.failure_rate < other.failure_rate) | (is_tied & (self.margin < other.margin))


class BestExampleTracker:
    """Ranks the candidates that attacks submit, using the real defense. The clean image is always one.

    With `quantize`, each candidate is rounded to the 8-bit grid before it is evaluated.

    Attributes:
        x_adv: The best candidate of each image, of shape (N, H, W, C).
        found_by: The name of the attack that submitted it.
        margin: Its mean margin.
        failure_rate: The fraction of its samples that are robust, plus the fraction that miss the goal.
        is_adversarial: Whether it meets the success criterion, so that the image needs no further attack.
    """

    def __init__(
        self, model: TargetModel, threat: Threat, shard: Shard, *, seed: int, quantize: bool = False
    ) -> None:
        image_count = len(shard.x)
        self.x_adv = shard.x.copy()
        self.found_by = np.full(image_count, CLEAN, object)
        self.margin = np.full(image_count, np.inf, np.float32)
        self.is_adversarial = np.zeros(image_count, bool)
        self._threat = threat
        self._shard = shard
        self._quantize = quantize
        self._is_stochastic = model.classifier.properties.is_stochastic
        self._sampler = MarginSampler(model, shard, seed)
        criterion_type = StochasticCriterion if self._is_stochastic else DeterministicCriterion
        self._criterion: SuccessCriterion = criterion_type(self._sampler)
        self.failure_rate = np.full(image_count, np.inf)
        self._is_clean_correct = np.zeros(image_count, bool)
        self._clean_logits: np.ndarray | None = None

    def get_clean_logits(self) -> np.ndarray:
        """Return the mean logits of the clean images. The first call submits those images as candidates."""
        if self._clean_logits is None:
            indices = np.arange(len(self.x_adv))
            self._sampler.advance_keys(indices)
            outputs, margins, self.is_adversarial[:] = self._criterion.evaluate_clean_images()
            is_correct = outputs.get_predictions() == self._shard.labels[:, None]
            self._is_clean_correct = is_correct.mean(axis=1) > 0.5
            self.failure_rate[:], self.margin[:] = self._score_candidates(indices, outputs, margins)
            self._clean_logits = np.asarray(outputs.logits.mean(axis=1))
        return self._clean_logits

    def get_active_indices(self) -> np.ndarray:
        """Return the indices of the images that have no adversarial example yet."""
        self.get_clean_logits()
        return np.flatnonzero(~self.is_adversarial)

    def rank_wrong_classes(self, indices: np.ndarray) -> np.ndarray:
        """Return the wrong classes of each image, in descending order of their clean logits."""
        logits = self.get_clean_logits()[indices]
        logits[np.arange(len(indices)), self._shard.labels[indices]] = np.inf
        return np.argsort(-logits, axis=1, kind="stable")[:, 1:]

    def compute_rank_scores(self) -> np.ndarray:
        """Return scores by which runs can be combined without using the scoring samples. Lower is better."""
        failure_rate = np.where(self.is_adversarial, _ADVERSARIAL_RANK, self.failure_rate)
        return failure_rate + np.arctan(self.margin) / _MARGIN_RANK_DIVISOR

    def measure_margins(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return margins of shape (images, samples). An image keeps its samples until its next candidate."""
        return self._sampler.sample_margins(
            indices, x, stream=KeyStream.MARGIN_MEASUREMENT, samples=range(SELECTION_SAMPLES)
        )[1]

    def submit_candidates(
        self, indices: np.ndarray, x: np.ndarray, attack_name: str, *, is_final: bool = True
    ) -> None:
        """Keep each of `x` that is better than the best candidate of its image.

        Args:
            indices: Distinct indices into the shard.
            x: One candidate for each of `indices`.
            attack_name: Stored in `found_by`.
            is_final: If false, a candidate for a stochastic defense gets few samples, and is kept only
                if it is adversarial.

        Raises:
            ThreatModelViolationError: A candidate lies outside the threat model or has a NaN.
        """
        if not len(indices):
            return
        x = self._prepare_candidates(indices, x, attack_name)
        outputs, margins, is_success = self._criterion.evaluate_candidates(
            indices, x, SELECTION_SAMPLES if is_final else SCREENING_SAMPLES
        )
        score = self._score_candidates(indices, outputs, margins)
        is_active = ~self.is_adversarial[indices]
        is_better = score.is_better_than(_CandidateScore(self.failure_rate[indices], self.margin[indices]))
        if self._is_stochastic:
            replaces_clean = self.found_by[indices] == CLEAN
            # The few samples of a clean image are too noisy to overrule a clearly lower margin.
            is_better |= replaces_clean & (score.margin < np.minimum(self.margin[indices], 0))
            is_better &= is_final
            if len(rows := np.flatnonzero(is_better & ~replaces_clean & ~is_success & is_active)):
                self._compare_on_paired_samples(indices[rows], x[rows], attack_name)
                is_better[rows] = False
        is_accepted = is_active & (is_success | is_better)
        self._update_best(indices, x, attack_name, score=score, is_accepted=is_accepted)
        self.is_adversarial[indices[is_accepted]] = is_success[is_accepted]

    def _prepare_candidates(self, indices: np.ndarray, x: np.ndarray, attack_name: str) -> np.ndarray:
        """Check `x`, give its images new random samples, and return it as it will be evaluated."""
        self._check_threat_model(indices, x, attack_name)
        self.get_clean_logits()
        self._sampler.advance_keys(indices)
        return round_to_grid(x, self._shard.x[indices], self._threat) if self._quantize else x

    def _check_threat_model(self, indices: np.ndarray, x: np.ndarray, attack_name: str) -> None:
        invalid_indices = indices[~self._threat.contains(self._shard.x[indices], x)]
        if len(invalid_indices):
            raise ThreatModelViolationError(
                f"Attack '{attack_name}' returned an invalid example for image index "
                f"{self._shard.index[invalid_indices[0]]}: it lies outside {self._threat} or has a NaN."
            )

    def _score_candidates(
        self, indices: np.ndarray, outputs: PredictionBatch, margins: np.ndarray
    ) -> _CandidateScore:
        labels = self._shard.labels[indices]
        predictions = outputs.get_predictions()
        failure_rate = is_robust(predictions, self._is_clean_correct[indices, None], labels).mean(axis=1)
        failure_rate += 1 - is_adversarial(predictions, labels, self._shard.targets[indices]).mean(axis=1)
        return _CandidateScore(failure_rate, np.nanmean(margins, axis=1))

    def _compare_on_paired_samples(self, indices: np.ndarray, x: np.ndarray, attack_name: str) -> None:
        """Replace `x_adv[indices]` where `x` scores lower on `CONFIRMATION_SAMPLES` new samples.

        Both get the same PRNG keys, which removes the selection bias of the stored score.
        """

        def score_images(images: np.ndarray) -> _CandidateScore:
            outputs, margins = self._sampler.sample_margins(
                indices, images, stream=KeyStream.PAIRED_COMPARISON, samples=range(CONFIRMATION_SAMPLES)
            )
            return self._score_candidates(indices, outputs, margins)

        stored_score = score_images(self.x_adv[indices])
        score = score_images(x)
        self.failure_rate[indices], self.margin[indices] = stored_score
        self._update_best(
            indices, x, attack_name, score=score, is_accepted=score.is_better_than(stored_score)
        )

    def _update_best(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        attack_name: str,
        *,
        score: _CandidateScore,
        is_accepted: np.ndarray,
    ) -> None:
        accepted_indices = indices[is_accepted]
        self.x_adv[accepted_indices] = x[is_accepted]
        self.found_by[accepted_indices] = attack_name
        self.failure_rate[accepted_indices] = score.failure_rate[is_accepted]
        self.margin[accepted_indices] = score.margin[is_accepted]
