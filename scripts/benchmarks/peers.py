"""Compare the named attacks with those of Foolbox, ART and AutoAttack on the same weights and images.

    python scripts/benchmarks/peers.py [--images N] [--steps N] [case ...]

unmask runs on the back end in $KERAS_BACKEND, or on TensorFlow. On PyTorch, it attacks the same module
as the other tools, in float32. A pass is one image going forward or backward.

Each other tool runs in PyTorch at its fastest batch size, which a short run determines. The time of
unmask starts from a new model, so it includes compilation and scoring. The other times include
classifying the clean and the adversarial images.
"""

import os

from unmask import configure_process

if __name__ == "__main__":
    configure_process(os.environ.get("KERAS_BACKEND", "tensorflow"))

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import foolbox
import numpy as np
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from benchmark_utils import (
    ReplayAttack,
    Row,
    create_parser,
    load_run_spec,
    load_undefended_classifier,
    print_table,
    select_names,
    time_call,
)
from pyautoattack import autopgd_base, square
from safetensors.numpy import load_file
from torch_reference_model import (
    PassCounter,
    TorchCompactNet,
    identity,
    prune_activations,
    to_numpy_images,
    to_torch_images,
    to_torch_labels,
)

from unmask import Threat, evaluate
from unmask.attacks import APGD, PGD, CarliniWagnerL2, SquareAttack
from unmask.core.backend.active import BACKEND_NAME, backend, to_arrays
from unmask.core.batching import BatchExecutor
from unmask.harness.config.components import AttackConfig

LINF = Threat("linf", "8/255")
L2 = Threat("l2", 0.5)
CLASS_COUNT = 10
EOT_SAMPLE_COUNT = 10
PGD_STEP_SIZE = 0.25
CW_ROUNDS = 4
CW_INITIAL_CONSTANT = 0.1
ART_CW_STEP_COST = 5
"""ART's Carlini-Wagner step includes a line search, so it gets this many times fewer steps."""
CANDIDATE_BATCH_SIZES = (25, 50, 100, 250)
TUNING_STEPS = 2
WARM_UP_IMAGE_COUNT = 2
OVERHEAD_IMAGE_COUNT = 256
OVERHEAD_STEPS = 100
OVERHEAD_BATCH_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class BenchmarkCase:
    """One attack as each tool implements it.

    Attributes:
        image_count: Number of CIFAR-10 test images.
        steps: Steps of the attack, or queries for Square Attack.
        create_attack: Maps the steps to unmask's attack.
        create_foolbox_attack: Maps the steps to Foolbox's attack.
        create_art_attack: Maps (estimator, steps, batch size) to ART's attack.
        create_autoattack_attacks: Maps (module, steps) to a sequence of AutoAttack's components.
        base_defense: The value of `defense` that selects the weights.
    """

    image_count: int
    steps: int
    create_attack: Callable[[int], Any]
    create_foolbox_attack: Callable[[int], Any] | None = None
    create_art_attack: Callable[[Any, int, int], Any] | None = None
    create_autoattack_attacks: Callable[[Any, int], list[Any]] | None = None
    threat: Threat = LINF
    base_defense: str = "none"
    uses_sap: bool = False


def create_named_attack(name: str, steps: int) -> Any:
    """Return `attack=<name> attack.steps=<steps>`."""
    return AttackConfig.from_name(name, {"steps": steps}).instantiate()


def create_foolbox_pgd(steps: int) -> Any:
    return foolbox.attacks.LinfPGD(rel_stepsize=PGD_STEP_SIZE, steps=steps)


def create_art_pgd(estimator: Any, steps: int, batch_size: int) -> Any:
    return evasion.ProjectedGradientDescent(
        estimator,
        eps=LINF.epsilon,
        eps_step=PGD_STEP_SIZE * LINF.epsilon,
        max_iter=steps,
        num_random_init=1,
        batch_size=batch_size,
        verbose=False,
    )


