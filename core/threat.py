"""The threat model. It needs no back end, so settings and stored images are checked quickly."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np

from .errors import ConfigError, make_unknown_name_error, require
from .numerics import UINT8_MAX

NORMS = ("linf", "l2")
_FLOAT32_EPSILON = 2.0**-23
_L2_RELATIVE_ROUNDING = 32
"""The rounding error of a float32 l2 projection, in units of `_FLOAT32_EPSILON` times epsilon."""
_MAX_FRACTION_NUMERATOR = 32
"""An linf epsilon of k/255 is printed as that fraction for k below this."""


def parse_epsilon(value: float | str) -> float:
    """Convert a number, or text such as "0.03", "8/255" or "0.5/255", to a float.

    Raises:
        ConfigError: `value` is not a finite number.
    """
    numerator, separator, denominator = str(value).replace(" ", "").partition("/")
    try:
        # `Fraction` alone accepts only integers around the slash, and `Decimal` accepts no second slash.
        return float(Fraction(numerator) / Fraction(Decimal(denominator) if separator else 1))
    except (ValueError, ArithmeticError):
        raise ConfigError(f"epsilon={value} is not a number. Write it as 0.03 or as 8/255.") from None


@dataclass(frozen=True, init=False)
class Threat:
    """The threat model: an attacker may perturb an image by at most `epsilon`, within [0, 1].

    Args:
        norm: "linf" or "l2". The l2 norm is the Euclidean norm over all values, not a root mean square.
        epsilon: The bound for images in [0, 1], as a number or as a fraction such as "8/255".
        targeted: If true, the attack must reach a seeded random wrong class for each image.
            Otherwise any wrong class is a success.

    Raises:
        ConfigError: `norm` is unknown, or `epsilon` is negative, not a number, or above 1 in linf.
    """

    norm: str
    epsilon: float
    targeted: bool

    def __init__(self, norm: str, epsilon: float | str, targeted: bool = False) -> None:
        if norm not in NORMS:
            raise make_unknown_name_error("norm", norm, NORMS)
        parsed_epsilon = parse_epsilon(epsilon)
        require(parsed_epsilon >= 0, f"epsilon={epsilon} is negative. It must be 0 or more, such as 8/255.")
        require(
            norm != "linf" or parsed_epsilon <= 1,
            f"epsilon={epsilon} is above 1, but images lie in [0, 1]. "
            "For 8 steps of an 8-bit value, write epsilon=8/255.",
        )
        vars(self).update(norm=norm, epsilon=parsed_epsilon, targeted=targeted)

    def __str__(self) -> str:
        suffix = ", targeted" if self.targeted else ""
        return f"{self.norm} {self.format_epsilon()}{suffix}"

    def format_epsilon(self) -> str:
        """Return epsilon as "k/255" where that is exact and conventional, and otherwise as a decimal."""
        numerator = round(self.epsilon * UINT8_MAX, 6)
        if self.norm == "linf" and 0 < numerator < _MAX_FRACTION_NUMERATOR and numerator.is_integer():
            return f"{numerator:g}/255"
        return f"{self.epsilon:.4g}"

    def get_max_distance(self, image_shape: tuple[int, ...]) -> float:
        """Return the largest distance between two images of `image_shape`."""
        return 1.0 if self.norm == "linf" else math.prod(image_shape) ** 0.5

    def get_effective_epsilon(self, image_shape: tuple[int, ...]) -> float:
        """Return epsilon, limited to the largest distance between two images of `image_shape`."""
        return min(self.epsilon, self.get_max_distance(image_shape))

    def compute_distance(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Return the float64 distance, of shape (N,), between two batches of shape (N, ...)."""
        order = np.inf if self.norm == "linf" else 2
        # One image at a time stays in the CPU cache.
        perturbations = (np.subtract(*pair, dtype=np.float64).ravel() for pair in zip(x_adv, x, strict=True))
        return np.array([np.linalg.norm(perturbation, order) for perturbation in perturbations])

    def contains(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Return whether each of `x_adv` is allowed, up to float32 rounding. An image with a NaN is not."""
        values = x_adv.reshape(len(x), -1)
        tolerance = _FLOAT32_EPSILON
        if self.norm == "l2":
            tolerance *= values.shape[1] ** 0.5 + _L2_RELATIVE_ROUNDING * self.get_effective_epsilon(
                x.shape[1:]
            )
        is_in_range = (values.min(axis=1) >= 0) & (values.max(axis=1) <= 1)
        return is_in_range & (self.compute_distance(x, x_adv) <= self.epsilon + tolerance)
