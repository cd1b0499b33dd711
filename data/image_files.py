"""Decoding of image files, with EXIF orientation, bit depth and transparency applied."""

import hashlib
import struct
import warnings
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from ..core.atomic_io import compute_sha256
from ..core.errors import DataError, require
from ..core.numerics import UINT8_MAX
from .limits import MAX_PIXELS_PER_FILE
from .resizing import DEFAULT_RESIZE_METHOD, ResizeMethod, resize_and_crop

SUPPORTED_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUPPORTED_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".dcm")
"""Image formats that raise an error: ignoring them like other files would silently drop images."""

DEFAULT_BIT_DEPTH = 16
SIZE_REMEDY = "Set dataset.size to the model's input size."

_GRAYSCALE_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_TRANSPOSED_ORIENTATION = 5
"""EXIF orientations 5 to 8 swap height and width."""
_TRUNCATED_BITS = 8
"""Pillow drops this many low bits of each value of a 16-bit color image."""
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError)


class ImageHeader(NamedTuple):
    """What is known about an image without decoding it.

    Attributes:
        size: (height, width) after the EXIF rotation.
        has_grayscale_mode: Whether it stores one value per pixel.
        has_ambiguous_bit_depth: Whether it stores 16 or 32 bits per value, of which it may use fewer.
    """

    size: tuple[int, int]
    has_grayscale_mode: bool
    has_ambiguous_bit_depth: bool


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """How files are converted to arrays.

    Attributes:
        shape: (H, W, C) of each array, where C is 1 or 3.
        crop: See `resize_and_crop`.
        resize_method: See `resize_and_crop`.
        bit_depth: The number of bits in use in files that store 16 or 32, or None for `DEFAULT_BIT_DEPTH`.
        is_size_inferred: Whether a file of another size is an error, rather than resized.
        is_channel_count_inferred: Whether a file with color is an error if C is 1, rather than converted.
    """

    shape: tuple[int, ...]
    crop: float = 1.0
    resize_method: ResizeMethod = DEFAULT_RESIZE_METHOD
    bit_depth: int | None = None
    is_size_inferred: bool = False
    is_channel_count_inferred: bool = False


@contextmanager
def _translate_image_errors(path: Path | str) -> Generator[None]:
    try:
        yield
    except DataError:
        raise
    except PermissionError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    except _DECODING_ERRORS as error:
        raise DataError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error


