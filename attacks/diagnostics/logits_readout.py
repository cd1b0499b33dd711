"""Finds the logits inside a classifier whose output is a softmax, a scaled score, a label or a vote."""

from typing import NamedTuple

import numpy as np
from keras import ops

from ...core.backend import Tensor
from .activations import CopyOrder, HookLocation, Recording

_ORDER_TOLERANCE = 1e-6
_BIAS_TOLERANCE = 1e-4
_MAX_DUPLICATE_FRACTION = 0.3
_MIN_VOTE_AGREEMENT = 0.6


class LogitsReadout(NamedTuple):
    """The location of the logits, and how to reduce them to one row for each image."""

    location: HookLocation
    width: int
    """The number of classes, or 1 for the single score of a binary classifier."""
    copy_order: CopyOrder = CopyOrder.TILED

    def read_logits(self, tensor: Tensor, image_count: Tensor) -> Tensor:
        """Convert the tensor at `location` to logits of shape (images, classes)."""
        copies = self.copy_order.reshape_tensor(ops.cast(tensor, "float32"), image_count, self.width)
        logits = ops.mean(copies, axis=self.copy_order.get_copy_axis())
        return ops.concatenate([ops.zeros_like(logits), logits], 1) if self.width == 1 else logits


def is_discrete(logits: np.ndarray) -> bool:
    """Return whether values repeat across distinct images, as labels, votes and saturated outputs do."""
    if logits.shape[1] == 2 and not logits[:, 0].any():
        # The zeros were added to the single score of a binary classifier.
        logits = logits[:, 1:]
    return len(np.unique(logits)) < (1 - _MAX_DUPLICATE_FRACTION) * logits.size


def _preserves_order(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Whether each row of `later` is a non-decreasing function of the non-constant row of `earlier`."""
    ranked = np.take_along_axis(later, np.argsort(earlier, axis=1), axis=1)
    is_sorted = (np.diff(ranked, axis=1) >= -_ORDER_TOLERANCE * np.abs(ranked[:, 1:])).all()
    return bool(is_sorted and np.ptp(earlier, axis=1).all())


def _differs_by_bias(earlier: np.ndarray, later: np.ndarray) -> bool:
    """A bias can preserve the order on a few images, and still change the decision on others."""
    difference = later - earlier
    tolerance = _BIAS_TOLERANCE * np.abs(later).max()
    return bool(np.ptp(difference, axis=0).max() < tolerance < np.ptp(difference, axis=1).max())


def _trace_back(
    activations: list[tuple[HookLocation, np.ndarray]], output: np.ndarray
) -> tuple[HookLocation | None, np.ndarray]:
    """The earliest of the last `activations` that ranks the classes as `output` does."""
    logits_location = None
    logits = output
    for location, tensor in reversed(activations):
        if tensor.shape == (len(output), 1) and output.shape[1] == 2:
            binary_logits = np.column_stack([np.zeros(len(tensor)), tensor])
            if not (_preserves_order(binary_logits, output) and (tensor < 0).any()):
                continue
        elif tensor.shape != output.shape:
            is_hidden_layer = output.shape[1] not in tensor.shape and tensor.size > output.size
            if is_hidden_layer and logits_location is not None:
                break
            continue
        elif tensor.shape == logits.shape and _differs_by_bias(tensor, logits):
            break
        else:
            later = logits if logits.shape == tensor.shape else output
            if not _preserves_order(tensor, later) or (is_discrete(tensor) and not is_discrete(later)):
                continue
        logits_location = location
        logits = tensor
    return logits_location, logits


def find_voting_readouts(recording: Recording) -> list[LogitsReadout]:
    """Return the scores of each network call that predicts the output, the last call first."""
    image_count, class_count = recording.logits.shape
    predictions = recording.logits.argmax(axis=1)
    activations = list(recording.activations.items())
    readouts = []
    is_same_call = False
    for index, (location, tensor) in reversed(list(enumerate(activations))):
        if tensor.shape[-1] != class_count or tensor.size % recording.logits.size:
            # A hidden layer separates the scores of one call from those of the previous call.
            is_same_call &= class_count in tensor.shape
            continue
        rows = tensor.reshape(-1, class_count)
        if is_same_call or is_discrete(rows):
            continue
        copies = {order: order.split_copies(tensor, image_count, (class_count,)) for order in CopyOrder}
        # The copies of one image are more similar than those of different images.
        order = min(copies, key=lambda order: copies[order].var(axis=0).mean())
        if (copies[order].mean(axis=0).argmax(axis=1) == predictions).mean() >= _MIN_VOTE_AGREEMENT:
            earlier_location, _ = _trace_back(activations[:index], rows)
            readouts.append(LogitsReadout(earlier_location or location, class_count, order))
            is_same_call = True
    return readouts


def find_logits_readout(recording: Recording) -> LogitsReadout | None:
    """Return where to read the logits, or None if the classifier's output is the best choice."""
    location, logits = _trace_back(list(recording.activations.items()), recording.logits)
    if is_discrete(logits) and (voting_readouts := find_voting_readouts(recording)):
        return voting_readouts[0]
    if location is None or np.array_equal(logits, recording.logits):
        return None
    return LogitsReadout(location, width=logits.shape[1])
