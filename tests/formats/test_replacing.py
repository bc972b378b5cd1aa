"""Warnings of what a write loses, or makes of a name."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr

import tensor_engine as te
from tests.dense.stores import SQUARE
from tests.formats.entries import random_tensor
from tests.formats.test_writing import COMPRESSED, MATRICES, TEXT, TYPED
from tests.support import assert_same, files_under

pytestmark = pytest.mark.filterwarnings("error:Replacing", "error:.*written as AnnData", "ignore:Writing zarr v2")

MATRIX = scipy.sparse.csr_matrix(SQUARE)
FRAME = pd.DataFrame({"user": [0], "item": [2], "rating": [5], "time": [17]})


def annotated(path):
    obs = pd.DataFrame({"kind": [1, 2, 3]}, list("abc"))
    data = anndata.AnnData(MATRIX, obs, layers={"counts": MATRIX}, obsm={"pca": SQUARE}, uns={"seed": 1})
    data.write_h5ad(path) if path.suffix == ".h5ad" else data.write_zarr(path)


def with_group(path):
    te.write(te.asarray(SQUARE), path)
    with h5py.File(path, "r+") as file:
        file["notes/lab"], file["lost"], file.attrs["author"] = [1], h5py.SoftLink("/nowhere"), "someone"


def with_member(path):
    scipy.sparse.save_npz(path, MATRIX)
    np.savez(path, **dict(np.load(path)), genes=list("abc"))


ANNOTATIONS = "layers/counts, obs_names, obs/kind, obsm/pca, uns/seed"
FULLER = {
    "a.h5ad": (annotated, ANNOTATIONS),
    "a.anndata.zarr": (annotated, ANNOTATIONS),
    "subset.h5ad": (lambda path: anndata.AnnData(MATRIX)[:, [0, 2]].write_h5ad(path), "var_names"),
    "a.h5": (with_group, "lost, notes/lab, the attribute author"),
    "a.npz": (with_member, "genes"),
    "a.parquet": (FRAME.to_parquet, r"1 of its 4 columns \(user, item, rating, time\)"),
    "indexed.parquet": (FRAME.set_index("user").to_parquet, "1 of its 4 columns .*user.*"),
    "a.csv.gz": (lambda path: FRAME.to_csv(path, index=False, sep=";"), r"1 of its 4 columns .*time\)"),
    "a.tsv": (lambda path: path.write_text("dim_0\tvalue\tnote\n"), "the column note"),
    "a.mtx": (lambda path: scipy.io.mmwrite(path, MATRIX, comment="from the lab"), "the comment 'from the lab'"),
}


@pytest.mark.parametrize("name", FULLER)
def test_what_else_a_file_holds_is_named_before_it_is_replaced(tmp_path, name):
    (make, lost), path, tensor = FULLER[name], tmp_path / name, te.asarray(2 * SQUARE)
    make(path)
    before = {file: file.read_bytes() for file in files_under(tmp_path)}
    with pytest.raises(UserWarning, match=f"{name} loses what it holds besides: {lost}\\. "):
        te.write(tensor, path, overwrite=True)
    assert {file: file.read_bytes() for file in files_under(tmp_path)} == before
    with pytest.warns(UserWarning, match=lost):
        te.write(tensor, path, overwrite=True)
    assert_same(te.read(path).todense(), 2 * SQUARE)


@pytest.mark.parametrize("name", TEXT + TYPED + COMPRESSED)
def test_our_own_files_are_replaced_quietly(tmp_path, name):
    options = {"overwrite": True, "format": "anndata" if name == "t.zarr" else None}
    is_matrix = name in MATRICES or "MTX" in name
    te.write(random_tensor((3000, 4) if is_matrix else (3, 4, 5, 6), 9), tmp_path / name, **options)
    te.write(te.asarray(SQUARE), tmp_path / name, **options)
    assert_same(te.read(tmp_path / name).todense(), SQUARE)


def test_files_that_hold_only_a_matrix_or_nothing_readable(tmp_path):
    anndata.AnnData(MATRIX).write_h5ad(tmp_path / "a.h5ad")
    scipy.sparse.save_npz(tmp_path / "a.npz", MATRIX)
    scipy.io.mmwrite(tmp_path / "a.mtx", MATRIX)
    FRAME.drop(columns="time").to_parquet(tmp_path / "a.parquet")
    (tmp_path / "broken.h5").write_bytes(b"\x89HDF")
    for path in files_under(tmp_path):
        te.write(te.asarray(SQUARE), path, overwrite=True)
        assert_same(te.read(path).todense(), SQUARE)


def test_plain_zarr_is_announced_as_anndata_with_advice_that_works(tmp_path):
    tensor = random_tensor((700, 600), 40_000)
    with pytest.warns(UserWarning, match="as AnnData.*format=.*dense") as caught:
        te.write(tensor, tmp_path / "grid.zarr")
    assert caught[0].filename == __file__
    assert_same(anndata.read_zarr(tmp_path / "grid.zarr").X.toarray(), tensor.todense())
    eval(str(caught[0].message).rpartition(" use ")[2].rstrip("."), {"tensor": tensor, "path": tmp_path / "dense.zarr"})
    assert_same(zarr.open(tmp_path / "dense.zarr")[:], tensor.todense())
