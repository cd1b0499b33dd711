"""The function that computes one shard, for each task that attacks a model."""

from collections.abc import Callable

from ..storage.records import EvaluationRecord
from .audit_attacks import run_audit
from .curve_attack import run_curve
from .evaluation import Evaluation, ProgressCallback

SHARD_TASKS: dict[str, Callable[[Evaluation, slice, ProgressCallback], EvaluationRecord]] = {
    "evaluate": Evaluation.run,
    "audit": run_audit,
    "curve": run_curve,
}
