import h5py
import numpy as np
import pytest

from support.records import create_record
from unmask.core.errors import UnmaskError
from unmask.harness.storage.records import (
    CorruptResultError,
    EvaluationRecord,
    concatenate_records,
    is_intact,
    read_predictions,
    read_record,
    write_records,
)

X_ADV = np.random.default_rng(0).random((250, 16, 16, 1), np.float32)
SHARDS = [
    EvaluationRecord(
        {"index": np.arange(250)[rows], "x_adv": X_ADV[rows]}, {"seconds": seconds}, {"classes": 3}
    )
    for rows, seconds in [(slice(0, 200), 2), (slice(200, 250), 5)]
]


@pytest.fixture
def path(tmp_path):
    write_records(tmp_path / "results.h5", SHARDS, row_count=250, extra_metadata={"finished": 1})
    return tmp_path / "results.h5"


def test_write_records_concatenates_as_in_memory(path):
    for record in (read_record(path), concatenate_records(SHARDS)):
        np.testing.assert_array_equal(record.arrays["x_adv"], X_ADV)
        np.testing.assert_array_equal(record.arrays["index"], np.arange(250))
        assert record.totals == {"seconds": 7}
    assert read_record(path).metadata == {"classes": 3, "finished": 1}
    assert list(read_predictions(path).arrays) == ["index"]


def test_write_records_keeps_attribute_names_of_format_1(path):
    with h5py.File(path) as file:
        assert set(file.attrs) == {"format_version", "totals", "facts"}


def test_is_intact_detects_flipped_bit_in_last_image(path):
    assert is_intact(path)
    content = bytearray(path.read_bytes())
    content[content.index(X_ADV[-1].tobytes())] ^= 1
    path.write_bytes(content)
    assert not is_intact(path)


def test_read_record_reports_truncated_file(path):
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CorruptResultError, match="corrupt"):
        read_record(path)


def test_is_intact_does_not_treat_newer_format_as_corrupt(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(UnmaskError, match="format_version=2"):
        is_intact(path)


# With 10 classes and 100 images, the standard error of guessing is 3%, so the threshold is 17.5%.
@pytest.mark.parametrize(
    ("image_count", "correct_count", "warning_count"), [(100, 17, 1), (100, 18, 0), (19, 0, 0)]
)
def test_get_warnings_reports_accuracy_of_random_guessing(image_count, correct_count, warning_count):
    predictions = (np.arange(image_count) >= correct_count).astype(int)[:, None]
    arrays = {
        "label": np.zeros(image_count),
        "target": np.full(image_count, -1),
        "clean_pred": predictions,
        "adv_pred": predictions,
    }
    assert (
        len(EvaluationRecord(arrays, {}, {"detects": False, "classes": 10}).get_warnings()) == warning_count
    )


@pytest.mark.parametrize(
    ("is_unverified", "expected_status"),
    [(None, "unchecked"), ([0, 0, 0], "conclusive"), ([0, 0, 1], "conclusive"), ([0, 1, 0], "inconclusive")],
)
def test_get_status_is_inconclusive_only_if_unverified_image_is_robust(is_unverified, expected_status):
    record = create_record([[1, 1], [0, 1], [0, 0]], is_unverified=is_unverified, reason="Add a surrogate.")
    metrics = record.compute_metrics()
    is_inconclusive = expected_status == "inconclusive"
    assert metrics["status"] == expected_status
    assert metrics["upper_bound"] == 0.5
    for name in ("robust_accuracy", "robust_low", "robust_high", "robust_any_draw"):
        assert np.isnan(metrics[name]) == is_inconclusive
    assert ["Add a surrogate." in warning for warning in record.get_warnings()] == [True] * is_inconclusive


def test_get_inconclusive_reason_comes_from_any_shard(tmp_path):
    shards = [
        create_record([0, 0], is_unverified=[0, 0]),
        create_record([1, 0], is_unverified=[1, 0], start=2, reason="Add a surrogate."),
        create_record([0], is_unverified=[0], start=4),
    ]
    write_records(tmp_path / "results.h5", shards, row_count=5)
    for record in (read_record(tmp_path / "results.h5"), concatenate_records(shards)):
        assert "1 of 5 images" in record.get_inconclusive_reason()
        assert "20.0%" in record.get_inconclusive_reason()
        assert record.get_inconclusive_reason().endswith("Add a surrogate.")


def test_write_records_stores_names_of_many_classes(tmp_path):
    class_names = [f"classe numéro {index}" for index in range(21_843)]
    write_records(tmp_path / "results.h5", [create_record([1], class_names=class_names)], row_count=1)
    assert read_record(tmp_path / "results.h5").get_class_name(21_842) == "classe numéro 21842"


def test_compute_class_accuracy_groups_by_label():
    record = create_record([1, 0, 1, 1, 0, 0], labels=[1, 1, 1, 1, 3, 3], class_names=["cat", "dog"])
    record.arrays["clean_pred"][5] = 0
    table = record.compute_class_accuracy()
    assert table[["label", "name", "n", "clean_accuracy", "robust_accuracy"]].to_numpy().tolist() == [
        [1, "dog", 4, 1.0, 0.75],
        [3, "3", 2, 0.5, 0.0],
    ]


def test_compute_class_accuracy_reports_only_upper_bounds_for_inconclusive_run():
    table = create_record([1, 1, 0], labels=[0, 1, 1], is_unverified=[1, 0, 0]).compute_class_accuracy()
    assert table["robust_accuracy"].isna().all()
    assert table["upper_bound"].tolist() == [1, 0.5]
