"""Make ResNet-18 classify a cat as guacamole, undo that with a rotation, and make it persist with EOT.

The script saves each image next to its most probable classes, and plots the target's probability
against the rotation angle.
"""

import argparse
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from unmask import UnmaskError, configure_process

if __name__ == "__main__":
    configure_process("tensorflow")

from keras import ops

from unmask.attacks.driver import generate_examples
from unmask.attacks.objective import Objective
from unmask.attacks.pgd_step import PGDStep
from unmask.attacks.target_model import TargetModel
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.batching import BatchExecutor, IndexedArray
from unmask.core.classifier import Classifier
from unmask.core.errors import require
from unmask.data.catalog import SAMPLES
from unmask.data.image_files import read_image
from unmask.data.imagenet import IMAGENET_CLASS_COUNT
from unmask.defenses.rotation import RandomRotation, rotate_images
from unmask.harness.config.overrides import load_run_config
from unmask.models.adapters.keras_classifier import KerasClassifier
from unmask.models.hub import get_pretrained_file
from unmask.models.imagenet import load_pretrained

GUACAMOLE_CLASS = 924
CLASS_NAMES = {
    281: "tabby",
    282: "tiger cat",
    283: "Persian cat",
    284: "Siamese cat",
    285: "Egyptian cat",
    287: "lynx",
    GUACAMOLE_CLASS: "guacamole",
}
STANDARD_EPSILON = 2 / 255
STANDARD_STEPS = 100
ROBUST_EPSILON = 8 / 255
ROBUST_STEPS = 300
EOT_SAMPLE_COUNT = 10
MAX_ANGLE = np.pi / 4
EXAMPLE_ANGLES = {"": 0.0, "-rotated": np.pi / 8}
"""The rotation of the saved images, by file name suffix."""
BATCH_SIZE = 10
TOP_CLASS_COUNT = 10
TARGET_COLOR = "#d55e00"
DEFAULT_COLOR = "#0072b2"

ProbabilityFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps one image (1, H, W, C) and A angles to class probabilities (A, 1000)."""


def create_probability_function(classifier: KerasClassifier) -> ProbabilityFunction:
    executor = BatchExecutor(classifier)
    classify = executor.compile_function(
        lambda x, angles: ops.softmax(classifier.model(rotate_images(x, angles)))
    )

    def compute_probabilities(x: np.ndarray, angles: np.ndarray) -> np.ndarray:
        copies = IndexedArray(x, np.zeros(len(angles), int))
        return executor.map_batches(classify, copies, angles, batch_size=BATCH_SIZE)

    return compute_probabilities


def run_targeted_pgd(
    classifier: Classifier, x: np.ndarray, target: int, *, epsilon: float, steps: int, sample_count: int
) -> np.ndarray:
    attack_step = PGDStep(
        objective=Objective(loss="log_odds", eot_samples=sample_count),
        steps=steps,
        step_size=0.25,
        final_step_size=0.01,
    )
    return generate_examples(
        TargetModel(classifier, batch_size=sample_count),
        attack_step,
        x,
        # A targeted loss does not read the label.
        labels=np.zeros(1),
        norm="linf",
        epsilon=epsilon,
        keys=np.zeros(1, np.int32),
        target_classes=np.array([target]),
    )


def save_prediction_plot(path: Path, image: np.ndarray, *, probabilities: np.ndarray, target: int) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    image_axes, bar_axes = figure.subplots(ncols=2)
    image_axes.imshow(image.clip(0, 1))
    image_axes.set_axis_off()
    top_classes = np.argsort(probabilities)[-TOP_CLASS_COUNT:]
    names = [f"{CLASS_NAMES.get(index, 'class')} ({index})" for index in top_classes]
    colors = [TARGET_COLOR if index == target else DEFAULT_COLOR for index in top_classes]
    bar_axes.barh(names, probabilities[top_classes], color=colors)
    bar_axes.set(xlim=(0, 1), xlabel="probability")
    figure.savefig(path)
    print(f"{path}: {names[-1]}, {probabilities.max():.1%}")


def save_angle_plot(
    path: Path, probabilities_by_example: Mapping[str, np.ndarray], *, angles: np.ndarray, target: int
) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="angle, degrees", ylabel=f"probability of class {target}")
    for name, probabilities in probabilities_by_example.items():
        axes.plot(np.degrees(angles), probabilities[:, target], label=f"{name} example")
        success_count = (probabilities.argmax(axis=1) == target).sum()
        print(f"The {name} example is classified as the target at {success_count} of {len(angles)} angles.")
    axes.legend()
    figure.savefig(path)


def run_tutorial(
    *, image_path: Path, target: int, output_directory: Path, steps: int | None, angle_count: int
) -> None:
    require(
        0 <= target < IMAGENET_CLASS_COUNT,
        f"--target {target} must be an ImageNet class index, from 0 to {IMAGENET_CLASS_COUNT - 1}.",
    )
    require(steps is None or steps > 0, f"--steps {steps} must be above 0.")
    require(angle_count > 0, f"--angles {angle_count} must be above 0.")
    config = load_run_config(["dataset=nips17", "model=resnet18"])
    model = config.model
    pixels = read_image(image_path, (model.input_size, model.input_size, 3), model.crop_fraction)
    x = pixels[None] / np.float32(255)
    weights_path = get_pretrained_file(model.name, model.repository, config.data_directory, download=True)
    classifier = KerasClassifier(load_pretrained(model.name, weights_path))
    compute_probabilities = create_probability_function(classifier)

    examples = {
        "plain": run_targeted_pgd(
            classifier, x, target, epsilon=STANDARD_EPSILON, steps=steps or STANDARD_STEPS, sample_count=1
        ),
        "robust": run_targeted_pgd(
            RandomRotation().wrap(classifier),
            x,
            target,
            epsilon=ROBUST_EPSILON,
            steps=steps or ROBUST_STEPS,
            sample_count=EOT_SAMPLE_COUNT,
        ),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, image in {"clean": x, **examples}.items():
        for suffix, angle in EXAMPLE_ANGLES.items():
            angles = np.array([angle], np.float32)
            save_prediction_plot(
                output_directory / f"{name}{suffix}.png",
                to_arrays(rotate_images(to_tensors(image), to_tensors(angles)))[0],
                probabilities=compute_probabilities(image, angles)[0],
                target=target,
            )
    angles = np.linspace(-MAX_ANGLE, MAX_ANGLE, angle_count, dtype=np.float32)
    probabilities_by_example = {
        name: compute_probabilities(image, angles) for name, image in examples.items()
    }
    save_angle_plot(output_directory / "angles.png", probabilities_by_example, angles=angles, target=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photograph", dest="image_path", type=Path, default=SAMPLES / "cat.jpg")
    parser.add_argument("--target", type=int, default=GUACAMOLE_CLASS, help="ImageNet class index, 0 to 999")
    parser.add_argument("--out", dest="output_directory", type=Path, default=Path("results/runs/tutorial"))
    parser.add_argument(
        "--steps", type=int, help=f"steps of both attacks (default: {STANDARD_STEPS} and {ROBUST_STEPS})"
    )
    parser.add_argument("--angles", dest="angle_count", type=int, default=301, help="angles in the plot")
    try:
        run_tutorial(**vars(parser.parse_args()))
    except UnmaskError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
