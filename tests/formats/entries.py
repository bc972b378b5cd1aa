"""Entries and files for the tests of the formats."""

import bz2
import gzip
import lzma

import numpy as np
import pyarrow as pa

import tensor_engine as te
from tests.support import assert_same, entries_of, random_points

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def described(tensor):
    return tensor.shape, tensor.dtype.name, entries_of(tensor)


def random_tensor(shape, count, dtype="float64", seed=0, **options):
    random = np.random.default_rng(seed)
    values = random.integers(1, 100, count) if np.dtype(dtype).kind in "biu" else random.normal(size=count)
    values = values + 1j * values[::-1] if np.dtype(dtype).kind == "c" else values
    return te.from_coords(random_points(seed, shape, count), values.astype(dtype), shape, duplicates="last", **options)


def assert_same_entries(actual, expected):
    """Whatever their types."""
    (coords, values), (expected_coords, expected_values) = actual.blocks().collect(), expected.blocks().collect()
    assert_same(coords, expected_coords)
    np.testing.assert_array_equal(values, expected_values)
