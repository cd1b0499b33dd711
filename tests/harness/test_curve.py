"""`task=curve` and `compute_curve`: their files, their status and their verification."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

from support.models import LinearClassifier
from unmask import Threat, UnmaskError, compute_curve, verify
from unmask.core.errors import VerificationError
from unmask.harness.storage.run_directory import compute_checksums


def create_ordinal_classifier():
    """Its classes are consecutive intervals along one direction, so a path to a target crosses others."""
    model = LinearClassifier()
    positions = np.arange(-2, 3, dtype=np.float32)
    model.kernel = np.outer(model.kernel[:, 0], positions)
    model.bias = -np.square(positions) / 2
    return model


MODEL = create_ordinal_classifier()
IMAGES, LABELS = MODEL.sample_examples(12)


@pytest.fixture(scope="module")
def targeted_result():
    return compute_curve(MODEL, IMAGES, LABELS, Threat("l2", 1, targeted=True), effort=0.05)


@pytest.fixture(scope="module")
def saved_directory(targeted_result, tmp_path_factory):
    return targeted_result.save(tmp_path_factory.mktemp("curve"))


@pytest.mark.slow
def test_curve_task_writes_a_curve_that_verifies(cli):
    output = cli("task=curve", "dataset=mnist", "n=5", "epsilon=0.3", "attack.effort=0.05")
    directory = cli.get_run_directory()
    assert "median distance" in output
    with h5py.File(directory / "results.h5") as file:
        min_distance = file["min_distance"][:]
    curve = pd.read_csv(directory / "curve.csv").set_index("epsilon")["robust_accuracy"]
    assert (curve.index[0], curve.index[-1]) == (0, 0.3)
    assert list(curve.drop_duplicates()) == [1, 0.8, 0.6, 0.4, 0.2, 0]
    np.testing.assert_allclose(curve.drop_duplicates().index[1:], np.sort(min_distance))
    assert cli.read_summary().at[0, "median_distance"] == pytest.approx(np.median(min_distance))
    assert (directory / "curve.png").read_bytes().startswith(b"\x89PNG")
    cli("task=verify")


@pytest.mark.parametrize(
    ("override", "message"), [("attack=pgd", "always runs attack=auto"), ("epsilon=0", "epsilon above 0")]
)
def test_curve_task_rejects_invalid_settings(cli, override, message):
    assert message in cli.expect_error("task=curve", override)


def test_curve_result_rejects_a_radius_outside_the_curve(targeted_result):
    assert targeted_result.get_robust_accuracy(0) == 1
    assert targeted_result.get_robust_accuracy("255/255") == 0
    with pytest.raises(UnmaskError, match="outside the curve"):
        targeted_result.get_robust_accuracy(1.1)


def test_targeted_curve_counts_another_wrong_class_as_an_error(targeted_result):
    arrays = targeted_result.arrays
    crosses_other_class = np.abs(arrays["target"] - LABELS) > 1
    assert crosses_other_class.any()
    predictions = MODEL.compute_logits(arrays["intermediate_x"][crosses_other_class, 0]).argmax(axis=1)
    assert (np.abs(predictions - LABELS[crosses_other_class]) == 1).all()
    curve = targeted_result.curve
    assert (curve["robust_accuracy"] < 1 - curve["attack_success_rate"] - 0.01).any()


def test_saved_curve_verifies(saved_directory):
    assert verify(saved_directory, MODEL, IMAGES, LABELS) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("min_distance", "min_distance does not follow"),
        ("intermediate_distance", "curve.csv does not follow"),
        ("x_adv", "distances are not those"),
        ("intermediate_x", "distances are not those"),
    ],
)
def test_verify_detects_a_changed_curve_array(saved_directory, tmp_path, name, message):
    directory = shutil.copytree(saved_directory, tmp_path / "run")
    with h5py.File(directory / "results.h5", "r+") as file:
        file[name][:] = file[name][:] * 0.999
    (directory / "SHA256SUMS").write_text(compute_checksums(directory))
    with pytest.raises(VerificationError, match=message):
        verify(directory, MODEL, IMAGES, LABELS)


@pytest.mark.slow
def test_curve_without_a_gradient_is_inconclusive_although_every_image_has_an_example():
    def predict_labels(x):
        return np.eye(5, dtype=np.float32)[MODEL.compute_logits(np.asarray(x)).argmax(axis=1)]

    with pytest.warns(UserWarning, match="curve is only an upper bound"):
        result = compute_curve(predict_labels, IMAGES[:4], LABELS[:4], Threat("linf", 0.3), effort=0.01)
    assert result.upper_bound == 0
    assert result.status == "inconclusive"
    assert result.curve["robust_accuracy"].isna().all()
    assert np.isnan(result.median_distance)
    assert result.curve.at[0, "upper_bound"] == 1
