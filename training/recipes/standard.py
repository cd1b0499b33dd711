"""The recipe `plain`: a classifier trained on clean images."""

from dataclasses import replace

from ..classification import build_training_result, fit_classifier, get_madry_config
from ..job import TrainingJob, TrainingResult
from ..schedule import OptimizerConfig

QUICK_CIFAR10_CONFIG = OptimizerConfig(optimizer="muon", steps=3120, batch_size=256, learning_rate=0.06)
QUICK_MNIST_CONFIG = replace(QUICK_CIFAR10_CONFIG, steps=1872)
# 26 epochs: this deep, narrow network converges more slowly than `compact`.
QUICK_RESNET20_CONFIG = replace(QUICK_CIFAR10_CONFIG, steps=5070, learning_rate=0.04)


def train(job: TrainingJob) -> TrainingResult:
    """Train a classifier from a random initialization."""
    cifar10_config = QUICK_RESNET20_CONFIG if job.architecture == "resnet20" else QUICK_CIFAR10_CONFIG
    quick_config = QUICK_MNIST_CONFIG if job.is_mnist else cifar10_config
    model = job.create_model()
    fit_classifier(job, model, job.select_config(quick=quick_config, full=get_madry_config(job)))
    return build_training_result(job, model)
