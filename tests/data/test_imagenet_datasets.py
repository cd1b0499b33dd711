import numpy as np
import pytest
from PIL import Image

from unmask.core.errors import DataError
from unmask.data.catalog import DatasetLoader


def create_split(directory, color):
    for number in range(1000):
        (directory / f"n{number:08d}").mkdir(parents=True)
    image = Image.new("L", (600, 256), color=0)
    image.paste(color, box=(150, 0, 450, 256))
    image.save(directory / "n00000924" / "a.JPEG")


@pytest.fixture
def loader(tmp_path):
    create_split(tmp_path / "val", color=200)
    return DatasetLoader({"name": "imagenet", "path": tmp_path / "val"}, tmp_path, download=False, crop=0.875)


def test_read_imagenet_labels_in_wordnet_order_and_crops_the_center(loader):
    dataset = loader.read("test")
    assert dataset.labels.tolist() == [924]
    assert dataset.class_names[924] == "n00000924"
    assert dataset.shape == (224, 224, 3)
    assert np.abs(dataset.to_array().astype(int) - 200).max() < 3


def test_read_imagenet_never_trains_on_the_validation_images(loader, tmp_path):
    with pytest.raises(DataError, match=r"train.n01440764"):
        loader.read("train")
    (tmp_path / "train").symlink_to(tmp_path / "val")
    with pytest.raises(DataError, match="same directory"):
        loader.read("train")
    (tmp_path / "train").unlink()
    create_split(tmp_path / "train", color=50)
    assert loader.read("train").to_array().max() < 55
