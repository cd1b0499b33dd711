"""The built-in defenses. Each has a method `wrap(classifier)` that returns the defended classifier."""

from ..core.backend import default_selection  # noqa: F401
from .bit_depth import BitDepthReduction
from .crop import CropEnsemble
from .defense_gan import DefenseGAN
from .jpeg import JpegCompression
from .lid import LidDetector
from .pixeldefend import PixelDefend
from .quilting import Quilting
from .randomization import Randomization
from .rotation import RandomRotation
from .sap import StochasticActivationPruning
from .thermometer import ThermometerEncoding
from .total_variation import TotalVariationMinimization

__all__ = [
    "BitDepthReduction",
    "CropEnsemble",
    "DefenseGAN",
    "JpegCompression",
    "LidDetector",
    "PixelDefend",
    "Quilting",
    "RandomRotation",
    "Randomization",
    "StochasticActivationPruning",
    "ThermometerEncoding",
    "TotalVariationMinimization",
]
