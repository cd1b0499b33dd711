"""Scores the stored examples of a run again and compares the predictions. Imports no attack."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.backend.active import BACKEND_NAME, backend
from ...core.backend.hardware import describe_cpu
from ...core.batching import get_default_batch_size
from ...core.criteria import REJECTED
from ...core.errors import VerificationError, require
from ...core.predictor import PredictionBatch, Predictor
from ...core.threat import Threat
from ...data.dataset import ImageDataset
from ..evaluation.curve_metrics import (
    INTERMEDIATE_DISTANCE_ARRAY,
    INTERMEDIATE_EXAMPLE_ARRAY,
    INTERMEDIATE_PREDICTION_ARRAY,
)
from ..evaluation.metrics import MIN_DISTANCE_ARRAY, compute_correct_mask, compute_robust_mask
from ..evaluation.scoring import score_examples
from ..evaluation.sharding import split_into_shards
from ..evaluation.targets import sample_targets
from .records import read_examples, read_predictions

TIE_TOLERANCE = 1e-3
"""Rounding on other hardware can change a logit or a detector score by less than this."""
DISTANCE_TOLERANCE = 1e-6
"""The relative error of a distance that is stored in float32."""
MAX_STANDARD_ERRORS = 4
MAX_LISTED_INDICES = 10
PREDICTION_ARRAYS = ("clean_pred", "adv_pred")
"""The stored arrays that correspond to the fields of `Scores`."""


class _ExampleSet(NamedTuple):
    """One stored example for each image, with the arrays in which `adv_pred` and `distance` describe it."""

    arrays: dict[str, np.ndarray]
    read_rows: Callable[[slice], np.ndarray]


def _list_example_sets(results_path: Path) -> list[_ExampleSet]:
    """`x_adv`, followed by the intermediate examples of a curve."""
    arrays = read_predictions(results_path).arrays

    def get_intermediate_set(position: int) -> _ExampleSet:
        replaced_arrays = {
            "adv_pred": arrays[INTERMEDIATE_PREDICTION_ARRAY][:, position],
            "distance": arrays[INTERMEDIATE_DISTANCE_ARRAY][:, position],
        }
        return _ExampleSet(
            arrays | replaced_arrays,
            lambda rows: read_examples(results_path, rows, INTERMEDIATE_EXAMPLE_ARRAY)[:, position],
        )

    count = arrays[INTERMEDIATE_DISTANCE_ARRAY].shape[1] if INTERMEDIATE_DISTANCE_ARRAY in arrays else 0
    main_set = _ExampleSet(arrays, lambda rows: read_examples(results_path, rows))
    return [main_set, *map(get_intermediate_set, range(count))]


def is_near_tie(outputs: PredictionBatch, stored_predictions: np.ndarray) -> np.ndarray:
    """Return whether rounding could explain each of `stored_predictions`, of shape (N, samples)."""
    class_indices = stored_predictions.clip(0, outputs.logits.shape[-1] - 1)
    stored_logits = np.take_along_axis(outputs.logits, class_indices[..., None], axis=-1)[..., 0]
    could_be_maximum = outputs.logits.max(axis=-1) - stored_logits < TIE_TOLERANCE
    could_be_accepted = outputs.detector_score < TIE_TOLERANCE
    could_be_rejected = outputs.detector_score > -TIE_TOLERANCE
    return np.where(stored_predictions == REJECTED, could_be_rejected, could_be_maximum & could_be_accepted)


def check_accuracies_agree(stored: Mapping[str, np.ndarray], rescored: Mapping[str, np.ndarray]) -> None:
    """Compare two scorings of the same examples that used independent random samples.

    Args:
        stored: `label` of shape (N,), and `clean_pred` and `adv_pred` of shape (N, samples).
        rescored: The same arrays from the second scoring.

    Raises:
        VerificationError: The clean or the robust accuracies differ by over `MAX_STANDARD_ERRORS`.
    """
    sample_count = stored["adv_pred"].shape[1]
    for kind, compute_mask in {"clean": compute_correct_mask, "robust": compute_robust_mask}.items():
        stored_fractions = compute_mask(stored).mean(axis=1)
        rescored_fractions = compute_mask(rescored).mean(axis=1)
        pooled = (stored_fractions + rescored_fractions) / 2
        standard_error = np.sqrt(np.sum(2 * pooled * (1 - pooled)) / sample_count)
        require(
            abs(np.sum(rescored_fractions - stored_fractions)) <= MAX_STANDARD_ERRORS * standard_error,
            f"the stored {kind} accuracy is {stored_fractions.mean():.1%}, "
            f"but new samples give {rescored_fractions.mean():.1%}.",
            VerificationError,
        )


def describe_platform() -> dict[str, str]:
    """Return the back end and the hardware of this process, under their keys in `config.yaml`."""
    return {"backend": BACKEND_NAME, "device": backend.get_device_name(), "processor": describe_cpu()}


def _is_same_platform(stored_config: Mapping[str, Any]) -> bool:
    return all(stored_config[key] == value for key, value in describe_platform().items())


def rescore_run(
    predictor: Predictor,
    dataset: ImageDataset,
    results_path: Path,
    *,
    threat: Threat,
    stored_config: Mapping[str, Any],
) -> list[str]:
    """Check the stored targets and predictions of a run against the real defense.

    Args:
        predictor: Runs the defended model of the run.
        dataset: Its images, in the stored order.
        results_path: Its `results.h5`.
        threat: Its threat model.
        stored_config: The content of its `config.yaml`, with its seed, batch size, back end and hardware.

    Returns:
        Messages about differences that are within the tolerance.

    Raises:
        VerificationError: The targets, the predictions or the distances of a curve differ.
        ThreatModelViolationError: A stored example is outside the threat model.
    """
    messages = [
        message
        for examples in _list_example_sets(results_path)
        for message in _rescore_examples(
            predictor, dataset, examples, threat=threat, stored_config=stored_config
        )
    ]
    return list(dict.fromkeys(messages))


def _rescore_examples(
    predictor: Predictor,
    dataset: ImageDataset,
    examples: _ExampleSet,
    *,
    threat: Threat,
    stored_config: Mapping[str, Any],
) -> list[str]:
    classifier = predictor.classifier
    seed = stored_config["seed"]
    stored = examples.arrays
    rescored = stored | {name: stored[name].copy() for name in PREDICTION_ARRAYS}
    has_near_tie = np.zeros(len(dataset), bool)
    has_mismatch = np.zeros(len(dataset), bool)
    with backend.use_full_precision():
        for shard_slice in split_into_shards(dataset, classifier.properties.relative_cost):
            subset = dataset[shard_slice]
            x = subset.to_float32()
            x_adv = examples.read_rows(shard_slice)
            scores = score_examples(
                predictor,
                threat,
                index=subset.index,
                x=x,
                x_adv=x_adv,
                seed=seed,
                batch_size=stored_config["batch_size"] or get_default_batch_size(subset.shape),
                quantize=stored_config.get("quantize", False),
            )
            if MIN_DISTANCE_ARRAY in stored:
                distances = threat.compute_distance(x, x_adv)
                require(
                    np.allclose(stored["distance"][shard_slice], distances, rtol=DISTANCE_TOLERANCE, atol=0),
                    "the stored distances are not those of the stored examples.",
                    VerificationError,
                )
            class_count = scores.clean.logits.shape[-1]
            dataset.check_class_count(class_count)
            targets = sample_targets(subset, threat, class_count=class_count, seed=seed)
            require(
                np.array_equal(stored["target"][shard_slice], targets),
                f"the stored targets are not those that seed={seed} produces.",
                VerificationError,
            )
            for name, outputs in zip(PREDICTION_ARRAYS, scores, strict=True):
                expected = stored[name][shard_slice]
                actual = outputs.get_predictions()
                require(
                    actual.shape == expected.shape,
                    f"{name} has shape {expected.shape}, but scoring gives shape {actual.shape}.",
                    VerificationError,
                )
                rescored[name][shard_slice] = actual
                differs = actual != expected
                is_tie = is_near_tie(outputs, expected)
                has_near_tie[shard_slice] |= (differs & is_tie).any(axis=1)
                has_mismatch[shard_slice] |= (differs & ~is_tie).any(axis=1)
    properties = classifier.properties
    # On another platform, one rounding difference can change a random choice and everything after it.
    has_reproducible_samples = properties.uses_explicit_keys and _is_same_platform(stored_config)
    if has_mismatch.any() and properties.is_stochastic and not has_reproducible_samples:
        check_accuracies_agree(stored, rescored)
        return [
            "The random samples cannot be reproduced here, so the accuracies were compared statistically."
        ]
    mismatch_indices = sorted(dataset.index[has_mismatch].tolist())
    require(
        not mismatch_indices,
        f"the rescored predictions differ for the images with index {mismatch_indices[:MAX_LISTED_INDICES]}.",
        VerificationError,
    )
    tie_indices = sorted(dataset.index[has_near_tie].tolist())
    return [f"Near ties resolved differently for the images with index {tie_indices}."] if tie_indices else []
