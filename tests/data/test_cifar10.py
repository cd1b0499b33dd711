import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from unmask.core.errors import DataError
from unmask.data.array_pickle import load_array_dictionary
from unmask.data.cifar10 import read_cifar10


def pickle_string(content):
    return pickle.BINSTRING + struct.pack("<i", len(content)) + content


def pickle_as_python2(planes, labels):
    """Return the opcodes with which Python 2 pickles a batch. Python 3 cannot write its strings."""
    shape = b"".join(pickle.BININT + struct.pack("<i", side) for side in planes.shape) + pickle.TUPLE2
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    empty_array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array = empty_array + b"(K\x01" + shape + dtype + b"\x89" + pickle_string(planes.tobytes()) + b"tb"
    label_list = b"](" + b"".join(pickle.BININT1 + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + pickle_string(b"data") + array + pickle_string(b"labels") + label_list + b"u."


def write_test_batch(data_dir, content):
    (data_dir / "cifar-10-batches-py").mkdir()
    (data_dir / "cifar-10-batches-py" / "test_batch").write_bytes(content)


def test_read_cifar10_reads_the_python_version(tmp_path, cifar):
    planes = np.tile(cifar.pixels.transpose(0, 3, 1, 2).reshape(20, -1), (500, 1))
    write_test_batch(tmp_path, pickle_as_python2(planes, cifar.labels.tolist() * 500))
    assert read_cifar10(tmp_path, "test")[-20:].compute_sha256() == cifar.compute_sha256()
    assert read_cifar10(tmp_path, "train") is None


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("order", ["C", "F"])
def test_load_array_dictionary_matches_pickle(protocol, order):
    array = np.arange(256, dtype=np.uint8).reshape(8, 32).copy(order)
    values = load_array_dictionary(pickle.dumps({b"data": array, "labels": [3, 1]}, protocol))
    np.testing.assert_array_equal(values["data"], array)
    assert values["labels"] == [3, 1]


def test_read_cifar10_calls_no_function_that_a_pickle_names(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    write_test_batch(tmp_path, pickle.dumps({"data": DirectoryCreator()}))
    with pytest.raises(DataError, match="may contain only arrays"):
        read_cifar10(tmp_path, "test")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "content",
    [b"", b"text", pickle.dumps([1]), pickle.dumps({}), pickle.dumps({"data": np.array([{}], object)})],
    ids=["empty", "text", "list", "no_data", "objects"],
)
def test_read_cifar10_rejects_other_pickles(tmp_path, content):
    write_test_batch(tmp_path, content)
    with pytest.raises(DataError, match="test_batch is truncated or corrupt"):
        read_cifar10(tmp_path, "test")


def test_read_cifar10_names_a_truncated_archive(cli, cifar_archive):
    cli.data.mkdir()
    path = cli.data / "cifar-10-binary.tar.gz"
    path.write_bytes(cifar_archive[:100_000])
    assert f"{path} is truncated" in cli.expect_error("attack=none")


def test_read_cifar10_distinguishes_missing_permission_from_corruption(tmp_path, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Permission denied")

    write_test_batch(tmp_path, b"")
    # File modes do not restrict the root user.
    monkeypatch.setattr(Path, "read_bytes", deny_access)
    with pytest.raises(DataError, match=r"Permission denied.*chmod"):
        read_cifar10(tmp_path, "test")
