"""The paper's first attack on Defense-GAN: find the nearest misclassified image in the generator's range.

    python scripts/examples/ideal_projector.py [--steps 600] n=100

An ideal projector would return such an image unchanged. The real projector does not, so this accuracy
is not a result for `defense=defense_gan`. The script runs on TensorFlow.
"""

from unmask import configure_process

if __name__ == "__main__":
    configure_process("tensorflow")

import argparse
import sys
from typing import NamedTuple

import numpy as np
from keras import ops

from unmask import UnmaskError
from unmask.attacks.losses import margin, pairwise_margin
from unmask.attacks.optimizers import AdamState, init_adam, update_adam
from unmask.core.backend import Tensor
from unmask.core.backend.active import backend, to_tensors
from unmask.core.batching import BatchExecutor
from unmask.core.classifier import Classifier, ForwardOptions
from unmask.core.criteria import UNTARGETED
from unmask.core.keys import derive_image_keys
from unmask.core.norms import sum_rows
from unmask.data.dataset import ImageDataset
from unmask.defenses import DefenseGAN
from unmask.harness.config.overrides import load_run_config
from unmask.harness.config.run_spec import RunSpec
from unmask.harness.evaluation.model_builder import load_model_source

CLASS_COUNT = 10
LEARNING_RATE = 0.05
PENALTY_DECREASE = 0.98
PENALTY_INCREASE = 1.02
BATCH_SIZE = 256
KEY_STREAM = "ideal"


class SearchState(NamedTuple):
    latents: Tensor
    optimizer: AdamState
    penalty_weight: Tensor
    min_squared_distance: Tensor
    """Of the misclassified images so far; infinite until there is one."""


class LatentSearch:
    """Minimizes the squared distance to an image plus a margin penalty, over the generator's latents."""

    def __init__(self, defense: DefenseGAN, classifier: Classifier, steps: int) -> None:
        self.defense = defense
        self.classifier = classifier
        self.steps = steps
        self.executor = BatchExecutor(defense.wrap(classifier))
        self._compiled_encode = self.executor.compile_function(defense.encode)
        self._compiled_step = self.executor.compile_function(self._run_step)

    def _run_step(
        self, x: Tensor, labels: Tensor, targets: Tensor, state: SearchState, step_index: Tensor
    ) -> SearchState:
        def compute_loss(latents: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            generated = self.defense.decode(latents)
            logits = self.classifier.predict(generated, None, ForwardOptions()).logits
            squared_distance = sum_rows(ops.square(generated - x))
            penalty = state.penalty_weight * ops.relu(pairwise_margin(logits, labels, targets))
            is_misclassified = margin(logits, labels, UNTARGETED * ops.ones_like(targets)) < 0
            return squared_distance + penalty, (squared_distance, is_misclassified)

        gradient, (squared_distance, is_misclassified) = backend.compute_input_gradient(
            compute_loss, state.latents
        )
        update, optimizer = update_adam(state.optimizer, gradient, step_index)
        candidate_distance = ops.where(is_misclassified, squared_distance, np.inf)
        return SearchState(
            latents=state.latents - LEARNING_RATE * (1 - step_index / self.steps) * update,
            optimizer=optimizer,
            penalty_weight=state.penalty_weight
            * ops.where(is_misclassified, PENALTY_DECREASE, PENALTY_INCREASE),
            min_squared_distance=ops.minimum(candidate_distance, state.min_squared_distance),
        )

    def _search_batch(self, x: Tensor, labels: Tensor, targets: Tensor, keys: Tensor) -> Tensor:
        latents = self._compiled_encode(x, keys)
        ones = ops.ones_like(labels, "float32")
        state = SearchState(
            latents, init_adam(latents), penalty_weight=ones, min_squared_distance=ones * np.inf
        )
        for step_index in to_tensors(list(np.arange(self.steps, dtype=np.float32))):
            state = self._compiled_step(x, labels, targets, state, step_index)
        return ops.sqrt(state.min_squared_distance)

    def find_min_distances(self, dataset: ImageDataset) -> np.ndarray:
        """Search toward every wrong class, and return each image's smallest l2 distance, or infinity."""
        grid = np.indices((len(dataset), CLASS_COUNT - 1), dtype=np.int32)
        indices, class_offsets = grid.reshape(2, -1)
        labels = dataset.labels[indices]
        targets = (labels + 1 + class_offsets) % CLASS_COUNT
        keys = derive_image_keys(seed=0, indices=indices, stream=KEY_STREAM, attempts=class_offsets)
        distances = self.executor.map_batches(
            self._search_batch, dataset.to_float32()[indices], labels, targets, keys, batch_size=BATCH_SIZE
        )
        return distances.reshape(len(dataset), -1).min(axis=1)


def run_search(overrides: list[str], steps: int) -> None:
    run_spec = RunSpec.from_config(load_run_config(["defense=defense_gan", *overrides]))
    source = load_model_source(run_spec.assets)
    distances = LatentSearch(source.defenses[0], source.model, steps).find_min_distances(run_spec.dataset)
    accuracy = np.mean(distances > run_spec.threat.epsilon)
    print(
        f"The attack succeeds on {np.isfinite(distances).sum()} of {len(distances)} images, at a median l2 "
        f"distance of {np.median(distances):.2f}. The accuracy at {run_spec.threat} is {accuracy:.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help="settings of the command line, such as n=100")
    parser.add_argument("--steps", type=int, default=600, help="Adam steps for each image and class")
    try:
        run_search(**vars(parser.parse_args()))
    except UnmaskError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
