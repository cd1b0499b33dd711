import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

from support.models import LinearClassifier, predict_logits
from unmask.core.backend.active import to_arrays
from unmask.core.errors import ConfigError, ModelError
from unmask.models.adapters import model_files
from unmask.models.adapters.introspection import preserve_model_state
from unmask.models.adapters.model_files import load_user_model
from unmask.models.adapters.normalization import Normalization
from unmask.models.adapters.user_model import adapt_model

MODEL = LinearClassifier()
X, _ = MODEL.sample_examples(4)
LOGITS = MODEL.compute_logits(X)


@pytest.fixture(scope="module")
def archive_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.keras"
    MODEL.to_keras().save(path)
    return path.read_bytes()


@pytest.mark.parametrize("file_name", ["mine.keras", "MINE.KERAS", "mine.h5"])
def test_load_user_model_reads_archive_with_any_suffix(tmp_path, archive_bytes, file_name):
    (tmp_path / file_name).write_bytes(archive_bytes)
    model = load_user_model("keras", str(tmp_path / file_name))
    np.testing.assert_allclose(to_arrays(model(X)), LOGITS, atol=1e-5)


def test_load_user_model_rejects_archive_that_contains_code(tmp_path):
    MODEL.to_keras(layers.Lambda(lambda x: x)).save(tmp_path / "mine.keras")
    with pytest.raises(ModelError, match=r"safe mode.*file\.py:function"):
        load_user_model("keras", str(tmp_path / "mine.keras"))


def test_load_user_model_rejects_truncated_archive(tmp_path, archive_bytes):
    (tmp_path / "mine.keras").write_bytes(archive_bytes[:-100])
    with pytest.raises(ModelError, match="not a complete"):
        load_user_model("keras", str(tmp_path / "mine.keras"))


def test_load_user_model_rejects_archive_above_size_limit(tmp_path, archive_bytes, monkeypatch):
    monkeypatch.setattr(model_files, "MAX_ARRAY_BYTES", 100)
    (tmp_path / "mine.keras").write_bytes(archive_bytes)
    with pytest.raises(ModelError, match="decompresses to more than"):
        load_user_model("keras", str(tmp_path / "mine.keras"))


def test_load_user_model_rejects_pytorch_checkpoint(tmp_path):
    (tmp_path / "mine.pt").touch()
    with pytest.raises(ModelError, match="never unpickles"):
        load_user_model("torch", str(tmp_path / "mine.pt"))


@pytest.mark.parametrize("attribute", ["build", "instance"])
def test_load_user_model_accepts_factory_or_instance(tmp_path, attribute):
    source = "import keras\nbuild = lambda: keras.Sequential(name='mine')\ninstance = build()\n"
    (tmp_path / "network.py").write_text(source)
    assert load_user_model("keras", f"{tmp_path / 'network.py'}:{attribute}").name == "mine"


@pytest.mark.parametrize(
    ("input_shape", "create_layer", "pixel_max"),
    [
        ((6, 6, 3), lambda: layers.Rescaling(1 / 255), 255),
        ((3, 6, 6), lambda: layers.Permute((2, 3, 1)), 1),
        ((108,), lambda: layers.Reshape((6, 6, 3)), 1),
    ],
    ids=["uint8 scale", "channels first", "flat"],
)
def test_adapt_model_converts_input_format(input_shape, create_layer, pixel_max):
    model = keras.Sequential([keras.Input(input_shape), create_layer(), MODEL.to_keras()])
    classifier = adapt_model(model, X, normalization=Normalization(pixel_max=pixel_max))
    assert not classifier.properties.uses_explicit_keys
    np.testing.assert_allclose(predict_logits(classifier, X), LOGITS, atol=1e-5)


def test_adapt_model_takes_logarithm_of_probabilities():
    classifier = adapt_model(MODEL.to_keras(activation="softmax"), X)
    np.testing.assert_allclose(predict_logits(classifier, X), special.log_softmax(LOGITS, axis=1), atol=1e-5)


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_adapt_model_expands_single_output_to_two_classes(activation):
    model = LinearClassifier(1)
    logits = predict_logits(adapt_model(model.to_keras(activation=activation), X), X)
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], model.compute_logits(X)[:, 0], atol=1e-4)


