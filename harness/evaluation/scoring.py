"""Produces every reported prediction, from the real defense in float32. Imports no attack."""

from typing import NamedTuple

import numpy as np

from ...core import keys as prng
from ...core.errors import ThreatModelViolationError
from ...core.predictor import PredictionBatch, Predictor
from ...core.threat import Threat
from .pixel_grid import is_on_grid

SCORING_SAMPLES = 10
"""The number of random samples on which a stochastic defense is scored."""


class Scores(NamedTuple):
    """The outputs of the defended model for the clean and the adversarial images."""

    clean: PredictionBatch
    adversarial: PredictionBatch


def _check_threat_model(threat: Threat, *, index: np.ndarray, x: np.ndarray, x_adv: np.ndarray) -> None:
    invalid_rows = np.flatnonzero(~threat.contains(x, x_adv))
    if len(invalid_rows):
        raise ThreatModelViolationError(
            f"x_adv for image index {index[invalid_rows[0]]} is outside the threat model ({threat}, "
            "values in [0, 1]) or contains NaN."
        )


def score_examples(
    predictor: Predictor,
    threat: Threat,
    *,
    index: np.ndarray,
    x: np.ndarray,
    x_adv: np.ndarray,
    seed: int,
    batch_size: int,
    quantize: bool = False,
) -> Scores:
    """Classify `x` and `x_adv` on the same random samples, from a key stream that no attack uses.

    Args:
        predictor: Runs the defended model.
        threat: The threat model that `x_adv` must satisfy.
        index: The data set index of each image, of shape (N,).
        x: The clean images, float32 of shape (N, H, W, C).
        x_adv: The adversarial examples, of the same shape.
        seed: The seed of the run.
        batch_size: The maximum number of images in a forward pass.
        quantize: Whether the threat model admits only 8-bit images.

    Returns:
        Outputs on `SCORING_SAMPLES` samples for a stochastic model, and on one sample otherwise.

    Raises:
        ThreatModelViolationError: An example is outside the threat model or contains NaN.
    """
    _check_threat_model(threat, index=index, x=x, x_adv=x_adv)
    if quantize and not (is_valid := is_on_grid(x_adv)).all():
        raise ThreatModelViolationError(
            f"x_adv for image index {index[~is_valid][0]} is not on the 8-bit grid, although quantize=true."
        )
    keys = prng.derive_image_keys(seed, index, prng.KeyStream.SCORING)
    samples = range(SCORING_SAMPLES if predictor.classifier.properties.is_stochastic else 1)
    clean = predictor.predict(x, keys, samples=samples, batch_size=batch_size)
    # Copied because the predictor may cache the arrays of `clean`.
    adversarial = PredictionBatch(clean.logits.copy(), clean.detector_score.copy())
    is_perturbed = (x_adv != x).any(axis=(1, 2, 3))
    if is_perturbed.any():
        perturbed = predictor.predict(
            x_adv[is_perturbed], keys[is_perturbed], samples=samples, batch_size=batch_size
        )
        adversarial.logits[is_perturbed] = perturbed.logits
        adversarial.detector_score[is_perturbed] = perturbed.detector_score
    return Scores(clean, adversarial)
