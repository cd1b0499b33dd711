import itertools
import shutil
from unittest import mock

import pandas as pd
import pytest

from support.paths import ROOT
from unmask.harness.storage import summary
from unmask.harness.storage.run_directory import RunDirectory
from unmask.harness.storage.runner import Session
from unmask.harness.storage.summary import SummaryBuilder, summarize_runs

(STORED_RUN,) = (ROOT / "tests" / "stored").glob("sap-*")


@pytest.fixture
def output_directory(tmp_path):
    """Two runs of the same configuration."""
    for name in ("first", "second"):
        shutil.copytree(STORED_RUN, tmp_path / name)
    return tmp_path


def test_summarize_runs_shows_most_recently_requested_run(output_directory, monkeypatch):
    for request_time, name in enumerate(["first", "second", "first"], start=2**40):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda now=request_time: now)
            RunDirectory(output_directory / name, reuse=True).record_request_time()
        assert list(summarize_runs(output_directory)["run"]) == [name]


def read_run_names(output_directory):
    return pd.read_csv(output_directory / "summary.csv")["run"].tolist()


def test_write_summary_rereads_only_changed_files_in_later_command(output_directory, capsys):
    SummaryBuilder().write_summary(output_directory)
    (output_directory / "second" / "results.h5").write_bytes(b"truncated")
    with mock.patch.object(summary, "read_predictions", wraps=summary.read_predictions) as read_predictions:
        SummaryBuilder().write_summary(output_directory)
    read_predictions.assert_called_once_with(output_directory / "second" / "results.h5")
    assert read_run_names(output_directory) == ["first"]
    assert "corrupt" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cache_content", [None, b"", b"[1]", b"\xff", b'{"other code": {"second": [0, 0, 0]}}']
)
def test_write_summary_does_not_depend_on_cache(output_directory, cache_content):
    SummaryBuilder().write_summary(output_directory)
    expected = (output_directory / "summary.csv").read_bytes()
    if cache_content is not None:
        (output_directory / summary.CACHE_FILE).write_bytes(cache_content)
    SummaryBuilder().write_summary(output_directory)
    assert (output_directory / "summary.csv").read_bytes() == expected


def test_session_postpones_summary_between_fast_jobs_and_writes_it_on_interrupt(
    output_directory, monkeypatch
):
    # Each reading advances the clock by one second, so a summary takes as long as a job.
    monkeypatch.setattr(summary, "time", mock.Mock(monotonic=itertools.count().__next__))
    with pytest.raises(KeyboardInterrupt), Session() as session:
        session.summary_builder.update_summary(output_directory)
        shutil.rmtree(output_directory / "second")
        session.summary_builder.update_summary(output_directory)
        assert read_run_names(output_directory) == ["second"]
        raise KeyboardInterrupt
    assert read_run_names(output_directory) == ["first"]


def test_write_summary_reports_file_that_another_program_holds(output_directory, capsys):
    with mock.patch.object(summary, "write_table", side_effect=PermissionError("summary.csv")):
        SummaryBuilder().write_summary(output_directory)
    assert "Close any program" in capsys.readouterr().err
