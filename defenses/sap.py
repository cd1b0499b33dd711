"""Stochastic activation pruning (SAP)."""

import math
from dataclasses import dataclass, replace

from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import straight_through
from ..core.classifier import (
    Classifier,
    ClassifierWrapper,
    ForwardOptions,
    HookPoint,
    Prediction,
    SoftmaxAveragingClassifier,
)
from ..core.errors import ModelError, make_unknown_name_error, require
from ..core.norms import broadcast_rows, sum_rows
from ..core.properties import ModelProperties

SAMPLING_MODES = ("authors", "paper")

_MIN_TOTAL_MAGNITUDE = 1e-30
_PAPER_SAMPLES_PER_UNIT = 2.0


def prune_activations(activations: Tensor, keys: Tensor, sampling: str = "authors") -> Tensor:
    """Zero random units, and rescale the others so that the expectation is unchanged.

    A unit is kept with the probability that it occurs among samples taken with replacement, in proportion to
    magnitude. The units are kept independently of each other.

    Args:
        activations: Tensor of shape (N, ...).
        keys: PRNG keys of shape (N,).
        sampling: "authors" takes one sample for each unit of the layer; "paper" takes two, in the Poisson
            approximation.

    Returns:
        A tensor with the shape and dtype of `activations`.
    """
    shape = tuple(activations.shape[1:])
    unit_count = math.prod(shape)
    magnitudes = ops.abs(ops.cast(ops.stop_gradient(activations), "float32"))
    inverse_total = 1 / ops.maximum(sum_rows(magnitudes), _MIN_TOTAL_MAGNITUDE)
    fractions = magnitudes * broadcast_rows(inverse_total, magnitudes)
    if sampling == "authors":
        log_drop_probabilities = unit_count * ops.log1p(-fractions)
    else:
        log_drop_probabilities = -_PAPER_SAMPLES_PER_UNIT * unit_count * fractions
    keep_probabilities = -ops.expm1(log_drop_probabilities)
    # The scale is constant in the backward pass, because the gradient of the reciprocal explodes.
    scale = ops.where(prng.uniform(keys, shape) < keep_probabilities, ops.reciprocal(keep_probabilities), 0.0)
    return activations * ops.cast(scale, activations.dtype)


class _SapClassifier(ClassifierWrapper):
    def __init__(self, inner: Classifier, sampling: str) -> None:
        super().__init__(inner, ModelProperties(is_stochastic=True, accepts_any_size=True))
        self._sampling = sampling

    def _is_pruned(self, point: HookPoint) -> bool:
        return point.is_activation if self._sampling == "authors" else point.is_convolution

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        pruned_layer_count = 0

        def prune_layer(point: HookPoint, activations: Tensor) -> Tensor:
            nonlocal pruned_layer_count
            if not self._is_pruned(point):
                return activations
            pruned_layer_count += 1
            return prune_activations(activations, prng.fold_in(keys, pruned_layer_count), self._sampling)

        inner_keys = prng.fold_in(keys, 0)
        pruned_input = ops.stop_gradient(x) if options.use_surrogate else x
        logits, detector_score = self.inner.predict(pruned_input, inner_keys, options.with_hook(prune_layer))
        require(
            pruned_layer_count > 0,
            f"defense=sap with defense.sampling={self._sampling} found no activation to prune in the model. "
            "Make each activation a separate layer, such as ReLU.",
            ModelError,
        )
        if options.use_surrogate:
            unpruned = self.inner.predict(x, inner_keys, replace(options, hook=None))
            logits = straight_through(logits, unpruned.logits)
        return Prediction(logits, detector_score)


@dataclass(frozen=True)
class StochasticActivationPruning:
    """Randomly prunes the hidden units of the classifier, keeping larger ones with higher probability.

    The surrogate for BPDA is the unpruned network, as in the erratum.

    Args:
        passes: Number of forward passes whose softmax is averaged. Dhillon et al. use 100.
        sampling: "authors" prunes after each activation, as Dhillon et al. do. "paper" prunes after each
            convolution, with the sampling of Athalye et al.

    Raises:
        ConfigError: `passes` is less than 1, or `sampling` is unknown.

    References:
        Dhillon et al., "Stochastic Activation Pruning for Robust Adversarial Defense", ICLR 2018.
        https://openreview.net/forum?id=H1uR4GZRZ
        Dhillon and Carlini, erratum, 2020. https://arxiv.org/abs/2010.00071
    """

    passes: int = 1
    sampling: str = "authors"

    is_trusted = True

    def __post_init__(self) -> None:
        require(self.passes >= 1, f"defense.passes={self.passes} must be at least 1.")
        if self.sampling not in SAMPLING_MODES:
            raise make_unknown_name_error("defense.sampling", self.sampling, SAMPLING_MODES)

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return the defended classifier. Its `predict` raises `ModelError` if there is nothing to prune."""
        pruned = _SapClassifier(classifier, self.sampling)
        if self.passes == 1:
            return pruned
        return SoftmaxAveragingClassifier(pruned, self.passes)
