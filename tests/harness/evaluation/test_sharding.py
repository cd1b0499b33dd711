import numpy as np
import pytest

from unmask.data.dataset import ImageDataset
from unmask.harness.evaluation.sharding import split_into_shards


@pytest.mark.parametrize(
    ("image_count", "shape", "relative_cost", "expected_sizes"),
    [
        (1, (32, 32, 3), 1, [1]),
        (500, (28, 28, 1), 1, [500]),
        (1001, (32, 32, 3), 1, [500, 500, 1]),
        (120, (32, 32, 3), 10, [50, 50, 20]),
        (45, (224, 224, 3), 1, [20, 20, 5]),
        (9, (224, 224, 3), 100, [4, 4, 1]),
    ],
)
def test_split_into_shards_covers_every_image_once(image_count, shape, relative_cost, expected_sizes):
    index = np.arange(image_count)
    dataset = ImageDataset(np.zeros((image_count, *shape), np.uint8), np.zeros(image_count, np.int32), index)
    shards = [index[shard_slice] for shard_slice in split_into_shards(dataset, relative_cost)]
    assert [len(shard) for shard in shards] == expected_sizes
    np.testing.assert_array_equal(np.concatenate(shards), index)
