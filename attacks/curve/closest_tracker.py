"""Keeps the closest adversarial example so far for each image of a shard."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.keys import KeyStream
from ...core.threat import Threat
from ..context import AttackContext
from ..shard import Shard
from ..success import MARGIN_TOLERANCE, SCREENING_SAMPLES
from ..target_model import TargetModel
from ..tracker import BestExampleTracker

_RELATIVE_TOLERANCE = 1e-3
"""As a fraction of the clean margin, so that the distance of an image near the boundary is precise too."""
_LOGIT_ROUNDING = 2e-5
"""Far above the rounding error of a logit, as a fraction of the largest one."""


class ClosestExampleTracker(BestExampleTracker):
    """Accepts a candidate if it is adversarial and closer than the stored one.

    An image with an example still needs further attack, so only a clean image sets `is_adversarial`.

    Attributes:
        distance: The distance of `x_adv`, or infinity if that is not adversarial.
        clean_margin: The mean margin of the clean image.
    """

    def __init__(
        self, model: TargetModel, threat: Threat, shard: Shard, *, seed: int, quantize: bool = False
    ) -> None:
        super().__init__(model, threat, shard, seed=seed, quantize=quantize)
        largest_logits = np.abs(self.get_clean_logits()).max(axis=1)
        self.clean_margin = self.margin.copy()
        self.distance = np.where(self.is_adversarial, 0.0, np.inf)
        tolerance = np.maximum(_RELATIVE_TOLERANCE * self.clean_margin, _LOGIT_ROUNDING * largest_logits)
        self._tolerance = np.minimum(tolerance, MARGIN_TOLERANCE)

    def submit_candidates(
        self, indices: np.ndarray, x: np.ndarray, attack_name: str, *, is_final: bool = True
    ) -> None:
        """Keep each of `x` that is adversarial and closer. One that is not closer is not evaluated."""
        distances = self._threat.compute_distance(self._shard.x[indices], x)
        rows = np.flatnonzero(~(distances >= self.distance[indices]))
        self.evaluate_candidates(indices[rows], x[rows], np.full(len(rows), attack_name, object))

    def evaluate_candidates(self, indices: np.ndarray, x: np.ndarray, found_by: np.ndarray) -> np.ndarray:
        """Submit `x` with the attack names `found_by`, and return values that are negative on success.

        For a deterministic defense, those values are the margins plus a tolerance.
        """
        if not len(indices):
            return np.empty(0)
        x = self._prepare_candidates(indices, x, found_by[0])
        if self._is_stochastic:
            evaluation = self._criterion.evaluate_candidates(indices, x, SCREENING_SAMPLES)
            margins = np.nanmean(evaluation.margins, axis=1)
            violations = np.where(evaluation.is_adversarial, -1.0, 1.0)
        else:
            margins = self._compute_margins(indices, x)
            violations = margins + self._tolerance[indices]
        distances = self._threat.compute_distance(self._shard.x[indices], x)
        rows = np.flatnonzero((violations < 0) & (distances < self.distance[indices]))
        accepted_indices = indices[rows]
        self.x_adv[accepted_indices] = x[rows]
        self.found_by[accepted_indices] = found_by[rows]
        self.margin[accepted_indices] = margins[rows]
        self.failure_rate[accepted_indices] = 0
        self.distance[accepted_indices] = distances[rows]
        return violations

    def copy_examples(self, indices: np.ndarray, other: BestExampleTracker, *, rows: np.ndarray) -> None:
        """Replace the examples of `indices[rows]` by those in `rows` of `other`, the tracker of `indices`."""
        indices = indices[rows]
        self.x_adv[indices] = other.x_adv[rows]
        self.found_by[indices] = other.found_by[rows]
        self.margin[indices] = other.margin[rows]
        self.failure_rate[indices] = other.failure_rate[rows]
        distances = self._threat.compute_distance(self._shard.x[indices], self.x_adv[indices])
        self.distance[indices] = np.where(other.is_adversarial[rows], distances, np.inf)

    def revoke_unconfirmed_examples(self) -> np.ndarray:
        """Set `distance` to infinity for the examples that fail in the batches of scoring, and return those.

        A model in reduced precision can change a logit with the batch by more than the tolerance.
        """
        indices = np.flatnonzero((self.x_adv != self._shard.x).any(axis=(1, 2, 3)))
        if self._is_stochastic or not len(indices):
            return indices[:0]
        fails = self._compute_margins(indices, self.x_adv[indices]) >= 0
        indices = indices[fails & np.isfinite(self.distance[indices])]
        self.distance[indices] = np.inf
        return indices

    def _compute_margins(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._sampler.sample_margins(indices, x, stream=KeyStream.SELECTION, samples=range(1))[1][:, 0]


@dataclass(frozen=True, kw_only=True)
class CurveContext(AttackContext):
    """A context whose tracker keeps the closest examples."""

    tracker: ClosestExampleTracker

    @classmethod
    def from_context(cls, context: AttackContext) -> "CurveContext":
        """Return `context`, on which no attack has run, with a new tracker."""
        tracker = ClosestExampleTracker(
            context.model, context.threat, context.shard, seed=context.seed, quantize=context.quantize
        )
        fields: dict[str, Any] = vars(context) | {"tracker": tracker}
        return cls(**fields)
