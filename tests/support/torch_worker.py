"""Attacks PyTorch models that mask their gradients, and prints one JSON line for each.

It runs in its own process, because the other tests use TensorFlow.
"""

import json
import warnings

import numpy as np
import torch
from torch import nn

from support.attacks import get_robust_mask
from support.models import LinearClassifier
from unmask import Threat, evaluate

LINEAR = LinearClassifier()
THREAT = Threat("linf", 0.008)
X, LABELS = LINEAR.sample_examples(12)
EXAMPLE_INPUT = torch.tensor(X).permute(0, 3, 1, 2).contiguous()


def create_network():
    layer = nn.Linear(*LINEAR.kernel.shape)
    kernel = LINEAR.kernel.reshape(*LINEAR.shape, -1).transpose(3, 2, 0, 1)
    layer.weight.data = torch.tensor(kernel).flatten(1)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer)


class Wrapper(nn.Module):
    def __init__(self, forward_function):
        super().__init__()
        self.network = create_network()
        self.forward_function = forward_function

    def forward(self, x):
        return self.forward_function(self.network, x)


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


def round_finely(network, x):
    return network(torch.round(x * 4000) / 4000)


def differentiate_inside(network, x):
    x = x.detach()
    x.requires_grad = True
    network(x).square().sum().backward()
    return network((x - 1e-5 * x.grad.sign()).detach())


def overwrite_saved_tensor(network, x):
    with torch.no_grad():
        return network(x.exp().log_())


def vote_over_noise(network, x):
    copies = x.repeat_interleave(3, 0)
    votes = nn.functional.one_hot(network(copies + 1e-4 * torch.randn_like(copies)).argmax(1), 5)
    return votes.view(len(x), 3, 5).float().mean(1)


def loop_over_images(network, x):
    rounded = torch.stack([torch.from_numpy(np.round(image.numpy() * 4000) / 4000) for image in x])
    return network(rounded).argmax(1)


def use_fixed_point(network, x):
    return (network(x) * 4096).to(torch.int32).clamp(-(2**20), 2**20).float() / 4096


class AttentionWrapper(Wrapper):
    """Adds a small multiple of an attention layer's output, with autograd off."""

    def __init__(self):
        super().__init__(forward_function=None)
        self.attention = nn.TransformerEncoderLayer(6, nhead=2, dim_feedforward=4, batch_first=True)

    @torch.no_grad()
    def forward(self, x):
        return self.network(x) + 1e-4 * self.attention(x[:, 0])[:, 0, :5]


MODELS = {
    "attention": AttentionWrapper,
    "fixed point": lambda: Wrapper(use_fixed_point),
    "no_grad": lambda: Wrapper(torch.no_grad()(lambda network, x: network(x))),
    "inference_mode": lambda: Wrapper(torch.inference_mode()(lambda network, x: network(x))),
    "data": lambda: Wrapper(lambda network, x: network(x.data)),
    "mostly detached": lambda: Wrapper(lambda network, x: network(x.detach()) + 1e-3 * network(x.flip(2))),
    "custom backward": lambda: Wrapper(lambda network, x: network(ReversedGradient.apply(x))),
    "in place": lambda: Wrapper(overwrite_saved_tensor),
    "backward inside": lambda: Wrapper(differentiate_inside),
    "vote": lambda: Wrapper(vote_over_noise),
    "loop and labels": lambda: Wrapper(loop_over_images),
    "ripple": lambda: Wrapper(lambda network, x: network(x + 2e-5 * torch.sin(6e4 * x))),
    "frozen": lambda: torch.jit.freeze(torch.jit.trace(Wrapper(round_finely).eval(), EXAMPLE_INPUT)),
    "scripted": lambda: torch.jit.script(nn.Sequential(Detach(), create_network())),
    "exported": lambda: torch.export.export(Wrapper(round_finely), (EXAMPLE_INPUT[:5],)).module(),
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(create_network(), dtype=torch.float16),
}


def print_result(name, attack, result):
    relative_distance = LINEAR.compute_min_distance(X, LABELS, "linf") / THREAT.epsilon
    is_reachable = relative_distance < (0.9 if attack == "auto" else 0.7)
    line = {
        "case": f"{name}, {attack}",
        "missed": int(get_robust_mask(result)[is_reachable].sum()),
        "status": result.table.at[0, "status"],
        "found_by": sorted({name.decode() for name in result.arrays["found_by"][is_reachable]}),
    }
    print(json.dumps(line))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name, create_model in MODELS.items():
        print_result(name, "auto", evaluate(create_model(), X, LABELS, THREAT, effort=0.25))
    for attack in ("transfer", "bpda"):
        print_result("vote", attack, evaluate(MODELS["vote"](), X, LABELS, THREAT, attack=attack))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        model = create_network()
        print_result("caller in inference mode", "auto", evaluate(model, X, LABELS, THREAT, effort=0.25))
