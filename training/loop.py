"""The training loop. After an interruption it resumes from its last checkpoint with identical results."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from safetensors.numpy import load_file

from ..core.backend import Tensor
from ..core.backend.active import backend, is_on_gpu, to_arrays, to_tensors
from ..models.weights import assign_weights, get_weight_arrays, save_arrays
from .schedule import OptimizerConfig

CHECKPOINT_INTERVAL_SECONDS = 30
GPU_REPORT_INTERVAL = 50
"""Reading a loss waits for the GPU, so it is read only after this many steps."""

Batch = tuple[np.ndarray | Tensor, ...]
ProgressCallback = Callable[[int, int, str], None]
"""Receives the number of completed steps, the total number of steps, and a status message."""


class TrainingTarget(NamedTuple):
    """A model and the loss that its weights minimize.

    Attributes:
        model: The model whose trainable variables are updated.
        compute_loss: Maps the tensors of a `Batch` to a scalar.
        update_interval: The model is updated on steps that are multiples of this.
    """

    model: keras.Model
    compute_loss: Callable[..., Tensor]
    update_interval: int = 1


def _update_weights(
    target: TrainingTarget, optimizer: keras.Optimizer, batch: Batch, *, weight_decay: float
) -> Tensor:
    variables = target.model.trainable_variables
    decayed_kernels = [variable for variable in variables if variable.name == "kernel" and weight_decay]

    def compute_regularized_loss() -> Tensor:
        squared_norm = sum(ops.sum(ops.square(kernel)) for kernel in decayed_kernels)
        return target.compute_loss(*batch) + weight_decay / 2 * squared_norm

    loss, gradients = backend.compute_weight_gradients(compute_regularized_loss, target.model)
    optimizer.apply(gradients, variables)
    return loss


def run_training_loop(
    targets: Sequence[TrainingTarget],
    get_batch: Callable[[int], Batch],
    config: OptimizerConfig,
    *,
    checkpoint_path: Path,
    report_progress: ProgressCallback,
) -> None:
    """Train the models of `targets` in place, each with its own optimizer.

    Args:
        targets: Updated in this order within a step. The first must have `update_interval=1`.
        get_batch: Returns the batch of a step. For exact resumption it must not keep state between calls.
        config: The optimizer and its schedule.
        checkpoint_path: File for the weights and optimizer state. If it exists, training resumes from it.
        report_progress: Called with the loss of the first target, after each step on a CPU and after
            every `GPU_REPORT_INTERVAL` steps on a GPU.

    Raises:
        FloatingPointError: A loss is NaN or infinite.
    """
    optimizers = [config.create_optimizer(f"optimizer{index or ''}") for index in range(len(targets))]
    variables = []
    for target, optimizer in zip(targets, optimizers, strict=True):
        optimizer.build(target.model.trainable_variables)
        variables += target.model.weights + optimizer.variables
    if checkpoint_path.exists():
        assign_weights(variables, load_file(checkpoint_path))
    update_functions = [
        backend.compile(
            partial(_update_weights, target, optimizer, weight_decay=config.weight_decay), variables
        )
        for target, optimizer in zip(targets, optimizers, strict=True)
    ]
    first_step = int(to_arrays(optimizers[0].iterations))
    last_checkpoint_time = time.monotonic()
    report_interval = GPU_REPORT_INTERVAL if is_on_gpu() else 1
    for step in range(first_step, config.steps):
        batch = to_tensors(get_batch(step))
        losses = []
        for target, optimizer, update_weights in zip(targets, optimizers, update_functions, strict=True):
            if step % target.update_interval == 0:
                optimizer.learning_rate = config.get_learning_rate(step)
                losses.append(update_weights(batch))
        is_last_step = step == config.steps - 1
        if (step + 1) % report_interval and not is_last_step:
            continue
        losses = [float(loss) for loss in to_arrays(losses)]
        if not np.isfinite(losses).all():
            raise FloatingPointError(f"Training diverged: the losses at step {step} are {losses}.")
        is_checkpoint_due = time.monotonic() - last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS
        if is_checkpoint_due or is_last_step:
            save_arrays(checkpoint_path, get_weight_arrays(variables))
            last_checkpoint_time = time.monotonic()
        report_progress(step + 1, config.steps, f"loss {losses[0]:.3f}")
