"""The installed package works outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from support.paths import ROOT

NON_PACKAGE_DIRECTORIES = ("build", "docs", "results", "scripts", "tests")
README_JOB = ("defense=sap", "attack=eot_pgd")


def build_wheel(directory):
    # Building in a copy keeps `build/` out of the checkout.
    source_directory = directory / "source"
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *NON_PACKAGE_DIRECTORIES)
    shutil.copytree(ROOT, source_directory, ignore=ignored)
    subprocess.run(
        ["uv", "build", "--quiet", "--wheel", "--out-dir", directory, source_directory], check=True
    )
    (wheel_path,) = directory.glob("*.whl")
    return wheel_path


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    expected = {"unmask"}
    for top_level_file in ROOT.glob("*/__init__.py"):
        for path in top_level_file.parent.rglob("*.py"):
            expected.add(".".join(["unmask", *path.parent.relative_to(ROOT).parts]))
    assert set(listed) == expected


@pytest.mark.skipif(not shutil.which("uv") or not (ROOT / ".git").exists(), reason="needs uv and a checkout")
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_command_runs_sweep(cli, tmp_path, source):
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    site_directory = tmp_path / "site"
    install_options = ["--quiet", "--python", sys.executable, "--no-deps", "--target", site_directory]
    subprocess.run(["uv", "pip", "install", *install_options, requirement], check=True)
    assert (site_directory / "unmask" / "py.typed").exists()
    argv = cli.build_argv(["-m", *README_JOB, "n=4", "epsilon=0,8/255"])
    subprocess.run(
        [site_directory / "bin" / "unmask", *argv],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site_directory)},
        check=True,
    )
    unperturbed_accuracy, perturbed_accuracy = cli.read_summary()["robust_accuracy"]
    assert perturbed_accuracy < 0.1 < 0.7 < unperturbed_accuracy
    assert (cli.out / "report.html").exists()


COMMANDS_BY_EXTRA = {
    "jax": "backend=jax",
    "torch": "task=audit model=torch model.path=mine.py:build",
    "huggingface": "model=huggingface model.path=microsoft/resnet-50",
    "ray": "-m hydra/launcher=ray",
    "slurm": "-m hydra/launcher=submitit_slurm",
}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.parametrize(
    ("python_version", "resolution", "runs_manual"),
    [("3.11", "lowest-direct", True), ("3.13", "highest", False)],
    ids=["lowest", "python3.13"],
)
def test_install_without_extras_runs_documented_commands(
    cli, real_data, tmp_path, python_version, resolution, runs_manual
):
    environment_directory = tmp_path / "venv"
    create_command = ["uv", "venv", "--quiet", "--no-project", "--no-python-downloads", environment_directory]
    if subprocess.run([*create_command, "--python", python_version]).returncode:
        pytest.skip(f"needs python{python_version} on the PATH")
    # `lowest-direct` applies to the dependencies only if they are read from the project file.
    requirements = ["--resolution", resolution, "-r", ROOT / "pyproject.toml", build_wheel(tmp_path)]
    subprocess.run(
        ["uv", "pip", "install", "--quiet", "--python", environment_directory, *requirements], check=True
    )
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KERAS_BACKEND")
    }

    def run_command(*overrides, status=0):
        command = [environment_directory / "bin" / "unmask", *cli.build_argv(overrides)]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == status, process.stdout + process.stderr
        return process.stderr

    run_command(*README_JOB)
    (row,) = cli.read_summary().to_dict("records")
    assert row["robust_accuracy"] < 0.1 < 0.7 < row["clean_accuracy"]
    for extra, command in COMMANDS_BY_EXTRA.items():
        assert f"pip install '.[{extra}]'" in run_command(*command.split(), status=2)
    if runs_manual:
        command = [environment_directory / "bin" / "python", "-m", "support.documented_commands"]
        subprocess.run(
            [*command, f"data_dir={real_data}"],
            cwd=tmp_path,
            env=environment | {"PYTHONPATH": str(ROOT / "tests")},
            check=True,
        )
