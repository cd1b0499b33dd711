"""Square Attack: a random search that changes one square window at a time, and keeps each improvement."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import get_range, ops
from ..core.classifier import Classifier, repeat_rows
from ..core.errors import require
from ..core.interpolation import resample
from ..core.norms import broadcast_rows, l2_norm, l2_normalize, linf_norm, select_rows
from ..core.trees import tree_map
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .driver import run_attack_loop
from .objective import INIT_KEY_INDEX, AttackBatch, GradientEstimator, Objective

DEFAULT_STEPS = 5000
AREA_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_SCHEDULE_LENGTH = 10_000
_MIN_L2_WINDOW_SIDE = 3
_L2_INIT_TILES_PER_SIDE = 5
_LATE_PROPOSAL_COUNT = 4
_MIN_CHANGE = 1e-6
_MIN_DIVISOR = 1e-12


def _build_peak(height: int, width: int) -> np.ndarray:
    """Concentric rectangles whose values grow toward the center, with l2 norm 1."""
    rows, columns = np.indices((height, width))
    ring_index = np.maximum(abs(rows - height // 2), abs(columns - width // 2))
    peak = np.cumsum(1 / np.arange(max(height, width) // 2 + 1, 0, -1) ** 2)[::-1][ring_index]
    return peak / np.linalg.norm(peak)


@cache
def _build_l2_pattern(side: int, padded_side: int) -> np.ndarray:
    """A positive peak above a negative one, in the top left corner of a square of `padded_side`."""
    pattern = np.ones((1, 1))
    if side > 1:
        pattern = np.vstack([_build_peak(side // 2, side), -_build_peak(side - side // 2, side)])
    return np.pad(pattern / np.linalg.norm(pattern), (0, padded_side - side))


def _compute_channel_norms(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x), axis=(1, 2), keepdims=True))


def _select_best_proposals(proposals: Tensor, margins: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of each `count` consecutive rows, the one with the lowest margin."""
    margins = ops.reshape(margins, (-1, count))
    best_indices = ops.cast(ops.argmin(margins, axis=1), "int32")
    first_rows = count * ops.arange(ops.shape(margins)[0], dtype="int32")
    return ops.take(proposals, first_rows + best_indices, axis=0), ops.min(margins, axis=1)


class SquareState(NamedTuple):
    x: Tensor
    margin: Tensor


class SquareHyperparameters(NamedTuple):
    step_index: Tensor
    window_side: Tensor
    pattern: Tensor
    """The perturbation of an l2 window. It is unused under linf."""


