"""Compare a robustness curve with separate runs of `auto`, and its distances with those of Foolbox.

    python scripts/benchmarks/curve.py auto defense=madry epsilon=16/255 n=500
    python scripts/benchmarks/curve.py foolbox defense=madry norm=l2 epsilon=3 n=200
    python scripts/benchmarks/curve.py cw model=torch model.path=file.py:function dataset=mnist n=50

auto: the curve against `auto` at each eighth of epsilon. foolbox: the curve and `fmn` against Foolbox's DDN
and FMN, in l2. cw: `cw` against Foolbox's at the same budget.

Every tool attacks the same PyTorch module in float32: `model.path`, or else a copy of the built-in `compact`
network. Times are CPU seconds on one thread. Those of unmask include its gradient checks and scoring.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from benchmark_utils import Row, create_parser, load_run_spec, print_table
from safetensors.numpy import load_file
from torch_reference_model import TorchCompactNet

from unmask import Threat, compute_curve, configure_process, evaluate
from unmask.core.imports import load_object
from unmask.harness.config.run_spec import RunSpec

RADIUS_COUNT = 8
FOOLBOX_BATCH_SIZE = 128
CW_SETTINGS = {"steps": 100, "rounds": 5, "learning_rate": 0.1, "first_weight": 0.1}
WARM_UP_IMAGE_COUNT = 4
CLOSER_RATIO = 0.99


class Subject(NamedTuple):
    """The module, the images of shape (N, H, W, C) and the labels that every tool gets."""

    module: torch.nn.Module
    x: np.ndarray
    labels: np.ndarray


class Measurement(NamedTuple):
    """The distance of each image, which is infinite without an example, and the columns of the cost."""

    distances: np.ndarray
    cost: Row


def load_subject(run_spec: RunSpec) -> Subject:
    if path := run_spec.config.model.path:
        module = load_object(path, "model.path")()
    else:
        module = TorchCompactNet(load_file(run_spec.assets.model_file))
    module = module.eval().requires_grad_(False).cpu()
    return Subject(module, run_spec.dataset.to_float32(), run_spec.dataset.labels)


def run_unmask(
    function: Callable[..., Any], subject: Subject, threat: Threat, **options: Any
) -> tuple[Any, Row]:
    """Return the result of `evaluate` or `compute_curve`, and its cost."""
    start_time = time.process_time()
    result = function(*subject, threat, progress=False, **options)
    cost = {
        "gradients": int(result.table.at[0, "gradient_calls"]),
        "forward passes": int(result.table.at[0, "forward_calls"]),
        "seconds": time.process_time() - start_time,
    }
    return result, cost


def measure_named_attack(subject: Subject, threat: Threat, attack: Any) -> Measurement:
    result, cost = run_unmask(evaluate, subject, threat, attack=attack)
    is_misclassified = result.arrays["adv_pred"][:, 0] != subject.labels
    return Measurement(np.where(is_misclassified, result.arrays["distance"], np.inf), cost)


def measure_foolbox_attack(subject: Subject, attack: Any) -> Measurement:
    """Attack the correctly classified images, as unmask does, and count the passes through the module."""
    import foolbox

    module = subject.module
    x = torch.tensor(subject.x).permute(0, 3, 1, 2)
    labels = torch.tensor(subject.labels).long()
    cost: Row = {"gradients": 0, "forward passes": 0}

    def count_passes(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        cost["gradients" if inputs[0].requires_grad else "forward passes"] += len(inputs[0])

    distances = np.zeros(len(x))
    start_time = time.process_time()
    with module.register_forward_pre_hook(count_passes):
        model = foolbox.PyTorchModel(module, bounds=(0, 1), device="cpu")
        is_correct = (
            torch.cat([module(batch).argmax(dim=1) for batch in x.split(FOOLBOX_BATCH_SIZE)]) == labels
        )
        for rows in torch.nonzero(is_correct)[:, 0].split(FOOLBOX_BATCH_SIZE):
            x_adv = attack.run(model, x[rows], labels[rows])
            is_misclassified = module(x_adv).argmax(dim=1) != labels[rows]
            distances[rows] = torch.where(is_misclassified, (x_adv - x[rows]).flatten(1).norm(dim=1), np.inf)
    return Measurement(distances, cost | {"seconds": time.process_time() - start_time})


def print_distances(measurements: dict[str, Measurement]) -> None:
    """Print one row for each attack, with the number of images on which it is 1% closer than the first."""
    first_distances = next(iter(measurements.values())).distances
    print_table(
        [
            {
                "attack": name,
                "median distance": f"{np.median(distances):.4f}",
                "closer than the first": int((distances < CLOSER_RATIO * first_distances).sum()),
                "farther": int((CLOSER_RATIO * distances > first_distances).sum()),
                **cost,
            }
            for name, (distances, cost) in measurements.items()
        ]
    )


def compare_with_auto(subject: Subject, threat: Threat) -> None:
    curve, curve_cost = run_unmask(compute_curve, subject, threat)
    print_table([{"curve up to": threat, "median distance": curve.median_distance, **curve_cost}])
    rows = []
    for count in range(1, RADIUS_COUNT + 1):
        point = Threat(threat.norm, threat.epsilon * count / RADIUS_COUNT, threat.targeted)
        result, cost = run_unmask(evaluate, subject, point)
        accuracies = {
            "curve": f"{curve.get_robust_accuracy(point.epsilon):.1%}",
            "auto": f"{result.robust_accuracy:.1%}",
        }
        time_ratio = curve_cost["seconds"] / cost["seconds"]
        rows.append({"threat": point, **accuracies, **cost, "time of the curve, in runs": time_ratio})
    print_table(rows)


def compare_with_foolbox(subject: Subject, threat: Threat, *, steps: int) -> None:
    import foolbox

    from unmask.attacks import FMN

    curve, cost = run_unmask(compute_curve, subject, threat)
    print_distances(
        {
            "task=curve": Measurement(curve.min_distance, cost),
            "attack=fmn": measure_named_attack(subject, threat, FMN(steps=steps)),
            "Foolbox DDN": measure_foolbox_attack(subject, foolbox.attacks.DDNAttack(steps=steps)),
            "Foolbox FMN": measure_foolbox_attack(subject, foolbox.attacks.L2FMNAttack(steps=steps)),
        }
    )


def compare_carlini_wagner(subject: Subject) -> None:
    import foolbox

    from unmask.attacks import CarliniWagnerL2

    foolbox_attack = foolbox.attacks.L2CarliniWagnerAttack(
        binary_search_steps=CW_SETTINGS["rounds"],
        steps=CW_SETTINGS["steps"],
        stepsize=CW_SETTINGS["learning_rate"],
        initial_const=CW_SETTINGS["first_weight"],
        abort_early=False,
    )
    unbounded_threat = Threat("l2", Threat("l2", 0).get_max_distance(subject.x.shape[1:]))
    measure = partial(measure_named_attack, subject, unbounded_threat)
    print_distances(
        {
            "attack=cw": measure(CarliniWagnerL2(**CW_SETTINGS)),
            "attack=cw attack.stop_early=true": measure(CarliniWagnerL2(**CW_SETTINGS, stop_early=True)),
            "Foolbox": measure_foolbox_attack(subject, foolbox_attack),
        }
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("comparison", choices=("auto", "foolbox", "cw"))
    parser.add_argument("overrides", nargs="*", help="settings of the command line, such as n=500")
    parser.add_argument("--steps", type=int, default=100, help="the steps of DDN and FMN (default: 100)")
    arguments = parser.parse_intermixed_args()
    run_spec = load_run_spec(*arguments.overrides)
    threat = run_spec.threat
    if arguments.comparison == "foolbox" and (threat.norm != "l2" or threat.targeted):
        parser.error(f"The comparison with Foolbox needs an untargeted l2 threat, not {threat}. Add norm=l2.")
    configure_process("torch")
    torch.set_num_threads(1)
    subject = load_subject(run_spec)
    # The first call imports the back end.
    rows = slice(WARM_UP_IMAGE_COUNT)
    evaluate(subject.module, subject.x[rows], subject.labels[rows], threat, attack="fgsm", progress=False)
    if arguments.comparison == "auto":
        compare_with_auto(subject, threat)
    elif arguments.comparison == "foolbox":
        compare_with_foolbox(subject, threat, steps=arguments.steps)
    else:
        compare_carlini_wagner(subject)


if __name__ == "__main__":
    main()
