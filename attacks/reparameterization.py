"""Reparameterization: an optimization over the latents of a defense that projects onto a generator."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.backend.active import backend
from ..core.classifier import Classifier
from ..core.errors import ConfigError
from ..core.norms import LpBall, broadcast_rows, l2_norm, l2_normalize, linf_norm, sum_rows
from ..core.stage import LatentProjector, find_stage
from .base import AttackStep, StepOutput, require_positive
from .context import AttackContext
from .driver import run_attack_loop
from .objective import INIT_KEY_INDEX, AttackBatch, GradientEstimator, Objective, ObjectiveValue
from .optimizers import AdamState, init_adam, update_adam

_INITIAL_PENALTY_WEIGHT = 0.3
_MIN_PENALTY_WEIGHT = 0.05
_MAX_PENALTY_WEIGHT = 20.0
_PENALTY_ADAPTATION_RATE = 0.5
_TARGET_DISTANCE = 0.98
"""The distance, as a fraction of epsilon, at which the penalty weight is stationary."""
_MIN_EXCESS_NORM = 1e-2
"""At the start the perturbation is rounding noise, which must not be normalized to a unit direction."""


def _find_projector(classifier: Classifier) -> tuple[LatentProjector, Classifier]:
    if found := find_stage(classifier, LatentProjector):
        return found
    raise ConfigError("attack=reparam needs a defense with a decoder, such as defense_gan. Try attack=bpda.")


class ReparameterizationState(NamedTuple):
    x: Tensor
    latents: Tensor
    adam: AdamState
    residual: Tensor
    """The component of the image that the generator cannot produce. Keeping it costs no distance."""
    penalty_weight: Tensor


class ReparameterizationHyperparameters(NamedTuple):
    step_index: Tensor
    learning_rate: Tensor
    noise_norm: Tensor


@dataclass(frozen=True, kw_only=True)
class ReparameterizationStep(AttackStep[ReparameterizationState, ReparameterizationHyperparameters]):
    """One Adam step on the latents. See `ReparameterizationAttack` for the fields."""

    learning_rate: float = field(compare=False)
    noise_norm: float = field(compare=False)

    def get_hyperparameters(self, step_index: int) -> ReparameterizationHyperparameters:
        return ReparameterizationHyperparameters(
            step_index=step_index,
            learning_rate=self.learning_rate * (1 + math.cos(math.pi * step_index / self.steps)) / 2,
            noise_norm=self.noise_norm,
        )

    def init(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        start: Tensor,
        hyperparameters: ReparameterizationHyperparameters,
    ) -> ReparameterizationState:
        projector, _ = _find_projector(estimator.classifier)
        latents = projector.encode(start, prng.fold_in(batch.key, INIT_KEY_INDEX))
        return ReparameterizationState(
            x=start,
            latents=latents,
            adam=init_adam(latents),
            residual=start - projector.decode(latents),
            penalty_weight=ops.full_like(batch.epsilon, _INITIAL_PENALTY_WEIGHT),
        )

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: ReparameterizationState,
        keys: Tensor,
        hyperparameters: ReparameterizationHyperparameters,
    ) -> StepOutput:
        projector, inner_classifier = _find_projector(estimator.classifier)
        estimator = replace(estimator, classifier=inner_classifier)
        single_sample = replace(self.objective, eot_samples=1)

        def differentiate(x: Tensor, batch: AttackBatch, keys: Tensor) -> tuple[Tensor, ObjectiveValue]:
            direction = LpBall("l2").sample_boundary(prng.fold_in(keys, 0), tuple(x.shape[1:]))
            noisy_x = x + hyperparameters.noise_norm * direction
            return estimator.estimate_gradient(single_sample, noisy_x, batch, prng.fold_in(keys, 1))

        decoded = ops.stop_gradient(projector.decode(state.latents))
        loss_gradient, value = estimator.average_over_samples(
            self.objective, differentiate, decoded, batch, keys
        )
        unprojected_x = decoded + state.residual
        x = estimator.project(unprojected_x, batch)
        is_l2 = estimator.ball.norm == "l2"
        compute_norm = l2_norm if is_l2 else linf_norm
        distance = ops.reshape(compute_norm(unprojected_x - batch.x), (-1,))
        # The distance penalty grows outside the threat model and decays inside it.
        growth = ops.exp(_PENALTY_ADAPTATION_RATE * ops.tanh(distance / batch.epsilon - _TARGET_DISTANCE))
        penalty_weight = ops.clip(state.penalty_weight * growth, _MIN_PENALTY_WEIGHT, _MAX_PENALTY_WEIGHT)
        excess = unprojected_x - (batch.x if is_l2 else x)
        penalty_gradient = (
            broadcast_rows(penalty_weight, x) * excess / ops.maximum(l2_norm(excess), _MIN_EXCESS_NORM)
        )
        image_gradient = l2_normalize(loss_gradient) + penalty_gradient
        latent_gradient, _ = backend.compute_input_gradient(
            lambda latents: (sum_rows(projector.decode(latents) * image_gradient), ()), state.latents
        )
        update, adam = update_adam(state.adam, latent_gradient, hyperparameters.step_index)
        latents = state.latents - hyperparameters.learning_rate * update
        next_state = state._replace(x=x, latents=latents, adam=adam, penalty_weight=penalty_weight)
        return StepOutput(next_state, x, value.margin)


@dataclass(frozen=True, kw_only=True)
class ReparameterizationAttack:
    """Optimizes the latents of a generator, which gives images that its projection barely changes.

    Args:
        steps: The number of iterations of each restart.
        learning_rate: Adam's initial learning rate. It decays along a cosine.
        noise_norm: The l2 norm of noise on the decoded image, which makes an example tolerate an
            imperfect projection.
        draws: The number of noise samples in each step.
        restarts: The number of runs. Each after the first optimizes toward another wrong class.

    Raises:
        ConfigError: A setting is out of range; or, from `run`, no stage is a `LatentProjector`.

    References:
        Athalye, Carlini and Wagner, 2018, https://arxiv.org/abs/1802.00420.
        The noise: Jalal et al., 2019, https://arxiv.org/abs/1712.09196.
    """

    steps: int = 300
    learning_rate: float = 0.05
    noise_norm: float = 1.0
    draws: int = 1
    restarts: int = 3
    name = "reparam"

    def __post_init__(self) -> None:
        require_positive(
            steps=self.steps, learning_rate=self.learning_rate, draws=self.draws, restarts=self.restarts
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        _find_projector(context.model.classifier)
        step = ReparameterizationStep(
            objective=Objective(loss="pairwise_margin", eot_samples=self.draws),
            steps=self.steps,
            stops_early=False,
            learning_rate=self.learning_rate,
            noise_norm=self.noise_norm,
        )
        for restart_index in range(self.restarts):
            indices = context.tracker.get_active_indices()
            target_classes = None
            if restart_index and not context.threat.targeted:
                # The nearest class does not always remain the prediction after the real projection.
                wrong_classes = context.tracker.rank_wrong_classes(indices)
                target_classes = wrong_classes[:, (restart_index - 1) % wrong_classes.shape[1]]
            run_attack_loop(context, step, self.name, indices=indices, target_classes=target_classes)
