import csv

import numpy as np
import pytest
from PIL import Image

from support.models import LinearClassifier
from support.records import create_record
from unmask.attacks import PGD
from unmask.attacks.target_model import TargetModel
from unmask.core.errors import DataError
from unmask.core.threat import Threat
from unmask.data.arrays import create_dataset
from unmask.harness.evaluation.evaluation import Evaluation
from unmask.harness.reporting.export import export_examples
from unmask.harness.storage.records import write_records

MODEL = LinearClassifier()
X = MODEL.sample_examples(40)[0]
PIXELS = np.rint(255 * X).astype(np.uint8)
LABELS = MODEL.compute_logits(PIXELS / 255).argmax(axis=1)


def run_evaluation(images, threat, *, quantize):
    dataset = create_dataset(images, LABELS)
    model = TargetModel(MODEL, batch_size=64, sample_images=dataset.to_float32())
    return Evaluation(model, PGD(steps=10), threat, dataset, seed=0, quantize=quantize).run(slice(0, len(X)))


def export_record(record, directory):
    write_records(directory / "results.h5", [record], row_count=len(record.arrays["index"]))
    with export_examples(directory, directory / "export").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return rows, np.stack([np.atleast_3d(Image.open(directory / "export" / row["filename"])) for row in rows])


@pytest.mark.parametrize(("norm", "levels"), [("linf", 2), ("linf", 2.7), ("l2", 12.5)])
def test_export_examples_writes_png_files_within_threat_model_with_reported_accuracy(tmp_path, norm, levels):
    record = run_evaluation(PIXELS, Threat(norm, levels / 255), quantize=True)
    rows, images = export_record(record, tmp_path)
    perturbations = images.astype(int) - PIXELS[[int(row["index"]) for row in rows]]
    order = np.inf if norm == "linf" else 2
    assert np.linalg.norm(perturbations.reshape(len(X), -1), order, axis=1).max() <= levels
    predictions = MODEL.compute_logits(images / 255).argmax(axis=1)
    assert predictions.tolist() == [int(row["adv_pred"]) for row in rows]
    accuracy = np.mean(predictions == [int(row["label"]) for row in rows])
    assert 0 < accuracy == record.compute_metrics()["robust_accuracy"] < 1


def test_export_examples_rejects_examples_off_the_grid(tmp_path):
    with pytest.raises(DataError, match="quantize=true"):
        export_record(run_evaluation(PIXELS, Threat("linf", 2.7 / 255), quantize=False), tmp_path)
    assert not (tmp_path / "export").exists()


def test_quantize_rejects_clean_images_off_the_grid():
    with pytest.raises(DataError, match="Convert the images to uint8"):
        run_evaluation(X, Threat("linf", 2 / 255), quantize=True)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_export_examples_keeps_every_channel_and_escapes_class_names(tmp_path, channel_count):
    pixels = np.random.default_rng(0).integers(256, size=(101, 3, 5, channel_count))
    record = create_record(np.ones(len(pixels)), class_names=["=1+1"])
    record.arrays["x_adv"] = (pixels / 255).astype(np.float32)
    rows, images = export_record(record, tmp_path)
    np.testing.assert_array_equal(images, pixels)
    assert rows[0]["label_name"] == "'=1+1"


def test_export_examples_rejects_five_channels(tmp_path):
    record = create_record([1])
    record.arrays["x_adv"] = np.zeros((1, 2, 2, 5), np.float32)
    with pytest.raises(DataError, match="5 channels"):
        export_record(record, tmp_path)
