"""Finished work is never lost, and a stale or partial result is never reported."""

import errno
import random
import resource
import shutil
import signal
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from unmask.harness.evaluation import builder, sharding
from unmask.harness.evaluation.evaluation import Evaluation
from unmask.harness.evaluation.shard_tasks import SHARD_TASKS
from unmask.harness.storage.records import is_intact, read_record

CLEAN_JOB = ("dataset=mnist", "attack=none")
FGSM_JOB = ("dataset=mnist", "attack=fgsm", "epsilon=0.1")
SHARD_PATTERN = "*/shards/*.h5"
REUSED_RUN_MESSAGE = ": reused"
REUSED_SHARD_MESSAGE = "Using the stored shard"


@pytest.fixture
def small_shards(monkeypatch):
    """Split the 20 built-in digits into shards of 8, 8 and 4 images."""
    monkeypatch.setattr(sharding, "MAX_SHARD_SIZE", 8)


def read_arrays(output_directory):
    (path,) = output_directory.glob("*/results.h5")
    return read_record(path).arrays


def assert_same_arrays(output_directory, expected_directory):
    np.testing.assert_equal(read_arrays(output_directory), read_arrays(expected_directory))


def wait_until_shard_is_stored(output_directory, process):
    while not any(output_directory.glob(SHARD_PATTERN)):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def restore_default_sigint_handler():
    """A background job of a shell inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "stop_signal",
    [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)],
    ids=["kill", "ctrl-c"],
)
def test_run_job_resumes_after_signal_with_same_arrays(cli, many_digits, tmp_path, stop_signal):
    # The random start makes the result depend on the keys of each shard.
    job = ("attack=pgd", "attack.steps=2", "epsilon=0.1", *many_digits)
    process = cli.start_subprocess(*job, preexec_fn=restore_default_sigint_handler)
    wait_until_shard_is_stored(cli.out, process)
    process.send_signal(stop_signal)
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode != 0
    assert f"{REUSED_SHARD_MESSAGE} of images 0 to 499" in cli(*job)
    cli(*job, f"out={tmp_path / 'uninterrupted'}")
    assert_same_arrays(cli.out, tmp_path / "uninterrupted")


@pytest.mark.slow
def test_run_job_resumes_after_fifty_kills_at_random_times(cli, many_digits, tmp_path):
    job = ("attack=pgd", "attack.steps=3", "epsilon=0.1", *many_digits)
    expected_directory = tmp_path / "uninterrupted"
    cli(*job, f"out={expected_directory}")
    expected_accuracy = pd.read_csv(expected_directory / "summary.csv")["robust_accuracy"].item()
    rng = random.Random(0)
    for _ in range(50):
        stored_shards = list(cli.out.glob(SHARD_PATTERN))
        process = cli.start_subprocess(*job)
        process.stdout.readline()
        time.sleep(rng.uniform(0, 1.5))
        process.kill()
        process.communicate()
        if (cli.out / "summary.csv").exists():
            assert cli.read_summary()["robust_accuracy"].item() == expected_accuracy
        if any(cli.out.glob("*/SHA256SUMS")):
            assert_same_arrays(cli.out, expected_directory)
            shutil.rmtree(cli.out)
        else:
            assert all(map(is_intact, stored_shards))
    cli(*job)
    assert_same_arrays(cli.out, expected_directory)


@pytest.mark.slow
@pytest.mark.usefixtures("small_shards")
def test_run_job_recomputes_only_corrupt_shard_of_stochastic_defense(cli, tmp_path, monkeypatch):
    job = (*FGSM_JOB, "defense=sap")
    run_shard = Evaluation.run

    def interrupt_last_shard(self, shard_slice, report_progress):
        if shard_slice.start == 16:
            raise KeyboardInterrupt
        return run_shard(self, shard_slice, report_progress)

    with monkeypatch.context() as patch:
        patch.setitem(SHARD_TASKS, "evaluate", interrupt_last_shard)
        cli(*job, status=130)
    first_shard = min(cli.out.glob(SHARD_PATTERN))
    content = bytearray(first_shard.read_bytes())
    content[content.index(read_record(first_shard).arrays["x_adv"][0].tobytes())] ^= 1
    first_shard.write_bytes(content)
    output = cli(*job)
    assert "images 8 to 15" in output
    assert "images 0 to 7" not in output
    cli(*job, f"out={tmp_path / 'uninterrupted'}")
    assert_same_arrays(cli.out, tmp_path / "uninterrupted")


def test_run_job_omits_corrupt_result_from_summary_and_recomputes_it(cli):
    cli(*CLEAN_JOB)
    path = cli.get_run_directory() / "results.h5"
    path.write_bytes(path.read_bytes()[:5000])
    assert "corrupt" in cli(*CLEAN_JOB, "seed=1")
    assert list(cli.read_summary()["seed"]) == [1]
    cli(*CLEAN_JOB)
    assert list(cli.read_summary()["clean_accuracy"]) == [1, 1]


def test_run_job_keeps_shards_and_earlier_results_on_full_disk(cli, many_digits):
    cli(*CLEAN_JOB)
    # Each shard needs less than this limit, and the merged file needs more.
    with limit_file_size(2_500_000):
        message = cli.expect_error("attack=none", *many_digits)
    assert "space" in message
    assert len(cli.read_summary()) == 1
    assert cli("attack=none", *many_digits).count(REUSED_SHARD_MESSAGE) == 3


@pytest.mark.slow
def test_run_job_shares_output_directory_with_another_process(cli, many_digits):
    job = ("-m", "attack=fgsm", *many_digits)
    process = cli.start_subprocess(*job, "epsilon=0.1,0.2")
    wait_until_shard_is_stored(cli.out, process)
    cli(*job, "epsilon=0.1,0.3")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert list(cli.read_summary()["epsilon"]) == [0.1, 0.2, 0.3]
    cli("task=verify")


def test_run_job_reuses_result_only_while_data_is_unchanged(cli, digits, tmp_path):
    path = tmp_path / "digits.npz"
    job = ("dataset=npz", f"dataset.path={path}", "attack=none")
    np.savez(path, x=digits.pixels, y=digits.labels)
    assert REUSED_RUN_MESSAGE not in cli(*job)
    assert REUSED_RUN_MESSAGE in cli(*job)
    assert REUSED_RUN_MESSAGE not in cli(*job, "reuse=false")
    np.savez(path, x=digits.pixels, y=np.concatenate([9 - digits.labels[:5], digits.labels[5:]]))
    cli(*job)
    assert cli.read_summary()["clean_accuracy"].item() == 0.75
    np.savez(path, x=digits.pixels, y=digits.labels)
    assert REUSED_RUN_MESSAGE in cli(*job)
    assert cli.read_summary()["clean_accuracy"].item() == 1


def test_session_shares_model_within_one_command_only(cli):
    with mock.patch.object(
        builder, "load_model_source", wraps=builder.load_model_source
    ) as load_model_source:
        cli("-m", *CLEAN_JOB, "epsilon=0.1,0.2")
        assert load_model_source.call_count == 1
        cli(*CLEAN_JOB, "epsilon=0.3")
        assert load_model_source.call_count == 2


def test_run_job_marks_only_run_on_sample_images_as_fallback(cli, digits, tmp_path):
    np.savez(tmp_path / "digits.npz", x=digits.pixels, y=digits.labels)
    cli(*CLEAN_JOB)
    cli("dataset=npz", f"dataset.path={tmp_path / 'digits.npz'}", "attack=none")
    assert cli.read_summary()["fallback"].fillna("").tolist() == ["sample images", ""]


def test_run_job_rejects_file_system_without_locks(cli):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        assert "lock files" in cli.expect_error(*CLEAN_JOB)
