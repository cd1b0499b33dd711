import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from support.cli import CliRunner
from unmask import configure_process
from unmask.data.arrays import read_npz
from unmask.data.catalog import SAMPLES


def pin_worker_to_core():
    """Threads that hand small batches to each other are much slower across busy cores than on one."""
    if "PYTEST_XDIST_WORKER" not in os.environ or not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ["PYTEST_XDIST_WORKER_COUNT"]) == len(cores):
        worker_index = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        os.sched_setaffinity(0, {cores[worker_index % len(cores)]})


pin_worker_to_core()
# pytest-xdist starts one worker for each core, so further threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
configure_process(os.environ.get("KERAS_BACKEND", "tensorflow"))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("fast_cases")
        if marker and item.callspec.id not in marker.args:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def cifar():
    return read_npz(SAMPLES / "cifar10.npz")


@pytest.fixture(scope="session")
def digits():
    return read_npz(SAMPLES / "mnist.npz")


@pytest.fixture(scope="session")
def real_data():
    """The directory with the complete data sets. Tests that need it are skipped without it."""
    directory = Path(os.environ.get("UNMASK_DATA", "missing"))
    if not (directory / "mnist").exists():
        pytest.skip("needs MNIST and CIFAR-10 in $UNMASK_DATA")
    return directory


@pytest.fixture
def cli(tmp_path, capsys):
    return CliRunner(tmp_path, capsys)


@pytest.fixture
def many_digits(tmp_path, digits):
    """Overrides for a data set of three shards."""
    rng = np.random.default_rng(0)
    indices = rng.integers(len(digits), size=1100)
    noise = rng.normal(0, 0.05, (len(indices), *digits.shape))
    x = (digits.to_float32()[indices] + noise).clip(0, 1).astype(np.float32)
    np.savez(tmp_path / "digits.npz", x=x, y=digits.labels[indices])
    return ["dataset=npz", f"dataset.path={tmp_path / 'digits.npz'}", "n=all"]
