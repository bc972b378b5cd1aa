"""Making keys straight from compressed rows, against making them from coordinates."""

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.ingest import compressed_matrix, encode
from tensor_engine.ingest.readers import Keyed
from tensor_engine.ingest.vectors import Chunked
from tensor_engine.model import KeySpace
from tensor_engine.sources import as_source
from tests.support import entries_of


def reader_of(shape, *arrays):
    return compressed_matrix(shape, False, *(Chunked(as_source(np.asarray(array))) for array in arrays))


def batches_of(reader, length, batch):
    return [columns for partition in reader.partitions(length) for columns in partition.read(batch)]


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, "u1"), (100, "i2"), (2**24, "i4"), (2**24 + 1, ">u4"), (2**56, "i8"), (2**56, "u8")]
)
@pytest.mark.parametrize(("length", "batch"), [(10**6, 10**6), (10**6, 1), (37, 3), (100, 64)])
def test_keys_match_those_of_coordinates(width, dtype, length, batch):
    """Indices repeat and come in any order, and there are more empty rows in a row than a batch has entries."""
    random, space = np.random.default_rng(batch), KeySpace((256, width))
    lengths = random.integers(0, 12, 256) * (random.random(256) < 0.5)
    lengths[:5], lengths[100:180], lengths[-1] = 0, 0, 70
    indices = np.append(random.integers(0, width, lengths.sum() - 1), width - 1).astype(dtype)
    pointers, values = np.append(0, lengths.cumsum()).astype("u8" if dtype == "u8" else "i4"), np.arange(len(indices))
    reader = reader_of(space.shape, pointers, indices, values)
    found = batches_of(reader.for_keys(space), length, batch)
    assert all(isinstance(each, Keyed) and each[0].dtype == space.dtype and len(each[0]) <= batch for each in found)
    keys = np.concatenate([each[0] for each in found]).tolist()
    assert keys == [key for each in batches_of(reader, length, batch) for key in encode(space, each[:2], str).tolist()]
    assert keys == [int(row) * width + int(i) for row, i in zip(np.arange(256).repeat(lengths), indices, strict=True)]
    assert np.array_equal(np.concatenate([each[1] for each in found]), values)


def read(tmp_path, engine, pointers, indices, **options):
    arrays = {"indptr": pointers, "indices": indices, "data": np.arange(1, len(indices) + 1)}
    np.savez(path := tmp_path / "t.npz", format="csr", shape=(len(pointers) - 1, 5), **arrays)
    return te.read(path, engine=engine, **options)


@pytest.mark.parametrize(("wrong", "dtype"), [(5, "i4"), (-1, "i4"), (2**32, "i8"), (2**64 - 1, "u8")])
def test_an_index_out_of_range_is_named(tmp_path, tiny, wrong, dtype):
    indices = np.tile(np.arange(5, dtype=dtype), 200)
    indices[777] = wrong
    with pytest.raises(te.CoordinateError, match=f"Row 777 of .*axis 1 is {wrong}, outside an axis of size 5"):
        read(tmp_path, tiny, np.arange(0, 1001, 5), indices)


@pytest.mark.parametrize("pointers", [[1, 2, 4], [0, 2, 3], [0, 2, 9], [0, 9, 4], [0, -3, 4], [0, 3, 1, 4], [4, 4, 0]])
def test_pointers_that_do_not_rise_are_refused(tmp_path, engine, pointers):
    with pytest.raises(te.FormatError, match="does not rise from 0 to the 4 indices"):
        read(tmp_path, engine, pointers, [0, 1, 2, 3])


def test_another_shape_changes_the_keys_and_their_limits(tmp_path, engine):
    for shape in (2, 4), (3, 5), (9, 9), (2**62, 2**62):
        found = read(tmp_path, engine, [0, 1, 3, 3], [3, 0, 2], shape=shape)
        assert entries_of(found) == {(0, 3): 1, (1, 0): 2, (1, 2): 3}
    for shape, axis in ((1, 5), 0), ((3, 3), 1):
        with pytest.raises(te.CoordinateError, match=f"on axis {axis} is"):
            read(tmp_path, engine, [0, 1, 3, 3], [3, 0, 2], shape=shape)
