"""What users of NumPy, xarray and scipy try first either gives their answer, or an error whose advice works."""

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.support import assert_same

SQUARE = np.array([[1.0, 0, 3], [0, 2, 5], [4, 0, 1]])
TALL = np.array([[1.0, 0], [0, 2], [0, 0]])


def test_an_operand_is_not_laid_along_an_axis_of_another_name(engine):
    q = te.asarray(SQUARE, engine=engine).with_labels(dims=["cell", "gene"])
    x, totals = q.sum("gene"), SQUARE.sum(1)
    for call in np.divide, lambda a, b: b * a, lambda a, b: te.where(b > 5, a, 0), lambda a, b: a.map_stored(np.add, b):
        with pytest.raises(ValueError, match=r"'cell'.*'gene'.*keepdims=True.*x\[:, None\].*x\[None, :\]"):
            call(q, x)
    assert_same((q / q.sum("gene", keepdims=True)).todense(), SQUARE / totals[:, None])
    assert_same((q / x[:, None]).todense(), SQUARE / totals[:, None])
    assert_same((q / x[None, :]).todense(), SQUARE / totals)
    assert_same((q + q.T).todense(), SQUARE + SQUARE.T)
    assert_same((q / q.sum("cell")).todense(), SQUARE / SQUARE.sum(0))
    assert_same((x[:, None] - x).todense(), totals[:, None] - totals)
    plain = q.with_labels(dims=["dim_0", "dim_1"])
    assert_same((plain / plain.sum(1)).todense(), SQUARE / totals)
    cube = te.stack([q, q, q], "batch")
    with pytest.raises(ValueError, match=r"x\[:, None, :\].*x\[None, :, :\]"):
        cube / cube.sum("cell")
    with pytest.raises(ValueError, match="transpose"):
        cube + q.T


def test_errors_of_shapes_and_labels_advise_keepdims_where_that_helps(engine):
    t, square = te.asarray(TALL, engine=engine), te.asarray(SQUARE, engine=engine)
    k = t.with_labels({"cell": list("abc"), "gene": list("xy")})
    numbered = square.with_labels({0: list("abc"), 1: list("xyz")})
    for a, b in (t, t.sum(1)), (t, TALL.sum(1)), (t, [1, 2, 3]), (k, k.sum("gene")), (numbered, numbered.sum(1)):
        with pytest.raises(ValueError, match=r"keepdims=True.*x\[:, None\]\.$") as caught:
            a / b
        assert "te.align" not in str(caught.value)
    with pytest.raises(ValueError, match=r"cannot be broadcast together\.$"):
        t / np.ones(4)


@pytest.mark.parametrize("shape", [(3, 2), (400, 300)])
def test_a_finite_fill_value_is_a_background(engine, shape):
    random = np.random.default_rng(0)
    cells = random.integers(1, 5, shape) * (random.random(shape) < max(0.05, 1 / shape[1]))
    t, right, left = te.asarray(cells, engine=engine), random.random((shape[1], 2)), random.integers(0, 9, shape[0])
    for make in np.exp, lambda x: x + np.ones(shape[1]), lambda x: x - 1, lambda x: x == 0:
        ours, theirs = make(t), make(cells)
        np.testing.assert_allclose(ours @ right, theirs @ right)
        np.testing.assert_allclose(left @ ours, left @ theirs)
        np.testing.assert_allclose(te.matmul(ours, right, out=np.empty((shape[0], 2))), theirs @ right)
        for join in np.concatenate, np.stack:
            np.testing.assert_allclose(join([t, ours, t + 2], 1).todense(), join([cells, theirs, cells + 2], 1))
    np.testing.assert_allclose(te.linear_operator(t + 1).T @ left, left @ (cells + 1))
    for ours, theirs in (t + 1, cells + 1), (t.T + 1, cells.T + 1):
        u, s, vt = te.svd(ours, 1, seed=0)
        np.testing.assert_allclose(s, np.linalg.svd(theirs, compute_uv=False)[:1])
        np.testing.assert_allclose(u * s, theirs @ vt.T, rtol=1e-5)
    first = np.eye(shape[1])[0]
    assert_same(te.where(t == 0, 1e30, t) @ first, np.where(cells == 0, 1e30, cells) @ first)


def test_a_product_with_a_fill_value_costs_what_its_entries_cost(engine):
    t = te.from_coords([[0, 5]], [2.0], (10**6, 10**6), engine=engine)
    assert ((t + 1) @ np.ones(10**6))[:2].tolist() == [10**6 + 2, 10**6]


