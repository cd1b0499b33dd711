from types import SimpleNamespace

import numpy as np
import pytest

from unmask.core.backend.active import to_arrays
from unmask.core.errors import ModelError
from unmask.models.adapters.outputs import extract_logits

LOGITS = np.float64([[1, 2]])
FEATURES = np.zeros((1, 3))


@pytest.mark.parametrize(
    "outputs",
    [
        LOGITS,
        (LOGITS, FEATURES),
        {"scores": LOGITS},
        {"features": FEATURES, "logits": LOGITS},
        SimpleNamespace(features=FEATURES, logits=LOGITS),
    ],
    ids=["tensor", "tuple", "single entry", "named entry", "attribute"],
)
def test_extract_logits_selects_class_scores(outputs):
    logits = to_arrays(extract_logits(outputs))
    assert logits.dtype == np.float32
    np.testing.assert_array_equal(logits, LOGITS)


def test_extract_logits_rejects_ambiguous_mapping():
    with pytest.raises(ModelError, match="features, scores"):
        extract_logits({"features": FEATURES, "scores": LOGITS})
