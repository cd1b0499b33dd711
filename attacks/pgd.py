"""Projected gradient descent. FGSM, EOT, BPDA, transfer and high-confidence attacks are settings of it."""

from dataclasses import dataclass, replace

from ..core.classifier import ForwardOptions
from .base import require_positive
from .context import AttackContext
from .diagnostics.gradient_sources import select_classifier
from .driver import run_attack_loop
from .objective import Objective
from .pgd_step import PGDStep


@dataclass(frozen=True, kw_only=True)
class PGD:
    """Projected gradient descent, with optional EOT and BPDA.

    Args:
        name: The name stored with the examples that it finds.
        steps: The number of iterations of each restart.
        step_size: The size of the first step, as a fraction of epsilon.
        final_step_size: If given, the step size decays to it along a cosine.
        momentum: The decay of the velocity, which accumulates l2-normalized gradients.
        random_start: Start the first restart at a uniform random point. Later restarts always do.
        restarts: The number of runs.
        loss: "cross_entropy", "margin", "log_odds", "hinge", "pairwise_margin", "annealed_margin" or "dlr".
        draws: The number of EOT samples in each step, for a stochastic defense.
        low_cost_fraction: This initial fraction of the steps uses one sample of one pass, in bfloat16
            where that is faster.
        surrogate: Use BPDA: differentiate through each stage's surrogate.
        ignore_defense: Attack the undefended classifier, and transfer the result.
        stop_early: Drop each image as soon as it is adversarial.
        detector: "ignore", "penalty" or "alternate"; see `Objective`.
        detector_restarts: Further runs that also minimize the detector score, for images still rejected.
        fixed_draws: Use the same random samples at every step, as a non-adaptive evaluation does.

    Raises:
        ConfigError: A setting is out of range.
        ModelError: From `run`: `surrogate` or `ignore_defense` is set, and no gradient can be recovered.

    References:
        PGD: Madry et al., 2018, https://arxiv.org/abs/1706.06083.
        EOT: Athalye et al., 2018, https://arxiv.org/abs/1707.07397.
        BPDA: Athalye, Carlini and Wagner, 2018, https://arxiv.org/abs/1802.00420.
    """

    name: str = "pgd"
    steps: int = 100
    step_size: float = 0.25
    final_step_size: float | None = None
    momentum: float = 0.0
    random_start: bool = True
    restarts: int = 1
    loss: str = "cross_entropy"
    draws: int = 1
    low_cost_fraction: float = 0.0
    surrogate: bool = False
    ignore_defense: bool = False
    stop_early: bool = True
    detector: str = "ignore"
    detector_restarts: int = 0
    fixed_draws: bool = False

    def __post_init__(self) -> None:
        require_positive(step_size=self.step_size, restarts=self.restarts)
        # The step validates the other settings.
        self.create_step(is_stochastic=True)

    def create_step(self, *, is_stochastic: bool) -> PGDStep:
        """Return the step of the first restart, for a stochastic or a deterministic classifier."""
        objective = Objective(
            loss=self.loss,
            options=ForwardOptions(use_surrogate=self.surrogate),
            eot_samples=self.draws if is_stochastic else 1,
            detector=self.detector,
        )
        return PGDStep(
            objective=objective,
            steps=self.steps,
            stops_early=self.stop_early,
            step_size=self.step_size,
            final_step_size=self.final_step_size,
            momentum=self.momentum,
            init_scale=float(self.random_start),
            fixed_samples=self.fixed_draws,
            low_cost_steps=round(self.low_cost_fraction * self.steps),
        )

    def run(self, context: AttackContext) -> None:
        """Attack the active images of `context`."""
        classifier = context.model.classifier
        attacked = select_classifier(
            context, ignore_defense=self.ignore_defense, use_surrogate=self.surrogate
        )
        step = self.create_step(is_stochastic=attacked.properties.is_stochastic)
        for _ in range(self.restarts):
            run_attack_loop(context, step, self.name, surrogate_model=attacked)
            step = replace(step, init_scale=1.0)
        if classifier.properties.has_detector:
            step = replace(step, objective=replace(step.objective, detector="alternate"), stops_early=True)
            for _ in range(self.detector_restarts):
                run_attack_loop(context, step, self.name)


@dataclass(frozen=True, kw_only=True)
class FGSM(PGD):
    """The fast gradient sign method: one step of size epsilon from the clean image. See `PGD` for arguments.

    References:
        Goodfellow, Shlens and Szegedy, 2015, https://arxiv.org/abs/1412.6572.
    """

    name: str = "fgsm"
    steps: int = 1
    step_size: float = 1.0
    random_start: bool = False
