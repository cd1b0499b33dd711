import numpy as np


def test_dataset_subset_keeps_the_source_indices(digits):
    subset = digits[np.array([7, 3, 11])][1:]
    assert subset.index.tolist() == [3, 11]
    np.testing.assert_array_equal(subset.labels, digits.labels[[3, 11]])


def test_dataset_hash_matches_the_hash_in_stored_runs(digits):
    assert digits.compute_sha256() == "f0afb7acad9cc985aa030b7f4b78da7bf634ba24db3b4e27095c61c5a9d2412b"
