"""The directory of one run. Several processes may write to it at once, and any of them may be killed."""

import io
import json
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import BaseFileLock, Timeout

from ...core.atomic_io import TEMPORARY_SUFFIX, compute_sha256, write_bytes, write_text
from ...core.errors import ConfigError, VerificationError, require
from ..evaluation.audit_report import create_audit_report
from ..evaluation.audit_result import is_audit
from . import records
from .locks import create_lock, is_locked
from .records import FINISH_TIME_KEY, EvaluationRecord
from .table_files import write_csv

RESULTS_FILE = "results.h5"
CONFIG_FILE = "config.yaml"
AUDIT_FILE = "audit.json"
CLASS_ACCURACY_FILE = "class_accuracy.csv"
CURVE_FILE = "curve.csv"
PREVIEW_FILE = "clean_images.npy"
CHECKSUMS_FILE = "SHA256SUMS"
REQUEST_TIME_FILE = ".asked-for"
SHARD_DIRECTORY = "shards"
LOCK_DIRECTORY = ".locks"
WORKER_LOCK_PREFIX = "worker-"
REGISTRATION_LOCK_FILE = ".workers.lock"
"""Serializes the workers that enter and leave run directories. It is in the parent, which is not removed."""
POLL_INTERVAL_SECONDS = 0.2
_CHECKSUMMED_FILES = (CONFIG_FILE, RESULTS_FILE, AUDIT_FILE, CLASS_ACCURACY_FILE, CURVE_FILE, PREVIEW_FILE)


def compute_checksums(directory: Path) -> str:
    """Return the checksums of the run in `directory`, in the format that `sha256sum -c` reads."""
    paths = [directory / name for name in _CHECKSUMMED_FILES]
    return "".join(f"{compute_sha256(path)}  {path.name}\n" for path in paths if path.exists())


def check_checksums(directory: Path) -> None:
    """Raise `VerificationError` if a file of the run in `directory` does not match its checksum."""
    expected_lines = set((directory / CHECKSUMS_FILE).read_text().splitlines())
    actual_lines = set(compute_checksums(directory).splitlines())
    changed_files = sorted({line.rpartition(" ")[2] for line in expected_lines ^ actual_lines})
    require(not changed_files, f"{', '.join(changed_files)} changed after the run.", VerificationError)


