"""Finds the machine's NVIDIA GPUs, and explains why a back end does not use them."""

import os
import shutil
import subprocess
from collections.abc import Sequence

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_QUERY_TIMEOUT_SECONDS = 20
_DEVICE_VARIABLES = {"torch": "KERAS_TORCH_DEVICE", "jax": "JAX_PLATFORMS"}
_CUDA_REMEDIES = {
    "tensorflow": "On Linux, install its CUDA libraries: in the checkout, run pip install '.[gpu]'.",
    "jax": "Install its CUDA plugin: pip install 'jax[cuda12]'.",
    "torch": "Install a build of PyTorch for the CUDA version that nvidia-smi prints.",
}


def run_query(command: Sequence[str]) -> list[str]:
    """Return the output lines of `command`, or none if it is not installed, fails or times out."""
    if not shutil.which(command[0]):
        return []
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_SECONDS
        )
    except subprocess.SubprocessError:
        return []
    return process.stdout.splitlines()


def list_visible_gpus() -> list[str]:
    """Return the ID of each NVIDIA GPU that this process may use, as `CUDA_VISIBLE_DEVICES` takes it."""
    gpu_ids = [
        line.strip() for line in run_query(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"])
    ]
    if not gpu_ids or VISIBLE_DEVICES_VARIABLE not in os.environ:
        return gpu_ids
    visible_ids = []
    for gpu_id in os.environ[VISIBLE_DEVICES_VARIABLE].replace(" ", "").split(","):
        # CUDA stops reading at the first invalid entry, such as -1.
        if not gpu_id.isdigit() and not gpu_id.startswith(("GPU-", "MIG-")):
            break
        visible_ids.append(gpu_id)
    return visible_ids


def _explain_backend_build(backend_name: str) -> str:
    if backend_name == "torch":
        import torch

        has_cuda_support = torch.backends.cuda.is_built()
    elif backend_name == "tensorflow":
        import tensorflow as tf

        has_cuda_support = tf.test.is_built_with_cuda()
    else:
        return "it has no CUDA plugin, or the plugin failed to load"
    if has_cuda_support:
        return "it could not load the CUDA libraries or the driver"
    return "the installed build has no CUDA support"


def explain_unused_gpu(backend_name: str, device_name: str) -> str | None:
    """Return why the loaded back end runs on the CPU although a GPU is visible, or None.

    Args:
        backend_name: "tensorflow", "jax" or "torch".
        device_name: The result of the back end's `get_device_name`.

    Returns:
        None if there is no GPU, the back end uses one, or an environment variable selects the CPU.
    """
    is_cpu_selected = os.environ.get(_DEVICE_VARIABLES.get(backend_name, "")) == "cpu"
    if device_name != "cpu" or is_cpu_selected or not list_visible_gpus():
        return None
    return (
        f"This machine has an NVIDIA GPU, but {backend_name} runs on the CPU because "
        f"{_explain_backend_build(backend_name)}. {_CUDA_REMEDIES[backend_name]} "
        f"To select the CPU without this message, set {VISIBLE_DEVICES_VARIABLE}=-1."
    )
