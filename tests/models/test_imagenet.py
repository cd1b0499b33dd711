import numpy as np
import pytest
from safetensors.numpy import load_file

from unmask.core.backend.active import to_arrays
from unmask.core.errors import ModelError
from unmask.models.hub import get_pretrained_file
from unmask.models.imagenet import build_inception_v3, load_pretrained


def run_pytorch_resnet(arrays, x):
    """timm's forward pass in PyTorch operations, without folding the batch normalization."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    weights = {name: torch.tensor(array) for name, array in arrays.items()}

    def convolve(features, name, norm_name, stride):
        kernel = weights[f"{name}.weight"]
        features = functional.conv2d(features, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        statistics = (
            weights[f"{norm_name}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(features, *statistics)

    normalized = (x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    features = torch.tensor(normalized.transpose(0, 3, 1, 2), dtype=torch.float32)
    features = convolve(features, "conv1", "bn1", stride=2).relu()
    features = functional.max_pool2d(features, kernel_size=3, stride=2, padding=1)
    is_bottleneck = "layer1.0.conv3.weight" in weights
    for stage, block_count in enumerate((3, 4, 6, 3) if is_bottleneck else (2, 2, 2, 2), start=1):
        for block in range(block_count):
            name = f"layer{stage}.{block}"
            block_stride = 2 if stage > 1 and block == 0 else 1
            strides = (1, block_stride, 1) if is_bottleneck else (block_stride, 1)
            residual = features
            for index, stride in enumerate(strides, start=1):
                residual = convolve(residual.relu(), f"{name}.conv{index}", f"{name}.bn{index}", stride)
            if residual.shape != features.shape:
                features = convolve(features, f"{name}.downsample.0", f"{name}.downsample.1", block_stride)
            features = (features + residual).relu()
    return functional.linear(features.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnet_logits_match_pytorch(name, cifar, tmp_path):
    try:
        path = get_pretrained_file(name, f"timm/{name}.a1_in1k", tmp_path, download=False)
    except ModelError:
        pytest.skip(f"{name} is not in the Hugging Face cache")
    x = cifar.to_float32()[:2].repeat(2, axis=1).repeat(2, axis=2)
    expected = run_pytorch_resnet(load_file(path), x)
    np.testing.assert_allclose(to_arrays(load_pretrained(name, path)(x)), expected, atol=1e-3)


@pytest.mark.slow
def test_inception_v3_scales_input_and_returns_logits():
    model = build_inception_v3(None)
    # One image alone would be far slower on some CPUs.
    x = np.random.default_rng(0).random((2, 299, 299, 3), np.float32)
    logits = to_arrays(model(x))
    assert logits.shape == (2, 1000)
    assert logits.min() < 0
    np.testing.assert_allclose(logits, to_arrays(model.layers[-1](2 * x - 1)), rtol=1e-3, atol=1e-8)


def test_load_pretrained_reports_corrupt_file(tmp_path):
    path = tmp_path / "resnet18.safetensors"
    path.write_bytes(b"truncated")
    with pytest.raises(ModelError, match="Delete it"):
        load_pretrained("resnet18", path)
