"""Infers the size, channel count and bit depth of a set of image files from a sample of them."""

import math
from collections.abc import Sequence

from ..core.errors import DataError, require
from .image_files import (
    DEFAULT_BIT_DEPTH,
    SIZE_REMEDY,
    ImageFormat,
    ImageHeader,
    is_grayscale,
    read_header,
    read_max_value,
)
from .limits import check_image_size

SAMPLE_FILE_COUNT = 256
_MAX_BIT_DEPTH = 32
_COMMON_BIT_DEPTHS = (8, 10, 12, 14)


def _infer_size(headers: dict[str, ImageHeader]) -> tuple[int, int]:
    first_path, first_header = next(iter(headers.items()))
    for path, header in headers.items():
        require(
            header.size == first_header.size,
            f"{path} and {first_path} differ in size: {header.size} and {first_header.size}. {SIZE_REMEDY}",
            DataError,
        )
    return first_header.size


def _infer_channel_count(headers: dict[str, ImageHeader]) -> int:
    """Return 1 if some file has a grayscale mode and no file has color, and 3 otherwise."""
    other_paths = [path for path, header in headers.items() if not header.has_grayscale_mode]
    has_grayscale_file = len(other_paths) < len(headers)
    return 1 if has_grayscale_file and all(is_grayscale(path) for path in other_paths) else 3


def _check_full_range(paths: Sequence[str]) -> None:
    """Reject 16-bit files that all stay within fewer bits, because they would be read as almost black."""
    max_value = 0
    for path in paths:
        max_value = max(max_value, read_max_value(path))
        if max_value.bit_length() > _COMMON_BIT_DEPTHS[-1]:
            return
    if max_value > 0:
        bit_depth = min(depth for depth in _COMMON_BIT_DEPTHS if depth >= max_value.bit_length())
        raise DataError(
            f"Images such as {paths[0]} store at least {DEFAULT_BIT_DEPTH} bits per value, but their values "
            f"reach only {max_value:,}. Set dataset.bit_depth={bit_depth} if {2**bit_depth - 1:,} is white, "
            f"or dataset.bit_depth={DEFAULT_BIT_DEPTH} if they are that dark."
        )


def infer_image_format(
    paths: Sequence[str], *, size: int | None, channels: int | None, bit_depth: int | None
) -> ImageFormat:
    """Complete the settings that are None from at most `SAMPLE_FILE_COUNT` evenly spaced `paths`.

    The other files are checked against the result when they are decoded.

    Raises:
        DataError: A file is invalid, the sizes differ, or the bit depth is ambiguous.
        ConfigError: `channels` or `bit_depth` is out of range.
    """
    require(channels in (None, 1, 3), f"dataset.channels={channels} must be 1 or 3.")
    require(
        bit_depth is None or 1 <= bit_depth <= _MAX_BIT_DEPTH,
        f"dataset.bit_depth={bit_depth} must be from 1 to {_MAX_BIT_DEPTH}.",
    )
    stride = math.ceil(len(paths) / SAMPLE_FILE_COUNT)
    headers = {path: read_header(path) for path in paths[::stride]}
    height, width = _infer_size(headers) if size is None else (size, size)
    check_image_size(height, width, remedy=SIZE_REMEDY)
    if bit_depth is None:
        _check_full_range([path for path, header in headers.items() if header.has_ambiguous_bit_depth])
    return ImageFormat(
        shape=(height, width, channels or _infer_channel_count(headers)),
        bit_depth=bit_depth,
        is_size_inferred=size is None,
        is_channel_count_inferred=channels is None,
    )
