"""Time evaluations of increasing size, and every defense and attack, through both interfaces.

    python scripts/benchmarks/scaling.py [--backends ...] [--interfaces ...] [--groups ...] [--jobs ...]

Each job runs in a new process. The groups images, side and classes use an untrained network and smooth
random images. Overhead is the fraction of the attack and scoring time that is spent outside the
classifier and the defense, compilation included.
"""

import argparse
import json
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from benchmark_utils import Row, create_parser, load_run_spec, print_table, time_call

from unmask import configure_process, evaluate
from unmask.core.backend.selection import BACKENDS
from unmask.harness.config.overrides import load_run_config
from unmask.harness.config.registry import list_options

INTERFACES = ("cli", "python")
GROUPS = ("images", "side", "classes", "defenses", "attacks", "long")
DEFAULT_SIZES = {"images": 100, "side": 32, "classes": 10}
SIZES_BY_GROUP = {"images": (10, 100, 1000, 10_000), "side": (28, 96, 299), "classes": (2, 1000)}
SYNTHETIC_FILTERS_AND_STRIDES = ((32, 1), (64, 2), (128, 2))
SYNTHETIC_NOISE_SIZE = 6
DEFENSE_BY_ATTACK = {"ls_pga": "thermometer", "reparam": "defense_gan", "high_confidence": "lid"}
STEPS_BY_ATTACK = {"cw": 50, "reparam": 30, "spsa": 15, "square": 1000}
IMAGE_COUNT_BY_LONG_ATTACK = {"pgd": 500, "auto": 500, "square": 20}
FAST_DEFENSE_DEFAULT_N = 500


class Job(NamedTuple):
    """The overrides of a job, and the sizes of its synthetic model and data if it needs them."""

    name: str
    overrides: list[str]
    synthetic_sizes: dict[str, int] | None = None


def run_in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def write_synthetic_inputs(directory: Path, sizes: dict[str, int]) -> list[str]:
    """Save a model and images with its labels in `directory`. Return the overrides that select them."""
    configure_process("tensorflow")
    import keras
    from keras import layers, ops

    keras.utils.set_random_seed(0)
    image_size = (sizes["side"], sizes["side"])
    convolutions = [
        layers.Conv2D(filters, kernel_size=3, strides=stride, activation="relu")
        for filters, stride in SYNTHETIC_FILTERS_AND_STRIDES
    ]
    head = layers.Dense(sizes["classes"])
    model = keras.Sequential(
        [keras.Input((*image_size, 3)), *convolutions, layers.GlobalMaxPooling2D(), head]
    )
    noise_shape = (sizes["images"], SYNTHETIC_NOISE_SIZE, SYNTHETIC_NOISE_SIZE, 3)
    noise = np.random.default_rng(0).random(noise_shape, np.float32)
    pixels = np.rint(255 * ops.convert_to_numpy(ops.image.resize(noise, image_size))).astype(np.uint8)
    # Standardizing the logits balances the predicted classes.
    logits = model.predict(pixels / np.float32(255), batch_size=8, verbose=0)
    mean = logits.mean(axis=0)
    scale = logits.std(axis=0).mean()
    kernel, _ = head.get_weights()
    head.set_weights([kernel / scale, -mean / scale])
    model_path = directory / "model.keras"
    dataset_path = directory / "data.npz"
    model.save(model_path)
    np.savez(dataset_path, x=pixels, y=(logits - mean).argmax(axis=1))
    return ["model=keras", f"model.path={model_path}", "dataset=npz", f"dataset.path={dataset_path}"]


def get_defense_image_count(name: str) -> int:
    is_fast = load_run_config([f"defense={name}"]).default_n == FAST_DEFENSE_DEFAULT_N
    # With fewer images, the defense alone may misclassify all of them, and no attack would run.
    return 100 if is_fast else 4


