"""Distributes jobs with a Hydra launcher. Workers of the same job share its shards through `out`."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import hydra
from omegaconf import DictConfig

from ...core.backend.devices import VISIBLE_DEVICES_VARIABLE
from ...core.errors import UnmaskError, make_unknown_name_error, require
from ...core.imports import require_extra
from ..config.overrides import (
    CONFIG_MODULE,
    CONFIG_NAME,
    HYDRA_VERSION_BASE,
    compose_config,
    get_override_key,
    is_hydra_override,
    quote_value,
    to_plain_dict,
)
from ..config.run_config import RunConfig
from ..config.run_spec import RunSpec
from ..storage.run_directory import check_writable
from ..storage.runner import Session, run_job
from .console import print_stderr
from .launcher_resources import TIMEOUT_MINUTES, assign_local_gpus, get_slurm_defaults


class _Launcher(NamedTuple):
    required_module: str
    extra: str


_LAUNCHERS = {
    "ray": _Launcher("ray", "ray"),
    "submitit_slurm": _Launcher("submitit", "slurm"),
    "submitit_local": _Launcher("submitit", "slurm"),
}


def run_worker(config: RunConfig, environment: Mapping[str, str]) -> None:
    """Run one job in a worker process, with `environment` set first. The paths in `config` are absolute."""
    os.environ.update(environment)
    with Session() as session:
        run_job(RunSpec.from_config(config), session)


def _start_ray(launcher_settings: Mapping[str, Any]) -> list[str]:
    """Connect to Ray, and return the default overrides for its cluster."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_module("ray")
    try:
        ray.init(**{"include_dashboard": False, **launcher_settings["ray"]["init"]})
    except ConnectionError as error:
        raise UnmaskError(f"Cannot connect to Ray. Check hydra.launcher.ray.init.address. {error}") from error
    return ["+hydra.launcher.ray.remote.num_gpus=1"] if ray.cluster_resources().get("GPU") else []


def _get_slurm_overrides(launcher_settings: Mapping[str, Any], configs: Sequence[RunConfig]) -> list[str]:
    require(
        shutil.which("srun"),
        "hydra/launcher=submitit_slurm needs Slurm, but srun is not on the PATH. Run the command on a login "
        "node, or use hydra/launcher=submitit_local.",
    )
    is_resumable = all(config.reuse for config in configs)
    if not is_resumable:
        print_stderr(
            "Warning: reuse is false, so a job is not requeued at its time limit and starts again after "
            "preemption. Add reuse=true to resume from the stored shards."
        )
    defaults = get_slurm_defaults(launcher_settings, is_resumable=is_resumable)
    return [f"hydra.launcher.{key}={value}" for key, value in defaults.items()]


def _get_job_error_types(launcher_name: str) -> tuple[type[Exception], ...]:
    """Return the exceptions that mean that the scheduler rejected or lost a job."""
    if launcher_name == "ray":
        return (import_module("ray.exceptions").WorkerCrashedError,)
    submitit_utils = import_module("submitit.core.utils")
    return submitit_utils.UncompletedJobError, submitit_utils.FailedSubmissionError


def _validate_jobs(launcher_name: str, configs: Sequence[RunConfig]) -> None:
    if launcher_name not in _LAUNCHERS:
        raise make_unknown_name_error("launcher", launcher_name, _LAUNCHERS)
    for config in configs:
        require(
            config.is_evaluation,
            "A launcher distributes evaluations and audits. Run other tasks and experiments without one.",
        )
        require(
            config.reuse or config.workers == 1,
            f"workers={config.workers} share a run through its stored shards. Add reuse=true.",
        )
    require(
        launcher_name != "ray" or len({config.backend for config in configs}) == 1,
        "Ray reuses its processes, and a process can load only one back end. Run one sweep for each.",
    )
    launcher = _LAUNCHERS[launcher_name]
    require_extra(launcher.required_module, extra=launcher.extra, purpose=f"hydra/launcher={launcher_name}")
    for config in configs:
        RunSpec.from_config(config).validate()
        check_writable(config.output_directory)


def launch_sweep(launcher_name: str, configs: Sequence[RunConfig], overrides: Sequence[str]) -> None:
    """Run `config.workers` copies of each job through a launcher, and wait for them.

    Args:
        launcher_name: The value of `hydra/launcher`.
        configs: The jobs of the sweep.
        overrides: The command line. Only the overrides of Hydra's own settings are used.

    Raises:
        UnmaskError: The launcher is unavailable, or a job is invalid or cannot be distributed.
    """
    _validate_jobs(launcher_name, configs)
    hydra_overrides = [override for override in overrides if is_hydra_override(override)]
    launcher_config = compose_config(hydra_overrides, include_hydra=True).hydra.launcher
    worker_configs = [config for config in configs for _ in range(config.workers)]
    environments: list[dict[str, str]] = [{} for _ in worker_configs]
    if launcher_name == "ray":
        defaults = _start_ray(to_plain_dict(launcher_config))
    elif launcher_name == "submitit_slurm":
        defaults = _get_slurm_overrides(to_plain_dict(launcher_config, resolve=False), configs)
    else:
        defaults = [f"hydra.launcher.timeout_min={TIMEOUT_MINUTES}"]
        # submitit overwrites this variable with GPU 0 or with no GPU, so each worker sets it again.
        gpu_lists = assign_local_gpus(len(worker_configs), launcher_config.gpus_per_node)
        environments = [{VISIBLE_DEVICES_VARIABLE: gpu_list} for gpu_list in gpu_lists]
    defaults += ["hydra.sweep.dir=${out}/.launches/${now:%Y-%m-%d_%H-%M-%S}", "hydra.output_subdir=null"]
    user_keys = {get_override_key(override) for override in hydra_overrides}

    # The launcher pickles this function with the resolved jobs, so Hydra sweeps only over their index.
    @hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base=HYDRA_VERSION_BASE)
    def run_indexed_worker(hydra_config: DictConfig) -> None:
        run_worker(worker_configs[hydra_config.worker_index], environments[hydra_config.worker_index])

    # Otherwise Hydra replaces the exception of a job with an exit.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # `hydra.main` reads its arguments only from `sys.argv`.
    original_argv = sys.argv
    sys.argv = [
        original_argv[0],
        "--multirun",
        *hydra_overrides,
        *(override for override in defaults if get_override_key(override) not in user_keys),
        f"out={quote_value(str(configs[0].output_directory))}",
        f"+worker_index=range({len(worker_configs)})",
    ]
    try:
        run_indexed_worker()
    except _get_job_error_types(launcher_name) as error:
        raise UnmaskError(
            f"hydra/launcher={launcher_name} did not finish a job. The same command resumes from the "
            f"stored shards.\n{error}"
        ) from error
    finally:
        sys.argv = original_argv
