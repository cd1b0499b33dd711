"""Attacks and scores one shard of images."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...attacks import AdaptiveAttack, Attack
from ...attacks.context import AttackContext
from ...attacks.shard import Shard
from ...attacks.target_model import TargetModel
from ...attacks.tracker import CLEAN
from ...core import keys as prng
from ...core.backend.active import backend
from ...core.criteria import is_adversarial
from ...core.errors import DataError, ModelError, require
from ...core.predictor import PredictionBatch
from ...core.threat import Threat
from ...data.dataset import ImageDataset
from ..storage import records
from ..storage.records import EvaluationRecord
from .image_checksums import compute_image_checksums
from .metrics import UNVERIFIED_ARRAY
from .pixel_grid import is_on_grid
from .scoring import Scores, score_examples
from .sharding import split_into_shards
from .targets import sample_targets

ProgressCallback = Callable[[float], None]
"""Receives the completed fraction of the attack on a shard."""

REPEATABILITY_TOLERANCE = 0.01
"""The change of a logit that counts as rounding, as a fraction of the mean range of the logits."""
REPEATED_SUCCESS_COUNT = 64
"""The repeatability check covers every image that withstood the attack, and this many perturbed ones."""
ATTACK_NAME_DTYPE = "S32"


def ignore_progress(fraction: float) -> None:
    """The default `ProgressCallback`."""


class ShardRun(NamedTuple):
    """A shard under attack, with the clock and the predictor's counter as they were at its start."""

    context: AttackContext
    shard_slice: slice
    start_time: float
    initial_forward_pass_count: int


