"""The two simple kinds of defense: a `Stage` transforms images, and a `Detector` rejects them."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, runtime_checkable

from keras import ops

from . import keys as prng
from .backend import Tensor
from .backend.active import straight_through
from .classifier import Classifier, ClassifierWrapper, ForwardOptions, HookPoint, Prediction
from .numerics import UINT8_MAX
from .properties import ModelProperties

_ROUNDING_GUARD = 1e-3
"""Keeps v / 255 * 255 from rounding to just below the integer v."""


class Stage(ABC):
    """A preprocessing defense: a function of a batch of images, written in `keras.ops`.

    Implement `__call__`, and also `surrogate` if the true derivative is useless.

    Attributes:
        random: The output is random. Sample from `keys` through `unmask.core.keys`.
        uses_host_callback: It calls NumPy through `call_numpy`.
        uses_explicit_keys: All of its randomness comes from `keys`.
        relative_cost: Its approximate cost, in forward passes of an undefended classifier.
        outputs_images: False if it outputs an encoding, so that the classifier cannot run without it.
        accepts_any_size: It takes images of any height and width.
    """

    random = False
    uses_host_callback = False
    uses_explicit_keys = True
    relative_cost = 1
    outputs_images = True
    accepts_any_size = False

    @property
    def name(self) -> str:
        """The name under which an audit reports this stage."""
        return type(self).__name__

    @abstractmethod
    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        """Transform a batch of images.

        Args:
            x: float32 images of shape (N, H, W, C) in [0, 1].
            keys: int32 PRNG keys of shape (N,).

        Returns:
            The input of the classifier.
        """

    def surrogate(self, x: Tensor, keys: Tensor) -> Tensor | None:
        """Return a differentiable approximation of `self(x, keys)`, whose derivative BPDA uses.

        The default, None, selects the true derivative.
        """
        return None

    def bpda(self, x: Tensor, keys: Tensor) -> Tensor:
        """Return the real output with the surrogate's derivative. Override it to reuse work between them."""
        surrogate = self.surrogate(x, keys)
        if surrogate is None:
            return self(x, keys)
        return straight_through(self(ops.stop_gradient(x), keys), surrogate)

    def get_variables(self) -> list[Any]:
        """Return the Keras variables that the stage reads."""
        return []

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return `classifier` with this stage applied to its input."""
        return PreprocessedClassifier(self, classifier)


class StraightThroughStage(Stage):
    """A stage with no useful derivative and an output close to its input. Its surrogate is the identity."""

    def surrogate(self, x: Tensor, keys: Tensor) -> Tensor:
        return x


@runtime_checkable
class LatentProjector(Protocol):
    """A stage that projects onto the range of `decode`. The reparameterization attack needs one."""

    def encode(self, x: Tensor, keys: Tensor) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...


@runtime_checkable
class Quantizer(Protocol):
    """A stage that maps each value to one of `levels` levels. LS-PGA needs one."""

    levels: int

    def quantize(self, x: Tensor) -> Tensor:
        """Return the level of each value."""
        ...

    def get_level_center(self, level: Tensor) -> Tensor:
        """Return the value in the middle of each level."""
        ...

    def encode_probabilities(self, probabilities: Tensor) -> Tensor:
        """Return the expected encoding, given the probability of each level along an extra last axis."""
        ...


def quantize_to_uint8(x: Tensor, library: Any = ops) -> Tensor:
    """Truncate values in [0, 1] to the integers 0 to 255, as floats. `library` is `keras.ops` or NumPy."""
    return library.floor(library.clip(x, 0.0, 1.0) * UINT8_MAX + _ROUNDING_GUARD)


def name_input_hook_point(name: str) -> str:
    """Return the name of the hook point before the stage or operation `name`."""
    return f"input of {name}"


class PreprocessedClassifier(ClassifierWrapper):
    """Applies `stage` to the input of `inner`."""

    def __init__(self, stage: Stage, inner: Classifier) -> None:
        own_properties = ModelProperties(
            is_stochastic=stage.random,
            uses_host_callback=stage.uses_host_callback,
            uses_explicit_keys=stage.uses_explicit_keys,
            accepts_any_size=stage.accepts_any_size,
            relative_cost=stage.relative_cost,
        )
        super().__init__(inner, own_properties)
        self.stage = stage

    def get_variables(self) -> list[Any]:
        return self.stage.get_variables() + self.inner.get_variables()

    def get_base_classifier(self) -> Classifier:
        return self.inner.get_base_classifier() if self.stage.outputs_images else self

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        stage_keys = prng.fold_in(keys, 0)
        x = options.apply_hook(HookPoint(name_input_hook_point(self.stage.name)), x)
        x = self.stage.bpda(x, stage_keys) if options.use_surrogate else self.stage(x, stage_keys)
        x = options.apply_hook(HookPoint(self.stage.name), x)
        return self.inner.predict(x, prng.fold_in(keys, 1), options)


def _list_preprocessed_classifiers(classifier: Classifier) -> list[PreprocessedClassifier]:
    return [link for link in classifier.get_wrapper_chain() if isinstance(link, PreprocessedClassifier)]


def list_stages(classifier: Classifier) -> list[Stage]:
    """Return the stages of `classifier`, from the outermost to the innermost."""
    return [link.stage for link in _list_preprocessed_classifiers(classifier)]


def find_stage(classifier: Classifier, stage_type: type) -> tuple[Any, Classifier] | None:
    """Return the outermost stage of `stage_type` and the classifier that it feeds, or None."""
    for link in _list_preprocessed_classifiers(classifier):
        if isinstance(link.stage, stage_type):
            return link.stage, link.inner
    return None


class Detector(ABC):
    """A defense that rejects each image whose score is above 0. Implement `score`.

    Attributes:
        random: The score is random. Sample from `keys` through `unmask.core.keys`.
        uses_host_callback: It calls NumPy through `call_numpy`.
    """

    random = False
    uses_host_callback = False

    @abstractmethod
    def score(self, x: Tensor, logits: Tensor, keys: Tensor) -> Tensor:
        """Score a batch of images.

        Args:
            x: float32 images of shape (N, H, W, C) in [0, 1].
            logits: The classifier's output, of shape (N, classes).
            keys: int32 PRNG keys of shape (N,).

        Returns:
            Scores of shape (N,). Booleans work too, but a differentiable score allows a stronger attack.
        """

    def get_variables(self) -> list[Any]:
        """Return the Keras variables that the detector reads."""
        return []

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return `classifier` with this detector."""
        return ClassifierWithDetector(self, classifier)


def combine_detector_scores(score: Tensor, inner_score: Tensor | None) -> Tensor:
    """Return a score that rejects an image if either score does."""
    return score if inner_score is None else ops.maximum(score, inner_score)


class ClassifierWithDetector(ClassifierWrapper):
    """Adds the score of `detector` to the predictions of `inner`."""

    def __init__(self, detector: Detector, inner: Classifier) -> None:
        own_properties = ModelProperties(
            has_detector=True, is_stochastic=detector.random, uses_host_callback=detector.uses_host_callback
        )
        super().__init__(inner, own_properties)
        self.detector = detector

    def get_variables(self) -> list[Any]:
        return self.detector.get_variables() + self.inner.get_variables()

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        logits, inner_score = self.inner.predict(x, prng.fold_in(keys, 1), options)
        score = ops.cast(self.detector.score(x, logits, prng.fold_in(keys, 0)), "float32")
        # A score of exactly 0, as `False` gives, is accepted. Attacks need a negative score to know that.
        score = ops.where(score == 0, -1.0, score)
        return Prediction(logits, combine_detector_scores(ops.reshape(score, (-1,)), inner_score))
