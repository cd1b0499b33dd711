"""Runs one job into its run directory, reusing stored shards and results."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..cli.console import print_stderr, show_progress
from ..cli.process import configure_process
from ..cli.shard_progress import ShardProgress
from ..config.run_spec import RunSpec
from ..evaluation.audit_result import is_audit
from ..evaluation.metrics import Status
from .migrations import add_defaults_version
from .records import DESCRIPTION_KEY, IS_FALLBACK_KEY, EvaluationRecord, read_predictions
from .run_directory import RESULTS_FILE, RunDirectory, check_writable, read_config
from .summary import SummaryBuilder, create_summary_row

if TYPE_CHECKING:
    from ...attacks.target_model import TargetModel


@dataclass
class Session:
    """The state that the jobs of one command share.

    Use it as a context manager for more than one job: the summary is complete only on exit.

    Attributes:
        model_cache: The compiled model of the previous job, which the next job may reuse.
        summary_builder: Writes the summary of each output directory.
        has_inconclusive_run: Whether any job so far was inconclusive.
    """

    model_cache: dict[str, "TargetModel"] = field(default_factory=dict)
    summary_builder: SummaryBuilder = field(default_factory=SummaryBuilder)
    has_inconclusive_run: bool = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.summary_builder.write_outdated_summaries()


class CompletedRun(NamedTuple):
    """A finished run.

    Attributes:
        directory: The run directory.
        record: The content of its `results.h5`, without `x_adv`.
        warnings: Messages for the user about the data and the result.
    """

    directory: Path
    record: EvaluationRecord
    warnings: list[str]

    @classmethod
    def from_directory(cls, directory: Path) -> "CompletedRun":
        """Read the run in `directory`. Raises `CorruptResultError` if its result file is unreadable."""
        record = read_predictions(directory / RESULTS_FILE)
        warnings = record.get_warnings()
        if is_audit(record):
            # The findings of an audit include the reason.
            warnings = [warning for warning in warnings if warning != record.get_inconclusive_reason()]
        return cls(directory, record, warnings)

    def get_summary_row(self, epsilon: float | None = None) -> dict[str, Any]:
        """Return the run's row of the summary or, for a curve, the same columns at a smaller `epsilon`."""
        row = create_summary_row(self.directory, self.record)
        if self.record.is_curve and epsilon is not None and 0 <= epsilon < row["epsilon"]:
            return row | self.record.compute_metrics(epsilon) | {"epsilon": epsilon}
        return row


def _compute_run(run_spec: RunSpec, run_directory: RunDirectory, session: Session, *, title: str) -> None:
    config = run_spec.config
    configure_process(config.backend)
    # Deferred, because these import the back end, which a reused run does not need.
    from ...core.backend.active import backend
    from ..evaluation.builder import build_run_evaluation
    from ..evaluation.shard_tasks import SHARD_TASKS
    from .rescoring import describe_platform

    platform = describe_platform()
    print_stderr(f"{title}, on {platform['device']} with {config.backend}")
    with backend.use_full_precision():
        evaluation = build_run_evaluation(run_spec, session.model_cache)
    run_shard = partial(SHARD_TASKS[config.task], evaluation)
    shard_slices = evaluation.split_into_shards()
    with show_progress("attacking", len(run_spec.dataset)) as bar:
        progress = ShardProgress(bar)

        def compute_shard(shard_slice: slice) -> EvaluationRecord:
            return run_shard(shard_slice, partial(progress.report_attack_progress, shard_slice))

        run_directory.compute_missing_shards(shard_slices, compute_shard, progress.report_shard_done)
        run_directory.merge_shards(
            shard_slices,
            config=run_spec.to_stored_config() | platform,
            metadata={
                DESCRIPTION_KEY: add_defaults_version(run_spec.describe()),
                IS_FALLBACK_KEY: run_spec.is_fallback,
            },
        )


def run_job(run_spec: RunSpec, session: Session) -> CompletedRun:
    """Compute or reuse a run, and update the summary of its output directory.

    Args:
        run_spec: The evaluation, audit or curve to run.
        session: The state shared with the other jobs of the command.

    Returns:
        The finished run.

    Raises:
        UnmaskError: The job is invalid, or its output directory is not writable.
        OSError: The disk became full. Stored shards are kept.
    """
    output_directory = run_spec.config.output_directory
    run_directory = RunDirectory(output_directory / run_spec.name, reuse=run_spec.config.reuse)
    check_writable(output_directory)
    title = "{defense} against {attack}, {n} {dataset} images, {threat}".format(
        **run_spec.describe(), threat=run_spec.threat
    )
    with run_directory.open_for_writing():
        if run_directory.has_reusable_result():
            print_stderr(f"{title}: reused, from a run on {read_config(run_directory.path)['device']}")
        else:
            _compute_run(run_spec, run_directory, session, title=title)
        run_directory.record_request_time()
    print_stderr(run_spec.describe_weights())
    session.summary_builder.update_summary(output_directory)
    run = load_completed_run(run_spec)
    session.has_inconclusive_run |= run.record.get_status() == Status.INCONCLUSIVE
    return run


def load_completed_run(run_spec: RunSpec) -> CompletedRun:
    """Read the finished run of `run_spec`. Raises `CorruptResultError` if it is missing or unreadable."""
    run = CompletedRun.from_directory(run_spec.config.output_directory / run_spec.name)
    return run._replace(warnings=run_spec.warnings + run.warnings)
