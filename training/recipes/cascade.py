"""Cascade adversarial training (Na et al., 2018, https://arxiv.org/abs/1708.02582).

The classifier is trained on its own one-step examples, and on iterative examples that are generated
once on a source classifier. A pivot loss pulls the logits of each example toward those of its clean image.
"""

from dataclasses import replace

import keras
import numpy as np
from keras import ops
from safetensors.numpy import load_file

from ...attacks.driver import generate_examples
from ...attacks.objective import Objective
from ...attacks.pgd_step import PGDStep
from ...attacks.target_model import TargetModel
from ...core.backend import Tensor
from ...core.numerics import UINT8_MAX
from ...models.adapters.keras_classifier import KerasClassifier
from ...models.weights import assign_weights, get_weight_arrays, save_arrays
from ..classification import build_training_result, compute_cross_entropy, fit_classifier
from ..job import TrainingJob, TrainingResult
from ..loop import Batch, TrainingTarget
from ..sampler import SeedStream, create_rng
from ..schedule import OptimizerConfig

MAX_EPSILON_LEVEL = 16
"""Epsilon is a level in [0, MAX_EPSILON_LEVEL] times `_get_epsilon_unit`."""
MNIST_MAX_EPSILON = 0.3
ADVERSARIAL_LOSS_WEIGHT = 0.3
PIVOT_LOSS_WEIGHT = 1e-4
ATTACK_BATCH_SIZE = 128
WARM_START_LOGIT_DIVISOR = 4
"""With the large logits of the `plain` weights, the pivot loss would dominate the cross-entropy."""

FULL_PRETRAINING_CONFIG = OptimizerConfig(
    optimizer="sgd", steps=3900, batch_size=128, learning_rate=0.1, weight_decay=1e-4
)
FULL_CONFIG = OptimizerConfig(
    optimizer="sgd",
    steps=94_000,
    batch_size=64,
    learning_rate=0.01,
    learning_rate_changes=((400, 0.1), (48_000, 0.01), (72_000, 0.001)),
    weight_decay=1e-4,
)
QUICK_SOURCE_CONFIG = OptimizerConfig(optimizer="muon", steps=260, batch_size=128, learning_rate=0.02)
QUICK_FINAL_CONFIG = replace(QUICK_SOURCE_CONFIG, steps=975)
EXTRA_ITERATIONS = 4
ITERATIONS_PER_LEVEL = 1.25


def _get_epsilon_unit(job: TrainingJob) -> float:
    return MNIST_MAX_EPSILON / MAX_EPSILON_LEVEL if job.is_mnist else 1 / UINT8_MAX


def _sample_epsilon_levels(rng: np.random.Generator, count: int) -> np.ndarray:
    """Sample from a half-normal distribution, clipped at two standard deviations."""
    return np.minimum(np.abs(rng.normal(scale=MAX_EPSILON_LEVEL / 2, size=count)), MAX_EPSILON_LEVEL)


