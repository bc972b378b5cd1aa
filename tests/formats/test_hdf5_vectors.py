"""Reading vectors straight from an HDF5 file, against h5py."""

import os
import pickle

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse

import tensor_engine as te
from tensor_engine.formats import hdf5_vectors
from tensor_engine.formats.hdf5 import Hdf5Tree
from tensor_engine.storage import File

NUMBERS = np.random.default_rng(0).integers(0, 100, 1003)


def write(path, dtype="<i4", starts=range(0, 1003, 100), file_options=None, **options):
    """Two datasets are written in turns, so that their chunks are mixed in the file."""
    with h5py.File(path, "w", rdcc_nbytes=0, **(file_options or {})) as file:
        ours, other = (file.create_dataset(name, NUMBERS.shape, dtype, fillvalue=7, **options) for name in "ab")
        for start in starts:
            span = slice(start, start + 100)
            ours[span], other[span] = NUMBERS[span], 1
        return ours[:]


def twelve_bits():
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    kind.set_offset(4)
    return h5py.Datatype(kind)


@pytest.mark.parametrize(
    ("options", "is_raw"),
    [
        ({}, True),
        ({"dtype": ">f8"}, True),
        ({"dtype": "<f2", "chunks": (1003,)}, True),
        ({"dtype": "u1", "chunks": (4,)}, True),
        ({"chunks": (30,), "starts": range(1000, -1, -100)}, True),
        ({"chunks": (2000,), "maxshape": (None,)}, True),
        ({"chunks": (30,), "file_options": {"libver": "latest"}}, True),
        ({"chunks": (30,), "maxshape": (None,), "file_options": {"libver": "latest"}}, True),
        ({"chunks": (3,)}, False),
        ({"chunks": (30,), "starts": [0, 900, 1000]}, False),
        ({"chunks": (30,), "starts": [0]}, False),
        ({"starts": []}, False),
        ({"compression": "gzip"}, False),
        ({"shuffle": True}, False),
        ({"fletcher32": True}, False),
        ({"dtype": twelve_bits()}, False),
        ({"dtype": "?"}, False),
        ({"file_options": {"userblock_size": 512}}, False),
    ],
)
def test_any_range_matches_h5py(tmp_path, monkeypatch, options, is_raw):
    monkeypatch.setattr(hdf5_vectors, "_MAX_CHUNKS", 300)
    expected, random = write(tmp_path / "t.h5", **options), np.random.default_rng(1)
    vector = pickle.loads(pickle.dumps(Hdf5Tree(File(str(tmp_path / "t.h5"))).vector("a")))
    assert isinstance(vector, hdf5_vectors.RawVector) == is_raw
    assert vector.length == len(expected) and vector.dtype == expected.dtype.newbyteorder("=")
    for start, stop in [(0, 1003), (1002, 1003), (5, 5), *np.sort(random.integers(0, 1004, (8, 2))).tolist()]:
        batches = list(vector.read(start, stop, batch := int(random.integers(1, 400))))
        assert all(len(each) <= batch and each.dtype == vector.dtype for each in batches)
        assert np.array_equal(np.concatenate([[], *batches]), expected[start:stop])


def test_values_in_other_places_are_left_to_the_library(tmp_path):
    write(tmp_path / "source.h5")
    with h5py.File(tmp_path / "t.h5", "w") as file:
        layout = h5py.VirtualLayout(NUMBERS.shape, "i4")
        layout[:] = h5py.VirtualSource(tmp_path / "source.h5", "a", NUMBERS.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", data=NUMBERS, external=str(tmp_path / "raw"))
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=NUMBERS, dcpl=settings)
        file["linked"] = h5py.ExternalLink("source.h5", "a")
    for name in "virtual", "external", "compact", "linked":
        vector = Hdf5Tree(File(str(tmp_path / "t.h5"))).vector(name)
        assert isinstance(vector, hdf5_vectors.RawVector) == (name == "linked")
        assert np.array_equal(np.concatenate(list(vector.read(0, 1003, 500))), NUMBERS)


def test_a_file_that_is_open_for_writing_is_left_to_the_library(tmp_path):
    write(tmp_path / "t.h5", chunks=(30,))
    with h5py.File(tmp_path / "t.h5", "r+") as file:
        (dataset := file["a"])[5] = -1
        assert Hdf5Tree(File(str(tmp_path / "t.h5"))).vector("a").item(5) == dataset[5]


def test_a_file_that_is_cut_off_later_raises(tmp_path):
    write(path := tmp_path / "t.h5")
    vector = Hdf5Tree(File(str(path))).vector("b")
    os.truncate(path, path.stat().st_size - 10)
    with pytest.raises(te.FormatError, match="t.h5/b is cut off"):
        list(vector.read(0, 1003, 500))


@pytest.mark.parametrize("budget", ["tiny", "engine"])
def test_files_with_other_genes_are_joined_as_by_anndata(request, tmp_path, budget):
    engine, random, parts = request.getfixturevalue(budget), np.random.default_rng(0), []
    for number, rows in enumerate([40, 1, 300, 25]):
        dense = random.integers(1, 9, (rows, 50)) * (random.random((rows, 50)) < random.random((rows, 1)) - 0.2)
        parts.append(part := anndata.AnnData(scipy.sparse.csr_matrix(dense.astype("f4"))))
        part.obs_names = [f"{number}-{row}" for row in range(rows)]
        part.var_names = [f"gene{gene}" for gene in random.permutation(60)[:50]]
        part.write_h5ad(tmp_path / f"{number}.h5ad", compression="gzip" if number == 3 else None)
    tensors = [te.read(tmp_path / f"{number}.h5ad", labels=True, engine=engine) for number in range(4)]
    te.write(te.concatenate(tensors, "obs", join="outer"), tmp_path / "all.h5ad")
    found, expected = anndata.read_h5ad(tmp_path / "all.h5ad"), anndata.concat(parts, join="outer")
    assert found.X.has_canonical_format and found.shape == expected.shape
    assert np.array_equal(found.X.toarray(), expected[found.obs_names, found.var_names].X.toarray())
