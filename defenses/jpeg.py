"""JPEG compression with Pillow's codec."""

import io
import tempfile
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image, JpegImagePlugin

from ..core.backend import Tensor
from ..core.backend.host_callback import call_numpy
from ..core.errors import DataError, require
from ..core.numerics import UINT8_MAX
from ..core.stage import StraightThroughStage, quantize_to_uint8
from ..core.threads import THREAD_COUNT, parallel_map

_MAX_QUALITY = 100
_MAX_SERIAL_IMAGE_SIZE = 2**14
"""Images with at most this many values spend their time in Python, where threads contend for the GIL."""


@dataclass(frozen=True)
class JpegCompression(StraightThroughStage):
    """Truncates each grayscale or RGB image to 8 bits, encodes it as JPEG and decodes it.

    Args:
        quality: JPEG quality, from 1 to 100.

    Raises:
        ConfigError: `quality` is out of range.

    References:
        Guo et al., "Countering Adversarial Images using Input Transformations", ICLR 2018.
        https://openreview.net/forum?id=SyJ7ClWCb
    """

    quality: int = 75

    is_trusted = True
    accepts_any_size = True
    uses_host_callback = True

    def __post_init__(self) -> None:
        require(
            1 <= self.quality <= _MAX_QUALITY,
            f"defense.quality={self.quality} must be between 1 and {_MAX_QUALITY}.",
        )

    def _compress_image(self, pixels: np.ndarray, scratch_file: IO[bytes]) -> np.ndarray:
        """Encode and decode the uint8 image `pixels` (H, W, C)."""
        image = Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0])
        scratch_file.seek(0)
        image.save(scratch_file, "JPEG", quality=self.quality)
        byte_count = scratch_file.tell()
        scratch_file.seek(0)
        decoded = JpegImagePlugin.JpegImageFile(io.BytesIO(scratch_file.read(byte_count)))
        return np.asarray(decoded).reshape(pixels.shape)

    def _compress_batch(self, x: np.ndarray) -> np.ndarray:
        output = np.empty_like(x)

        def compress_images(indices: np.ndarray) -> None:
            # Pillow's encoder releases the GIL only if it writes to a file descriptor.
            with tempfile.TemporaryFile(buffering=0) as scratch_file:
                for index in indices:
                    pixels = quantize_to_uint8(x[index], np).astype(np.uint8)
                    np.divide(
                        self._compress_image(pixels, scratch_file), np.float32(UINT8_MAX), out=output[index]
                    )

        thread_count = THREAD_COUNT if x[0].size > _MAX_SERIAL_IMAGE_SIZE else 1
        parallel_map(compress_images, np.array_split(np.arange(len(x)), thread_count))
        return output

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        require(
            x.shape[-1] in (1, 3),
            f"defense=jpeg requires images with 1 or 3 channels, but these have {x.shape[-1]}.",
            DataError,
        )
        return call_numpy(self._compress_batch, x)
