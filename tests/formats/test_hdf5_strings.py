"""Reading strings from the heaps of an HDF5 file, against h5py."""

import io

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import tensor_engine as te
from tensor_engine.formats import hdf5_strings
from tensor_engine.formats.hdf5 import Hdf5Tree
from tensor_engine.labels import pa
from tensor_engine.storage import File

RANDOM = np.random.default_rng(0)
TEXTS = np.array([f"é{i}" * int(count) for i, count in enumerate(RANDOM.integers(0, 9, 2500))], object)


def write(path, texts=TEXTS, userblock_size=0, libver=None, **options):
    """Two datasets are written in turns, and one of them twice, so that their strings are mixed in the heaps."""
    with h5py.File(path, "w", userblock_size=userblock_size, libver=libver) as file:
        ours, other = (file.create_dataset(name, (len(texts) + 5,), h5py.string_dtype(), **options) for name in "ab")
        ours[:700] = "old"
        for start in RANDOM.permutation(range(0, len(texts), 100)):
            ours[start : start + 100], other[start : start + 100] = texts[start : start + 100], "other"
        return ours[:].tolist(), hdf5_strings.references_start(ours)


@pytest.mark.parametrize(
    ("options", "is_direct"),
    [
        ({}, True),
        ({"libver": "latest"}, True),
        ({"texts": np.full(1200, "", object)}, True),
        ({"texts": np.array([*TEXTS[:1500], "x" * 2**21, *TEXTS[:99]], object)}, False),
        ({"compression": "gzip"}, False),
        ({"userblock_size": 512}, False),
    ],
)
def test_strings_are_those_that_h5py_reads(tmp_path, options, is_direct):
    expected, _ = write(tmp_path / "a.h5", **options)
    for span in slice(None), slice(101, 2000):
        found = Hdf5Tree(File(str(tmp_path / "a.h5"))).column("a", span)
        assert isinstance(found, pa.Array) == is_direct and found.tolist() == expected[span]


def test_damage_is_left_to_the_library(tmp_path):
    expected, start = write(tmp_path / "a.h5")
    data, rows = (tmp_path / "a.h5").read_bytes(), range(len(expected))
    references = np.frombuffer(data, hdf5_strings._REFERENCE, len(rows), start)
    row = int(references["length"].argmax())
    heap = int(references["heap"][row])
    for place in *range(start + 16 * row, start + 16 * row + 16), *range(heap, heap + 32):
        for byte in 0, 255:
            damaged = data[:place] + bytes([byte]) + data[place + 1 :]
            found = hdf5_strings.read_strings(io.BytesIO(damaged), start, rows)
            # A length of zero is a sound reference to an empty string.
            assert found is None or found.tolist() in (expected, [*expected[:row], b"", *expected[row + 1 :]])
    for length in start + 100, heap + 100:
        assert hdf5_strings.read_strings(io.BytesIO(data[:length]), start, rows) is None


def test_the_frames_of_anndata(engine, tmp_path):
    notes = pd.array(np.where(RANDOM.random(len(TEXTS)) < 0.2, None, TEXTS), "string")
    obs = pd.DataFrame({"note": notes, "kind": pd.Categorical(TEXTS)}, [f"cell{i}" for i in range(len(TEXTS))])
    with anndata.settings.override(allow_write_nullable_strings=True):
        data = anndata.AnnData(scipy.sparse.csr_matrix((len(obs), 2)), obs.copy())
        data.write_h5ad(tmp_path / "a.h5ad", convert_strings_to_categoricals=False)
    pd.testing.assert_frame_equal(te.read(tmp_path / "a.h5ad", labels=True, engine=engine).annotations["obs"], obs)
    (tmp_path / "a.h5ad").write_bytes((tmp_path / "a.h5ad").read_bytes().replace(b"cell1234", b"cell\xff234"))
    with pytest.raises(te.FormatError, match="not a column of UTF-8"):
        te.read(tmp_path / "a.h5ad", labels=True, engine=engine)
