"""The generator of Defense-GAN, trained as a WGAN-GP (Gulrajani et al., 2017)."""

import keras
import numpy as np
from keras import ops

from ...core.backend import Tensor
from ...core.backend.active import backend, to_arrays
from ...core.errors import require
from ...core.norms import sum_rows
from ...core.numerics import UINT8_MAX
from ...models import gan
from ...models.weights import get_weight_arrays
from ..job import TrainingJob, TrainingResult
from ..loop import Batch, TrainingTarget
from ..sampler import SeedStream, create_rng
from ..schedule import OptimizerConfig

GRADIENT_PENALTY_WEIGHT = 10.0
NORM_EPSILON = 1e-12
ADAM_BETAS = (0.5, 0.9)
GRID_ROWS = 4
GRID_COLUMNS = 16

QUICK_CRITIC_WIDTH = 16
QUICK_CRITIC_STEPS = 3
QUICK_CONFIG = OptimizerConfig(
    optimizer="adam",
    steps=18_000,
    batch_size=64,
    learning_rate=1e-3,
    learning_rate_changes=((12_000, 4e-4), (16_000, 1e-4)),
    betas=ADAM_BETAS,
)
FULL_CRITIC_WIDTH = 64
FULL_CRITIC_STEPS = 5
FULL_CONFIG = OptimizerConfig(
    optimizer="adam", steps=1_000_000, batch_size=50, learning_rate=1e-4, betas=ADAM_BETAS
)


def _render_sample_grid(generator: keras.Model, seed: int) -> np.ndarray:
    latent_shape = (GRID_ROWS * GRID_COLUMNS, gan.LATENT_SIZE)
    samples = to_arrays(generator(np.random.default_rng(seed).standard_normal(latent_shape, np.float32)))
    _, height, width, _ = samples.shape
    tiles = np.rint(UINT8_MAX * samples).astype(np.uint8).reshape(GRID_ROWS, GRID_COLUMNS, height, width)
    return tiles.swapaxes(1, 2).reshape(GRID_ROWS * height, GRID_COLUMNS * width)


def train(job: TrainingJob) -> TrainingResult:
    """Train a generator and a critic, and return the generator's weights.

    Raises:
        ConfigError: The data set is not MNIST.
    """
    require(
        job.is_mnist,
        f"The Defense-GAN generator supports only MNIST, but dataset={job.dataset_name}. Use dataset=mnist.",
    )
    critic_width = FULL_CRITIC_WIDTH if job.is_full_scale else QUICK_CRITIC_WIDTH
    critic_steps = FULL_CRITIC_STEPS if job.is_full_scale else QUICK_CRITIC_STEPS
    config = job.select_config(quick=QUICK_CONFIG, full=FULL_CONFIG)
    generator = gan.build_convolutional_generator() if job.is_full_scale else gan.build_dense_generator()
    critic = gan.build_critic(critic_width)
    sampler = job.create_sampler(config)

    def get_batch(step: int) -> Batch:
        rng = create_rng(job.seed, SeedStream.RECIPE_STEP, step)
        real = sampler.get_images(step).to_float32()
        latents = rng.standard_normal((len(real), gan.LATENT_SIZE), np.float32)
        interpolation_weights = rng.random((len(real), 1, 1, 1), np.float32)
        return real, latents, interpolation_weights

    def compute_critic_loss(real: Tensor, latents: Tensor, interpolation_weights: Tensor) -> Tensor:
        fake = ops.stop_gradient(generator(latents))
        interpolated = real + interpolation_weights * (fake - real)
        gradient, _ = backend.compute_input_gradient(
            lambda x: (critic(x), ()), interpolated, create_graph=True
        )
        norm_error = ops.sqrt(sum_rows(ops.square(gradient)) + NORM_EPSILON) - 1
        wasserstein_loss = ops.mean(critic(fake)) - ops.mean(critic(real))
        return wasserstein_loss + GRADIENT_PENALTY_WEIGHT * ops.mean(ops.square(norm_error))

    def compute_generator_loss(real: Tensor, latents: Tensor, interpolation_weights: Tensor) -> Tensor:
        return -ops.mean(critic(generator(latents)))

    targets = [
        TrainingTarget(critic, compute_critic_loss),
        TrainingTarget(generator, compute_generator_loss, update_interval=critic_steps),
    ]
    job.run_phase("gan", targets, get_batch=get_batch, config=config)
    return TrainingResult(
        get_weight_arrays(generator.weights),
        metadata={"critic_width": critic_width, "critic_steps": critic_steps},
        sample_grid=_render_sample_grid(generator, job.seed),
    )
