"""Pretrained ImageNet classifiers as Keras models, from images in [0, 1] to logits."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
from keras import layers
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ..core.backend import Tensor
from ..core.errors import ModelError

_CHANNEL_MEAN = np.array([0.485, 0.456, 0.406])
_CHANNEL_STD = np.array([0.229, 0.224, 0.225])
_BATCH_NORM_EPSILON = 1e-5
_INCEPTION_INPUT_SHAPE = (299, 299, 3)


def _add_folded_convolution(
    features: Tensor, arrays: Mapping[str, np.ndarray], *, name: str, norm_name: str, stride: int
) -> Tensor:
    """Add the convolution `name`, with the batch normalization `norm_name` folded into its weights."""
    scale = arrays[f"{norm_name}.weight"] / np.sqrt(arrays[f"{norm_name}.running_var"] + _BATCH_NORM_EPSILON)
    kernel = arrays[f"{name}.weight"].transpose(2, 3, 1, 0) * scale
    bias = arrays[f"{norm_name}.bias"] - scale * arrays[f"{norm_name}.running_mean"]
    kernel_size = len(kernel)
    if stride > 1 and kernel_size > 1:
        # With a stride, Keras's "same" padding is asymmetric, whereas PyTorch's is symmetric.
        features = layers.ZeroPadding2D(kernel_size // 2)(features)
    convolution = layers.Conv2D(
        filters=len(scale),
        kernel_size=kernel_size,
        strides=stride,
        padding="valid" if stride > 1 else "same",
        kernel_initializer="zeros",
        name=name.replace(".", "_"),  # The PyTorch back end rejects dots in layer names.
    )
    features = convolution(features)
    convolution.set_weights([kernel, bias])
    return features


def _add_residual_block(features: Tensor, arrays: Mapping[str, np.ndarray], block: str) -> Tensor:
    """Add the basic or bottleneck block whose weights have the prefix `block`, such as "layer2.0"."""
    stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
    depth = 3 if f"{block}.conv3.weight" in arrays else 2
    shortcut = features
    if f"{block}.downsample.0.weight" in arrays:
        shortcut = _add_folded_convolution(
            features, arrays, name=f"{block}.downsample.0", norm_name=f"{block}.downsample.1", stride=stride
        )
    for index in range(1, depth + 1):
        features = _add_folded_convolution(
            features,
            arrays,
            name=f"{block}.conv{index}",
            norm_name=f"{block}.bn{index}",
            stride=stride if index == depth - 1 else 1,
        )
        if index == depth:
            features = layers.Add()([features, shortcut])
        features = layers.ReLU()(features)
    return features


def build_resnet(arrays: Mapping[str, np.ndarray]) -> keras.Model:
    """Build a ResNet for RGB images of any size, with each batch normalization folded into its convolution.

    Args:
        arrays: The state dictionary of a timm ResNet, which also determines the depth.

    Raises:
        KeyError: An array is missing.
    """
    images = keras.Input((None, None, 3))
    normalization = layers.Rescaling(
        scale=(1 / _CHANNEL_STD).tolist(), offset=(-_CHANNEL_MEAN / _CHANNEL_STD).tolist()
    )
    features = _add_folded_convolution(normalization(images), arrays, name="conv1", norm_name="bn1", stride=2)
    features = layers.ReLU()(features)
    features = layers.ZeroPadding2D(padding=1)(features)
    features = layers.MaxPooling2D(pool_size=3, strides=2)(features)
    blocks = {".".join(name.split(".")[:2]) for name in arrays if name.startswith("layer")}
    for block in sorted(blocks):
        features = _add_residual_block(features, arrays, block)
    head = layers.Dense(len(arrays["fc.bias"]), kernel_initializer="zeros", name="fc")
    logits = head(layers.GlobalAveragePooling2D()(features))
    head.set_weights([arrays["fc.weight"].T, arrays["fc.bias"]])
    return keras.Model(images, logits, name="resnet")


def build_inception_v3(weights_path: Path | None) -> keras.Model:
    """Build InceptionV3 for images of shape (299, 299, 3).

    Args:
        weights_path: Keras's HDF5 weight file, or None for random weights.
    """
    images = keras.Input(_INCEPTION_INPUT_SHAPE)
    weights = None if weights_path is None else str(weights_path)
    network = keras.applications.InceptionV3(weights=weights, classifier_activation=None)
    return keras.Model(images, network(layers.Rescaling(scale=2.0, offset=-1.0)(images)))


def load_pretrained(name: str, weights_path: Path) -> keras.Model:
    """Load a pretrained classifier.

    Args:
        name: "inception_v3", or the name of a ResNet.
        weights_path: The file that `hub.get_pretrained_file` returns.

    Returns:
        A model from images (N, H, W, 3) in [0, 1] to logits (N, 1000).

    Raises:
        ModelError: The file is corrupt or belongs to another model.
    """
    try:
        if name == "inception_v3":
            return build_inception_v3(weights_path)
        return build_resnet(load_file(weights_path))
    except (OSError, KeyError, SafetensorError) as error:
        raise ModelError(
            f"{weights_path} does not contain the weights of model={name} ({error}). Delete it and run again."
        ) from error
