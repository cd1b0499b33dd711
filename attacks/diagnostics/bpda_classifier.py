"""A classifier whose masked gradient is repaired at hook locations."""

from dataclasses import dataclass, replace

from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import straight_through
from ...core.classifier import (
    Classifier,
    ClassifierWrapper,
    ForwardOptions,
    Prediction,
    predict_in_fixed_batches,
)
from .activations import HookLocation, add_location_hook
from .bypasses import GradientBypass
from .logits_readout import LogitsReadout
from .network_input import NetworkInput


@dataclass(frozen=True, kw_only=True, eq=False)
class GradientRepair:
    """The changes that repair a gradient.

    Attributes:
        restore_gradients: See `ForwardOptions`. It also determines which hook locations exist.
        logits_readouts: Where to read the logits, if not at the output. Several are averaged.
        bypasses: Linear backward passes around single operations.
        network_input: If given, the backward pass skips everything between the image and this tensor.
        removes_defense: The forward pass skips that too, which gives the undefended network.
        fixed_batch_size: The batch size at which the locations were found, if they depend on it.
    """

    restore_gradients: bool = False
    logits_readouts: tuple[LogitsReadout, ...] = ()
    bypasses: tuple[GradientBypass, ...] = ()
    network_input: NetworkInput | None = None
    removes_defense: bool = False
    fixed_batch_size: int | None = None

    @property
    def needs_hooks(self) -> bool:
        """Whether it refers to any hook location."""
        return bool(self.logits_readouts or self.bypasses or self.network_input)

    def apply(self, classifier: Classifier) -> Classifier:
        """Return the repaired `classifier`."""
        return BPDAClassifier(classifier, self) if self.needs_hooks or self.restore_gradients else classifier


class BPDAClassifier(ClassifierWrapper):
    """Runs `inner` with `repair`."""

    def __init__(self, inner: Classifier, repair: GradientRepair) -> None:
        super().__init__(inner)
        self.repair = repair

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        options = replace(
            options, restore_gradients=options.restore_gradients or self.repair.restore_gradients
        )
        if not self.repair.needs_hooks:
            return self.inner.predict(x, keys, options)
        if self.repair.fixed_batch_size is None or x.shape[0] is None:
            return self._predict_with_hooks(x, keys, options)

        def predict_rows(rows: Tensor) -> Prediction:
            return self._predict_with_hooks(ops.take(x, rows, axis=0), ops.take(keys, rows, axis=0), options)

        return predict_in_fixed_batches(predict_rows, x.shape[0], self.repair.fixed_batch_size)

    def _predict_with_hooks(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        repair = self.repair
        network_input = repair.network_input
        saved_locations = {readout.location for readout in repair.logits_readouts}
        saved_locations |= {bypass.start for bypass in repair.bypasses}
        saved: dict[HookLocation, Tensor] = {}

        def apply_repair(location: HookLocation, tensor: Tensor) -> Tensor:
            for bypass in repair.bypasses:
                start_tensor = saved.get(bypass.start) if bypass.end == location else None
                if start_tensor is not None and start_tensor.shape[1:] == tensor.shape[1:]:
                    tensor = straight_through(
                        tensor, ops.cast(bypass.apply_surrogate(start_tensor), tensor.dtype)
                    )
            if network_input and location == network_input.location:
                approximation = network_input.approximate(x, like=tensor)
                tensor = approximation if repair.removes_defense else straight_through(tensor, approximation)
            if location in saved_locations:
                # A copy, because PyTorch code may modify the tensor in place later.
                saved[location] = tensor * 1
            return tensor

        inner_x = ops.stop_gradient(x) if repair.removes_defense else x
        logits, detector_score = self.inner.predict(inner_x, keys, add_location_hook(options, apply_repair))
        member_logits = [
            readout.read_logits(saved[readout.location], ops.shape(x)[0])
            for readout in repair.logits_readouts
            if readout.location in saved
        ]
        if member_logits:
            logits = sum(member_logits) / len(member_logits)
        return Prediction(logits, detector_score)
