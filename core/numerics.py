"""Numerical constants that several packages use. Imports no back end."""

UINT8_MAX = 255

MIN_DIVISOR = 1e-30
"""Keeps a float32 divisor above zero."""
MIN_FLOAT64_DIVISOR = 1e-300
"""Keeps a float64 divisor above zero."""
