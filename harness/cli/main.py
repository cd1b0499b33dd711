"""The entry point of the `unmask` command. It imports no back end, so help and errors are immediate."""

import argparse
import errno
import shlex
import signal
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from textwrap import fill
from typing import NoReturn

import yaml

from ...core.errors import ConfigError, UnmaskError, require
from ..config.applicability import check_settings_apply
from ..config.overrides import expand_sweep, get_launcher_name, get_override_key, load_run_config
from ..config.registry import GROUPS, list_options, load_option
from ..config.run_config import RunConfig
from ..config.schema import TASKS
from .console import print_stderr
from .exit_status import EXIT_INTERRUPTED, EXIT_INVALID_INPUT, EXIT_SUCCESS, EXIT_TERMINATED

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_HELP_WIDTH = 100
_HELP_KEY_WIDTH = 19
_DESCRIBED_GROUPS = ("defense", "attack")
_DESCRIPTION = """\
unmask measures the adversarial robustness of defended image classifiers.

examples:
  unmask defense=sap attack=eot_pgd
  unmask -m defense=sap,thermometer epsilon=2/255,4/255,8/255
  unmask task=curve defense=madry epsilon=16/255
  unmask experiment=table1
  unmask task=audit model=keras model.path=mine.keras defense=custom defense.path=mine.py:purify
  unmask model=huggingface model.path=microsoft/resnet-50 dataset=nips17"""
_EXIT_STATUS_HELP = """\
exit status:
  0 success, 1 failed verification or experiment, 2 invalid input, 3 inconclusive, 4 below fail_below"""
_SETTING_HELP = {
    "epsilon": "a number or a fraction, for images in [0, 1] (default: from the defense)",
    "norm": "linf, l2",
    "targeted": "true, false",
    "quantize": "true restricts the examples to 8-bit images, which task=export can write",
    "fail_below": "exit with a non-zero status if the robust accuracy is below this fraction",
    "model.mean": "with model.std, the normalization that your model expects, as in [0.49,0.48,0.45]",
    "n": "the number of images, or all",
    "seed": "the seed of every random sample (default: 0)",
    "batch_size": "the maximum number of images in one model call (default: from the image size)",
    "backend": "tensorflow, jax, torch",
    "out": "the output directory (default: results/runs)",
    "data_dir": "the directory of the data sets (default: $UNMASK_DATA, else the user's cache directory)",
    "weights_dir": "the directory to which task=train writes",
    "download": "false disables all network access",
    "reuse": "false recomputes finished runs",
    "workers": "the number of workers for each job, with a launcher",
}


class _Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds the stack as Ctrl-C does, which removes temporary files and private shards."""


@contextmanager
def _raise_on_sigterm() -> Generator[None]:
    if threading.current_thread() is not threading.main_thread():
        # Only the main thread may set a signal handler.
        yield
        return

    def raise_terminated(*_: object) -> NoReturn:
        raise _Terminated

    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


class _ArgumentParser(argparse.ArgumentParser):
    """Reports a usage error like every other invalid input."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. Write settings as key=value; see --help.")


def _format_help_section(title: str, descriptions: dict[str, str]) -> str:
    lines = [f"{title}:"]
    for key, description in descriptions.items():
        label = f"  {key:{_HELP_KEY_WIDTH}}"
        text = fill(description, _HELP_WIDTH, initial_indent=label, subsequent_indent=" " * len(label))
        lines.append(text or label.rstrip())
    return "\n".join(lines)


def _format_settings_help() -> str:
    listed_groups = [group for group in GROUPS if group not in _DESCRIBED_GROUPS]
    choices = {"task": TASKS, **{group: list_options(group) for group in listed_groups}}
    descriptions = {key: ", ".join(values) for key, values in choices.items()} | _SETTING_HELP
    sections = [_format_help_section("settings", descriptions)]
    for group in _DESCRIBED_GROUPS:
        descriptions = {name: load_option(group, name).description for name in list_options(group)}
        sections.append(_format_help_section(f"{group}=", descriptions))
    return "\n\n".join([*sections, _EXIT_STATUS_HELP])


def _create_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="unmask",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a setting; see below")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run every combination of comma-separated values"
    )
    parser.add_argument("--cfg", action="store_true", help="print the resolved settings and run nothing")
    # argparse's own help and version actions call sys.exit, whereas `main` returns its status.
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument("-h", "--help", action="store_true", help="print this help")
    return parser


def _check_single_backend(configs: Sequence[RunConfig], overrides: Sequence[str]) -> None:
    """Raise `ConfigError`, with one command for each back end, if the jobs need several."""
    backends = sorted({config.backend for config in configs})
    if len(backends) == 1:
        return
    commands = []
    for backend in backends:
        model_names = ",".join(sorted({config.model.name for config in configs if config.backend == backend}))
        arguments = [
            f"model={model_names}" if get_override_key(override) == "model" else override
            for override in overrides
            if get_override_key(override) != "backend"
        ]
        commands.append(f"  unmask -m {shlex.join(arguments)} backend={backend}")
    raise ConfigError("\n".join(["A process can load only one back end. Run these in sequence:", *commands]))


def _run_command(argv: Sequence[str]) -> int:
    parser = _create_parser()
    arguments = parser.parse_intermixed_args(argv)
    if arguments.help:
        parser.epilog = _format_settings_help()
        print(parser.format_help(), end="")
        return EXIT_SUCCESS
    if arguments.version:
        print(version("unmask"))
        return EXIT_SUCCESS
    overrides = arguments.overrides
    if arguments.cfg:
        # Hydra users write `--cfg job`.
        overrides = [override for override in overrides if override != "job"]
    job_overrides = expand_sweep(overrides, is_sweep=arguments.multirun)
    configs = [load_run_config(job) for job in job_overrides]
    check_settings_apply(configs, overrides)
    if arguments.cfg:
        print(yaml.safe_dump_all((config.to_dict() for config in configs), sort_keys=False), end="")
        return EXIT_SUCCESS

    # Deferred because pandas and HDF5 are slow to import.
    from . import tasks

    if launcher_name := get_launcher_name(overrides):
        require(arguments.multirun, "hydra/launcher runs sweeps. Add -m.")
        return tasks.run_with_launcher(launcher_name, configs, overrides)
    for config in configs:
        require(config.workers == 1, f"workers={config.workers} needs a launcher. Add -m hydra/launcher=ray.")
    _check_single_backend(configs, overrides)
    return tasks.run_tasks(configs, job_overrides)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `unmask` command.

    Args:
        argv: The arguments after the program name. None reads `sys.argv`.

    Returns:
        The exit status. Invalid input is reported on standard error, without a traceback.
    """
    try:
        with _raise_on_sigterm():
            return _run_command(sys.argv[1:] if argv is None else argv)
    except UnmaskError as error:
        print_stderr(f"Error: {error}")
        return EXIT_INVALID_INPUT
    except PermissionError as error:
        print_stderr(
            f"Error: {error}. Check the file's permissions and close any program that has it open, then run "
            "the same command: finished shards are kept."
        )
        return EXIT_INVALID_INPUT
    except OSError as error:
        if error.errno not in _STORAGE_ERRNOS:
            raise
        print_stderr(
            f"Error: {error}. Free disk space or select another directory, then run the same command: "
            "finished shards are kept."
        )
        return EXIT_INVALID_INPUT
    except KeyboardInterrupt as interrupt:
        print_stderr("Interrupted. Run the same command to resume from the last finished shard.")
        return EXIT_TERMINATED if isinstance(interrupt, _Terminated) else EXIT_INTERRUPTED
