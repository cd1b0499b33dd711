"""What an attack minimizes, and the estimator of its gradient: exact, BPDA or EOT."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import backend, ops
from ..core.classifier import Classifier, ForwardOptions, Prediction, average_repeats, repeat_rows
from ..core.errors import make_unknown_name_error, require
from ..core.norms import LpBall, broadcast_rows
from ..core.trees import tree_leaves, tree_map
from .losses import LOSSES, LogitDifferences

DETECTOR_MODES = ("ignore", "penalty", "alternate")
INIT_KEY_INDEX = -1
"""Folded into a row's key for its initialization. The iterations use 0 and up."""


class AttackBatch(NamedTuple):
    """The constant inputs of an attack, with one optimization in each row. An image may have several rows."""

    x: Tensor
    """The clean images."""
    label: Tensor
    target: Tensor
    """The class that the threat model requires, or `UNTARGETED`."""
    loss_target: Tensor
    """The class that the loss optimizes toward: `target`, or a candidate class of an untargeted attack."""
    epsilon: Tensor
    key: Tensor


class ObjectiveValue(NamedTuple):
    """The objective at a batch of images. Both fields have shape (N,)."""

    loss: Tensor
    margin: Tensor
    """Negative where the image is adversarial and accepted. Elsewhere, lower is closer to that."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The function that an attack minimizes.

    Attributes:
        loss: A key of `LOSSES`.
        options: How to run the classifier.
        eot_samples: The number of random samples to average in each step.
        detector: "ignore"; "penalty", which adds a positive detector score to the loss; or "alternate",
            which minimizes the detector score instead whenever the class is already wrong.
    """

    loss: str = "margin"
    options: ForwardOptions = field(default_factory=ForwardOptions)
    eot_samples: int = 1
    detector: str = "ignore"

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise make_unknown_name_error("attack.loss", self.loss, LOSSES)
        if self.detector not in DETECTOR_MODES:
            raise make_unknown_name_error("attack.detector", self.detector, DETECTOR_MODES)
        require(self.eot_samples >= 1, f"attack.draws={self.eot_samples} must be 1 or more.")

    def with_options(self, **changes: Any) -> "Objective":
        """Return a copy with these fields of `options` changed."""
        return replace(self, options=replace(self.options, **changes))

    def evaluate(self, prediction: Prediction, batch: AttackBatch) -> ObjectiveValue:
        """Return the loss and the margin of `prediction`."""
        logits, detector_score = prediction
        differences = LogitDifferences(logits, batch.label, batch.target)
        goal_margin = differences.compute_margin()
        # Only the rows of an untargeted attack have a candidate class.
        has_candidate_class = batch.loss_target != batch.target
        candidate_margin = differences.compute_lead_over(batch.loss_target)
        if self.loss == "pairwise_margin":
            # A required target must exceed every class, not only the label.
            loss = ops.where(has_candidate_class, candidate_margin, differences.compute_log_odds())
        else:
            loss = LOSSES[self.loss](logits, batch.label, batch.loss_target)
        # A row with a candidate class is ranked by that class alone, until any wrong class is predicted.
        row_margin = ops.where(has_candidate_class & (goal_margin >= 0), candidate_margin, goal_margin)
        if detector_score is None:
            return ObjectiveValue(loss, row_margin)
        if self.detector == "penalty":
            loss = loss + ops.relu(detector_score)
        elif self.detector == "alternate":
            is_detector_binding = ops.logical_and(goal_margin < 0, detector_score > goal_margin)
            loss = ops.where(is_detector_binding, detector_score, loss)
        row_margin = ops.where(
            goal_margin < 0, ops.maximum(goal_margin, detector_score), row_margin + ops.relu(detector_score)
        )
        return ObjectiveValue(loss, row_margin)


SampleFunction = Callable[[Tensor, AttackBatch, Tensor], tuple[Tensor, ObjectiveValue]]
"""Maps (images, batch, keys) to (a tensor with the shape of the images, the objective's value)."""


def zero_non_finite(gradient: Tensor) -> Tensor:
    """Replace NaN and infinity by 0."""
    return ops.nan_to_num(gradient, nan=0.0, posinf=0.0, neginf=0.0)


