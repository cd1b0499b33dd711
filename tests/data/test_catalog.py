import struct

import numpy as np
import pytest

from unmask.core.errors import ConfigError, DataError
from unmask.data.catalog import DatasetLoader
from unmask.data.cifar10 import read_cifar10
from unmask.data.mnist import read_mnist


@pytest.fixture
def sorted_loader(tmp_path):
    np.savez(tmp_path / "set.npz", x=np.zeros((100, 2, 2, 1)), y=np.arange(100) // 50)
    return DatasetLoader({"name": "npz", "path": tmp_path / "set.npz"}, tmp_path, download=False)


def test_select_shuffles_a_dataset_that_is_sorted_by_class(sorted_loader):
    images = sorted_loader.select(n=20, default_n=1000, seed=0).images
    assert set(images.labels) == {0, 1}
    np.testing.assert_array_equal(images.labels, images.index // 50)


def test_select_limits_the_default_count_but_rejects_a_requested_count(sorted_loader):
    assert len(sorted_loader.select(n=None, default_n=1000, seed=0).images) == 100
    with pytest.raises(ConfigError, match="n=101, but dataset=npz has 100 images"):
        sorted_loader.select(n=101, default_n=1000, seed=0)


def test_select_falls_back_to_the_builtin_samples_only_if_they_suffice(tmp_path):
    loader = DatasetLoader({"name": "mnist", "url": "unused", "sha256": "unused"}, tmp_path, download=False)
    images, warnings, is_fallback = loader.select(n=None, default_n=500, seed=0)
    assert len(images) == 20
    assert is_fallback
    assert images.class_names[7] == "7"
    assert "20 sample images" in warnings[0]
    with pytest.raises(DataError, match="n=21 needs the mnist test set"):
        loader.select(n=21, default_n=500, seed=0)


def test_select_reads_mnist_where_torchvision_stores_it(tmp_path, digits):
    directory = tmp_path / "MNIST" / "raw"
    directory.mkdir(parents=True)
    images = struct.pack(">4I", 2051, 10_000, 28, 28) + digits.pixels.tobytes() * 500
    labels = struct.pack(">2I", 2049, 10_000) + digits.labels.astype(np.uint8).tobytes() * 500
    (directory / "t10k-images-idx3-ubyte").write_bytes(images)
    (directory / "t10k-labels-idx1-ubyte").write_bytes(labels)
    subset = DatasetLoader({"name": "mnist"}, tmp_path, download=False).select(n=40, default_n=500, seed=0)
    assert not subset.is_fallback
    assert subset.images[20:].compute_sha256() == digits.compute_sha256()


def test_official_files_start_with_the_builtin_samples(real_data, cifar, digits):
    assert read_cifar10(real_data, "test")[:20].compute_sha256() == cifar.compute_sha256()
    assert read_mnist(real_data, "test")[:20].compute_sha256() == digits.compute_sha256()
