import random

import numpy as np
import pytest

from support.models import apply_stage
from unmask.core.errors import ConfigError, ModelError
from unmask.defenses import JpegCompression
from unmask.defenses.custom import NumpyStage, convert_to_defense, load_defense

X = np.random.default_rng(0).integers(256, size=(4, 5, 5, 1)) / np.float32(255)
X = X.astype(np.float32)


@pytest.mark.parametrize(
    "function",
    [lambda x: np.rint(255 * x).astype(np.uint8), lambda x: x.astype(np.float64), np.squeeze, list],
    ids=["uint8", "float64", "squeezed", "list"],
)
def test_numpy_stage_accepts_equivalent_outputs(function):
    np.testing.assert_allclose(apply_stage(NumpyStage(function), X), X, atol=1e-7)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: None, "None"), (lambda x: x[:, :3], "same shape"), (lambda x: x * np.nan, "NaN")],
)
def test_numpy_stage_rejects_invalid_output(function, message):
    with pytest.raises(ModelError, match=message):
        apply_stage(NumpyStage(function), X)


def test_numpy_stage_seeds_each_image_and_restores_global_generators():
    stage = NumpyStage(lambda x: x + np.random.random() + random.random())
    outputs = apply_stage(stage, X)
    # The first call also tests batch support, which runs the function without a seed.
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    assert len(np.unique((outputs - X)[:, 0, 0, 0].round(4))) == len(X)
    np.testing.assert_array_equal(apply_stage(stage, X[:2]), outputs[:2])
    np.testing.assert_equal(np.random.get_state(), numpy_state)
    assert random.getstate() == python_state


def test_convert_to_defense_instantiates_class():
    assert convert_to_defense(JpegCompression, X) == JpegCompression()


def test_convert_to_defense_rejects_non_callable():
    with pytest.raises(ConfigError, match="type int"):
        convert_to_defense(3, X)


def test_load_defense_wraps_function_from_file(tmp_path):
    (tmp_path / "inversion.py").write_text("def invert(x):\n    return 1 - x\n")
    stage = convert_to_defense(load_defense(f"{tmp_path / 'inversion.py'}:invert"), X)
    assert stage.name == "invert"
    np.testing.assert_array_equal(apply_stage(stage, X), 1 - X)


def test_load_defense_calls_function_without_arguments(tmp_path):
    (tmp_path / "factory.py").write_text("def build():\n    return lambda x: x + 1\n")
    assert load_defense(f"{tmp_path / 'factory.py'}:build")(1) == 2


@pytest.mark.parametrize("function", [lambda x: x[:1], lambda x: x.reshape(len(x), -1), lambda x: x[:, :0]])
def test_convert_to_defense_rejects_output_that_is_not_images(function):
    with pytest.raises(ModelError, match="one image for each"):
        convert_to_defense(function, X)
