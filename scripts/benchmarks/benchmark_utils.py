"""Utilities for the benchmarks. Importing this module loads no back end.

Data sets are read from $UNMASK_DATA, as on the command line. A benchmark that may use only one core, as under
`taskset -c 0`, reports CPU time.
"""

import argparse
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from unmask.core.backend.hardware import count_usable_cores
from unmask.core.errors import make_unknown_name_error
from unmask.harness.config.overrides import load_run_config
from unmask.harness.config.run_spec import RunSpec
from unmask.harness.reporting.tables import format_markdown_table

if TYPE_CHECKING:
    from unmask.attacks.context import AttackContext

AUTOATTACK_CACHE_DIRECTORY = Path("results/runs/autoattack")

Row = dict[str, Any]
ReturnValue = TypeVar("ReturnValue")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def select_names(
    parser: argparse.ArgumentParser, names: Sequence[str], known_names: Collection[str]
) -> list[str]:
    """Return `names`, or all `known_names` if it is empty. Exit with an error for an unknown name."""
    for name in names:
        if name not in known_names:
            parser.error(str(make_unknown_name_error("benchmark", name, known_names)))
    return list(names or known_names)


def load_run_spec(*overrides: str) -> RunSpec:
    return RunSpec.from_config(load_run_config(overrides))


def load_undefended_classifier(run_spec: RunSpec) -> Any:
    """Return a new `KerasClassifier`, with nothing compiled, for the weights that `run_spec` selects."""
    from unmask.harness.evaluation.model_builder import load_model_source

    return load_model_source(run_spec.assets, include_defenses=False).model


def get_autoattack_cache_path(run_spec: RunSpec) -> Path:
    """Return the file of AutoAttack's examples for the weights and the threat model of `run_spec`."""
    threat = run_spec.threat
    return AUTOATTACK_CACHE_DIRECTORY / f"{run_spec.assets.model_file.stem}-{threat.norm}.npy"


def _read_clock() -> float:
    # On one core, CPU time equals the duration on an idle machine, and excludes other processes.
    return time.process_time() if count_usable_cores() == 1 else time.perf_counter()


def time_call(function: Callable[..., ReturnValue], *args: Any, **kwargs: Any) -> tuple[ReturnValue, float]:
    """Return the result of the call and its duration in seconds."""
    start_time = _read_clock()
    result = function(*args, **kwargs)
    return result, _read_clock() - start_time


def measure_min_seconds(function: Callable[..., Any], *args: Any, repeats: int = 3) -> float:
    """Return the shortest duration of `repeats` calls, after one warm-up call."""
    function(*args)
    return min(time_call(function, *args)[1] for _ in range(repeats))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    def format_cell(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    text_rows = [{heading: format_cell(value) for heading, value in row.items()} for row in rows]
    print(format_markdown_table(text_rows), flush=True)


@dataclass
class ReplayAttack:
    """Submits the examples of another tool, so that one scoring module scores every tool.

    Attributes:
        example_sets: Arrays of shape (N, H, W, C), each with one example for every image of the evaluation.
    """

    example_sets: Sequence[np.ndarray]

    def run(self, context: "AttackContext") -> None:
        from unmask.core.backend.active import to_arrays, to_tensors
        from unmask.core.norms import LpBall

        shard = context.shard
        ball = LpBall(context.threat.norm)
        epsilon = np.full(len(shard.x), context.threat.epsilon, np.float32)
        for examples in self.example_sets:
            # Other tools round differently, and some attacks are unbounded.
            projected = to_arrays(ball.project(*to_tensors((examples[shard.index], shard.x, epsilon))))
            indices = context.tracker.get_active_indices()
            context.tracker.submit_candidates(indices, projected[indices], "replay")
