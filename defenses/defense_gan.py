"""Defense-GAN: projection onto the range of a generator."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import backend, straight_through
from ..core.classifier import repeat_rows
from ..core.errors import require
from ..core.stage import StraightThroughStage
from ..models.gan import LATENT_SIZE, build_convolutional_generator, build_dense_generator
from ..models.weights import assign_weights

LEARNING_RATE = 10.0
MOMENTUM = 0.7
FINITE_DIFFERENCE_STEP = 0.1


class DefenseGAN(StraightThroughStage):
    """Replaces each 28 x 28 grayscale image by the nearest image that a generator produces.

    Args:
        weights: The arrays of a dense or a convolutional generator, by variable path.
        restarts: Number of random initial latents for each image.
        steps: Number of gradient descent steps from each initial latent.
        tangent: Whether BPDA differentiates the projection onto the generator's tangent space. If False, it
            uses the identity, as Athalye et al. do.

    Raises:
        ConfigError: `restarts` or `steps` is less than 1.

    References:
        Samangouei et al., "Defense-GAN: Protecting Classifiers Against Adversarial Attacks Using Generative
        Models", ICLR 2018. https://openreview.net/forum?id=BkJ3ibb0-
    """

    is_trusted = True
    random = True
    relative_cost = 10

    def __init__(
        self, weights: Mapping[str, np.ndarray], *, restarts: int = 10, steps: int = 200, tangent: bool = True
    ) -> None:
        require(restarts >= 1, f"defense.restarts={restarts} must be at least 1.")
        require(steps >= 1, f"defense.steps={steps} must be at least 1.")
        self.restarts = restarts
        self.steps = steps
        self.tangent = tangent
        is_dense = "pixels/bias" in weights
        self.generator = build_dense_generator() if is_dense else build_convolutional_generator()
        assign_weights(self.generator.weights, weights)

    def get_variables(self) -> list[Any]:
        return self.generator.weights

    def decode(self, latents: Tensor) -> Tensor:
        """Generate images (N, 28, 28, 1) from `latents` (N, 128)."""
        return self.generator(latents)

    def encode(self, x: Tensor, keys: Tensor) -> Tensor:
        """Return the latents (N, 128) that best reconstruct `x`. All restarts run in one batch."""
        target_images = repeat_rows(ops.stop_gradient(x), self.restarts)

        def compute_error(latents: Tensor) -> Tensor:
            return ops.mean(ops.square(self.decode(latents) - target_images), axis=(1, 2, 3))

        def run_step(_: Tensor, state: list[Tensor]) -> list[Tensor]:
            latents, velocity = state
            gradient, _ = backend.compute_input_gradient(lambda z: (compute_error(z), ()), latents)
            velocity = MOMENTUM * velocity + gradient
            return [latents - LEARNING_RATE * velocity, velocity]

        initial_latents = prng.normal(prng.split(keys, self.restarts), (LATENT_SIZE,)) / LATENT_SIZE**0.5
        initial_state = [initial_latents, ops.zeros_like(initial_latents)]
        latents, _ = ops.fori_loop(0, self.steps, run_step, initial_state)
        latents = ops.stop_gradient(latents)
        errors = ops.reshape(compute_error(latents), (-1, self.restarts))
        is_best = ops.one_hot(ops.argmin(errors, axis=1), self.restarts)
        return ops.sum(is_best[..., None] * ops.reshape(latents, (-1, self.restarts, LATENT_SIZE)), axis=1)

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        return self.decode(self.encode(x, keys))

    def _estimate_jacobian(self, latents: Tensor, images: Tensor, pixel_count: int) -> Tensor:
        """Return forward differences (N, 128, pixel_count) of the generator, where it outputs `images`."""
        perturbed_latents = latents[:, None] + FINITE_DIFFERENCE_STEP * ops.eye(LATENT_SIZE)
        perturbed_images = self.decode(ops.reshape(perturbed_latents, (-1, LATENT_SIZE)))
        perturbed_images = ops.reshape(perturbed_images, (-1, LATENT_SIZE, pixel_count))
        return (perturbed_images - ops.reshape(images, (-1, 1, pixel_count))) / FINITE_DIFFERENCE_STEP

    def bpda(self, x: Tensor, keys: Tensor) -> Tensor:
        """Return the projection of `x`, with the derivative of a projection onto the tangent space.

        Only a perturbation along the generator's range changes the output.
        """
        if not self.tangent:
            return super().bpda(x, keys)
        latents = self.encode(x, keys)
        images = self.decode(latents)
        pixel_count = math.prod(x.shape[1:])
        jacobian = self._estimate_jacobian(latents, images, pixel_count)
        # Early stopping acts as a ridge penalty: directions with small singular values barely converge.
        ridge = pixel_count * (1 - MOMENTUM) / (2 * LEARNING_RATE * self.steps)
        gram = ops.matmul(jacobian, ops.swapaxes(jacobian, 1, 2)) + ridge * ops.eye(LATENT_SIZE)
        jacobian = ops.stop_gradient(jacobian)
        inverse_gram = ops.stop_gradient(ops.inv(gram))
        coefficients = ops.matmul(inverse_gram, ops.matmul(jacobian, ops.reshape(x, (-1, pixel_count, 1))))
        projection = ops.reshape(ops.sum(jacobian * coefficients, axis=1), (-1, *x.shape[1:]))
        return straight_through(images, projection)
