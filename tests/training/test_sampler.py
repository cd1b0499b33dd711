import numpy as np

from unmask.core.backend.active import to_arrays
from unmask.data.dataset import ImageDataset
from unmask.training.sampler import BatchSampler, DeviceSampler


def test_batch_sampler_visits_each_image_once_per_epoch_in_a_new_order(digits):
    sampler = BatchSampler(dataset=digits, batch_size=5, seed=0, flip=False)
    first, second = np.concatenate([sampler.get_indices(step) for step in range(8)]).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_batch_sampler_flips_each_image_in_alternate_epochs():
    pixels = np.zeros((1, 8, 8, 1), np.uint8)
    pixels[:, :, 4:] = 255
    sampler = BatchSampler(dataset=ImageDataset(pixels, np.zeros(1)), batch_size=1, seed=0, flip=True)
    left_edges = [sampler.get_augmented_batch(step)[0][0, 0, 0, 0] for step in range(4)]
    assert left_edges == [0, 1, 0, 1]


def test_device_sampler_returns_the_batches_of_the_host_sampler(cifar):
    sampler = BatchSampler(dataset=cifar, batch_size=8, seed=0, flip=True)
    device_sampler = DeviceSampler(sampler)
    for step in (0, 3):
        x, labels = to_arrays(device_sampler.get_batch(step))
        expected_x, expected_labels = sampler.get_augmented_batch(step)
        np.testing.assert_allclose(x, expected_x, atol=1e-7)
        np.testing.assert_array_equal(labels, expected_labels)