@dataclass(frozen=True)
class Evaluation:
    """One attack on one defended model and data set.

    `run` calls `start_shard`, `run_attack` and `finish_shard`. An audit adds its trials between them.

    Attributes:
        model: The defended model.
        attack: The attack, or None to score only the clean images.
        threat: The threat model.
        dataset: The images to evaluate.
        seed: The seed from which every random sample derives.
        quantize: Whether every example must be an 8-bit image.
    """

    model: TargetModel
    attack: Attack | None
    threat: Threat
    dataset: ImageDataset
    seed: int
    quantize: bool = False

    def split_into_shards(self) -> list[slice]:
        """Return the slices of `dataset` to pass to `run`."""
        return split_into_shards(self.dataset, self.model.classifier.properties.relative_cost)

    def run(
        self, shard_slice: slice, report_progress: ProgressCallback = ignore_progress
    ) -> EvaluationRecord:
        """Attack and score one shard.

        Args:
            shard_slice: The rows of `dataset` to evaluate.
            report_progress: Receives the completed fraction of the attack.

        Returns:
            The adversarial examples, predictions and costs of the shard.

        Raises:
            DataError: See `load_shard`.
            ModelError: The model is stochastic only on adversarial examples, or returns NaN.
            ThreatModelViolationError: The attack proposed an example outside the threat model.
        """
        with backend.use_full_precision():
            shard_run = self.start_shard(shard_slice, report_progress)
            self.run_attack(shard_run.context)
            return self.finish_shard(shard_run)

    def load_shard(self, shard_slice: slice) -> Shard:
        """Load the images in `shard_slice` and sample their targets.

        Raises:
            DataError: A label is not a class of the model, or `quantize` is set and an image is not 8-bit.
        """
        subset = self.dataset[shard_slice]
        x = subset.to_float32()
        if self.quantize and not (is_valid := is_on_grid(x)).all():
            raise DataError(
                f"quantize=true needs 8-bit images, but image index {subset.index[~is_valid][0]} has values "
                "that are not multiples of 1/255. Convert the images to uint8, or set quantize=false."
            )
        class_count = self.model.get_class_count(x)
        self._check_labels(class_count)
        targets = sample_targets(subset, self.threat, class_count=class_count, seed=self.seed)
        return Shard(subset.index, x, subset.labels, targets)

    def start_shard(self, shard_slice: slice, report_progress: ProgressCallback) -> ShardRun:
        """Load the images in `shard_slice` and create their attack context."""
        start_time = time.perf_counter()
        shard = self.load_shard(shard_slice)
        initial_forward_pass_count = self.model.predictor.forward_pass_count
        context = AttackContext.create(
            self.model,
            self.threat,
            shard,
            seed=self.seed,
            quantize=self.quantize,
            report_progress=report_progress,
        )
        return ShardRun(context, shard_slice, start_time, initial_forward_pass_count)

    def run_attack(self, context: AttackContext) -> None:
        """Run the attack on `context`, unless there is no attack or epsilon is 0."""
        if self.attack is not None and self.threat.epsilon > 0:
            self.attack.run(context)

    def score(self, context: AttackContext, x_adv: np.ndarray | None = None) -> Scores:
        """Score `x_adv`, by default the best examples of `context`, under the threat model of `context`."""
        return score_examples(
            self.model.predictor,
            context.threat,
            index=context.shard.index,
            x=context.shard.x,
            x_adv=context.tracker.x_adv if x_adv is None else x_adv,
            seed=self.seed,
            batch_size=self.model.batch_size,
            quantize=self.quantize,
        )

    def finish_shard(self, shard_run: ShardRun) -> EvaluationRecord:
        """Score the best examples of `shard_run`, and return them with their predictions and costs."""
        context = shard_run.context
        shard = context.shard
        tracker = context.tracker
        properties = self.model.classifier.properties
        scores = self.score(context)
        if not properties.uses_explicit_keys and not properties.is_stochastic:
            self._check_repeatability(context, scores.adversarial)
        is_unverified = context.assessment.is_unverified
        arrays = {
            "index": shard.index,
            "label": shard.labels,
            "target": shard.targets,
            "x_adv": tracker.x_adv,
            "clean_pred": scores.clean.get_predictions(),
            "adv_pred": scores.adversarial.get_predictions(),
            "distance": self.threat.compute_distance(shard.x, tracker.x_adv).astype(np.float32),
            "found_by": tracker.found_by.astype(ATTACK_NAME_DTYPE),
            "steps": context.counter.steps,
            "rank": tracker.compute_rank_scores(),
            UNVERIFIED_ARRAY: np.zeros(len(shard.x), bool) if is_unverified is None else is_unverified,
            records.IMAGE_CHECKSUM_ARRAY: compute_image_checksums(self.dataset[shard_run.shard_slice]),
        }
        predictor_pass_count = self.model.predictor.forward_pass_count - shard_run.initial_forward_pass_count
        totals = {
            "gradient_calls": int(context.counter.gradient_calls),
            "forward_calls": int(context.counter.forward_calls + predictor_pass_count),
            "seconds": time.perf_counter() - shard_run.start_time,
        }
        metadata = {
            records.HAS_DETECTOR_KEY: properties.has_detector,
            records.CLASS_COUNT_KEY: scores.clean.logits.shape[-1],
            records.CLASS_NAMES_KEY: list(self.dataset.class_names or ()),
            records.IS_QUANTIZED_KEY: self.quantize,
            # With epsilon=0, `auto` does not run, because no perturbation is allowed.
            records.IS_ASSESSED_KEY: is_unverified is not None or isinstance(self.attack, AdaptiveAttack),
            records.REASON_KEY: context.assessment.reason,
        }
        return EvaluationRecord(arrays, totals, metadata)

    def _check_labels(self, class_count: int) -> None:
        self.dataset.check_class_count(class_count)
        max_label = self.dataset.labels.max()
        if max_label < class_count:
            return
        if max_label == class_count and self.dataset.labels.min() > 0:
            remedy = "Labels are zero-based, so subtract 1."
        else:
            remedy = "Check that the model was trained for this data set."
        raise DataError(
            f"The labels go up to {max_label}, but the model has {class_count} classes, "
            f"0 to {class_count - 1}. {remedy}"
        )

    def _check_repeatability(self, context: AttackContext, scored: PredictionBatch) -> None:
        """Reject a model that was attacked as deterministic but is stochastic on the examples.

        The attack would have stopped on a single favorable sample, which overstates the robustness.
        """
        shard = context.shard
        tolerance = REPEATABILITY_TOLERANCE * np.ptp(scored.logits, axis=2).mean()
        is_success = is_adversarial(scored.get_predictions(), shard.labels, shard.targets)[:, 0]
        is_perturbed = context.tracker.found_by != CLEAN
        rows = np.union1d(
            np.flatnonzero(~is_success), np.argsort(~is_perturbed, kind="stable")[:REPEATED_SUCCESS_COUNT]
        )
        scored = PredictionBatch(scored.logits[rows], scored.detector_score[rows])
        keys = prng.derive_image_keys(self.seed, shard.index[rows], prng.KeyStream.REPEATABILITY)
        self.model.predictor.clear_cache()
        repeated = self.model.predictor.predict(
            context.tracker.x_adv[rows], keys, samples=range(1), batch_size=self.model.batch_size
        )
        logits_differ = np.abs(repeated.logits - scored.logits).max(axis=(1, 2)) > tolerance
        predictions_differ = (repeated.get_predictions() != scored.get_predictions())[:, 0]
        require(
            not (logits_differ & predictions_differ).any(),
            "The defense returned two different predictions for one adversarial example, although it is "
            "deterministic on clean images. If it is stochastic, write it as a Stage with random = True. "
            "It must not keep state between calls.",
            ModelError,
        )
