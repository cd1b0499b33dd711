from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from unmask.core.errors import ConfigError
from unmask.core.predictor import Predictor
from unmask.data.dataset import ImageDataset
from unmask.defenses import LidDetector
from unmask.models.weights import BUILTIN_WEIGHTS_DIRECTORY, Checkpoint
from unmask.training import loop
from unmask.training.job import run_recipe
from unmask.training.recipes import RECIPE_MODULES, load_recipe
from unmask.training.recipes.patches import select_medoids


def train_recipe(recipe_name, job, **changes):
    job = replace(job, **changes)
    checkpoint = Checkpoint(job.checkpoint_directory, "result")
    run_recipe(recipe_name, job, checkpoint)
    return checkpoint


def record_losses(losses):
    return lambda step, step_count, status: losses.append(float(status.removeprefix("loss ")))


def test_run_recipe_resumes_to_identical_weights(job, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    reported_steps = []

    def interrupt_once(step, step_count, status):
        reported_steps.append(step)
        if len(reported_steps) == 12:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_recipe("plain", job, steps=30, report_progress=interrupt_once)
    resumed = train_recipe("plain", job, steps=30, report_progress=interrupt_once).read_model_card()
    uninterrupted = train_recipe("plain", job, steps=30, checkpoint_directory=tmp_path / "other")
    assert reported_steps == list(range(1, 31))
    assert resumed["test_accuracy"] > 0.7
    assert resumed["sha256"] == uninterrupted.read_model_card()["sha256"]
    assert resumed["recipe"] == "plain"
    expected_schedule = {"optimizer": "muon", "steps": 30, "batch_size": 256, "rate": 0.06}
    assert resumed["schedules"] == {"classifier": expected_schedule}


@pytest.mark.fast_cases("madry", "thermometer_adv")
@pytest.mark.parametrize("recipe_name", ["madry", "thermometer", "thermometer_adv", "cascade"])
def test_classifier_recipe_learns_from_random_weights(job, recipe_name):
    assert train_recipe(recipe_name, job, steps=50).read_model_card()["test_accuracy"] > 0.6


def test_pixelcnn_recipe_lowers_the_bits_per_dimension(job, digits):
    crops = ImageDataset(digits.pixels[:4, 10:18, 10:18], digits.labels[:4])
    losses = []
    checkpoint = train_recipe(
        "pixelcnn", job, steps=30, train_set=crops, test_set=crops, report_progress=record_losses(losses)
    )
    assert 0 < checkpoint.read_model_card()["test_bits_per_dimension"] < 0.9 * losses[0]


def test_gan_recipe_moves_the_samples_toward_the_data(job, digits):
    checkpoint = train_recipe("gan", job, steps=60, train_set=digits[:8])
    sample_grid = np.asarray(Image.open(checkpoint.path.with_suffix(".png"))) / 255
    assert sample_grid.shape == (4 * 28, 16 * 28)
    # An untrained generator has a mean intensity of 0.5, and the digits one of about 0.12.
    assert sample_grid.mean() < 0.3


@pytest.mark.fast_cases("fgsm")
@pytest.mark.parametrize("examples_from", ["cw", "fgsm"])
def test_lid_recipe_calibrates_a_false_positive_rate_of_five_percent(job, cifar, examples_from):
    shifted = [np.roll(cifar.pixels, divmod(shift, 4), axis=(1, 2)) for shift in range(12)]
    images = ImageDataset(np.concatenate(shifted), np.tile(cifar.labels, len(shifted)))
    checkpoint = train_recipe(
        "lid",
        job,
        dataset_name="cifar10",
        train_set=images,
        steps=24,
        attack_steps=5,
        examples_from=examples_from,
    )
    predictor = Predictor(LidDetector(checkpoint.read()).wrap(job.build_classifier()))
    keys = np.zeros(len(images), np.int32)
    outputs = predictor.predict(images.to_float32(), keys, samples=range(1), batch_size=120)
    assert 0.005 < (outputs.detector_score > 0).mean() < 0.12
    assert checkpoint.read_model_card()["held_out_auc"] > 0.5


def test_patches_recipe_extracts_patches_of_the_training_images(job, cifar):
    patches = train_recipe("patches", job, train_set=cifar[:1], is_full_scale=True).read()["patches"]
    windows = np.lib.stride_tricks.sliding_window_view(cifar.pixels[0], patches.shape[1:])
    expected_patches = {window.tobytes() for window in windows.reshape(-1, *patches.shape[1:])}
    assert len(patches) == 50
    assert {patch.tobytes() for patch in patches} <= expected_patches


def test_select_medoids_returns_a_member_of_each_cluster():
    rng = np.random.default_rng(0)
    patches = rng.integers(20, size=(40, 5, 5, 3), dtype=np.uint8)
    patches[20:] += 200
    medoids = select_medoids(patches, count=2, rng=rng)
    assert sorted(medoid.min() >= 200 for medoid in medoids) == [False, True]
    assert {medoid.tobytes() for medoid in medoids} <= {patch.tobytes() for patch in patches}


@pytest.mark.fast_cases("plain", "thermometer_adv")
@pytest.mark.parametrize("recipe_name", ["plain", "madry", "thermometer_adv", "cascade"])
def test_full_scale_recipe_uses_the_optimizer_of_the_paper(job, digits, recipe_name):
    checkpoint = train_recipe(recipe_name, job, is_full_scale=True, steps=1, train_set=digits[:4])
    model_card = checkpoint.read_model_card()
    assert model_card["scale"] == "full"
    assert model_card.get("started_from") is None
    optimizers = {schedule["optimizer"] for schedule in model_card["schedules"].values()}
    assert optimizers == {"sgd" if recipe_name == "cascade" else "adam"}


def test_full_scale_recipe_trains_the_mnist_network_of_the_paper(job):
    arrays = train_recipe("plain", job, is_full_scale=True, architecture="madry_cnn", steps=1).read()
    assert arrays["hidden/kernel"].shape == (3136, 1024)


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", ["plain", "madry", "pixelcnn", "gan"])
def test_full_scale_recipe_trains_the_large_networks(job, cifar, recipe_name):
    if recipe_name != "gan":
        job = replace(
            job, dataset_name="cifar10", train_set=cifar[:4], test_set=cifar[:4], architecture="wrn_34_10"
        )
    arrays = train_recipe(recipe_name, job, is_full_scale=True).read()
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_load_recipe_suggests_a_similar_name():
    with pytest.raises(ConfigError, match="madry"):
        load_recipe("madri")


def test_train_task_writes_weights_that_evaluation_uses(cli, real_data, tmp_path):
    overrides = ("dataset=mnist", f"data_dir={real_data}", f"weights_dir={tmp_path}", "n=200")
    assert "test_accuracy" in cli("task=train", "train.steps=3", *overrides)
    cli("attack=none", *overrides)
    expected_accuracy = Checkpoint(tmp_path, "mnist-compact-plain").read_model_card()["test_accuracy"]
    assert cli.read_summary()["clean_accuracy"].item() == expected_accuracy < 0.99


@pytest.mark.parametrize(
    "path", sorted(BUILTIN_WEIGHTS_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem
)
def test_builtin_weights_are_small_and_have_a_model_card_with_a_known_recipe(path):
    checkpoint = Checkpoint(BUILTIN_WEIGHTS_DIRECTORY, path.stem)
    model_card = checkpoint.read_model_card()
    assert checkpoint.compute_verified_sha256() == model_card["sha256"]
    assert path.stat().st_size < 10**7
    assert model_card["recipe"] in RECIPE_MODULES
    assert {"seed", "data"} <= model_card.keys()
