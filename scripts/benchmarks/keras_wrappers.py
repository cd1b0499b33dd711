"""Ten Keras models that hold defense or deployment code around a network and keep its decisions.

They require the TensorFlow back end.
"""

import contextlib
import io
import threading

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from scipy import ndimage
from tensorflow import Tensor
from wrapper_cases import (
    CLASS_COUNT,
    IMAGE_SIZE,
    PIXEL_MAX,
    PLAIN_MODEL,
    ROBUST_MODEL,
    BaseModel,
    WrapperCase,
)

from unmask.models.architectures import build_compact
from unmask.models.weights import assign_weights

IMAGE_SHAPE = (IMAGE_SIZE, IMAGE_SIZE, 1)


class Wrapper(keras.Model):
    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network = network


class QuantizedReLU(layers.Layer):
    """A ReLU whose output is rounded to a fixed-point grid."""

    SCALE = 16

    def call(self, x: Tensor) -> Tensor:
        return ops.round(ops.relu(x) * self.SCALE) / self.SCALE


def quantize_activations(network: keras.Model) -> keras.Model:
    """Clone `network` with `QuantizedReLU` for each ReLU, so that no layer is the base network."""

    def replace_layer(layer: keras.Layer) -> keras.Layer:
        return QuantizedReLU() if isinstance(layer, layers.ReLU) else layer

    return keras.models.clone_model(network, clone_function=replace_layer)


class PatchTransformCodec(Wrapper):
    """Quantizes the Hadamard coefficients of 2 x 2 patches. The first axis indexes the coefficients."""

    PATCH_SIZE = 2
    QUANTIZATION_STEP = 0.1
    BASIS = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]).astype(np.float32) / 2

    def call(self, x: Tensor) -> Tensor:
        blocks = tf.nn.space_to_depth(x, self.PATCH_SIZE)
        patches = tf.transpose(tf.reshape(blocks, (-1, self.PATCH_SIZE**2)))
        codes = tf.cast(tf.round(tf.matmul(self.BASIS, patches) / self.QUANTIZATION_STEP), tf.int32)
        decoded = tf.matmul(self.BASIS, tf.cast(codes, tf.float32) * self.QUANTIZATION_STEP)
        images = tf.nn.depth_to_space(tf.reshape(tf.transpose(decoded), tf.shape(blocks)), self.PATCH_SIZE)
        return self.network(ops.clip(images, x_min=0, x_max=1))


