"""Builds an `Evaluation`, for the command line and for the Python interface."""

from ...attacks import Attack
from ...attacks.target_model import TargetModel
from ...core.backend.active import backend
from ...core.batching import get_default_batch_size
from ...core.threat import Threat
from ...data.dataset import ImageDataset
from ..config.run_spec import RunSpec
from .evaluation import Evaluation
from .model_builder import ModelSource, get_model_cache_key, load_model_source
from .normalization_check import NormalizationCheck


def _build_target_model(source: ModelSource, dataset: ImageDataset, batch_size: int) -> TargetModel:
    model = source.build_model(dataset)
    if source.has_unknown_normalization:
        NormalizationCheck(
            undefended=model.undefended,
            defended=model.defended,
            chain=model.chain,
            normalization=source.normalization,
            batch_size=batch_size,
        ).run(dataset)
    return TargetModel(model.defended, batch_size=batch_size, sample_images=model.chain.sample_images)


def build_evaluation(
    model: ModelSource | TargetModel,
    *,
    attack: Attack | None,
    threat: Threat,
    dataset: ImageDataset,
    seed: int,
    batch_size: int | None,
    quantize: bool = False,
) -> Evaluation:
    """Combine a model, an attack and images into an evaluation.

    Call it within `backend.use_full_precision()`, because it runs the model.

    Args:
        model: The model and defenses to build, or the already compiled model of an earlier evaluation.
        attack: None measures only the clean accuracy.
        threat: The threat model.
        dataset: The images and labels.
        seed: The seed of every random sample.
        batch_size: None selects a default for the image size and the device.
        quantize: Whether the examples must lie on the 8-bit grid.

    Raises:
        UnmaskError: The model or a defense is invalid for these images, or the model needs a
            normalization that is not stated.
    """
    if isinstance(model, ModelSource):
        model = _build_target_model(model, dataset, batch_size or get_default_batch_size(dataset.shape))
    return Evaluation(
        model=model, attack=attack, threat=threat, dataset=dataset, seed=seed, quantize=quantize
    )


def build_run_evaluation(run_spec: RunSpec, model_cache: dict[str, TargetModel]) -> Evaluation:
    """Build the evaluation of a command-line job.

    Args:
        run_spec: The job.
        model_cache: Holds the model of the previous job, and is updated. Consecutive jobs that differ only
            in the attack or the threat model share one model and its compiled functions.

    Raises:
        UnmaskError: A setting or a file of the job is invalid.
    """
    config = run_spec.config
    attack = config.attack.instantiate()
    cache_key = get_model_cache_key(run_spec)
    if cache_key not in model_cache:
        # Release the previous model before the next one is loaded.
        model_cache.clear()
    with backend.use_full_precision():
        evaluation = build_evaluation(
            model_cache.get(cache_key) or load_model_source(run_spec.assets),
            attack=attack,
            threat=config.threat,
            dataset=run_spec.dataset,
            seed=config.seed,
            batch_size=config.batch_size,
            quantize=config.quantize,
        )
    model_cache[cache_key] = evaluation.model
    return evaluation
