"""Derives a robustness curve from stored predictions and distances. Imports no back end.

Each image has several scored examples: the clean image, the intermediate ones if any, and `x_adv`.
"""

from collections.abc import Mapping

import numpy as np

from ...core.criteria import UNTARGETED, is_adversarial, is_robust
from .metrics import compute_correct_mask

INTERMEDIATE_EXAMPLE_ARRAY = "intermediate_x"
INTERMEDIATE_PREDICTION_ARRAY = "intermediate_pred"
INTERMEDIATE_DISTANCE_ARRAY = "intermediate_distance"
CURVE_COLUMNS = (
    "epsilon",
    "robust_accuracy",
    "robust_low",
    "robust_high",
    "upper_bound",
    "attack_success_rate",
)
GRID_POINT_COUNT = 16
"""The table has a row at each multiple of this fraction of the largest epsilon."""
MAX_STEP_COUNT = 1000
"""The table has rows at no more than this many of the distances of the examples."""
_RELATIVE_ROUNDING = 1e-6
_ABSOLUTE_ROUNDING = 2.0**-23
"""An example at a radius exceeds it by at most these float32 rounding errors."""


def _stack_examples(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The distances, of shape (N, examples), and the predictions, of shape (N, examples, samples)."""
    distances = [np.zeros_like(arrays["distance"][:, None]), arrays["distance"][:, None]]
    predictions = [arrays["clean_pred"][:, None], arrays["adv_pred"][:, None]]
    if INTERMEDIATE_DISTANCE_ARRAY in arrays:
        distances.append(arrays[INTERMEDIATE_DISTANCE_ARRAY])
        predictions.append(arrays[INTERMEDIATE_PREDICTION_ARRAY])
    return np.concatenate(distances, axis=1), np.concatenate(predictions, axis=1)


def compute_min_distances(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the distance of each image's closest example that succeeds on most samples, or infinity.

    In an untargeted attack, every error of the defense is a success, as is a rejected clean image.
    """
    distances, predictions = _stack_examples(arrays)
    labels = arrays["label"]
    is_untargeted = (arrays["target"] == UNTARGETED)[:, None]
    is_clean_correct = compute_correct_mask(arrays)
    success_fractions = [
        np.where(
            is_untargeted,
            ~is_robust(example_predictions, is_clean_correct, labels),
            is_adversarial(example_predictions, labels, arrays["target"]),
        ).mean(axis=1)
        for example_predictions in predictions.swapaxes(0, 1)
    ]
    return np.where(np.stack(success_fractions, axis=1) > 0.5, distances, np.float32(np.inf)).min(axis=1)


def select_predictions(arrays: Mapping[str, np.ndarray], epsilon: float) -> np.ndarray:
    """Return the predictions, of shape (N, samples), for each image's farthest example within `epsilon`.

    The choice ignores the predictions, because the worst of several would be biased by the scoring samples.
    """
    distances, predictions = _stack_examples(arrays)
    is_within = distances <= np.float64(epsilon) * (1 + _RELATIVE_ROUNDING) + _ABSOLUTE_ROUNDING * (
        epsilon > 0
    )
    return predictions[np.arange(len(distances)), np.where(is_within, distances, -1).argmax(axis=1)]


def list_curve_epsilons(arrays: Mapping[str, np.ndarray], max_epsilon: float) -> np.ndarray:
    """Return the ascending epsilons of the table: a regular grid, and those at which the accuracy changes."""
    distances, predictions = _stack_examples(arrays)
    differs_from_clean = (predictions != predictions[:, :1]).any(axis=2)
    steps = np.unique(distances[differs_from_clean & (distances < max_epsilon)]).astype(np.float64)
    if len(steps) > MAX_STEP_COUNT:
        steps = steps[np.linspace(0, len(steps) - 1, MAX_STEP_COUNT).round().astype(int)]
    return np.union1d(steps, max_epsilon * np.arange(GRID_POINT_COUNT + 1) / GRID_POINT_COUNT)
