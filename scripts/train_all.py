"""Train all built-in weights, ordered so that each warm start finds its initial weights.

    python scripts/train_all.py [key=value ...]

The overrides, such as `weights_dir=models/weights`, apply to every job. After an interruption, the same
command resumes the recipe that was running.
"""

import sys

from unmask.harness.cli.main import main as run_cli

DEFENSES_BY_DATASET = {
    "cifar10": (
        "none",
        "madry",
        "thermometer",
        "thermometer_adv",
        "cascade",
        "pixeldefend",
        "lid",
        "quilting",
    ),
    "mnist": ("none", "madry", "defense_gan"),
}


def main(overrides: list[str]) -> int:
    """Return the exit status. The command line calls `configure_process` for each job."""
    sweeps = [
        [f"dataset={dataset}", f"defense={','.join(defenses)}"]
        for dataset, defenses in DEFENSES_BY_DATASET.items()
    ]
    for sweep in [*sweeps, ["dataset=cifar10", "model=resnet20"]]:
        status = run_cli(["-m", "task=train", *sweep, *overrides])
        if status:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