def create_art_fgsm(estimator: Any, steps: int, batch_size: int) -> Any:
    return evasion.FastGradientMethod(estimator, eps=LINF.epsilon, batch_size=batch_size)


def create_art_carlini_wagner(estimator: Any, steps: int, batch_size: int) -> Any:
    return evasion.CarliniL2Method(
        estimator,
        max_iter=math.ceil(steps / ART_CW_STEP_COST),
        binary_search_steps=CW_ROUNDS,
        initial_const=CW_INITIAL_CONSTANT,
        batch_size=batch_size,
        verbose=False,
    )


def create_art_apgd(estimator: Any, steps: int, batch_size: int) -> Any:
    return evasion.AutoProjectedGradientDescent(
        estimator,
        eps=LINF.epsilon,
        eps_step=2 * LINF.epsilon,
        max_iter=steps,
        nb_random_init=1,
        batch_size=batch_size,
        loss_type="cross_entropy",
        verbose=False,
    )


def create_art_square(estimator: Any, steps: int, batch_size: int) -> Any:
    return evasion.SquareAttack(
        estimator, eps=LINF.epsilon, max_iter=steps, batch_size=batch_size, verbose=False
    )


CASES = {
    "pgd": BenchmarkCase(
        image_count=250,
        steps=100,
        create_attack=partial(create_named_attack, "pgd"),
        create_foolbox_attack=create_foolbox_pgd,
        create_art_attack=create_art_pgd,
    ),
    "sap": BenchmarkCase(
        image_count=50,
        steps=100,
        create_attack=partial(create_named_attack, "eot_pgd"),
        create_foolbox_attack=create_foolbox_pgd,
        create_art_attack=create_art_pgd,
        uses_sap=True,
    ),
    "fgsm": BenchmarkCase(
        image_count=2000,
        steps=1,
        create_attack=lambda steps: "fgsm",
        create_foolbox_attack=lambda steps: foolbox.attacks.FGSM(),
        create_art_attack=create_art_fgsm,
    ),
    "cw": BenchmarkCase(
        image_count=100,
        steps=50,
        threat=L2,
        create_attack=lambda steps: CarliniWagnerL2(steps=steps, rounds=CW_ROUNDS, stop_early=True),
        create_foolbox_attack=lambda steps: foolbox.attacks.L2CarliniWagnerAttack(
            binary_search_steps=CW_ROUNDS, steps=steps, initial_const=CW_INITIAL_CONSTANT
        ),
        create_art_attack=create_art_carlini_wagner,
    ),
    "apgd": BenchmarkCase(
        image_count=50,
        steps=100,
        base_defense="madry",
        create_attack=partial(create_named_attack, "apgd"),
        create_autoattack_attacks=lambda module, steps: [
            autopgd_base.APGDAttack(module, steps, eps=LINF.epsilon),
            autopgd_base.APGDAttack_targeted(module, steps, eps=LINF.epsilon),
        ],
    ),
    "apgd-ce": BenchmarkCase(
        image_count=100,
        steps=100,
        base_defense="madry",
        create_attack=lambda steps: APGD(steps=steps, target_class_count=0),
        create_art_attack=create_art_apgd,
        create_autoattack_attacks=lambda module, steps: [
            autopgd_base.APGDAttack(module, steps, eps=LINF.epsilon)
        ],
    ),
    "square": BenchmarkCase(
        image_count=100,
        steps=500,
        create_attack=lambda steps: SquareAttack(steps=steps),
        create_art_attack=create_art_square,
        create_autoattack_attacks=lambda module, steps: [
            square.SquareAttack(module, n_queries=steps, eps=LINF.epsilon)
        ],
    ),
    "noise": BenchmarkCase(
        image_count=250,
        steps=100,
        create_attack=partial(create_named_attack, "noise"),
        create_foolbox_attack=lambda steps: foolbox.attacks.LinfRepeatedAdditiveUniformNoiseAttack(
            repeats=steps
        ),
    ),
}


