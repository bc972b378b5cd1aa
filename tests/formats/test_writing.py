"""Round trips, and other libraries opening what is written."""

import uuid

import anndata
import binsparse
import fsspec
import numpy as np
import pandas as pd
import pytest
import pyttb
import scipy.io
import scipy.sparse
import sparse
import zarr
from binsparse.conversions import to_sparse

import tensor_engine as te
from tensor_engine.store import MemoryPart
from tests.formats.entries import assert_same_entries, random_tensor
from tests.support import assert_same, files_under

TEXT = ["t.tns", "t.sptensor", "t.mtx", "t.ttx", "t.csv", "t.tsv"]
TYPED = ["t.parquet", "t.npz", "t.h5", "t.binsparse.npz", "t.binsparse.zarr", "t.zarr", "t.h5ad"]
COMPRESSED = ["t.tns.gz", "T.MTX.BZ2", "t.csv.xz", "t.tsv.zst"]
MATRICES = ["t.mtx", "t.zarr", "t.h5ad"]


@pytest.mark.parametrize("name", TEXT + TYPED + COMPRESSED)
def test_a_round_trip_of_many_blocks(tmp_path, engine, name):
    tensor = random_tensor((700, 600), 40_000, engine=engine)
    te.write(tensor, tmp_path / name)
    back = te.read(tmp_path / name, engine=engine)
    assert (back.shape, back.dtype) == (tensor.shape, tensor.dtype)
    assert_same_entries(back, tensor)


@pytest.mark.parametrize("name", ["t.tns", "t.mtx.gz", "t.parquet", "t.npz", "t.h5", "t.zarr"])
def test_reading_on_a_cluster(tmp_path, on_cluster, name):
    te.write(tensor := random_tensor((700, 600), 30_000), tmp_path / name)
    assert_same_entries(te.read(tmp_path / name, store=tmp_path / "out", engine=on_cluster), tensor)


@pytest.mark.parametrize("name", TEXT + TYPED)
def test_extreme_numbers_survive(tmp_path, name):
    floats = [0.1, -0.0, 1e22, 5e-324, 1.7976931348623157e308, np.inf, -np.inf, np.nan, 1 / 3, 2.0**53 + 2]
    for values in floats, [1.0, 2.0], np.float32([0.1]), [2**63 - 1, -(2**63), 2**53 + 1], np.uint64([2**64 - 1, 1]):
        coords = [[1, 2**63 - 2 - i] for i in range(len(values))]
        tensor = te.from_coords(coords, values, (2, 2**63 - 1), duplicates="error")
        te.write(tensor, tmp_path / name, overwrite=True)
        back = te.read(tmp_path / name, duplicates="error")
        assert_same_entries(back, tensor)
        assert back.shape == tensor.shape and back.dtype.kind == tensor.dtype.kind
        assert_same(*(np.signbit(each.blocks().collect()[1]) for each in (back, tensor)))


@pytest.mark.parametrize("name", TEXT + TYPED)
def test_types_ranks_and_empty_tensors(tmp_path, name):
    shapes = [(5, 6)] if name in MATRICES else [(5, 6), (9,), (3, 4, 2, 5)]
    for i, dtype in enumerate(["bool", "int8", "float16", "complex64"]):
        tensor = random_tensor(shapes[i % len(shapes)], 20, dtype)
        if dtype == "complex64" and name in ("t.tns", "t.sptensor"):
            with pytest.raises(te.FormatError, match="complex"):
                te.write(tensor, tmp_path / name, overwrite=True)
            continue
        te.write(tensor, tmp_path / name, overwrite=True)
        back = te.read(tmp_path / name, shape=tensor.shape)
        assert_same_entries(back, tensor)
        assert name in TEXT or dtype == "float16" or back.dtype == dtype
    te.write(random_tensor((5, 6), 0), tmp_path / name, overwrite=True)
    back = te.read(tmp_path / name, shape=(5, 6) if name in ("t.tns", "t.csv", "t.tsv") else None)
    assert (back.shape, back.nnz) == ((5, 6), 0)


