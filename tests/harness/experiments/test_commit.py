import shutil
import subprocess

import pytest

from unmask.harness.experiments.commit import describe_commit


@pytest.mark.skipif(shutil.which("git") is None, reason="needs Git")
def test_describe_commit_marks_changed_source_but_not_changed_results(tmp_path):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    assert describe_commit(tmp_path) == ""
    (tmp_path / "results").mkdir()
    for name in ("run.py", "results/table1.csv"):
        (tmp_path / name).write_text("first")
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "first")
    commit = run_git("log", "--format=%H")
    (tmp_path / "results" / "table1.csv").write_text("second")
    assert describe_commit(tmp_path) == commit
    assert describe_commit(tmp_path / "results") == ""
    (tmp_path / "run.py").write_text("second")
    assert describe_commit(tmp_path) == f"{commit}-dirty"
