"""Computes the metrics of the summary from stored predictions. Imports no back end."""

import math
from collections.abc import Mapping
from enum import StrEnum

import numpy as np

from ...core.criteria import REJECTED, is_adversarial, is_robust

Z_95 = 1.959964
"""The 97.5% quantile of the standard normal distribution."""
UNVERIFIED_ARRAY = "unverified"
"""For each image, whether the attack failed without evidence that it works. Older runs lack this array."""
MIN_DISTANCE_ARRAY = "min_distance"
"""For each image, the distance of its closest adversarial example. Only a robustness curve has it."""
ROBUST_METRICS = ("robust_accuracy", "robust_low", "robust_high", "robust_any_draw")
"""The metrics that an inconclusive run does not report."""


class Status(StrEnum):
    """Whether there is evidence that the attack worked. The value is the `status` column."""

    CONCLUSIVE = "conclusive"
    INCONCLUSIVE = "inconclusive"
    UNCHECKED = "unchecked"
    """A named attack, which does not assess itself."""
    UNKNOWN = ""
    """A run of a release that stored no status."""


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Compute the 95% Wilson score interval.

    SciPy's version needs an integer number of successes, which a mean over random samples is not.

    Args:
        proportion: The observed proportion, in [0, 1].
        count: The number of independent observations.

    Returns:
        The lower and the upper bound. They enclose `proportion` even after rounding.
    """
    correction = Z_95**2 / count
    center = (proportion + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    lower_bound = min(proportion, max(0.0, center - half_width))
    upper_bound = max(proportion, min(1.0, center + half_width))
    return lower_bound, upper_bound


def compute_correct_mask(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return whether each entry of `clean_pred`, of shape (N, samples), equals its `label`."""
    return np.equal(arrays["clean_pred"], arrays["label"][:, None])


def compute_robust_mask(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return whether each entry of `adv_pred`, of shape (N, samples), counts toward the robust accuracy."""
    return is_robust(arrays["adv_pred"], compute_correct_mask(arrays), arrays["label"])


def compute_success_mask(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return whether each example is adversarial on every sample, as an array of shape (N,)."""
    adversarial_mask = is_adversarial(arrays["adv_pred"], arrays["label"], arrays["target"])
    return np.asarray(adversarial_mask.all(axis=1))


def compute_attackable_mask(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return whether each image is correct on most clean samples, and so counts in `attack_success_rate`."""
    return compute_correct_mask(arrays).mean(axis=1) > 0.5


def count_unverified_images(arrays: Mapping[str, np.ndarray]) -> int:
    """Count the images that add to the robust accuracy without evidence that the attack works on them."""
    if UNVERIFIED_ARRAY not in arrays:
        return 0
    is_counted = compute_robust_mask(arrays).any(axis=1)
    if MIN_DISTANCE_ARRAY in arrays:
        # On a curve, an image with an adversarial example still counts as robust at smaller distances.
        is_counted |= compute_correct_mask(arrays).any(axis=1)
    return int((arrays[UNVERIFIED_ARRAY] & is_counted).sum())


def compute_metrics(arrays: Mapping[str, np.ndarray], *, has_detector: bool) -> dict[str, float]:
    """Compute the accuracies and rates that `docs/results.md` defines.

    Args:
        arrays: `label` and `target` of shape (N,), and `clean_pred` and `adv_pred` of shape (N, samples).
        has_detector: Whether the defense can reject an image.

    Returns:
        The metrics by summary column. An undefined metric is NaN, as are `ROBUST_METRICS` if an unverified
        image is robust. `upper_bound` is the measured accuracy under attack in either case.
    """
    correct_mask = compute_correct_mask(arrays)
    robust_mask = compute_robust_mask(arrays)
    successes = compute_success_mask(arrays)[compute_attackable_mask(arrays)]
    robust_accuracy = float(robust_mask.mean())
    lower_bound, upper_bound = compute_wilson_interval(robust_accuracy, len(robust_mask))

    def compute_rejection_rate(name: str) -> float:
        return float((arrays[name] == REJECTED).mean()) if has_detector else math.nan

    metrics = {
        "clean_accuracy": float(correct_mask.mean()),
        "robust_accuracy": robust_accuracy,
        "robust_low": lower_bound,
        "robust_high": upper_bound,
        "robust_any_draw": float(robust_mask.any(axis=1).mean()),
        "attack_success_rate": float(successes.mean()) if successes.size else math.nan,
        "false_positive_rate": compute_rejection_rate("clean_pred"),
        "detection_rate": compute_rejection_rate("adv_pred"),
        "upper_bound": robust_accuracy,
    }
    return metrics | dict.fromkeys(ROBUST_METRICS, math.nan) if count_unverified_images(arrays) else metrics
