"""A user's PyTorch or Keras preprocessing as a stage, with its own gradients."""

from dataclasses import replace
from typing import Any

import numpy as np
from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.classifier import Classifier, ForwardOptions, HookPoint, Prediction
from ..core.errors import ModelError, require
from ..core.property_inference import RANDOMNESS_TEST_CALLS
from ..core.stage import PreprocessedClassifier, Stage, name_input_hook_point
from ..models.adapters.callables import CHANNELS_FIRST, CHANNELS_LAST, run_network, support_single_image

_IMAGE_CHANNEL_COUNTS = (1, 3)
_BATCH_DEPENDENCE_TOLERANCE = 1e-3


def check_image_shape(name: str, *, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
    """Raise `ModelError` unless the defense `name` maps a batch (N, H, W, C) to N images."""
    require(
        len(output_shape) == len(input_shape)
        and output_shape[0] == input_shape[0]
        and min(output_shape) > 0
        and (
            output_shape[3] in (*_IMAGE_CHANNEL_COUNTS, input_shape[3]) or output_shape[:3] == input_shape[:3]
        ),
        f"The defense {name} received {input_shape[0]} images of shape (H, W, C) = {input_shape[1:]}, and "
        f"returned shape {output_shape}. It must return one image for each, in the layout of its input.",
        ModelError,
    )


class NetworkStage(Stage):
    """Runs a network from images to images as `network` would run inside the model.

    Args:
        network: A `TorchClassifier` or a `KerasClassifier` whose `logits` are images.
        sample_images: At least two of its inputs, as a float32 array (N, H, W, C).
        name: The name under which an audit reports the stage.
        channels_first: Whether `network` takes and returns (N, C, H, W).

    Raises:
        ModelError: `network` does not return one image for each input, or mixes the images of a batch.
    """

    def __init__(
        self, network: Classifier, sample_images: np.ndarray, *, name: str, channels_first: bool
    ) -> None:
        self._name = name
        self._channels_first = channels_first
        inputs = np.array(sample_images.transpose(CHANNELS_FIRST) if channels_first else sample_images)
        outputs = run_network(network, inputs)
        is_transposed = channels_first and outputs.ndim == inputs.ndim
        output_shape = outputs.transpose(CHANNELS_LAST).shape if is_transposed else outputs.shape
        check_image_shape(name, input_shape=sample_images.shape, output_shape=output_shape)
        self._network = support_single_image(network, inputs, outputs.shape)
        self._check_batch_independence(inputs, outputs)

    def _check_batch_independence(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        single_outputs = run_network(self._network, inputs[:1])
        tolerance = _BATCH_DEPENDENCE_TOLERANCE * np.abs(outputs).max()
        if (
            single_outputs.shape == outputs[:1].shape
            and np.abs(single_outputs - outputs[:1]).mean() <= tolerance
        ):
            return
        is_stochastic = any(
            not np.array_equal(run_network(self._network, inputs), outputs, equal_nan=True)
            for _ in range(RANDOMNESS_TEST_CALLS)
        )
        require(
            is_stochastic or not np.isfinite(outputs).all(),
            f"The output of the defense {self.name} for an image depends on the other images in its batch, "
            "so the image has no single prediction. Compute statistics such as a mean for each image alone.",
            ModelError,
        )

    @property
    def name(self) -> str:
        return self._name

    def get_variables(self) -> list[Any]:
        return self._network.get_variables()

    def transform_images(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Tensor:
        """Apply the network to images (N, H, W, C), with the hook and gradient restoration of `options`."""
        # Rounding to bfloat16 could mask the gradient of a network that is close to the identity.
        options = replace(options, use_bfloat16=False)
        if not self._channels_first:
            return self._network.predict(x, keys, options).logits
        outputs = self._network.predict(ops.transpose(x, CHANNELS_FIRST), keys, options).logits
        return ops.transpose(outputs, CHANNELS_LAST)

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        return self.transform_images(x, keys, ForwardOptions())

    def wrap(self, classifier: Classifier) -> Classifier:
        return _NetworkPreprocessedClassifier(self, classifier)


class _NetworkPreprocessedClassifier(PreprocessedClassifier):
    """Passes the `ForwardOptions` to its stage, which `Stage.__call__` does not receive."""

    stage: NetworkStage

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        x = options.apply_hook(HookPoint(name_input_hook_point(self.stage.name)), x)
        x = self.stage.transform_images(x, prng.fold_in(keys, 0), options)
        x = options.apply_hook(HookPoint(self.stage.name), x)
        return self.inner.predict(x, prng.fold_in(keys, 1), options)
