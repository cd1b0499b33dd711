"""Measures the CPU time of a command in an empty output directory and in one with many runs."""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from unmask.harness.storage.records import DESCRIPTION_KEY, METADATA_ATTRIBUTE
from unmask.harness.storage.run_directory import RESULTS_FILE, list_run_directories
from unmask.harness.storage.summary import SummaryBuilder

RUN_SCRIPT = Path(__file__).parents[2] / "run.py"
CHEAPEST_JOB = ("dataset=mnist", "attack=none", "n=20", "download=false")


def measure_command(output_directory: Path, *, seed: int) -> float:
    """Return the CPU seconds of one command."""
    command = [sys.executable, RUN_SCRIPT, *CHEAPEST_JOB, f"seed={seed}", f"out={output_directory}"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def add_copies(output_directory: Path, seeds: range) -> None:
    """Copy the only run once for each seed, and leave the summary as their commands would have."""
    (original,) = list_run_directories(output_directory)
    for seed in seeds:
        directory = shutil.copytree(original, output_directory / f"copy-{seed}")
        with h5py.File(directory / RESULTS_FILE, "r+") as file:
            metadata = json.loads(np.asarray(file.attrs[METADATA_ATTRIBUTE]).item())
            metadata[DESCRIPTION_KEY]["seed"] = seed
            file.attrs[METADATA_ATTRIBUTE] = np.bytes_(json.dumps(metadata))
    SummaryBuilder().write_summary(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="the number of runs in the full directory")
    run_count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory)
        for label, seed in {"first run": 0, f"run {run_count}": run_count - 1}.items():
            if seed:
                add_copies(output_directory, range(1, seed))
            computed_seconds = measure_command(output_directory, seed=seed)
            reused_seconds = measure_command(output_directory, seed=seed)
            print(f"{label}: {computed_seconds:.1f} s computed, {reused_seconds:.1f} s reused")


if __name__ == "__main__":
    main()
