"""A defended classifier with its compiled functions, which all shards and the jobs of a sweep reuse."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import backend, has_fast_bfloat16, is_on_gpu, ops, to_tensors
from ..core.classifier import Classifier, ForwardOptions
from ..core.device_rows import DeviceRows
from ..core.norms import LpBall, select_rows
from ..core.predictor import Predictor
from ..core.threat import Threat
from ..core.trees import tree_map
from .base import AttackStep, StepOutput
from .objective import AttackBatch, GradientEstimator

if TYPE_CHECKING:
    from .diagnostics.gradient_sources import GradientDiagnostics

_MAX_CACHED_SCALARS = 4096


class LoopState(NamedTuple):
    """The state of an `AttackStep`, with the best image of each row so far."""

    step_state: Any
    best_x: Tensor
    best_margin: Tensor


class ResidentLoop(NamedTuple):
    """The rows of an attack loop between its checks. Only `best_margin` is on the host."""

    batch: AttackBatch | DeviceRows
    """The `AttackBatch`."""
    state: DeviceRows
    """The `LoopState`, or before the first step the images to start from."""
    best_margin: np.ndarray


class _CompiledStep(NamedTuple):
    init: Callable[..., LoopState]
    step: Callable[..., LoopState]
    evaluate: Callable[..., LoopState]


class TargetModel:
    """The model under attack.

    Args:
        classifier: The defended classifier.
        batch_size: The maximum number of network passes in a call.
        sample_images: A few clean images for gradient diagnostics, the same for every shard.
    """

    def __init__(
        self, classifier: Classifier, *, batch_size: int, sample_images: np.ndarray | None = None
    ) -> None:
        self.classifier = classifier
        self.batch_size = batch_size
        self.sample_images = sample_images
        self.predictor = Predictor(classifier)
        self.diagnostics_cache: dict[tuple[Threat, Hashable], GradientDiagnostics] = {}
        """By threat model and user-supplied surrogate."""
        self._surrogate_predictors: dict[Classifier, Predictor] = {}
        self.indicators_cache: dict[Threat, dict[str, Any]] = {}
        self._class_count: int | None = None
        self._compiled_steps: dict[tuple[AttackStep, GradientEstimator], _CompiledStep] = {}
        # Sending one number to a GPU takes as long as a step of a small model.
        self._get_scalar_tensor = lru_cache(_MAX_CACHED_SCALARS)(_to_float32_tensor)

    def get_class_count(self, x: np.ndarray) -> int:
        """Return the number of classes. The first call classifies the first image of `x`."""
        if self._class_count is None:
            outputs = self.predictor.predict(
                x[:1], np.zeros(1, np.int32), samples=range(1), batch_size=self.batch_size
            )
            self._class_count = int(outputs.logits.shape[-1])
        return self._class_count

    def get_predictor(self, classifier: Classifier) -> Predictor:
        """Return a predictor for `classifier`, which is the defended classifier or a surrogate of it."""
        if classifier is self.classifier:
            return self.predictor
        if classifier not in self._surrogate_predictors:
            self._surrogate_predictors[classifier] = Predictor(classifier)
        return self._surrogate_predictors[classifier]

    def create_estimator(self, norm: str, surrogate_model: Classifier | None = None) -> GradientEstimator:
        """Return an estimator on `surrogate_model`, or on the defended classifier if that is None."""
        return GradientEstimator(surrogate_model or self.classifier, LpBall(norm), self.batch_size)

    def run_steps(
        self,
        attack_step: AttackStep,
        estimator: GradientEstimator,
        loop: ResidentLoop,
        *,
        step_indices: range,
    ) -> ResidentLoop:
        """Run `step_indices` on any number of rows, in batches."""

        def run_batch(batch: AttackBatch, state: Any) -> tuple[tuple[AttackBatch, LoopState], Tensor]:
            state = self.run_device_steps(attack_step, estimator, batch, state, step_indices=step_indices)
            return (batch, state), state.best_margin

        passes_per_row = estimator.count_passes_per_row(attack_step.objective) * attack_step.count_proposals()
        rows, best_margin = self.predictor.executor.map_resident_batches(
            run_batch, loop.batch, loop.state, batch_size=self.batch_size, passes_per_row=passes_per_row
        )
        return ResidentLoop(rows.select_field(itemgetter(0)), rows.select_field(itemgetter(1)), best_margin)

    def run_device_steps(
        self,
        attack_step: AttackStep,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: LoopState | Tensor,
        *,
        step_indices: range,
    ) -> LoopState:
        """Run `step_indices` on one batch of tensors. Before step 0, `state` is the images to start from."""
        compiled = self._get_compiled_step(attack_step, estimator)
        hyperparameters = None
        for index in step_indices:
            hyperparameters = tree_map(self._convert_hyperparameter, attack_step.get_hyperparameters(index))
            if index == 0:
                state = compiled.init(batch, state, hyperparameters)
            state = compiled.step(batch, state, self._get_scalar_tensor(index), hyperparameters)
        if not attack_step.evaluates_last_iterate or step_indices.stop < attack_step.steps:
            return state
        step_index = self._get_scalar_tensor(attack_step.steps)
        if not evaluates_with_step():
            return compiled.evaluate(batch, state, step_index)
        return compiled.step(batch, state, step_index, hyperparameters)._replace(step_state=state.step_state)

    def _convert_hyperparameter(self, value: Any) -> Tensor:
        return self._get_scalar_tensor(value) if np.isscalar(value) else _to_float32_tensor(value)

    def _get_compiled_step(self, attack_step: AttackStep, estimator: GradientEstimator) -> _CompiledStep:
        options = _canonicalize_options(attack_step.objective.options, estimator.classifier)
        attack_step = replace(attack_step, objective=replace(attack_step.objective, options=options))
        if (attack_step, estimator) not in self._compiled_steps:
            compile_function = self.predictor.executor.compile_function
            self._compiled_steps[attack_step, estimator] = _CompiledStep(
                init=compile_function(partial(_init_loop, attack_step, estimator)),
                step=compile_function(partial(_step_loop, attack_step, estimator)),
                evaluate=compile_function(partial(_evaluate_iterate, attack_step, estimator)),
            )
        return self._compiled_steps[attack_step, estimator]


def evaluates_with_step() -> bool:
    """Return whether a whole step evaluates the last iterate, because compiling a forward pass costs more."""
    return backend.uses_tracing and is_on_gpu()


def _canonicalize_options(options: ForwardOptions, classifier: Classifier) -> ForwardOptions:
    """Reset the options that have no effect here, so that more steps reuse one compiled function."""
    limits_passes = classifier.count_forward_passes(options) < classifier.count_forward_passes(
        ForwardOptions()
    )
    return replace(
        options,
        use_bfloat16=options.use_bfloat16 and has_fast_bfloat16(),
        max_passes=options.max_passes if limits_passes else None,
    )


def _to_float32_tensor(value: Any) -> Tensor:
    return to_tensors(np.array(value, np.float32))


def _init_loop(
    attack_step: AttackStep,
    estimator: GradientEstimator,
    batch: AttackBatch,
    start: Tensor,
    hyperparameters: Any,
) -> LoopState:
    step_state = attack_step.init(estimator, batch, start, hyperparameters)
    return LoopState(step_state, best_x=step_state.x, best_margin=ops.full_like(batch.epsilon, np.inf))


def _step_loop(
    attack_step: AttackStep,
    estimator: GradientEstimator,
    batch: AttackBatch,
    state: LoopState,
    step_index: Tensor,
    hyperparameters: Any,
) -> LoopState:
    uses_keys = attack_step.uses_keys or estimator.classifier.properties.is_stochastic
    keys = prng.fold_in(batch.key, step_index) if uses_keys else batch.key
    output = attack_step.step(estimator, batch, state.step_state, keys, hyperparameters)
    return _record_output(estimator, state, output)


def _evaluate_iterate(
    attack_step: AttackStep,
    estimator: GradientEstimator,
    batch: AttackBatch,
    state: LoopState,
    step_index: Tensor,
) -> LoopState:
    x = state.step_state.x
    value = estimator.evaluate_objective(attack_step.objective, x, batch, prng.fold_in(batch.key, step_index))
    return _record_output(estimator, state, StepOutput(state.step_state, x, value.margin))


def _record_output(estimator: GradientEstimator, state: LoopState, output: StepOutput) -> LoopState:
    if estimator.classifier.properties.is_stochastic:
        # The lowest margin so far is mostly noise, so keep the latest image and a moving average.
        average = ops.where(
            ops.isfinite(state.best_margin), (state.best_margin + output.margin) / 2, output.margin
        )
        return LoopState(output.state, best_x=output.x, best_margin=average)
    is_better = output.margin <= state.best_margin
    return LoopState(
        output.state,
        best_x=select_rows(is_better, output.x, state.best_x),
        best_margin=ops.where(is_better, output.margin, state.best_margin),
    )
