"""Tensors whose unstored cells follow broadcast operands: their values, and what they cost."""

import pickle
import sys

import numpy as np
import pytest
import zarr

import tensor_engine as te
from tensor_engine.store.blocks.parts import StoredPart
from tensor_engine.tensor.backgrounds import filling
from tensor_engine.tensor.backgrounds.mapping import with_background
from tests.peaks import printed
from tests.plan.plans import counting, explained
from tests.runtime.reruns import Runs
from tests.tensor import models

COUNTS = np.random.default_rng(0).poisson(np.outer(np.linspace(0.5, 2, 23), np.linspace(0.05, 0.9, 11))) + np.eye(
    23, 11
)
GAPS = COUNTS * (np.arange(23) % 7 > 0)[:, None] * (np.arange(11) != 4)


def totals(x, axis):
    return x.sum(axis=axis, keepdims=True)


def pearson(x):
    expected = totals(x, 1) * totals(x, 0) / totals(x, None)
    return ((x - expected) / np.sqrt(expected + expected**2 / 100)).clip(-3, 3)


def bm25(x):
    idf = np.log1p(len(x) / np.count_nonzero(x, axis=0))
    return idf * x * 2.2 / (x + 1.2 * (0.25 + 0.75 * totals(x, 1) / 7))


SPELLINGS = {
    "normalised": lambda x: np.log1p(x / totals(x, 1) * 100),
    "shares": lambda x: x / x.sum(axis=0),
    "bm25": bm25,
    "adjacency": lambda x: x / np.sqrt(totals(x, 1) * totals(x, 0)),
    "scaled": lambda x: ((x - x.mean(axis=0)) / x.std(axis=0)).clip(max=2),
    "centred by rows": lambda x: x - x.mean(axis=1, keepdims=True),
    "centred twice": lambda x: x - x.mean(axis=0) - np.linspace(0, 1, len(x))[:, None],
    "modularity": lambda x: x - totals(x, 1) * totals(x, 0) / 50,
    "joined": lambda x: np.concatenate([x[:9] - x[:9].mean(axis=0), x[9:] - x[9:].mean(axis=0)]),
    "pearson": pearson,
}
SEPARABLE = [name for name in SPELLINGS if name != "pearson"]


@pytest.fixture(autouse=True)
def no_cells_are_few(monkeypatch):
    """Small tensors then take the ways that are meant for large ones."""
    monkeypatch.setattr(filling, "FEW_CELLS", 0)


def spelled(name, engine, cells=COUNTS):
    with models.quietly():
        return SPELLINGS[name](te.asarray(cells, engine=engine)), SPELLINGS[name](cells)