class EOTWrapper(torch.nn.Module):
    """Averages the logits of a stochastic module over `EOT_SAMPLE_COUNT` calls."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.module(x) for _ in range(EOT_SAMPLE_COUNT)]).mean(dim=0)


@dataclass(frozen=True)
class PeerRunner:
    """Runs the other tools' attacks of `case` on `module`. Images have shape (N, H, W, C)."""

    case: BenchmarkCase
    module: torch.nn.Module

    def get_tools(self) -> dict[str, Callable[..., np.ndarray]]:
        """Return the `run_*` method of each tool that implements the attack."""
        tools = {}
        if self.case.create_foolbox_attack:
            tools["Foolbox"] = self.run_foolbox
        if self.case.create_art_attack:
            tools["ART"] = self.run_art
        if self.case.create_autoattack_attacks:
            tools["AutoAttack"] = self.run_autoattack
        return tools

    def run_foolbox(self, x: np.ndarray, labels: np.ndarray, *, steps: int, batch_size: int) -> np.ndarray:
        model = foolbox.PyTorchModel(self.module.eval(), bounds=(0, 1))
        attack = self.case.create_foolbox_attack(steps)
        batches = zip(
            to_torch_images(x).split(batch_size), to_torch_labels(labels).split(batch_size), strict=True
        )
        examples = [attack(model, *batch, epsilons=self.case.threat.epsilon)[1] for batch in batches]
        return to_numpy_images(torch.cat(examples))

    def run_art(self, x: np.ndarray, labels: np.ndarray, *, steps: int, batch_size: int) -> np.ndarray:
        images = to_torch_images(x).cpu().numpy()
        estimator = PyTorchClassifier(
            self.module,
            loss=torch.nn.CrossEntropyLoss(),
            input_shape=images.shape[1:],
            nb_classes=CLASS_COUNT,
            clip_values=(0, 1),
        )
        attack = self.case.create_art_attack(estimator, steps, batch_size)
        return to_numpy_images(attack.generate(images, np.eye(CLASS_COUNT, dtype=np.float32)[labels]))

    def run_autoattack(self, x: np.ndarray, labels: np.ndarray, *, steps: int, batch_size: int) -> np.ndarray:
        """As in AutoAttack, each component attacks only the images on which the earlier ones failed."""
        clean_images = to_torch_images(x)
        label_tensor = to_torch_labels(labels)
        examples = clean_images.clone()
        active_indices = torch.arange(len(x), device=examples.device)
        for attack in self.case.create_autoattack_attacks(self.module, steps):
            for indices in active_indices.split(batch_size):
                examples[indices] = attack.perturb(examples[indices], label_tensor[indices])
            is_unchanged = (examples[active_indices] == clean_images[active_indices]).flatten(1).all(dim=1)
            active_indices = active_indices[is_unchanged]
        return to_numpy_images(examples)

    @torch.no_grad()
    def predict_classes(self, x: np.ndarray, batch_size: int) -> torch.Tensor:
        return torch.cat([self.module(batch).argmax(dim=1) for batch in to_torch_images(x).split(batch_size)])


def find_fastest_batch_size(run_tool: Callable[..., np.ndarray], x: np.ndarray, labels: np.ndarray) -> int:
    def measure_seconds_per_image(batch_size: int) -> float:
        batch = x[:batch_size]
        _, seconds = time_call(
            run_tool, batch, labels[:batch_size], steps=TUNING_STEPS, batch_size=batch_size
        )
        return seconds / len(batch)

    return min(CANDIDATE_BATCH_SIZES, key=measure_seconds_per_image)


