"""Handing a finished analysis to anndata and scanpy, in memory and as a file."""

import sys
from unittest import mock

import anndata
import dask.array as da
import h5py
import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse  # noqa: F401  # scanpy imports it, and its loops must stay compiled for other tests.
import xarray as xr
import zarr

import tensor_engine as te
from tensor_engine.api import carrying
from tensor_engine.formats import anndata as format
from tensor_engine.formats import tree_columns
from tests.peaks import printed
from tests.runtime.reruns import Runs
from tests.support import assert_same, files_under

# scanpy's loops then run as Python. On so few cells, that takes far less time than compiling them.
with mock.patch.object(numba.config, "DISABLE_JIT", True):
    import scanpy as sc

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr v2")
RANDOM = np.random.default_rng(0)
KINDS = RANDOM.integers(0, 2, 150)
COUNTS = RANDOM.poisson(RANDOM.gamma(1, 1, (2, 60))[KINDS] + 0.05).astype("f4")
OBS = pd.DataFrame({"kind": pd.Categorical.from_codes(KINDS, ["B", "T"])}, [f"cell{i}" for i in range(150)])
VAR = pd.DataFrame({"mt": np.arange(60) < 5}, [f"gene{i}" for i in range(60)])
UNS = {
    "seed": 1,
    "title": "Blood é",
    "nothing": None,
    "colors": ["red", "blue"],
    "pca": {"variance": np.arange(3.0), "params": {"zero_center": True}, "empty": {}},
    "markers": np.rec.fromarrays([np.array(["a", "b"], object), [1.5, 2]], names="B,T"),
    "table": pd.DataFrame({"n": [1, 2]}, [5, 6]),
    "graph": scipy.sparse.csr_matrix(np.eye(2)),
    "image": np.arange(24, dtype="u1").reshape(2, 4, 3),
    "no rows": np.zeros((0, 2)),
}


def cells(**more):
    return anndata.AnnData(scipy.sparse.csr_matrix(COUNTS), OBS.copy(), VAR.copy(), **more)


@pytest.fixture
def t(tiny):
    return te.asarray(cells(), engine=tiny)


def reread(path):
    return (anndata.read_h5ad if path.suffix == ".h5ad" else anndata.read_zarr)(path)


def assert_equal(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_equal(found[name], expected[name])
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected)
    elif scipy.sparse.issparse(expected):
        assert_same(found.toarray(), expected.toarray())
    else:
        assert not scipy.sparse.issparse(found) and np.asarray(found).tolist() == np.asarray(expected).tolist()


def analysed(data):
    """Run scanpy's usual steps, and return their results."""

    sc.pp.calculate_qc_metrics(data, qc_vars=["mt"], percent_top=None, inplace=True)
    sc.pp.log1p(data)
    sc.pp.highly_variable_genes(data, n_top_genes=20, n_bins=2)
    sc.pp.pca(data, 3, svd_solver="covariance_eigh")
    if isinstance(data.X, da.Array):  # scanpy finds markers only in memory.
        data.X = data.X.compute()
    sc.tl.rank_genes_groups(data, "kind", method="t-test")
    scores = data.uns["rank_genes_groups"]["scores"]["T"]
    return data.obs.pct_counts_mt, data.var.highly_variable, np.abs(np.asarray(data.obsm["X_pca"])), scores


@pytest.mark.parametrize("way", ["in memory", "lazy", "file"])
def test_scanpy_gives_what_it_gives_for_its_own_matrix(t, tmp_path, way):
    if way == "file":
        te.write(t, tmp_path / "t.h5ad")
    data = reread(tmp_path / "t.h5ad") if way == "file" else t.to_anndata(lazy=way == "lazy")
    assert data.X.npartitions > 3 if way == "lazy" else type(data.X) is scipy.sparse.csr_matrix
    assert_equal({"obs": data.obs, "var": data.var}, {"obs": OBS, "var": VAR})
    for found, expected in zip(analysed(data), analysed(cells()), strict=True):
        np.testing.assert_allclose(found, expected, 1e-3, 1e-3)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("shape", [(1, 60), (0, 60), (150, 0), (150, 60)])
def test_any_matrix_becomes_anndata(tiny, lazy, shape):
    data = te.asarray(some := COUNTS[: shape[0], : shape[1]], engine=tiny).astype("f2").to_anndata(lazy=lazy)
    assert_same((data.X.compute() if lazy else data.X).toarray(), some)
    assert data.obs_names.tolist() == list(map(str, range(shape[0])))


def test_labels_become_the_names_that_a_file_has(t, tmp_path):
    t = t.groupby("obs", [OBS.kind, pd.Series(np.arange(150) % 2, OBS.index, name="odd")]).sum()
    with pytest.warns(UserWarning, match="written as text"):
        te.write(t, tmp_path / "t.h5ad")
    assert_equal(t.to_anndata().obs, reread(tmp_path / "t.h5ad").obs)
    with pytest.raises(ValueError, match="fill value.*to_pandas"):
        (t + 1).to_anndata()
    with pytest.raises(ValueError, match="has 1 axes"):
        t[0].to_anndata()


