"""Samples the target classes of a targeted threat model."""

import numpy as np

from ...core import keys as prng
from ...core.criteria import UNTARGETED
from ...core.threat import Threat
from ...data.dataset import ImageDataset


def sample_targets(dataset: ImageDataset, threat: Threat, *, class_count: int, seed: int) -> np.ndarray:
    """Sample a uniformly distributed wrong class for each image.

    Args:
        dataset: N images. A target depends only on `seed` and on the index and label of its image.
        threat: The threat model.
        class_count: The number of outputs of the model.
        seed: The seed of the run.

    Returns:
        An int32 array of shape (N,). Every entry is `UNTARGETED` if `threat` is untargeted.
    """
    if not threat.targeted:
        return np.full(len(dataset), UNTARGETED, np.int32)
    keys = prng.derive_image_keys(seed, dataset.index, prng.KeyStream.TARGET)
    offsets = keys.view(np.uint32) % (class_count - 1)
    return ((dataset.labels + 1 + offsets) % class_count).astype(np.int32)
