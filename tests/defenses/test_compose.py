import numpy as np
import pytest

from support.models import LinearClassifier, predict_logits
from unmask.core import keys as prng
from unmask.core.classifier import ClassifierWrapper, Prediction
from unmask.core.errors import ConfigError
from unmask.core.stage import list_stages
from unmask.defenses import BitDepthReduction, RandomRotation, ThermometerEncoding
from unmask.defenses.compose import apply_defenses

MODEL = LinearClassifier()
X, _ = MODEL.sample_examples(4)


class NoisyBitDepthReduction(BitDepthReduction):
    """Inherits `is_trusted` and `random = False`, but is stochastic."""

    def __call__(self, x, keys):
        return super().__call__(x, keys) + 0.1 * prng.uniform(keys, tuple(x.shape[1:]))


class NoisyLogitsClassifier(ClassifierWrapper):
    def predict(self, x, keys, options):
        return Prediction(self.inner.predict(x, keys, options).logits + prng.uniform(keys, (1,)))


class NoisyLogitsDefense:
    def wrap(self, classifier):
        return NoisyLogitsClassifier(classifier)


def test_apply_defenses_runs_first_defense_first_and_skips_none():
    defended = apply_defenses(MODEL, [lambda x: x / 2, None, lambda x: x + 0.25], X)
    np.testing.assert_allclose(predict_logits(defended, X), MODEL.compute_logits(X / 2 + 0.25), atol=1e-5)


def test_apply_defenses_trusts_builtin_defenses():
    defended = apply_defenses(MODEL, [BitDepthReduction(), RandomRotation()], X)
    assert [stage.name for stage in list_stages(defended)] == ["BitDepthReduction", "RandomRotation"]
    assert defended.properties.uses_explicit_keys
    assert defended.properties.is_stochastic
    assert defended.properties.is_traceable


@pytest.mark.parametrize("defense", [NoisyBitDepthReduction, NoisyLogitsDefense])
def test_apply_defenses_detects_undeclared_randomness(defense):
    properties = apply_defenses(MODEL, [defense], X).properties
    assert properties.is_stochastic
    assert not properties.uses_explicit_keys
    assert not properties.is_traceable
    assert MODEL.properties.uses_explicit_keys


def test_apply_defenses_keeps_stochastic_numpy_function_traceable():
    properties = apply_defenses(MODEL, [lambda x: x + 0.1 * np.random.random(x.shape)], X).properties
    assert properties.is_stochastic
    assert properties.is_traceable
    assert not properties.uses_explicit_keys


def test_apply_defenses_rejects_stage_after_encoding():
    with pytest.raises(ConfigError, match=r"ThermometerEncoding .* must be the last stage"):
        apply_defenses(MODEL, [ThermometerEncoding(), BitDepthReduction()], X)
