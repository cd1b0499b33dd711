import tracemalloc

import numpy as np
import pytest
from PIL import Image

from unmask.core.errors import DataError
from unmask.data.arrays import create_dataset
from unmask.data.streams import create_dataset_from_batches

X = np.random.default_rng(0).integers(256, size=(10, 6, 6, 3), dtype=np.uint8)
Y = np.arange(10) % 4
SOURCES = {
    "batches": lambda: ((X[start : start + 3], Y[start : start + 3]) for start in range(0, 10, 3)),
    "single_images": lambda: zip(X, Y, strict=True),
    "channels_first": lambda: zip(X.transpose(0, 3, 1, 2), Y.tolist(), strict=True),
    "one_hot": lambda: zip(X, np.eye(6)[Y], strict=True),
    "pillow_dictionaries": lambda: [
        {"image": Image.fromarray(x), "label": y} for x, y in zip(X, Y, strict=True)
    ],
    "sample_weights": lambda: [(X, Y, np.ones(10))],
}


@pytest.mark.parametrize("name", SOURCES)
def test_create_dataset_from_batches_equals_the_arrays(name):
    dataset = create_dataset_from_batches(SOURCES[name]())
    np.testing.assert_array_equal(dataset.to_array(), X)
    np.testing.assert_array_equal(dataset.labels, Y)
    np.testing.assert_array_equal(dataset[2:][np.array([5, 0])].to_array(), X[[7, 2]])
    assert dataset.compute_sha256() == create_dataset(X, Y).compute_sha256()


@pytest.mark.parametrize("batch_size", [1, 3, 6])
def test_create_dataset_from_batches_reads_grayscale_batches(batch_size):
    batches = [(X[i : i + batch_size, :, :, 0], Y[i : i + batch_size]) for i in range(0, 10, batch_size)]
    np.testing.assert_array_equal(create_dataset_from_batches(batches).to_array(), X[..., :1])


def test_create_dataset_from_batches_scales_binary_values_only_if_all_batches_are_binary():
    dark = X % 2
    np.testing.assert_array_equal(create_dataset_from_batches([(dark, Y)] * 2).to_float32()[10:], dark)
    np.testing.assert_allclose(create_dataset_from_batches([(dark, Y), (X, Y)]).to_float32()[:10], dark / 255)


def test_create_dataset_from_batches_stops_at_max_count():
    batches = SOURCES["batches"]()
    np.testing.assert_array_equal(create_dataset_from_batches(batches, max_count=5).to_array(), X[:5])
    assert len(list(batches)) == 2


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ([], "no images"),
        ("images/", "type str"),
        (3, "type int"),
        (X, "without labels"),
        ([{"photo": X, "label": Y}], "has the keys"),
        ([(X, Y), (X[:, :5], Y)], "Image 10 .* one dtype and size"),
        ([(X, Y), (X / 255, Y)], "Image 10 is float32"),
        ([(X / 255, Y), (X / 255 - 0.5, Y)], "Item 1 .* normalized"),
        ([([X[0], X[1, :5]], [0, 1])], "one shape"),
    ],
)
def test_create_dataset_from_batches_names_the_invalid_input(source, expected_message):
    with pytest.raises(DataError, match=expected_message):
        create_dataset_from_batches(source)


def test_create_dataset_from_batches_holds_one_batch_in_memory():
    batch = np.full((100, 32, 32, 3), 0.5, np.float32)
    tracemalloc.start()
    dataset = create_dataset_from_batches((batch.copy(), np.zeros(100)) for _ in range(50))
    dataset.compute_sha256()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(dataset) == 5000
    assert peak_bytes < 10 * batch.nbytes


def test_create_dataset_from_batches_reads_pytorch_datasets_and_loaders():
    torch = pytest.importorskip("torch")

    class CyclicDataset(torch.utils.data.Dataset):
        classes = ("a", "b", "c", "d")

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return torch.tensor(X[index % len(X)]).permute(2, 0, 1) / 255, int(Y[index % len(X)])

    for source in (CyclicDataset(), torch.utils.data.DataLoader(CyclicDataset(), batch_size=3)):
        dataset = create_dataset_from_batches(source)
        np.testing.assert_allclose(dataset.to_float32(), X / 255, atol=1e-7)
        np.testing.assert_array_equal(dataset.labels, Y)
        assert dataset[:2].class_names == ("a", "b", "c", "d")


def test_create_dataset_accepts_pytorch_tensors_with_gradients_or_bfloat16():
    torch = pytest.importorskip("torch")
    expected = X // 16 / 16
    tensor = torch.tensor(expected, requires_grad=True)
    for images in (tensor, tensor.bfloat16(), list(tensor)):
        np.testing.assert_array_equal(create_dataset(images, torch.tensor(Y)).to_float32(), expected)


def test_create_dataset_from_batches_reads_tensorflow_datasets():
    tf = pytest.importorskip("tensorflow")
    expected = X // 16 / 16
    source = tf.data.Dataset.from_tensor_slices((tf.cast(expected, tf.bfloat16), Y))
    for variant in (source, source.batch(4)):
        np.testing.assert_array_equal(create_dataset_from_batches(variant).to_float32(), expected)
    with pytest.raises(DataError, match="infinite"):
        create_dataset_from_batches(source.repeat())
