"""Optimizer settings and learning-rate schedules."""

from dataclasses import dataclass
from typing import Any, Literal

import keras

from .muon import ConvolutionMuon

SGD_MOMENTUM = 0.9


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer and the schedule of one training phase.

    Attributes:
        optimizer: The algorithm.
        steps: Number of batches.
        batch_size: Images per batch.
        learning_rate: The initial learning rate. With Muon it decays linearly to 0.
        learning_rate_changes: Pairs (first step, learning rate) in increasing order, for SGD and Adam.
        weight_decay: Coefficient of half the kernels' sum of squares in the loss.
        betas: Decay rates of Adam's first and second moments.
    """

    optimizer: Literal["muon", "sgd", "adam"]
    steps: int
    batch_size: int
    learning_rate: float
    learning_rate_changes: tuple[tuple[int, float], ...] = ()
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of `step`, which counts from 0."""
        if self.optimizer == "muon":
            return self.learning_rate * (1 - step / self.steps)
        for first_step, learning_rate in reversed(self.learning_rate_changes):
            if step >= first_step:
                return learning_rate
        return self.learning_rate

    def create_optimizer(self, name: str) -> keras.Optimizer:
        """Return a new optimizer. `name` prefixes the paths of its variables in checkpoints."""
        if self.optimizer == "sgd":
            return keras.optimizers.SGD(self.learning_rate, momentum=SGD_MOMENTUM, name=name)
        if self.optimizer == "adam":
            beta_1, beta_2 = self.betas
            return keras.optimizers.Adam(self.learning_rate, beta_1=beta_1, beta_2=beta_2, name=name)
        return ConvolutionMuon(self.learning_rate, name=name)

    def to_model_card_entry(self) -> dict[str, Any]:
        """Return the settings that have an effect, under the keys of the model card format."""
        entry = {
            "optimizer": self.optimizer,
            "steps": self.steps,
            "batch_size": self.batch_size,
            "rate": self.learning_rate,
            "rate_changes": self.learning_rate_changes,
            "weight_decay": self.weight_decay,
            "betas": self.betas if self.optimizer == "adam" else None,
        }
        return {key: value for key, value in entry.items() if value}
