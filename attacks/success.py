"""Decides whether candidates are adversarial, using the real defense and samples that scoring never uses."""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from ..core.classifier import ForwardOptions
from ..core.criteria import REJECTED, UNTARGETED, compute_margins
from ..core.keys import KeyStream, derive_image_keys
from ..core.predictor import PredictionBatch
from .shard import Shard
from .target_model import TargetModel

MARGIN_TOLERANCE = 1e-3
"""Far above the rounding error by which another batch size or back end changes a logit."""
SCREENING_SAMPLES = 3
SELECTION_SAMPLES = 10
CONFIRMATION_SAMPLES = 20
CONFIRMATION_SCHEDULE = (CONFIRMATION_SAMPLES, 60, 200)
"""The cumulative numbers of samples on which a candidate must succeed if the output is saturated."""
MIN_ENSEMBLE_PASSES = 10
"""A prediction that averages this many passes has no rare outcomes that a few samples would miss."""
ENSEMBLE_SAMPLES = 5
_SCREENING_DEVIATIONS = 2.5
_CONFIRMATION_DEVIATIONS = 3
_ENSEMBLE_DEVIATIONS = 6
"""By Student's t, a new normal sample then fails less often (0.3%) than after 20 samples at 3 (0.4%)."""
_MAX_MARGIN = 1e15


class MarginSampler:
    """Queries the real defense on versions of the images of a shard."""

    def __init__(self, model: TargetModel, shard: Shard, seed: int) -> None:
        self.shard = shard
        self.passes_per_sample = model.classifier.count_forward_passes(ForwardOptions())
        self._model = model
        self._seed = seed
        self._attempts = np.zeros(len(shard.x), np.int64)

    def advance_keys(self, indices: np.ndarray) -> None:
        """Give the images `indices` new random samples in every stream."""
        self._attempts[indices] += 1

    def sample_margins(
        self, indices: np.ndarray, x: np.ndarray, *, stream: KeyStream, samples: range
    ) -> tuple[PredictionBatch, np.ndarray]:
        """Return the outputs for `x`, and the margins of shape (images, samples), detector included."""
        shard = self.shard
        keys = derive_image_keys(self._seed, shard.index[indices], stream, self._attempts[indices])
        outputs = self._model.predictor.predict(x, keys, samples=samples, batch_size=self._model.batch_size)
        margins = compute_margins(outputs.logits, shard.labels[indices], shard.targets[indices])
        return outputs, np.maximum(margins, outputs.detector_score).clip(-_MAX_MARGIN, _MAX_MARGIN)


class CandidateEvaluation(NamedTuple):
    """The result of a `SuccessCriterion` for N candidates."""

    outputs: PredictionBatch
    margins: np.ndarray
    """Shape (N, samples). It is NaN for the samples that a candidate did not get."""
    is_adversarial: np.ndarray


class SuccessCriterion(Protocol):
    """Decides when an image needs no further attack."""

    def evaluate_candidates(
        self, indices: np.ndarray, x: np.ndarray, min_samples: int
    ) -> CandidateEvaluation:
        """Evaluate `x`, the candidates for the images `indices`."""
        ...

    def evaluate_clean_images(self) -> CandidateEvaluation:
        """Evaluate each clean image of the shard as a candidate."""
        ...


class DeterministicCriterion:
    """One query decides: the margin must be below `-MARGIN_TOLERANCE`."""

    def __init__(self, sampler: MarginSampler) -> None:
        self._sampler = sampler

    def evaluate_candidates(
        self, indices: np.ndarray, x: np.ndarray, min_samples: int
    ) -> CandidateEvaluation:
        outputs, margins = self._sampler.sample_margins(
            indices, x, stream=KeyStream.SELECTION, samples=range(1)
        )
        return CandidateEvaluation(outputs, margins, margins[:, 0] < -MARGIN_TOLERANCE)

    def evaluate_clean_images(self) -> CandidateEvaluation:
        shard = self._sampler.shard
        evaluation = self.evaluate_candidates(np.arange(len(shard.x)), shard.x, min_samples=1)
        # An image that the detector rejects when clean is already an error of the defense.
        is_error = (evaluation.outputs.get_predictions()[:, 0] == REJECTED) & (shard.targets == UNTARGETED)
        return evaluation._replace(is_adversarial=evaluation.is_adversarial | is_error)


