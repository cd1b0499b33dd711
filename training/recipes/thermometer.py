"""A classifier of thermometer-encoded images (Buckman et al., 2018)."""

from dataclasses import replace

import numpy as np

from ...defenses.thermometer import ThermometerEncoding
from ...models.weights import assign_weights
from ..classification import build_training_result, fit_classifier, get_madry_config
from ..job import TrainingJob, TrainingResult
from ..schedule import OptimizerConfig

QUICK_CONFIG = OptimizerConfig(optimizer="muon", steps=1170, batch_size=256, learning_rate=0.03)
QUICK_RESNET20_CONFIG = replace(QUICK_CONFIG, steps=5850)


def train(job: TrainingJob) -> TrainingResult:
    """Train on encoded clean images. The quick scale starts from the `plain` weights."""
    stage = ThermometerEncoding()
    model = job.create_model(channel_multiplier=stage.levels)
    initial_recipe = None if job.is_full_scale else "plain"
    if initial_recipe:
        # The mean of a value's code approximates the value, so the first kernel is repeated for each level.
        arrays = job.load_initial_weights(initial_recipe)
        kernel_path = model.weights[0].path
        arrays[kernel_path] = np.repeat(arrays[kernel_path], stage.levels, axis=2) / stage.levels**0.5
        assign_weights(model.weights, arrays)
    quick_config = QUICK_RESNET20_CONFIG if job.architecture == "resnet20" else QUICK_CONFIG
    fit_classifier(job, model, job.select_config(quick=quick_config, full=get_madry_config(job)), stage=stage)
    return build_training_result(job, model, stage=stage, started_from=initial_recipe)