@dataclass(frozen=True)
class GradientEstimator:
    """Evaluates and differentiates objectives on `classifier`. An `AttackStep` is compiled against one."""

    classifier: Classifier
    ball: LpBall
    batch_size: int

    def get_samples_per_batch(self, objective: Objective) -> int:
        """Return how many EOT samples of an image run in one batch. The others follow in a loop."""
        properties = self.classifier.properties
        if properties.is_stochastic and not properties.uses_explicit_keys:
            # A user's code may sample once for a whole batch.
            return 1
        capacity = max(1, self.batch_size // self.classifier.count_forward_passes(objective.options))
        counts = range(1, min(capacity, objective.eot_samples) + 1)
        return max(count for count in counts if objective.eot_samples % count == 0)

    def count_passes_per_row(self, objective: Objective) -> int:
        """Return how many images the network sees at a time for each row."""
        return self.get_samples_per_batch(objective) * self.classifier.count_forward_passes(objective.options)

    def project(self, x_adv: Tensor, batch: AttackBatch) -> Tensor:
        """Project `x_adv` into the threat model of `batch`."""
        return self.ball.project(x_adv, batch.x, batch.epsilon)

    def sample_random_start(self, batch: AttackBatch, start: Tensor, scale: Tensor | float) -> Tensor:
        """Perturb `start` uniformly within `scale` times epsilon."""
        noise = self.ball.sample_uniform(prng.fold_in(batch.key, INIT_KEY_INDEX), tuple(start.shape[1:]))
        return self.project(start + scale * broadcast_rows(batch.epsilon, start) * noise, batch)

    def evaluate_objective(
        self, objective: Objective, x: Tensor, batch: AttackBatch, keys: Tensor
    ) -> ObjectiveValue:
        """Evaluate `objective` at `x` on one random sample."""
        return objective.evaluate(self.classifier.predict(x, keys, objective.options), batch)

    def average_over_samples(
        self, objective: Objective, function: SampleFunction, x: Tensor, batch: AttackBatch, keys: Tensor
    ) -> tuple[Tensor, ObjectiveValue]:
        """Average `function` over `objective.eot_samples` independent keys."""
        group_size = self.get_samples_per_batch(objective)
        group_count = objective.eot_samples // group_size
        repeated_x, repeated_batch = tree_map(lambda tensor: repeat_rows(tensor, group_size), (x, batch))

        def average_group(group_index: Tensor | int) -> Any:
            group_keys = prng.split(prng.fold_in(keys, group_index), group_size)
            outputs = function(repeated_x, repeated_batch, group_keys)
            return tree_map(lambda tensor: average_repeats(tensor, group_size), outputs)

        def accumulate_group(group_index: Tensor, totals: list[Tensor]) -> list[Tensor]:
            means = tree_leaves(average_group(group_index))
            return [total + mean / group_count for total, mean in zip(totals, means, strict=True)]

        if group_count == 1:
            return average_group(0)
        zeros = ops.zeros_like(batch.epsilon)
        mean, *value = ops.fori_loop(0, group_count, accumulate_group, [ops.zeros_like(x), zeros, zeros])
        return mean, ObjectiveValue(*value)

    def estimate_gradient(
        self, objective: Objective, x: Tensor, batch: AttackBatch, keys: Tensor
    ) -> tuple[Tensor, ObjectiveValue]:
        """Return the gradient of the loss at `x`, and the objective's value, averaged over EOT samples."""

        def differentiate(x: Tensor, batch: AttackBatch, keys: Tensor) -> tuple[Tensor, ObjectiveValue]:
            def compute_loss(x: Tensor) -> tuple[Tensor, ObjectiveValue]:
                value = self.evaluate_objective(objective, x, batch, keys)
                return value.loss, value

            gradient, value = backend.compute_input_gradient(compute_loss, x)
            return zero_non_finite(gradient), value

        if objective.eot_samples == 1 and not self.classifier.properties.is_stochastic:
            return differentiate(x, batch, keys)
        return self.average_over_samples(objective, differentiate, x, batch, keys)
