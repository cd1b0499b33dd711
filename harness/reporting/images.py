"""Encodes images and perturbations as PNG files."""

import io

import numpy as np
from PIL import Image

from ..evaluation.pixel_grid import to_uint8

PNG_CHANNEL_COUNTS = range(1, 5)
DIVISION_EPSILON = 1e-12


def encode_png(image: np.ndarray, *, max_side: int | None = None) -> bytes:
    """Encode an image in [0, 1] of shape (H, W, C), with C in `PNG_CHANNEL_COUNTS`.

    Args:
        image: Its values are rounded to 8 bits.
        max_side: If given, a larger image is scaled down to this many pixels.
    """
    pixels = to_uint8(image)
    pillow_image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if max_side is not None:
        pillow_image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    pillow_image.save(buffer, "PNG")
    return buffer.getvalue()


def normalize_perturbation(image: np.ndarray, example: np.ndarray) -> np.ndarray:
    """Return `example - image` at full contrast, in [0, 1] with 0.5 for no change."""
    perturbation = example - image
    return 0.5 + perturbation / (2 * np.abs(perturbation).max() + DIVISION_EPSILON)
