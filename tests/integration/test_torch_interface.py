"""PyTorch and `transformers` models and PyTorch defenses. They need the PyTorch back end."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from support.attacks import get_robust_mask
from support.models import LinearClassifier, predict_logits
from unmask import Threat, UnmaskError, audit, evaluate
from unmask.attacks import PGD
from unmask.core.backend.active import BACKEND_NAME, ops
from unmask.data.catalog import SAMPLES
from unmask.harness.storage.records import read_record
from unmask.models.adapters.user_model import adapt_model

if BACKEND_NAME != "torch":
    pytest.skip("test_api.py runs this module on the PyTorch back end", allow_module_level=True)

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

LINEAR = LinearClassifier()
THREAT = Threat("linf", 0.008)
X, LABELS = LINEAR.sample_examples(40)
IMAGES = torch.tensor(X).permute(0, 3, 1, 2)
RELATIVE_DISTANCE = LINEAR.compute_min_distance(X, LABELS, "linf") / THREAT.epsilon
SHORT_PGD = PGD(steps=10, loss="margin")
LOW_EFFORT = 0.25
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


class LinearModule(torch.nn.Module):
    def __init__(self, preprocess=lambda x: x):
        super().__init__()
        self.preprocess = preprocess
        self.dropout = torch.nn.Dropout()
        self.kernel = torch.nn.Parameter(torch.tensor(LINEAR.kernel))

    def forward(self, x):
        return self.dropout(self.preprocess(x).permute(0, 2, 3, 1).flatten(1) - 0.5) @ self.kernel


def assert_is_optimal(result):
    is_robust = get_robust_mask(result)
    assert result.clean_accuracy == 1
    assert not is_robust[RELATIVE_DISTANCE < 0.9].any()
    assert is_robust[RELATIVE_DISTANCE > 1.1].all()


def test_evaluate_normalizes_images_of_data_loader():
    model = LinearModule(lambda x: x * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1))
    loader = DataLoader(TensorDataset(IMAGES, torch.tensor(LABELS)), batch_size=16)
    with pytest.raises(UnmaskError, match=r"mean=\[0.485,0.456,0.406\], std=\[0.229,0.224,0.225\]"):
        evaluate(model, loader, threat=THREAT)
    assert_is_optimal(
        evaluate(model, loader, threat=THREAT, mean=MEAN, std=torch.tensor(STD), attack=SHORT_PGD)
    )


def test_evaluate_runs_function_with_captured_module_in_evaluation_mode():
    module = LinearModule()
    assert_is_optimal(evaluate(lambda x: module(x).softmax(1), IMAGES, LABELS, THREAT, attack=SHORT_PGD))
    assert module.dropout.training


def test_evaluate_accepts_exported_program():
    program = torch.export.export(LinearModule().eval(), (IMAGES[:8].contiguous(),))
    assert_is_optimal(evaluate(program, IMAGES, LABELS, THREAT, attack=SHORT_PGD))


def test_evaluate_accepts_model_and_defense_that_squeeze_batch_axis():
    module = LinearModule()
    result = evaluate(
        lambda x: functional.log_softmax(module(x).squeeze(), dim=1),
        IMAGES,
        LABELS,
        THREAT,
        defense=lambda x: torch.squeeze(x),
        attack=SHORT_PGD,
        batch_size=13,
    )
    assert_is_optimal(result)


def create_denoiser():
    torch.manual_seed(0)
    denoiser = torch.nn.Sequential(
        torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.Dropout(), torch.nn.Sigmoid()
    )
    torch.nn.init.normal_(denoiser[0].weight, std=0.3)
    return denoiser


@pytest.mark.parametrize(
    "settings",
    [{"attack": SHORT_PGD}, pytest.param({"effort": LOW_EFFORT}, marks=pytest.mark.slow)],
    ids=["pgd", "auto"],
)
def test_torch_defense_gives_same_result_as_inside_module(settings):
    denoiser = create_denoiser()
    combined = torch.nn.Sequential(create_denoiser(), LinearModule()).eval()
    labels = combined(IMAGES).argmax(1)
    threat = Threat("linf", 0.06)
    expected = evaluate(combined, IMAGES, labels, threat, **settings)
    result = evaluate(LinearModule(), IMAGES, labels, threat, defense=denoiser, **settings)
    assert 0 < expected.robust_accuracy < 1
    np.testing.assert_array_equal(get_robust_mask(result), get_robust_mask(expected))
    assert denoiser.training


@torch.no_grad()
def flip_without_gradient(x):
    return torch.round(torch.flip(x, dims=[2]) * 4000) / 4000


@pytest.mark.slow
def test_audit_restores_gradient_of_torch_defense():
    model = LinearModule(lambda x: x.flip(2))
    result = audit(model, IMAGES, LABELS, THREAT, defense=flip_without_gradient, effort=LOW_EFFORT)
    assert_is_optimal(result)
    assert result.audit["masked"]
    assert set(result.arrays["found_by"][RELATIVE_DISTANCE < 0.9]) == {b"auto"}


@pytest.mark.slow
def test_audit_accepts_torch_defense_that_changes_shape():
    model = LinearModule(lambda x: functional.avg_pool2d(x, 2))
    result = audit(
        model, IMAGES, LABELS, THREAT, defense=torch.nn.Upsample(scale_factor=2), effort=LOW_EFFORT
    )
    assert_is_optimal(result)
    assert not result.audit["masked"]


def test_evaluate_rejects_torch_defense_that_mixes_images():
    with pytest.raises(UnmaskError, match="other images in its batch"):
        evaluate(LinearModule(), IMAGES, LABELS, THREAT, defense=lambda x: x - x.mean(dim=0) + 0.5)


def test_error_in_torch_defense_reaches_the_caller():
    with pytest.raises(RuntimeError, match="channels"):
        evaluate(LinearModule(), IMAGES, LABELS, THREAT, defense=lambda x: torch.nn.Conv2d(5, 3, 1)(x))


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def save_tiny_model(transformers, directory, processor_settings):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
        num_labels=10,
    )
    transformers.ViTForImageClassification(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor_settings))


def compute_reference_logits(source, images):
    from transformers import AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = AutoModelForImageClassification.from_pretrained(source)
    with torch.no_grad():
        return model, model(**AutoImageProcessor.from_pretrained(source)(images, return_tensors="pt")).logits


PROCESSORS = {
    "vit": {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": MEAN, "image_std": STD},
    "convnext": {
        "image_processor_type": "ConvNextImageProcessor",
        "size": 16,
        "crop_pct": 0.8,
        "resample": 3,
    },
    "mobilevit": {
        "image_processor_type": "MobileViTImageProcessor",
        "size": 20,
        "crop_size": 16,
        "resample": 2,
    },
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_transformers_model_predicts_as_with_its_processor(transformers, tmp_path, cifar, name):
    save_tiny_model(transformers, tmp_path, PROCESSORS[name])
    pixels = cifar.to_array()[:, :, :24]
    model, logits = compute_reference_logits(tmp_path, [Image.fromarray(image) for image in pixels])
    x = (pixels / 255).astype(np.float32)
    errors = predict_logits(adapt_model(model, x), x) - logits.numpy()
    # The processor rounds to 8 bits after resizing.
    assert np.abs(errors).mean() < 0.1 * logits.std(dim=0).mean()
    result = evaluate(model, pixels, logits.argmax(1), Threat("linf", 0.1), attack=PGD(steps=3))
    assert result.clean_accuracy == 1
    assert result.robust_accuracy < 0.5


def test_command_line_loads_huggingface_directory(transformers, cli, tmp_path, cifar):
    save_tiny_model(transformers, tmp_path / "model", PROCESSORS["vit"])
    _, logits = compute_reference_logits(tmp_path / "model", [Image.fromarray(x) for x in cifar.to_array()])
    overrides = ["model=huggingface", f"model.path={tmp_path / 'model'}", "attack=none"]
    cli.call(*overrides, "dataset=npz", f"dataset.path={SAMPLES / 'cifar10.npz'}", "n=all", "epsilon=0.1")
    arrays = read_record(cli.get_run_directory() / "results.h5").arrays
    np.testing.assert_array_equal(arrays["clean_pred"][:, 0], logits.argmax(1)[arrays["index"]])


def test_command_line_never_runs_code_of_huggingface_model(transformers, cli, tmp_path):
    save_tiny_model(transformers, tmp_path / "model", PROCESSORS["vit"])
    marker = tmp_path / "executed"
    (tmp_path / "model" / "remote.py").write_text(f"open({str(marker)!r}, 'w')\n")
    auto_map = {"AutoConfig": "remote.Config", "AutoModelForImageClassification": "remote.Model"}
    (tmp_path / "model" / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": auto_map}))
    message = cli.expect_error(
        "model=huggingface", f"model.path={tmp_path / 'model'}", "dataset=cifar10", "n=2"
    )
    assert "without running its own code" in message
    assert not marker.exists()


def test_command_line_rejects_huggingface_model_without_classifier(transformers, cli, tmp_path):
    save_tiny_model(transformers, tmp_path / "model", PROCESSORS["vit"])
    transformers.ViTModel.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "model")
    message = cli.expect_error(
        "model=huggingface", f"model.path={tmp_path / 'model'}", "dataset=cifar10", "n=2"
    )
    assert "no weights for classifier" in message


@pytest.mark.slow
@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_model_predicts_as_transformers_does(transformers, cli, real_data, repository):
    overrides = ["model=huggingface", f"model.path={repository}", "dataset=nips17", f"data_dir={real_data}"]
    cli.call(*overrides, "n=8", "attack=none", "download=true")
    arrays = read_record(cli.get_run_directory() / "results.h5").arrays
    image_ids = pd.read_csv(real_data / "nips17" / "dev_dataset.csv")["ImageId"][arrays["index"]]
    images = [
        Image.open(real_data / "nips17" / "images" / f"{name}.png").convert("RGB") for name in image_ids
    ]
    model, logits = compute_reference_logits(repository, images)
    np.testing.assert_array_equal(arrays["clean_pred"][:, 0], logits.argmax(1))
    result = evaluate(model, np.stack(images), logits.argmax(1), THREAT, attack="none")
    assert result.clean_accuracy == 1


@pytest.mark.parametrize(
    ("name", "create_arguments"),
    [
        *[(name, lambda x: (x,)) for name in ("abs", "floor", "relu", "sign", "square", "zeros_like")],
        *[(name, lambda x: (x, 1)) for name in ("logsumexp", "max", "sum")],
        *[(name, lambda x: (x, (1, 2), True)) for name in ("max", "sum")],
        *[(name, lambda x: (x, 0.1)) for name in ("maximum", "minimum", "full_like")],
        *[(name, lambda x: (x, -x)) for name in ("maximum", "minimum")],
        ("cast", lambda x: (3 * x, "int32")),
        ("clip", lambda x: (x, 0.0, 1.0)),
        ("right_shift", lambda x: ((1000 * x).int(), 3)),
        ("tile", lambda x: (x, (1, 2, 1))),
        ("transpose", lambda x: (x, (0, 2, 1))),
        ("where", lambda x: (x > 0, 1.0, -1.0)),
    ],
)
def test_direct_operation_equals_that_of_keras(name, create_arguments):
    arguments = create_arguments(torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0)))
    torch.testing.assert_close(getattr(ops, name)(*arguments), getattr(keras.ops, name)(*arguments))


@pytest.mark.parametrize(("flatten", "expects_channels_last"), [("reshape", True), ("view", False)])
def test_wide_module_gets_channels_last_input_only_if_it_accepts_that(flatten, expects_channels_last):
    class WideModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = torch.nn.Conv2d(3, 64, kernel_size=5)

        def forward(self, x):
            self.got_channels_last = x.is_contiguous(memory_format=torch.channels_last)
            return getattr(self.convolution(x), flatten)(len(x), -1)

    module = WideModule()
    logits = predict_logits(adapt_model(module, X[:4]), X[:4])
    assert module.got_channels_last == expects_channels_last
    np.testing.assert_allclose(logits, module(IMAGES[:4].contiguous()).detach(), atol=1e-5)
