"""Tests whether steps along a gradient lower the real margin far more than random steps of the same size."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...core.backend.active import backend
from ...core.classifier import Classifier, ForwardOptions
from ...core.criteria import UNTARGETED, compute_margins
from ...core.keys import KeyStream, derive_image_keys
from ...core.threat import Threat
from ..driver import generate_examples
from ..objective import Objective
from ..pgd_step import PGDStep
from ..target_model import TargetModel

_MIN_IMAGES = 4
_MAX_IMAGES = 16
_STEPS = 20
_STEP_SIZE = 0.4
_FINAL_STEP_SIZE = 0.05
_MOMENTUM = 0.8
_SAMPLES = 16
_CONTINUOUS_SCALES = (1, 0.25)
"""At epsilon, random noise alone can lower the margin of a non-linear model, so a smaller step counts too."""
_DISCRETE_SCALES = (1, 1.2, 1.5, 2, 4)
"""A label changes only if the step crosses a decision boundary, so a larger step counts too."""
_AGREEMENT_SCALES = (0.5, 1, 1.2, 1.5, 2, 3, 4, 8, 16, 32)
_MIN_AGREEMENT = 0.95
_MIN_DECREASE_RATIO = 3
_MIN_DEVIATIONS = 5
_MAX_REQUIRED_ALIGNMENT = 1 / 3
"""Neither ratio may require more than this cosine with the exact gradient."""
_STANDARD_ERRORS = 3


class GradientSource(NamedTuple):
    """A classifier, and the options with which to differentiate it."""

    classifier: Classifier
    options: ForwardOptions


class Evidence(NamedTuple):
    """The result of the test for one gradient source."""

    margin_decrease: float
    """The mean decrease of the real margin at epsilon."""
    is_significant: bool


@dataclass(frozen=True, kw_only=True)
class EvidenceTest:
    """Runs a short PGD on the model's sample images, without looking at the real margins.

    Attributes:
        reference: A classifier with the real forward pass, whose margins are measured.
        is_discrete: It returns only labels, votes or coarsely rounded scores.
    """

    model: TargetModel
    threat: Threat
    reference: Classifier
    is_discrete: bool

    def run(self, source: GradientSource, *, is_internal: bool) -> Evidence:
        """Compare the perturbations from `source` with random ones of the same norm.

        Args:
            source: The gradient to test.
            is_internal: Its logits come from the real forward pass, and its gradient is consistent with them.
        """
        assert self.model.sample_images is not None
        image_count = max(_MIN_IMAGES, _MAX_IMAGES // self.reference.properties.relative_cost)
        rows = np.arange(image_count) % len(self.model.sample_images)
        x = self.model.sample_images[rows[: max(_MIN_IMAGES, len(self.model.sample_images))]]
        clean_logits = self._compute_logits(x)
        labels = clean_logits.mean(axis=1).argmax(axis=1)
        targets = np.full(len(x), UNTARGETED)
        clean_margins = compute_margins(clean_logits, labels, targets)
        perturbation = self._run_pgd(source, x, labels) - x
        random_perturbations = self._sample_like(perturbation)

        def measure_decrease(perturbation: np.ndarray) -> np.ndarray:
            logits = self._compute_logits((x + perturbation).clip(0, 1))
            return np.nan_to_num(clean_margins - compute_margins(logits, labels, targets), posinf=0, neginf=0)

        decreases = []
        for scale in _DISCRETE_SCALES if self.is_discrete else _CONTINUOUS_SCALES:
            decreases.append(measure_decrease(scale * perturbation))
            random_decreases = np.stack([measure_decrease(scale * random) for random in random_perturbations])
            if self._is_significant(decreases[-1], random_decreases, value_count=x[0].size):
                return Evidence(float(decreases[0].mean()), is_significant=True)
        is_significant = is_internal and self.is_discrete and self._decides_labels(source, x, perturbation)
        return Evidence(float(decreases[0].mean()), is_significant)

    def _run_pgd(self, source: GradientSource, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        # The options of `auto`'s phases, so that the compiled step is reused.
        options = replace(source.options, use_bfloat16=True, max_passes=1)
        step = PGDStep(
            objective=Objective(loss="pairwise_margin", options=options, detector="alternate"),
            steps=_STEPS,
            step_size=_STEP_SIZE,
            final_step_size=_FINAL_STEP_SIZE,
            momentum=_MOMENTUM,
        )
        return generate_examples(
            self.model,
            step,
            x,
            labels,
            norm=self.threat.norm,
            epsilon=self.threat.get_effective_epsilon(x.shape[1:]),
            keys=derive_image_keys(0, np.arange(len(x)), KeyStream.EVIDENCE),
            surrogate_model=source.classifier,
        )

    def _decides_labels(self, source: GradientSource, x: np.ndarray, perturbation: np.ndarray) -> bool:
        """Whether the real labels change where the source's own predictions do, along `perturbation`."""
        points = np.concatenate([(x + scale * perturbation).clip(0, 1) for scale in (0, *_AGREEMENT_SCALES)])

        def find_changes(classifier: Classifier) -> np.ndarray:
            labels = self._compute_logits(points, classifier).mean(axis=1).argmax(axis=1).reshape(-1, len(x))
            return labels[1:] != labels[0]

        is_changed = find_changes(self.reference)
        agreement = (find_changes(source.classifier) == is_changed).mean()
        return bool(is_changed.any(axis=0).mean() > 0.5 and agreement >= _MIN_AGREEMENT)

    def _compute_logits(self, x: np.ndarray, classifier: Classifier | None = None) -> np.ndarray:
        classifier = classifier or self.reference
        passes = classifier.count_forward_passes(ForwardOptions())
        samples = range(max(2, _SAMPLES // passes) if classifier.properties.is_stochastic else 1)
        keys = derive_image_keys(0, np.arange(len(x)), KeyStream.EVIDENCE, attempts=1)
        # Restoring the generators pairs the samples of a user's code across calls, as the keys do for ours.
        with backend.preserve_random_state():
            predictor = self.model.get_predictor(classifier)
            return predictor.predict(x, keys, samples=samples, batch_size=self.model.batch_size).logits

    def _sample_like(self, perturbation: np.ndarray) -> np.ndarray:
        """Two random perturbations for each row of `perturbation`, with its norm."""
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (2, *perturbation.shape))
        norms = self.threat.compute_distance(np.zeros_like(perturbation), perturbation).astype(np.float32)
        divisor = 1 if self.threat.norm == "linf" else math.sqrt(perturbation[0].size)
        return signs * norms[:, None, None, None] / divisor

    def _is_significant(self, decrease: np.ndarray, random_decreases: np.ndarray, value_count: int) -> bool:
        """`decrease` has shape (images, samples), and `random_decreases` has two such arrays."""
        advantage = decrease - random_decreases.mean(axis=0)
        if not advantage.mean() > _STANDARD_ERRORS * advantage.std(ddof=1) / math.sqrt(advantage.size):
            return False
        # In few dimensions, even the exact gradient is not much better than a random direction.
        max_ratio = math.sqrt(value_count) * _MAX_REQUIRED_ALIGNMENT
        if not decrease.mean() > min(_MIN_DECREASE_RATIO, max_ratio) * random_decreases.mean():
            return False
        if self.is_discrete:
            return True
        # A useless gradient acts as one more random direction, whose effect varies by this deviation.
        difference = (random_decreases[0] - random_decreases[1]) / math.sqrt(2)
        sample_count = difference.shape[1]
        sampling_variance = difference.var(axis=1, ddof=1).mean() / sample_count if sample_count > 1 else 0
        deviation = math.sqrt(max(0, np.square(difference.mean(axis=1)).mean() - sampling_variance))
        return bool(advantage.mean() > min(_MIN_DEVIATIONS, max_ratio) * deviation)
