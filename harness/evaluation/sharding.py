"""Splits a data set into shards, the unit of storage, resuming and distribution."""

import math

from ...data.dataset import ImageDataset

MAX_SHARD_SIZE = 500
MIN_SHARD_SIZE = 4
MAX_VALUES_PER_SHARD = 1000 * 32 * 32 * 3
"""Bounds the memory of a shard of large images."""


def split_into_shards(dataset: ImageDataset, relative_cost: int) -> list[slice]:
    """Split `dataset` into consecutive shards. The boundaries never depend on the batch size.

    Args:
        dataset: The images to evaluate.
        relative_cost: The cost of the defended model relative to an undefended one. An expensive model
            gets smaller shards, so that an interrupted run loses less work.

    Returns:
        Slices that cover `dataset` once, in order.
    """
    image_count = len(dataset)
    memory_limit = min(MAX_SHARD_SIZE, MAX_VALUES_PER_SHARD // math.prod(dataset.shape))
    shard_size = max(MIN_SHARD_SIZE, memory_limit // relative_cost)
    return [slice(start, min(start + shard_size, image_count)) for start in range(0, image_count, shard_size)]
