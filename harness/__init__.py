"""The Python interface and the command line. Importing this package loads no back end."""

from ..core.errors import UnmaskError
from ..core.threat import Threat
from .api import audit, compare, compute_curve, evaluate, verify
from .result import CurveResult, Result

__all__ = [
    "CurveResult",
    "Result",
    "Threat",
    "UnmaskError",
    "audit",
    "compare",
    "compute_curve",
    "evaluate",
    "verify",
]
