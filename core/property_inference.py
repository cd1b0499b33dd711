"""Infers by experiment the properties that a user's code does not declare."""

from dataclasses import replace

import numpy as np

from .backend.active import backend, to_arrays, to_tensors
from .backend.host_callback import propagate_host_errors
from .classifier import Classifier, ForwardOptions
from .errors import ModelError, require
from .keys import KeyStream, derive_image_keys
from .predictor import Predictor
from .properties import ModelProperties

RANDOMNESS_TEST_CALLS = 16
"""A fair binary choice that is made once for a whole batch escapes this many calls with probability 3e-5."""
_RANDOMNESS_TOLERANCE = 1e-6
_BATCH_DEPENDENCE_TOLERANCE = 2e-2
_MAX_VALUES_PER_CALL = 2**16
_MAX_OUTPUT = 1e15


def _compute_outputs(classifier: Classifier, x: np.ndarray, attempt: int = 0) -> np.ndarray:
    keys = derive_image_keys(0, np.arange(len(x)), KeyStream.PROPERTY_INFERENCE, attempt)
    with propagate_host_errors():
        logits, detector_score = classifier.predict(to_tensors(x), to_tensors(keys), ForwardOptions())
        outputs = to_arrays([logits] if detector_score is None else [logits, detector_score])
    return np.column_stack(outputs).clip(-_MAX_OUTPUT, _MAX_OUTPUT)


def _outputs_differ(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return bool(np.abs(first - second).max() > tolerance * np.abs(first).max())


def _is_traceable(classifier: Classifier, x: np.ndarray) -> bool:
    try:
        Predictor(classifier).predict(x, np.zeros(len(x), np.int32), samples=range(1), batch_size=len(x))
    except Exception:
        # The classifier has just run eagerly, so tracing caused the error.
        return False
    return True


def _check_batch_independence(classifier: Classifier, x: np.ndarray, batch_outputs: np.ndarray) -> None:
    require(
        not _outputs_differ(
            batch_outputs[:1],
            _compute_outputs(classifier, x[[0] * backend.min_batch_size])[:1],
            _BATCH_DEPENDENCE_TOLERANCE,
        ),
        f"The logits of an image differ by more than {_BATCH_DEPENDENCE_TOLERANCE:.0%} between a batch of "
        f"{len(x)} and the image alone, so the image has no single prediction. "
        "Batch normalization probably runs in training mode: call it with training=False.",
        ModelError,
    )


def infer_properties(classifier: Classifier, sample_images: np.ndarray) -> ModelProperties:
    """Test whether `classifier` is stochastic and traceable.

    Args:
        classifier: It is not modified.
        sample_images: A few clean float32 images, of shape (N, H, W, C) in [0, 1].

    Returns:
        The properties of `classifier`, with `is_stochastic` and `is_traceable` corrected.

    Raises:
        ModelError: `classifier` is undefended, and the logits of an image depend on the rest of its batch.
    """
    passes_per_image = classifier.count_forward_passes(ForwardOptions())
    x = sample_images[: max(2, _MAX_VALUES_PER_CALL // sample_images[0].size // passes_per_image)]
    # Some defenses are random only on ambiguous images, so half of the images are blends of two.
    x = np.concatenate([x[::2], (x[1::2] + x[:-1:2]) / 2])
    first_outputs = _compute_outputs(classifier, x)
    properties = classifier.properties
    random_state = backend.serialize_random_state()
    # A vote over noisy copies can be unanimous on all of these images, but it still uses a generator.
    is_stochastic = properties.is_stochastic or any(
        _outputs_differ(first_outputs, _compute_outputs(classifier, x, attempt), _RANDOMNESS_TOLERANCE)
        or backend.serialize_random_state() != random_state
        for attempt in range(1, RANDOMNESS_TEST_CALLS)
    )
    is_traceable = properties.is_traceable
    if is_traceable and properties.runs_user_tensor_code:
        # Tracing would freeze any random choice that such code makes in Python.
        is_traceable = not is_stochastic and _is_traceable(classifier, x)
    if classifier.get_base_classifier() is classifier and not is_stochastic and len(x) > 1:
        _check_batch_independence(classifier, x, first_outputs)
    return replace(properties, is_stochastic=is_stochastic, is_traceable=is_traceable)
