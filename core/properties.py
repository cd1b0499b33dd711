"""An immutable description of how a classifier behaves and how it may be run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelProperties:
    """The properties of a classifier, or of one wrapper around a classifier.

    Attributes:
        is_stochastic: The output for an image is random.
        has_detector: Predictions include a detector score.
        uses_host_callback: It calls NumPy through `call_numpy`, which XLA cannot compile.
        uses_explicit_keys: The output is a pure function of the image and its key, so `is_stochastic` is
            reliable. This is false for a user's code, whose properties are inferred by experiment.
        runs_user_tensor_code: A user's Python code runs when the classifier is traced.
        is_traceable: It can be compiled.
        accepts_any_size: It takes images of any height and width.
        relative_cost: The approximate cost of a prediction, in forward passes of an undefended
            classifier. Costlier classifiers get smaller shards.
    """

    is_stochastic: bool = False
    has_detector: bool = False
    uses_host_callback: bool = False
    uses_explicit_keys: bool = True
    runs_user_tensor_code: bool = False
    is_traceable: bool = True
    accepts_any_size: bool = False
    relative_cost: int = 1

    def compose(self, inner: "ModelProperties") -> "ModelProperties":
        """Return the properties of a wrapper with these properties around a classifier with `inner`."""
        return ModelProperties(
            is_stochastic=self.is_stochastic or inner.is_stochastic,
            has_detector=self.has_detector or inner.has_detector,
            uses_host_callback=self.uses_host_callback or inner.uses_host_callback,
            uses_explicit_keys=self.uses_explicit_keys and inner.uses_explicit_keys,
            runs_user_tensor_code=self.runs_user_tensor_code or inner.runs_user_tensor_code,
            is_traceable=self.is_traceable and inner.is_traceable,
            accepts_any_size=self.accepts_any_size and inner.accepts_any_size,
            relative_cost=max(self.relative_cost, inner.relative_cost),
        )
