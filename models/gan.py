"""The generators and the critic of Defense-GAN, for 28 x 28 grayscale images.

Layer names are the keys of the weight files.
"""

import math

import keras
from keras import layers

LATENT_SIZE = 128
IMAGE_SHAPE = (28, 28, 1)

_CRITIC_STAGE_COUNT = 3
_CRITIC_NEGATIVE_SLOPE = 0.2
_DENSE_GENERATOR_UNITS = (256, 512)


def build_dense_generator() -> keras.Model:
    """Build the generator of `scale=quick`, from latents (N, 128) to images (N, 28, 28, 1) in [0, 1].

    One projection evaluates 2,000 gradients of the generator, and dense layers are the fastest on a CPU.
    """
    latents = keras.Input((LATENT_SIZE,))
    features = latents
    for units in _DENSE_GENERATOR_UNITS:
        features = layers.Dense(units, activation="relu", name=f"hidden{units}")(features)
    pixels = layers.Dense(math.prod(IMAGE_SHAPE), activation="sigmoid", name="pixels")(features)
    return keras.Model(latents, layers.Reshape(IMAGE_SHAPE)(pixels))


def _create_upsampling_layer(filters: int, activation: str, name: str) -> keras.Layer:
    return layers.Conv2DTranspose(
        filters, kernel_size=5, strides=2, padding="same", activation=activation, name=name
    )


def build_convolutional_generator(base_filters: int = 64) -> keras.Model:
    """Build the paper's generator, from latents (N, 128) to images (N, 28, 28, 1) in [0, 1].

    Args:
        base_filters: Number of filters in the last hidden layer.
    """
    initial_shape = (4, 4, 4 * base_filters)
    latents = keras.Input((LATENT_SIZE,))
    features = layers.Dense(math.prod(initial_shape), activation="relu", name="spread")(latents)
    features = layers.Reshape(initial_shape)(features)
    features = _create_upsampling_layer(2 * base_filters, "relu", "up0")(features)
    # From 8 x 8 to 7 x 7, so that two more doublings give 28 x 28.
    features = layers.Cropping2D(((0, 1), (0, 1)))(features)
    features = _create_upsampling_layer(base_filters, "relu", "up1")(features)
    images = _create_upsampling_layer(IMAGE_SHAPE[-1], "sigmoid", "up2")(features)
    return keras.Model(latents, images)


def build_critic(base_filters: int) -> keras.Model:
    """Build the Wasserstein critic, from images (N, 28, 28, 1) to scores (N, 1).

    Args:
        base_filters: Number of filters in the first convolution. Each later one doubles it.
    """
    images = keras.Input(IMAGE_SHAPE)
    features = images
    for stage in range(_CRITIC_STAGE_COUNT):
        convolution = layers.Conv2D(
            base_filters * 2**stage, kernel_size=5, strides=2, padding="same", name=f"critic{stage}"
        )
        features = layers.LeakyReLU(negative_slope=_CRITIC_NEGATIVE_SLOPE)(convolution(features))
    scores = layers.Dense(units=1, name="score")(layers.Flatten()(features))
    return keras.Model(images, scores)
