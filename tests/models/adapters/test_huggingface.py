import json

import pytest
from PIL import Image

from unmask.core.errors import ModelError
from unmask.models.adapters.huggingface import parse_geometry, read_model_description


@pytest.mark.parametrize(
    ("processor_type", "settings", "expected"),
    [
        ("ViTFeatureExtractor", {"size": 224}, (224, 224, False)),
        ("ConvNextFeatureExtractor", {"size": 224, "crop_pct": 0.875}, (224, 256, True)),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}, (384, 384, False)),
        ("DeiTFeatureExtractor", {"size": 256, "crop_size": 224}, (224, 256, False)),
        ("BeitFeatureExtractor", {"size": 256, "crop_size": 224, "do_center_crop": False}, (256, 256, False)),
        ("BitImageProcessor", {"size": {"shortest_edge": 256}, "crop_size": [224, 224]}, (224, 256, True)),
        ("LevitFeatureExtractor", {"size": 224}, (224, 256, True)),
    ],
)
def test_parse_geometry_follows_processor(processor_type, settings, expected):
    geometry = parse_geometry({"image_processor_type": processor_type, **settings}, "mine")
    assert (geometry.size, geometry.resized_size, geometry.preserves_aspect_ratio) == expected


@pytest.mark.parametrize("size", [None, {"height": 8, "width": 4}, "large"])
def test_parse_geometry_rejects_size_that_is_not_square(size):
    with pytest.raises(ModelError, match="only square"):
        parse_geometry({"size": size}, "mine")


@pytest.fixture
def model_directory(tmp_path):
    class_names = {str(index): f"class {index}" for index in range(12)}
    (tmp_path / "config.json").write_text(json.dumps({"id2label": class_names}, sort_keys=True))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 16, "resample": 3}))
    (tmp_path / "model.safetensors").touch()
    return tmp_path


def test_read_model_description_orders_class_names_by_index(model_directory):
    description = read_model_description(str(model_directory), download=False)
    assert description.class_names == tuple(f"class {index}" for index in range(12))
    assert description.geometry.resample == Image.Resampling.BICUBIC
    assert set(description.files) == set(model_directory.iterdir())


def test_read_model_description_rejects_pickled_weights(model_directory):
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(ModelError, match="Pickled weights are never loaded"):
        read_model_description(str(model_directory), download=False)


def test_read_model_description_rejects_corrupt_json(model_directory):
    (model_directory / "config.json").write_text("{")
    with pytest.raises(ModelError, match=r"config\.json cannot be read"):
        read_model_description(str(model_directory), download=False)


def test_read_model_description_rejects_uncached_repository_without_download():
    with pytest.raises(ModelError, match="download=false"):
        read_model_description("missing/model", download=False)