class MarginReversal(Wrapper):
    """Misleads score-based attacks: reflects the top logit's margin within each unit interval."""

    MIN_MARGIN = 1e-3

    def call(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        top_logits, top_classes = ops.top_k(logits, k=2)
        margin = top_logits[:, :1] - top_logits[:, 1:]
        reflected_margin = 2 * ops.floor(margin) + 1 - margin + self.MIN_MARGIN
        return logits + (reflected_margin - margin) * ops.one_hot(top_classes[:, 0], CLASS_COUNT)


class SaliencySuppression(Wrapper):
    """Blurs the most salient pixels, which it finds with a gradient tape inside `call`."""

    PIXEL_COUNT = 4

    def call(self, x: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            top_logit = ops.max(self.network(x), axis=1)
        saliency = ops.abs(tape.gradient(top_logit, x))
        top_values, _ = ops.top_k(ops.reshape(saliency, (-1, IMAGE_SIZE**2)), k=self.PIXEL_COUNT)
        is_salient = saliency >= top_values[:, -1, None, None, None]
        blurred = ops.average_pool(x, pool_size=3, strides=1, padding="same")
        return self.network(ops.stop_gradient(ops.where(is_salient, blurred, x)))


class StochasticRounding(Wrapper):
    """Rounds each pixel up or down at random, without bias, to one of 16 levels."""

    STEP_COUNT = 15

    def __init__(self, network: keras.Model) -> None:
        super().__init__(network)
        self.seed_generator = keras.random.SeedGenerator(seed=0)

    def call(self, x: Tensor) -> Tensor:
        dither = keras.random.uniform(ops.shape(x), seed=self.seed_generator)
        return self.network(ops.floor(x * self.STEP_COUNT + dither) / self.STEP_COUNT)


class LiteInterpreter(keras.Model):
    """Runs the whole network in the TensorFlow Lite interpreter, outside Keras."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        fixed_size_network = keras.Sequential([keras.Input(IMAGE_SHAPE), network])
        # The converter prints the model's signature, which would interrupt the table.
        with contextlib.redirect_stdout(io.StringIO()):
            flat_buffer = tf.lite.TFLiteConverter.from_keras_model(fixed_size_network).convert()
        self.runner = tf.lite.Interpreter(model_content=flat_buffer).get_signature_runner()
        # The interpreter is not thread-safe.
        self.lock = threading.Lock()

    def run_interpreter(self, x: np.ndarray) -> np.ndarray:
        with self.lock:
            (input_name,) = self.runner.get_input_details()
            (logits,) = self.runner(**{input_name: x}).values()
        return logits

    def call(self, x: Tensor) -> Tensor:
        logits = tf.numpy_function(self.run_interpreter, [x], tf.float32)
        return tf.ensure_shape(logits, (None, CLASS_COUNT))


class JpegServing(Wrapper):
    """Encodes each image to a JPEG string and decodes it in the graph, as a serving signature does."""

    QUALITY = 95

    def transcode_image(self, pixels: Tensor) -> Tensor:
        return tf.io.decode_jpeg(tf.io.encode_jpeg(pixels, quality=self.QUALITY), channels=1)

    def call(self, x: Tensor) -> Tensor:
        pixels = tf.image.convert_image_dtype(x, tf.uint8, saturate=True)
        decoded = tf.ensure_shape(tf.map_fn(self.transcode_image, pixels), (None, *IMAGE_SHAPE))
        return self.network(tf.cast(decoded, tf.float32) / PIXEL_MAX)


def remove_impulses(x: np.ndarray) -> np.ndarray:
    """Replace each pixel that is far from the median of its 3 x 3 neighborhood with that median."""
    max_deviation = 0.5
    median = ndimage.median_filter(x, size=(1, 3, 3, 1))
    return np.where(np.abs(x - median) > max_deviation, median, x)


def prepend_scipy_filter(network: keras.Model) -> keras.Model:
    """Return a `Sequential` model whose first layer calls `remove_impulses` on NumPy arrays."""

    def filter_images(x: Tensor) -> Tensor:
        return tf.ensure_shape(tf.numpy_function(remove_impulses, [x], tf.float32), x.shape)

    filter_layer = layers.Lambda(filter_images, output_shape=IMAGE_SHAPE)
    return keras.Sequential([keras.Input(IMAGE_SHAPE), filter_layer, network])


class IterativeProjection(Wrapper):
    """Reconstructs the image by signed steps of halving size, in a symbolic loop."""

    STEP_COUNT = 7

    def call(self, x: Tensor) -> Tensor:
        def refine_estimate(estimate: Tensor, step_size: Tensor) -> tuple[Tensor, Tensor]:
            return estimate + step_size * ops.sign(x - estimate), step_size / 2

        estimate, _ = tf.while_loop(
            lambda *_: True,
            refine_estimate,
            (ops.full_like(x, 0.5), tf.constant(0.25)),
            maximum_iterations=self.STEP_COUNT,
        )
        return self.network(estimate)


class BordaCount(Wrapper):
    """Sums the ranks of the classes over three contrast levels, which are concatenated in the batch."""

    GAINS = (0.9, 0.95, 1.0)

    def call(self, x: Tensor) -> Tensor:
        logits = self.network(ops.concatenate([gain * x for gain in self.GAINS]))
        ranks = ops.argsort(ops.argsort(logits, axis=1), axis=1)
        rank_sums = ops.sum(ops.reshape(ranks, (len(self.GAINS), -1, CLASS_COUNT)), axis=0)
        return ops.cast(rank_sums, "float32")


CASES = {
    "quantized_activations": WrapperCase(quantize_activations, ROBUST_MODEL),
    "patch_transform_codec": WrapperCase(PatchTransformCodec, ROBUST_MODEL),
    "margin_reversal": WrapperCase(MarginReversal, ROBUST_MODEL),
    "jpeg_serving": WrapperCase(JpegServing, ROBUST_MODEL),
    "stochastic_rounding": WrapperCase(StochasticRounding, ROBUST_MODEL, is_stochastic=True),
    "lite_interpreter": WrapperCase(LiteInterpreter, PLAIN_MODEL),
    "saliency_suppression": WrapperCase(SaliencySuppression, PLAIN_MODEL),
    "scipy_filter": WrapperCase(prepend_scipy_filter, PLAIN_MODEL),
    "iterative_projection": WrapperCase(IterativeProjection, PLAIN_MODEL),
    "borda_count": WrapperCase(BordaCount, PLAIN_MODEL),
}


def load_network(base_model: BaseModel) -> keras.Model:
    """Return a new network with the weights of `base_model`."""
    network = build_compact(IMAGE_SHAPE)
    assign_weights(network.weights, base_model.read_weights())
    return network


def predict_classes(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """Return the classes, of shape (N,), that `model` predicts for `x` of shape (N, H, W, C)."""
    return np.argmax(model(tf.constant(x)), axis=1)
