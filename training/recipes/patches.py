"""The patch database for image quilting (Guo et al., 2018), extracted from training images."""

import numpy as np
from PIL import Image

from ...core.numerics import UINT8_MAX
from ...defenses.quilting import PATCH_SIZE, PatchIndex
from ..job import TrainingJob, TrainingResult

QUICK_IMAGE_COUNT = 50_000
QUICK_PATCHES_PER_IMAGE = 12
QUICK_PATCH_COUNT = 36_000
QUICK_UPSCALED_SIZES = (48, 64)
"""Small images have few smooth regions. Upscaling them alternately to these sizes adds smooth patches."""
FULL_IMAGE_COUNT = 20_000
FULL_PATCHES_PER_IMAGE = 50
K_MEANS_ITERATIONS = 3


def select_medoids(patches: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the `count` uint8 `patches` (N, H, W, C) nearest to the centroids of k-means.

    They cover `patches` better than a random subset. Unlike in scikit-learn's k-means, each centroid
    counts as a member of its own cluster, so that no cluster is empty.
    """
    points = patches / np.float32(UINT8_MAX)
    centroids = rng.choice(points, count, replace=False)
    for _ in range(K_MEANS_ITERATIONS):
        centroid_index = PatchIndex(centroids)
        assignments = centroid_index.find_nearest(points, 1)[:, 0]
        centroids = centroid_index.patches.copy()
        np.add.at(centroids, assignments, points)
        centroids /= 1 + np.bincount(assignments, minlength=count).reshape(-1, 1, 1, 1)
    point_index = PatchIndex(points)
    medoids = point_index.patches[point_index.find_nearest(centroids, 1)[:, 0]]
    return np.rint(UINT8_MAX * medoids).astype(np.uint8)


def _sample_patches(image: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    corners = rng.integers(len(image) - PATCH_SIZE + 1, size=(count, 2))
    return np.stack([image[top : top + PATCH_SIZE, left : left + PATCH_SIZE] for top, left in corners])


def train(job: TrainingJob) -> TrainingResult:
    """Extract random patches. The quick scale reduces them to `QUICK_PATCH_COUNT` with k-means."""
    image_count = job.steps or (FULL_IMAGE_COUNT if job.is_full_scale else QUICK_IMAGE_COUNT)
    patches_per_image = FULL_PATCHES_PER_IMAGE if job.is_full_scale else QUICK_PATCHES_PER_IMAGE
    rng = np.random.default_rng(job.seed)
    indices = rng.permutation(len(job.train_set))[:image_count]
    patch_batches = []
    for step, index in enumerate(indices):
        image = job.train_set[index : index + 1].to_array()[0]
        if not job.is_full_scale:
            size = QUICK_UPSCALED_SIZES[step % len(QUICK_UPSCALED_SIZES)]
            image = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC))
        patch_batches.append(_sample_patches(image, patches_per_image, rng))
        job.report_progress(step + 1, len(indices), "extracting patches")
    patches = np.concatenate(patch_batches)
    if not job.is_full_scale and len(patches) > QUICK_PATCH_COUNT:
        patches = select_medoids(patches, QUICK_PATCH_COUNT, rng)
    return TrainingResult(
        arrays={"patches": patches}, metadata={"patches": len(patches), "source_images": len(indices)}
    )