class StochasticCriterion:
    """A sequential test: a candidate gets further samples only while all of its samples succeed."""

    def __init__(self, sampler: MarginSampler) -> None:
        self._sampler = sampler
        self._is_ensemble = sampler.passes_per_sample >= MIN_ENSEMBLE_PASSES

    def evaluate_candidates(
        self, indices: np.ndarray, x: np.ndarray, min_samples: int
    ) -> CandidateEvaluation:
        margins = np.full((len(x), CONFIRMATION_SAMPLES), np.nan, np.float32)

        def add_samples(is_selected: np.ndarray, samples: range) -> None:
            if is_selected.any() and samples:
                _, margins[is_selected, samples.start : samples.stop] = self._sample_margins(
                    indices[is_selected], x[is_selected], samples
                )

        sample_count = min(min_samples, ENSEMBLE_SAMPLES) if self._is_ensemble else min_samples
        outputs, margins[:, :sample_count] = self._sample_margins(indices, x, range(sample_count))
        is_promising = _is_significant(margins[:, :sample_count], _SCREENING_DEVIATIONS)
        is_decided = np.zeros(len(x), bool)
        if self._is_ensemble:
            add_samples(is_promising, range(sample_count, ENSEMBLE_SAMPLES))
            sample_count = ENSEMBLE_SAMPLES
            first_margins = margins[:, :sample_count]
            is_decided = _is_significant(first_margins, _ENSEMBLE_DEVIATIONS) & ~is_saturated(first_margins)
            is_promising = _is_significant(first_margins, _SCREENING_DEVIATIONS) & ~is_decided
        add_samples(is_promising, range(sample_count, CONFIRMATION_SAMPLES))
        is_adversarial = _is_significant(margins, _CONFIRMATION_DEVIATIONS)
        saturated = np.flatnonzero(is_adversarial & is_saturated(margins))
        is_adversarial[saturated] = self._confirm_success(indices[saturated], x[saturated])
        return CandidateEvaluation(outputs, margins, is_adversarial | is_decided)

    def evaluate_clean_images(self) -> CandidateEvaluation:
        x = self._sampler.shard.x
        return self.evaluate_candidates(np.arange(len(x)), x, SCREENING_SAMPLES)

    def _sample_margins(
        self, indices: np.ndarray, x: np.ndarray, samples: range
    ) -> tuple[PredictionBatch, np.ndarray]:
        return self._sampler.sample_margins(indices, x, stream=KeyStream.SELECTION, samples=samples)

    def _confirm_success(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        is_confirmed = np.ones(len(indices), bool)
        for start, stop in pairwise(CONFIRMATION_SCHEDULE):
            if len(rows := np.flatnonzero(is_confirmed)):
                _, margins = self._sample_margins(indices[rows], x[rows], range(start, stop))
                is_confirmed[rows] = (margins < -MARGIN_TOLERANCE).all(axis=1)
        return is_confirmed


def _is_significant(margins: np.ndarray, deviations: float) -> np.ndarray:
    """Every margin is negative, and their mean is `deviations` standard deviations below zero."""
    upper_bound = margins.mean(axis=1) + deviations * margins.std(axis=1, ddof=1)
    return (margins < -MARGIN_TOLERANCE).all(axis=1) & (upper_bound < 0)


def is_saturated(margins: np.ndarray) -> np.ndarray:
    """Return whether most margins of each row are equal, so that their variance understates the noise."""
    return (margins == np.median(margins, axis=1, keepdims=True)).mean(axis=1) > 0.5
