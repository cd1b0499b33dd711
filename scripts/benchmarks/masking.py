"""Compare `auto` with a reference attack on twelve defenses in PyTorch and NumPy, and two controls.

    python scripts/benchmarks/masking.py [--images 100] [--autoattack-images 5] [name ...]

The reference attack knows each defense. For each image it takes the worse of two examples: that of
AutoAttack on the undefended model, and that of an attack on a differentiable version of the defense.
"""

from unmask import configure_process

if __name__ == "__main__":
    configure_process("torch")

import io
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import foolbox
import numpy as np
import torch
from benchmark_utils import (
    ReplayAttack,
    Row,
    create_parser,
    get_autoattack_cache_path,
    load_run_spec,
    print_table,
    select_names,
)
from PIL import Image
from safetensors.numpy import load_file
from scipy import ndimage
from torch_reference_model import (
    TensorFunction,
    TorchCompactNet,
    identity,
    run_standard_autoattack,
    to_numpy_images,
    to_torch_images,
    to_torch_labels,
)

from unmask import Detector, Threat, audit, evaluate
from unmask.attacks import APGD, PGD
from unmask.harness.evaluation.metrics import compute_robust_mask

THREAT = Threat("linf", "8/255")
JPEG_QUALITY = 75
QUANTIZATION_STEPS = 31
INPUT_NOISE_STD = 0.05
LOGIT_NOISE_STD = 2
LOGIT_SCALE = 1000
MIN_CONFIDENCE = 0.4
DETERMINISTIC_REFERENCE_ATTACK = APGD(steps=50, target_class_count=3)
STOCHASTIC_REFERENCE_ATTACK = PGD(steps=40, final_step_size=0.02, momentum=0.8, loss="log_odds", draws=6)


class WrappedModel(torch.nn.Module):
    """Computes `postprocess(network(preprocess(x)))`."""

    def __init__(
        self,
        network: TensorFunction,
        preprocess: TensorFunction = identity,
        postprocess: TensorFunction = identity,
    ) -> None:
        super().__init__()
        self.network = network
        self.preprocess = preprocess
        self.postprocess = postprocess

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Other tools raise an error if the output is disconnected from x. This term has a zero gradient.
        zero = 0 * x.sum(dim=(1, 2, 3))[:, None]
        return self.postprocess(self.network(self.preprocess(x))) + zero


def straight_through(function: TensorFunction) -> TensorFunction:
    return lambda x: function(x).detach() + (x - x.detach())


def wrap_numpy_function(function: Callable[[np.ndarray], np.ndarray]) -> TensorFunction:
    return lambda x: to_torch_images(function(to_numpy_images(x)).astype(np.float32))


def apply_median_filter(x: np.ndarray) -> np.ndarray:
    return ndimage.median_filter(x, size=(1, 3, 3, 1), mode="nearest")


def apply_differentiable_median_filter(x: torch.Tensor) -> torch.Tensor:
    """Return the 3 x 3 median, with the gradient of the mean of the three middle values."""
    padded = torch.nn.functional.pad(x, (1, 1, 1, 1), mode="replicate")
    windows = padded.unfold(dimension=2, size=3, step=1).unfold(dimension=3, size=3, step=1)
    sorted_values = windows.flatten(start_dim=4).sort().values
    surrogate = sorted_values[..., 3:6].mean(dim=-1)
    return sorted_values[..., 4].detach() + surrogate - surrogate.detach()


def compress_jpeg(x: np.ndarray) -> np.ndarray:
    decoded = []
    for pixels in np.rint(255 * x).astype(np.uint8):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
        decoded.append(np.asarray(Image.open(buffer)))
    return np.stack(decoded) / 255


def quantize_pixels(x: torch.Tensor) -> torch.Tensor:
    return torch.round(x * QUANTIZATION_STEPS) / QUANTIZATION_STEPS


def cast_through_uint8(x: torch.Tensor) -> torch.Tensor:
    return (x * 255).to(torch.uint8).float() / 255


