import numpy as np
import pytest
from PIL import Image
from scipy import stats

from support.records import create_record
from unmask.core.errors import DataError
from unmask.data.arrays import create_dataset
from unmask.data.catalog import DatasetLoader
from unmask.harness.evaluation.comparison import compare_records, compute_difference_interval
from unmask.harness.evaluation.image_checksums import compute_image_checksums
from unmask.harness.storage.records import EvaluationRecord


def create_pair(*, both, first_only, second_only, neither):
    counts = [both, first_only, second_only, neither]
    return create_record(np.repeat([1, 1, 0, 0], counts)), create_record(np.repeat([1, 0, 1, 0], counts))


@pytest.mark.parametrize(
    ("first_only", "second_only"), [(1, 0), (7, 1), (3, 12), (5, 5), (0, 40), (2600, 2400)]
)
def test_compare_records_matches_exact_binomial_test(first_only, second_only):
    comparison = compare_records(
        *create_pair(both=20, first_only=first_only, second_only=second_only, neither=9)
    )
    assert comparison.p_value == pytest.approx(stats.binomtest(first_only, first_only + second_only).pvalue)
    assert (comparison.first_only, comparison.second_only) == (first_only, second_only)
    assert comparison.difference == pytest.approx(
        (first_only - second_only) / (29 + first_only + second_only)
    )
    assert comparison.difference_low <= comparison.difference <= comparison.difference_high


def test_compare_records_finds_no_difference_between_equal_runs():
    comparison = compare_records(*create_pair(both=5, first_only=0, second_only=0, neither=5))
    assert comparison.p_value == 1
    assert comparison.difference_low == -comparison.difference_high < 0
    assert "Difference: +0.0 percentage points" in str(comparison)


@pytest.mark.parametrize("second_sample_count", [1, 10])
def test_compare_records_matches_permutation_test_for_stochastic_defense(second_sample_count):
    rng = np.random.default_rng(0)
    first = rng.random((12, 10)) < 0.7
    second = rng.random((12, second_sample_count)) < 0.5
    differences = first.sum(axis=1) - second.sum(axis=1) * 10 // second_sample_count
    expected = stats.permutation_test((differences,), np.sum, permutation_type="samples", n_resamples=np.inf)
    comparison = compare_records(create_record(first), create_record(second))
    assert comparison.p_value == pytest.approx(expected.pvalue)
    assert comparison.difference == pytest.approx(first.mean() - second.mean())


@pytest.mark.parametrize(("image_count", "probabilities"), [(20, [0.02, 0.78, 0.2]), (200, [0.1, 0.6, 0.3])])
def test_compute_difference_interval_covers_true_difference(image_count, probabilities):
    samples = np.random.default_rng(0).choice([-1, 0, 1], size=(2000, image_count), p=probabilities)
    bounds = np.array([compute_difference_interval(sample) for sample in samples])
    true_difference = probabilities[2] - probabilities[0]
    assert 0.935 < ((bounds[:, 0] <= true_difference) & (true_difference <= bounds[:, 1])).mean() < 0.985


def test_compare_records_pairs_images_by_index():
    record = create_record([1, 1, 0, 0], labels=[0, 1, 2, 3])
    reversed_arrays = {name: array[::-1] for name, array in record.arrays.items()}
    comparison = compare_records(record, EvaluationRecord(reversed_arrays, {}, record.metadata))
    assert comparison.first_only == comparison.second_only == 0


@pytest.mark.parametrize(
    ("second", "expected_message"),
    [
        (create_record([1, 0, 0]), "indices"),
        (create_record([1, 0], start=1), "indices"),
        (create_record([1, 0], labels=[0, 1]), "labels"),
        (create_record([1, 0], is_unverified=[1, 0]), "second run has no robust accuracy"),
    ],
)
def test_compare_records_rejects_incomparable_run(second, expected_message):
    with pytest.raises(DataError, match=expected_message):
        compare_records(create_record([1, 1]), second)


def test_compare_records_rejects_other_pixels_but_not_other_dtype(digits):
    def create_record_of(images):
        record = create_record(np.ones(len(images)))
        record.arrays["image_crc32"] = compute_image_checksums(create_dataset(images, digits.labels))
        return record

    record = create_record_of(digits.pixels)
    assert compare_records(record, create_record_of(digits.to_float32())).n == len(digits)
    with pytest.raises(DataError, match="pixels"):
        compare_records(record, create_record_of(255 - digits.pixels))


def test_compute_image_checksums_identifies_files_at_any_input_size(tmp_path, digits):
    for label in range(2):
        (tmp_path / str(label)).mkdir()
        Image.fromarray(digits.pixels[label, ..., 0]).save(tmp_path / str(label) / "image.png")
    loaders = [
        DatasetLoader(
            {"name": "folder", "path": tmp_path, "channels": 1}, tmp_path, download=False, size=size
        )
        for size in (14, 28)
    ]
    first, second = (compute_image_checksums(loader.read("test")).tolist() for loader in loaders)
    assert first == second
    assert first[0] != first[1]