def test_adapt_model_rejects_mismatched_input_shape():
    with pytest.raises(ModelError, match=r"\(6, 6, 3\).*\(5, 6, 3\)"):
        adapt_model(MODEL.to_keras(), X[:, :5])


def test_adapt_model_rejects_unsupported_type():
    with pytest.raises(ModelError, match="type dict"):
        adapt_model({}, X)


def test_preserve_model_state_restores_mode_and_device_of_each_submodule():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, device="meta"), torch.nn.BatchNorm1d(2).eval())
    with pytest.raises(KeyError), preserve_model_state(model):
        model.eval().to_empty(device="cpu")
        raise KeyError
    assert [module.training for module in model.modules()] == [True, True, False]
    assert [module.weight.device.type for module in model] == ["meta", "cpu"]


def test_load_user_model_does_not_call_function_of_images(tmp_path):
    (tmp_path / "network.py").write_text("def classify(x):\n    return x + 1\n")
    assert load_user_model("keras", f"{tmp_path / 'network.py'}:classify")(1) == 2


def compute_logits_from_channels_first(x):
    if x.shape[1] != 3:
        raise ValueError("Expected (N, 3, H, W).")
    return MODEL.compute_logits(x.transpose(0, 2, 3, 1))


def classify_with_squeeze(x):
    return ops.softmax(ops.squeeze(ops.matmul(ops.reshape(x - 0.5, (-1, 108)), MODEL.kernel)), axis=1)


FUNCTIONS = {
    "numpy": MODEL.compute_logits,
    "numpy channels first": compute_logits_from_channels_first,
    "numpy rows": lambda x: MODEL.compute_logits(x).tolist(),
    "numpy squeezed": lambda x: MODEL.compute_logits(x).squeeze(),
    "keras": lambda x: ops.matmul(ops.reshape(x - 0.5, (-1, 108)), MODEL.kernel),
    "keras squeezed": classify_with_squeeze,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_adapt_model_infers_calling_convention_of_function(name):
    classifier = adapt_model(FUNCTIONS[name], X[:1])
    assert classifier.properties.uses_host_callback == name.startswith("numpy")
    for count in (4, 1):
        logits = predict_logits(classifier, X[:count])
        np.testing.assert_allclose(special.softmax(logits, 1), special.softmax(LOGITS[:count], 1), atol=1e-5)


def test_adapt_model_propagates_error_of_function():
    with pytest.raises(KeyError, match="weights"):
        adapt_model(lambda x: {}["weights"], X)


def test_adapt_model_applies_white_before_mean_and_std():
    normalization = Normalization.from_settings(white=255, mean=np.array([10, 20, 30]), std=50)
    logits = predict_logits(adapt_model(MODEL.to_keras(), X, normalization=normalization), X)
    np.testing.assert_allclose(logits, MODEL.compute_logits((255 * X - [10, 20, 30]) / 50), atol=1e-4)


def test_adapt_model_rejects_mean_of_other_channel_count():
    with pytest.raises(ModelError, match=r"mean=\[1,2\].*3 channel"):
        adapt_model(MODEL.compute_logits, X, normalization=Normalization(mean=(1, 2)))


@pytest.mark.parametrize(
    "settings", [{"std": 0}, {"std": [1, -1]}, {"mean": "0.5"}, {"mean": []}, {"mean": np.nan}, {"white": 0}]
)
def test_normalization_rejects_invalid_setting(settings):
    with pytest.raises(ConfigError, match=f"{next(iter(settings))}="):
        Normalization.from_settings(**settings)


@pytest.mark.parametrize(("has_skip_connection", "expected"), [(False, True), (True, False)])
def test_adapt_model_tests_declaration_of_any_size(has_skip_connection, expected):
    images = keras.Input((None, None, 3))
    features = layers.UpSampling2D()(layers.AveragePooling2D(2)(images))
    if has_skip_connection:
        features = layers.Concatenate()([features, images])
    model = keras.Model(images, layers.GlobalAveragePooling2D()(features))
    assert adapt_model(model, X).properties.accepts_any_size == expected
