"""The strategy of `auto` for a detector whose score has no gradient, such as a boolean."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from keras import ops

from ...core import keys as prng
from ...core.backend import Tensor
from ...core.backend.active import backend, to_arrays, to_tensors
from ...core.backend.host_callback import propagate_host_errors
from ...core.classifier import Classifier, ForwardOptions, Prediction
from ...core.keys import KeyStream
from ...core.norms import broadcast_rows, select_rows
from ..base import AttackStep, StepOutput
from ..diagnostics.evidence import GradientSource
from ..objective import AttackBatch, GradientEstimator, Objective, zero_non_finite
from . import schedule
from .deterministic import minimize_margins
from .phase_runner import PhaseRunner

_MAX_TEST_IMAGES = 8
_MIN_WINDOW_FRACTION = 1 / 16
_MIN_STEP_SIZE = 1 / 8
_MAX_STEP_SIZE = 2


@dataclass(frozen=True)
class _ClassifierWithoutDetector(Classifier):
    """Instances around one classifier are equal, so they reuse compiled steps across shards."""

    inner: Classifier

    def __post_init__(self) -> None:
        vars(self)["properties"] = replace(self.inner.properties, has_detector=False)

    def count_forward_passes(self, options: ForwardOptions) -> int:
        return self.inner.count_forward_passes(options)

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        return Prediction(self.inner.predict(x, keys, options).logits)


class GuidedSearchState(NamedTuple):
    x: Tensor
    loss: Tensor
    margin: Tensor
    gradient: Tensor


@dataclass(frozen=True, kw_only=True)
class GuidedSearchStep(AttackStep[GuidedSearchState, tuple[()]]):
    """Takes a gradient step of random size in a random window, and keeps it if the detector accepts it."""

    def init(
        self, estimator: GradientEstimator, batch: AttackBatch, start: Tensor, hyperparameters: tuple[()]
    ) -> GuidedSearchState:
        infinity = ops.full_like(batch.epsilon, np.inf)
        return GuidedSearchState(start, loss=infinity, margin=infinity, gradient=ops.zeros_like(start))

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: GuidedSearchState,
        keys: Tensor,
        hyperparameters: tuple[()],
    ) -> StepOutput:
        window = _sample_interval(prng.fold_in(keys, 0), state.x.shape[1])[:, :, None, None]
        window = window * _sample_interval(prng.fold_in(keys, 1), state.x.shape[2])[:, None, :, None]
        step_size = _sample_log_uniform(prng.fold_in(keys, 2), _MIN_STEP_SIZE, _MAX_STEP_SIZE) * batch.epsilon
        direction = estimator.ball.get_steepest_direction(state.gradient) * window
        proposal = estimator.project(state.x - broadcast_rows(step_size, window) * direction, batch)

        def compute_loss(x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            prediction = estimator.classifier.predict(x, prng.fold_in(keys, 3), self.objective.options)
            value = self.objective.evaluate(prediction, batch)
            return value.loss, (*value, prediction.detector_score)

        gradient, (loss, margin, detector_score) = backend.compute_input_gradient(compute_loss, proposal)
        is_better = ops.logical_and(detector_score <= 0, loss < state.loss)
        next_state = GuidedSearchState(
            x=select_rows(is_better, proposal, state.x),
            loss=ops.where(is_better, loss, state.loss),
            margin=ops.where(is_better, margin, state.margin),
            gradient=select_rows(is_better, zero_non_finite(gradient), state.gradient),
        )
        return StepOutput(next_state, next_state.x, next_state.margin)


def _sample_log_uniform(keys: Tensor, low: float, high: float) -> Tensor:
    return low * ops.power(high / low, prng.uniform(keys))


def _sample_interval(keys: Tensor, size: int) -> Tensor:
    """A mask of shape (N, size). The interval may extend past the edges, so that those are covered too."""
    half_length = _sample_log_uniform(prng.fold_in(keys, 0), _MIN_WINDOW_FRACTION, 1) * size
    center = prng.uniform(prng.fold_in(keys, 1)) * size
    distances = ops.abs(ops.arange(size, dtype="float32") + 0.5 - center[:, None])
    return ops.cast(distances <= ops.maximum(half_length, 0.5)[:, None], "float32")


def _has_detector_gradient(
    runner: PhaseRunner, source: GradientSource, indices: np.ndarray, x: np.ndarray
) -> bool:
    """Whether the detector's score has a gradient at most of the images `x`."""
    keys = runner.context.derive_keys(indices[:_MAX_TEST_IMAGES], KeyStream.GRADIENT_CHECK)

    def compute_score(x: Tensor) -> tuple[Tensor, tuple[()]]:
        return source.classifier.predict(x, to_tensors(keys), source.options).detector_score, ()

    with propagate_host_errors():
        gradient = to_arrays(
            backend.compute_input_gradient(compute_score, to_tensors(x[:_MAX_TEST_IMAGES]))[0]
        )
    return bool(np.nan_to_num(gradient).any(axis=(1, 2, 3)).mean() > 0.5)


def attack_hard_detector(runner: PhaseRunner) -> np.ndarray:
    """Attack the active images without the detector's gradient, if it has none.

    Returns:
        The indices of the images that only the decisions of such a detector may protect.
    """
    context = runner.context
    tracker = context.tracker
    indices = tracker.get_active_indices()
    properties = context.model.classifier.properties
    # A built-in detector has a gradient.
    if not properties.has_detector or properties.uses_explicit_keys or not len(indices):
        return indices[:0]
    diagnostics = runner.diagnostics
    source = (diagnostics.sources or diagnostics.transfer_sources)[0]
    # The loop submits each new lowest margin, so this tries both low and high confidence.
    source_without_detector = source._replace(classifier=_ClassifierWithoutDetector(source.classifier))
    pool = minimize_margins(runner.restrict_to(source_without_detector))
    rows = pool.get_best_per_image()
    rows = rows[pool.margin[rows] < 0]
    if len(rows):
        rows = rows[_is_rejected(runner, pool.image_indices[rows], pool.x[rows].download())]
    if not len(rows) or not source.classifier.properties.has_detector:
        return _attack_decisions(runner, pool.image_indices[rows])
    # Only the rejected examples matter: a score may have a gradient only there, or only elsewhere.
    if _has_detector_gradient(runner, source, pool.image_indices[rows], pool.x[rows].download()):
        return indices[:0]
    objective = Objective(loss="pairwise_margin", options=source.options)
    step = GuidedSearchStep(objective=objective, steps=runner.scale_count(schedule.GUIDED_SEARCH_STEPS))
    pool.run_loop(step, source.classifier, rows)
    return _attack_decisions(runner, pool.image_indices[rows[~pool.is_adversarial(rows)]])


def _attack_decisions(runner: PhaseRunner, indices: np.ndarray) -> np.ndarray:
    runner.run_decision_based_attack(indices)
    return indices


def _is_rejected(runner: PhaseRunner, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
    model = runner.context.model
    keys = runner.context.derive_keys(indices, KeyStream.GRADIENT_CHECK)
    outputs = model.predictor.predict(x, keys, samples=range(1), batch_size=model.batch_size)
    return outputs.detector_score[:, 0] > 0
