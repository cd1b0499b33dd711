"""The inputs and outputs of a training recipe, and the function that runs one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from ..core import keys as prng
from ..core.backend.active import BACKEND_NAME, backend, has_fast_bfloat16
from ..core.classifier import Classifier
from ..core.threat import Threat
from ..data.dataset import ImageDataset
from ..models.architectures import ARCHITECTURES
from ..models.weights import Checkpoint
from .loop import Batch, ProgressCallback, TrainingTarget, run_training_loop
from .recipes import load_recipe
from .sampler import BatchSampler
from .schedule import OptimizerConfig


class TrainingResult(NamedTuple):
    """The output of a recipe.

    Attributes:
        arrays: Contents of the weights file.
        metadata: Settings and metrics for the model card.
        sample_grid: A uint8 image of generated samples to save next to the weights, if any.
    """

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    sample_grid: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The input of a recipe.

    Attributes:
        dataset_name: Name of the data set, such as "cifar10".
        train_set: The training images.
        test_set: The images on which the metrics of the model card are measured.
        architecture: Key of `ARCHITECTURES`, for recipes that train a classifier.
        is_full_scale: Whether to use the paper's schedule (`scale=full`) or the quick one.
        threat: Threat model of adversarial training.
        seed: Seed of the initialization, the batches and the attacks.
        checkpoint_directory: Directory of the state from which an interrupted job resumes.
        report_progress: Called as training advances.
        load_initial_weights: Returns the weights of another recipe, given its name, for a warm start.
        build_classifier: Returns the undefended classifier, for a defense that is fitted to it.
        steps: `train.steps`, which overrides the number of steps (or of images, for `lid` and `patches`).
        attack_steps: `train.attack_steps`, which overrides the number of attack steps.
        examples_from: `train.examples_from`, the attack on whose examples the LID detector is fitted.
        schedules: Filled by `run_phase` with the model card entry of each phase.
    """

    dataset_name: str
    train_set: ImageDataset
    test_set: ImageDataset
    architecture: str
    is_full_scale: bool
    threat: Threat
    seed: int
    checkpoint_directory: Path
    report_progress: ProgressCallback
    load_initial_weights: Callable[[str], dict[str, np.ndarray]]
    build_classifier: Callable[[], Classifier]
    steps: int | None = None
    attack_steps: int | None = None
    examples_from: str = "cw"
    schedules: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def is_mnist(self) -> bool:
        return self.dataset_name == "mnist"

    @property
    def dtype_policy(self) -> str:
        """Name of the Keras dtype policy in which classifiers are trained."""
        return "mixed_bfloat16" if has_fast_bfloat16() else "float32"

    def create_model(self, channel_multiplier: int = 1) -> keras.Model:
        """Return an untrained classifier with `channel_multiplier` input channels per image channel."""
        height, width, channel_count = self.train_set.shape
        previous_policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self.dtype_policy)
        try:
            return ARCHITECTURES[self.architecture]((height, width, channel_count * channel_multiplier))
        finally:
            keras.config.set_dtype_policy(previous_policy)

    def select_config(self, *, quick: OptimizerConfig, full: OptimizerConfig) -> OptimizerConfig:
        """Return the configuration for this job's scale, with `steps` applied."""
        config = full if self.is_full_scale else quick
        return replace(config, steps=self.steps or config.steps)

    def create_sampler(self, config: OptimizerConfig) -> BatchSampler:
        """Return a sampler of `train_set`. Digits are not flipped."""
        return BatchSampler(
            dataset=self.train_set, batch_size=config.batch_size, seed=self.seed, flip=not self.is_mnist
        )

    def derive_keys(self, count: int, step: int = 0) -> np.ndarray:
        """Return `count` PRNG keys for the attack of `step`."""
        return prng.derive_image_keys(self.seed, np.arange(count), prng.KeyStream.TRAINING, step)

    def run_phase(
        self,
        name: str,
        targets: Sequence[TrainingTarget],
        *,
        get_batch: Callable[[int], Batch],
        config: OptimizerConfig,
    ) -> None:
        """Call `run_training_loop`. `name` identifies the phase's checkpoint and its model card entry."""
        self.schedules[name] = config.to_model_card_entry()
        run_training_loop(
            targets,
            get_batch,
            config,
            checkpoint_path=self.checkpoint_directory / f"{name}.safetensors",
            report_progress=self.report_progress,
        )


def run_recipe(recipe_name: str, job: TrainingJob, checkpoint: Checkpoint) -> None:
    """Seed the global random generators, run a recipe, and save its weights and model card.

    Args:
        recipe_name: Key of `recipes.RECIPE_MODULES`.
        job: The data and settings.
        checkpoint: Destination of the weights and the model card.

    Raises:
        ConfigError: The recipe is unknown, or does not support the settings of `job`.
    """
    train = load_recipe(recipe_name)
    keras.utils.set_random_seed(job.seed)
    result = train(job)
    model_card = {
        "recipe": recipe_name,
        "scale": "full" if job.is_full_scale else "quick",
        "seed": job.seed,
        "data": {
            "name": job.dataset_name,
            "images": len(job.train_set),
            "sha256": job.train_set.compute_sha256(),
        },
        "schedules": job.schedules,
        **result.metadata,
        "trained_on": f"{BACKEND_NAME}, {backend.get_device_name()}",
    }
    checkpoint.write(result.arrays, model_card, result.sample_grid)
