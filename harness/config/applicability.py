"""Rejects a setting that no job of the command would use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...core.errors import require
from .overrides import get_launcher_name, get_override_key, is_hydra_override
from .run_config import RunConfig
from .schema import ATTACK_TASKS


class _Scope(NamedTuple):
    applies_to: Callable[[RunConfig], bool]
    description: str


def _create_task_scope(*tasks: str) -> _Scope:
    return _Scope(lambda config: config.task in tasks, " or ".join(f"task={task}" for task in tasks))


_SCOPES = {
    "train": _create_task_scope("train"),
    "export": _create_task_scope("export"),
    "compare": _create_task_scope("compare"),
    "experiment": _create_task_scope("evaluate", "verify", "report"),
    "quantize": _create_task_scope(*ATTACK_TASKS),
    "fail_below": _Scope(
        lambda config: config.is_evaluation, "an evaluation, an audit or a curve, not an experiment"
    ),
    "table1": _Scope(lambda config: config.experiment == "table1", "experiment=table1"),
}


def check_settings_apply(configs: Sequence[RunConfig], overrides: Sequence[str]) -> None:
    """Raise `ConfigError` if one of the command's `overrides` has no effect on any of its jobs `configs`."""
    for override in overrides:
        if is_hydra_override(override):
            require(
                get_launcher_name(overrides),
                f"{override} applies only with hydra/launcher. To set the output directory, write out=…",
            )
        scope = _SCOPES.get(get_override_key(override).partition(".")[0])
        if scope and not override.endswith("=null"):
            require(
                any(map(scope.applies_to, configs)),
                f"{override} applies only to {scope.description}. Remove it, or select that.",
            )
    has_training_job = any(config.task == "train" for config in configs)
    for config in configs:
        require(
            has_training_job
            or not config.has_explicit_weights_directory
            or config.weights_directory.is_dir(),
            f"weights_dir={config.weights_directory} is not a directory. Correct it, or create the weights "
            "with task=train.",
        )
