import os
import subprocess
import sys

import pytest

from support.commands import install_mock_commands
from unmask.core.backend.devices import explain_unused_gpu


@pytest.mark.parametrize(
    ("script", "environment", "device_name", "is_explained"),
    [
        ("echo GPU-a", {}, "cpu", True),
        ("echo GPU-a", {}, "NVIDIA H100", False),
        ("echo GPU-a", {"CUDA_VISIBLE_DEVICES": "-1"}, "cpu", False),
        ("echo GPU-a", {"JAX_PLATFORMS": "cpu"}, "cpu", False),
        ("echo 'No devices were found'; exit 6", {}, "cpu", False),
    ],
)
def test_explain_unused_gpu_only_for_unintended_cpu(
    tmp_path, monkeypatch, script, environment, device_name, is_explained
):
    install_mock_commands(tmp_path, monkeypatch, {"nvidia-smi": script})
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert ("CUDA plugin" in (explain_unused_gpu("jax", device_name) or "")) == is_explained


@pytest.mark.slow
def test_configure_process_reports_keras_device_and_overrides_keras_json(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "keras.json").write_text('{"image_data_format": "channels_first", "floatx": "float16"}')
    code = (
        "import unmask\n"
        "unmask.configure_process('torch')\n"
        "import keras\n"
        "from unmask.core.backend.active import backend\n"
        "print(backend.get_device_name(), keras.config.image_data_format(), keras.config.floatx())"
    )
    # Like MPS, the meta device is neither the CPU nor CUDA.
    environment = os.environ | {"KERAS_TORCH_DEVICE": "meta", "KERAS_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["meta", "channels_last", "float32"]
