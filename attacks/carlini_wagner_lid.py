"""The attack with which Ma et al. tested their detector: C&W with a penalty on the LID of the logits."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from ..core.backend import Tensor
from ..core.backend.active import to_arrays, to_tensors
from ..core.criteria import UNTARGETED
from ..core.keys import KeyStream
from .base import StepOutput, require_positive
from .carlini_wagner import CarliniWagnerHyperparameters, CarliniWagnerState, CarliniWagnerStep
from .context import AttackContext
from .diagnostics.gradient_sources import select_classifier
from .driver import run_attack_loop
from .objective import AttackBatch, GradientEstimator, Objective

REFERENCE_COUNT = 100
NEIGHBOR_COUNT = 20
_MIN_REFERENCE_COUNT = 3
"""The estimate needs two neighbors besides the nearest."""
_MIN_SQUARED_DISTANCE = 1e-9
_MIN_MEAN_LOG_RATIO = 1e-4
"""Keeps the estimate finite when all neighbors are equidistant."""


def estimate_logit_lid(logits: Tensor, references: Tensor) -> Tensor:
    """Estimate the LID (N,) of `logits` (N, classes) among `references` (M, classes), without the nearest."""
    squared_distances = ops.sum(ops.square(logits[:, None] - references), axis=2)
    negated_nearest, _ = ops.top_k(-squared_distances, min(NEIGHBOR_COUNT + 1, references.shape[0]))
    log_distances = ops.log(_MIN_SQUARED_DISTANCE - negated_nearest[:, 1:]) / 2
    return 1 / ops.maximum(log_distances[:, -1] - ops.mean(log_distances, axis=1), _MIN_MEAN_LOG_RATIO)


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerLidStep(CarliniWagnerStep):
    """A C&W step toward each row's `loss_target`, whose penalty includes the LID of the logits.

    Attributes:
        reference_logits: The logits of clean images.
        lid_scale: The factor of the LID in the penalty.
    """

    reference_logits: tuple[tuple[float, ...], ...]
    lid_scale: float

    def compute_logit_penalty(self, logits: Tensor) -> Tensor | float:
        if not self.lid_scale:
            return 0.0
        return self.lid_scale * estimate_logit_lid(
            logits, to_tensors(np.array(self.reference_logits, np.float32))
        )

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: CarliniWagnerState,
        keys: Tensor,
        hyperparameters: CarliniWagnerHyperparameters,
    ) -> StepOutput:
        return super().step(estimator, batch._replace(target=batch.loss_target), state, keys, hyperparameters)


def _compute_lid_scale(reference_logits: np.ndarray) -> float:
    """The authors normalize the LIDs of a batch to unit l2 norm. A constant keeps the rows independent."""
    if len(reference_logits) < _MIN_REFERENCE_COUNT:
        return 0.0
    references = to_tensors(reference_logits)
    estimates = to_arrays(estimate_logit_lid(references, references))
    return float(1 / np.sqrt(REFERENCE_COUNT * np.square(estimates).mean()))


def _select_target_classes(context: AttackContext, indices: np.ndarray, class_count: int) -> np.ndarray:
    """Return the target of the threat model, or else a random wrong class."""
    offsets = context.derive_keys(indices, KeyStream.TARGET).view(np.uint32) % (class_count - 1)
    targets = context.shard.targets[indices]
    return np.where(
        targets == UNTARGETED, (context.shard.labels[indices] + 1 + offsets) % class_count, targets
    )


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerLid:
    """The minimum-l2 attack toward a random class, with the LID of the logits added to its margin term.

    The LID is measured among the logits of the first `REFERENCE_COUNT` clean images of the shard. The attack
    never queries the defense: only the closest image of the target class is submitted.

    Args:
        steps: The number of Adam steps in each round.
        rounds: The number of binary search steps on the weight of the penalty.
        learning_rate: Adam's learning rate, in arctanh space.
        first_weight: The weight of the penalty in the first round.

    Raises:
        ConfigError: A setting is out of range.

    References:
        Ma et al., 2018, https://openreview.net/forum?id=B1gJ1L2aW.
    """

    steps: int = 50
    rounds: int = 4
    learning_rate: float = 0.01
    first_weight: float = 0.1
    name = "cw_lid"

    def __post_init__(self) -> None:
        require_positive(
            steps=self.steps,
            rounds=self.rounds,
            learning_rate=self.learning_rate,
            first_weight=self.first_weight,
        )

    def create_step(self, reference_logits: np.ndarray) -> CarliniWagnerLidStep:
        """Return the step, given the logits (M, classes) of clean images."""
        return CarliniWagnerLidStep(
            objective=Objective(),
            steps=self.steps * self.rounds,
            stops_early=False,
            steps_per_round=self.steps,
            learning_rate=self.learning_rate,
            first_weight=self.first_weight,
            confidence=0.0,
            reference_logits=tuple(map(tuple, reference_logits.tolist())),
            lid_scale=_compute_lid_scale(reference_logits),
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        reference_logits = context.tracker.get_clean_logits()[:REFERENCE_COUNT]
        indices = context.tracker.get_active_indices()
        run_attack_loop(
            context,
            self.create_step(reference_logits),
            self.name,
            indices=indices,
            target_classes=_select_target_classes(context, indices, reference_logits.shape[1]),
            surrogate_model=select_classifier(context, ignore_defense=True),
        )
