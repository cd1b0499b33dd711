"""The PixelCNN density model of PixelDefend (Song et al., 2018)."""

import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import backend, to_arrays, to_tensors
from ...data.dataset import ImageDataset
from ...models.pixelcnn import PixelCNN
from ...models.weights import get_weight_arrays
from ..job import TrainingJob, TrainingResult
from ..loop import Batch, TrainingTarget
from ..schedule import OptimizerConfig

QUICK_MODEL_SIZE = {"filters": 40, "depth": 5, "components": 3}
QUICK_CONFIG = OptimizerConfig(optimizer="muon", steps=4000, batch_size=16, learning_rate=0.02)
FULL_MODEL_SIZE = {"filters": 160, "depth": 15, "components": 10}
FULL_CONFIG = OptimizerConfig(
    optimizer="adam",
    steps=500_000,
    batch_size=64,
    learning_rate=5e-4,
    learning_rate_changes=((300_000, 1e-4),),
)
TEST_BATCH_SIZE = 32


def _measure_bits_per_dimension(model: PixelCNN, images: ImageDataset) -> float:
    compute_bits = backend.compile(model.compute_bits_per_value, model.weights)
    pixels = images.to_array().astype("float32")
    batches = np.split(pixels, range(TEST_BATCH_SIZE, len(pixels), TEST_BATCH_SIZE))
    return float(np.concatenate([to_arrays(compute_bits(to_tensors(batch))) for batch in batches]).mean())


def train(job: TrainingJob) -> TrainingResult:
    """Maximize the likelihood of the training images, without augmentation."""
    model_size = FULL_MODEL_SIZE if job.is_full_scale else QUICK_MODEL_SIZE
    model = PixelCNN(job.train_set.shape[-1], **model_size)
    config = job.select_config(quick=QUICK_CONFIG, full=FULL_CONFIG)
    sampler = job.create_sampler(config)

    def get_batch(step: int) -> Batch:
        return (sampler.get_images(step).to_array().astype("float32"),)

    def compute_loss(pixels: Tensor) -> Tensor:
        return ops.mean(model.compute_bits_per_value(pixels))

    job.run_phase("pixelcnn", [TrainingTarget(model, compute_loss)], get_batch=get_batch, config=config)
    return TrainingResult(
        get_weight_arrays(model.weights),
        metadata={
            **model_size,
            "test_images": len(job.test_set),
            "test_bits_per_dimension": round(_measure_bits_per_dimension(model, job.test_set), 3),
        },
    )
