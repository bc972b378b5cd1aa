"""A write never loses what else a file holds, and says what it makes of a name."""

import shutil

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr

import tensor_engine as te
from tests.formats.entries import random_tensor
from tests.formats.test_writing import COMPRESSED, MATRICES, TEXT, TYPED
from tests.sources.stores import SQUARE
from tests.support import assert_same, files_under

pytestmark = pytest.mark.filterwarnings("error:.*written as AnnData", "ignore:Writing zarr v2")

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
def test_a_file_that_holds_more_is_not_replaced(tmp_path, name):
    (make, lost), path, tensor = FULLER[name], tmp_path / name, te.asarray(2 * SQUARE)
    make(path)
    before = {file: file.read_bytes() for file in files_under(tmp_path)}
    with pytest.raises(
        FileExistsError, match=f"{name} would lose what else it holds: {lost}\\. .*remove the file first"
    ):
        te.write(tensor, path, overwrite=True)
    assert {file: file.read_bytes() for file in files_under(tmp_path)} == before
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    te.write(tensor, path, overwrite=True)
    assert_same(te.read(path).todense(), 2 * SQUARE)


def with_layers(path, **more):
    obs = pd.DataFrame({"kind": [1, 2, 3]}, list("abc"))
    data = anndata.AnnData(MATRIX, obs, **{"layers": dict.fromkeys("abcde", MATRIX), "obsm": {"pca": SQUARE}} | more)
    data.write_h5ad(path) if str(path).endswith(".h5ad") else data.write_zarr(path)


@pytest.mark.parametrize("name", ["a.h5ad", "a.anndata.zarr"])
def test_a_file_is_rewritten_in_place_as_the_error_advises(tmp_path, name):
    with_layers(path := tmp_path / name)
    with pytest.raises(FileExistsError, match="layers/e.*labels=True and give the file as carry="):
        te.write(te.read(path), path, overwrite=True)
    for _ in range(2):
        te.write(te.read(path, labels=True)[::-1] * 2, path, overwrite=True, carry=path)
    data = anndata.read_h5ad(path) if name == "a.h5ad" else anndata.read_zarr(path)
    assert_same(data.X.toarray(), 4 * SQUARE)
    assert_same(data.layers["e"].toarray(), SQUARE)
    assert data.obs.kind.tolist() == [1, 2, 3] and list(data.obsm) == ["pca"]


@pytest.mark.parametrize(
    ("more", "lost"),
    [({"obsm": {"words": np.array([["x"], ["y"], ["z"]])}}, "obsm/words")],
)
def test_what_cannot_be_carried_is_not_lost_in_place(tmp_path, more, lost):
    with_layers(path := tmp_path / "a.h5ad", **more)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match=rf"holds: {lost}\. "):
        te.write(te.read(path, labels=True), path, overwrite=True, carry=path)
    assert path.read_bytes() == before


def test_the_layers_of_one_file_do_not_stand_for_those_of_another(tmp_path):
    with_layers(source := tmp_path / "a.h5ad")
    with_layers(target := tmp_path / "b.h5ad", layers={"spliced": MATRIX})
    with pytest.raises(FileExistsError, match=r"holds: layers/spliced\. "):
        te.write(te.read(source, labels=True), target, overwrite=True, carry=source)


def test_a_zarr_store_is_not_emptied_while_it_is_carried_from():
    with_layers(store := zarr.storage.MemoryStore())
    with pytest.raises(FileExistsError, match="cannot read from the same place"):
        te.write(te.read(store, labels=True), store, format="anndata", overwrite=True, carry=store)
    assert_same(te.read(store, key="layers/a").todense(), SQUARE)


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
