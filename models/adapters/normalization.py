"""The mapping from pixels in [0, 1] to the values that a user's model expects. Imports no back end."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from ...core.errors import ConfigError, ModelError, require


def _parse_channel_values(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    message = f"{name}={value!r} must be a finite number, or a list with one for each channel."
    try:
        values = np.ravel(value.tolist() if hasattr(value, "tolist") else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(message) from error
    require(values.size and values.dtype.kind in "iuf" and np.isfinite(values).all(), message)
    return tuple(map(float, values))


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """The model receives `(pixel_max * x - mean) / std` for an image `x` in [0, 1].

    Attributes:
        pixel_max: The value of a pixel of full intensity, which users set as `white`.
        mean: One value, or one for each channel. None, the unstated default, acts as 0.
        std: Likewise. None acts as 1.
        setting_prefix: "model." on the command line, for error messages.
    """

    pixel_max: float = 1.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    setting_prefix: str = ""

    @classmethod
    def from_settings(
        cls, *, white: Any = 1.0, mean: Any = None, std: Any = None, setting_prefix: str = ""
    ) -> Self:
        """Validate a user's settings. `mean` and `std` are numbers, sequences, arrays or tensors.

        Raises:
            ConfigError: A value is not finite, or `white` or `std` is not above 0.
        """
        require(
            isinstance(white, Real) and 0 < float(white) < math.inf,
            f"{setting_prefix}white={white!r} must be a number above 0, such as 1 or 255.",
        )
        std_values = _parse_channel_values(f"{setting_prefix}std", std)
        require(std_values is None or min(std_values) > 0, f"{setting_prefix}std={std!r} must be above 0.")
        return cls(
            pixel_max=float(white),
            mean=_parse_channel_values(f"{setting_prefix}mean", mean),
            std=std_values,
            setting_prefix=setting_prefix,
        )

    @property
    def is_stated(self) -> bool:
        """Whether the user gave `mean` or `std`, even as the identity."""
        return self.mean is not None or self.std is not None

    def supports_channel_count(self, channel_count: int) -> bool:
        """Return whether `mean` and `std` each have one value, or `channel_count` values."""
        return all(len(values) in (1, channel_count) for values in (self.mean, self.std) if values)

    def compute_scale_and_offset(self, channel_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 arrays of shape (channel_count,) such that the model receives `scale * x + offset`.

        Raises:
            ModelError: `mean` or `std` has another number of values.
        """
        require(
            self.supports_channel_count(channel_count),
            f"{self.format_settings()} does not fit images with {channel_count} channel(s). "
            "Give one value, or one for each channel.",
            ModelError,
        )
        mean = np.broadcast_to(self.mean or 0.0, channel_count)
        std = np.broadcast_to(self.std or 1.0, channel_count)
        return (self.pixel_max / std).astype(np.float32), (-mean / std).astype(np.float32)

    def format_settings(self) -> str:
        """Return the settings as a user writes them, on the command line or in Python."""
        settings = {"mean": self.mean, "std": self.std}
        if self.pixel_max != 1 or not self.is_stated:
            settings = {"white": (self.pixel_max,), **settings}
        assignments = []
        for name, values in settings.items():
            if values is not None:
                text = ",".join(f"{value:g}" for value in values)
                assignments.append(f"{self.setting_prefix}{name}={text if len(values) == 1 else f'[{text}]'}")
        return (" " if self.setting_prefix else ", ").join(assignments)
