"""Total variation (TV) minimization: reconstruction of an image from a random subset of its pixels."""

import math
from dataclasses import dataclass
from functools import partial

from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import backend, is_on_gpu
from ..core.errors import make_unknown_name_error, require
from ..core.stage import Stage
from .total_variation_solvers import PRIOR_WEIGHT, solve_primal_dual, solve_split_bregman

SOLVERS = {"paper": solve_split_bregman, "converged": solve_primal_dual}


def _average_neighborhood(images: Tensor) -> Tensor:
    return ops.average_pool(images, pool_size=3, strides=1, padding="same")


@dataclass
class TotalVariationMinimization(Stage):
    """Drops random pixels, and reconstructs the image from the others under a total variation penalty.

    Args:
        weight: Coefficient of the total variation, greater than 0.
        keep: Probability that a pixel is retained, in (0, 1].
        solver: "paper" is the split Bregman solver of Athalye et al., which starts from the whole image and
            stops early. "converged" approaches the minimum, and so removes more detail.

    Raises:
        ConfigError: `weight` or `keep` is out of range, or `solver` is unknown.

    References:
        Guo et al., "Countering Adversarial Images using Input Transformations", ICLR 2018.
        https://openreview.net/forum?id=SyJ7ClWCb
    """

    weight: float = 0.03
    keep: float = 0.5
    solver: str = "paper"

    is_trusted = True
    accepts_any_size = True
    random = True
    relative_cost = 2

    def __post_init__(self) -> None:
        require(
            0 < self.weight < math.inf, f"defense.weight={self.weight} must be finite and greater than 0."
        )
        require(0 < self.keep <= 1, f"defense.keep={self.keep} must be greater than 0 and at most 1.")
        if self.solver not in SOLVERS:
            raise make_unknown_name_error("defense.solver", self.solver, SOLVERS)
        self._minimize = backend.fuse(partial(SOLVERS[self.solver], weight=self.weight))

    def sample_mask(self, x: Tensor, keys: Tensor) -> Tensor:
        """Return the mask (N, H, W, 1) of the pixels of `x` that these keys retain."""
        return ops.cast(prng.uniform(keys, (*x.shape[1:3], 1)) < self.keep, "float32")

    def _reconstruct(self, images_and_mask: Tensor) -> Tensor:
        """The mask is the last channel of a channels-first tensor, so that `ops.map` gets one argument."""
        return self._minimize(images_and_mask[..., :-1, :, :], images_and_mask[..., -1:, :, :])

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        images_and_mask = ops.concatenate([ops.stop_gradient(x), self.sample_mask(x, keys)], axis=3)
        images_and_mask = ops.transpose(images_and_mask, (0, 3, 1, 2))
        if is_on_gpu():
            reconstructed = self._reconstruct(images_and_mask)
        else:
            # One image fits in the CPU cache, and one compilation serves every batch size.
            reconstructed = ops.map(self._reconstruct, images_and_mask)
        return ops.transpose(ops.reshape(reconstructed, (-1, channels, height, width)), (0, 2, 3, 1))

    def surrogate(self, x: Tensor, keys: Tensor) -> Tensor:
        """Approximate each output by the mean of the retained pixels near it. Dropped ones have no effect."""
        mask = self.sample_mask(x, keys)
        retained_fraction = _average_neighborhood(mask)
        neighbor_mean = _average_neighborhood(mask * x) / (retained_fraction + PRIOR_WEIGHT)
        return (mask * x + neighbor_mean) / (1 + mask)
