"""PRNG keys and samplers. Every random sample is a pure function of one int32 key for each image.

A sample therefore depends on neither the batch nor the back end. Keras's own generators take one seed
for a whole batch, and none as a tensor on TensorFlow, so these samplers hash (key, counter) instead.

Each sampler takes `keys` of shape (N,) and returns float32 values of shape (N, *shape).
"""

import math
import zlib
from enum import StrEnum

import numpy as np

from .backend import Tensor
from .backend.active import backend, cache_constant, get_range, ops

# The multipliers of SplitMix64, and of MurmurHash3's finalizer as signed 32-bit integers.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_MURMUR_MULTIPLIERS = (-2048144789, -1028477387)
_GOLDEN_RATIO = -1640531527
_MANTISSA_BITS = 23


class KeyStream(StrEnum):
    """Independent streams of keys. The values are hashed into the keys, so stored results depend on them."""

    SCORING = "judge"
    TARGET = "target"
    REPEATABILITY = "repeat"
    SELECTION = "choice"
    PAIRED_COMPARISON = "rematch"
    MARGIN_MEASUREMENT = "comparison"
    ATTACK_LOOP = "search"
    GRADIENT_CHECK = "probe"
    PROPERTY_INFERENCE = "observation"
    EVIDENCE = "evidence"
    CLASS_SELECTION = "class selection"
    QUERY_ATTACK = "query attack"
    TRAINING = "training"

    def get_substream(self, number: int) -> str:
        """Return the name of an independent stream for each `number`."""
        return f"{self.value} {number}"


def derive_image_keys(
    seed: int, indices: np.ndarray, stream: str, attempts: np.ndarray | int = 0
) -> np.ndarray:
    """Return the int32 root key of each image.

    Args:
        seed: The seed of the run.
        indices: Each image's index in its data set, of shape (N,).
        stream: A `KeyStream`, or a substream of one.
        attempts: A counter, for all images or for each. Every value gives independent keys.
    """
    root = np.random.SeedSequence([seed, zlib.crc32(stream.encode())]).generate_state(1, np.uint64)
    # SplitMix64, with (index, attempt) as the counter.
    counter = (indices.astype(np.uint64) << 32) + np.asarray(attempts, np.uint64)
    bits = root + counter * _SPLITMIX_INCREMENT
    bits = (bits ^ (bits >> 30)) * _SPLITMIX_MULTIPLIERS[0]
    bits = (bits ^ (bits >> 27)) * _SPLITMIX_MULTIPLIERS[1]
    return (bits >> 32).astype(np.uint32).view(np.int32)


def _shift_right_logical(bits: Tensor, bit_count: int) -> Tensor:
    """PyTorch has no unsigned arithmetic, and XLA never finishes compiling the version with `//`."""
    return ops.right_shift(bits, bit_count) & ((1 << (32 - bit_count)) - 1)


def _mix_bits(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer, in Python operators: on a few keys, `ops` costs more than the arithmetic."""
    bits = (bits ^ _shift_right_logical(bits, 16)) * _MURMUR_MULTIPLIERS[0]
    bits = (bits ^ _shift_right_logical(bits, 13)) * _MURMUR_MULTIPLIERS[1]
    return bits ^ _shift_right_logical(bits, 16)


@backend.reuse_trace
def _hash_pairs(keys: Tensor, numbers: Tensor) -> Tensor:
    return _mix_bits(_mix_bits(keys) + numbers)


def fold_in(keys: Tensor, number: Tensor | int) -> Tensor:
    """Return independent keys for each `number`, such as the index of a step, a sample or a layer."""
    return _hash_pairs(ops.cast(keys, "int32"), ops.cast(number, "int32"))


def split(keys: Tensor, count: int) -> Tensor:
    """Return `count` keys for each key, of shape (N * count,), in the order of `ops.repeat`."""
    return ops.reshape(fold_in(keys[:, None], get_range(count, "int32")), (-1,))


@cache_constant
def _create_hash_table(length: int) -> Tensor:
    return _mix_bits(ops.arange(1, length + 1, dtype="int32") * _GOLDEN_RATIO)


def uniform(keys: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Sample uniformly from the open interval (0, 1)."""
    # Multiply-shift hashing of one table for the whole batch is far cheaper than mixing each value.
    table = _create_hash_table(math.prod(shape))
    keys = ops.cast(keys, "int32")[:, None]
    multipliers = fold_in(keys, _GOLDEN_RATIO) | 1
    bits = ops.right_shift((keys ^ table) * multipliers, 32 - _MANTISSA_BITS)
    spacing = 2.0**-_MANTISSA_BITS
    return ops.reshape(ops.cast(bits, "float32") * spacing + (0.5 + spacing / 2), (-1, *shape))


def normal(keys: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Sample from the standard normal distribution."""
    return math.sqrt(2) * ops.erfinv(2 * uniform(keys, shape) - 1)


def rademacher(keys: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Sample -1 or 1, with equal probability."""
    return ops.sign(uniform(keys, shape) - 0.5)


def randint(keys: Tensor, limit: Tensor | float, shape: tuple[int, ...] = ()) -> Tensor:
    """Sample integers from 0 to `limit` - 1, as floats."""
    return ops.minimum(ops.floor(uniform(keys, shape) * limit), limit - 1)
