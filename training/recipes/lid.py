"""The LID detector (Ma et al., 2018): logistic regression of adversarial against clean and noisy images."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import MinMaxScaler

from ...attacks.carlini_wagner import CarliniWagnerL2
from ...attacks.driver import generate_examples
from ...attacks.objective import Objective
from ...attacks.pgd_step import PGDStep
from ...attacks.target_model import TargetModel
from ...core.classifier import ForwardOptions
from ...core.errors import ModelError, make_unknown_name_error, require
from ...data.dataset import ImageDataset
from ...defenses.lid import LidFeatures
from ..job import TrainingJob, TrainingResult

BATCH_SIZE = 128
REFERENCE_COUNT = 100
QUICK_IMAGE_COUNT = 1000
FULL_IMAGE_COUNT = 10_000
MIN_EXAMPLE_COUNT = 10
CALIBRATION_IMAGES_PER_EXAMPLE = 5
FALSE_POSITIVE_RATE = 0.05
IS_ADVERSARIAL_BY_VARIANT = (False, False, True)
"""Each image yields three feature vectors: clean, noisy and adversarial."""

NOISE_STD_BY_ATTACK = {"cw": 0.007, "fgsm": 0.0504}
"""Standard deviation of the Gaussian noise that Ma et al. pair with each attack."""
FGSM_EPSILON = 0.05
QUICK_CW_ATTACK = CarliniWagnerL2(steps=40, rounds=4, learning_rate=0.005)
FULL_CW_ATTACK = CarliniWagnerL2(steps=1000, rounds=9, learning_rate=0.005)

INVERSE_REGULARIZATION_GRID = np.logspace(-2, 4, num=7)
MAX_SOLVER_ITERATIONS = 2000
CROSS_VALIDATION_FOLDS = 3
TRAINING_SPLIT_PERCENT = 80


def _attack_images(job: TrainingJob, model: TargetModel, images: ImageDataset) -> np.ndarray:
    x = images.to_float32()
    if job.examples_from == "fgsm":
        attack_step = PGDStep(objective=Objective(loss="log_odds"), steps=1, step_size=1.0)
        norm = "linf"
        epsilon = FGSM_EPSILON
    else:
        attack = FULL_CW_ATTACK if job.is_full_scale else QUICK_CW_ATTACK
        attack_step = replace(attack, steps=job.attack_steps or attack.steps).create_step()
        norm = "l2"
        # The diameter of the pixel cube, which makes the attack unbounded.
        epsilon = x[0].size ** 0.5
    keys = job.derive_keys(len(x))
    return generate_examples(model, attack_step, x, images.labels, norm=norm, epsilon=epsilon, keys=keys)


def _flatten_variants(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert features (N, 3, F) to rows (3 N, F) and whether each row is adversarial."""
    return features.reshape(-1, features.shape[-1]), np.tile(IS_ADVERSARIAL_BY_VARIANT, len(features))


def _fit_coefficients(features: np.ndarray, is_adversarial: np.ndarray) -> np.ndarray:
    """Return the coefficients (F,) for unscaled `features`. The threshold absorbs the intercept."""
    scaler = MinMaxScaler().fit(features)
    grid_search = GridSearchCV(
        LogisticRegression(max_iter=MAX_SOLVER_ITERATIONS),
        {"C": INVERSE_REGULARIZATION_GRID},
        scoring="neg_log_loss",
        cv=CROSS_VALIDATION_FOLDS,
    )
    regression = grid_search.fit(scaler.transform(features), is_adversarial).best_estimator_
    return (regression.coef_[0] * scaler.scale_).astype(np.float32)


def train(job: TrainingJob) -> TrainingResult:
    """Fit the detector on 80% of the examples, and calibrate its threshold on other clean images.

    Raises:
        ConfigError: `job.examples_from` is unknown.
        ModelError: Fewer than `MIN_EXAMPLE_COUNT` correctly classified images were attacked successfully.
    """
    if job.examples_from not in NOISE_STD_BY_ATTACK:
        raise make_unknown_name_error("train.examples_from", job.examples_from, NOISE_STD_BY_ATTACK)
    classifier = job.build_classifier()
    model = TargetModel(classifier, batch_size=BATCH_SIZE)
    rng = np.random.default_rng(job.seed)
    image_count = job.steps or (FULL_IMAGE_COUNT if job.is_full_scale else QUICK_IMAGE_COUNT)
    calibration_start = REFERENCE_COUNT + image_count
    calibration_end = calibration_start + CALIBRATION_IMAGES_PER_EXAMPLE * image_count
    permutation = rng.permutation(len(job.train_set))
    references = job.train_set[permutation[:REFERENCE_COUNT]]
    images = job.train_set[permutation[REFERENCE_COUNT:calibration_start]]
    calibration_images = job.train_set[permutation[calibration_start:calibration_end]]

    extractor = LidFeatures(classifier, references.to_float32())
    executor = model.predictor.executor
    extract_features = executor.compile_function(lambda x, keys: extractor(x, keys, ForwardOptions())[1])

    def compute_features(x: np.ndarray) -> np.ndarray:
        return executor.map_batches(extract_features, x, job.derive_keys(len(x)), batch_size=BATCH_SIZE)

    def is_correct(x: np.ndarray) -> np.ndarray:
        outputs = model.predictor.predict(x, job.derive_keys(len(x)), samples=range(1), batch_size=BATCH_SIZE)
        return outputs.get_predictions()[:, 0] == images.labels

    job.report_progress(0, 2, "generating adversarial examples")
    x = images.to_float32()
    x_adv = _attack_images(job, model, images)
    is_successful = is_correct(x) & ~is_correct(x_adv)
    require(
        is_successful.sum() >= MIN_EXAMPLE_COUNT,
        f"Only {is_successful.sum()} of {len(x)} training images were classified correctly and then attacked "
        f"successfully, and the detector needs {MIN_EXAMPLE_COUNT}. "
        "Check the model's accuracy, or increase train.steps.",
        ModelError,
    )
    x = x[is_successful]
    x_adv = x_adv[is_successful]
    noise = rng.normal(scale=NOISE_STD_BY_ATTACK[job.examples_from], size=x.shape)
    x_noisy = (x + noise).clip(0, 1).astype(np.float32)

    job.report_progress(1, 2, "fitting the detector")
    features = np.stack([compute_features(variant) for variant in (x, x_noisy, x_adv)], axis=1)
    training_features, validation_features = np.split(
        features, [len(features) * TRAINING_SPLIT_PERCENT // 100]
    )
    coefficients = _fit_coefficients(*_flatten_variants(training_features))
    calibration_scores = compute_features(calibration_images.to_float32()) @ coefficients
    threshold = np.quantile(calibration_scores, [1 - FALSE_POSITIVE_RATE]).astype(np.float32)
    validation_rows, is_adversarial = _flatten_variants(validation_features)
    scores = validation_rows @ coefficients
    return TrainingResult(
        arrays={"references": references.to_array(), "coefficients": coefficients, "threshold": threshold},
        metadata={
            "examples_from": job.examples_from,
            "examples": len(features),
            "held_out_auc": round(float(roc_auc_score(is_adversarial, scores)), 4),
            "held_out_detection_rate": round(float((scores[is_adversarial] > threshold).mean()), 4),
        },
    )
