"""Runs the jobs of an experiment: the user's overrides, followed by those that the experiment selects."""

from collections.abc import Sequence

from ...core.errors import require
from ..config.overrides import get_override_key, load_run_config
from ..config.run_config import RunConfig
from ..config.run_spec import RunSpec
from ..storage.runner import CompletedRun, Session, run_job

EXPERIMENT_CONTROLLED_KEYS = ("defense", "attack", "dataset", "model", "epsilon", "norm", "targeted", "task")
EXPERIMENT_ONLY_KEYS = ("experiment", "table1")


def get_shared_overrides(experiment: str, overrides: Sequence[str]) -> list[str]:
    """Return the user's `overrides` that apply to every job of `experiment`.

    Raises:
        ConfigError: An override sets a key that the experiment selects for each job.
    """
    shared_overrides = []
    for override in overrides:
        key = get_override_key(override)
        root_key = key.partition(".")[0]
        require(
            root_key not in EXPERIMENT_CONTROLLED_KEYS,
            f"experiment={experiment} chooses {key} for each of its rows. Remove '{override}', "
            "or run your own sweep with -m.",
        )
        if root_key not in EXPERIMENT_ONLY_KEYS:
            shared_overrides.append(override)
    return shared_overrides


def uses_experiment_size(config: RunConfig) -> bool:
    """Return whether the experiment selects the number of images, rather than the user or the defense."""
    return config.n is None and config.scale == "quick"


def count_available_images(overrides: Sequence[str], requested_count: int) -> int:
    """Return `requested_count`, or the size of the data set of the job `overrides` if that is smaller."""
    config = load_run_config(overrides)
    return len(config.create_dataset_loader().select(None, requested_count, config.seed).images)


def run_experiment_job(overrides: Sequence[str], session: Session) -> CompletedRun:
    """Compute or reuse the job `overrides`. Of two overrides with the same key, the later one applies."""
    return run_job(RunSpec.from_config(load_run_config(overrides)), session)