@contextmanager
def _open_image(path: Path | str) -> Generator[ImageFile.ImageFile]:
    """Open `path`, and convert decoding errors inside the `with` statement to `DataError`."""
    with (
        _translate_image_errors(path),
        warnings.catch_warnings(action="ignore"),
        Image.open(path, formats=SUPPORTED_FORMATS) as image,
    ):
        if image.width * image.height > MAX_PIXELS_PER_FILE:
            raise ValueError(f"it has more than {MAX_PIXELS_PER_FILE:,} pixels")
        yield image


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied. Corrupt EXIF data counts as none."""
    # Pillow rotates a TIFF itself.
    if image.format != "TIFF":
        with suppress(*_DECODING_ERRORS):
            # The base method does not decode a PNG in search of EXIF data.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in _TRANSPOSE_BY_ORIENTATION:
                return orientation
    return 1


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Return the layout of the stored values, such as "RGB;16B". It is known only before decoding."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _is_truncated_to_8_bits(image: ImageFile.ImageFile) -> bool:
    return (
        image.format in ("PNG", "TIFF") and not image.mode.startswith("I") and ";16" in _get_raw_mode(image)
    )


def _get_declared_bit_depth(image: ImageFile.ImageFile) -> int | None:
    return 12 if _get_raw_mode(image) == "I;12" else None


def _reduce_to_8_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    pixel_max = 1 if image.mode == "F" else 2**bit_depth - 1
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= pixel_max:
        raise ValueError(
            f"its values range from {values.min():g} to {values.max():g}, but must be in [0, {pixel_max}] "
            f"for mode {image.mode} and dataset.bit_depth={bit_depth}"
        )
    return Image.fromarray(np.rint(values / pixel_max * UINT8_MAX).astype(np.uint8))


def _normalize_image(stored_image: ImageFile.ImageFile, bit_depth: int | None = None) -> Image.Image:
    """Apply the EXIF orientation, reduce to 8 bits, and composite transparency on a white background."""
    bit_depth = _get_declared_bit_depth(stored_image) or bit_depth or DEFAULT_BIT_DEPTH
    if bit_depth != DEFAULT_BIT_DEPTH and _is_truncated_to_8_bits(stored_image):
        raise ValueError(
            f"only the high 8 bits of a 16-bit color image can be decoded, so for dataset.bit_depth="
            f"{bit_depth} it has to be converted to 8 bits first"
        )
    stored_image.load()
    transpose = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(stored_image))
    image = stored_image if transpose is None else stored_image.transpose(transpose)
    if image.mode.startswith(("I", "F")):
        return _reduce_to_8_bits(image, bit_depth)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA"))
    return image


def _has_color(image: Image.Image) -> bool:
    return image.mode not in _GRAYSCALE_MODES and bool(
        np.ptp(np.asarray(image.convert("RGB")), axis=-1).any()
    )


def read_header(path: Path | str) -> ImageHeader:
    """Return the header of the image file `path`, or raise `DataError`."""
    with _open_image(path) as image:
        is_transposed = _get_orientation(image) >= _FIRST_TRANSPOSED_ORIENTATION
        is_deep = image.mode.startswith("I") or _is_truncated_to_8_bits(image)
        return ImageHeader(
            size=(image.width, image.height) if is_transposed else (image.height, image.width),
            has_grayscale_mode=image.mode in _GRAYSCALE_MODES,
            has_ambiguous_bit_depth=is_deep and _get_declared_bit_depth(image) is None,
        )


def read_max_value(path: Path | str) -> int:
    """Return the largest stored color value of an integer image, or raise `DataError`."""
    with _open_image(path) as image:
        if _is_truncated_to_8_bits(image):
            return int(np.asarray(image.convert("RGB")).max()) << _TRUNCATED_BITS
        return int(np.asarray(image).max())


def is_grayscale(path: Path | str) -> bool:
    """Return whether the R, G and B values of every pixel are equal, or raise `DataError`."""
    with _open_image(path) as image:
        return not _has_color(_normalize_image(image))


def decode_image(path: Path | str, image_format: ImageFormat) -> np.ndarray:
    """Decode an image file to a uint8 array of shape `image_format.shape`.

    Raises:
        DataError: The file cannot be decoded, exceeds `MAX_PIXELS_PER_FILE` before or after resizing, or
            differs from the inferred size or channel count.
    """
    height, width, channel_count = image_format.shape
    with _open_image(path) as stored_image:
        image = _normalize_image(stored_image, image_format.bit_depth)
        require(
            not image_format.is_size_inferred or image.size == (width, height),
            f"{path} and the other images differ in size: {(image.height, image.width)} and "
            f"{(height, width)}. {SIZE_REMEDY}",
            DataError,
        )
        if channel_count == 1 and image_format.is_channel_count_inferred and _has_color(image):
            raise DataError(
                f"{path} has color, but other images are grayscale. Set dataset.channels to 1 or 3."
            )
        image = image.convert("L" if channel_count == 1 else "RGB")
        image = resize_and_crop(
            image, (height, width), crop=image_format.crop, method=image_format.resize_method
        )
        return np.asarray(image).reshape(image_format.shape)


def read_image(
    path: Path | str,
    shape: tuple[int, ...],
    crop: float = 1.0,
    *,
    resize_method: ResizeMethod = DEFAULT_RESIZE_METHOD,
) -> np.ndarray:
    """Decode one image file to a uint8 array of `shape` (H, W, C). See `decode_image`."""
    return decode_image(path, ImageFormat(shape=shape, crop=crop, resize_method=resize_method))


@dataclass(frozen=True)
class LazyImageArray:
    """An (N, H, W, C) uint8 array whose rows are image files. Only `read` decodes them.

    Attributes:
        paths: Object array of N paths, as strings.
        image_format: How each file is decoded.
    """

    paths: np.ndarray
    image_format: ImageFormat

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.paths), *self.image_format.shape)

    def __getitem__(self, indices: slice | np.ndarray) -> "LazyImageArray":
        return replace(self, paths=self.paths[indices])

    def read(self) -> np.ndarray:
        """Decode every file into one uint8 array of shape (N, H, W, C), or raise `DataError`."""
        return np.stack([decode_image(path, self.image_format) for path in self.paths])

    def compute_sha256(self) -> str:
        """Return the hexadecimal digest of the files' contents and of the settings that decode them."""
        file_digests = []
        for path in self.paths:
            with _translate_image_errors(path):
                file_digests.append(compute_sha256(Path(path)))
        description = f"{self.image_format.crop}{file_digests}"
        # Default values are left out, so that the hashes in stored runs remain valid.
        if self.image_format.bit_depth is not None:
            description += f"bit_depth={self.image_format.bit_depth}"
        if self.image_format.resize_method != DEFAULT_RESIZE_METHOD:
            description += repr(self.image_format.resize_method)
        return hashlib.sha256(description.encode()).hexdigest()