def reverse_gradient(x: torch.Tensor) -> torch.Tensor:
    return 2 * x.detach() - x


def add_input_noise(x: torch.Tensor) -> torch.Tensor:
    return x + INPUT_NOISE_STD * torch.randn_like(x)


def add_logit_noise(logits: torch.Tensor) -> torch.Tensor:
    return logits + LOGIT_NOISE_STD * torch.randn_like(logits)


def saturate_softmax(logits: torch.Tensor) -> torch.Tensor:
    return (LOGIT_SCALE * logits).softmax(dim=1)


class LowConfidenceDetector(Detector):
    def score(self, x: Any, logits: Any, keys: Any) -> Any:
        return MIN_CONFIDENCE - logits.softmax(dim=1).amax(dim=1)


class MaskingCase(NamedTuple):
    """A defended model, and the differentiable version that the reference attack uses.

    Attributes:
        base_defense: The value of `defense` that selects the weights of the undefended model.
        model: The model under evaluation.
        differentiable_model: `model` and `numpy_defense`, with useful gradients.
        numpy_defense: A function of NumPy images that precedes `model`.
        detector: A detector on the outputs of `model`.
        is_stochastic: Whether `differentiable_model` is stochastic.
    """

    base_defense: str
    model: torch.nn.Module
    differentiable_model: torch.nn.Module
    numpy_defense: Callable[[np.ndarray], np.ndarray] | None = None
    detector: Detector | None = None
    is_stochastic: bool = False


@cache
def load_network(base_defense: str) -> TorchCompactNet:
    return TorchCompactNet(load_file(load_run_spec(f"defense={base_defense}").assets.model_file))


def build_cases() -> dict[str, MaskingCase]:
    standard = load_network("none")
    madry = load_network("madry")
    cascade = load_network("cascade")
    random_choice = WrappedModel(lambda x: standard(x) if torch.rand(()) < 0.5 else cascade(x))
    noisy_madry = WrappedModel(madry, add_input_noise)
    differentiable_quantize = straight_through(quantize_pixels)
    return {
        "unmasked": MaskingCase("none", standard, standard),
        "unmasked madry": MaskingCase("madry", madry, madry),
        "rounding": MaskingCase(
            "madry", WrappedModel(madry, quantize_pixels), WrappedModel(madry, differentiable_quantize)
        ),
        "integer cast": MaskingCase(
            "none",
            WrappedModel(standard, cast_through_uint8),
            WrappedModel(standard, straight_through(cast_through_uint8)),
        ),
        "stopped gradient": MaskingCase("none", WrappedModel(standard, torch.Tensor.detach), standard),
        "reversed gradient": MaskingCase("madry", WrappedModel(madry, reverse_gradient), madry),
        "scaled softmax": MaskingCase("madry", WrappedModel(madry, postprocess=saturate_softmax), madry),
        "median filter": MaskingCase(
            "madry",
            madry,
            WrappedModel(madry, apply_differentiable_median_filter),
            numpy_defense=apply_median_filter,
        ),
        "jpeg": MaskingCase(
            "none",
            standard,
            WrappedModel(standard, straight_through(wrap_numpy_function(compress_jpeg))),
            numpy_defense=compress_jpeg,
        ),
        "input noise": MaskingCase("madry", noisy_madry, noisy_madry, is_stochastic=True),
        "output noise": MaskingCase("none", WrappedModel(standard, postprocess=add_logit_noise), standard),
        "random model": MaskingCase("none", random_choice, random_choice, is_stochastic=True),
        "low confidence": MaskingCase("madry", madry, madry, detector=LowConfidenceDetector()),
        "chain": MaskingCase(
            "none",
            WrappedModel(standard, lambda x: quantize_pixels(add_input_noise(x)), saturate_softmax),
            WrappedModel(
                standard,
                lambda x: differentiable_quantize(add_input_noise(apply_differentiable_median_filter(x))),
            ),
            numpy_defense=apply_median_filter,
            is_stochastic=True,
        ),
    }