def _compute_pivot_loss(clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    """Return the squared distance (N,) of the adversarial logits from the constant clean logits.

    Attacks shrink and lower logits, so minimizing that distance would grow all logits without bound.
    Centering, and a factor that equals 1 but has a gradient, remove those directions from the gradient.
    """
    clean_logits = clean_logits - ops.mean(clean_logits, axis=1, keepdims=True)
    adversarial_logits = adversarial_logits - ops.mean(adversarial_logits, axis=1, keepdims=True)
    scale = ops.sqrt(ops.mean(ops.square(clean_logits)))
    difference = adversarial_logits * (ops.stop_gradient(scale) / scale) - ops.stop_gradient(clean_logits)
    return ops.sum(ops.square(difference), axis=1)


def _fit_on_examples(
    job: TrainingJob,
    model: keras.Model,
    config: OptimizerConfig,
    *,
    phase_name: str,
    iterative_pixels: np.ndarray | None = None,
) -> None:
    """Train on clean images and one-step examples, half of which `iterative_pixels` replaces if given."""
    target_model = TargetModel(KerasClassifier(model), batch_size=config.batch_size)
    sampler = job.create_sampler(config)
    one_step_attack = PGDStep(objective=Objective(loss="log_odds"), steps=1, step_size=1.0)

    def get_batch(step: int) -> Batch:
        x, labels = sampler.get_augmented_batch(step)
        if iterative_pixels is None:
            x_adv = x.copy()
            one_step_count = len(x)
        else:
            x_adv = sampler.augment_images(
                step, iterative_pixels[sampler.get_indices(step)] / np.float32(UINT8_MAX)
            )
            one_step_count = len(x) // 2
        keys = job.derive_keys(one_step_count, step)
        levels = _sample_epsilon_levels(create_rng(job.seed, SeedStream.RECIPE_STEP, step), one_step_count)
        outputs = target_model.predictor.predict(
            x[:one_step_count], keys, samples=range(1), batch_size=one_step_count
        )
        least_likely_classes = outputs.logits[:, 0].argmin(axis=1)
        x_adv[:one_step_count] = generate_examples(
            target_model,
            one_step_attack,
            x[:one_step_count],
            labels[:one_step_count],
            norm="linf",
            epsilon=_get_epsilon_unit(job) * levels,
            keys=keys,
            target_classes=least_likely_classes,
        )
        return x, x_adv, labels

    def compute_loss(x: Tensor, x_adv: Tensor, labels: Tensor) -> Tensor:
        logits = ops.cast(model(ops.concatenate([x, x_adv]), training=True), "float32")
        clean_logits, adversarial_logits = ops.unstack(ops.reshape(logits, (2, -1, logits.shape[-1])), 2)
        clean_loss = compute_cross_entropy(clean_logits, labels)
        adversarial_loss = compute_cross_entropy(adversarial_logits, labels)
        cross_entropy = clean_loss + ADVERSARIAL_LOSS_WEIGHT * adversarial_loss
        # The paper sums the pivot loss over its batch, so the mean is scaled to that batch size.
        pivot_loss = FULL_CONFIG.batch_size * ops.mean(_compute_pivot_loss(clean_logits, adversarial_logits))
        return ops.mean(cross_entropy) / (1 + ADVERSARIAL_LOSS_WEIGHT) + PIVOT_LOSS_WEIGHT / 2 * pivot_loss

    job.run_phase(phase_name, [TrainingTarget(model, compute_loss)], get_batch=get_batch, config=config)


def _get_iterative_step_count(epsilon_level: int) -> int:
    """Return the number of steps that Kurakin et al. (2017) use for iterative FGSM."""
    return int(min(epsilon_level + EXTRA_ITERATIONS, ITERATIONS_PER_LEVEL * epsilon_level))


def _generate_iterative_examples(
    job: TrainingJob, source_model: keras.Model, indices: np.ndarray
) -> np.ndarray:
    """Return the uint8 training images, with those at `indices` replaced by iterative FGSM examples.

    Each image has a random epsilon level. The examples of each level are saved for resumption.
    """
    levels = _sample_epsilon_levels(create_rng(job.seed, SeedStream.RECIPE_SETUP), len(job.train_set))
    levels = np.minimum(np.floor(levels) + 1, MAX_EPSILON_LEVEL).astype(int)
    target_model = TargetModel(KerasClassifier(source_model), batch_size=ATTACK_BATCH_SIZE)
    pixels = job.train_set.to_array().copy()
    for level in range(1, MAX_EPSILON_LEVEL + 1):
        level_indices = indices[levels[indices] == level]
        path = job.checkpoint_directory / f"examples{level}.safetensors"
        if len(level_indices):
            if not path.exists():
                images = job.train_set[level_indices]
                attack_step = PGDStep(
                    objective=Objective(loss="log_odds"),
                    steps=_get_iterative_step_count(level),
                    step_size=1 / level,
                )
                x_adv = generate_examples(
                    target_model,
                    attack_step,
                    images.to_float32(),
                    images.labels,
                    norm="linf",
                    epsilon=level * _get_epsilon_unit(job),
                    keys=job.derive_keys(len(images)),
                )
                save_arrays(path, {"pixels": np.rint(x_adv * UINT8_MAX).astype(np.uint8)})
            pixels[level_indices] = load_file(path)["pixels"]
        job.report_progress(level, MAX_EPSILON_LEVEL, "generating iterative examples")
    return pixels


def _list_sampled_indices(job: TrainingJob, config: OptimizerConfig) -> np.ndarray:
    """Return the indices of the training images that a phase with `config` reads."""
    if config.steps * config.batch_size >= len(job.train_set):
        return np.arange(len(job.train_set))
    sampler = job.create_sampler(config)
    return np.concatenate([sampler.get_indices(step) for step in range(config.steps)])


def train(job: TrainingJob) -> TrainingResult:
    """Train the source classifier and then the final one, both from the same pretrained weights."""
    source_model = job.create_model()
    model = job.create_model()
    initial_recipe = None if job.is_full_scale else "plain"
    if initial_recipe:
        initial_weights = job.load_initial_weights(initial_recipe)
        initial_weights["logits/kernel"] = initial_weights["logits/kernel"] / WARM_START_LOGIT_DIVISOR
    else:
        pretraining_steps = job.steps or FULL_PRETRAINING_CONFIG.steps
        fit_classifier(job, model, replace(FULL_PRETRAINING_CONFIG, steps=pretraining_steps))
        initial_weights = get_weight_arrays(model.weights)
    assign_weights(source_model.weights + model.weights, initial_weights)

    source_config = job.select_config(quick=QUICK_SOURCE_CONFIG, full=FULL_CONFIG)
    _fit_on_examples(job, source_model, source_config, phase_name="source")

    final_config = job.select_config(quick=QUICK_FINAL_CONFIG, full=FULL_CONFIG)
    iterative_pixels = _generate_iterative_examples(
        job, source_model, _list_sampled_indices(job, final_config)
    )
    _fit_on_examples(job, model, final_config, phase_name="final", iterative_pixels=iterative_pixels)
    return build_training_result(job, model, started_from=initial_recipe)
