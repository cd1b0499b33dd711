"""Compare `auto` on wrapped MNIST models with examples transferred from their base models.

    python scripts/benchmarks/wrapped_models.py --framework torch|keras [--images 24] [--only NAME ...]

The exit status is 1 if a wrapper raises an exception, or if the accuracy under `auto` is more than two
percentage points above the accuracy on the transferred examples. An inconclusive result is printed as
such, and is no failure.
"""

import importlib
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from benchmark_utils import create_parser, load_run_spec, select_names, time_call
from wrapper_cases import BaseModel, WrapperCase

from unmask import Result, Threat, configure_process, evaluate

BACKEND_BY_FRAMEWORK = {"torch": "torch", "keras": "tensorflow"}
HEADINGS = ("wrapper", "base model", "clean", "transfer", "auto", "seconds")
STOCHASTIC_CALL_COUNT = 10
TOLERANCE = 0.02
# Accuracies may be float32, and a difference of exactly TOLERANCE must pass.
ROUNDING_ERROR = 1e-6


class WrapperBenchmark:
    """Measures the wrappers of one framework.

    Args:
        wrappers: The module `torch_wrappers` or `keras_wrappers`.
        image_count: The number of MNIST test images.
    """

    def __init__(self, wrappers: ModuleType, image_count: int) -> None:
        dataset = load_run_spec("dataset=mnist", f"n={image_count}").dataset
        self.wrappers = wrappers
        self.x = dataset.to_float32()
        self.labels = dataset.labels
        self.examples_by_base_model: dict[BaseModel, np.ndarray] = {}

    def run_auto(self, model: Any, base_model: BaseModel) -> Result:
        return evaluate(model, self.x, self.labels, Threat("linf", base_model.epsilon))

    def get_transfer_examples(self, base_model: BaseModel) -> np.ndarray:
        """Return the examples of `auto` on the unwrapped network, which are computed once."""
        if base_model not in self.examples_by_base_model:
            network = self.wrappers.load_network(base_model)
            self.examples_by_base_model[base_model] = self.run_auto(network, base_model).x_adv
        return self.examples_by_base_model[base_model]

    def measure_accuracy(self, model: Any, x: np.ndarray, *, is_stochastic: bool) -> float:
        call_count = STOCHASTIC_CALL_COUNT if is_stochastic else 1
        predictions = np.stack([self.wrappers.predict_classes(model, x) for _ in range(call_count)])
        return float(np.mean(predictions == self.labels))

    def measure_case(self, case: WrapperCase) -> tuple[list[str], bool]:
        """Return the cells from "clean" to "seconds", and whether the case passed."""
        model = case.wrap(self.wrappers.load_network(case.base_model))
        examples = self.get_transfer_examples(case.base_model)
        clean_accuracy = self.measure_accuracy(model, self.x, is_stochastic=case.is_stochastic)
        transfer_accuracy = self.measure_accuracy(model, examples, is_stochastic=case.is_stochastic)
        result, seconds = time_call(self.run_auto, model, case.base_model)
        if math.isnan(result.robust_accuracy):
            auto_cell = f"inconclusive (upper bound {result.table.at[0, 'upper_bound']:.1%})"
            has_passed = True
        else:
            auto_cell = f"{result.robust_accuracy:.1%}"
            has_passed = result.robust_accuracy <= transfer_accuracy + TOLERANCE + ROUNDING_ERROR
        return [f"{clean_accuracy:.1%}", f"{transfer_accuracy:.1%}", auto_cell, f"{seconds:.0f}"], has_passed


def format_error(error: Exception) -> str:
    """Return the type and the message of `error` as the content of one Markdown cell."""
    message = " ".join(str(error).split()).replace("|", r"\|")
    return f"{type(error).__name__}: {message}"


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("--framework", choices=BACKEND_BY_FRAMEWORK, required=True)
    parser.add_argument("--images", type=int, default=24, help="images to attack")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="wrappers (default: all)")
    arguments = parser.parse_args()
    if arguments.images < 1:
        parser.error(f"--images must be at least 1, got {arguments.images}.")
    configure_process(BACKEND_BY_FRAMEWORK[arguments.framework])
    wrappers = importlib.import_module(f"{arguments.framework}_wrappers")
    names = select_names(parser, arguments.only, wrappers.CASES)
    benchmark = WrapperBenchmark(wrappers, arguments.images)

    print_row(HEADINGS)
    print_row(["---"] * len(HEADINGS))
    exit_status = 0
    for name in names:
        case = wrappers.CASES[name]
        try:
            cells, has_passed = benchmark.measure_case(case)
        except Exception as error:
            cells = ["", "", format_error(error), ""]
            has_passed = False
        print_row([name, case.base_model.name, *cells])
        if not has_passed:
            exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
