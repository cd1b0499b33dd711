"""`attack=auto`: diagnoses the gradients of a defense, and then allocates its budget adaptively."""

from .attack import AdaptiveAttack

__all__ = ["AdaptiveAttack"]