def test_a_refused_fill_value_comes_with_a_way_that_keeps_the_cells(engine):
    t, cells = te.asarray(TALL, engine=engine), TALL + 1
    for call, expected in [
        (lambda x: x.tocsr().toarray(), cells),
        (lambda x: (x @ t.T).todense(), cells @ TALL.T),
        (lambda x: np.tril(x).todense(), np.tril(cells)),
        (lambda x: x.map_rows(abs).todense(), cells),
        (lambda x: te.mttkrp(x, [None, np.ones((2, 1))], 0), cells.sum(1, keepdims=True)),
    ]:
        with pytest.raises(ValueError, match=r"te.asarray\(t.todense\(\)\) keeps.*changes the unstored cells"):
            call(t + 1)
        assert_same(call(te.asarray((t + 1).todense(), engine=engine)), expected)
    missing = t.with_fill_value(np.nan)
    with pytest.raises(ValueError, match=r"fill_value=np.nan\) keeps.*changes the unstored cells"):
        te.concatenate([missing, t])
    joined = te.concatenate([missing, te.asarray(t.todense(), fill_value=np.nan, engine=engine)])
    assert_same(joined.todense()[3:], TALL)
    for factor in missing, te.matmul(t.astype(int), t.astype(int).T, semiring="min_plus"):
        with pytest.raises(ValueError, match="stands for no value.*keeps.*changes the unstored cells.*semiring="):
            np.ones(3) @ factor
    for call in lambda x: te.svd(x, 1), lambda x: te.pca(x, 1), te.linear_operator:
        with pytest.raises(ValueError, match="finite fill value.*change them"):
            call(missing)


def test_float16_goes_to_scipy_as_float32(engine):
    t = np.log1p(te.asarray(TALL.astype("u1"), engine=engine))
    expected = t.todense().astype(np.float32)
    for matrix in t.tocsr(), t.tocsc(), t.to_scipy(), t.T.tocsr().T:
        assert_same(matrix.toarray(), expected)
    assert_same(t.map_rows(abs).todense(), expected)
    assert_same(t.map_rows(abs, dtype="f2").todense(), t.todense())


def test_medians_are_methods_and_aggregations(engine):
    t = te.asarray(SQUARE, engine=engine).with_labels(dims=["cell", "gene"])
    assert_same(t.median("gene").todense(), np.median(SQUARE, 1))
    assert_same(t.quantile([0.25, 1], "cell").todense(), np.quantile(SQUARE, [0.25, 1], 0))
    for ours, cells in (t, SQUARE), (t - np.arange(3), SQUARE - np.arange(3)):
        for name, result in ours.groupby("cell", list("aba")).agg(["median", "mean", "nanmedian"]).items():
            expected = pd.DataFrame(cells).groupby(list("aba")).agg(name.removeprefix("nan"))
            assert_same(result.todense(), expected.to_numpy())


@pytest.mark.parametrize(("window", "days"), [("1W", "7D"), ("2W", "14D"), (pd.offsets.Week(), "7D")])
def test_a_rolling_window_may_be_weeks(engine, window, days):
    series = pd.Series(np.arange(20.0), pd.date_range("2026-01-01", periods=20))
    t = te.asarray(series.to_numpy(), engine=engine).with_labels({"day": series.index})
    assert_same(t.rolling(day=window).sum().todense(), series.rolling(days).sum().to_numpy())


def test_uns_takes_a_rank_test_and_names_what_it_cannot_write(engine, tmp_path):
    anndata, t = pytest.importorskip("anndata"), te.asarray(SQUARE, engine=engine)
    result = te.rank_test(t, 0, list("aba"))
    te.write(t, tmp_path / "a.h5ad", uns={"rt": result})
    read = anndata.read_h5ad(tmp_path / "a.h5ad").uns["rt"]
    assert_same(read["pvalue"], result.pvalue)
    assert read["groups"].tolist() == ["a", "b"]
    with pytest.raises(TypeError, match="uns/notes/odd, which is a set"):
        te.write(t, tmp_path / "b.h5ad", uns={"notes": {"odd": {1}}})
    assert not (tmp_path / "b.h5ad").exists()


def test_the_spellings_of_xarray_are_answered_with_ours(engine):
    t = te.asarray(SQUARE, engine=engine).with_labels(dims=["cell", "gene"])
    for name in "sum", "std", "argmax", "nanmean", "median", "cumsum", "squeeze":
        with pytest.raises(TypeError, match=rf"{name}\(axis='gene'\)"):
            getattr(t, name)(dim="gene")
    with pytest.raises(TypeError, match="np.nanmean"):
        t.mean("gene", skipna=True)
    for name, advice in {"isel": "np.take", "fillna": "np.isnan", "where": "te.where", "odd": "'odd'"}.items():
        with pytest.raises(AttributeError, match=advice):
            getattr(t, name)
    assert_same(np.take(t, [2], axis="gene").todense(), SQUARE[:, [2]])
    assert_same(te.where(np.isnan(missing := t.with_fill_value(np.nan)), 0, missing).todense(), SQUARE)
