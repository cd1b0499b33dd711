"""The classifier of a job as a PyTorch module, for other tools to attack."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

from unmask.harness.config.run_spec import RunSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AUTOATTACK_BATCH_SIZE = 128 if DEVICE == "cpu" else 500
STAGE_COUNT = 3
KERAS_BATCH_NORM_EPSILON = 1e-3
KERAS_NAME_BY_BATCH_NORM_PARAMETER = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}

TensorFunction = Callable[[torch.Tensor], torch.Tensor]


def identity(x: torch.Tensor) -> torch.Tensor:
    return x


def prune_activations(activations: torch.Tensor) -> torch.Tensor:
    """Apply stochastic activation pruning with the default settings of `defense=sap`."""
    magnitudes = activations.detach().abs()
    sample_probabilities = magnitudes / magnitudes.sum(dim=(1, 2, 3), keepdim=True)
    keep_probabilities = -torch.expm1(activations[0].numel() * torch.log1p(-sample_probabilities))
    is_kept = torch.rand_like(keep_probabilities) < keep_probabilities
    return activations * torch.where(is_kept, 1 / keep_probabilities, 0)


def _build_unit(weights: Mapping[str, torch.Tensor], name: str, pooling: nn.Module) -> nn.Module:
    kernel = weights[f"{name}_conv/kernel"].permute(3, 2, 0, 1).contiguous()
    output_channels, input_channels = kernel.shape[:2]
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size=3, padding=1, bias=False)
    convolution.weight.data = kernel
    batch_norm = nn.BatchNorm2d(output_channels, eps=KERAS_BATCH_NORM_EPSILON)
    state = {
        torch_name: weights[f"{name}_norm/{keras_name}"]
        for torch_name, keras_name in KERAS_NAME_BY_BATCH_NORM_PARAMETER.items()
    }
    batch_norm.load_state_dict(state, strict=False)
    return nn.Sequential(convolution, pooling, batch_norm, nn.ReLU())


class TorchCompactNet(nn.Module):
    """Maps images (N, C, H, W) in [0, 1] to logits.

    Args:
        arrays: The contents of a weights file of the `compact` architecture.
        activation_hook: Applied to the output of each ReLU.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], activation_hook: TensorFunction = identity) -> None:
        super().__init__()
        weights = {name: torch.tensor(array) for name, array in arrays.items()}
        self.activation_hook = activation_hook
        self.downsampling_units = nn.ModuleList(
            _build_unit(weights, f"down{stage}", nn.MaxPool2d(kernel_size=2)) for stage in range(STAGE_COUNT)
        )
        self.residual_units = nn.ModuleList(
            _build_unit(weights, f"residual{stage}", nn.Identity()) for stage in range(STAGE_COUNT)
        )
        self.head = nn.Linear(*weights["logits/kernel"].shape)
        self.head.load_state_dict({"weight": weights["logits/kernel"].T, "bias": weights["logits/bias"]})
        self.eval().requires_grad_(False).to(DEVICE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Channels-last is PyTorch's fastest memory format on a CPU.
        features = (4 * x - 2).contiguous(memory_format=torch.channels_last)
        for downsampling_unit, residual_unit in zip(
            self.downsampling_units, self.residual_units, strict=True
        ):
            features = self.activation_hook(downsampling_unit(features))
            features = features + self.activation_hook(residual_unit(features))
        return self.head(features.mean(dim=(2, 3)))


class KerasModule(nn.Module):
    """Maps images (N, C, H, W) to the logits of a classifier that Keras runs on PyTorch."""

    def __init__(self, run_spec: RunSpec) -> None:
        from unmask.harness.evaluation.model_builder import load_model_source

        super().__init__()
        source = load_model_source(run_spec.assets, include_defenses=False)
        self.classifier = source.adapt_model(run_spec.dataset[:2].to_float32())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        from unmask.core.classifier import ForwardOptions

        keys = torch.zeros(len(x), dtype=torch.int32, device=x.device)
        return self.classifier.predict(x.permute(0, 2, 3, 1).contiguous(), keys, ForwardOptions()).logits


class PassCounter(nn.Module):
    """Runs `module` in float32, and counts the images that pass through it in each direction."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.pass_count = 0
        self.eval().requires_grad_(False).to(DEVICE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, enabled=False):
            logits = self.module(x)
        self._count_passes(logits)
        if logits.requires_grad:
            logits.register_hook(self._count_passes)
        return logits

    def _count_passes(self, tensor: torch.Tensor) -> None:
        self.pass_count += len(tensor)


def load_torch_module(run_spec: RunSpec) -> nn.Module:
    """Return the undefended classifier of `run_spec`. Keras must be running on PyTorch."""
    from unmask.harness.evaluation.model_builder import load_model_source

    if run_spec.config.model.name == "compact":
        return TorchCompactNet(load_file(run_spec.assets.model_file))
    if run_spec.config.model.name == "torch":
        return load_model_source(run_spec.assets, include_defenses=False).model
    return KerasModule(run_spec)


def to_torch_images(x: np.ndarray) -> torch.Tensor:
    """Convert an (N, H, W, C) array to an (N, C, H, W) tensor on `DEVICE`."""
    return torch.tensor(x.transpose(0, 3, 1, 2), device=DEVICE).contiguous()


def to_torch_labels(labels: np.ndarray) -> torch.Tensor:
    return torch.tensor(labels, dtype=torch.long, device=DEVICE)


def to_numpy_images(x: torch.Tensor | np.ndarray) -> np.ndarray:
    """Convert (N, C, H, W) images to an (N, H, W, C) array."""
    return np.ascontiguousarray(torch.as_tensor(x).detach().cpu().numpy().transpose(0, 2, 3, 1))


def run_standard_autoattack(
    module: nn.Module, x: np.ndarray, labels: np.ndarray, *, norm: str, epsilon: float
) -> np.ndarray:
    """Return AutoAttack's examples for `x`, both of shape (N, H, W, C)."""
    from pyautoattack import AutoAttack

    attack = AutoAttack(
        module, norm=norm.capitalize(), eps=epsilon, version="standard", device=DEVICE, seed=0
    )
    output = attack.run_standard_evaluation(
        to_torch_images(x), to_torch_labels(labels), batch_size=AUTOATTACK_BATCH_SIZE
    )
    return to_numpy_images(output[0] if isinstance(output, tuple) else output)
