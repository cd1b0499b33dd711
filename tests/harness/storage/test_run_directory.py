import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.records import create_record
from unmask.harness.storage.records import read_record
from unmask.harness.storage.run_directory import RunDirectory

SHARD_SLICES = [slice(0, 2), slice(2, 4)]


def create_shard(shard_slice, value=0.0):
    record = create_record([1, 1], start=shard_slice.start)
    record.arrays["x_adv"] = np.full(2, value)
    return record


def complete_run(path, compute_shard=create_shard, *, reuse=True):
    directory = RunDirectory(path, reuse=reuse)
    with directory.open_for_writing():
        directory.compute_missing_shards(SHARD_SLICES, compute_shard, lambda shard_slice, is_reused: None)
        directory.merge_shards(SHARD_SLICES, config={}, metadata={})
    return directory


def fail_on_last_shard(shard_slice):
    if shard_slice == SHARD_SLICES[-1]:
        raise RuntimeError
    return create_shard(shard_slice, value=1.0)


def test_run_directory_gives_concurrent_workers_different_shards(tmp_path):
    barrier = threading.Barrier(2)
    computed_starts = []

    def compute_shard(shard_slice):
        computed_starts.append(shard_slice.start)
        barrier.wait(timeout=60)
        return create_shard(shard_slice)

    with ThreadPoolExecutor(2) as pool:
        directories = list(pool.map(lambda _: complete_run(tmp_path, compute_shard), range(2)))
    assert sorted(computed_starts) == [0, 2]
    assert directories[0].has_reusable_result()
    assert read_record(directories[0].results_path).arrays["index"].tolist() == [0, 1, 2, 3]


def test_run_directory_without_reuse_keeps_old_result_until_complete(tmp_path):
    directory = complete_run(tmp_path)
    with pytest.raises(RuntimeError):
        complete_run(tmp_path, fail_on_last_shard, reuse=False)
    assert list(tmp_path.rglob("*.h5")) == [directory.results_path]
    assert read_record(directory.results_path).arrays["x_adv"].tolist() == [0, 0, 0, 0]
    complete_run(tmp_path, lambda shard_slice: create_shard(shard_slice, value=2.0), reuse=False)
    assert read_record(directory.results_path).arrays["x_adv"].tolist() == [2, 2, 2, 2]


def test_run_directory_is_removed_if_failed_run_stored_nothing(tmp_path):
    with pytest.raises(RuntimeError):
        complete_run(tmp_path / "run", fail_on_last_shard, reuse=False)
    assert not (tmp_path / "run").exists()


def test_run_directory_does_not_reuse_edited_result(tmp_path):
    directory = complete_run(tmp_path)
    (tmp_path / "config.yaml").write_text("seed: 1\n")
    assert not directory.has_reusable_result()
