import keras
import numpy as np
import pytest

from support.models import apply_stage
from unmask.core.backend.active import to_arrays, to_tensors
from unmask.core.stage import list_stages
from unmask.defenses import JpegCompression, Randomization, StochasticActivationPruning
from unmask.defenses.randomization import ResizeAndPad
from unmask.models.adapters.keras_classifier import KerasClassifier


def test_resize_and_pad_covers_every_size_and_offset():
    ramps = np.tile(np.linspace(0.2, 1, 60, dtype=np.float32)[None, :, None, None], (200, 1, 60, 1))
    sizes = set()
    offsets = set()
    for image in apply_stage(ResizeAndPad(preserve_size=False, pad_value=0.0), ramps)[..., 0]:
        rows = np.flatnonzero(image.any(axis=1))
        columns = np.flatnonzero(image.any(axis=0))
        assert image.shape == (66, 66)
        assert len(rows) == len(columns)
        np.testing.assert_allclose(image[rows, columns[0]], np.linspace(0.2, 1, len(rows)), atol=1e-4)
        sizes.add(len(rows))
        offsets.add(rows[0])
    assert sizes == set(range(60, 66))
    assert offsets == set(range(7))


def test_resize_and_pad_pads_with_gray():
    outputs = apply_stage(ResizeAndPad(preserve_size=False), np.ones((4, 30, 30, 1), np.float32))
    assert np.unique(outputs.round(4)).tolist() == [0.5, 1]


def test_apply_patterns_covers_five_sizes_at_corners_and_center():
    x = np.stack([np.full((299, 299, 1), value, np.float32) for value in (1.0, 0.9)])
    outputs = to_arrays(ResizeAndPad(preserve_size=False).apply_patterns(to_tensors(x)))[..., 0]
    np.testing.assert_allclose(outputs[:, 165, 165], np.repeat([1.0, 0.9], 21), atol=1e-5)
    boxes = set()
    for is_image in outputs[:21] > 0.7:
        rows, columns = np.nonzero(is_image)
        boxes.add((rows.min(), columns.min(), np.ptp(rows) + 1))
    assert boxes == {
        (int(vertical * (331 - size)), int(horizontal * (331 - size)), size)
        for size in (299, 307, 315, 323, 331)
        for vertical, horizontal in [(0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)]
    }


@pytest.mark.parametrize(("input_size", "expected_size"), [(None, 11), (10, 10)])
def test_randomization_preserves_size_only_for_fixed_size_model(input_size, expected_size):
    model = keras.Sequential(
        [keras.Input((input_size, input_size, 1)), keras.layers.GlobalAveragePooling2D()]
    )
    classifier = KerasClassifier(model)
    for inner in (
        classifier,
        StochasticActivationPruning().wrap(classifier),
        JpegCompression().wrap(classifier),
    ):
        stage, *_ = list_stages(Randomization().wrap(inner))
        assert apply_stage(stage, np.ones((1, 10, 10, 1), np.float32)).shape[1] == expected_size