def iterate_jobs(group: str) -> Iterator[Job]:
    if group in SIZES_BY_GROUP:
        overrides = ["n=all", "epsilon=0.001", "attack=pgd", "attack.steps=20"]
        for size in SIZES_BY_GROUP[group]:
            yield Job(f"{group} {size}", overrides, DEFAULT_SIZES | {group: size})
    elif group == "defenses":
        for name in list_options("defense"):
            if name != "custom":
                image_count = get_defense_image_count(name)
                yield Job(name, [f"defense={name}", "attack=bpda", "attack.steps=20", f"n={image_count}"])
    elif group == "attacks":
        for name in list_options("attack"):
            image_count = 2 if name == "reparam" else 20
            overrides = [
                f"attack={name}",
                f"defense={DEFENSE_BY_ATTACK.get(name, 'madry')}",
                f"n={image_count}",
            ]
            if name in STEPS_BY_ATTACK:
                overrides.append(f"attack.steps={STEPS_BY_ATTACK[name]}")
            yield Job(name, overrides)
    else:
        for name, image_count in IMAGE_COUNT_BY_LONG_ATTACK.items():
            yield Job(f"long {name}", [f"attack={name}", "defense=madry", f"n={image_count}"])


def measure_job(interface: str, overrides: list[str]) -> Row:
    """Run one evaluation in this process, which must not have loaded a back end."""
    run_spec = load_run_spec(*overrides)
    _, startup_seconds = time_call(configure_process, run_spec.config.backend)
    from profiler import Profiler

    from unmask.harness.cli.main import main as run_cli
    from unmask.harness.evaluation.model_builder import build_defended_classifier

    with Profiler() as profiler:
        if interface == "cli":
            # stdout is reserved for the benchmark's tables.
            with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(sys.stderr):
                _, wall_seconds = time_call(run_cli, [*overrides, f"out={output_directory}"])
                wall_seconds += startup_seconds
                summary = pd.read_csv(Path(output_directory) / "summary.csv").iloc[0]
        else:
            result, wall_seconds = time_call(
                evaluate,
                build_defended_classifier(run_spec),
                run_spec.dataset.to_array(),
                run_spec.dataset.labels,
                run_spec.threat,
                attack=run_spec.config.attack.instantiate() or "none",
            )
            summary = result.table.iloc[0]
    attack_seconds = float(summary["seconds"]) - profiler.profiling_seconds
    return {
        "wall, s": wall_seconds - profiler.profiling_seconds,
        "attack, s": attack_seconds,
        "forward_calls": int(summary["forward_calls"]),
        "gradient_calls": int(summary["gradient_calls"]),
        "overhead": f"{1 - profiler.model_seconds / attack_seconds:.0%}" if profiler.is_complete else "",
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def measure_group(group: str, arguments: argparse.Namespace) -> Iterator[Row]:
    for job in iterate_jobs(group):
        if arguments.jobs and job.name not in arguments.jobs:
            continue
        with tempfile.TemporaryDirectory() as directory:
            overrides = list(job.overrides)
            if job.synthetic_sizes:
                overrides += run_in_new_process(write_synthetic_inputs, Path(directory), job.synthetic_sizes)
            for backend_name, interface in product(arguments.backends, arguments.interfaces):
                metrics = run_in_new_process(measure_job, interface, [*overrides, f"backend={backend_name}"])
                row = {"job": job.name, "back end": backend_name, "interface": interface, **metrics}
                print(json.dumps(row), file=sys.stderr)
                yield row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--backends", nargs="+", default=BACKENDS, choices=BACKENDS)
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--groups", nargs="+", default=GROUPS, choices=GROUPS)
    parser.add_argument("--jobs", nargs="+", help="run only these jobs, such as sap or 'images 10'")
    arguments = parser.parse_args()
    for group in arguments.groups:
        if rows := list(measure_group(group, arguments)):
            print_table(rows)


if __name__ == "__main__":
    main()
