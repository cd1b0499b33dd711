"""Each defense validates its arguments at construction."""

import re
from functools import partial

import numpy as np
import pytest

from unmask import defenses
from unmask.core.errors import ConfigError, ModelError

PATCH_WEIGHTS = {"patches": np.zeros((4, 5, 5, 3), np.uint8)}


@pytest.mark.parametrize(
    ("create_defense", "name", "value"),
    [
        (defenses.BitDepthReduction, "bits", 0),
        (defenses.BitDepthReduction, "bits", 9),
        (defenses.JpegCompression, "quality", 0),
        (defenses.JpegCompression, "quality", 101),
        (defenses.CropEnsemble, "passes", 0),
        (defenses.StochasticActivationPruning, "passes", 0),
        (defenses.TotalVariationMinimization, "weight", 0),
        (defenses.TotalVariationMinimization, "keep", 0),
        (defenses.TotalVariationMinimization, "keep", 1.5),
        (defenses.Randomization, "pad_value", 1.5),
        (defenses.RandomRotation, "degrees", -1),
        (defenses.RandomRotation, "degrees", float("nan")),
        (partial(defenses.Quilting, PATCH_WEIGHTS), "neighbours", 0),
        (partial(defenses.Quilting, PATCH_WEIGHTS), "neighbours", 5),
        (partial(defenses.PixelDefend, {}), "radius", 256),
        (partial(defenses.DefenseGAN, {}), "restarts", 0),
        (partial(defenses.DefenseGAN, {}), "steps", 0),
    ],
)
def test_defense_error_names_setting_and_value(create_defense, name, value):
    with pytest.raises(ConfigError, match=re.escape(f"defense.{name}={value} must")):
        create_defense(**{name: value})


def test_sap_suggests_nearest_sampling_mode():
    with pytest.raises(ConfigError, match="authors"):
        defenses.StochasticActivationPruning(sampling="author")


def test_lid_detector_names_missing_array():
    with pytest.raises(ModelError, match="'coefficients'"):
        defenses.LidDetector({"references": np.zeros(1)})


@pytest.mark.parametrize("name", defenses.__all__)
def test_builtin_defense_is_trusted_and_cites_its_paper(name):
    defense_type = getattr(defenses, name)
    assert vars(defense_type)["is_trusted"]
    assert "https://" in defense_type.__doc__.partition("References:")[2]
