"""Dispatches each job to its task and prints the results."""

from collections.abc import Sequence

from ...core.errors import require
from ..config.run_config import RunConfig
from ..config.run_spec import RunSpec
from ..evaluation.audit_report import create_audit_report, format_audit_report
from ..evaluation.audit_result import is_audit
from ..evaluation.metrics import Status
from ..experiments.table1 import run_table1
from ..reporting.formatting import format_summary_row
from ..storage.run_directory import CURVE_FILE
from ..storage.runner import CompletedRun, Session, load_completed_run, run_job
from ..storage.verify import verify_results
from .console import print_stderr, print_stdout, print_table
from .exit_status import (
    EXIT_BELOW_THRESHOLD,
    EXIT_FAILURE,
    EXIT_INCONCLUSIVE,
    EXIT_SUCCESS,
    combine_exit_statuses,
)
from .launcher import launch_sweep
from .train import run_training


def _print_runs(runs: Sequence[CompletedRun]) -> None:
    print_table([format_summary_row(run.get_summary_row()) for run in runs])
    for warning in dict.fromkeys(warning for run in runs for warning in run.warnings):
        print_stdout(warning)
    for run in runs:
        if is_audit(run.record):
            print_stdout("\n".join(format_audit_report(create_audit_report(run.record))))
        if run.record.is_curve:
            print_stdout(f"Curve: {run.directory / CURVE_FILE} (also .png and .pdf)")
    directory = runs[0].directory
    print_stdout(f"Results: {directory if len(runs) == 1 else directory.parent / 'summary.csv'}")


def _check_run(run: CompletedRun, fail_below: float | None) -> int:
    """Return the exit status for `run`, and print why if it is below the threshold."""
    if run.record.get_status() == Status.INCONCLUSIVE:
        return EXIT_INCONCLUSIVE
    robust_accuracy = run.record.compute_metrics()["robust_accuracy"]
    if fail_below is not None and robust_accuracy < fail_below:
        print_stdout(
            f"FAIL  {run.directory.name}: robust_accuracy={robust_accuracy:.4g} is lower than "
            f"fail_below={fail_below:g}."
        )
        return EXIT_BELOW_THRESHOLD
    return EXIT_SUCCESS


def _present_runs(configs: Sequence[RunConfig], runs: Sequence[CompletedRun]) -> int:
    """Print the run of each of `configs`, and return the exit status."""
    _print_runs(list({run.directory: run for run in runs}.values()))
    return combine_exit_statuses(
        _check_run(run, config.fail_below) for config, run in zip(configs, runs, strict=True)
    )


def _run_stored_task(config: RunConfig) -> None:
    # Deferred because SciPy is slow to import.
    from .stored_runs import run_comparison, run_export

    run_task = run_export if config.task == "export" else run_comparison
    run_task(config)


def _run_report(config: RunConfig) -> None:
    # Deferred because Matplotlib is slow to import, and a single evaluation does not need it.
    from ..reporting.html import write_report

    print_stdout(f"Report: {write_report(config)}")


def _run_experiment(config: RunConfig, overrides: Sequence[str], session: Session) -> bool:
    # Deferred for the same reason as in `_run_report`.
    from ..experiments.figure1 import run_figure1

    run_experiment = run_table1 if config.experiment == "table1" else run_figure1
    succeeded = run_experiment(config, overrides, session)
    _run_report(config)
    return succeeded


def _run_evaluations(configs: Sequence[RunConfig], session: Session) -> int:
    is_sweep = len(configs) > 1
    if is_sweep:
        # Report a missing file before any job runs. The specs are not kept, because each holds its images.
        for config in configs:
            RunSpec.from_config(config).validate()
    status = _present_runs(configs, [run_job(RunSpec.from_config(config), session) for config in configs])
    if is_sweep:
        _run_report(configs[0])
    return status


def run_with_launcher(launcher_name: str, configs: Sequence[RunConfig], overrides: Sequence[str]) -> int:
    """Run the evaluations in `configs` through a Hydra launcher, report them, and return the exit status."""
    launch_sweep(launcher_name, configs, overrides)
    runs = []
    for config in configs:
        run_spec = RunSpec.from_config(config)
        require(
            (config.output_directory / run_spec.name).is_dir(),
            f"The workers finished, but {run_spec.name} is not in out={config.output_directory}. They need "
            "the same out, source code, package versions and files as this command, unchanged while it runs.",
        )
        runs.append(load_completed_run(run_spec))
        print_stderr(f"{run_spec.name}: {run_spec.describe_weights()}")
    status = _present_runs(configs, runs)
    _run_report(configs[0])
    return status


def run_tasks(configs: Sequence[RunConfig], job_overrides: Sequence[Sequence[str]]) -> int:
    """Run the jobs of a command in this process.

    Args:
        configs: The configuration of each job.
        job_overrides: The overrides of each job, which an experiment passes on to its own jobs.

    Returns:
        The exit status.

    Raises:
        UnmaskError: A job is invalid.
    """
    with Session() as session:
        return _dispatch_jobs(configs, job_overrides, session)


def _dispatch_jobs(
    configs: Sequence[RunConfig], job_overrides: Sequence[Sequence[str]], session: Session
) -> int:
    succeeded = True
    evaluation_configs = []
    for config, overrides in zip(configs, job_overrides, strict=True):
        if config.task == "train":
            run_training(config)
        elif config.task == "verify":
            succeeded &= verify_results(config)
        elif config.task == "report":
            _run_report(config)
        elif config.task in ("export", "compare"):
            _run_stored_task(config)
        elif config.experiment:
            succeeded &= _run_experiment(config, overrides, session)
        else:
            evaluation_configs.append(config)
    statuses = [_run_evaluations(evaluation_configs, session)] if evaluation_configs else []
    if not succeeded:
        statuses.append(EXIT_FAILURE)
    if session.has_inconclusive_run:
        statuses.append(EXIT_INCONCLUSIVE)
    return combine_exit_statuses(statuses)
