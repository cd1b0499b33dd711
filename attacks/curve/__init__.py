"""The attack of `task=curve`: the closest adversarial example of each image, up to a largest epsilon."""

from .attack import find_curve_examples
from .closest_tracker import CurveContext

__all__ = ["CurveContext", "find_curve_examples"]
