from dataclasses import fields

import numpy as np
import pytest
from keras import ops

from support.models import LinearClassifier
from unmask import UnmaskError
from unmask.core.classifier import Prediction
from unmask.core.properties import ModelProperties
from unmask.core.property_inference import infer_properties

PERMISSIVE = ModelProperties(accepts_any_size=True)
USER_CODE = ModelProperties(uses_explicit_keys=False, runs_user_tensor_code=True)


@pytest.mark.parametrize("name", [field.name for field in fields(ModelProperties)])
def test_compose_keeps_each_restriction_from_either_side(name):
    default = getattr(PERMISSIVE, name)
    value = not default if isinstance(default, bool) else default + 1
    restricted = ModelProperties(**vars(PERMISSIVE) | {name: value})
    assert restricted.compose(PERMISSIVE) == PERMISSIVE.compose(restricted) == restricted


class UserClassifier(LinearClassifier):
    properties = USER_CODE

    def __init__(self, transform_logits):
        super().__init__()
        self.transform_logits = transform_logits

    def predict(self, x, keys, options):
        return Prediction(self.transform_logits(super().predict(x, keys, options).logits))


def test_infer_properties_detects_randomness_without_modifying_the_classifier():
    rng = np.random.default_rng(0)
    classifier = UserClassifier(lambda logits: logits + rng.normal())
    properties = infer_properties(classifier, classifier.sample_examples(8)[0])
    assert (properties.is_stochastic, properties.is_traceable) == (True, False)
    assert classifier.properties == USER_CODE


def test_infer_properties_detects_a_random_generator_that_changes_no_output():
    classifier = UserClassifier(lambda logits: logits + 0 * np.random.normal())
    assert infer_properties(classifier, classifier.sample_examples(8)[0]).is_stochastic


def test_infer_properties_keeps_deterministic_code_traceable():
    classifier = UserClassifier(ops.tanh)
    assert infer_properties(classifier, classifier.sample_examples(8)[0]) == USER_CODE


def test_infer_properties_rejects_dependence_on_the_batch():
    classifier = UserClassifier(lambda logits: logits - ops.mean(logits, axis=0))
    with pytest.raises(UnmaskError, match="training=False"):
        infer_properties(classifier, classifier.sample_examples(8)[0])
