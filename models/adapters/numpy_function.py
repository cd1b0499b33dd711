"""Runs a user's NumPy function, a model or a defense, from tensor code."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.host_callback import call_numpy
from ...core.backend.random_state import preserve_host_random_state
from ...core.classifier import Classifier, ForwardOptions, Prediction
from ...core.errors import ModelError, require
from ...core.properties import ModelProperties
from .outputs import select_logits

_BATCH_TEST_CALLS = 4
_BATCH_TEST_TOLERANCE = 1e-5
"""Relative to the largest output, or to 1 if that is larger."""
NUMERIC_DTYPE_KINDS = "buif"


class SeededBatchFunction:
    """Calls a NumPy function so that the result for an image depends only on the image and its key.

    The first call tests whether the function gives the same result for a batch as for each image alone. If
    not, as with a stochastic function, it is called once for each image, with the global generators of NumPy
    and Python seeded from that image's key.

    Args:
        function: Maps a float32 array of N images to a float32 array with N rows.
    """

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._function = function
        self._supports_batches: bool | None = None

    def __call__(self, x: Tensor, keys: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        """Return the function's result, of shape (N, *output_shape), as a tensor without a gradient."""
        if output_shape == tuple(x.shape[1:]):
            return call_numpy(self._apply_function, x, keys)
        # `call_numpy` takes the shape of its result from its first argument.
        template = ops.zeros((ops.shape(x)[0], *output_shape), "float32")
        return call_numpy(
            lambda _, *arrays: self._apply_function(*arrays), template, ops.stop_gradient(x), keys
        )

    def _apply_function(self, x: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self._supports_batches is None:
            self._supports_batches = self._test_batch_support(x, keys)
        if self._supports_batches:
            return self._function(x)
        return self._apply_per_image(x, keys)

    def _apply_per_image(self, x: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Give each image its own call and seed, so that its random sample is independent of the batch."""
        with preserve_host_random_state():
            outputs = []
            for image, seed in zip(x, keys.view(np.uint32).tolist(), strict=True):
                np.random.seed(seed)
                random.seed(seed)
                outputs.append(self._function(image[None]))
            return np.concatenate(outputs)

    def _test_batch_support(self, x: np.ndarray, keys: np.ndarray) -> bool:
        expected = self._apply_per_image(x, keys)
        tolerance = _BATCH_TEST_TOLERANCE * max(1, np.abs(expected).max())
        return len(x) > 1 and all(
            np.allclose(self._function(x), expected, atol=tolerance) for _ in range(_BATCH_TEST_CALLS)
        )


def _compute_scores(function: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    outputs = function(x.copy())
    # A list of N rows is one array, whereas any other sequence holds several outputs.
    is_row_list = isinstance(outputs, list) and len(outputs) == len(x)
    scores = np.asarray(outputs if is_row_list else select_logits(outputs))
    require(
        scores.dtype.kind in NUMERIC_DTYPE_KINDS
        and scores.size
        and (len(x) == 1 or scores.shape[:1] == x.shape[:1]),
        f"The model returned {scores.dtype} of shape {scores.shape} for {len(x)} images. "
        "It must return one score for each class of each image.",
        ModelError,
    )
    return scores.reshape(len(x), -1).astype(np.float32)


class NumpyClassifier(Classifier):
    """A model that takes and returns NumPy arrays. It has no gradient.

    Args:
        function: Maps a float32 array of N images to N rows of scores, or to N class indices.
        sample_inputs: At least two inputs of `function`.

    Raises:
        ModelError: `function` returns anything else.
    """

    # In a TensorFlow graph, callbacks that run a graph of their own can occupy every thread and deadlock.
    properties = ModelProperties(uses_host_callback=True, uses_explicit_keys=False, is_traceable=False)

    def __init__(self, function: Callable[[np.ndarray], Any], sample_inputs: np.ndarray) -> None:
        self._output_shape = _compute_scores(function, sample_inputs).shape[1:]
        self._function = SeededBatchFunction(lambda x: _compute_scores(function, x))

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        return Prediction(self._function(x, keys, self._output_shape))