def close(actual, expected):
    actual = actual.todense() if isinstance(actual, te.SparseTensor) else actual
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("cells", [COUNTS, GAPS], ids=["full", "gaps"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_only_cells_that_differ_from_the_commonest_value_become_entries(engine, monkeypatch, name, cells):
    for tiles_are_faster in 0, 16:
        monkeypatch.setattr(filling, "_TILES_ARE_FASTER", tiles_are_faster)
        x, expected = spelled(name, engine, cells)
        found = models.check(x, expected)
        assert x.nnz == np.count_nonzero((cells != 0) | ~np.isclose(found, x.fill_value, 0, 0, equal_nan=True))
        assert x.fill_value == 0 or name not in ("normalised", "shares", "bm25", "adjacency")


@pytest.mark.parametrize("cells", [COUNTS, GAPS], ids=["full", "gaps"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_reductions_match_numpy(engine, name, cells):
    x, expected = spelled(name, engine, cells)
    x, groups = x.persist(), np.arange(len(cells)) % 3
    with models.quietly():
        for function in np.sum, np.var, np.nanmean, np.max, np.nanmin:
            for axis in 0, 1, None:
                close(function(x, axis), function(expected, axis))
        for reduction, found in x.groupby(0, groups).agg(["mean", "std"]).items():
            close(found, np.stack([getattr(expected[groups == group], reduction)(0) for group in range(3)]))


@pytest.mark.parametrize("name", SPELLINGS)
def test_products_match_numpy(engine, name):
    x, expected = spelled(name, engine)
    right, left = np.cos(np.arange(33.0)).reshape(11, 3), np.sin(np.arange(23.0))
    close(x @ right, expected @ right)
    close(left @ x, left @ expected)
    close(te.einsum("i,ij,j->", left, x, right[:, 0]), left @ expected @ right[:, 0])
    close(te.einsum("ij->j", x), expected.sum(axis=0))
    close(x.T @ x, expected.T @ expected)
    close(x @ te.asarray(np.eye(11, 4)), expected[:, :4])
    close(te.matmul(x, right, out=zarr.create_array({}, shape=(23, 3), dtype="float64"))[:], expected @ right)
    operator = te.linear_operator(x)
    close(operator.rmatvec(operator.matvec(right[:, 0])), expected.T @ expected @ right[:, 0])


def test_an_infinite_factor_meets_the_background_as_in_numpy(engine):
    x, expected = spelled("scaled", engine)
    with models.quietly():
        close(x @ np.r_[np.inf, np.ones(10)], expected @ np.r_[np.inf, np.ones(10)])


@pytest.mark.parametrize("by_gram", [True, False])
@pytest.mark.parametrize("name", ["normalised", "scaled", "centred twice", "modularity", "joined", "pearson"])
def test_decompositions_match_numpy(engine, monkeypatch, name, by_gram):
    monkeypatch.setattr("tensor_engine.algorithms.singular._LARGEST_GRAM", 8192 * by_gram)
    tall, cells = spelled(name, engine)
    for x, expected, scale in (tall, cells, False), (tall.T, cells.T, True):
        u, s, vt = te.svd(x, 3, seed=0, tol=1e-12)
        close(s, np.linalg.svd(expected)[1][:3])
        close(u * s, expected @ vt.T)
        result = te.pca(x, 3, scale=scale, seed=0, tol=1e-12)
        centred = (expected - expected.mean(axis=0)) / (expected.std(axis=0) if scale else 1)
        close(result.singular_values, np.linalg.svd(centred)[1][:3])
        close(result.mean, expected.mean(axis=0))
        close(result.scores, centred @ result.components.T)
        close(result.transform(x), result.scores)


def test_a_column_far_from_zero_costs_no_digits(engine):
    cells = COUNTS + 1e10 * (np.arange(11) == 3)
    x, expected = te.asarray(cells, engine=engine) - cells.mean(axis=0), cells - cells.mean(axis=0)
    close(x.sum(axis=1), expected.sum(axis=1))
    close(x.var(axis=1), expected.var(axis=1))
    close(x @ np.arange(11.0), expected @ np.arange(11.0))
    close(te.svd(x, 2)[1], np.linalg.svd(expected)[1][:2])
    close(te.pca(x, 2).singular_values, np.linalg.svd(expected - expected.mean(axis=0))[1][:2])


@pytest.fixture(scope="module")
def graph():
    """The coordinates of a matrix of 1e10 cells in which no row or column is empty."""
    nodes = np.arange(100_000)
    return np.r_[nodes, nodes[::3]], np.r_[nodes[::-1], nodes[::3] // 7]


@pytest.mark.parametrize("name", [name for name in SEPARABLE if name != "joined"])
def test_the_cost_is_that_of_the_entries(engine, monkeypatch, graph, name):
    t = te.from_coords(graph, np.linspace(1, 2, len(graph[0])), (100_000, 100_000), engine=engine)
    monkeypatch.setattr(filling, "_MAX_TILED", 100_000)  # A visit to every cell is then refused.
    x = SPELLINGS[name](t)
    sums, means, product = x.sum(axis=1).todense(), x.mean(axis=0).todense(), x @ np.ones(100_000)
    spreads = x.T.var(axis=0).todense()
    row = x[21].todense()
    np.testing.assert_allclose([sums[21], product[21], spreads[21]], [row.sum(), row.sum(), row.var()], 1e-7, 1e-9)
    np.testing.assert_allclose(means[3], x[:, 3].todense().mean(), atol=1e-12)
    if name in ("normalised", "shares", "bm25", "adjacency"):
        assert (x.nnz, x.fill_value) == (t.nnz, 0)


def test_extremes_and_components_cost_what_the_entries_cost(engine, monkeypatch, graph):
    monkeypatch.setattr(filling, "_MAX_TILED", 100_000)
    monkeypatch.setattr(filling, "MAX_ENTRIES", 0)
    t = te.from_coords((graph[0], graph[1] % 2000), np.linspace(1, 2, len(graph[0])), (100_000, 2000), engine=engine)
    x = t - t.mean(axis=0)
    row, column = x[21].todense(), x[:, 3].todense()
    assert (x.min(axis=1)[21], x.argmin(axis=1)[21], x.argmax(axis=0)[3]) == (row.min(), row.argmin(), column.argmax())
    assert x.min() == -t.mean(axis=0).max() == x[divmod(int(x.argmin()), 2000)]
    np.testing.assert_allclose(np.nanvar(x, axis=0)[3], column.var())
    np.testing.assert_allclose(SPELLINGS["modularity"](t).min(axis=1)[21], SPELLINGS["modularity"](t)[21].min())
    np.testing.assert_allclose(te.svd(x, 1, tol=0.1, seed=0)[1], te.pca(x, 1, tol=0.1, seed=0).singular_values, 0.05)
    assert t.map_stored(np.subtract, totals(t, 0) + totals(t, 1)).nnz == t.nnz


def test_tensors_that_are_aligned_to_be_joined_keep_their_cells(engine):
    first = te.asarray([[0, 0, 7.0]], engine=engine).with_labels({"cell": [0], "gene": list("abc")})
    second = first.with_labels({"cell": [1], "gene": list("bcd")})
    joined = te.concatenate([first + np.array([1, 1, 2]), second + np.array([5, 5, 6])], join="outer")
    assert joined.todense().tolist() == [[1, 1, 9, 1], [5, 5, 5, 13]]


def test_an_appended_tensor_takes_the_fill_value_of_the_store(engine, tmp_path):
    x, expected = spelled("scaled", engine)
    stored = te.asarray(COUNTS, store=tmp_path / "t", engine=engine)
    close(stored.append(x, axis=0), np.vstack([COUNTS, expected]))


def test_a_program_with_a_background_resumes(tiny, scratch, monkeypatch, tmp_path):
    cells, runs = np.random.default_rng(0).poisson(0.4, (300, 60)), Runs(scratch, monkeypatch)
    te.asarray(cells, store=tmp_path / "t")

    def program(engine):
        SPELLINGS["normalised"](te.open(tmp_path / "t", engine=engine)).T.save(tmp_path / "x")

    runs.killed(program, 12)
    runs.finished(program)
    assert runs.skipped["sort"] >= 5
    close(te.open(tmp_path / "x"), SPELLINGS["normalised"](cells).T)


PEAK = """
    import sys, numpy as np, tensor_engine as te

    def work(rows):
        points = np.random.default_rng(0).integers(0, (rows, 400), (40 * rows, 2))
        t = te.from_coords(points, 1.0, (rows, 400), store=f"{sys.argv[1]}/{rows}", engine=engine)
        del points
        peak, expected = watch(), t.sum(axis=1, keepdims=True) * t.mean(axis=0) / 40
        residuals, scaled = (t - expected) / np.sqrt(expected), (t - t.mean(axis=0)) / t.std(axis=0)
        for result in residuals.var(axis=0), residuals.max(axis=1), scaled.min(axis=1), scaled.var(axis=1):
            result.todense()
        te.pca(scaled.clip(max=3), 2, tol=0.1)
        np.log1p(t / t.sum(axis=1, keepdims=True)).save(f"{sys.argv[1]}/logged-{rows}")
        return peak()

    engine = te.Engine(memory="64MiB", scratch=sys.argv[1])
    work(500)
    print(work(80_000))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_backgrounds_stay_within_the_budget(scratch):
    assert max(printed(PEAK, scratch)) <= 64


def test_a_blow_up_is_refused_before_anything_is_written(engine, graph, tmp_path):
    t = te.from_coords(graph, np.linspace(1, 2, len(graph[0])), (100_000, 100_000), engine=engine)
    x = t - t.mean(axis=0)
    for work in x.blocks, x.to_scipy, lambda: x.save(tmp_path / "x"), lambda: te.write(x, tmp_path / "x.mtx"):
        with pytest.raises(te.BudgetError, match=r"1e\+10 of them differ.*todense\(out="):
            work()
    assert not list(tmp_path.iterdir())
    assert x.fill_value < 0 and "lazy" in repr(x) and x.persist()[:2, :5].nnz > 0


def test_a_few_columns_of_a_huge_tensor_are_a_blow_up_too(engine):
    t = te.from_coords([[5, 7], [5, 9], [8, 7]], [1.0, 2, 3], (10**10, 10**10), engine=engine)
    x = t - t.mean(axis=0)
    with pytest.raises(te.BudgetError, match=r"2e\+10 of them"):
        x.blocks()
    np.testing.assert_allclose([x.max(), x.sum(axis=1)[5], x.var(axis=0)[7]], [3, 3, 1e-9], 1e-6)
    assert np.nan_to_num(t / t.sum(axis=1, keepdims=True)).nnz == 3


def test_a_loop_of_normalisations_stays_sparse(engine, monkeypatch):
    monkeypatch.setattr(filling, "_MAX_REGIONS", 4)
    x, expected = te.asarray(GAPS, engine=engine), GAPS
    for axis in 0, 1, 0, 1, 0, 1:
        x, expected = (each / (totals(each, axis) + 1e-9) for each in (x, expected))
    assert "tiles" not in explained(x)
    close(x, expected)


def test_todense_writes_what_is_refused_elsewhere(engine, monkeypatch):
    monkeypatch.setattr(filling, "MAX_ENTRIES", 0)
    monkeypatch.setattr(filling, "MAX_GROWTH", 0)
    x, expected = spelled("pearson", engine)
    with pytest.raises(te.BudgetError):
        x.blocks()
    close(x.todense(out=zarr.create_array({}, shape=x.shape, chunks=(5, 4), dtype="float64"))[:], expected)


def test_every_other_reader_gets_numpys_values(engine, tmp_path):
    x, expected = spelled("scaled", engine, GAPS[:, :4])
    stored = x.save(tmp_path / "x")
    close(stored, expected)
    close(pickle.loads(pickle.dumps(x)), expected)
    close(pickle.loads(pickle.dumps(x.persist())), expected)
    close(x.tocsr().toarray(), expected)
    close(x.to_sparse().todense(), expected)
    close(x.to_dask().compute().todense(), expected)
    close(te.gather(x, [[0, 1], [7, 2]]).collect(), expected[[0, 7], [1, 2]])
    close(x.reshape(-1), expected.reshape(-1))
    close(np.tril(x), np.tril(expected))
    close(np.pad(x, 1), np.pad(expected, 1))
    close(x.coarsen({0: 5}, boundary="pad").sum(), np.add.reduceat(expected, range(0, 23, 5)))
    close(stored.append(x, axis=0), np.vstack([expected, expected]))
    close(te.mttkrp(x, [None, np.ones((4, 1))], 0), totals(expected, 1))
    for suffix in "mtx", "npz":
        te.write(x, tmp_path / f"x.{suffix}")
        close(te.read(tmp_path / f"x.{suffix}"), expected)
    for work in lambda t: t.map_stored(np.exp), lambda t: t.with_fill_value(9), lambda t: te.topk(t, 2):
        close(work(x), work(stored).todense())


def test_labels_select_and_reorder_the_background(engine):
    t = te.asarray(COUNTS, engine=engine).with_labels({"cell": np.arange(23), "gene": list("abcdefghijk")})
    x, expected = SPELLINGS["centred twice"](t), SPELLINGS["centred twice"](COUNTS)
    close(x.sel(gene=["k", "a", "c"], cell=[5, 5, 2]), expected[np.ix_([5, 5, 2], [10, 0, 2])])
    close(x.drop(gene="a"), expected[:, 1:])
    close(te.align(t.sel(gene=["c", "b"]), x, join="inner")[1], expected[:, [2, 1]])


def test_building_an_expression_reads_nothing_and_operands_are_computed_once(engine, monkeypatch, tmp_path):
    t = te.asarray(COUNTS, store=tmp_path / "t", engine=engine)
    reads = counting(monkeypatch, StoredPart, "_block")
    x = SPELLINGS["normalised"](t)
    assert "lazy" in repr(SPELLINGS["scaled"](x).T[1:].sum(axis=0)) and not reads
    x[:, ::2].mean(axis=0).todense()
    assert len(reads) == 2  # One reading is for the totals, and one for the means.


def test_a_large_array_that_changes_is_noticed(engine):
    means = np.linspace(1, 2, 200_000)
    x = te.zeros((2, 200_000), engine=engine) - means
    means[0] = 7
    with pytest.raises(ValueError, match="changed"):
        x.sum()


def test_entries_can_be_given_a_background(engine):
    t, ranks = te.asarray(GAPS, engine=engine), np.arange(11.0)
    close(t._like(with_background(t._node, te.asarray(ranks)._node)), np.where(GAPS != 0, GAPS, ranks))


def test_terms_that_do_not_fit_are_looked_up(tiny):
    cells = np.random.default_rng(0).poisson(0.5, (1500, 3)).astype(float)
    x, expected = spelled("pearson", tiny, cells)
    close(x, expected)
    close(np.nanmean(x, axis=0), np.nanmean(expected, axis=0))


def test_the_plan_of_a_dense_result_shows_its_tiles(engine, capsys):
    spelled("pearson", engine)[0].max(axis=0).explain()
    plan = capsys.readouterr().out
    assert "fill in the background by tiles" in plan and "sorts: 0, scratch: none" in plan


def test_backgrounds_run_on_a_cluster(on_cluster):
    x, expected = spelled("pearson", on_cluster)
    close(x.var(axis=0), expected.var(axis=0))
    close(x @ np.ones(11), expected.sum(axis=1))
