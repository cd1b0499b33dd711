"""Tests on a few images whether a gradient predicts the effect of a step along it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import backend, to_arrays, to_tensors
from ...core.classifier import Classifier, ForwardOptions
from ...core.criteria import UNTARGETED, compute_margins
from ...core.keys import KeyStream, derive_image_keys, fold_in, uniform
from ...core.norms import LpBall
from ...core.numerics import MIN_FLOAT64_DIVISOR
from ...core.threat import Threat
from ..losses import Loss, margin
from ..target_model import TargetModel

_MAX_IMAGES = 8
_MIN_USER_CODE_IMAGES = 4
"""Locating tensors by their shapes and values needs several images."""
_STEP_SIZE = 0.25
"""The size of the test step, as a fraction of epsilon."""
_TIE_BREAKING_NOISE = 0.1
_RESIDUAL_STEP_SIZE = 0.003
_RELATIVE_ROUNDING = 1e-5
_ZERO_GRADIENT = 1e-30
_CONSISTENT_RATIO_RANGE = (0.1, 10)


class GradientStatus(StrEnum):
    """The outcome of a gradient check. The values are stored in `audit.json`."""

    CONSISTENT = "faithful"
    ZERO = "zero"
    NOT_FINITE = "not finite"
    MISLEADING = "misleading"


class GradientCheckResult(NamedTuple):
    gradient: np.ndarray
    status: GradientStatus
    actual_to_predicted_ratio: float
    """The median decrease of the loss after a step, divided by the decrease that the gradient predicts."""

    @property
    def is_usable(self) -> bool:
        """Whether the gradient is finite and not zero."""
        return self.status in (GradientStatus.CONSISTENT, GradientStatus.MISLEADING)


@dataclass(frozen=True)
class GradientChecker:
    """Checks gradients on the images `x`, at the scale of `threat`."""

    threat: Threat
    x: np.ndarray
    keys: np.ndarray
    max_batch_size: int
    """The largest number of images that an attack passes to the classifier."""

    @classmethod
    def from_model(cls, model: TargetModel, threat: Threat) -> "GradientChecker":
        """Return a checker on as many of the model's sample images as fit in a batch."""
        assert model.sample_images is not None
        classifier = model.classifier
        images_per_batch = model.batch_size // classifier.count_forward_passes(ForwardOptions())
        image_count = max(1, min(_MAX_IMAGES, images_per_batch // classifier.properties.relative_cost))
        x = model.sample_images[:image_count]
        if not classifier.properties.uses_explicit_keys and len(x) < _MIN_USER_CODE_IMAGES:
            x = model.sample_images[np.arange(_MIN_USER_CODE_IMAGES) % len(model.sample_images)]
        elif len(x) * classifier.count_forward_passes(ForwardOptions()) < backend.min_batch_size:
            x = np.repeat(x, backend.min_batch_size, axis=0)
        keys = derive_image_keys(0, np.arange(len(x)), KeyStream.GRADIENT_CHECK)
        return cls(threat, x, keys, max_batch_size=max(1, images_per_batch))

    def check_gradient(
        self, classifier: Classifier, options: ForwardOptions, loss: Loss = margin
    ) -> GradientCheckResult:
        """Step against the gradient of `loss`, and compare the decrease with the linear prediction."""
        x, keys, targets = to_tensors((self.x, self.keys, np.full(len(self.x), UNTARGETED, np.int32)))

        def compute_loss(x: Tensor, labels: Tensor | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            logits = classifier.predict(x, keys, options).logits
            if labels is None:
                labels = ops.cast(ops.argmax(logits, axis=1), "int32")
            losses = loss(logits, labels, targets)
            return losses, (losses, labels)

        # Restoring the generators gives a user's stochastic code the same samples in the next pass.
        with backend.preserve_random_state():
            gradient, (clean_losses, labels) = to_arrays(backend.compute_input_gradient(compute_loss, x))
        magnitudes = np.abs(gradient).reshape(len(gradient), -1).max(axis=1)
        if not np.isfinite(magnitudes).all():
            return GradientCheckResult(gradient, GradientStatus.NOT_FINITE, actual_to_predicted_ratio=0)
        if np.mean(magnitudes < _ZERO_GRADIENT) >= 0.5:
            return GradientCheckResult(gradient, GradientStatus.ZERO, actual_to_predicted_ratio=0)
        direction = LpBall(self.threat.norm).get_steepest_direction(to_tensors(-gradient))
        stepped_x = self._perturb_images(direction, scale=_STEP_SIZE)
        with backend.preserve_random_state():
            actual = clean_losses - to_arrays(compute_loss(*to_tensors((stepped_x, labels)))[0])
        predicted = ((self.x - stepped_x) * gradient).sum(axis=(1, 2, 3), dtype=np.float64)
        ratio = float(np.median(actual / np.maximum(predicted, MIN_FLOAT64_DIVISOR)))
        min_ratio, max_ratio = _CONSISTENT_RATIO_RANGE
        # One sample of a stochastic defense is not informative. `evidence` tests those gradients.
        is_consistent = min_ratio < ratio < max_ratio or classifier.properties.is_stochastic
        status = GradientStatus.CONSISTENT if is_consistent else GradientStatus.MISLEADING
        return GradientCheckResult(gradient, status, ratio)

    def measure_residual(self, classifier: Classifier, options: ForwardOptions) -> float:
        """Return the fraction of a small random step's effect that the gradient does not explain.

        A step along the gradient cannot reveal a second path that has no gradient.
        """
        # Continuous noise removes ties in max pooling, where the derivative is not defined.
        noise = to_arrays(uniform(to_tensors(self.keys), self.x.shape[1:]))
        checker = replace(self, x=self.x + np.float32(_TIE_BREAKING_NOISE) * (noise - self.x))
        gradient = checker.check_gradient(classifier, options).gradient
        direction = LpBall(self.threat.norm).sample_boundary(
            fold_in(to_tensors(self.keys), 0), self.x.shape[1:]
        )
        ends = [
            checker._perturb_images(direction, scale=scale)
            for scale in (-_RESIDUAL_STEP_SIZE, _RESIDUAL_STEP_SIZE)
        ]
        logits = []
        for x in (checker.x, *ends):
            with backend.preserve_random_state():
                prediction = classifier.predict(to_tensors(x), to_tensors(self.keys), options)
                logits.append(to_arrays(prediction.logits))
        targets = np.full(len(self.x), UNTARGETED)
        margins = compute_margins(np.stack(logits, axis=1), logits[0].argmax(axis=1), targets)
        actual = margins[:, 2] - margins[:, 1]
        predicted = ((ends[1] - ends[0]) * gradient).sum(axis=(1, 2, 3))
        rounding_error = _RELATIVE_ROUNDING * np.linalg.norm(np.abs(logits[0]).max(axis=1))
        return float(np.linalg.norm(actual - predicted) / (np.linalg.norm(actual) + rounding_error))

    def sample_perturbed_images(self) -> np.ndarray:
        """Return `x` with a random perturbation of norm epsilon."""
        direction = LpBall(self.threat.norm).sample_boundary(to_tensors(self.keys), self.x.shape[1:])
        return self._perturb_images(direction, scale=1)

    def _perturb_images(self, direction: Tensor, *, scale: float) -> np.ndarray:
        epsilon = self.threat.get_effective_epsilon(self.x.shape[1:])
        return (self.x + np.float32(scale * epsilon) * to_arrays(direction)).clip(0, 1)
