"""Count what `auto` on `madry` would cost on a GPU. It runs on a CPU, with the settings of a GPU.

python scripts/benchmarks/device_costs.py operations   # PyTorch operations in one step
python scripts/benchmarks/device_costs.py transfers    # steps, and copies between host and device
python scripts/benchmarks/device_costs.py programs     # JAX compilations; run it twice
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from benchmark_utils import Row, create_parser, load_run_spec, load_undefended_classifier, print_table

from unmask import configure_process, evaluate

HOPPER_COMPUTE_CAPABILITY = 9
SMALL_BATCH_SIZE = 8
BYTES_PER_MEGABYTE = 10**6


def observe_calls(owner: Any, name: str, observer: Callable[..., None]) -> Any:
    """Return a context manager in which `observer` gets the result and the arguments of each call."""
    original = getattr(owner, name)

    def call_and_observe(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        observer(result, *args, **kwargs)
        return result

    return patch.object(owner, name, call_and_observe)


def run_auto(image_count: int, **settings: Any) -> None:
    from unmask.core.backend.active import backend

    run_spec = load_run_spec("defense=madry", f"n={image_count}")
    dataset = run_spec.dataset
    classifier = load_undefended_classifier(run_spec)
    with patch.object(backend, "get_device_name", lambda: "simulated GPU"):
        evaluate(classifier, dataset.to_float32(), dataset.labels, run_spec.threat, **settings)


def count_operations(image_count: int) -> Row:
    """Count the operations that PyTorch dispatches in the second step of a loop, views included."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch_reference_model import load_torch_module

    from unmask.attacks import PGD, SquareAttack

    class OperationCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.count += 1
            return function(*args, **(kwargs or {}))

    run_spec = load_run_spec("defense=madry", f"n={image_count}", "epsilon=1e-6")
    x = run_spec.dataset.to_float32()
    models = {"module": load_torch_module(run_spec), "Keras model": load_undefended_classifier(run_spec)}
    attacks = {
        "gradient step": partial(PGD, loss="pairwise_margin", momentum=0.5),
        "Square step": SquareAttack,
    }

    def count_run(model: Any, attack: Any) -> int:
        with OperationCounter() as counter:
            evaluate(model, x, run_spec.dataset.labels, run_spec.threat, attack=attack)
        return counter.count

    row = {}
    for model_name, model in models.items():
        for attack_name, create_attack in attacks.items():
            # The first run fills the caches of constants.
            _, one_step, two_steps = (count_run(model, create_attack(steps=steps)) for steps in (2, 1, 2))
            row[f"{attack_name}, {model_name}"] = two_steps - one_step
    return row


def count_transfers(image_count: int) -> Row:
    import keras

    from unmask.attacks.target_model import TargetModel

    counts: Counter[str] = Counter()

    def record_upload(result: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        counts["bytes"] += value.nbytes if isinstance(value, np.ndarray) else 0

    def record_download(result: np.ndarray, *args: Any) -> None:
        counts["bytes"] += result.nbytes

    def record_steps(result: Any, *args: Any, step_indices: range) -> None:
        counts["steps"] += len(step_indices)
        counts["checks"] += 1

    with (
        observe_calls(keras.ops, "convert_to_tensor", record_upload),
        observe_calls(keras.ops, "convert_to_numpy", record_download),
        observe_calls(TargetModel, "run_steps", record_steps),
    ):
        run_auto(image_count)
    return {
        "sequential steps": counts["steps"],
        "checks on the host": counts["checks"],
        "MB moved": counts["bytes"] / BYTES_PER_MEGABYTE,
    }


def count_programs(image_count: int) -> Row:
    import jax

    from unmask.core.backend.active import backend
    from unmask.models.adapters.keras_classifier import KerasClassifier

    counts: Counter[str] = Counter()
    jax.monitoring.register_event_listener(lambda event, **_: counts.update([event.rpartition("/")[2]]))
    with (
        patch.object(backend, "get_compute_capability", lambda: HOPPER_COMPUTE_CAPABILITY),
        observe_calls(KerasClassifier, "predict", lambda *args: counts.update(["traces"])),
    ):
        run_auto(image_count, batch_size=SMALL_BATCH_SIZE)
    return {
        "programs with the network": counts["traces"],
        "all programs": counts["compile_requests_use_cache"],
        "compiled in this run": counts["cache_misses"],
    }


MEASUREMENTS = {
    "operations": (count_operations, "torch", 8),
    "transfers": (count_transfers, "torch", 500),
    "programs": (count_programs, "jax", 20),
}
"""The function, the back end and the default number of images."""


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("--images", type=int, help="replaces the default number of images")
    arguments = parser.parse_args()
    measure, backend_name, image_count = MEASUREMENTS[arguments.measurement]
    configure_process(backend_name)
    print_table([measure(arguments.images or image_count)])


if __name__ == "__main__":
    main()
