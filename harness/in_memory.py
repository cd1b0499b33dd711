"""Runs a call of the Python interface without storing anything. Importing it loads the back end."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..attacks import AdaptiveAttack, Attack
from ..core.backend.active import BACKEND_NAME, backend
from ..core.backend.devices import explain_unused_gpu
from ..data.dataset import ImageDataset
from ..models.adapters.introspection import get_display_name, preserve_model_state
from .cli.console import show_progress
from .cli.shard_progress import ShardProgress
from .config.assets import find_builtin_checkpoint
from .config.components import AttackConfig, DefenseConfig
from .config.schema import DEFAULT_ATTACK, DEFAULT_DEFENSE
from .evaluation.audit_report import create_audit_report
from .evaluation.builder import build_evaluation
from .evaluation.evaluation import Evaluation, ignore_progress
from .evaluation.model_builder import ModelSource, instantiate_defense
from .evaluation.shard_tasks import SHARD_TASKS
from .request import EvaluationRequest, ModelRequest
from .result import CurveResult, Result
from .storage.records import EvaluationRecord, concatenate_records
from .storage.saved_results import ResultSource, verify_saved_result


def _create_model_source(request: ModelRequest, image_shape: tuple[int, ...]) -> ModelSource:
    defenses = [
        instantiate_defense(defense, find_builtin_checkpoint(defense, image_shape))
        if isinstance(defense, DefenseConfig)
        else defense
        for defense in request.defenses
    ]
    return ModelSource(request.model, defenses, request.normalization)


def _create_attack(request: EvaluationRequest) -> Attack | None:
    if request.attack == DEFAULT_ATTACK:
        return AdaptiveAttack(effort=request.effort or 1.0, surrogate_model=request.surrogate)
    if isinstance(request.attack, str):
        return AttackConfig.from_name(request.attack).instantiate()
    return request.attack


def _format_defense_names(defenses: list[Any]) -> str:
    names = [
        defense.name if isinstance(defense, DefenseConfig) else get_display_name(defense)
        for defense in defenses
    ]
    return "+".join(names) or DEFAULT_DEFENSE


@contextmanager
def _preserve_caller_state(*models: Any) -> Generator[None]:
    with backend.preserve_random_state(), backend.use_full_precision(), preserve_model_state(*models):
        yield


def _run_shards(evaluation: Evaluation, request: EvaluationRequest) -> EvaluationRecord:
    run_shard = SHARD_TASKS[request.task]
    image_count = len(evaluation.dataset)
    # Filled in place, because concatenating the shards would hold every example twice.
    x_adv = np.empty((image_count, *evaluation.dataset.shape), np.float32)
    shard_records = []
    with ExitStack() as stack:
        progress = None
        if request.shows_progress:
            progress = ShardProgress(
                stack.enter_context(show_progress(request.attack_name, total=image_count))
            )
        for rows in evaluation.split_into_shards():
            report_progress = partial(progress.report_attack_progress, rows) if progress else ignore_progress
            shard_record = run_shard(evaluation, rows, report_progress)
            x_adv[rows] = shard_record.arrays.pop("x_adv")
            shard_records.append(shard_record)
            if progress:
                progress.report_shard_done(rows)
    record = concatenate_records(shard_records)
    return replace(record, arrays=record.arrays | {"x_adv": x_adv})


def evaluate_request(
    model: ModelRequest, dataset: ImageDataset, request: EvaluationRequest
) -> tuple[Result, list[str]]:
    """Run `request`, restoring the caller's models, precision settings and random state afterwards.

    Returns:
        The result, and warnings for the caller.
    """
    attack = _create_attack(request)
    with _preserve_caller_state(model.model, *model.defenses, getattr(attack, "surrogate_model", None)):
        evaluation = build_evaluation(
            _create_model_source(model, dataset.shape),
            attack=attack,
            threat=request.threat,
            dataset=dataset,
            seed=request.seed,
            batch_size=request.batch_size,
            quantize=request.quantize,
        )
        record = _run_shards(evaluation, request)
    row = {
        "attack": request.attack_name,
        **asdict(request.threat),
        "n": len(dataset),
        "seed": request.seed,
        **record.compute_metrics(),
    }
    source = ResultSource.from_evaluation(
        evaluation,
        model_name=get_display_name(model.model),
        defense_name=_format_defense_names(model.defenses),
        attack_name=request.attack_name,
    )
    audit_report = create_audit_report(record) if request.task == "audit" else None
    result_type = CurveResult if record.is_curve else Result
    result = result_type(pd.DataFrame([row]), audit_report, record=record, source=source)
    messages = record.get_warnings(pixel_max_setting="white")
    if gpu_message := explain_unused_gpu(BACKEND_NAME, backend.get_device_name()):
        messages.append(gpu_message)
    return result, messages


def verify_request(directory: Path, model: ModelRequest, dataset: ImageDataset) -> list[str]:
    """Verify the saved result in `directory`, restoring the caller's state afterwards."""
    with _preserve_caller_state(model.model, *model.defenses):
        classifier = _create_model_source(model, dataset.shape).build_model(dataset).defended
        return verify_saved_result(directory, classifier, dataset)
