"""The interface of a classifier, defended or not, and the options with which an attack may run it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from . import keys as prng
from .backend import Tensor
from .backend.active import ops
from .properties import ModelProperties


class Prediction(NamedTuple):
    """The output of a classifier for a batch of N images."""

    logits: Tensor
    """Shape (N, classes)."""
    detector_score: Tensor | None = None
    """Shape (N,), or None without a detector. An image with a score above 0 is rejected."""


class HookPoint(NamedTuple):
    """A location inside a classifier at which a hook can read or replace a tensor."""

    name: str
    is_activation: bool = False
    is_convolution: bool = False
    has_restored_gradient: bool = False
    """The operation has no useful derivative, and `ForwardOptions.restore_gradients` has given it one."""


ForwardHook = Callable[[HookPoint, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class ForwardOptions:
    """How to run a classifier. The defaults run the real defense, and scoring uses no other options."""

    use_surrogate: bool = False
    """Differentiate through each declared surrogate. The forward pass is still the real one."""
    restore_gradients: bool = False
    """Differentiate a PyTorch model even where it disables autograd, rounds or is quantized."""
    use_bfloat16: bool = False
    """Allow bfloat16 on hardware where it is faster."""
    max_passes: int | None = None
    """Limit the number of passes of a defense that averages several."""
    hook: ForwardHook | None = None

    def apply_hook(self, point: HookPoint, tensor: Tensor) -> Tensor:
        """Return the hook's output for `tensor`, or `tensor` itself if there is no hook."""
        return tensor if self.hook is None else self.hook(point, tensor)

    def with_hook(self, hook: ForwardHook) -> "ForwardOptions":
        """Return a copy in which `hook` runs before the existing hook, which belongs to outer wrappers."""
        return replace(self, hook=lambda point, tensor: self.apply_hook(point, hook(point, tensor)))


class Classifier(ABC):
    """A function from images to logits, with or without a defense."""

    properties: ModelProperties = ModelProperties()

    @abstractmethod
    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        """Classify `x`, float32 of shape (N, H, W, C) in [0, 1], with int32 PRNG `keys` of shape (N,)."""

    def get_variables(self) -> list[Any]:
        """Return the Keras variables that `predict` reads."""
        return []

    def count_forward_passes(self, options: ForwardOptions) -> int:
        """Return the number of passes through the network for each image."""
        return 1

    def get_base_classifier(self) -> "Classifier":
        """Return the innermost classifier that takes images: the undefended one."""
        return self

    def get_wrapper_chain(self) -> list["Classifier"]:
        """Return this classifier and each classifier that it wraps, from the outermost to the innermost."""
        return [self]

    def with_properties(self, properties: ModelProperties) -> Self:
        """Return a shallow copy that has `properties`."""
        classifier = copy.copy(self)
        classifier.properties = properties
        return classifier


class ClassifierWrapper(Classifier):
    """A classifier around `inner`. Its properties are `own_properties` composed with those of `inner`."""

    def __init__(self, inner: Classifier, own_properties: ModelProperties | None = None) -> None:
        self.inner = inner
        self.properties = (own_properties or ModelProperties()).compose(inner.properties)

    def get_variables(self) -> list[Any]:
        return self.inner.get_variables()

    def count_forward_passes(self, options: ForwardOptions) -> int:
        return self.inner.count_forward_passes(options)

    def get_base_classifier(self) -> Classifier:
        return self.inner.get_base_classifier()

    def get_wrapper_chain(self) -> list[Classifier]:
        return [self, *self.inner.get_wrapper_chain()]


@runtime_checkable
class Defense(Protocol):
    """Any object that turns a classifier into a defended classifier."""

    def wrap(self, classifier: Classifier) -> Classifier: ...


class SoftmaxAveragingClassifier(ClassifierWrapper):
    """Averages the softmax over `pass_count` passes of a stochastic classifier."""

    def __init__(self, inner: Classifier, pass_count: int) -> None:
        relative_cost = inner.properties.relative_cost * pass_count
        super().__init__(inner, ModelProperties(relative_cost=relative_cost, accepts_any_size=True))
        self.pass_count = pass_count

    def _limit_pass_count(self, options: ForwardOptions) -> int:
        return min(self.pass_count, options.max_passes or self.pass_count)

    def count_forward_passes(self, options: ForwardOptions) -> int:
        return self._limit_pass_count(options) * self.inner.count_forward_passes(options)

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        pass_count = self._limit_pass_count(options)
        logits, detector_score = self.inner.predict(
            repeat_rows(x, pass_count), prng.split(keys, pass_count), options
        )
        log_probabilities = ops.reshape(ops.log_softmax(logits), (-1, pass_count, logits.shape[-1]))
        if detector_score is not None:
            detector_score = average_repeats(detector_score, pass_count)
        return Prediction(ops.logsumexp(log_probabilities, axis=1), detector_score)


def repeat_rows(x: Tensor, count: int) -> Tensor:
    """Apply `ops.repeat` along the first axis, in a form that keeps the other axes' sizes static."""
    if count == 1:
        return x
    shape = tuple(x.shape[1:])
    return ops.reshape(ops.tile(x[:, None], (1, count) + (1,) * len(shape)), (-1, *shape))


def average_repeats(x: Tensor, count: int) -> Tensor:
    """Average each `count` consecutive rows: the inverse of `repeat_rows`."""
    if count == 1:
        return x
    return ops.mean(ops.reshape(x, (-1, count, *x.shape[1:])), axis=1)


def predict_in_fixed_batches(
    predict: Callable[[Tensor], Prediction], row_count: int, batch_size: int
) -> Prediction:
    """Call `predict` with exactly `batch_size` row indices at a time, and concatenate its predictions."""
    predictions = [
        predict(ops.arange(start, start + batch_size, dtype="int32") % row_count)
        for start in range(0, row_count, batch_size)
    ]
    logits, detector_scores = zip(*predictions, strict=True)
    return Prediction(
        ops.concatenate(logits)[:row_count],
        None if detector_scores[0] is None else ops.concatenate(detector_scores)[:row_count],
    )
