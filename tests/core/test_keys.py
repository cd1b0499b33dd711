import numpy as np
import pytest
from scipy import stats

from unmask.core import keys as prng
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.keys import KeyStream, derive_image_keys


def test_uniform_is_uniform_and_independent():
    keys = to_tensors(derive_image_keys(0, np.arange(300), "test"))
    first, second = (to_arrays(prng.uniform(prng.fold_in(keys, step), (2000,))) for step in (0, 1))
    assert 0 < first.min() < first.max() < 1
    assert stats.kstest(first.ravel(), "uniform").pvalue > 1e-3
    image_correlations = np.corrcoef(np.vstack([first, second]))[np.triu_indices(600, 1)]
    position_correlations = np.corrcoef(first[:, :300].T)[np.triu_indices(300, 1)]
    assert image_correlations.std() == pytest.approx(2000**-0.5, rel=0.1)
    assert position_correlations.std() == pytest.approx(300**-0.5, rel=0.1)


def test_derive_image_keys_depends_on_seed_index_and_stream_only():
    indices = np.arange(5)
    keys = derive_image_keys(0, indices, KeyStream.SCORING)
    assert keys[3] == derive_image_keys(0, np.array([3]), KeyStream.SCORING)[0]
    other_seed = derive_image_keys(1, indices, KeyStream.SCORING)
    other_stream = derive_image_keys(0, indices, KeyStream.SELECTION)
    assert len({*keys, *other_seed, *other_stream}) == 15
