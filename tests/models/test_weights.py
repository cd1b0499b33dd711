import hashlib

import numpy as np
import pytest
from PIL import Image

from unmask.core.errors import ModelError
from unmask.models.weights import BUILTIN_WEIGHTS_DIRECTORY, Checkpoint

TRANSPOSED_KERNEL = np.arange(6, dtype=np.float32).reshape(2, 3).T


@pytest.fixture
def checkpoint(tmp_path):
    checkpoint = Checkpoint(tmp_path, "example")
    checkpoint.write({"kernel": TRANSPOSED_KERNEL}, {"seed": 3}, sample_image=np.zeros((2, 4), np.uint8))
    return checkpoint


def test_checkpoint_round_trips_arrays_and_model_card(checkpoint, tmp_path):
    np.testing.assert_array_equal(checkpoint.read()["kernel"], TRANSPOSED_KERNEL)
    assert checkpoint.read_model_card() == {
        "format_version": 1,
        "seed": 3,
        "picture": "example.png",
        "sha256": hashlib.sha256(checkpoint.path.read_bytes()).hexdigest(),
    }
    with Image.open(tmp_path / "example.png") as image:
        assert image.size == (4, 2)


def test_checkpoint_does_not_exist_without_model_card(checkpoint):
    assert checkpoint.exists()
    checkpoint.model_card_path.unlink()
    assert not checkpoint.exists()


def test_checkpoint_rejects_modified_weight_file(checkpoint):
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ModelError, match="does not match"):
        checkpoint.read()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "corrupt"),
        ("{", "corrupt"),
        ("format_version: 1", "corrupt"),
        ("{format_version: one, sha256: a}", "corrupt"),
        ("{format_version: 2, sha256: a}", "newer"),
    ],
)
def test_checkpoint_rejects_invalid_model_card(checkpoint, content, message):
    checkpoint.model_card_path.write_text(content)
    with pytest.raises(ModelError, match=message):
        checkpoint.read()


def test_builtin_checkpoints_match_their_model_cards():
    paths = list(BUILTIN_WEIGHTS_DIRECTORY.glob("*.safetensors"))
    assert paths
    for path in paths:
        digest = Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, path.stem).compute_verified_sha256()
        assert digest == hashlib.sha256(path.read_bytes()).hexdigest()
