"""`task=curve`: attacks and scores one shard for a robustness curve."""

from dataclasses import replace

import numpy as np

from ...attacks import AdaptiveAttack
from ...attacks.curve import CurveContext, find_curve_examples
from ...core.backend.active import backend
from ..storage.records import MAX_EPSILON_KEY, EvaluationRecord
from .curve_metrics import (
    INTERMEDIATE_DISTANCE_ARRAY,
    INTERMEDIATE_EXAMPLE_ARRAY,
    INTERMEDIATE_PREDICTION_ARRAY,
    compute_min_distances,
)
from .evaluation import Evaluation, ProgressCallback, ignore_progress
from .metrics import MIN_DISTANCE_ARRAY


def _score_intermediate_examples(
    evaluation: Evaluation, context: CurveContext, examples: np.ndarray
) -> dict[str, np.ndarray]:
    """The arrays that describe `examples`, of shape (N, K, H, W, C). There are none if K is 0."""
    if not examples.size:
        return {}
    columns = examples.swapaxes(0, 1)
    predictions = [evaluation.score(context, x_adv).adversarial.get_predictions() for x_adv in columns]
    distances = [context.threat.compute_distance(context.shard.x, x_adv) for x_adv in columns]
    return {
        INTERMEDIATE_EXAMPLE_ARRAY: examples,
        INTERMEDIATE_PREDICTION_ARRAY: np.stack(predictions, axis=1),
        INTERMEDIATE_DISTANCE_ARRAY: np.stack(distances, axis=1).astype(np.float32),
    }


def run_curve(
    evaluation: Evaluation, shard_slice: slice, report_progress: ProgressCallback = ignore_progress
) -> EvaluationRecord:
    """Find and score the closest adversarial example of each image of one shard.

    Args:
        evaluation: Its attack is `auto`, and its epsilon, which is above 0, is the largest of the curve.
        shard_slice: The rows of the data set to evaluate.
        report_progress: Receives the completed fraction of the attack.

    Returns:
        The record of the shard, with `min_distance`, which derives from the scored predictions alone.

    Raises:
        UnmaskError: See `Evaluation.run`.
    """
    assert isinstance(evaluation.attack, AdaptiveAttack)
    with backend.use_full_precision():
        shard_run = evaluation.start_shard(shard_slice, report_progress)
        context = CurveContext.from_context(shard_run.context)
        intermediate_examples = find_curve_examples(context, evaluation.attack)
        intermediate_arrays = _score_intermediate_examples(evaluation, context, intermediate_examples)
        record = evaluation.finish_shard(shard_run._replace(context=context))
    arrays = record.arrays | intermediate_arrays
    return replace(
        record,
        arrays=arrays | {MIN_DISTANCE_ARRAY: compute_min_distances(arrays)},
        metadata=record.metadata | {MAX_EPSILON_KEY: evaluation.threat.epsilon},
    )
