"""Size limits that are checked before an input is decoded. `docs/data.md` lists them."""

import math

from ..core.errors import DataError, require

GIB = 2**30
MAX_IMAGE_SIDE = 2048
MAX_IMAGE_COUNT = 10_000_000
MAX_ARRAY_BYTES = 8 * GIB
MAX_PIXELS_PER_FILE = 150_000_000


def check_image_size(height: int, width: int, remedy: str) -> None:
    """Raise a `DataError` that ends with `remedy` if `height` or `width` exceeds `MAX_IMAGE_SIDE`."""
    require(
        max(height, width) <= MAX_IMAGE_SIDE,
        f"The images are {height} x {width} pixels, and the limit is {MAX_IMAGE_SIDE} per side. {remedy}",
        DataError,
    )


def check_array_size(description: str, shape: tuple[int, ...], item_size: int) -> None:
    """Check the size of an array from its header.

    Args:
        description: Name of the array in the error message.
        shape: Shape of the array. The first axis counts images.
        item_size: Bytes per element.

    Raises:
        DataError: The array exceeds `MAX_ARRAY_BYTES` or `MAX_IMAGE_COUNT`.
    """
    byte_count = math.prod(shape) * item_size
    image_count = shape[0] if shape else 1
    require(
        byte_count <= MAX_ARRAY_BYTES and image_count <= MAX_IMAGE_COUNT,
        f"{description} has shape {shape} and takes {byte_count / GIB:.1f} GiB. The limits are "
        f"{MAX_ARRAY_BYTES // GIB} GiB and {MAX_IMAGE_COUNT:,} images. Save a subset, or use dataset=folder.",
        DataError,
    )
