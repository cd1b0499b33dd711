"""The attack loop: it keeps batches full, records the best iterates and drops adversarial images."""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..core.backend.active import is_on_gpu
from ..core.batching import take_rows
from ..core.classifier import Classifier, ForwardOptions
from ..core.criteria import UNTARGETED
from ..core.device_rows import DeviceRows
from ..core.keys import KeyStream
from .base import AttackStep
from .context import AttackContext
from .objective import AttackBatch, GradientEstimator
from .success import MARGIN_TOLERANCE, SCREENING_SAMPLES
from .target_model import ResidentLoop, TargetModel, evaluates_with_step

MAX_VALUES_PER_CHUNK = 2**23
"""Rows are attacked in chunks of at most this many pixel values, which bounds the memory of their state."""
_MAX_GRADIENT_CHECK_INTERVAL = 8
_MAX_QUERY_CHECK_INTERVAL = 32
_MIN_GPU_CHECK_INTERVAL = 5
_GRADIENT_INTERVAL_DIVISOR = 4
_QUERY_INTERVAL_DIVISOR = 20
"""A random search succeeds at any step, and every query until the next check is wasted."""
_MIN_RECHECK_DELAY = 2
_RECHECK_DELAY_DIVISOR = 3
_FORWARD_PASSES_PER_GRADIENT = 2


class SearchResult(NamedTuple):
    """The best image of each row, and its margin."""

    device_x: DeviceRows
    margin: np.ndarray

    @property
    def x(self) -> np.ndarray:
        """The images, which each access copies to the host."""
        return self.device_x.download()


