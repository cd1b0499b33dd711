"""unmask measures the adversarial robustness of defended image classifiers.

Importing the package loads no back end. `docs/api.md` is the reference.
"""

# The imports are absolute because pytest also imports this file under the name of its directory.
from importlib import import_module
from typing import TYPE_CHECKING, Any

from unmask.harness import (
    CurveResult,
    Result,
    Threat,
    UnmaskError,
    audit,
    compare,
    compute_curve,
    evaluate,
    verify,
)
from unmask.harness.cli.process import configure_process

if TYPE_CHECKING:
    from unmask.core.stage import Detector, Stage

__all__ = [
    "CurveResult",
    "Detector",
    "Result",
    "Stage",
    "Threat",
    "UnmaskError",
    "audit",
    "compare",
    "compute_curve",
    "configure_process",
    "evaluate",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import `Stage` and `Detector` on first use, because their module imports Keras."""
    if name in ("Detector", "Stage"):
        import_module("unmask.core.backend.default_selection")
        return getattr(import_module("unmask.core.stage"), name)
    raise AttributeError(f"module 'unmask' has no attribute '{name}'")
