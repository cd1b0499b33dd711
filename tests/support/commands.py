"""Replaces system commands, such as `nvidia-smi`, with shell scripts."""

import os


def install_mock_commands(directory, monkeypatch, scripts):
    """Put one executable for each name in `scripts` first on the PATH, and return their directory."""
    command_directory = directory / "bin"
    command_directory.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (command_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (command_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(command_directory), prepend=os.pathsep)
    return command_directory
