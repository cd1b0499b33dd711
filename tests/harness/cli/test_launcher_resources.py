import pytest

from support.commands import install_mock_commands
from unmask.core.errors import ConfigError
from unmask.harness.cli.launcher_resources import assign_local_gpus, get_slurm_defaults

SINFO_SCRIPT = "printf 'gpu-login* (null)\\nfast gpu:a100:4(S:0-1)\\nmixed (null)\\nmixed tmp:1,gpu:2\\n'"


@pytest.fixture(autouse=True)
def mock_cluster(tmp_path, monkeypatch):
    install_mock_commands(
        tmp_path, monkeypatch, {"sinfo": SINFO_SCRIPT, "nvidia-smi": "printf 'GPU-a\\nGPU-b\\n'"}
    )
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def get_defaults(settings, *, is_resumable=True):
    return get_slurm_defaults({"additional_parameters": {}, **settings}, is_resumable=is_resumable)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, None),
        ({"partition": "fast"}, 1),
        ({"partition": "fast,mixed"}, 1),
        ({"partition": "fast,gpu-login"}, None),
        ({"partition": "fast", "gres": "gpu:2"}, None),
        ({"partition": "fast", "gpus_per_task": 1}, None),
        ({"additional_parameters": {"partition": "fast"}}, 1),
    ],
)
def test_get_slurm_defaults_requests_gpu_only_where_partition_has_one(settings, expected):
    assert get_defaults(settings).get("gpus_per_node") == expected


def test_get_slurm_defaults_adds_only_resources_that_user_omitted():
    assert get_defaults({}) == {"timeout_min": 720, "max_num_timeout": 10, "cpus_per_task": 4, "mem_gb": 8}
    settings = {"cpus_per_gpu": 2, "additional_parameters": {"mem-per-cpu": "1G"}}
    assert get_defaults(settings, is_resumable=False) == {"timeout_min": 720}


@pytest.mark.parametrize(
    ("visible_devices", "gpus_per_worker", "expected"),
    [
        (None, None, ["GPU-a", "GPU-b", "GPU-a"]),
        ("1", None, ["1", "1", "1"]),
        ("1,0", 2, ["1,0", "1,0", "1,0"]),
        ("1,0", 0, ["", "", ""]),
        ("", None, ["", "", ""]),
        ("-1", None, ["", "", ""]),
    ],
)
def test_assign_local_gpus_respects_visible_devices(monkeypatch, visible_devices, gpus_per_worker, expected):
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert assign_local_gpus(worker_count=3, gpus_per_worker=gpus_per_worker) == expected


def test_assign_local_gpus_rejects_more_gpus_than_are_visible():
    with pytest.raises(ConfigError, match="from 0 to 2"):
        assign_local_gpus(worker_count=1, gpus_per_worker=3)