def compare_tools(name: str, case: BenchmarkCase) -> list[Row]:
    run_spec = load_run_spec(f"defense={case.base_defense}", f"n={case.image_count}")
    x = run_spec.dataset.to_float32()
    labels = run_spec.dataset.labels
    defense = "sap" if case.uses_sap else None
    arrays = load_file(run_spec.assets.model_file)
    uses_module = BACKEND_NAME == "torch" and not case.uses_sap
    model = PassCounter(TorchCompactNet(arrays)) if uses_module else load_undefended_classifier(run_spec)
    evaluate_attack = partial(evaluate, model, x, labels, case.threat, defense=defense)
    result, unmask_seconds = time_call(evaluate_attack, attack=case.create_attack(case.steps))
    totals = result.record.totals
    unmask_passes = (
        model.pass_count if uses_module else totals["forward_calls"] + 2 * totals["gradient_calls"]
    )

    def format_row(tool_name: str, accuracy: float, seconds: float, pass_count: int) -> Row:
        return {
            "case": name,
            "n": len(x),
            "tool": tool_name,
            "accuracy": f"{accuracy:.1%}",
            "passes": pass_count,
            "seconds": seconds,
            "time relative to unmask": seconds / unmask_seconds,
        }

    rows = [format_row("unmask", result.robust_accuracy, unmask_seconds, unmask_passes)]
    counter = PassCounter(TorchCompactNet(arrays, prune_activations if case.uses_sap else identity))
    runner = PeerRunner(case, EOTWrapper(counter) if case.uses_sap else counter)
    for tool_name, run_tool in runner.get_tools().items():
        batch_size = find_fastest_batch_size(run_tool, x, labels)
        counter.pass_count = 0
        examples, attack_seconds = time_call(run_tool, x, labels, steps=case.steps, batch_size=batch_size)
        _, prediction_seconds = time_call(runner.predict_classes, np.concatenate([x, examples]), batch_size)
        accuracy = evaluate_attack(attack=ReplayAttack([examples])).robust_accuracy
        seconds = attack_seconds + prediction_seconds
        rows.append(format_row(f"{tool_name}, batch {batch_size}", accuracy, seconds, counter.pass_count))
    return rows


def measure_overhead(*, image_count: int, steps: int) -> list[Row]:
    """Time an attack that never succeeds against a loop of only its gradients. Both include compilation."""
    run_spec = load_run_spec(f"n={image_count}")
    x = run_spec.dataset.to_float32()
    classifier = load_undefended_classifier(run_spec)
    predicted_labels = to_arrays(classifier.model(x)).argmax(axis=1)

    def compute_gradient(images: Any) -> Any:
        return backend.compute_input_gradient(lambda inputs: (classifier.model(inputs)[:, 0], ()), images)[0]

    def run_gradient_loop() -> None:
        executor = BatchExecutor(classifier)
        compiled_gradient = executor.compile_function(compute_gradient)
        for _ in range(steps):
            executor.map_batches(compiled_gradient, x, batch_size=OVERHEAD_BATCH_SIZE)

    _, loop_seconds = time_call(run_gradient_loop)
    negligible_threat = Threat("linf", 1e-6)
    _, attack_seconds = time_call(
        evaluate, classifier, x, predicted_labels, negligible_threat, attack=PGD(steps=steps)
    )
    return [
        {
            "gradient loop, s": loop_seconds,
            "attack and scoring, s": attack_seconds,
            "overhead": f"{attack_seconds / loop_seconds - 1:.1%}",
        }
    ]


def main() -> None:
    known_names = [*CASES, "overhead"]
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known_names)} (default: all)")
    parser.add_argument("--images", type=int, help="replaces the image count of each case")
    parser.add_argument("--steps", type=int, help="replaces the step count of each case")
    arguments = parser.parse_args()
    # Imports, and the initialization of the back end, count for no tool.
    compare_tools("fgsm", replace(CASES["fgsm"], image_count=WARM_UP_IMAGE_COUNT))
    for name in select_names(parser, arguments.names, known_names):
        if name == "overhead":
            image_count = arguments.images or OVERHEAD_IMAGE_COUNT
            print_table(measure_overhead(image_count=image_count, steps=arguments.steps or OVERHEAD_STEPS))
        else:
            case = CASES[name]
            case = replace(
                case, image_count=arguments.images or case.image_count, steps=arguments.steps or case.steps
            )
            print_table(compare_tools(name, case))


if __name__ == "__main__":
    main()
