"""The classifier architectures that unmask trains.

Each builder takes the input shape (H, W, C) and returns a Keras model that maps a batch of images in
[0, 1], or their encodings, to logits of shape (N, 10). Layer names are the keys of the weight files.
"""

from collections.abc import Callable

import keras
from keras import layers, ops

from ..core.backend import Tensor

CLASS_COUNT = 10

_CIFAR_IMAGE_SIZE = 32
_BATCH_NORM_MOMENTUM = 0.9
_COMPACT_STAGE_COUNT = 3
_COMPACT_FILTERS = 48
_COMPACT_SMALL_IMAGE_FILTERS = 16
# A short schedule changes the weights quickly, so the moving statistics need a low momentum.
_COMPACT_BATCH_NORM_MOMENTUM = 0.7

_WRN_STEM_FILTERS = 16
_WRN_NEGATIVE_SLOPE = 0.1
_WRN_STAGE_FILTERS = (160, 320, 640)
_WRN_BLOCKS_PER_STAGE = 5

_RESNET20_STAGE_FILTERS = (16, 32, 64)
_RESNET20_BLOCKS_PER_STAGE = 3

_MADRY_CNN_FILTERS = (32, 64)
_MADRY_CNN_HIDDEN_UNITS = 1024


def _center_images(images: Tensor) -> Tensor:
    """Map [0, 1] to [-2, 2], which gives natural images about zero mean and unit variance."""
    return layers.Rescaling(scale=4.0, offset=-2.0, name="centre", dtype="float32")(images)


def _add_classifier_head(features: Tensor) -> Tensor:
    pooled = layers.GlobalAveragePooling2D(name="average")(features)
    return layers.Dense(CLASS_COUNT, name="logits")(pooled)


def _add_compact_unit(features: Tensor, *, filters: int, name: str, downsample: bool) -> Tensor:
    features = layers.Conv2D(filters, kernel_size=3, padding="same", use_bias=False, name=f"{name}_conv")(
        features
    )
    if downsample:
        features = layers.MaxPooling2D(name=f"{name}_pool")(features)
    features = layers.BatchNormalization(momentum=_COMPACT_BATCH_NORM_MOMENTUM, name=f"{name}_norm")(features)
    return layers.ReLU(name=f"{name}_relu")(features)


def build_compact(input_shape: tuple[int, ...]) -> keras.Model:
    """Build a network of six convolutions in three residual stages, small enough for two CPU cores.

    Args:
        input_shape: (H, W, C). H selects the number of filters; the model accepts any height and width.
    """
    base_filters = _COMPACT_SMALL_IMAGE_FILTERS if input_shape[0] < _CIFAR_IMAGE_SIZE else _COMPACT_FILTERS
    images = keras.Input((None, None, input_shape[-1]))
    features = _center_images(images)
    for stage in range(_COMPACT_STAGE_COUNT):
        filters = base_filters * 2**stage
        features = _add_compact_unit(features, filters=filters, name=f"down{stage}", downsample=True)
        residual = _add_compact_unit(features, filters=filters, name=f"residual{stage}", downsample=False)
        features = layers.Add(name=f"sum{stage}")([features, residual])
    return keras.Model(images, _add_classifier_head(features), name="compact")


class _Standardize(layers.Layer):
    """Scales each image to zero mean and unit variance."""

    def call(self, x: Tensor) -> Tensor:
        mean, variance = ops.moments(x, axes=(1, 2, 3), keepdims=True)
        min_variance = 1 / (x.shape[1] * x.shape[2] * x.shape[3])
        return (x - mean) * ops.rsqrt(ops.maximum(variance, min_variance))


def _add_convolution(features: Tensor, *, filters: int, stride: int, name: str) -> Tensor:
    convolution = layers.Conv2D(
        filters,
        kernel_size=3,
        strides=stride,
        padding="same",
        use_bias=False,
        kernel_initializer="he_normal",
        name=name,
    )
    return convolution(features)


def _add_batch_norm(features: Tensor, name: str) -> Tensor:
    return layers.BatchNormalization(momentum=_BATCH_NORM_MOMENTUM, name=f"{name}_norm")(features)


def _add_preactivation(features: Tensor, name: str) -> Tensor:
    return layers.LeakyReLU(negative_slope=_WRN_NEGATIVE_SLOPE, name=f"{name}_relu")(
        _add_batch_norm(features, name)
    )


def _pad_channels(features: Tensor, channel_count: int) -> Tensor:
    """Pad the last axis with zeros, equally on both sides, to `channel_count`."""
    padding = (channel_count - features.shape[-1]) // 2
    return ops.pad(features, [(0, 0), (0, 0), (0, 0), (padding, padding)])