@dataclass(frozen=True, kw_only=True)
class SquareStep(AttackStep[SquareState, SquareHyperparameters]):
    """One round of queries of Square Attack.

    Attributes:
        image_size: The height and the width of the images.
        norm: The norm of the threat model.
        initial_area_fraction: The fraction of the image that the first windows cover.
        total_queries: The length of the schedule of window sizes.
        first_query: Where these steps begin in that schedule.
        resumes: Continue from the given images, and not from a new random pattern.
        proposal_count: Evaluate this many proposals side by side, and keep the best.
    """

    image_size: tuple[int, int]
    norm: str
    initial_area_fraction: float = field(compare=False)
    total_queries: int = field(compare=False)
    first_query: int = field(default=0, compare=False)
    resumes: bool = False
    proposal_count: int = 1
    gradients_per_sample: ClassVar[int] = 0
    forwards_per_sample: ClassVar[int] = 1

    @property
    def uses_keys(self) -> bool:
        return False

    def count_proposals(self) -> int:
        return self.proposal_count

    def select_queries(self, start: int, stop: int) -> Self:
        """Return the step for a part of the schedule. A part after the first resumes from given images."""
        # Late proposals are mostly rejected, so few are wasted by evaluating several at once.
        proposal_count = _LATE_PROPOSAL_COUNT if start else 1
        return replace(
            self,
            steps=max(1, math.ceil((stop - start) / proposal_count)),
            first_query=start,
            resumes=start > 0,
            proposal_count=proposal_count,
        )

    def get_hyperparameters(self, step_index: int) -> SquareHyperparameters:
        # Without rescaling, a short run would end before the small windows, which succeed most often.
        schedule_scale = _SCHEDULE_LENGTH / self.total_queries if self.total_queries < DEFAULT_STEPS else 1
        query_index = self.first_query + step_index * self.proposal_count
        halving_count = bisect_left(AREA_HALVING_STEPS, schedule_scale * query_index)
        area_fraction = self.initial_area_fraction / 2**halving_count
        height, width = self.image_size
        side = max(round((area_fraction * height * width) ** 0.5), 1)
        if self.norm == "linf":
            # Step 0 evaluates the starting point, with an empty window.
            return SquareHyperparameters(step_index, min(side, height, width) if step_index else 0, pattern=0)
        odd_side = min(max(side, _MIN_L2_WINDOW_SIDE) | 1, height, width)
        return SquareHyperparameters(step_index, odd_side, _build_l2_pattern(odd_side, min(height, width)))

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: SquareHyperparameters,
    ) -> SquareState:
        unknown_margin = ops.full_like(batch.epsilon, np.inf)
        if self.resumes:
            return SquareState(start, unknown_margin)
        keys = prng.fold_in(batch.key, INIT_KEY_INDEX)
        _, _, width, channels = start.shape
        if self.norm == "linf":
            direction = prng.rademacher(keys, (1, width, channels))
        else:
            direction = self._sample_l2_tiling(keys, channels)
        x = estimator.project(batch.x + broadcast_rows(batch.epsilon, start) * direction, batch)
        return SquareState(x, unknown_margin)

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: SquareState,
        keys: Tensor,
        hyperparameters: SquareHyperparameters,
    ) -> StepOutput:
        propose = self._propose_linf if self.norm == "linf" else self._propose_l2
        count = self.proposal_count
        row_keys = batch.key
        batch, x = tree_map(lambda tensor: repeat_rows(tensor, count), (batch, state.x))
        # `prng.uniform` hashes its keys, so a counter is enough, at half the operations of `fold_in`.
        counter = ops.cast(hyperparameters.step_index, "int32")
        keys = (row_keys if count == 1 else prng.split(row_keys, count)) + counter
        proposal = propose(estimator, batch, x, keys, hyperparameters)
        # One fixed random sample of the defense makes successive proposals comparable.
        proposal_margin = estimator.evaluate_objective(self.objective, proposal, batch, batch.key).margin
        if count > 1:
            proposal, proposal_margin = _select_best_proposals(proposal, proposal_margin, count)
        is_better = proposal_margin < state.margin
        x = select_rows(is_better, proposal, state.x)
        margin = ops.where(is_better, proposal_margin, state.margin)
        return StepOutput(SquareState(x, margin), x, margin)

    def _sample_l2_tiling(self, keys: Tensor, channels: int) -> Tensor:
        """A centered grid of l2 patterns with random signs and orientations, of l2 norm 1."""
        side = max(min(self.image_size) // _L2_INIT_TILES_PER_SIDE, 1)
        row_count, column_count = (size // side for size in self.image_size)
        grid_shape = (row_count, 1, column_count, 1)
        tile = _build_l2_pattern(side, side).astype(np.float32)
        tiles = ops.where(
            prng.rademacher(prng.fold_in(keys, 0), (*grid_shape, 1)) > 0,
            ops.convert_to_tensor(tile.reshape(side, 1, side, 1)),
            ops.convert_to_tensor(tile.T.reshape(side, 1, side, 1)),
        )
        tiles = tiles * prng.rademacher(keys, (*grid_shape, channels))
        tiles = ops.reshape(tiles, (-1, row_count * side, column_count * side, channels))
        padding = [(size % side // 2, size % side - size % side // 2) for size in self.image_size]
        return l2_normalize(ops.pad(tiles, [(0, 0), *padding, (0, 0)]))

    def _create_window(self, samples: Tensor, side: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The mask of a window, and the offset of each row and each column from its corner.

        The first two columns of `samples` lie in (0, 1), and select the position.
        """
        offsets = [
            get_range(size, "float32") - ops.floor(samples[:, axis : axis + 1] * (size + 1 - side))
            for axis, size in enumerate(self.image_size)
        ]
        row_mask, column_mask = ((offset >= 0) & (offset < side) for offset in offsets)
        return row_mask[:, :, None, None] & column_mask[:, None, :, None], offsets

    def _propose_linf(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        x: Tensor,
        keys: Tensor,
        hyperparameters: SquareHyperparameters,
    ) -> Tensor:
        samples = prng.uniform(keys, (2 + x.shape[-1],))
        window, _ = self._create_window(samples, hyperparameters.window_side)
        change = broadcast_rows(batch.epsilon, x) * ops.sign(samples[:, None, None, 2:] - 0.5)
        proposal = ops.where(window, ops.clip(batch.x + change, 0.0, 1.0), x)
        # Signs that would leave the whole window unchanged are negated.
        is_changed = linf_norm(proposal - x) > _MIN_CHANGE
        return ops.where(window, ops.clip(batch.x + ops.where(is_changed, change, -change), 0.0, 1.0), x)

    def _propose_l2(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        x: Tensor,
        keys: Tensor,
        hyperparameters: SquareHyperparameters,
    ) -> Tensor:
        """Move the perturbation's norm from a source window into a pattern in the destination window."""
        epsilon = broadcast_rows(batch.epsilon, x)
        samples = prng.uniform(keys, (5 + x.shape[-1],))
        window, offsets = self._create_window(samples, hyperparameters.window_side)
        source_window, _ = self._create_window(samples[:, 2:], hyperparameters.window_side)
        window, source_window = (ops.cast(mask, "float32") for mask in (window, source_window))
        signs = ops.sign(samples[:, None, None, 5:] - 0.5)
        is_transposed = broadcast_rows(samples[:, 4], x) > 0.5
        pattern = ops.reshape(hyperparameters.pattern, (1, min(self.image_size), min(self.image_size), 1))
        pattern = resample(ops.where(is_transposed, ops.transpose(pattern, (0, 2, 1, 3)), pattern), *offsets)

        perturbation = x - batch.x
        inside = perturbation * window
        update = signs * pattern + inside / (_compute_channel_norms(inside) + _MIN_DIVISOR)
        both_windows = ops.maximum(window, source_window)
        unused_square = ops.relu(ops.square(epsilon) - ops.square(l2_norm(perturbation))) / x.shape[-1]
        budget = ops.sqrt(unused_square + ops.square(_compute_channel_norms(perturbation * both_windows)))
        update = update * budget / (_compute_channel_norms(update) + _MIN_DIVISOR)
        proposal = batch.x + epsilon * l2_normalize(perturbation * (1 - both_windows) + update)
        return ops.where(hyperparameters.step_index > 0, estimator.project(proposal, batch), x)


@dataclass(frozen=True, kw_only=True)
class SquareAttack:
    """Square Attack. It needs scores, but no gradients.

    Args:
        steps: The number of queries for each image.
        initial_area_fraction: The fraction of the image that the first windows cover, in (0, 1].

    Raises:
        ConfigError: A setting is out of range.

    References:
        Andriushchenko et al., 2020, https://arxiv.org/abs/1912.00049.
    """

    steps: int = DEFAULT_STEPS
    initial_area_fraction: float = 0.8
    name = "square"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)
        require(
            0 < self.initial_area_fraction <= 1,
            f"attack.initial_area_fraction={self.initial_area_fraction} must lie in (0, 1].",
        )

    def create_step(self, context: AttackContext) -> SquareStep:
        """Return the step for the image size and the norm of `context`."""
        _, height, width, _ = context.shard.x.shape
        return SquareStep(
            objective=Objective(),
            steps=self.steps,
            total_queries=self.steps,
            image_size=(height, width),
            norm=context.threat.norm,
            initial_area_fraction=self.initial_area_fraction,
        )

    def run(self, context: AttackContext, surrogate_model: Classifier | None = None) -> None:
        """Attack the active images of `context`, querying `surrogate_model` if it is given."""
        run_attack_loop(context, self.create_step(context), self.name, surrogate_model=surrogate_model)