def _get_check_interval(step_index: int, attack_step: AttackStep) -> int:
    """The number of steps until the next success check. It grows, because most images succeed early."""
    uses_gradients = attack_step.gradients_per_sample > 0
    max_interval = _MAX_GRADIENT_CHECK_INTERVAL if uses_gradients else _MAX_QUERY_CHECK_INTERVAL
    divisor = _GRADIENT_INTERVAL_DIVISOR if uses_gradients or is_on_gpu() else _QUERY_INTERVAL_DIVISOR
    # Step 0 evaluates only the starting point.
    min_cpu_interval = 1 if step_index else 2
    min_interval = _MIN_GPU_CHECK_INTERVAL if is_on_gpu() else min_cpu_interval
    return min(max(step_index // divisor, min_interval), max_interval)


def select_best_per_image(indices: np.ndarray, margins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of `rows`, return the one with the lowest margin for each image, in the order of the images."""
    rows = rows[np.argsort(margins[rows], kind="stable")]
    return rows[np.unique(indices[rows], return_index=True)[1]]


def _count_previous_occurrences(indices: np.ndarray) -> np.ndarray:
    order = np.argsort(indices, kind="stable")
    occurrences = np.empty_like(order)
    occurrences[order] = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
    return occurrences


def run_attack_loop(
    context: AttackContext,
    attack_step: AttackStep,
    attack_name: str,
    *,
    indices: np.ndarray | None = None,
    target_classes: np.ndarray | None = None,
    start: np.ndarray | DeviceRows | None = None,
    epsilon: np.ndarray | None = None,
    surrogate_model: Classifier | None = None,
    submits_failures: bool = True,
) -> SearchResult:
    """Run `attack_step` with one row for each of `indices`, and submit the results to the tracker.

    Args:
        context: The shard and the model.
        attack_step: The iteration to run.
        attack_name: Stored with each example that this loop finds.
        indices: Indices into the shard, which may repeat. The default is the active images.
        target_classes: The class that each row optimizes toward. The default is the shard's targets.
        start: The image that each row starts from. The default is the clean image.
        epsilon: The radius of each row, at most `context.epsilon`, which is the default.
        surrogate_model: Replaces the defended classifier in the loop, but never in a success check.
        submits_failures: If false, a row is submitted only if its margin is negative.
    """
    shard = context.shard
    if indices is None:
        indices = context.tracker.get_active_indices()
    loss_targets = shard.targets[indices] if target_classes is None else target_classes.astype(np.int32)
    clean_x = shard.device_x[indices]
    best_x = clean_x if start is None else _to_device_rows(start)
    margins = np.full(len(indices), np.inf, np.float32)
    radii = np.full(len(indices), context.epsilon if epsilon is None else epsilon, np.float32)
    context.counter.loop_count += 1
    stream = KeyStream.ATTACK_LOOP.get_substream(context.counter.loop_count)
    keys = context.derive_keys(indices, stream, _count_previous_occurrences(indices))
    estimator = context.model.create_estimator(context.threat.norm, surrogate_model)
    loop = _AttackLoop(context, attack_step, attack_name, estimator, submits_failures)
    chunk_size = max(1, MAX_VALUES_PER_CHUNK // shard.x[0].size)
    for chunk_start in range(0, len(indices), chunk_size):
        rows = np.arange(chunk_start, min(chunk_start + chunk_size, len(indices)))
        rows = rows[~context.tracker.is_adversarial[indices[rows]]]
        if not len(rows):
            continue
        chunk_indices = indices[rows]
        batch = AttackBatch(
            x=clean_x[rows],
            label=shard.labels[chunk_indices],
            target=shard.targets[chunk_indices],
            loss_target=loss_targets[rows],
            epsilon=radii[rows],
            key=keys[rows],
        )
        chunk_x, margins[rows] = loop.run_chunk(chunk_indices, batch, best_x[rows])
        best_x = best_x.replace_rows(rows, chunk_x)
    return SearchResult(best_x, margins)


def _to_device_rows(x: np.ndarray | DeviceRows) -> DeviceRows:
    return x if isinstance(x, DeviceRows) else DeviceRows.upload(x)


def _get_best_images(loop: ResidentLoop) -> DeviceRows:
    return loop.state.select_field(attrgetter("best_x"))


def _get_last_iterates(loop: ResidentLoop) -> DeviceRows:
    return loop.state.select_field(attrgetter("step_state.x"))


class _ActiveRows(NamedTuple):
    """The bookkeeping for the rows of a chunk whose images are not adversarial yet."""

    position: np.ndarray
    """The row's position in the chunk."""
    image_index: np.ndarray
    rejected_margin: np.ndarray
    """The row's margin when its last candidate failed the check. The next candidate must be lower."""
    next_check_step: np.ndarray


@dataclass(frozen=True)
class _AttackLoop:
    context: AttackContext
    attack_step: AttackStep
    attack_name: str
    estimator: GradientEstimator
    submits_failures: bool

    def run_chunk(self, indices: np.ndarray, batch: AttackBatch, start: DeviceRows) -> SearchResult:
        """A row whose image becomes adversarial before the last step gets the margin minus infinity."""
        total_steps = self.attack_step.steps
        row_count = len(start)
        margins = np.full(row_count, -np.inf, np.float32)
        rows = _ActiveRows(
            position=np.arange(row_count),
            image_index=indices,
            rejected_margin=np.full(row_count, -MARGIN_TOLERANCE, np.float32),
            next_check_step=np.zeros(row_count, int),
        )
        loop = ResidentLoop(batch, start, margins)
        step_index = 0
        cost_since_check = 0
        while True:
            step_indices = self._get_next_steps(step_index)
            variant = self.attack_step.get_variant(step_index)
            loop = self.context.model.run_steps(variant, self.estimator, loop, step_indices=step_indices)
            self._record_cost(variant, rows.image_index, step_indices)
            step_index = step_indices.stop
            if step_index == total_steps:
                break
            cost_since_check += self._estimate_cost(step_indices)
            if not self.attack_step.stops_early or not self._is_check_due(step_index, cost_since_check):
                continue
            cost_since_check = 0
            self._submit_promising_rows(rows, loop, step_index)
            is_active = ~self.context.tracker.is_adversarial[rows.image_index]
            if not is_active.any():
                return SearchResult(start, margins)
            if not is_active.all():
                rows, loop = take_rows((rows, loop), is_active)
        margins[rows.position] = loop.best_margin
        self._submit_final_rows(rows.image_index, loop)
        return SearchResult(start.replace_rows(rows.position, _get_best_images(loop)), margins)

    def _get_next_steps(self, step_index: int) -> range:
        interval = _get_check_interval(step_index, self.attack_step)
        return range(step_index, min(step_index + interval, self.attack_step.steps))

    def _count_passes_per_step(self, variant: AttackStep) -> int:
        """Return how many images the network sees for one row in one step of `variant`."""
        objective = variant.objective
        passes_per_sample = self.estimator.classifier.count_forward_passes(objective.options)
        return passes_per_sample * objective.eot_samples * variant.count_proposals()

    def _estimate_cost(self, step_indices: range) -> int:
        """Return the cost of `step_indices` for one row, in forward passes."""
        variant = self.attack_step.get_variant(step_indices.start)
        pass_cost = _FORWARD_PASSES_PER_GRADIENT * variant.gradients_per_sample + variant.forwards_per_sample
        return len(step_indices) * self._count_passes_per_step(variant) * pass_cost

    def _is_check_due(self, step_index: int, cost_since_check: int) -> bool:
        """A check on an ensemble costs as much as many single-pass steps, so it waits for that many."""
        passes_per_sample = self.context.model.classifier.count_forward_passes(ForwardOptions())
        if passes_per_sample == 1:
            return True
        cost_until_next_check = cost_since_check + self._estimate_cost(self._get_next_steps(step_index))
        return cost_until_next_check >= SCREENING_SAMPLES * passes_per_sample

    def _record_cost(self, variant: AttackStep, indices: np.ndarray, step_indices: range) -> None:
        counter = self.context.counter
        step_count = len(step_indices)
        if variant.evaluates_last_iterate and step_indices.stop == variant.steps:
            if evaluates_with_step():
                step_count += 1
            else:
                options = variant.objective.options
                counter.forward_calls += len(indices) * self.estimator.classifier.count_forward_passes(
                    options
                )
        pass_count = len(indices) * step_count * self._count_passes_per_step(variant)
        counter.gradient_calls += pass_count * variant.gradients_per_sample
        counter.forward_calls += pass_count * variant.forwards_per_sample
        np.add.at(counter.steps, indices, len(step_indices))
        is_adversarial = self.context.tracker.is_adversarial
        step_fraction = step_indices.stop / variant.steps
        remaining_work = len(indices) / len(is_adversarial) * (1 - step_fraction)
        self.context.report_progress(
            min(1 - remaining_work, max(step_fraction, float(is_adversarial.mean())))
        )

    def _submit_promising_rows(self, rows: _ActiveRows, loop: ResidentLoop, step_index: int) -> None:
        margins = loop.best_margin
        due = np.flatnonzero((margins < rows.rejected_margin) & (rows.next_check_step <= step_index))
        due = select_best_per_image(rows.image_index, margins, due)
        self._submit_rows(rows.image_index, _get_best_images(loop), due, is_final=False)
        if self.context.is_stochastic:
            delay = max(_MIN_RECHECK_DELAY, step_index // _RECHECK_DELAY_DIVISOR)
            rows.next_check_step[due] = step_index + delay
        else:
            rows.rejected_margin[due] = margins[due]

    def _submit_final_rows(self, indices: np.ndarray, loop: ResidentLoop) -> None:
        """Submit the best iterate where margins are reliable, and the last one."""
        tracker = self.context.tracker
        rows = select_best_per_image(indices, loop.best_margin, np.arange(len(indices)))
        if not self.submits_failures:
            self._submit_rows(indices, _get_best_images(loop), rows[loop.best_margin[rows] < 0])
            return
        if not self.context.is_stochastic and self.attack_step.stops_early:
            improved = rows[loop.best_margin[rows] < tracker.margin[indices[rows]] - MARGIN_TOLERANCE]
            self._submit_rows(indices, _get_best_images(loop), improved)
            rows = rows[~tracker.is_adversarial[indices[rows]]]
        self._submit_rows(indices, _get_last_iterates(loop), rows)

    def _submit_rows(
        self, indices: np.ndarray, x: DeviceRows, rows: np.ndarray, *, is_final: bool = True
    ) -> None:
        self.context.tracker.submit_candidates(
            indices[rows], x[rows].download(), self.attack_name, is_final=is_final
        )


def generate_examples(
    model: TargetModel,
    attack_step: AttackStep,
    x: np.ndarray,
    labels: np.ndarray,
    *,
    norm: str,
    epsilon: np.ndarray | float,
    keys: np.ndarray,
    target_classes: np.ndarray | None = None,
    surrogate_model: Classifier | None = None,
) -> np.ndarray:
    """Return the last iterate of `attack_step` for each of `x`, with no success checks, as training needs."""
    targets = np.full(len(x), UNTARGETED) if target_classes is None else target_classes
    batch = AttackBatch(
        x=DeviceRows.upload(x),
        label=labels.astype(np.int32),
        target=targets.astype(np.int32),
        loss_target=targets.astype(np.int32),
        epsilon=np.full(len(x), epsilon, np.float32),
        key=keys,
    )
    estimator = model.create_estimator(norm, surrogate_model)
    loop = ResidentLoop(batch, batch.x, best_margin=np.full(len(x), np.inf, np.float32))
    loop = model.run_steps(attack_step, estimator, loop, step_indices=range(attack_step.steps))
    return _get_last_iterates(loop).download()
