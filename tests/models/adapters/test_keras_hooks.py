from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops

from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.classifier import ForwardOptions
from unmask.models.adapters import keras_hooks
from unmask.models.adapters.keras_hooks import (
    install_hooks,
    list_operations,
    use_bfloat16,
    use_sliced_pooling,
)

X = np.random.default_rng(0).random((2, 4, 4, 1), np.float32)


class NestedLayer(layers.Layer):
    """A plain layer with a sublayer, which `Model.layers` does not list."""

    def __init__(self):
        super().__init__(name="outer")
        self.sublayer = layers.LeakyReLU(name="inner")

    def call(self, x):
        return self.sublayer(x)


@pytest.fixture
def model():
    images = keras.Input(X.shape[1:])
    features = layers.Conv2D(3, kernel_size=1, activation="relu", name="conv")(images)
    features = layers.MaxPooling2D(name="pool")(features)
    features = ops.silu(NestedLayer()(features))
    logits = layers.Dense(2, name="dense")(layers.Flatten(name="flatten")(features))
    return keras.Model(images, logits, name="network")


def run_with_hook(model, hook):
    with install_hooks(list_operations(model), ForwardOptions(hook=hook)):
        return to_arrays(model(to_tensors(X)))


def record_hook_points(model):
    points = []

    def record(point, tensor):
        points.append(point)
        return tensor

    run_with_hook(model, record)
    return points


def get_patchable_state(model):
    return [
        (
            vars(operation).get("call"),
            getattr(operation, "activation", None),
            getattr(operation, "compute_dtype", None),
        )
        for operation in list_operations(model)
    ]


def test_install_hooks_visits_inputs_and_outputs_in_call_order(model):
    names = [point.name for point in record_hook_points(model)]
    assert names[:11] == [
        "input of network",
        "input of conv",
        "input of relu of conv",
        "relu of conv",
        "conv",
        "input of pool",
        "pool",
        "input of outer",
        "input of inner",
        "inner",
        "outer",
    ]
    assert names[-2:] == ["dense", "network"]


def test_install_hooks_identifies_activations_and_convolutions(model):
    points = record_hook_points(model)
    fused, nested, functional = (point.name for point in points if point.is_activation)
    assert (fused, nested) == ("relu of conv", "inner")
    assert functional.startswith("silu")
    assert [point.name for point in points if point.is_convolution] == ["conv"]


def test_install_hooks_replaces_tensor(model):
    def set_to_ones(point, tensor):
        return ops.ones_like(tensor) if point.name == "input of dense" else tensor

    kernel, bias = model.get_layer("dense").get_weights()
    np.testing.assert_allclose(run_with_hook(model, set_to_ones), [kernel.sum(axis=0) + bias] * 2, atol=1e-5)


def test_install_hooks_skips_integer_tensors():
    to_integers = layers.Lambda(lambda x: ops.cast(x, "int32"), name="to_integers")
    names = [point.name for point in record_hook_points(to_integers)]
    assert names == ["input of to_integers"]


@pytest.mark.parametrize(
    "patch",
    [partial(install_hooks, options=ForwardOptions(hook=lambda _, x: x)), use_bfloat16, use_sliced_pooling],
    ids=["hooks", "bfloat16", "pooling"],
)
def test_patch_is_reverted_after_exception(model, patch):
    original_state = get_patchable_state(model)
    with pytest.raises(KeyError), patch(list_operations(model)):
        assert get_patchable_state(model) != original_state
        raise KeyError
    assert get_patchable_state(model) == original_state


def test_use_bfloat16_changes_convolution_but_not_dense_layer_or_variables(model):
    with use_bfloat16(list_operations(model)):
        assert model.get_layer("conv").compute_dtype == "bfloat16"
        assert model.get_layer("dense").compute_dtype == "float32"
        assert {variable.dtype for variable in model.variables} == {"float32"}


def test_use_sliced_pooling_replaces_layer_and_composes_with_hooks(model, monkeypatch):
    monkeypatch.setattr(keras_hooks, "sliced_max_pool", lambda layer, x: 0 * x[:, ::2, ::2] + 7)
    outputs = {}

    def record(point, tensor):
        outputs[point.name] = tensor
        return tensor

    with use_sliced_pooling(list_operations(model)):
        run_with_hook(model, record)
    np.testing.assert_array_equal(to_arrays(outputs["pool"]), np.full((2, 2, 2, 3), 7))
