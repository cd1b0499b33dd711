"""Runs the `unmask` command in tests."""

import subprocess
import sys

import pandas as pd

from support.paths import ROOT
from unmask.harness.cli.exit_status import EXIT_INVALID_INPUT
from unmask.harness.cli.main import main


class CliRunner:
    """The command line, with its own `out` and `data_dir` under `directory` and with downloads disabled."""

    def __init__(self, directory, capsys):
        self.out = directory / "out"
        self.data = directory / "data"
        self.capsys = capsys

    def build_argv(self, overrides):
        """Return `overrides` as strings, followed by the runner's defaults for the keys that they omit."""
        argv = [str(override) for override in overrides]
        given_keys = {argument.partition("=")[0] for argument in argv}
        defaults = {"out": self.out, "data_dir": self.data, "download": "false"}
        return argv + [f"{key}={value}" for key, value in defaults.items() if key not in given_keys]

    def call(self, *overrides, status=0):
        """Run the command in this process, assert its exit status, and return stdout followed by stderr."""
        actual_status = main(self.build_argv(overrides))
        output = "".join(self.capsys.readouterr())
        assert actual_status == status, output
        return output

    __call__ = call

    def expect_error(self, *overrides):
        """Assert that the command reports invalid input exactly once, and return its output."""
        output = self.call(*overrides, status=EXIT_INVALID_INPUT)
        assert output.count("Error:") == 1, output
        return output

    def start_subprocess(self, *overrides, **popen_options):
        """Start `run.py`, with stderr merged into the stdout pipe."""
        command = [sys.executable, ROOT / "run.py", *self.build_argv(overrides)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **popen_options
        )

    def run_in_subprocess(self, *overrides, **popen_options):
        """Run `run.py`, assert that it succeeds, and return its output."""
        process = self.start_subprocess(*overrides, **popen_options)
        output, _ = process.communicate()
        assert process.returncode == 0, output
        return output

    def read_summary(self):
        """Return `summary.csv` as a data frame."""
        return pd.read_csv(self.out / "summary.csv", dtype={"overrides": str}).fillna({"overrides": ""})

    def get_run_directory(self):
        """Return the directory of the only run in the summary."""
        (run_name,) = self.read_summary()["run"]
        return self.out / run_name
