"""A launcher must give the results of one process. Ray is bound to loopback and sends no requests."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from support.commands import install_mock_commands
from unmask.harness.storage.records import read_record

pytestmark = pytest.mark.slow

JOB = ("defense=sap", "attack=pgd", "attack.steps=3")
POLL_INTERVAL_SECONDS = 0.05
# Without a URL, Ray cannot send the report that says that usage reports are disabled.
RAY_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
TWO_NODE_CLUSTER_SOURCE = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
node["object_store_memory"] = 10**8
cluster = Cluster(initialize_head=True, head_node_args=node)
cluster.add_node(**node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def offline_environment(tmp_path_factory):
    """Environment variables under which Ray sends no request. A loopback proxy would receive any."""
    home_directory = tmp_path_factory.mktemp("home")
    # Without this file, Ray queries cloud metadata services even if usage reports are disabled.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": proxy_url, "https_proxy": proxy_url, "no_proxy": "127.0.0.1,localhost"}
        yield os.environ | RAY_OFFLINE_ENVIRONMENT | proxies | {"HOME": str(home_directory)}
        readable_sockets, _, _ = select.select([proxy], [], [], 0)
        assert not readable_sockets, "Ray sent a request."


@pytest.fixture(scope="module")
def ray_cluster(offline_environment):
    """The process ID of a two-node cluster, and the arguments that launch jobs on it."""
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    with subprocess.Popen(
        [sys.executable, "-c", TWO_NODE_CLUSTER_SOURCE],
        env=offline_environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        assert address.startswith("127.0.0.1:")
        launcher_argv = [
            "-m",
            "hydra/launcher=ray",
            f"hydra.launcher.ray.init.address='{address}'",
            "+hydra.launcher.ray.init._node_ip_address=127.0.0.1",
        ]
        yield process.pid, launcher_argv


def assert_matches_single_process(cli, overrides):
    reference_directory = cli.out.with_name("single_process")
    cli.call("-m", *overrides, f"out={reference_directory}")
    for run_name in cli.read_summary()["run"]:
        actual = read_record(cli.out / run_name / "results.h5").arrays
        expected = read_record(reference_directory / run_name / "results.h5").arrays
        for name in ("index", "clean_pred", "adv_pred", "x_adv"):
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def check_sweep(cli, launcher_argv, environment=None):
    sweep = (*JOB, "dataset=mnist", "epsilon=0.05,0.1")
    cli.run_in_subprocess(*launcher_argv, *sweep, env=environment)
    assert len(cli.read_summary()) == 2
    assert_matches_single_process(cli, sweep)


# Importing submitit here would reconfigure logging and close pytest's streams.
@pytest.mark.skipif(not find_spec("submitit"), reason="needs the slurm extra")
def test_launch_sweep_with_submitit_matches_single_process(cli):
    check_sweep(cli, ["-m", "hydra/launcher=submitit_local"])


def test_launch_sweep_with_ray_matches_single_process(cli, ray_cluster, offline_environment):
    _, launcher_argv = ray_cluster
    check_sweep(cli, launcher_argv, offline_environment)


def test_launch_sweep_with_ray_recovers_from_killed_worker(
    cli, ray_cluster, offline_environment, many_digits
):
    cluster_pid, launcher_argv = ray_cluster
    overrides = (*JOB, "epsilon=0.1", *many_digits)
    process = cli.start_subprocess(*launcher_argv, *overrides, "workers=2", env=offline_environment)
    while not list(cli.out.glob("*/*/[0-9]*.h5")):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(POLL_INTERVAL_SECONDS)
    lock_holders = [
        child
        for child in psutil.Process(cluster_pid).children(recursive=True)
        if any(".locks" in file.path for file in child.open_files())
    ]
    lock_holders[0].send_signal(signal.SIGKILL)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    assert_matches_single_process(cli, overrides)


MOCK_SBATCH = 'cp "$1" "$(dirname "$0")/job.sh"; echo "sbatch: error: invalid account" >&2; exit 1'
RECORDING_DEFENSE_SOURCE = """
import os
from pathlib import Path
Path(__file__).with_name("gpu-" + os.environ["CUDA_VISIBLE_DEVICES"]).touch()
defense = 3
"""


@pytest.mark.skipif(not find_spec("submitit"), reason="needs the slurm extra")
def test_launch_sweep_with_slurm_submits_resources_and_reports_rejection(cli, tmp_path, monkeypatch):
    scripts = {"sbatch": MOCK_SBATCH, "srun": "exit 1", "sinfo": "echo 'cpu* (null)'; echo 'fast gpu:4'"}
    command_directory = install_mock_commands(tmp_path, monkeypatch, scripts)
    launcher_argv = ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.partition=fast"]
    process = cli.start_subprocess(*launcher_argv, *JOB, "dataset=mnist")
    output, _ = process.communicate()
    assert process.returncode == 2, output
    assert "invalid account" in output
    assert "Traceback" not in output
    script = (command_directory / "job.sh").read_text()
    for option in ("cpus-per-task=4", "mem=8GB", "gpus-per-node=1", "partition=fast", "time=720"):
        assert f"#SBATCH --{option}\n" in script


@pytest.mark.skipif(not find_spec("submitit"), reason="needs the slurm extra")
def test_launch_sweep_with_submitit_keeps_visible_gpu_and_reports_job_error(cli, tmp_path, monkeypatch):
    install_mock_commands(tmp_path, monkeypatch, {"nvidia-smi": "echo GPU-a"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "57")
    (tmp_path / "mine.py").write_text(RECORDING_DEFENSE_SOURCE)
    job = ("dataset=mnist", "defense=custom", f"defense.path={tmp_path / 'mine.py'}:defense")
    process = cli.start_subprocess("-m", "hydra/launcher=submitit_local", *job)
    output, _ = process.communicate()
    assert (tmp_path / "gpu-57").exists(), output
    assert process.returncode == 2, output
    assert "Traceback" not in output