@pytest.mark.parametrize("name", TEXT + TYPED)
def test_a_fill_value_is_kept_or_refused(tmp_path, name):
    tensor = random_tensor((3, 3), 4, fill_value=np.nan)
    if name in ("t.npz", "t.h5") or "binsparse" in name:
        te.write(tensor, tmp_path / name)
        assert_same(te.read(tmp_path / name).todense(), tensor.todense())
    else:
        with pytest.raises(te.FormatError, match="fill value"):
            te.write(tensor, tmp_path / name)
        assert not files_under(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [*((name, "3 axes") for name in MATRICES), ("t.xyz", "format="), ("t.npz.gz", "Only text")],
)
def test_refusals(tmp_path, name, message):
    with pytest.raises(te.FormatError, match=message):
        te.write(random_tensor((3, 3, 3), 4), tmp_path / name)


@pytest.mark.parametrize("name", ["t.npz", "t.h5", "t.zarr"])
def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, name):
    te.write(old := random_tensor((3, 3), 4), tmp_path / name)
    before, new = files_under(tmp_path), random_tensor((4, 4), 9)
    with pytest.raises(FileExistsError):
        te.write(new, tmp_path / name)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MemoryPart, "read", lambda *_: (1 / 0 for _ in "."))
        te.write(new, tmp_path / name, overwrite=True)
    assert files_under(tmp_path) == before
    assert_same_entries(te.read(tmp_path / name), old)


def test_a_stored_tensor_is_never_replaced_by_a_file(tmp_path):
    tensor = random_tensor((3, 3), 4, store=tmp_path / "t.zarr")
    with pytest.raises(FileExistsError, match="another kind"):
        te.write(tensor, tmp_path / "t.zarr", overwrite=True)


@pytest.mark.parametrize("name", ["t.tns", "t.csv.zst", "t.parquet", "t.npz", "t.h5", "t.zarr"])
def test_urls(name):
    url, tensor = f"memory://{uuid.uuid4().hex}/{name}", random_tensor((30, 30), 200)
    te.write(tensor, url)
    with pytest.raises(FileExistsError):
        te.write(tensor, url)
    assert_same_entries(te.read(url), tensor)
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_zarr_store():
    te.write(tensor := random_tensor((3, 4, 5), 20), store := zarr.storage.MemoryStore(), format="binsparse")
    assert_same_entries(te.read(store), tensor)


def _binsparse(path):
    return to_sparse(binsparse.load_binsparse(path)).todense()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "format", "shape", "load"),
    [
        ("t.mtx", None, (9, 7), lambda path: scipy.io.mmread(path).toarray()),
        ("t.mtx.gz", None, (9, 7), lambda path: scipy.io.mmread(path).toarray()),
        *(
            ("t.npz", format, shape, lambda path: scipy.sparse.load_npz(path).toarray())
            for format in (None, "scipy")
            for shape in ((9, 7), (9, 7, 3))
        ),
        ("t.npz", None, (9, 7, 3), lambda path: sparse.load_npz(path).todense()),
        ("t.tns", "sptensor", (9, 7, 3), lambda path: pyttb.import_data(str(path)).double()),
        ("t.zarr", None, (9, 7), lambda path: anndata.read_zarr(path).X.toarray()),
        ("t.h5ad", None, (9, 7), lambda path: anndata.read_h5ad(path, backed="r").X[:].toarray()),
        *(
            (name, "binsparse", shape, _binsparse)
            for name in ("t.h5", "t.npz", "t.zarr")
            for shape in ((9, 7), (9, 7, 3))
        ),
        ("t.parquet", None, (9, 7), lambda path: _from_frame(pd.read_parquet(path))),
        ("t.csv", None, (9, 7), lambda path: _from_frame(pd.read_csv(path, float_precision="round_trip"))),
    ],
)
def test_other_libraries_open_it(tmp_path, name, format, shape, load):
    if len(shape) > 2 and "scipy" in load.__code__.co_names:
        pytest.importorskip("scipy", "1.17", reason="this scipy loads only matrices")
    te.write(tensor := random_tensor(shape, 30), tmp_path / name, format=format)
    assert_same(load(tmp_path / name), tensor.todense())


def _from_frame(frame):
    return scipy.sparse.coo_array((frame.value, (frame.dim_0, frame.dim_1)), (9, 7)).toarray()
