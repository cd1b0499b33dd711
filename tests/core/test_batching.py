import numpy as np
import pytest

from support.models import LinearClassifier, load_builtin_classifier
from unmask.core.backend.active import backend
from unmask.core.backend.host_callback import call_numpy
from unmask.core.batching import BatchExecutor, get_default_batch_size
from unmask.core.predictor import Predictor
from unmask.core.properties import ModelProperties
from unmask.defenses import JpegCompression, StochasticActivationPruning


def test_map_batches_halves_an_oversized_batch_for_its_own_model_only(monkeypatch):
    monkeypatch.setattr(backend, "concurrent_batch_count", 1)
    monkeypatch.setattr(backend, "requires_static_shapes", False)
    sizes = []

    def double(x):
        sizes.append(len(x))
        if len(x) > 5:
            raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return 2 * x

    for _ in range(2):
        sizes.clear()
        doubled = BatchExecutor(LinearClassifier()).map_batches(double, np.arange(32), batch_size=16)
        np.testing.assert_array_equal(doubled, 2 * np.arange(32))
        assert sizes == [16, 8, *[4] * 8]


@pytest.mark.parametrize("row_count", [1, 2, 7, 8, 9, 33])
def test_map_batches_keeps_concurrent_batches_in_order(row_count):
    def double(x):
        assert len(x) <= 4
        return {"doubled": 2 * x}

    result = BatchExecutor(LinearClassifier()).map_batches(double, np.arange(row_count), batch_size=4)
    np.testing.assert_array_equal(result["doubled"], 2 * np.arange(row_count))


def test_map_batches_raises_the_callback_exception_once():
    def reject_negative(x):
        if (x < 0).any():
            raise LookupError("negative")
        return x

    executor = BatchExecutor(LinearClassifier().with_properties(ModelProperties(uses_host_callback=True)))
    function = executor.compile_function(lambda x: call_numpy(reject_negative, x))
    x = np.ones((6, 2), np.float32)
    with pytest.raises(LookupError, match="negative"):
        executor.map_batches(function, -x, batch_size=2)
    np.testing.assert_array_equal(executor.map_batches(function, x, batch_size=2), x)


@pytest.mark.parametrize(
    ("row_count", "passes_per_row", "expected_sizes"), [(1, 1, [2]), (2, 1, [2]), (3, 1, [2, 2]), (1, 2, [1])]
)
def test_map_batches_pads_to_the_minimum_batch_size(monkeypatch, row_count, passes_per_row, expected_sizes):
    monkeypatch.setattr(backend, "min_batch_size", 2)
    monkeypatch.setattr(backend, "concurrent_batch_count", 2)
    monkeypatch.setattr(backend, "requires_static_shapes", False)
    sizes = []

    def record_size(x):
        sizes.append(len(x))
        return x

    executor = BatchExecutor(LinearClassifier())
    result = executor.map_batches(
        record_size, np.arange(row_count), batch_size=8, passes_per_row=passes_per_row
    )
    np.testing.assert_array_equal(result, np.arange(row_count))
    assert sizes == expected_sizes


@pytest.mark.parametrize(
    ("free_bytes", "image_shape", "expected_size"),
    [
        (8 * 2**30, (32, 32, 3), 256),
        (80 * 2**30, (32, 32, 3), 1024),
        (80 * 2**30, (224, 224, 3), 64),
        (2**30, (224, 224, 3), 32),
        (None, (32, 32, 3), 1024),
    ],
)
def test_default_gpu_batch_size_follows_the_free_memory(monkeypatch, free_bytes, image_shape, expected_size):
    monkeypatch.setattr(backend, "get_device_name", lambda: "gpu")
    monkeypatch.setattr(backend, "get_free_memory", lambda: free_bytes)
    assert get_default_batch_size(image_shape) == expected_size


@pytest.mark.parametrize("defense", [StochasticActivationPruning(), JpegCompression()], ids=["sap", "jpeg"])
def test_map_batches_gives_the_same_outputs_with_concurrent_batches(monkeypatch, cifar, defense):
    """A pinned test process runs one batch at a time, so this covers hooks and callbacks in two threads."""
    classifier = defense.wrap(load_builtin_classifier())
    x = cifar.to_float32()[:16]
    keys = np.arange(len(x), dtype=np.int32)
    logits = []
    for batch_count in (1, 2):
        monkeypatch.setattr(backend, "concurrent_batch_count", batch_count)
        logits.append(Predictor(classifier).predict(x, keys, samples=range(2), batch_size=4).logits)
    np.testing.assert_allclose(*logits, atol=1e-4)
