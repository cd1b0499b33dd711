import io
import zipfile

import numpy as np
import pytest

from support.models import LinearClassifier
from unmask import Threat, UnmaskError, evaluate
from unmask.core.errors import DataError
from unmask.data.arrays import create_dataset, read_npz

X = np.random.default_rng(0).uniform(0.3, 0.7, (40, 6, 6, 3)).astype(np.float32)
LABELS = np.arange(40) % 5


@pytest.mark.parametrize("dataset_name", ["cifar", "digits"])
def test_create_dataset_accepts_common_layouts_and_dtypes(dataset_name, request):
    dataset = request.getfixturevalue(dataset_name)
    x = dataset.pixels
    y = dataset.labels
    for images in (x / 255, x.astype(np.int64), x.transpose(0, 3, 1, 2), x.squeeze(), np.asfortranarray(x)):
        np.testing.assert_allclose(create_dataset(images, y).to_float32(), x / 255, atol=1e-7)
    for labels in (y[:, None], np.eye(10)[y], y.astype(float), y.tolist()):
        np.testing.assert_array_equal(create_dataset(x, labels).labels, y)


def test_create_dataset_reads_binary_integers_as_black_and_white():
    np.testing.assert_array_equal(create_dataset((X > 0.5).astype(np.uint8), LABELS).to_float32(), X > 0.5)


@pytest.mark.parametrize(
    ("images", "labels", "expected_message"),
    [
        (X * 255, LABELS, "divide by 255"),
        ((X * 1000).astype(int), LABELS, r"integers must be in \[0, 255\]"),
        (X - 0.5, LABELS, "normalized"),
        (X * np.nan, LABELS, "NaN"),
        (X.reshape(40, -1), LABELS, r"\(N, H, W, C\)"),
        (X, LABELS[:-1], "40 images"),
        (X, LABELS.astype(str), "class indices"),
        (X, LABELS - 1, "index 0 is -1"),
        (X, LABELS / 2, "index 1 is 0.5"),
        (X, np.full((40, 5), 0.2), "not one-hot"),
        (np.zeros((1, 4, 2049, 3)), [0], "limit is 2048"),
    ],
)
def test_create_dataset_names_the_invalid_input(images, labels, expected_message):
    with pytest.raises(DataError, match=expected_message):
        create_dataset(images, labels)


@pytest.mark.parametrize(
    ("images", "labels", "expected_message"),
    [(X * 255, LABELS, "divide by 255"), (X, LABELS + 1, "subtract 1")],
)
def test_evaluate_validates_its_arrays(images, labels, expected_message):
    with pytest.raises(UnmaskError, match=expected_message):
        evaluate(LinearClassifier(), images, labels, Threat("linf", 0.008))


def test_read_npz_rejects_pickled_objects(cli, tmp_path):
    np.savez(tmp_path / "set.npz", x=np.array([{}, {}]), y=[0, 1])
    message = cli.expect_error("dataset=npz", f"dataset.path={tmp_path / 'set.npz'}")
    assert "Python objects" in message
    assert "cannot be read as an .npz" not in message


def test_read_npz_lists_unexpected_array_names(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=X, y_test=LABELS)
    with pytest.raises(DataError, match="contains: x_train, y_test"):
        read_npz(tmp_path / "set.npz")


@pytest.mark.parametrize(
    "names",
    [
        ("X", "Y"),
        ("images", "labels"),
        ("x_test", "y_test"),
        ("test_images", "test_labels"),
        ("data", "targets"),
        ("X_val", "y_val"),
    ],
)
def test_read_npz_finds_the_test_arrays_by_their_conventional_names(tmp_path, names):
    arrays = dict(zip(names, (X, LABELS), strict=True))
    np.savez(tmp_path / "set.npz", x_train=1 - X, y_train=4 - LABELS, classes=list("abcde"), **arrays)
    dataset = read_npz(tmp_path / "set.npz")
    np.testing.assert_array_equal(dataset.pixels, X)
    np.testing.assert_array_equal(dataset.labels, LABELS)
    assert dataset.class_names == tuple("abcde")


def test_read_npz_reads_two_positional_arrays(tmp_path):
    np.savez(tmp_path / "set.npz", X, LABELS)
    np.testing.assert_array_equal(read_npz(tmp_path / "set.npz").labels, LABELS)


@pytest.mark.parametrize(
    ("shape", "expected_message"),
    [
        ((10**6, 224, 224, 3), "limits are 8 GiB"),
        ((100, 3, 4096, 4096), "limit is 2048"),
        ((10**6, 3072), "Expected a non-empty"),
    ],
)
def test_read_npz_checks_the_shape_in_the_header_before_reading(tmp_path, shape, expected_message):
    header = io.BytesIO()
    description = {"descr": "u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", b"")
    with pytest.raises(DataError, match=expected_message):
        read_npz(tmp_path / "set.npz")


def test_read_npz_reports_a_corrupt_file(tmp_path):
    (tmp_path / "set.npz").write_text("not an archive")
    with pytest.raises(DataError, match=r"cannot be read as an \.npz"):
        read_npz(tmp_path / "set.npz")
