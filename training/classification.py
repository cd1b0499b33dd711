"""Standard and adversarial training of a classifier, for the recipes that produce one."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from ..attacks.base import AttackStep
from ..attacks.objective import AttackBatch
from ..attacks.target_model import TargetModel
from ..core.backend import Tensor
from ..core.backend.active import to_tensors
from ..core.batching import get_default_batch_size
from ..core.classifier import Classifier, ForwardOptions, Prediction
from ..core.criteria import UNTARGETED
from ..core.predictor import Predictor
from ..core.stage import Stage
from ..models.adapters.keras_classifier import KerasClassifier
from ..models.architectures import ARCHITECTURES
from ..models.weights import assign_weights, get_weight_arrays
from .job import TrainingJob, TrainingResult
from .loop import Batch, TrainingTarget
from .sampler import DeviceSampler
from .schedule import OptimizerConfig

MADRY_MNIST_CONFIG = OptimizerConfig(optimizer="adam", steps=100_000, batch_size=50, learning_rate=1e-4)
MADRY_CIFAR10_CONFIG = OptimizerConfig(
    optimizer="sgd",
    steps=80_000,
    batch_size=128,
    learning_rate=0.1,
    learning_rate_changes=((40_000, 0.01), (60_000, 0.001)),
    weight_decay=2e-4,
)
# After a warm start, epsilon increases linearly over this fraction of the steps. That preserves more clean
# accuracy, and prevents a collapse to constant output on MNIST at epsilon=0.3.
MNIST_WARMUP_FRACTION = 0.25
CIFAR10_WARMUP_FRACTION = 0.05


def get_madry_config(job: TrainingJob) -> OptimizerConfig:
    """Return the schedule of Madry et al. (2018) for the job's data set."""
    return MADRY_MNIST_CONFIG if job.is_mnist else MADRY_CIFAR10_CONFIG


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the float32 cross-entropy (N,) of `logits` (N, class count) and `labels` (N,)."""
    return ops.sparse_categorical_crossentropy(labels, ops.cast(logits, "float32"), from_logits=True)


class _TrainingModeClassifier(KerasClassifier):
    """Normalizes with the statistics of the batch. The moving statistics do not change."""

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        with keras.StatelessScope([(variable, variable.value) for variable in self.model.variables]):
            return Prediction(ops.cast(self.model(x, training=True), "float32"))


def _wrap_model(model: keras.Model, stage: Stage | None, *, training: bool = False) -> Classifier:
    classifier = _TrainingModeClassifier(model) if training else KerasClassifier(model)
    return stage.wrap(classifier) if stage else classifier


def fit_classifier(
    job: TrainingJob,
    model: keras.Model,
    config: OptimizerConfig,
    *,
    stage: Stage | None = None,
    get_batch: Callable[[int], Batch] | None = None,
) -> None:
    """Minimize the cross-entropy of `model` in place.

    Args:
        job: The data and settings.
        model: The classifier.
        config: The optimizer and its schedule.
        stage: A deterministic encoding of the images that precedes `model`.
        get_batch: Returns the images and labels of a step. The default is augmented training images.
    """

    def compute_loss(x: Tensor, labels: Tensor) -> Tensor:
        logits = model(stage(x, None) if stage else x, training=True)
        return ops.mean(compute_cross_entropy(logits, labels))

    get_batch = get_batch or DeviceSampler(job.create_sampler(config)).get_batch
    job.run_phase("classifier", [TrainingTarget(model, compute_loss)], get_batch=get_batch, config=config)


def fit_classifier_adversarially(
    job: TrainingJob,
    model: keras.Model,
    config: OptimizerConfig,
    *,
    attack_step: AttackStep,
    stage: Stage | None = None,
    attacks_in_training_mode: bool = False,
) -> None:
    """Like `fit_classifier`, but replace each image with the example of `attack_step` in `job.threat`.

    With `attacks_in_training_mode`, the attack's batch normalization uses the statistics of the batch.
    """
    sampler = DeviceSampler(job.create_sampler(config))
    classifier = _wrap_model(model, stage, training=attacks_in_training_mode)
    target_model = TargetModel(classifier, batch_size=config.batch_size)
    estimator = target_model.create_estimator(job.threat.norm)
    warmup_fraction = MNIST_WARMUP_FRACTION if job.is_mnist else CIFAR10_WARMUP_FRACTION
    warmup_steps = 1 if job.is_full_scale else config.steps * warmup_fraction

    def get_batch(step: int) -> Batch:
        x, labels = sampler.get_batch(step)
        targets = np.full(len(x), UNTARGETED, np.int32)
        epsilon = np.full(len(x), job.threat.epsilon * min(1, (step + 1) / warmup_steps), np.float32)
        batch = AttackBatch(
            x, labels, *to_tensors((targets, targets, epsilon, job.derive_keys(len(x), step)))
        )
        state = target_model.run_device_steps(
            attack_step, estimator, batch, x, step_indices=range(attack_step.steps)
        )
        return state.step_state.x, labels

    fit_classifier(job, model, config, stage=stage, get_batch=get_batch)


def build_training_result(
    job: TrainingJob, model: keras.Model, *, stage: Stage | None = None, **metadata: Any
) -> TrainingResult:
    """Return the weights of `model` with `metadata` and their test accuracy, measured in float32."""
    arrays = get_weight_arrays(model.weights)
    test_set = job.test_set
    float32_model = ARCHITECTURES[job.architecture]((*test_set.shape[:2], model.input_shape[-1]))
    assign_weights(float32_model.weights, arrays)
    outputs = Predictor(_wrap_model(float32_model, stage)).predict(
        test_set.to_float32(),
        np.zeros(len(test_set), np.int32),
        samples=range(1),
        batch_size=get_default_batch_size(test_set.shape),
    )
    accuracy = float((outputs.get_predictions()[:, 0] == test_set.labels).mean())
    return TrainingResult(
        arrays,
        metadata={
            "architecture": job.architecture,
            "precision": job.dtype_policy,
            **metadata,
            "test_images": len(test_set),
            "test_accuracy": round(accuracy, 4),
        },
    )
