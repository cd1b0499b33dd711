"""Success and robustness predicates, on NumPy arrays.

`predictions` has shape (images, samples). `labels` and `targets` have shape (images,).
"""

import numpy as np

UNTARGETED = -1
"""The target of an image for which any wrong class is a success."""
REJECTED = -1
"""The prediction for an image that a detector rejects."""


def is_robust(predictions: np.ndarray, is_clean_correct: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return whether each prediction is correct, or rejects an image whose clean version is correct."""
    return (predictions == labels[:, None]) | ((predictions == REJECTED) & is_clean_correct)


def is_adversarial(predictions: np.ndarray, labels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return whether each prediction is accepted and is the target, or any wrong class if untargeted."""
    labels = labels[:, None]
    targets = targets[:, None]
    meets_goal = np.where(targets == UNTARGETED, predictions != labels, predictions == targets)
    return (predictions != REJECTED) & meets_goal


def compute_margins(logits: np.ndarray, labels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the margins of `logits`, of shape (images, samples, classes). A negative one is adversarial."""
    reference_classes = np.where(targets == UNTARGETED, labels, targets)
    is_reference = reference_classes[:, None, None] == np.arange(logits.shape[-1])
    reference_logits = np.where(is_reference, logits, -np.inf).max(axis=-1)
    differences = reference_logits - np.where(is_reference, -np.inf, logits).max(axis=-1)
    return np.where(targets[:, None] == UNTARGETED, differences, -differences)
