import io

import numpy as np
import pytest
from PIL import Image

from support.models import apply_stage
from unmask.core.errors import DataError
from unmask.defenses import JpegCompression


@pytest.mark.parametrize(("channels", "zoom"), [(1, 1), (3, 1), (3, 3)], ids=["gray", "rgb", "threaded"])
def test_jpeg_matches_pillow(cifar, channels, zoom):
    pixels = cifar.pixels[:3, :, :29, :channels].repeat(zoom, axis=1).repeat(zoom, axis=2)
    outputs = apply_stage(JpegCompression(quality=60), pixels / np.float32(255))
    for image, output in zip(pixels, outputs, strict=True):
        file = io.BytesIO()
        Image.fromarray(image.squeeze()).save(file, "JPEG", quality=60)
        np.testing.assert_array_equal(np.rint(255 * output).squeeze(), Image.open(file))


def test_jpeg_rejects_unsupported_channel_count():
    with pytest.raises(DataError, match="1 or 3 channels, but these have 2"):
        apply_stage(JpegCompression(), np.zeros((1, 8, 8, 2), np.float32))
