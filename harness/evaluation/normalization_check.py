"""Refuses a user's model that is clearly more accurate with a normalization that was not stated."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from ...core.classifier import Classifier
from ...core.errors import ModelError
from ...data.dataset import ImageDataset
from ...defenses.compose import SAMPLE_IMAGE_COUNT, DefenseChain
from ...models.adapters.callables import run_network
from ...models.adapters.normalization import Normalization

_MAX_IMAGE_COUNT = 96
_POOR_ACCURACY = 0.8
_MIN_CANDIDATE_ACCURACY = 0.5
_MIN_ACCURACY_GAIN = 0.15
_MAX_P_VALUE = 0.005
"""For each candidate, in a one-sided sign test."""

_CANDIDATES = {
    "pixels in [0, 1]": Normalization(),
    "pixels up to 255": Normalization(pixel_max=255),
    "pixels in [-1, 1]": Normalization(mean=(0.5,), std=(0.5,)),
    "ImageNet statistics": Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "CIFAR-10 statistics": Normalization(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.2435, 0.2616)),
    "the common variant of the CIFAR-10 statistics": Normalization(
        mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.201)
    ),
    "MNIST statistics": Normalization(mean=(0.1307,), std=(0.3081,)),
    "pixels up to 255 minus the ImageNet mean": Normalization(pixel_max=255, mean=(123.68, 116.78, 103.94)),
}


def _is_clearly_better(is_correct: np.ndarray, baseline_is_correct: np.ndarray) -> bool:
    gain_count = int((is_correct & ~baseline_is_correct).sum())
    loss_count = int((~is_correct & baseline_is_correct).sum())
    return bool(
        is_correct.mean() >= _MIN_CANDIDATE_ACCURACY
        and gain_count - loss_count >= _MIN_ACCURACY_GAIN * len(is_correct)
        and stats.binom.cdf(loss_count, n=gain_count + loss_count, p=0.5) <= _MAX_P_VALUE
    )


@dataclass(frozen=True, kw_only=True)
class NormalizationCheck:
    """Tries the common normalizations on a few images, if the clean accuracy is poor.

    Attributes:
        undefended: The user's model, adapted with `normalization`.
        defended: The same model inside `chain`.
        chain: The defenses. The user's own stages may normalize the images themselves.
        normalization: The user's settings, which state neither `mean` nor `std`.
        batch_size: The maximum number of images in one model call.
    """

    undefended: Classifier
    defended: Classifier
    chain: DefenseChain
    normalization: Normalization
    batch_size: int

    def run(self, dataset: ImageDataset) -> None:
        """Raise `ModelError`, with the settings to use, if another normalization is clearly better."""
        # Evenly spaced, because the images may be sorted by class.
        image_count = min(len(dataset), _MAX_IMAGE_COUNT)
        subset = dataset[np.arange(image_count) * len(dataset) // image_count]
        is_correct = self._compute_correct_mask(subset, self.normalization)
        if is_correct.mean() >= _POOR_ACCURACY:
            return
        masks = self._try_candidates(subset)
        best_name = max(masks, key=lambda name: masks[name].mean(), default=None)
        if best_name is None or not _is_clearly_better(masks[best_name], is_correct):
            return
        # Any other kind of defense may also normalize.
        predictions = [run_network(self.defended, x).argmax(axis=1) for x in self._iterate_batches(subset)]
        if not _is_clearly_better(masks[best_name], np.concatenate(predictions) == subset.labels):
            return
        prefix = self.normalization.setting_prefix
        best = replace(_CANDIDATES[best_name], setting_prefix=prefix)
        identity = Normalization(mean=(0,), std=(1,), setting_prefix=prefix)
        raise ModelError(
            f"The model seems to expect other inputs than it receives. On {image_count} images, its accuracy "
            f"is {is_correct.mean():.0%} as it is, and {masks[best_name].mean():.0%} with {best_name}. "
            f"State the normalization that it was trained with, such as {best.format_settings()}. "
            f"To evaluate it as it is, state {identity.format_settings()}."
        )

    def _iterate_batches(self, subset: ImageDataset) -> Iterator[np.ndarray]:
        batch_size = min(self.batch_size, SAMPLE_IMAGE_COUNT)
        for start in range(0, len(subset), batch_size):
            yield subset[start : start + batch_size].to_float32()

    def _compute_correct_mask(self, subset: ImageDataset, candidate: Normalization) -> np.ndarray:
        predictions = []
        for x in self._iterate_batches(subset):
            inputs = self.chain.apply_user_stages(x)
            scale, offset = candidate.compute_scale_and_offset(inputs.shape[-1])
            # `undefended` multiplies its input by the user's `pixel_max` again.
            inputs = (inputs * scale + offset) / np.float32(self.normalization.pixel_max)
            predictions.append(run_network(self.undefended, inputs).argmax(axis=1))
        return np.concatenate(predictions) == subset.labels

    def _try_candidates(self, subset: ImageDataset) -> dict[str, np.ndarray]:
        masks = {}
        for name, candidate in _CANDIDATES.items():
            is_current = not candidate.is_stated and candidate.pixel_max == self.normalization.pixel_max
            if not is_current and candidate.supports_channel_count(self.chain.model_inputs.shape[-1]):
                # A model may reject values outside the range that it expects.
                with suppress(Exception):
                    masks[name] = self._compute_correct_mask(subset, candidate)
        return masks
