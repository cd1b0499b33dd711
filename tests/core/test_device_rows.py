import numpy as np
import pytest

from unmask.core.backend.active import backend, to_arrays
from unmask.core.device_rows import DeviceRows


@pytest.mark.parametrize("requires_static_shapes", [False, True])
def test_device_rows_follow_a_numpy_array(monkeypatch, requires_static_shapes):
    monkeypatch.setattr(backend, "requires_static_shapes", requires_static_shapes)
    rng = np.random.default_rng(0)
    expected = rng.random((9, 2), np.float32)
    rows = DeviceRows.upload(expected)
    for _ in range(6):
        indices = rng.permutation(9)[: rng.integers(1, 9)]
        new_values = rng.random((len(indices), 2), np.float32)
        rows = rows.replace_rows(indices, DeviceRows.upload(new_values))
        expected[indices] = new_values
        selection = rng.integers(9, size=5)
        np.testing.assert_array_equal(rows[selection].download(), expected[selection])
        padded = to_arrays(rows.gather(padded_size=12))
        assert padded.shape == (12, 2)
        np.testing.assert_array_equal(padded[:9], expected)


def test_gather_copies_nothing_if_the_rows_are_one_whole_batch():
    rows = DeviceRows.upload(np.ones((4, 2), np.float32))
    assert rows.gather(padded_size=4) is rows.batches[0]


def test_replace_rows_releases_unused_batches():
    old_rows, new_rows = (DeviceRows.upload(np.full((2, 1), value, np.float32)) for value in (0, 1))
    (batch,) = old_rows.replace_rows(np.arange(2), new_rows).batches
    assert batch is new_rows.batches[0]