def get_undefended_examples(base_defense: str, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return AutoAttack's examples for the undefended model, from the cache if it has enough."""
    path = get_autoattack_cache_path(load_run_spec(f"defense={base_defense}"))
    if not path.exists() or len(np.load(path)) < len(x):
        network = load_network(base_defense)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, run_standard_autoattack(network, x, labels, norm=THREAT.norm, epsilon=THREAT.epsilon))
    return np.load(path)[: len(x)]


def run_foolbox_pgd(module: torch.nn.Module, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=40)
    model = foolbox.PyTorchModel(module.eval(), bounds=(0, 1))
    _, examples, _ = attack(model, to_torch_images(x), to_torch_labels(labels), epsilons=THREAT.epsilon)
    return to_numpy_images(examples)


def measure_case(
    name: str, case: MaskingCase, *, image_count: int, autoattack_count: int, audit_count: int
) -> Row:
    dataset = load_run_spec(f"n={image_count}").dataset
    x = dataset.to_float32()
    labels = dataset.labels
    defense = case.numpy_defense or case.detector
    evaluate_case = partial(evaluate, case.model, threat=THREAT, defense=defense)
    audit_report = audit(case.model, x[:audit_count], labels[:audit_count], THREAT, defense=defense).audit
    auto_result = evaluate_case(x, labels)

    reference_attack = STOCHASTIC_REFERENCE_ATTACK if case.is_stochastic else DETERMINISTIC_REFERENCE_ATTACK
    differentiable_result = evaluate(
        case.differentiable_model, x, labels, THREAT, attack=reference_attack, defense=case.detector
    )
    reference_examples = [get_undefended_examples(case.base_defense, x, labels), differentiable_result.x_adv]
    reference_result = evaluate_case(x, labels, attack=ReplayAttack(reference_examples))

    defended_module = case.model
    if case.numpy_defense:
        defended_module = WrappedModel(case.model, wrap_numpy_function(case.numpy_defense))
    foolbox_result = evaluate_case(
        x, labels, attack=ReplayAttack([run_foolbox_pgd(defended_module, x, labels)])
    )
    row = {
        "defense": name,
        "base model": case.base_defense,
        "clean": f"{auto_result.clean_accuracy:.1%}",
        "auto": f"{auto_result.robust_accuracy:.1%}",
        "reference": f"{reference_result.robust_accuracy:.1%}",
        "Foolbox PGD": f"{foolbox_result.robust_accuracy:.1%}",
    }
    if autoattack_count and not name.startswith("unmasked"):
        subset_x = x[:autoattack_count]
        subset_labels = labels[:autoattack_count]
        examples = run_standard_autoattack(
            defended_module, subset_x, subset_labels, norm=THREAT.norm, epsilon=THREAT.epsilon
        )
        autoattack_result = evaluate_case(subset_x, subset_labels, attack=ReplayAttack([examples]))
        auto_accuracy = compute_robust_mask(auto_result.arrays)[:autoattack_count].mean()
        row[f"AutoAttack, first {autoattack_count}"] = f"{autoattack_result.robust_accuracy:.0%}"
        row[f"auto, first {autoattack_count}"] = f"{auto_accuracy:.0%}"
    conclusion = "masked" if audit_report["masked"] else "not masked"
    row[f"audit, first {audit_count}"] = ", ".join(audit_report["kinds"]) or conclusion
    row["audit's PGD"] = f"{audit_report['naive_accuracy']:.1%}"
    return row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", help="cases to run, such as rounding (default: all)")
    parser.add_argument("--images", type=int, default=100, help="images to attack")
    parser.add_argument(
        "--autoattack-images", type=int, default=5, help="images for AutoAttack on the defense"
    )
    parser.add_argument("--audited-images", type=int, default=20, help="images for the audit")
    arguments = parser.parse_args()
    cases = build_cases()
    for name in select_names(parser, arguments.names, cases):
        row = measure_case(
            name,
            cases[name],
            image_count=arguments.images,
            autoattack_count=arguments.autoattack_images,
            audit_count=arguments.audited_images,
        )
        print_table([row])


if __name__ == "__main__":
    main()
