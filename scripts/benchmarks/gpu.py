"""Check that a GPU agrees with the CPU, and time it. Every measurement runs in a process of its own.

    python scripts/benchmarks/gpu.py [--backends torch jax] [--tiny] [stage ...]

agreement   `pgd` on `madry`, on the default device and with every GPU hidden
readme      the README's job, twice, because JAX keeps its compiled programs
training    a step of adversarial training of the wide ResNet, at scale=full
autoattack  `auto` against AutoAttack on that network, trained briefly. It needs `training` and pyautoattack.

It exits with status 1 if the devices disagree. `--tiny` only tests the script, and takes seconds on a CPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from benchmark_utils import create_parser, print_table, select_names

from unmask.core.backend.selection import BACKENDS

CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
MAX_DISAGREEMENT = 0.02
"""The fraction of the images on which rounding may change the outcome of an attack."""
SHORT_TRAINING_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class Sizes:
    agreement_image_count: int
    readme_overrides: tuple[str, ...]
    model_overrides: tuple[str, ...]
    training_steps: int
    autoattack_overrides: tuple[str, ...]


FULL_SIZES = Sizes(
    agreement_image_count=200,
    readme_overrides=(),
    model_overrides=("model=wrn_34_10", "defense=madry", "scale=full"),
    training_steps=300,
    autoattack_overrides=("n=32",),
)
TINY_SIZES = Sizes(
    agreement_image_count=4,
    readme_overrides=("n=2", "attack.steps=2"),
    model_overrides=("model=compact", "dataset=mnist", "defense=madry", "scale=full", "train.attack_steps=1"),
    training_steps=4,
    autoattack_overrides=("n=2", "epsilon=1"),
)


@dataclass(frozen=True)
class GpuBenchmark:
    directory: Path
    backend_names: list[str]
    sizes: Sizes

    def run_job(self, *overrides: str, output_name: str, environment: dict[str, str] | None = None) -> float:
        """Run the command line, and return its duration in seconds."""
        command = [sys.executable, "-c", "from unmask.harness.cli.main import main; exit(main())", *overrides]
        start_time = time.perf_counter()
        subprocess.run(
            [*command, f"out={self.directory / output_name}"],
            env=os.environ | (environment or {}),
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - start_time

    def read_correct_masks(self, output_name: str) -> np.ndarray:
        """Return whether each clean image (row 0) and each example (row 1) is classified correctly."""
        (path,) = (self.directory / output_name).rglob("results.h5")
        with h5py.File(path) as file:
            return np.stack([file[name][:, 0] == file["label"][:] for name in ("clean_pred", "adv_pred")])

    def check_agreement(self) -> None:
        job = ("defense=madry", "attack=pgd", "attack.steps=20", f"n={self.sizes.agreement_image_count}")
        self.run_job(*job, f"backend={self.backend_names[0]}", output_name="cpu", environment=CPU_ENVIRONMENT)
        expected = self.read_correct_masks("cpu")
        for name in self.backend_names:
            self.run_job(*job, f"backend={name}", output_name=name)
            actual = self.read_correct_masks(name)
            clean_count, attacked_count = (actual != expected).sum(axis=1)
            row = {
                "back end": name,
                "robust on the CPU": expected[1].sum(),
                "robust on the device": actual[1].sum(),
                "clean images that differ": clean_count,
                "examples that differ": attacked_count,
            }
            print_table([row])
            if clean_count or attacked_count > MAX_DISAGREEMENT * expected.shape[1]:
                sys.exit(f"backend={name} disagrees with the CPU.")

    def time_readme_job(self) -> None:
        for name in self.backend_names:
            job = ("defense=sap", "attack=eot_pgd", f"backend={name}", *self.sizes.readme_overrides)
            environment = {"JAX_COMPILATION_CACHE_DIR": str(self.directory / "jax_cache")}
            seconds = {
                f"{run} command, s": self.run_job(*job, output_name=f"{name}-{run}", environment=environment)
                for run in ("first", "second")
            }
            print_table([{"back end": name, **seconds}])

    def get_model_overrides(self) -> tuple[str, ...]:
        return (*self.sizes.model_overrides, f"weights_dir={self.directory / 'weights'}")

    def time_training_step(self) -> None:
        """The difference between a long and a short training excludes startup and compilation."""
        name = self.backend_names[-1]
        job = ("task=train", "n=8", f"backend={name}", *self.get_model_overrides())
        # Both trainings must compile.
        environment = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        short_seconds, long_seconds = (
            self.run_job(*job, f"train.steps={steps}", output_name="training", environment=environment)
            for steps in (SHORT_TRAINING_STEPS, self.sizes.training_steps)
        )
        step_seconds = (long_seconds - short_seconds) / (self.sizes.training_steps - SHORT_TRAINING_STEPS)
        print_table([{"back end": name, "startup, s": short_seconds, "training step, s": step_seconds}])

    def compare_with_autoattack(self) -> None:
        script = Path(__file__).with_name("autoattack.py")
        overrides = [override for override in self.get_model_overrides() if not override.startswith("train.")]
        subprocess.run([sys.executable, script, *overrides, *self.sizes.autoattack_overrides], check=True)


STAGES = {
    "agreement": GpuBenchmark.check_agreement,
    "readme": GpuBenchmark.time_readme_job,
    "training": GpuBenchmark.time_training_step,
    "autoattack": GpuBenchmark.compare_with_autoattack,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["jax", "torch"])
    parser.add_argument("--tiny", action="store_true", help="use the smallest sizes")
    arguments = parser.parse_args()
    stage_names = select_names(parser, arguments.stages, STAGES)
    if "autoattack" in stage_names and "training" not in stage_names:
        parser.error("The stage autoattack needs the weights of the stage training. Name both.")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = GpuBenchmark(
            Path(directory), arguments.backends, TINY_SIZES if arguments.tiny else FULL_SIZES
        )
        for name, run_stage in STAGES.items():
            if name in stage_names:
                run_stage(benchmark)


if __name__ == "__main__":
    main()