@pytest.mark.parametrize("name", ["t.h5ad", "t.anndata.zarr"])
def test_members_of_each_kind_are_read_back(engine, tmp_path, name):
    t = te.asarray(cells(), engine=engine)
    csr, points = scipy.sparse.csr_matrix, np.random.default_rng(0).random((150, 3))
    embedding = te.asarray(points, engine=engine).with_labels({"obs": OBS.index, "pc": [1, 2, 3]})
    given = {
        "layers": {
            "twice": (t * 2, csr(COUNTS * 2)),
            "shifted": (t - 1, COUNTS - 1),
            "centred": (t - t.max(0) - 1, COUNTS - COUNTS.max(0) - 1),
            "scaled": (t / t.sum(1, keepdims=True), csr(COUNTS / COUNTS.sum(1, keepdims=True))),
            "transposed": (t.T, csr(COUNTS)),
            "scipy": (scipy.sparse.csc_array(COUNTS), csr(COUNTS)),
            "pandas": (t.to_pandas(), COUNTS),
        },
        "obsm": {
            "tensor": (embedding, points),
            "few": ((t[:, :9] * (t[:, :9] > 3)).prune(), csr(COUNTS[:, :9] * (COUNTS[:, :9] > 3))),
            "numpy": (points, points),
            "dask": (da.from_array(points, 40), points),
            "zarr": (zarr.create_array({}, data=points, chunks=(64, 2)), points),
            "xarray": (xr.DataArray(points, {"obs": OBS.index.to_numpy()}, ["obs", "pc"]), points),
            "frame": (OBS, OBS),
            "numbered": (pd.DataFrame(points), pd.DataFrame(points, OBS.index, list("012"))),
        },
        "varm": {"cube": (np.ones((60, 2, 2), int), np.ones((60, 2, 2), int))},
        "obsp": {"near": (te.eye(150), csr(np.eye(150)))},
        "uns": {name: (each, each) for name, each in UNS.items()} | {"sums": ({"of": t.sum(0)}, {"of": COUNTS.sum(0)})},
    }
    options, expected = (
        {key: {name: pair[i] for name, pair in each.items()} for key, each in given.items()} for i in (0, 1)
    )
    te.write(t, tmp_path / name, **options)
    data = reread(tmp_path / name)
    assert_equal({folder: getattr(data, folder) for folder in given}, expected)


def test_the_same_members_may_replace_a_file(t, tmp_path):
    for scale in 1, 2:
        te.write(t, tmp_path / "t.h5ad", layers={"a": t * scale}, uns={"b": scale}, overwrite=True)
    assert reread(tmp_path / "t.h5ad").uns == {"b": 2}
    with pytest.raises(FileExistsError, match=r"holds: uns/b\. "):
        te.write(t, tmp_path / "t.h5ad", layers={"a": t}, overwrite=True)


def test_a_store_is_not_emptied_while_a_member_lies_in_it(engine):
    t, store, other = te.asarray(COUNTS, engine=engine), zarr.storage.MemoryStore(), zarr.storage.MemoryStore()
    te.write(t, store, format="anndata", obsm={"a": COUNTS})
    member = zarr.open_array(store, path="obsm/a")
    with pytest.raises(FileExistsError, match="obsm/a cannot be read from the same place"):
        te.write(t, store, format="anndata", obsm={"a": member}, overwrite=True)
    te.write(t, other, format="anndata", obsm={"a": member}, overwrite=True)
    assert_same(anndata.read_zarr(other).obsm["a"], COUNTS)


def test_members_that_do_not_fit_are_refused(t, tmp_path):
    for options, error, message in [
        (
            {"layers": {"a": t[::-1]}},
            ValueError,
            "layers/a has the label 'cell149' at position 0, but 'obs' has 'cell0'",
        ),
        ({"layers": {"a": t.to_pandas().iloc[:, ::-1]}}, ValueError, "'gene59' at position 0"),
        ({"layers": {"a": COUNTS[:, 1:]}}, ValueError, r"\(150, 59\), and must have the shape \(150, 60\)"),
        ({"obsm": {"a": OBS[::-1]}}, ValueError, "'cell149' at position 0"),
        ({"varm": {"a": COUNTS}}, ValueError, "must have 60 rows"),
        ({"obsm": {"a/b": COUNTS}}, ValueError, "named 'a/b' in obsm"),
        ({"uns": {"a": {1: 2}}}, ValueError, "named 1 in uns/a"),
        ({"layers": t}, TypeError, "layers must be a dict"),
        ({"uns": {"a": object()}}, Exception, "object"),
        ({"obsm": {"a": COUNTS}, "format": "binsparse"}, ValueError, "obsm= is for AnnData"),
    ]:
        with pytest.raises(error, match=message):
            te.write(t, tmp_path / "t.h5ad", **options)
    assert not files_under(tmp_path)


