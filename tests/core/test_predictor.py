import numpy as np

from support.models import LinearClassifier, TrustedGaussianNoise
from unmask.core.predictor import Predictor


def test_predictor_cache_returns_the_uncached_outputs():
    model = LinearClassifier()
    cached = Predictor(TrustedGaussianNoise(0.1).wrap(model))
    uncached = Predictor(TrustedGaussianNoise(0.1).wrap(model))
    x, _ = model.sample_examples(4)
    keys = np.arange(4, dtype=np.int32)
    queries = [(x, keys, range(2)), (x / 2, keys, range(2)), (x, keys + 1, range(2)), (x, keys, range(2, 4))]
    for images, image_keys, samples in 2 * queries:
        uncached.clear_cache()
        actual, expected = (
            predictor.predict(images, image_keys, samples=samples, batch_size=8).logits
            for predictor in (cached, uncached)
        )
        np.testing.assert_array_equal(actual, expected)
    assert uncached.forward_pass_count == 2 * cached.forward_pass_count == 64


def test_predictor_cache_evicts_the_least_recently_used_query(monkeypatch):
    class_count = 1000
    image_count = 10
    monkeypatch.setattr("unmask.core.predictor.MAX_CACHE_BYTES", 2.5 * image_count * class_count * 4)
    model = LinearClassifier(class_count)
    predictor = Predictor(model)
    keys = np.zeros(image_count, np.int32)
    computed_counts = []
    for seed in (0, 1, 0, 2, 0, 1):
        x, _ = model.sample_examples(image_count, seed)
        predictor.predict(x, keys, samples=range(1), batch_size=16)
        computed_counts.append(predictor.forward_pass_count // image_count)
    assert computed_counts == [1, 2, 2, 3, 3, 4]
