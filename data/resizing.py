"""Resizing and cropping of a photograph to a model's input size."""

from dataclasses import dataclass
from typing import Self

from PIL import Image

from .limits import MAX_PIXELS_PER_FILE

_ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class ResizeMethod:
    """How a model's own pipeline resizes an image. The defaults are those of timm.

    Attributes:
        resample: A value of `PIL.Image.Resampling`.
        keeps_aspect_ratio: Whether to scale the shorter side, rather than to stretch both sides.
        rounds_offset_down: Whether the crop's offset is rounded down.
        resizes_final_size: Whether an image that already has the final size is resized and cropped too.
    """

    resample: int = Image.Resampling.BICUBIC.value
    keeps_aspect_ratio: bool = True
    rounds_offset_down: bool = False
    resizes_final_size: bool = False

    @classmethod
    def from_transformers(cls, *, resample: int, keeps_aspect_ratio: bool) -> Self:
        """Return the method of a `transformers` image processor."""
        return cls(
            resample=int(resample),
            keeps_aspect_ratio=keeps_aspect_ratio,
            rounds_offset_down=True,
            resizes_final_size=True,
        )


DEFAULT_RESIZE_METHOD = ResizeMethod()


def resize_and_crop(
    image: Image.Image, size: tuple[int, int], *, crop: float, method: ResizeMethod
) -> Image.Image:
    """Resize `image`, and crop its center to `size` (height, width).

    Args:
        image: The image.
        size: The size of the result.
        crop: Fraction of the resized image's shorter side that the crop covers.
        method: The filter and the geometry.

    Raises:
        ValueError: The resized image would exceed `MAX_PIXELS_PER_FILE`.
    """
    height, width = size
    if image.size == (width, height) and not method.resizes_final_size:
        return image
    resized_width = int(width / crop + _ROUNDING_TOLERANCE)
    resized_height = int(height / crop + _ROUNDING_TOLERANCE)
    if method.keeps_aspect_ratio:
        scale = max(resized_width / image.width, resized_height / image.height)
        resized_width = int(image.width * scale + _ROUNDING_TOLERANCE)
        resized_height = int(image.height * scale + _ROUNDING_TOLERANCE)
    if resized_width * resized_height > MAX_PIXELS_PER_FILE:
        raise ValueError(
            f"{image.height} x {image.width} pixels is too narrow to resize and crop to {height} x {width}"
        )
    round_offset = int if method.rounds_offset_down else round
    left = round_offset((resized_width - width) / 2)
    top = round_offset((resized_height - height) / 2)
    image = image.resize((resized_width, resized_height), method.resample)
    return image.crop((left, top, left + width, top + height))
