"""`task=train`: creates the weights that a defense needs."""

import hashlib
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ...core.backend.selection import require_backend
from ...core.errors import require
from ...models.weights import BUILTIN_WEIGHTS_DIRECTORY, Checkpoint
from ..config.assets import STANDARD_RECIPE, AssetResolver
from ..config.components import DatasetConfig
from ..config.registry import resolve_scale
from ..config.run_config import RunConfig
from ..config.schema import DEFAULT_DEFENSE
from ..storage.locks import create_lock
from ..storage.run_directory import check_writable
from .console import print_stderr, print_stdout, show_progress
from .process import configure_process

_JOB_HASH_LENGTH = 8


def _select_training_dataset(config: RunConfig) -> DatasetConfig:
    """Return the job's data set, unless the defense is always trained on another one."""
    name = resolve_scale(config.defenses[0].training.dataset, config.scale)
    return config.dataset if name in (None, config.dataset.name) else DatasetConfig.from_name(name)


def _select_recipe(assets: AssetResolver) -> tuple[str, str]:
    """Return the name of the recipe to run and the name of the checkpoint that it writes."""
    model = assets.config.model
    defense = assets.config.defenses[0]
    if defense.training.auxiliary_recipe:
        return defense.training.auxiliary_recipe, assets.get_auxiliary_name(defense)
    require(model.is_trainable, f"unmask does not train model={model.name}. Remove the model setting.")
    recipe_name = defense.training.classifier_recipe or STANDARD_RECIPE
    return recipe_name, assets.get_classifier_name(recipe_name)


def _get_resume_directory(config: RunConfig, checkpoint_name: str) -> Path:
    """Return a directory for intermediate state that only a job with the same settings resumes from."""
    identity = (config.threat, config.seed, asdict(config.train), config.scale, config.backend)
    job_hash = hashlib.sha256(repr(identity).encode()).hexdigest()[:_JOB_HASH_LENGTH]
    return config.weights_directory / "checkpoints" / f"{checkpoint_name}-{job_hash}"


def run_training(config: RunConfig) -> None:
    """Train the weights of the outermost defense of `config`, and print their model card.

    Raises:
        UnmaskError: The model cannot be trained, or the data or the initial weights are missing.
    """
    require_backend(config.backend)
    dataset = _select_training_dataset(config)
    loader = config.create_dataset_loader(dataset)
    train_set = loader.read("train")
    test_set = loader.read("test")
    assets = AssetResolver(config, train_set.shape)
    recipe_name, checkpoint_name = _select_recipe(assets)
    check_writable(config.weights_directory, "weights_dir")
    resume_directory = _get_resume_directory(config, checkpoint_name)
    checkpoint = Checkpoint(config.weights_directory, checkpoint_name)

    configure_process(config.backend, training=True)
    # These modules import the back end.
    from ...core.backend.active import backend
    from ...core.classifier import Classifier
    from ...training.job import TrainingJob, run_recipe
    from ..evaluation.model_builder import get_sample_images, load_model_source

    def load_initial_weights(initial_recipe: str) -> dict[str, np.ndarray]:
        defense_name = DEFAULT_DEFENSE if initial_recipe == STANDARD_RECIPE else initial_recipe
        initial_checkpoint = assets.find_checkpoint(assets.get_classifier_name(initial_recipe), defense_name)
        for warning in assets.list_shadowing_warnings([initial_checkpoint]):
            print_stderr(warning)
        return initial_checkpoint.read()

    def build_classifier() -> Classifier:
        return load_model_source(assets, include_defenses=False).adapt_model(get_sample_images(test_set))

    print_stderr(
        f"Training {checkpoint_name} on {backend.get_device_name()} with {config.backend}. "
        "If interrupted, the same command resumes."
    )
    with (
        create_lock(resume_directory.with_suffix(".lock")),
        show_progress(checkpoint_name, total=1) as progress_bar,
    ):
        job = TrainingJob(
            dataset_name=dataset.name,
            train_set=train_set,
            test_set=test_set[: config.n] if isinstance(config.n, int) else test_set,
            architecture=config.model.name,
            is_full_scale=config.scale == "full",
            threat=config.threat,
            seed=config.seed,
            checkpoint_directory=resume_directory,
            report_progress=progress_bar.update,
            load_initial_weights=load_initial_weights,
            build_classifier=build_classifier,
            **asdict(config.train),
        )
        run_recipe(recipe_name, job, checkpoint)
        shutil.rmtree(resume_directory, ignore_errors=True)

    print_stdout(f"{checkpoint.model_card_path.read_text(encoding='utf-8')}Weights: {checkpoint.path}")
    is_shadowed = Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, checkpoint_name).exists()
    if config.has_explicit_weights_directory or is_shadowed:
        print_stdout(f"To evaluate with these weights, add weights_dir={config.weights_directory}")
