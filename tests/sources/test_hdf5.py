"""Every layout that h5py opens by a path: links, virtual datasets and external storage."""

import io
import os

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

import tensor_engine as te
from tests.sources.stores import SQUARE, hdf5_layouts
from tests.support import assert_same

POINTS = np.argwhere(np.ones_like(SQUARE))


@pytest.fixture
def folder(tmp_path):
    hdf5_layouts(tmp_path)
    return tmp_path


def gathered(source, **options):
    return te.gather(source, POINTS, **options).collect().reshape(SQUARE.shape)


@pytest.mark.parametrize("key", ["counts", "layers/soft", "layers/chained", "linked/csc", "parts"])
def test_a_linked_matrix_is_not_taken_for_its_namesake(folder, key):
    assert_same(te.read(folder / "main.h5ad", key=key).todense(), SQUARE)


@pytest.mark.parametrize("name", ["virtual", "nested", "within", "raw", "linked/dense", "relative/soft"])
def test_dense_layouts(folder, on_cluster, name):
    path = folder / "main.h5ad"
    assert_same(te.read(path, key=name).todense(), SQUARE)
    assert_same(gathered(path / name), SQUARE)
    with h5py.File(path) as file:
        assert_same(file[name][:], SQUARE)
        assert_same(gathered(file[name], engine=on_cluster), SQUARE)


@pytest.mark.parametrize(
    ("name", "gone"),
    [("layers/counts", "sub/other.h5"), ("virtual", "row1.h5"), ("nested", "row2.h5"), ("raw", "raw.bin")],
)
def test_a_missing_file_is_never_fill(folder, name, gone):
    os.remove(folder / gone)
    for read in (lambda path: te.read(path, key=name), lambda path: te.open_dense(path / name)):
        with pytest.raises(te.FormatError, match=f"{gone}.*missing"):
            read(folder / "main.h5ad")
    assert_same(te.read(folder / "main.h5ad").todense(), SQUARE.T)


def test_other_ways_to_lose_a_source(folder):
    with h5py.File(folder / "main.h5ad") as file:
        stream = te.gather(file["virtual"], POINTS)
        h5py.File(folder / "row0.h5", "w").close()
        with pytest.raises(te.FormatError, match="row in row0.h5 is missing"):
            te.open_dense(file["virtual"])
        os.remove(folder / "row0.h5")
        with pytest.raises(OSError, match="row0.h5 was removed"):
            stream.collect()
        os.truncate(folder / "raw.bin", 40)
        with pytest.raises(te.FormatError, match="cut short"):
            te.open_dense(file["raw"])


def test_links_that_lead_nowhere(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update({"a": h5py.SoftLink("/b"), "b": h5py.SoftLink("/a"), "g/c": h5py.SoftLink("/d"), "g/e": [1]})
    for name, message in ("a", "circle"), ("g/c", "/d, which is missing"), ("g", "/d, which is missing"):
        with pytest.raises(te.FormatError, match=message):
            te.open_dense(path / name)
    with pytest.raises(FileNotFoundError):
        te.open_dense(path / "g/f")


def test_files_that_have_no_path(folder, on_cluster):
    with h5py.File(io.BytesIO((folder / "main.h5ad").read_bytes())) as file:
        assert_same(gathered(file["within"], engine=on_cluster), SQUARE)
        assert_same(te.asarray(file["within"], engine=on_cluster).todense(), SQUARE)
        with pytest.raises(te.FormatError, match="other files"):
            te.open_dense(file["virtual"])


def test_a_user_block_and_cells_that_are_arrays(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=1024) as file:
        file["a"] = SQUARE
        file.create_dataset("b", (3,), np.dtype(("f4", (3,))))
    assert_same(gathered(tmp_path / "a.mat/a"), SQUARE)
    with pytest.raises(te.FormatError, match="cells that are arrays"):
        te.open_dense(tmp_path / "a.mat/b")


@pytest.mark.parametrize(
    ("encoding", "shape"),
    [
        (np.array(["csc_matrix"], h5py.string_dtype()), np.array([2.0, 3.0])),
        (np.array([b"csc_matrix"], "S11"), np.array([[2, 3]], "i4")),
        (np.bytes_("csc_matrix"), np.array([2, 3], ">u8")),
    ],
)
def test_attributes_as_r_and_julia_write_them(tmp_path, encoding, shape):
    matrix = scipy.sparse.csc_array(SQUARE[:2])
    with h5py.File(tmp_path / "r.h5ad", "w") as file:
        file.update({"X/data": matrix.data, "X/indices": matrix.indices, "X/indptr": matrix.indptr})
        file["X"].attrs.update({"encoding-type": encoding, "shape": shape})
    assert_same(te.read(tmp_path / "r.h5ad").todense(), SQUARE[:2])
    with h5py.File(tmp_path / "r.h5ad", "r+") as file:
        file["X"].attrs["shape"] = [2.5, 3]
    with pytest.raises(te.FormatError, match="shape"):
        te.read(tmp_path / "r.h5ad")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, np.asarray])
def test_the_matrices_that_anndata_leaves_in_their_files(tmp_path, engine, on_cluster, monkeypatch, make):
    data = anndata.AnnData(make(SQUARE[:2]))
    data.write_h5ad(tmp_path / "a.h5ad")
    data.write_zarr(tmp_path / "a.zarr")
    backed, group = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r"), zarr.open(tmp_path / "a.zarr")["X"]
    matrices = [backed.X, anndata.experimental.read_elem_lazy(group)]
    if make is not np.asarray:
        matrices.append(anndata.io.sparse_dataset(group))
        monkeypatch.setattr(type(backed.X), "to_memory", lambda self: pytest.fail("It was loaded."))
    for matrix in matrices:
        assert_same(te.asarray(matrix, engine=engine).todense(), SQUARE[:2])
    assert_same(te.asarray(backed.X, engine=on_cluster).todense(), SQUARE[:2])


def test_a_backed_matrix_needs_no_room_for_its_files_chunk_cache(tmp_path, engine):
    matrix = scipy.sparse.csr_matrix(np.ones((1200, 1000)))
    with h5py.File(tmp_path / "a.h5ad", "w", rdcc_nbytes=2**26) as file:
        anndata.io.write_elem(file, "X", matrix)
        assert te.asarray(anndata.io.sparse_dataset(file["X"]), engine=engine).nnz == matrix.nnz
