from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from unmask.core.errors import DataError
from unmask.data import image_format
from unmask.data.catalog import DatasetLoader
from unmask.data.image_folder import read_image_folder

EXIF_ROTATE_CLOCKWISE = 6


def save_image(path, size=(4, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path)


def test_read_image_folder_normalizes_modes_and_skips_metadata_files(tmp_path, cifar):
    pixels = cifar.pixels[0]
    image = Image.fromarray(pixels)
    directory = tmp_path / "cat"
    directory.mkdir()
    image.save(directory / "0.PNG")
    image.convert("CMYK").save(directory / "1.tiff")
    image.convert("RGBA").save(directory / "2.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    image.rotate(90).save(directory / "3.png", exif=exif)
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save(directory / "4.png")
    Image.new("RGBA", (32, 32)).save(directory / "5.png")
    for name in ("cat/._0.png", "cat/Thumbs.db", "README.txt", ".ipynb_checkpoints/0.png", "__MACOSX/0.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not an image")
    expected = [pixels] * 4 + [pixels[..., [0, 0, 0]], np.full_like(pixels, 255)]
    np.testing.assert_array_equal(read_image_folder(tmp_path).images.to_array(), expected)


def test_image_folder_gives_the_same_result_as_its_arrays(cli, tmp_path, digits):
    root = tmp_path / "set"
    for index, (pixels, label) in enumerate(zip(digits.pixels, digits.labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        mode = "RGB" if index % 3 else "L"
        suffix = "BMP" if index % 2 else "png"
        Image.fromarray(pixels[..., 0]).convert(mode).save(root / str(label) / f"{index}.{suffix}")
    assert "9 = 9" in cli("dataset=folder", f"dataset.path={root}", "attack=fgsm", "epsilon=0.1")
    cli("dataset=mnist", "attack=fgsm", "epsilon=0.1")
    summary = cli.read_summary()
    assert len(summary) == 2
    assert summary["robust_accuracy"].nunique() == summary["clean_accuracy"].nunique() == 1


@pytest.mark.parametrize(
    ("file_name", "expected_message"), [("1.png", "1.png cannot be read"), ("1.HEIC", "Convert them")]
)
def test_image_folder_reports_an_unreadable_file(cli, tmp_path, file_name, expected_message):
    save_image(tmp_path / "set" / "7" / "0.png")
    (tmp_path / "set" / "7" / file_name).write_text("not an image")
    assert expected_message in cli.expect_error("dataset=folder", f"dataset.path={tmp_path / 'set'}")


def test_read_image_folder_requires_a_size_for_images_of_different_sizes(tmp_path):
    save_image(tmp_path / "cat" / "0.png", size=(4, 4))
    save_image(tmp_path / "cat" / "1.png", size=(4, 6))
    with pytest.raises(DataError, match=r"Set dataset\.size"):
        read_image_folder(tmp_path)
    assert read_image_folder(tmp_path, size=3).images.to_array().shape == (2, 3, 3, 3)


def select_images(root, n=None, **model_settings):
    loader = DatasetLoader({"name": "folder", "path": root}, root, download=False, **model_settings)
    return loader.select(n=n, default_n="all", seed=0).images


def read_labels(root, names, *, size=(4, 4), **model_settings):
    """Create a directory for each of `names`, and return the label that each receives."""
    for name in names:
        save_image(root / name / "0.png", size)
    images = select_images(root, **model_settings)
    label_by_name = {
        Path(path).parent.name: label for path, label in zip(images.pixels.paths, images.labels, strict=True)
    }
    return [label_by_name[name] for name in names]


@pytest.mark.parametrize(
    ("names", "model_settings", "expected"),
    [
        (["10", "2"], {"class_count": 11}, [10, 2]),
        (["dog", "cat"], {"class_count": 2}, [1, 0]),
        (["train", "bus"], {"class_count": 2}, [1, 0]),
        (["class_0", "class_1"], {"class_count": 10}, [0, 1]),
        (["dog", "cat"], {"class_names": ["LABEL_0", "LABEL_1"], "class_count": 2}, [1, 0]),
        (["Tiger_Cat", "tench"], {"class_names": ["tench, Tinca tinca", "goldfish", "tiger cat"]}, [2, 0]),
        (["truck", "cat"], {"has_builtin_model": True, "size": (32, 32)}, [9, 3]),
    ],
)
def test_select_maps_class_directories_to_the_model(tmp_path, names, model_settings, expected):
    assert read_labels(tmp_path, names, **model_settings) == expected


@pytest.mark.parametrize(
    ("names", "model_settings", "expected_message"),
    [
        (
            ["digit_0", "digit_2"],
            {"class_count": 10},
            r"2 named classes \(digit_0, digit_2\), but the model has 10",
        ),
        (["n01440764", "n02102040"], {"class_count": 1000}, "n02102040.*classes.txt"),
        (["class_2", "class_10"], {}, "class_10 precedes class_2"),
        (["plane", "bird"], {"class_names": ["airplane", "bird"]}, "not among the model's.*: plane"),
        (["crane"], {"class_names": ["crane", "crane"], "class_count": 2}, "1 named classes"),
        (["train/0", "train/1", "val/0"], {}, r"splits val and train.*dataset\.path=\S*val"),
        (["Test/cat"], {}, "splits Test"),
        (["20240101120000"], {}, "not a class index"),
    ],
)
def test_select_rejects_ambiguous_class_directories(tmp_path, names, model_settings, expected_message):
    with pytest.raises(DataError, match=expected_message):
        read_labels(tmp_path, names, **model_settings)


@pytest.mark.parametrize(
    ("names", "lines", "expected"),
    [
        (["class_10", "class_2"], [f"class_{index}" for index in range(11)], [10, 2]),
        (["n01484850", "n01440764"], ["n01440764 tench", "n01443537 goldfish", "n01484850 shark"], [2, 0]),
        (["1", "2"], ["1", "2"], [0, 1]),
        (["1"], ["cat", "dog"], [1]),
    ],
)
def test_select_takes_labels_from_the_class_list(tmp_path, names, lines, expected):
    (tmp_path / "classes.txt").write_text("\r\n".join([*lines, ""]), encoding="utf-8-sig", newline="")
    assert read_labels(tmp_path, names, class_count=1000) == expected
    assert select_images(tmp_path).class_names == tuple(lines)


def test_select_names_a_directory_that_the_class_list_lacks(tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    with pytest.raises(DataError, match="does not for: bird"):
        read_labels(tmp_path, ["bird", "cat"])


def test_check_class_count_applies_to_a_subset_of_inferred_labels(tmp_path):
    read_labels(tmp_path, ["bird", "cat", "dog"])
    images = select_images(tmp_path, n=1)
    assert images.min_class_count == 3
    images.check_class_count(3)
    with pytest.raises(DataError, match="bird, cat, dog"):
        images.check_class_count(10)


def test_select_rejects_an_empty_directory_that_would_shift_labels(tmp_path):
    (tmp_path / "bird").mkdir()
    with pytest.raises(DataError, match="bird contains no image"):
        read_labels(tmp_path, ["cat"])


def test_select_ignores_an_unrelated_table_beside_class_directories(tmp_path):
    (tmp_path / "labels.csv").write_text("id,label\n0,cat\n1,dog\n")
    assert read_labels(tmp_path, ["dog", "cat"]) == [1, 0]


def test_select_opens_only_a_sample_of_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(image_format, "SAMPLE_FILE_COUNT", 4)
    for index in range(40):
        save_image(tmp_path / "0" / f"{index}.png")
    opened_paths = []
    open_image = Image.open

    def record_open(path, **options):
        opened_paths.append(path)
        return open_image(path, **options)

    monkeypatch.setattr(Image, "open", record_open)
    select_images(tmp_path, n=3).to_array()
    assert len(opened_paths) == 4 + 3


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [(Image.new("L", (5, 4)), "dataset.size"), (Image.new("RGB", (4, 4), "red"), "dataset.channels")],
)
def test_to_array_rejects_a_file_that_differs_from_the_sample(tmp_path, monkeypatch, image, expected_message):
    monkeypatch.setattr(image_format, "SAMPLE_FILE_COUNT", 1)
    (tmp_path / "0").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "0" / "a.png")
    image.save(tmp_path / "0" / "b.png")
    images = select_images(tmp_path)
    with pytest.raises(DataError, match=f"b.png.*{expected_message}"):
        images.to_array()
