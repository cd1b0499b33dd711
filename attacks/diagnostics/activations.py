"""Addresses, records and perturbs the intermediate tensors of a classifier."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import to_arrays, to_tensors
from ...core.classifier import Classifier, ForwardOptions, HookPoint, Prediction


class HookLocation(NamedTuple):
    """A hook point's name, and how many hook points of that name precede it in a forward pass."""

    name: str
    occurrence: int


LocationHook = Callable[[HookLocation, Tensor], Tensor]


def add_location_hook(options: ForwardOptions, hook: LocationHook) -> ForwardOptions:
    """Return `options` with `hook` added. They count hook points, so they serve one forward pass only."""
    counts: Counter[str] = Counter()

    def count_and_apply(point: HookPoint, tensor: Tensor) -> Tensor:
        location = HookLocation(point.name, counts[point.name])
        counts[point.name] += 1
        return hook(location, tensor)

    return options.with_hook(count_and_apply)


class CopyOrder(Enum):
    """How a defense that runs several copies of each image, such as a vote, arranges them in its batch."""

    INTERLEAVED = "interleaved"
    """The copies of an image are adjacent."""
    TILED = "tiled"
    """The whole batch is repeated."""

    def split_copies(self, array: np.ndarray, image_count: int, row_shape: tuple[int, ...]) -> np.ndarray:
        """Reshape `array` to (copies, images, *row_shape)."""
        if self is CopyOrder.TILED:
            return array.reshape(-1, image_count, *row_shape)
        return array.reshape(image_count, -1, *row_shape).swapaxes(0, 1)

    def get_copy_axis(self) -> int:
        """Return the axis of the copies, if the first two axes are the images and the copies."""
        return 0 if self is CopyOrder.TILED else 1

    def reshape_tensor(self, tensor: Tensor, image_count: Tensor, row_size: int) -> Tensor:
        """Reshape `tensor` to three axes: the images and the copies in this order, and `row_size` values."""
        shape = (-1, image_count, row_size) if self is CopyOrder.TILED else (image_count, -1, row_size)
        return ops.reshape(tensor, shape)


class Recording(NamedTuple):
    """One forward pass."""

    activations: dict[HookLocation, np.ndarray]
    """In execution order."""
    logits: np.ndarray
    restored_operations: list[str]
    """The names of the operations to which `ForwardOptions.restore_gradients` gave a derivative."""


class _StopForward(BaseException):
    """Ends a forward pass early. Keras rewrites every `Exception` that passes through a layer."""


@dataclass(frozen=True)
class ActivationInspector:
    """Runs `classifier` eagerly on the few images `x`."""

    classifier: Classifier
    options: ForwardOptions
    x: np.ndarray
    keys: np.ndarray

    def record_activations(self, x: np.ndarray | None = None) -> Recording:
        """Record a pass on `x`, or on the inspector's own images."""
        activations: dict[HookLocation, np.ndarray] = {}
        restored_operations = []

        def record(location: HookLocation, tensor: Tensor) -> Tensor:
            # JAX traces the body of a loop, such as a recurrent cell, so its tensors have no values.
            with suppress(TypeError):
                activations[location] = np.array(to_arrays(ops.cast(tensor, "float32")))
            return tensor

        def record_restored(point: HookPoint, tensor: Tensor) -> Tensor:
            if point.has_restored_gradient:
                restored_operations.append(point.name)
            return tensor

        options = add_location_hook(self.options.with_hook(record_restored), record)
        logits = to_arrays(self._predict(self.x if x is None else x, options).logits)
        return Recording(activations, logits, restored_operations)

    def propagate(self, start: HookLocation, end: HookLocation, value: Tensor) -> Tensor | None:
        """Return the tensor at `end` when the one at `start` is `value`, or None if `end` is not reached."""
        outputs = []

        def replace_or_stop(location: HookLocation, tensor: Tensor) -> Tensor:
            if location == end:
                outputs.append(ops.cast(tensor, "float32"))
                raise _StopForward
            if location == start and tuple(tensor.shape) == tuple(value.shape):
                # A copy, because PyTorch code may modify it in place. It stays connected to `tensor`,
                # because a defense may differentiate through it inside its forward pass.
                return ops.where(True, ops.cast(value, tensor.dtype), tensor)
            return tensor

        with suppress(_StopForward):
            self._predict(self.x, add_location_hook(self.options, replace_or_stop))
        return outputs[0] if outputs else None

    def _predict(self, x: np.ndarray, options: ForwardOptions) -> Prediction:
        return self.classifier.predict(to_tensors(x), to_tensors(self.keys), options)