def build_wrn_34_10(input_shape: tuple[int, ...]) -> keras.Model:
    """Build the wide residual network that Madry et al. and Athalye et al. use on CIFAR-10.

    Args:
        input_shape: (H, W, C).

    References:
        Madry et al., 2018. https://openreview.net/forum?id=rJzIBfZAb
    """
    images = keras.Input(input_shape)
    features = _add_convolution(
        _Standardize(name="standardize", dtype="float32")(images),
        filters=_WRN_STEM_FILTERS,
        stride=1,
        name="stem",
    )
    for stage, filters in enumerate(_WRN_STAGE_FILTERS):
        for block in range(_WRN_BLOCKS_PER_STAGE):
            name = f"block{stage}{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            activated = _add_preactivation(features, f"{name}a")
            shortcut = activated if stage == 0 and block == 0 else features
            residual = _add_convolution(activated, filters=filters, stride=stride, name=f"{name}a_conv")
            residual = _add_preactivation(residual, f"{name}b")
            residual = _add_convolution(residual, filters=filters, stride=1, name=f"{name}b_conv")
            if shortcut.shape[-1] != filters:
                shortcut = layers.AveragePooling2D(pool_size=stride, name=f"{name}_pool")(shortcut)
                shortcut = _pad_channels(shortcut, filters)
            features = residual + shortcut
    logits = _add_classifier_head(_add_preactivation(features, "last"))
    return keras.Model(images, logits, name="wrn_34_10")


def _add_basic_block(features: Tensor, *, filters: int, stride: int, name: str) -> Tensor:
    residual = _add_convolution(features, filters=filters, stride=stride, name=f"{name}a_conv")
    residual = layers.ReLU(name=f"{name}a_relu")(_add_batch_norm(residual, f"{name}a"))
    residual = _add_convolution(residual, filters=filters, stride=1, name=f"{name}b_conv")
    residual = _add_batch_norm(residual, f"{name}b")
    shortcut = features
    if stride > 1:
        subsampling = layers.AveragePooling2D(pool_size=1, strides=stride, name=f"{name}_subsample")
        shortcut = _pad_channels(subsampling(shortcut), filters)
    return layers.ReLU(name=f"{name}b_relu")(layers.Add(name=f"{name}_sum")([residual, shortcut]))


def build_resnet20(input_shape: tuple[int, ...]) -> keras.Model:
    """Build the CIFAR-10 ResNet-20: three stages of three basic blocks, with 16, 32 and 64 filters.

    The shortcuts have no parameters: where the shape changes, they subsample and pad with zeros (option A).

    Args:
        input_shape: (H, W, C). The model accepts any height and width.

    References:
        He et al., "Deep Residual Learning for Image Recognition", CVPR 2016. https://arxiv.org/abs/1512.03385
    """
    images = keras.Input((None, None, input_shape[-1]))
    features = _center_images(images)
    features = _add_convolution(features, filters=_RESNET20_STAGE_FILTERS[0], stride=1, name="stem")
    features = layers.ReLU(name="stem_relu")(_add_batch_norm(features, "stem"))
    for stage, filters in enumerate(_RESNET20_STAGE_FILTERS):
        for block in range(_RESNET20_BLOCKS_PER_STAGE):
            stride = 2 if stage > 0 and block == 0 else 1
            features = _add_basic_block(features, filters=filters, stride=stride, name=f"block{stage}{block}")
    return keras.Model(images, _add_classifier_head(features), name="resnet20")


def build_madry_cnn(input_shape: tuple[int, ...]) -> keras.Model:
    """Build the MNIST network of Madry et al.: two convolutions and one hidden dense layer.

    Args:
        input_shape: (H, W, C).

    References:
        Madry et al., 2018. https://openreview.net/forum?id=rJzIBfZAb
    """
    images = keras.Input(input_shape)
    features = images
    for filters in _MADRY_CNN_FILTERS:
        convolution = layers.Conv2D(
            filters, kernel_size=5, padding="same", activation="relu", name=f"conv{filters}"
        )
        features = layers.MaxPooling2D()(convolution(features))
    features = layers.Flatten()(features)
    features = layers.Dense(units=_MADRY_CNN_HIDDEN_UNITS, activation="relu", name="hidden")(features)
    logits = layers.Dense(CLASS_COUNT, name="logits")(features)
    return keras.Model(images, logits, name="madry_cnn")


ARCHITECTURES: dict[str, Callable[[tuple[int, ...]], keras.Model]] = {
    "compact": build_compact,
    "resnet20": build_resnet20,
    "wrn_34_10": build_wrn_34_10,
    "madry_cnn": build_madry_cnn,
}
"""The builder for each value of the `model` setting. The keys are part of checkpoint names."""
