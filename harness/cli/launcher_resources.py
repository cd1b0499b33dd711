"""The resources that a submitit job gets unless the user sets them."""

import os
from collections.abc import Mapping
from typing import Any

from ...core.backend.devices import list_visible_gpus, run_query
from ...core.errors import require

# submitit's own default stops a job after one hour.
TIMEOUT_MINUTES = 12 * 60
SLURM_CPU_COUNT = 4
SLURM_MEMORY_GB = 8
SLURM_MAX_REQUEUE_COUNT = 10
_GPU_OPTIONS = ("gres", "gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task")
_CPU_OPTIONS = ("cpus_per_task", "cpus_per_gpu")
_MEMORY_OPTIONS = ("mem", "mem_gb", "mem_per_cpu", "mem_per_gpu")
_DEFAULT_PARTITION_MARKER = "*"


def _has_gpus(partition_setting: str | None) -> bool:
    """Return whether each partition in the comma-separated list, or else the default one, has a GPU."""
    gpu_partitions = set()
    default_partitions = set()
    for line in run_query(["sinfo", "--noheader", "--format=%P %G"]):
        label, _, resources = line.partition(" ")
        name = label.removesuffix(_DEFAULT_PARTITION_MARKER)
        if name != label:
            default_partitions.add(name)
        if any(resource.startswith("gpu") for resource in resources.split(",")):
            gpu_partitions.add(name)
    partitions = set(partition_setting.split(",")) if partition_setting else default_partitions
    return bool(partitions) and partitions <= gpu_partitions


def get_slurm_defaults(launcher_settings: Mapping[str, Any], *, is_resumable: bool) -> dict[str, int]:
    """Return the `hydra.launcher` settings to add. Slurm rejects two requests for the same resource.

    Args:
        launcher_settings: `hydra.launcher` with the user's overrides.
        is_resumable: Whether a requeued job continues from its stored shards. If not, it would never finish.
    """
    sbatch_options = {
        name.replace("-", "_"): value
        for name, value in {**launcher_settings, **launcher_settings["additional_parameters"]}.items()
        if value is not None
    }
    defaults = {"timeout_min": TIMEOUT_MINUTES}
    if is_resumable:
        defaults["max_num_timeout"] = SLURM_MAX_REQUEUE_COUNT
    if sbatch_options.keys().isdisjoint(_CPU_OPTIONS):
        defaults["cpus_per_task"] = SLURM_CPU_COUNT
    if sbatch_options.keys().isdisjoint(_MEMORY_OPTIONS):
        defaults["mem_gb"] = SLURM_MEMORY_GB
    # For sbatch, the environment takes precedence over the script.
    partition_setting = os.environ.get("SBATCH_PARTITION") or sbatch_options.get("partition")
    if sbatch_options.keys().isdisjoint(_GPU_OPTIONS) and _has_gpus(partition_setting):
        defaults["gpus_per_node"] = 1
    return defaults


def assign_local_gpus(worker_count: int, gpus_per_worker: int | None) -> list[str]:
    """Return `CUDA_VISIBLE_DEVICES` for each local worker: the visible GPUs in rotation.

    Args:
        worker_count: The number of workers, which all run at once.
        gpus_per_worker: `hydra.launcher.gpus_per_node`. None means one, if there is any.

    Raises:
        ConfigError: Fewer GPUs are visible than one worker needs.
    """
    gpu_ids = list_visible_gpus()
    gpu_count = min(1, len(gpu_ids)) if gpus_per_worker is None else gpus_per_worker
    require(
        0 <= gpu_count <= len(gpu_ids),
        f"hydra.launcher.gpus_per_node={gpu_count} must be from 0 to {len(gpu_ids)}, the visible GPU count.",
    )
    return [
        ",".join(gpu_ids[(worker_index * gpu_count + offset) % len(gpu_ids)] for offset in range(gpu_count))
        for worker_index in range(worker_count)
    ]
