"""A paired test of the accuracies of two runs on the same images. Imports no back end."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ...core.errors import DataError, require
from ..storage.records import IMAGE_CHECKSUM_ARRAY, EvaluationRecord
from .metrics import Z_95, Status, compute_robust_mask


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The robust accuracies of two runs on the same `n` images.

    Attributes:
        difference: `first_accuracy` minus `second_accuracy`.
        difference_low: The lower bound of the 95% Bonett-Price interval of `difference`.
        difference_high: Its upper bound.
        first_only: The number of images that are robust in the first run only. With a stochastic defense,
            the number that are robust on more samples in the first run.
        second_only: The same number for the second run.
        p_value: The two-sided p-value of the exact McNemar test for equal accuracies.
    """

    n: int
    first_accuracy: float
    second_accuracy: float
    difference: float
    difference_low: float
    difference_high: float
    first_only: int
    second_only: int
    p_value: float

    def __str__(self) -> str:
        return (
            f"Robust accuracy on the same {self.n} images: {self.first_accuracy:.1%} in the first run, "
            f"{self.second_accuracy:.1%} in the second.\n"
            f"Difference: {100 * self.difference:+.1f} percentage points "
            f"(95% interval {100 * self.difference_low:+.1f} to {100 * self.difference_high:+.1f}).\n"
            f"The first run is more robust on {self.first_only} images, the second on {self.second_only}. "
            f"Exact McNemar test: p = {self.p_value:.3g}."
        )


def compute_sign_flip_p_value(differences: np.ndarray) -> float:
    """Return the exact two-sided p-value for the hypothesis that each difference has a random sign.

    For differences of -1, 0 and 1, this is the exact McNemar test.

    Args:
        differences: Integers of shape (N,).
    """
    magnitudes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    # The distribution of the sum of the positive differences.
    probabilities = np.ones(1)
    for magnitude, count in zip(magnitudes, counts, strict=True):
        group_probabilities = np.zeros(magnitude * count + 1)
        group_probabilities[::magnitude] = stats.binom.pmf(np.arange(count + 1), n=count, p=0.5)
        probabilities = np.convolve(probabilities, group_probabilities)
    smaller_sum = min(differences.clip(min=0).sum(), -differences.clip(max=0).sum())
    return min(1.0, 2 * float(probabilities[: smaller_sum + 1].sum()))


def compute_difference_interval(differences: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval of Bonett and Price (2012) for the mean of `differences`, each in [-1, 1].

    It is the Wald interval after adding one discordant pair of each sign. The bounds enclose the mean.
    """
    adjusted = np.append(differences, [-1, 1])
    half_width = Z_95 * adjusted.std() / math.sqrt(len(adjusted))
    return max(-1.0, float(adjusted.mean() - half_width)), min(1.0, float(adjusted.mean() + half_width))


def _sort_by_index(record: EvaluationRecord, values: np.ndarray) -> np.ndarray:
    """The order of a user's images depends on the seed."""
    return values[np.argsort(record.arrays["index"])]


def _check_comparable(first: EvaluationRecord, second: EvaluationRecord) -> None:
    for name, record in {"first": first, "second": second}.items():
        require(
            record.get_status() != Status.INCONCLUSIVE,
            f"The {name} run has no robust accuracy to compare. {record.get_inconclusive_reason()}",
            DataError,
        )
    properties = {"index": "indices", "label": "labels", IMAGE_CHECKSUM_ARRAY: "pixels"}
    for name, description in properties.items():
        # Runs of earlier releases have no checksums.
        if name in first.arrays and name in second.arrays:
            require(
                np.array_equal(
                    _sort_by_index(first, first.arrays[name]), _sort_by_index(second, second.arrays[name])
                ),
                f"A paired test needs the same images, but the {description} of the two runs differ "
                f"(n={len(first.arrays[name])} and n={len(second.arrays[name])}). "
                "Run both with the same data set, n and seed.",
                DataError,
            )


def compare_records(first: EvaluationRecord, second: EvaluationRecord) -> Comparison:
    """Test whether two runs on the same images differ in robust accuracy.

    The model, defense, attack and threat model may all differ. An image under a stochastic defense counts
    with its fraction of robust samples.

    Args:
        first: A complete run. `x_adv` is not needed.
        second: Another one.

    Returns:
        The difference of the accuracies, its interval and the p-value.

    Raises:
        DataError: The runs have different images or labels, or one is inconclusive.
    """
    _check_comparable(first, second)
    first_mask = _sort_by_index(first, compute_robust_mask(first.arrays))
    second_mask = _sort_by_index(second, compute_robust_mask(second.arrays))
    denominator = math.lcm(first_mask.shape[1], second_mask.shape[1])
    fractional_differences = first_mask.mean(axis=1) - second_mask.mean(axis=1)
    differences = np.rint(denominator * fractional_differences).astype(int)
    lower_bound, upper_bound = compute_difference_interval(fractional_differences)
    return Comparison(
        n=len(differences),
        first_accuracy=float(first_mask.mean()),
        second_accuracy=float(second_mask.mean()),
        difference=float(differences.mean() / denominator),
        difference_low=lower_bound,
        difference_high=upper_bound,
        first_only=int((differences > 0).sum()),
        second_only=int((differences < 0).sum()),
        p_value=compute_sign_flip_p_value(differences),
    )
