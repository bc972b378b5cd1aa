"""The scripts in examples/ and the tables of docs/coming-from.md, checked against the libraries of each field."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import networkx as nx
import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.sparse.linalg
import xarray as xr
from numpy.testing import assert_allclose
from scipy.ndimage import binary_erosion

import tensor_engine as te

# scanpy's loops then run as Python. On so few cells, that takes far less time than compiling them.
with mock.patch.object(numba.config, "DISABLE_JIT", True):
    import scanpy as sc

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that runs a script in an empty folder and returns its variables."""
    engines = []

    def run(name, *arguments):
        script = str(ROOT / "examples" / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        names = runpy.run_path(script, run_name="__main__")
        engines.append(names["engine"])
        assert plt.imread(f"{name}.png").std() > 0
        return names

    monkeypatch.chdir(tmp_path)
    yield run
    plt.close("all")
    for engine in engines:
        engine.close()


def check_cells(paths, min_genes, variable_genes):
    ours = sc.read_h5ad("cells.h5ad")
    samples = {str(path): sc.read_10x_mtx(path, var_names="gene_ids") for path in paths}
    data = sc.concat(samples, merge="same", index_unique="-")
    data.X = data.X.toarray().astype(float)
    data.var["mt"] = data.var.gene_symbols.str.startswith("MT-")
    sc.pp.calculate_qc_metrics(data, qc_vars=["mt"], percent_top=None, inplace=True)
    data = data[(data.obs.n_genes_by_counts >= min_genes) & (data.obs.pct_counts_mt < 15)].copy()
    sc.pp.filter_genes(data, min_cells=3)
    assert list(ours.obs_names) == list(data.obs_names) and list(ours.var_names) == list(data.var_names)
    assert np.array_equal(ours.layers["counts"].toarray(), data.X)
    assert_allclose(ours.obs.pct_mito, data.obs.pct_counts_mt)

    sc.pp.normalize_total(data, target_sum=1e4)
    sc.pp.log1p(data)
    assert_allclose(ours.X.toarray(), data.X, rtol=1e-6)
    sc.pp.highly_variable_genes(data, n_top_genes=variable_genes)
    assert list(ours.var.highly_variable) == list(data.var.highly_variable)

    data.obs["cluster"] = ours.obs.cluster
    variable = data[:, data.var.highly_variable].copy()
    sc.pp.scale(variable, max_value=10)
    sc.pp.pca(variable, 20, svd_solver="full")
    assert_allclose(abs(ours.obsm["X_pca"][:, :4]), abs(variable.obsm["X_pca"][:, :4]), atol=1e-3)
    return ours, data


def test_cells(run):
    ours, data = check_cells(run("cells")["paths"], 200, 500)
    assert list(ours.obs.source.unique()) == ["sample-1", "sample-2", "sample-3"]
    assert ours.obs.cluster.value_counts().between(450, 600).all()  # There are five types of about 510 cells.
    sc.tl.rank_genes_groups(data, "cluster", method="wilcoxon", tie_correct=True, n_genes=4)
    expected, markers = sc.get.rank_genes_groups_df(data, None), ours.uns["markers"]
    assert list(markers["var"]) == list(expected.names)
    assert_allclose(markers.statistic, expected.scores, rtol=1e-4)


def test_cells_of_a_real_sample(run, samples):
    paths = [samples / "mtx/10x_v3"]
    run("cells", *paths, "--min-genes", 10, "--variable-genes", 50)
    check_cells(paths, 10, 50)


def test_events(run):
    names = run("events")
    args, corrected = names["args"], pd.read_parquet("corrected.parquet")
    log = pd.concat(map(pd.read_parquet, args.files))
    log = pd.concat([log[~log.time.dt.date.isin(corrected.time.dt.date)], corrected])
    log = log[log.user != args.erase].assign(time=lambda rows: rows.time.dt.floor("D"))
    stored = te.open("events.tensor")
    entries = stored.to_table().to_pandas().set_index(["time", "user", "item"]).value
    assert entries.to_dict() == log.value_counts(["time", "user", "item"]).to_dict()
    assert args.erase not in stored.labels["user"]
    with pytest.raises(te.TensorEngineError, match="removed by vacuum"):
        te.open("events.tensor", version=stored.version - 1)

    weekly = log.value_counts(["time", "item"]).unstack(fill_value=0).rolling("7D").sum()
    assert_allclose(names["weekly_events"].to_pandas()[weekly.columns], weekly)
    users = log[log.time > log.time.max() - pd.Timedelta("7D")].groupby("item").user.nunique()
    assert names["weekly_users"][-1].to_pandas()[users.index].tolist() == users.tolist()

    used = log.value_counts(["user", "item"]).unstack(fill_value=0)[stored.labels["item"]]
    unit = used / np.linalg.norm(used, axis=0)
    cosines = (unit.T @ unit).mask(np.eye(used.shape[1], dtype=bool), 0)
    similar = cosines.where(cosines.round(12).rank(axis=1, method="first", ascending=False) <= 20, 0)
    scores = (used @ similar).mask(used > 0, 0)
    table = pd.read_parquet("recommendations.parquet")
    by_rank = table.pivot(index="user", columns="rank", values="score").reindex(scores.index).fillna(0)
    assert_allclose(by_rank, -np.sort(-scores)[:, :5])
    cells = scores.index.get_indexer(table.user), scores.columns.get_indexer(table["item"])
    assert_allclose(table.score, scores.to_numpy()[cells])


def test_observations(run):
    error, rows = run("observations")["error"], pd.read_parquet("observed.parquet")
    world, region = (xr.open_zarr(f"{name}.zarr", consolidated=False).load() for name in ("global", "regional"))
    world = xr.concat([world, world.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    # The regional grid is a fan, so it is regular in the distance and the angle from the fan's centre.
    region = region.assign_coords(y=np.linspace(150, 75, 60), x=np.linspace(-0.7, 0.7, 90))
    points = rows.to_xarray()
    east, south = points.lon + 20, 130 - points.lat
    expected = {
        "global": world.interp(time=points.time, lat=points.lat, lon=points.lon % 360),
        "regional": region[["temperature"]].interp(
            time=points.time, y=np.hypot(east, south), x=np.arctan2(east, south)
        ),
    }
    boxes = [pd.cut(rows.lat, np.arange(-90, 91, 3)), pd.cut(rows.lon, np.arange(-180, 181, 3))]
    means = {
        name: (each.temperature.values - rows.observed).groupby(boxes, observed=False).mean().unstack()
        for name, each in expected.items()
    }
    assert_allclose(error.sel(model="global"), means["global"], atol=1e-9)
    # The grid's cells have straight edges where the fan's are curved, so the boxes at its rim can have other rows.
    found, inner = error.sel(model="regional").values, binary_erosion(means["regional"].notna(), np.ones((3, 3)))
    assert_allclose(found[inner], means["regional"].to_numpy()[inner], atol=0.01)
    assert inner.sum() > 1000 and (np.isnan(found) != means["regional"].isna()).to_numpy().sum() < 10


def test_graph(run):
    run("graph")
    nodes, edges = pd.read_parquet("nodes.parquet"), pd.read_csv("edges.csv").value_counts().reset_index(name="weight")
    graph = nx.from_pandas_edgelist(edges, "src", "dst", "weight", nx.DiGraph)
    assert nodes.links_in.to_dict() == dict(graph.in_degree(weight="weight"))
    assert nodes.pagerank.to_dict() == pytest.approx(nx.pagerank(graph, tol=1e-13, max_iter=500), abs=1e-5)
    assert nodes.triangles.to_dict() == nx.triangles(nx.Graph(graph.edges))
    components = list(nx.weakly_connected_components(graph))
    assert set(map(frozenset, nodes.groupby("component").groups.values())) == set(map(frozenset, components))
    largest = pd.read_parquet("largest.parquet")
    assert set(zip(largest.src, largest.dst, strict=True)) == set(graph.edges(max(components, key=len)))


def test_undirected_graph(run):
    edges = pd.DataFrame({"src": list("aabcc"), "dst": list("abcad")})
    edges.to_csv("given.csv", index=False)
    run("graph", "given.csv", "--undirected")
    expected = nx.pagerank(nx.from_pandas_edgelist(edges, "src", "dst"), tol=1e-13, max_iter=500)
    assert pd.read_parquet("nodes.parquet").pagerank.to_dict() == pytest.approx(expected, abs=1e-5)


def translations(library):
    """Return the pairs of code in one library's table of coming-from.md."""
    section = (ROOT / "docs/coming-from.md").read_text().split(f"\n## {library}\n")[1].split("\n## ")[0]
    pairs = re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, re.MULTILINE)
    assert len(pairs) == section.count("\n| ") - 1
    return pairs


def cells_of(result):
    return np.asarray(result.todense() if hasattr(result, "todense") else result)


def check_translations(library, **names):
    names |= {"np": np, "pd": pd, "te": te}
    for theirs, ours in translations(library):
        assert_allclose(cells_of(eval(ours, names)), cells_of(eval(theirs, names)), atol=1e-9, err_msg=ours)


def test_coming_from_scipy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m = scipy.sparse.random_array((9, 6), density=0.4, rng=0)
    scipy.sparse.save_npz("m.npz", m)
    functions = {name: getattr(scipy.sparse, name) for name in ("coo_array", "load_npz", "vstack")}
    entries = {"i": m.row, "j": m.col, "values": m.data, "shape": m.shape}
    check_translations("scipy.sparse", m=m, t=te.asarray(m), svds=scipy.sparse.linalg.svds, **functions, **entries)


def test_coming_from_pandas():
    random = np.random.default_rng(0)
    df = pd.DataFrame({"day": random.choice(pd.date_range("2026-01-20", periods=20), 30), "units": np.arange(30)})
    df["shop"], df["item"] = random.choice(["Oslo", "Bergen"], 30), random.choice(["tea", "jam", "egg"], 30)
    t = te.from_table(df, ["day", "shop"], "units", bins={"day": "1D"})
    wide = df.pivot_table("units", "day", "shop", "sum", fill_value=0).asfreq("1D", fill_value=0)
    check_translations("pandas", df=df, t=t, wide=wide)


def test_coming_from_xarray():
    values = np.random.default_rng(0).random((4, 3))
    values[0, 0] = np.nan
    coords = {"time": np.arange(4.0), "lat": [10.0, 20, 30], "season": ("time", [2, 1, 1, 2])}
    da, points = xr.DataArray(values, coords, ["time", "lat"], "rain"), pd.DataFrame({"time": [1.5], "lat": [12.0]})
    check_translations("xarray", da=da, t=te.asarray(da), points=points)


def test_coming_from_scanpy(tmp_path):
    counts = np.random.default_rng(0).poisson(np.geomspace(0.01, 20, 430), (60, 430)).astype(float)
    adata = sc.AnnData(counts, {"kind": pd.Categorical([*"TB"] * 30)})
    adata.write_h5ad(tmp_path / "cells.h5ad")
    names = {"np": np, "sc": sc, "te": te, "adata": adata, "t": te.read(tmp_path / "cells.h5ad", labels=True)}
    for theirs, ours in translations("scanpy"):
        exec(f"{theirs}\n{ours}", names)
        assert_allclose(names["t"].todense(), adata.X, atol=1e-9, err_msg=ours)
    assert_allclose(abs(names["pca"].scores), abs(adata.obsm["X_pca"]), atol=1e-3)
    expected = sc.get.rank_genes_groups_df(adata, "T")
    assert_allclose(names["tests"].to_pandas().statistic["T"][expected.names], expected.scores, atol=1e-5)
