"""Inference with the real defense in float32, on NumPy arrays."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from . import keys as prng
from .backend import Tensor
from .backend.active import ops
from .batching import BatchExecutor, IndexedArray
from .classifier import Classifier, ForwardOptions
from .criteria import REJECTED
from .errors import ModelError, require

MAX_CACHE_BYTES = 2**26
_CACHE_ENTRY_OVERHEAD_BYTES = 1024


class PredictionBatch(NamedTuple):
    """The outputs of a classifier for several images and random samples."""

    logits: np.ndarray
    """Shape (images, samples, classes)."""
    detector_score: np.ndarray
    """Shape (images, samples). It is minus infinity without a detector."""

    def get_predictions(self) -> np.ndarray:
        """Return the predicted class or `REJECTED`, as int32 of shape (images, samples)."""
        return np.where(self.detector_score > 0, REJECTED, self.logits.argmax(axis=-1)).astype(np.int32)


def _count_cached_bytes(outputs: PredictionBatch) -> int:
    return outputs.logits.nbytes + outputs.detector_score.nbytes + _CACHE_ENTRY_OVERHEAD_BYTES


class Predictor:
    """Runs `classifier` with the default `ForwardOptions`: no surrogate, no hook, no reduced precision."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.executor = BatchExecutor(classifier)
        self.forward_pass_count = 0
        """The number of image passes through the network so far."""
        self._compiled_forward = self.executor.compile_function(self._run_forward)
        self._cache: OrderedDict[Hashable, PredictionBatch] = OrderedDict()
        self._cached_byte_count = 0

    def predict(self, x: np.ndarray, keys: np.ndarray, *, samples: range, batch_size: int) -> PredictionBatch:
        """Classify each image once for each random sample. Repeated queries are served from a cache.

        Args:
            x: float32 images of shape (N, H, W, C) in [0, 1].
            keys: int32 PRNG keys of shape (N,).
            samples: The sample indices, which are folded into `keys`.
            batch_size: The maximum number of network passes in a call.

        Raises:
            ModelError: The classifier returned NaN or infinity.
        """
        properties = self.classifier.properties
        if properties.is_stochastic and not properties.uses_explicit_keys:
            return self._compute_outputs(x, keys, samples, batch_size)
        key_bytes = keys.tobytes() if properties.is_stochastic else None
        query = (
            hashlib.sha256(np.ascontiguousarray(x).data).digest(),
            x.shape,
            key_bytes,
            samples,
            batch_size,
        )
        if query not in self._cache:
            self._cache[query] = self._compute_outputs(x, keys, samples, batch_size)
            self._cached_byte_count += _count_cached_bytes(self._cache[query])
        self._cache.move_to_end(query)
        while self._cached_byte_count > MAX_CACHE_BYTES and len(self._cache) > 1:
            self._cached_byte_count -= _count_cached_bytes(self._cache.popitem(last=False)[1])
        return self._cache[query]

    def clear_cache(self) -> None:
        """Make every later query run the classifier."""
        self._cache.clear()
        self._cached_byte_count = 0

    def _run_forward(self, x: Tensor, keys: Tensor, sample_indices: Tensor) -> tuple[Tensor, Tensor]:
        logits, detector_score = self.classifier.predict(
            x, prng.fold_in(keys, sample_indices), ForwardOptions()
        )
        if detector_score is None:
            detector_score = ops.full_like(logits[:, 0], -np.inf)
        return logits, detector_score

    def _compute_outputs(
        self, x: np.ndarray, keys: np.ndarray, samples: range, batch_size: int
    ) -> PredictionBatch:
        passes_per_image = self.classifier.count_forward_passes(ForwardOptions())
        self.forward_pass_count += len(x) * len(samples) * passes_per_image

        def run_rows(*arguments: np.ndarray | IndexedArray) -> tuple[np.ndarray, np.ndarray]:
            return self.executor.map_batches(
                self._compiled_forward, *arguments, batch_size=batch_size, passes_per_row=passes_per_image
            )

        if self.classifier.properties.uses_explicit_keys:
            # The samples of an image are adjacent, so that a stage can reuse work between them.
            indices = np.repeat(np.arange(len(x)), len(samples))
            sample_indices = np.tile(np.array(samples, np.int32), len(x))
            logits, detector_score = run_rows(IndexedArray(x, indices), keys[indices], sample_indices)
        else:
            # A user's code may sample once for a whole batch, so each sample gets separate calls.
            outputs = [run_rows(x, keys, np.full(len(x), sample, np.int32)) for sample in samples]
            logits, detector_score = (np.stack(arrays, axis=1) for arrays in zip(*outputs, strict=True))
        logits = logits.reshape(len(x), len(samples), -1)
        detector_score = detector_score.reshape(len(x), len(samples))
        require(
            np.isfinite(logits.max(axis=2)).all() and not np.isnan(detector_score).any(),
            "The defended model returned NaN or infinity for an image, so it cannot be scored. "
            "Look for a division by zero, or a root or logarithm of a negative number. "
            "If the model returns class indices, return one-hot scores instead.",
            ModelError,
        )
        return PredictionBatch(logits, detector_score)
