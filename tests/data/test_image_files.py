import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from unmask.core.errors import DataError
from unmask.data.image_files import read_header, read_image
from unmask.data.image_folder import read_image_folder
from unmask.data.resizing import ResizeMethod

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
RAMP = np.arange(256).reshape(16, 16)


@pytest.fixture
def class_directory(tmp_path):
    (tmp_path / "0").mkdir()
    return tmp_path / "0"


def encode_16_bit_color_png(values):
    def encode_chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [encode_chunk(b"IHDR", header), encode_chunk(b"IDAT", rows), encode_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("bit_depth", "dtype", "suffix"),
    [(12, np.uint16, "png"), (10, np.uint16, "tiff"), (14, np.uint16, "png"), (8, np.int32, "tiff")],
)
def test_read_image_folder_needs_the_bit_depth_of_dark_deep_images(class_directory, bit_depth, dtype, suffix):
    values = np.rint(RAMP / 255 * (2**bit_depth - 1)).astype(dtype)
    Image.fromarray(values).save(class_directory / f"0.{suffix}")
    root = class_directory.parent
    with pytest.raises(DataError, match=f"Set dataset.bit_depth={bit_depth} "):
        read_image_folder(root)
    images = read_image_folder(root, bit_depth=bit_depth).images
    np.testing.assert_array_equal(images.to_array()[0, ..., 0], RAMP)
    assert images.compute_sha256() != read_image_folder(root, bit_depth=16).images.compute_sha256()
    with pytest.raises(DataError, match="must be in"):
        read_image_folder(root, bit_depth=bit_depth - 1).images.to_array()


def test_read_image_folder_keeps_a_dark_image_among_bright_16_bit_images(class_directory):
    for index, value in enumerate((257 * 3, 65535)):
        Image.fromarray(np.full((2, 2), value, np.uint16)).save(class_directory / f"{index}.png")
    assert read_image_folder(class_directory.parent).images.to_array()[:, 0, 0, 0].tolist() == [3, 255]


def test_read_image_folder_rejects_12_bit_color_and_reads_16_bit_color(class_directory):
    root = class_directory.parent
    (class_directory / "0.png").write_bytes(encode_16_bit_color_png(PIXELS.astype(int) * 16))
    with pytest.raises(DataError, match="bit_depth=12"):
        read_image_folder(root)
    with pytest.raises(DataError, match="converted to 8 bits"):
        read_image_folder(root, bit_depth=12).images.to_array()
    (class_directory / "0.png").write_bytes(encode_16_bit_color_png(PIXELS.astype(int) * 257))
    np.testing.assert_array_equal(read_image_folder(root).images.to_array()[0], PIXELS)


@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_the_exif_orientation_once(tmp_path, suffix, orientation):
    path = tmp_path / f"image.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert read_header(path).size == ((30, 20) if orientation >= 5 else (20, 30))
    np.testing.assert_array_equal(read_image(path, expected.shape), expected)


@pytest.mark.parametrize("exif", [b"II*\0", b"not EXIF data at all"])
def test_read_image_ignores_corrupt_exif_data(tmp_path, exif):
    Image.fromarray(PIXELS).save(tmp_path / "image.png", exif=exif)
    assert read_header(tmp_path / "image.png").size == (20, 30)
    np.testing.assert_array_equal(read_image(tmp_path / "image.png", PIXELS.shape), PIXELS)


@pytest.mark.parametrize(
    ("keeps_aspect_ratio", "crop", "resized_size", "box"),
    [(False, 1.0, (8, 8), (0, 0, 8, 8)), (True, 0.8, (15, 10), (3, 1, 11, 9))],
)
def test_read_image_resizes_as_transformers_does(tmp_path, keeps_aspect_ratio, crop, resized_size, box):
    image = Image.fromarray(PIXELS)
    image.save(tmp_path / "image.png")
    resample = Image.Resampling.BILINEAR
    method = ResizeMethod.from_transformers(resample=resample, keeps_aspect_ratio=keeps_aspect_ratio)
    actual = read_image(tmp_path / "image.png", (8, 8, 3), crop, resize_method=method)
    np.testing.assert_array_equal(actual, image.resize(resized_size, resample).crop(box))