def check_writable(directory: Path, setting_name: str = "out") -> None:
    """Create `directory`, and raise `ConfigError` naming `setting_name` unless it can hold locked files."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as temporary_directory:
            is_locked(Path(temporary_directory) / "lock")
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {directory} or lock files in it: {error.strerror}. "
            f"Choose another directory with {setting_name}=…"
        ) from error


def read_config(directory: Path) -> dict[str, Any]:
    """Return the `config.yaml` in `directory` as stored. Only `migrations` turns it into settings."""
    return yaml.safe_load((directory / CONFIG_FILE).read_text(encoding="utf-8"))


def get_last_request_time(directory: Path) -> float:
    """Return the Unix time at which a command last requested the run in `directory`, or 0 if unknown."""
    path = directory / REQUEST_TIME_FILE
    return float(path.read_text()) if path.exists() else 0.0


def list_run_directories(output_directory: Path) -> list[Path]:
    """Return the directories of the finished runs in `output_directory`, sorted by name."""
    return sorted(path.parent for path in output_directory.glob(f"*/{CHECKSUMS_FILE}"))


def require_finished_runs(output_directory: Path, run_count: int) -> None:
    """Raise `ConfigError` if `run_count`, the number of runs found in `output_directory`, is 0."""
    if run_count == 0:
        raise ConfigError(
            f"out={output_directory} contains no finished run. Set out to a directory of results."
        )


class RunDirectory:
    """Computes, stores and merges the shards of one run. Write only within `open_for_writing`.

    No worker removes a file while another worker is in the directory. The last one to leave cleans up.

    Args:
        path: The directory, which need not exist.
        reuse: Whether to use the shards and the result of other commands. If false, the shards are
            private to this object, and an existing result stays until the new one is complete.
    """

    def __init__(self, path: Path, *, reuse: bool) -> None:
        self.path = path
        self.reuse = reuse
        self.results_path = path / RESULTS_FILE
        self._worker_id = uuid.uuid4().hex
        self.shard_directory = path / (SHARD_DIRECTORY if reuse else f"{SHARD_DIRECTORY}-{self._worker_id}")

    def has_reusable_result(self) -> bool:
        """Return whether reuse is enabled and a finished result matches its checksums."""
        return self.reuse and self._is_finished()

    def record_request_time(self) -> None:
        """Make this run the one that the summary shows for its configuration."""
        write_text(self.path / REQUEST_TIME_FILE, repr(time.time()))

    @contextmanager
    def open_for_writing(self) -> Generator[None]:
        """Register this worker. The last one to exit removes temporary files and unusable shards."""
        registration_lock = create_lock(self.path.parent / REGISTRATION_LOCK_FILE)
        worker_lock = self._get_lock(f"{WORKER_LOCK_PREFIX}{self._worker_id}")
        try:
            with registration_lock:
                worker_lock.acquire()
            yield
        finally:
            with registration_lock:
                worker_lock.release()
                if not any(map(is_locked, self.path.glob(f"{LOCK_DIRECTORY}/{WORKER_LOCK_PREFIX}*"))):
                    self._clean_up()

    def compute_missing_shards(
        self,
        shard_slices: Sequence[slice],
        compute_shard: Callable[[slice], EvaluationRecord],
        on_shard_done: Callable[[slice, bool], None],
    ) -> None:
        """Compute each shard that is neither stored nor locked, then wait for the locked ones.

        A worker holds the lock of a shard while it computes. If the worker dies, the operating system
        releases the lock and another worker computes the shard.

        Args:
            shard_slices: All shards of the run.
            compute_shard: Evaluates one shard.
            on_shard_done: Receives each shard once it is stored, and whether it was reused.
        """
        pending = list(shard_slices)
        while pending:
            for shard_slice in list(pending):
                lock = self._get_lock(f"{self.shard_directory.name}-{shard_slice.start}")
                with suppress(Timeout), lock.acquire(blocking=False):
                    shard_path = self._get_shard_path(shard_slice)
                    is_reused = records.is_intact(shard_path) or self.has_reusable_result()
                    if not is_reused:
                        row_count = shard_slice.stop - shard_slice.start
                        records.write_records(shard_path, [compute_shard(shard_slice)], row_count=row_count)
                    pending.remove(shard_slice)
                    on_shard_done(shard_slice, is_reused)
            if pending:
                time.sleep(POLL_INTERVAL_SECONDS)

    def merge_shards(
        self, shard_slices: Sequence[slice], *, config: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> None:
        """Write the files of the finished run, unless another worker has.

        Args:
            shard_slices: All shards of the run, in order.
            config: The content of `config.yaml`.
            metadata: JSON values to store in `results.h5`, with the description of the run.
        """
        with self._get_lock("merge"):
            if not self.has_reusable_result():
                shards = (records.read_record(self._get_shard_path(rows)) for rows in shard_slices)
                self._write_files(shards, row_count=shard_slices[-1].stop, config=config, metadata=metadata)

    def write_record(
        self,
        record: EvaluationRecord,
        *,
        config: Mapping[str, Any],
        metadata: Mapping[str, Any],
        preview_images: np.ndarray,
    ) -> None:
        """Write a run that is in memory, as `merge_shards` does, with clean images for the report."""
        buffer = io.BytesIO()
        np.save(buffer, preview_images)
        with self._get_lock("merge"):
            write_bytes(self.path / PREVIEW_FILE, buffer.getvalue())
            row_count = len(record.arrays["index"])
            self._write_files([record], row_count=row_count, config=config, metadata=metadata)

    def _write_files(
        self,
        shards: Iterable[EvaluationRecord],
        *,
        row_count: int,
        config: Mapping[str, Any],
        metadata: Mapping[str, Any],
    ) -> None:
        records.write_records(
            self.results_path,
            shards,
            row_count=row_count,
            extra_metadata={**metadata, FINISH_TIME_KEY: time.time()},
        )
        record = records.read_predictions(self.results_path)
        write_csv(record.compute_class_accuracy(), self.path / CLASS_ACCURACY_FILE)
        if is_audit(record):
            write_text(self.path / AUDIT_FILE, json.dumps(create_audit_report(record), indent=2))
        if record.is_curve:
            # Deferred because Matplotlib is slow to import.
            from ..reporting.curve_plot import write_curve_plot

            curve = record.compute_curve()
            write_csv(curve, self.path / CURVE_FILE)
            write_curve_plot(curve, record, self.path / CURVE_FILE)
        write_text(self.path / CONFIG_FILE, yaml.safe_dump(dict(config), sort_keys=False))
        # Written last, because this file marks the run as finished.
        write_text(self.path / CHECKSUMS_FILE, compute_checksums(self.path))

    def _is_finished(self) -> bool:
        checksums_path = self.path / CHECKSUMS_FILE
        return (
            checksums_path.exists()
            and self.results_path.exists()
            and checksums_path.read_bytes() == compute_checksums(self.path).encode()
        )

    def _clean_up(self) -> None:
        """Remove what this worker and killed ones left. The shared shards of an unfinished run stay."""
        for temporary_path in list(self.path.rglob(f".*{TEMPORARY_SUFFIX}")):
            temporary_path.unlink()
        obsolete_directories = [self.path / LOCK_DIRECTORY, *self.path.glob(f"{SHARD_DIRECTORY}-*")]
        if (self.path / SHARD_DIRECTORY).exists() and self._is_finished():
            obsolete_directories.append(self.path / SHARD_DIRECTORY)
        for directory in obsolete_directories:
            shutil.rmtree(directory, ignore_errors=True)
        if not any(self.path.rglob("*.h5")):
            shutil.rmtree(self.path, ignore_errors=True)

    def _get_shard_path(self, shard_slice: slice) -> Path:
        return self.shard_directory / f"{shard_slice.start:08d}-{shard_slice.stop:08d}.h5"

    def _get_lock(self, name: str) -> BaseFileLock:
        return create_lock(self.path / LOCK_DIRECTORY / name)