@pytest.mark.parametrize(
    ("source", "target"), [("a.h5ad", "b.anndata.zarr"), ("a.zarr", "b.h5ad"), ("a.h5ad", "a.h5ad")]
)
def test_uns_and_raw_are_carried(engine, tmp_path, source, target):
    data, source, target = cells(uns=UNS, varm={"pcs": COUNTS[:2].T}), tmp_path / source, tmp_path / target
    data.raw = data
    data = data[:, 10:].copy()
    (data.write_h5ad if source.suffix == ".h5ad" else data.write_zarr)(source)
    t = te.read(source, labels=True, engine=engine)[[7, 2], :5]
    te.write(t, target, carry=source, uns={"seed": 2}, layers={"twice": t * 2}, overwrite=True)
    back = reread(target)
    assert_equal(back.uns, UNS | {"seed": 2})
    assert_same(back.layers["twice"].toarray(), 2 * COUNTS[[7, 2], 10:15])
    assert_same(back.raw.X.toarray(), COUNTS[[7, 2]])
    assert_equal({"var": back.raw.var, **back.raw.varm}, {"var": VAR, "pcs": COUNTS[:2].T})


@pytest.mark.parametrize("has_anndata", [True, False])
def test_what_cannot_be_read_in_uns_is_named_and_not_lost(engine, tmp_path, monkeypatch, has_anndata):
    cells(uns={"a": {"odd": 1, "fine": np.ones(2)}, "b": np.ones(2)}).write_h5ad(path := tmp_path / "a.h5ad")
    if has_anndata:
        with h5py.File(path, "r+") as file:
            file["uns/a/odd"].attrs["encoding-type"] = "unknown"
    else:
        monkeypatch.setattr(carrying, "find_spec", lambda name: None)
    t = te.read(path, labels=True, engine=engine)
    with pytest.warns(UserWarning, match=r"not carried along: uns/a\."):
        te.write(t, tmp_path / "b.h5ad", carry=path)
        with pytest.raises(FileExistsError, match=r"holds: uns/a\. "):
            te.write(t, path, carry=path, overwrite=True)
    assert list(reread(tmp_path / "b.h5ad").uns) == ["b"]


@pytest.mark.parametrize("name", ["t.h5ad", "t.anndata.zarr"])
def test_pointers_are_written_in_stretches(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr(format, "_STEP", 7)
    some = COUNTS * (np.arange(150) % 50 > 20)[:, None]
    te.write(te.asarray(some, engine=tiny)[::-1], tmp_path / name)
    assert_same(reread(tmp_path / name).X.toarray(), some[::-1])


def test_on_a_cluster(on_cluster, tmp_path):
    t = te.asarray(cells(), engine=on_cluster)
    for path in tmp_path / "t.h5ad", tmp_path / "t.anndata.zarr":
        te.write(t, path, layers={"a": t * 2, "b": t + 1}, obsm={"c": COUNTS})
        data = reread(path)
        assert_equal({**data.layers, **data.obsm}, {"a": cells().X * 2, "b": COUNTS + 1, "c": COUNTS})
    assert_same(t.to_anndata(lazy=True).X.compute().toarray(), COUNTS)


def test_a_rerun_skips_a_file_only_if_its_members_are_the_same(tiny, scratch, tmp_path, monkeypatch):
    runs, path, stamps = Runs(scratch, monkeypatch), tmp_path / "t.h5ad", []
    te.asarray(cells(), store=tmp_path / "t")
    for scale, seed, point in (2, 1, 0), (2, 1, 0), (3, 1, 0), (3, 2, 0), (3, 2, 1):
        with pytest.raises(KeyboardInterrupt), te.Engine(scratch=runs.scratch, resume=True) as engine:
            t = te.open(tmp_path / "t", engine=engine)
            te.write(t, path, layers={"a": t * scale}, uns={"seed": seed}, obsm={"b": np.full((150, 2), point)})
            raise KeyboardInterrupt
        data = reread(path)
        assert (data.layers["a"].max(), data.uns["seed"], data.obsm["b"].max()) == (scale * COUNTS.max(), seed, point)
        stamps.append(path.stat().st_mtime_ns)
    assert stamps[0] == stamps[1] != stamps[2]


WRITING = """
    import sys, numpy as np, tensor_engine as te
    for rows in 300, 4000:
        t = te.random((rows, 5000), density=0.3, seed=0).save(f"{sys.argv[1]}/{rows}")
        points = np.lib.format.open_memmap(f"{sys.argv[1]}/{rows}.npy", "w+", float, (rows, 3000))
        peak = watch()
        with te.Engine(memory="64MiB", scratch=sys.argv[1]) as engine:
            layers = {"logged": np.log1p(t), "shifted": (t + 1).astype("f4")}
            te.write(t, f"{sys.argv[1]}/{rows}.h5ad", layers=layers, obsm={"points": points}, engine=engine)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_members_are_written_within_the_budget(tmp_path):
    assert max(printed(WRITING, tmp_path)) <= 1.1 * 64


def test_the_names_of_a_long_axis_without_labels_are_not_cut_short(monkeypatch):
    monkeypatch.setattr(tree_columns, "range", lambda start, stop, step: [stop - 2], raising=False)
    ((_, names),) = tree_columns.row_names(None, 10**9 + 1, 2**20)
    assert names.tolist() == ["999999999", "1000000000"]
