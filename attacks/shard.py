"""The images that are attacked, stored and distributed together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.device_rows import DeviceRows


@dataclass(frozen=True)
class Shard:
    """N images with their labels.

    Attributes:
        index: Each image's index in its data set, of shape (N,). PRNG keys derive from it.
        x: float32 images of shape (N, H, W, C) in [0, 1].
        labels: The true classes, of shape (N,).
        targets: The target classes, or `UNTARGETED`, of shape (N,).
    """

    index: np.ndarray
    x: np.ndarray
    labels: np.ndarray
    targets: np.ndarray

    @cached_property
    def device_x(self) -> DeviceRows:
        """`x` on the device, to which it is copied once for all attack loops."""
        return DeviceRows.upload(self.x)
