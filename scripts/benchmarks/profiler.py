"""Measures how much of an evaluation is spent inside the classifier and the defense.

A compiled attack step cannot be timed piecewise. So the profiler follows each sequence of steps with only
the forward and backward passes of one step on the same batch. Both then see the same machine load.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import numpy as np
from benchmark_utils import time_call

from unmask.attacks.base import AttackStep
from unmask.attacks.objective import AttackBatch, GradientEstimator, Objective
from unmask.attacks.reparameterization import ReparameterizationStep
from unmask.attacks.target_model import ResidentLoop, TargetModel
from unmask.core.backend import Tensor
from unmask.core.backend.active import backend
from unmask.core.batching import _BatchPlan
from unmask.core.classifier import ForwardOptions
from unmask.core.predictor import PredictionBatch, Predictor

_run_steps = TargetModel.run_steps
_compute_outputs = Predictor._compute_outputs


def _get_compiled_batch_sizes(row_count: int, batch_size: int) -> frozenset[int]:
    """Return the batch sizes that each need their own compilation."""
    if not backend.requires_static_shapes:
        return frozenset()
    plan = _BatchPlan(batch_size, min_size=1)
    return frozenset(plan.get_padded_size(len(rows)) for rows in plan.split_rows(row_count))


def _run_model_passes(
    estimator: GradientEstimator, objective: Objective, needs_gradient: bool, batch: AttackBatch
) -> Any:
    """Run the passes through the model that one attack step needs, and nothing else."""
    if needs_gradient:
        return estimator.estimate_gradient(objective, batch.x, batch, batch.key)

    def run_forward(x: Tensor, batch: AttackBatch, keys: Tensor) -> Any:
        return x, estimator.evaluate_objective(objective, x, batch, keys)

    return estimator.average_over_samples(objective, run_forward, batch.x, batch, batch.key)[1]


def _create_method(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that passes its instance and its arguments to `callback`."""
    return lambda instance, *args, **kwargs: callback(instance, *args, **kwargs)


class Profiler:
    """A context manager that profiles every evaluation inside it, by patching two methods.

    Attributes:
        model_seconds: Time inside the classifier and the defense, without compilation.
        profiling_seconds: Time that the profiler's own calls have added.
        is_complete: Whether `model_seconds` covers every pass.
    """

    def __init__(self) -> None:
        self.model_seconds = 0.0
        self.profiling_seconds = 0.0
        self.is_complete = True
        self._compiled_passes: dict[Hashable, Callable[..., Any]] = {}
        self._traced_signatures: set[Hashable] = set()
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        replacements = [
            (TargetModel, "run_steps", self._profile_steps),
            (Predictor, "_compute_outputs", self._profile_outputs),
        ]
        for owner, name, replacement in replacements:
            self._patches.enter_context(patch.object(owner, name, _create_method(replacement)))
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._patches.close()

    def _register_signature(self, function_key: Hashable, row_count: int, batch_size: int) -> bool:
        """Return whether a call with this signature includes a compilation."""
        signature = (function_key, _get_compiled_batch_sizes(row_count, batch_size))
        is_new = signature not in self._traced_signatures
        self._traced_signatures.add(signature)
        return is_new and backend.uses_tracing

    def _time_extra_call(self, function: Callable[[], Any]) -> float:
        _, seconds = time_call(function)
        self.profiling_seconds += seconds
        return seconds

    def _profile_steps(
        self,
        model: TargetModel,
        attack_step: AttackStep,
        estimator: GradientEstimator,
        loop: ResidentLoop,
        *,
        step_indices: range,
    ) -> ResidentLoop:
        next_state, total_seconds = time_call(
            _run_steps, model, attack_step, estimator, loop, step_indices=step_indices
        )
        if isinstance(attack_step, ReparameterizationStep):
            # This step bypasses the defense, so the cost of a defended pass does not apply to it.
            self.is_complete = False
            return next_state
        executor = model.predictor.executor
        key = (estimator, attack_step.objective, attack_step.gradients_per_sample > 0)
        if key not in self._compiled_passes:
            self._compiled_passes[key] = executor.compile_function(partial(_run_model_passes, *key))
        passes_per_row = estimator.count_passes_per_row(attack_step.objective)
        run_passes = partial(
            executor.map_batches,
            self._compiled_passes[key],
            next_state.batch,
            batch_size=model.batch_size,
            passes_per_row=passes_per_row,
        )
        if self._register_signature(key, len(next_state.state), max(1, model.batch_size // passes_per_row)):
            self._time_extra_call(run_passes)
        pass_count = len(step_indices) * (attack_step.gradients_per_sample or attack_step.forwards_per_sample)
        pass_count *= attack_step.count_proposals()
        self.model_seconds += min(pass_count * self._time_extra_call(run_passes), total_seconds)
        return next_state

    def _profile_outputs(
        self, predictor: Predictor, x: np.ndarray, keys: np.ndarray, samples: range, batch_size: int
    ) -> PredictionBatch:
        compute_outputs = partial(_compute_outputs, predictor, x, keys, samples, batch_size)
        outputs, seconds = time_call(compute_outputs)
        rows_per_batch = max(1, batch_size // predictor.classifier.count_forward_passes(ForwardOptions()))
        if self._register_signature(predictor, len(x) * len(samples), rows_per_batch):
            # Time a second call, which needs no compilation, and keep it out of the reported pass count.
            forward_pass_count = predictor.forward_pass_count
            seconds = self._time_extra_call(compute_outputs)
            predictor.forward_pass_count = forward_pass_count
        self.model_seconds += seconds
        return outputs
