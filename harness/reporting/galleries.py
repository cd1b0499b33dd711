"""The example images of the report."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.criteria import REJECTED
from ...core.errors import UnmaskError
from ...data.dataset import ImageDataset
from ..config.components import DatasetConfig, ModelConfig
from ..config.run_config import RunConfig
from ..storage.records import CLASS_NAMES_KEY, EvaluationRecord, read_examples
from ..storage.run_directory import PREVIEW_FILE, RESULTS_FILE
from ..storage.saved_results import PREVIEW_IMAGE_COUNT, is_saved_result
from .formatting import format_run_title
from .images import encode_png, normalize_perturbation
from .reported_run import ReportedRun

GALLERY_ROWS = slice(PREVIEW_IMAGE_COUNT)
MAX_IMAGE_SIDE = 192
RGB_CHANNEL_COUNT = 3


class Panel(NamedTuple):
    """One image with its caption. `is_wrong` says that the caption is a wrong prediction."""

    kind: str
    png: bytes
    caption: str
    is_wrong: bool = False


class Gallery(NamedTuple):
    """For the first images of a run: the clean image, the adversarial example and the perturbation."""

    title: str
    examples: list[list[Panel]]


def _load_clean_images(run: ReportedRun, config: RunConfig) -> ImageDataset | None:
    """Return the first images of `run`, or None if they have changed or are not on this machine."""
    stored_config = run.stored_config
    try:
        if is_saved_result(stored_config):
            pixels = np.load(run.directory / PREVIEW_FILE, allow_pickle=False)
            return ImageDataset(pixels, run.record.arrays["label"][GALLERY_ROWS])
        # Only the data settings are restored, so a run with a user's Python file needs no permission.
        data_config = replace(
            config,
            dataset=DatasetConfig.from_mapping(stored_config["dataset"]),
            model=ModelConfig.from_mapping(stored_config["model"]),
            backend=stored_config["backend"],
            download=False,
        )
        image_count = stored_config["n"]
        subset = data_config.create_dataset_loader().select(image_count, image_count, stored_config["seed"])
        is_unchanged = subset.images.compute_sha256() == stored_config["hashes"]["data"]
    except (UnmaskError, OSError, ValueError):
        return None
    return subset.images[GALLERY_ROWS] if is_unchanged else None


def _encode_panel(image: np.ndarray) -> bytes:
    visible_channels = image if image.shape[-1] == RGB_CHANNEL_COUNT else image[..., :1]
    return encode_png(visible_channels, max_side=MAX_IMAGE_SIDE)


def _create_panels(record: EvaluationRecord, row: int, *, x: np.ndarray, x_adv: np.ndarray) -> list[Panel]:
    label = int(record.arrays["label"][row])

    def create_prediction_panel(kind: str, image: np.ndarray, array_name: str) -> Panel:
        prediction = int(record.arrays[array_name][row, 0])
        name = "rejected" if prediction == REJECTED else record.get_class_name(prediction)
        return Panel(kind, _encode_panel(image), name, is_wrong=prediction not in (label, REJECTED))

    clean = create_prediction_panel("Clean", x, "clean_pred")
    if record.arrays["clean_pred"][row, 0] != label:
        clean = clean._replace(caption=f"{clean.caption} (label: {record.get_class_name(label)})")
    perturbation = _encode_panel(normalize_perturbation(x, x_adv))
    return [
        clean,
        create_prediction_panel("Adversarial", x_adv, "adv_pred"),
        Panel("Perturbation, amplified", perturbation, f"norm {record.arrays['distance'][row]:.3g}"),
    ]


def create_gallery(run: ReportedRun, config: RunConfig) -> Gallery | None:
    """Return the gallery of `run`, or None if its clean images are not available.

    Args:
        run: The run. Captions show the predictions of its first scoring sample.
        config: The current command, which supplies the data directory.
    """
    dataset = _load_clean_images(run, config)
    if dataset is None:
        return None
    # Runs of earlier releases stored no class names.
    record = replace(run.record, metadata={CLASS_NAMES_KEY: dataset.class_names} | run.record.metadata)
    pairs = zip(dataset.to_float32(), read_examples(run.directory / RESULTS_FILE, GALLERY_ROWS), strict=True)
    examples = [_create_panels(record, row, x=x, x_adv=x_adv) for row, (x, x_adv) in enumerate(pairs)]
    return Gallery(format_run_title(run.row), examples)
