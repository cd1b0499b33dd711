"""Several workers on one run directory, with forced interleavings and with kills."""

import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.records import create_record
from unmask.core.atomic_io import atomic_write
from unmask.harness.storage.records import read_record
from unmask.harness.storage.run_directory import RunDirectory

WORKER_COUNT = 8
KILL_COUNT = 4
ROUND_COUNT = 20
SHARD_SIZE = 5
SHARD_SLICES = [slice(start, start + SHARD_SIZE) for start in range(0, 12 * SHARD_SIZE, SHARD_SIZE)]
TIMEOUT_SECONDS = 300
FINISHED_FILES = [".asked-for", "SHA256SUMS", "class_accuracy.csv", "config.yaml", "results.h5"]
# Forking skips the import of the back end, which these workers do not use.
FORK_CONTEXT = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def compute_shard(shard_slice):
    is_robust = np.random.default_rng(shard_slice.start).random(SHARD_SIZE) < 0.5
    return create_record(is_robust, start=shard_slice.start)


def run_worker(path, compute=compute_shard, *, reuse=True):
    directory = RunDirectory(path, reuse=reuse)
    with directory.open_for_writing():
        if not directory.has_reusable_result():
            directory.compute_missing_shards(SHARD_SLICES, compute, lambda shard_slice, is_reused: None)
            directory.merge_shards(SHARD_SLICES, config={}, metadata={})
        directory.record_request_time()


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_atomic_write_uses_different_temporary_files_for_same_process_id(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path) as first_path:
        first_path.write_text("first")
        with atomic_write(path) as second_path:
            second_path.write_text("second")
    assert path.read_text() == "first"


def test_worker_keeps_temporary_file_of_another_worker(tmp_path):
    path = tmp_path / "run"
    with (
        RunDirectory(path, reuse=True).open_for_writing(),
        atomic_write(path / ".asked-for") as temporary_path,
    ):
        temporary_path.write_text("1")
        run_worker(path)
    assert (path / ".asked-for").read_text() == "1"
    assert list_file_names(path) == FINISHED_FILES


def test_failing_worker_keeps_directory_and_locks_of_another_worker(tmp_path):
    path = tmp_path / "run"
    is_computing = threading.Event()
    may_continue = threading.Event()
    failed_starts = []

    def compute_after_signal(shard_slice):
        is_computing.set()
        assert may_continue.wait(TIMEOUT_SECONDS)
        return compute_shard(shard_slice)

    def fail(shard_slice):
        failed_starts.append(shard_slice.start)
        raise RuntimeError

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_worker, path, compute_after_signal)
        assert is_computing.wait(TIMEOUT_SECONDS)
        for _ in range(2):
            with pytest.raises(RuntimeError):
                run_worker(path, fail)
        may_continue.set()
        future.result()
    # The second failing worker still found the first shard locked.
    assert failed_starts == [SHARD_SIZE, SHARD_SIZE]
    assert list_file_names(path) == FINISHED_FILES


def test_worker_keeps_private_shards_of_live_worker(tmp_path):
    def compute_while_another_worker_finishes(shard_slice):
        if shard_slice == SHARD_SLICES[-1]:
            run_worker(tmp_path / "run", reuse=False)
        return compute_shard(shard_slice)

    run_worker(tmp_path / "run", compute_while_another_worker_finishes, reuse=False)
    assert list_file_names(tmp_path / "run") == FINISHED_FILES


def test_worker_removes_private_shards_of_killed_worker(tmp_path):
    path = tmp_path / "run"

    def compute_until_killed(shard_slice):
        if shard_slice.start:
            os.kill(os.getpid(), signal.SIGKILL)
        return compute_shard(shard_slice)

    process = FORK_CONTEXT.Process(
        target=run_worker, args=(path, compute_until_killed), kwargs={"reuse": False}
    )
    process.start()
    process.join(TIMEOUT_SECONDS)
    assert len(list(path.glob("shards-*/*.h5"))) == 1
    run_worker(path, reuse=False)
    assert list_file_names(path) == FINISHED_FILES


@pytest.mark.slow
def test_eight_workers_with_kills_give_result_of_one_process(tmp_path):
    def compute_slowly(shard_slice):
        time.sleep(0.05)
        return compute_shard(shard_slice)

    run_worker(tmp_path / "expected")
    expected = read_record(tmp_path / "expected" / "results.h5").arrays
    rng = random.Random(0)
    killed_count = 0
    for round_index in range(ROUND_COUNT):
        path = tmp_path / str(round_index)
        processes = [
            FORK_CONTEXT.Process(target=run_worker, args=(path, compute_slowly)) for _ in range(WORKER_COUNT)
        ]
        for process in processes:
            process.start()
        victims = rng.sample(processes, KILL_COUNT)
        for process in victims:
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            assert process.exitcode in ((0, -signal.SIGKILL) if process in victims else (0,))
            killed_count += process.exitcode != 0
        np.testing.assert_equal(read_record(path / "results.h5").arrays, expected)
        run_worker(path)
        assert list_file_names(path) == FINISHED_FILES
    assert killed_count >= ROUND_COUNT


@pytest.mark.slow
def test_eight_commands_with_kills_give_result_of_one_command(cli, many_digits, tmp_path):
    job = ("attack=pgd", "attack.steps=3", "epsilon=0.1", *many_digits)
    processes = [cli.start_subprocess(*job) for _ in range(WORKER_COUNT)]
    while not any(cli.out.glob("*/.locks/shards-*")) and processes[0].poll() is None:
        time.sleep(0.01)
    for process in processes[:KILL_COUNT]:
        process.kill()
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes[KILL_COUNT:]] == [0] * (WORKER_COUNT - KILL_COUNT), (
        outputs
    )
    cli(*job, f"out={tmp_path / 'expected'}")
    (expected_path,) = tmp_path.glob("expected/*/results.h5")
    actual_path = cli.get_run_directory() / "results.h5"
    np.testing.assert_equal(read_record(actual_path).arrays, read_record(expected_path).arrays)
    assert list_file_names(actual_path.parent) == FINISHED_FILES


@pytest.mark.slow
def test_sigterm_leaves_no_private_shards(cli, many_digits):
    process = cli.start_subprocess(
        "attack=pgd", "attack.steps=20", "epsilon=0.01", "reuse=false", *many_digits
    )
    while not any(cli.out.glob("*/shards-*/*.h5")):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)
    process.terminate()
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode != 0
    assert [path for path in cli.out.iterdir() if path.is_dir()] == []
