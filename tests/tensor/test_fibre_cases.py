"""Operations along fibres: labels, extreme values and shapes, plans, errors, clusters, resuming and memory."""

import sys

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import tensor_engine as te
from tensor_engine.model import running
from tests.peaks import printed
from tests.plan.plans import counting, explained, run_as_explained
from tests.runtime.reruns import Runs
from tests.support import assert_same, entries_of
from tests.tensor.models import check

COUNTS = np.random.default_rng(0).poisson(0.7, (400, 12)).astype(float)
KINDS = np.arange(len(COUNTS)) % 3


def doubled(rows):
    return rows * 2


def each_operation(t):
    """Return one result of each kind along the first axis."""
    rolled = t.rolling({0: 5}, min_periods=1)
    return [
        np.quantile(t, [0.5, 0.9], 0),
        t.groupby(0, KINDS).median(),
        te.rank(t, 0),
        t.cumsum(0),
        rolled.sum(),
        rolled.max(),
        t.map_rows(doubled),
    ]


def each_expected():
    rolled = pd.DataFrame(COUNTS).rolling(5, min_periods=1)
    return [
        np.quantile(COUNTS, [0.5, 0.9], 0),
        pd.DataFrame(COUNTS).groupby(KINDS).median().to_numpy(),
        scipy.stats.rankdata(COUNTS, axis=0),
        COUNTS.cumsum(0),
        rolled.sum().to_numpy(),
        rolled.max().to_numpy(),
        COUNTS * 2,
    ]


def test_results_keep_their_labels(engine):
    t = te.asarray([[1, 0, 4], [0, 0, 2], [3, 5, 0]], engine=engine)
    t = t.with_labels({"cell": [*"abc"], "gene": [*"xyz"]}, annotations={"cell": {"kind": ["T", "B", "T"]}})
    assert te.median(t, "cell").labels["gene"].tolist() == [*"xyz"]
    quartiles = te.percentile(t, [25, 75], "gene")
    assert quartiles.dims == ("quantile", "cell") and quartiles.sel(quantile=0.75, cell="a") == 2.5
    assert te.quantile(quartiles, [0.5], "cell").dims == ("quantile_", "quantile")
    by_kind = t.groupby("cell", "kind").quantile([0, 0.5])
    assert by_kind.sel(quantile=0.5, cell="T").todense().tolist() == [2, 2.5, 2]
    for result in te.rank(t, "cell"), t.cumsum("gene"), t.rolling(cell=2).mean(), t.map_rows(doubled):
        assert result.dims == t.dims and result.labels["gene"].equals(t.labels["gene"])
        assert result.annotations["cell"].equals(t.annotations["cell"])
    assert list(t.map_rows(lambda rows: rows[:, ::-1], columns=3).labels) == ["cell"]
    assert te.rank_test(t, "cell", "kind").auc.tolist() == [[0, 0.25, 0.5], [1, 0.75, 0.5]]


def test_a_rank_test_as_a_table(engine):
    t = te.asarray(COUNTS.reshape(400, 3, 4), engine=engine).with_labels(
        {"gene": [*"xyz"]}, dims=["cell", "gene", "day"]
    )
    t = t.with_labels(annotations={"cell": {"kind": pd.Categorical(KINDS), "half": np.arange(400) // 200}})
    table = te.rank_test(t.transpose("gene", "cell", "day"), "cell", "kind").to_pandas()
    expected = scipy.stats.mannwhitneyu(COUNTS[KINDS == 2, 7], COUNTS[KINDS < 2, 7], False, method="asymptotic")
    assert table.index.names == ["group", "gene", "day"] and list(table) == ["statistic", "pvalue", "auc"]
    assert len(table) == 36 and table.pvalue[2, "y", 3] == pytest.approx(expected.pvalue)
    assert te.rank_test(t[:, 0, 0], "cell", ["kind", "half"]).to_pandas().index[1] == ((0, 1),)


def test_only_fibres_that_may_not_fit_are_sorted_by_value(tiny):
    t = te.asarray(COUNTS, engine=tiny)
    assert run_as_explained(np.median(t, 1).blocks())[1] == 0
    assert "sort by value" in explained(np.median(t, 0)) and "sort by value" in explained(te.rank(t, 0))
    for result, expected in zip(each_operation(t), each_expected(), strict=True):
        run_as_explained(result.blocks())
        check(result, expected)


def test_a_background_that_is_the_same_along_a_fibre_costs_nothing(engine):
    n, random = 10**6, np.random.default_rng(0)
    points = np.column_stack([random.permutation(n)[:300], np.arange(300) % 3 * 7])
    t = te.from_coords(points, random.integers(1, 4, 300).astype(float), (n, n), engine=engine)
    centred, columns = t - t.mean(0), t[:, :15].todense()[:, ::7]
    assert_same(
        np.quantile(centred, [0.5, 1], 0)[:, :15:7].todense(), np.quantile(columns - columns.mean(0), [0.5, 1], 0)
    )
    ranks = te.rank(centred, 0)
    assert_same(ranks[:, 7].todense(), scipy.stats.rankdata(columns[:, 1]))
    assert (ranks.sum(0) == n * (n + 1) / 2).all()
    weeks = t.rolling({1: 7}).sum()
    assert np.isnan(weeks[5, :8].todense()).tolist() == [True] * 6 + [False] * 2


def test_the_rank_test_and_map_rows_of_normalised_counts(engine):
    t = te.asarray(COUNTS, engine=engine)
    logs, cells = np.log1p(t / t.sum(1, keepdims=True)), np.log1p(COUNTS / COUNTS.sum(1, keepdims=True))
    expected = scipy.stats.mannwhitneyu(cells[KINDS == 0], cells[KINDS > 0], False, method="asymptotic")
    for each in logs, (logs - logs.mean(0)) / logs.std(0):
        np.testing.assert_allclose(te.rank_test(each, 0, KINDS).pvalue[0], expected.pvalue)
    check(logs.map_rows(doubled), cells * 2)
    check((t - t.mean(0)).map_rows(doubled), (COUNTS - COUNTS.mean(0)) * 2)


def test_a_slice_computes_only_its_own_fibres(engine):
    t = te.asarray(COUNTS, engine=engine)
    lines = explained(column := t.cumsum(0)[10:, 3]).splitlines()
    assert "select (400, 1) of (400, 12)" in lines[-3]
    check(column, COUNTS.cumsum(0)[10:, 3])


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "float16", "float32", "float64"])
def test_the_extreme_values_of_a_type_keep_their_order(tiny, dtype, repeats):
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        values = [np.inf, info.max, -0.0, info.smallest_subnormal, 0, -info.smallest_subnormal, info.min, -np.inf]
    else:
        info = np.iinfo(dtype)
        values = [info.max, info.max - 1, 0, 1, info.min + 1, info.min, info.max]
    cells = np.tile(np.array([*values, 0], dtype), repeats)
    t = te.from_coords(np.arange(len(cells) - 1), cells[:-1], len(cells), engine=tiny)
    q = np.linspace(0, 1, 9)
    assert_same(np.quantile(t, q, method="lower").todense(), np.quantile(cells, q, method="lower"))
    assert_same(te.rank(t).todense(), scipy.stats.rankdata(np.unique(cells, return_inverse=True)[1]))


@pytest.mark.parametrize("pattern", ["shuffled", "ascending", "two values"])
def test_many_quantiles_of_long_fibres_that_fit(engine, pattern):
    values = np.random.default_rng(0).normal(size=(3, 5000))
    cells = {"shuffled": values, "ascending": np.sort(values), "two values": np.sign(values)}[pattern]
    q = np.random.default_rng(1).random(200)
    check(np.quantile(te.asarray(cells, engine=engine), q, 1), np.quantile(cells, q, 1))


def test_shapes_with_more_cells_than_a_word_can_count(engine):
    n = 2**62
    t = te.from_coords([[5, 7, 0], [5, 7, 2], [9, 0, n - 2], [9, 0, n - 1]], [3.0, -3, 1, 8], (n, n, n), engine=engine)
    assert np.quantile(t, [0, 0.5, 1]).todense().tolist() == [-3, 0, 8]
    assert entries_of(np.nanmedian(t.with_fill_value(np.nan), 2)) == {(5, 7): 0, (9, 0): 4.5}
    assert entries_of(t.cumsum(2)) == {(5, 7, 0): 3, (5, 7, 1): 3, (5, 7, 2): 0, (9, 0, n - 2): 1, (9, 0, n - 1): 9}
    sums = {(5, 7, 0): 3, (5, 7, 1): 3, (5, 7, 2): -3, (5, 7, 3): -3, (9, 0, n - 2): 1, (9, 0, n - 1): 9}
    assert entries_of(t.rolling({2: 2}, min_periods=1).sum()) == sums
    assert entries_of(t.rolling({2: 2}, min_periods=1).max())[9, 0, n - 1] == 8
    assert entries_of(t[:, 0].map_rows(doubled)) == {(9, n - 2): 2, (9, n - 1): 16}


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_axes_without_cells(engine, shape):
    t = te.zeros(shape, engine=engine)
    assert_same(np.median(t, 0).todense(), np.full(shape[1], np.nan))
    for result in te.rank(t, 0), t.cumsum(0), t.rolling({0: 2}).sum(), t.map_rows(doubled):
        assert result.todense().shape == shape
    assert t.groupby(0, np.zeros(shape[0])).median().shape == (min(1, shape[0]), shape[1])


@pytest.mark.parametrize("name", ["sum", "max"])
def test_a_huge_value_leaves_no_trace_in_later_windows(engine, name):
    cells = np.tile([1e300, 0, np.inf, *[0.1] * 100], (2, 1))
    for length in 3, 40:
        found = getattr(te.asarray(cells, engine=engine).rolling({1: length}), name)().todense()
        np.testing.assert_allclose(found[:, length + 2 :], 0.1 * length if name == "sum" else 0.1)


@pytest.mark.parametrize("options", [{}, {"min_periods": 1}, {"center": True, "min_periods": 5}])
def test_the_shortcut_for_short_windows_agrees_with_the_general_way(engine, monkeypatch, options):
    windows = te.asarray(COUNTS * (COUNTS > 1), engine=engine).rolling({0: 6}, **options)
    calls = counting(monkeypatch, running._kernels, "add_to_windows")
    short = [windows.sum().todense(), windows.mean().todense()]
    count = len(calls)
    monkeypatch.setattr(running, "_SHORT_WINDOW", 0)
    assert_same(np.array(short), np.array([windows.sum().todense(), windows.mean().todense()]))
    assert len(calls) == count > 0


def test_a_week_has_seven_days_when_the_clocks_change(engine):
    days = pd.date_range("2026-03-01", "2026-11-30", tz="America/New_York")
    t = te.asarray(np.ones(len(days)), engine=engine).with_labels({"day": days})
    assert (t.rolling(day="7D").sum().todense()[6:] == 7).all()


def test_windows_over_days_with_a_gap_need_a_duration(engine):
    rows = pd.DataFrame({"time": pd.date_range("2026-01-01", periods=4), "n": [1, 2, 4, 8]})
    t = te.from_table(rows, ["time"], "n", bins={"time": "1D"}, engine=engine).drop(time="2026-01-03")
    with pytest.raises(ValueError, match="not its neighbour"):
        t.rolling(time=2)
    assert t.rolling(time="2D").sum().todense().tolist() == [1, 3, 8]


def test_a_function_of_rows_may_go_by_chance_and_sees_each_row_once(engine):
    random, seen = np.random.default_rng(0), []

    def thinned(rows):
        seen.append(rows.nnz)
        rows.data = random.binomial(rows.data.astype(int), 0.5)
        return rows

    result = te.asarray(COUNTS, engine=engine).map_rows(thinned, dtype="int32")
    seen.clear()
    assert (result[:, 1:] - result[:, :-1]).todense().dtype == np.int32
    assert sum(seen) == np.count_nonzero(COUNTS)


def test_a_variable_of_the_function_of_rows_must_not_change(engine):
    scale = np.array([2.0])
    result = te.asarray(COUNTS, engine=engine).map_rows(lambda rows: rows * scale[0])
    scale[0] = 3
    with pytest.raises(ValueError, match="map_rows uses as scale"):
        result.todense()


def test_a_window_is_refused_only_if_its_entries_do_not_fit(tiny):
    cells = np.arange(4000) % 20 == 0
    found = te.asarray(cells, engine=tiny).rolling({0: 1000}, min_periods=1).sum().todense()
    assert_same(found, pd.Series(cells).rolling(1000, min_periods=1).sum().to_numpy())
    with pytest.raises(te.BudgetError, match="A rolling window holds more than"):
        te.asarray(~cells, engine=tiny).rolling({0: 1000}, min_periods=1).sum().todense()


def test_a_row_that_does_not_fit_is_refused(tiny):
    t = te.asarray(np.arange(4)[:, None] // 3 * np.ones(2000), engine=tiny)
    with pytest.raises(te.BudgetError, match="Row 3 has more than"):
        t.map_rows(doubled).todense()
    assert t.map_rows(doubled).todense(engine=te.Engine(memory="16MiB")).sum() == 4000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: np.median(t * 1j), TypeError, "needs real numbers"),
        (lambda t: np.quantile(t, 1.5), ValueError, "must be in the range"),
        (lambda t: te.quantile(t, "half"), TypeError, "q must be a number"),
        (lambda t: np.quantile(t, 0.5, method="best"), ValueError, "not a valid method"),
        (lambda t: np.quantile(t, 0.5, weights=COUNTS), TypeError, "takes no weights="),
        (lambda t: te.median(COUNTS), TypeError, "Expected a SparseTensor"),
        (lambda t: te.rank(t, 0, nan_policy="drop"), ValueError, "nan_policy must be"),
        (lambda t: te.rank_test(t, 0, KINDS * 0), ValueError, "at least two groups"),
        (lambda t: t.rolling(7), TypeError, "length of the window by axis"),
        (lambda t: t.rolling({0: 2, 1: 2}), ValueError, "takes one axis"),
        (lambda t: t.rolling({0: 0}), ValueError, "must be from 1"),
        (lambda t: t.rolling({0: 2}, min_periods=0.5), TypeError, "min_periods must be a whole number"),
        (lambda t: t.rolling({0: "7D"}), TypeError, "needs times as labels"),
        (lambda t: t.rolling({0: "1ME"}), ValueError, "fixed, positive duration"),
        (lambda t: t.with_labels({0: KINDS.astype("M8[D]")}).rolling({0: "7D"}), ValueError, "must ascend"),
        (lambda t: t[0].map_rows(doubled), ValueError, "takes a matrix"),
        (lambda t: (t + 1).map_rows(doubled), ValueError, "fill value of zero"),
        (lambda t: t.map_rows(lambda rows: rows[:, :2]), ValueError, "give columns=2"),
        (lambda t: t.map_rows(lambda rows: rows[:1]), ValueError, "a row for each row"),
        (lambda t: t.map_rows(lambda rows: None), TypeError, "must return a scipy sparse matrix"),
        (lambda t: t.map_rows(lambda rows: rows / rows.max()), ValueError, "depends on the other rows"),
        (lambda t: t.map_rows(lambda rows: rows / 2, dtype=int).todense(), ValueError, "int64 cannot hold"),
    ],
)
def test_bad_arguments_are_explained(engine, call, error, message):
    with pytest.raises(error, match=message):
        call(te.asarray(COUNTS, engine=engine))


def test_on_a_cluster(on_cluster, engine):
    t = te.asarray(COUNTS, engine=on_cluster)
    for result, expected in zip(each_operation(t), each_expected(), strict=True):
        np.testing.assert_allclose(result.todense(), expected)
    assert_same(te.rank_test(t, 0, KINDS).pvalue, te.rank_test(t, 0, KINDS, engine=engine).pvalue)
    long = np.random.default_rng(0).poisson(30, 100_000).astype(float)
    ranks = te.rank(te.asarray(long, engine=on_cluster))
    assert "sort by value" in explained(ranks)
    assert_same(ranks.todense(), scipy.stats.rankdata(long))


def test_a_second_run_goes_on_where_the_first_ended(tiny, scratch, monkeypatch):
    runs = Runs(scratch, monkeypatch)

    def program(engine):
        results = each_operation(te.asarray(COUNTS, engine=engine))
        assert not any("computed again" in explained(each) for each in results)
        return [each.todense() for each in te.persist(*results)]

    runs.killed(program, 30)
    for found, expected in zip(runs.finished(program), each_expected(), strict=True):
        np.testing.assert_allclose(found, expected)
    assert runs.skipped.total() >= 20


PEAKS = """
    import sys, numpy as np, tensor_engine as te

    def jobs(t):
        long, groups = t.reshape(-1), np.arange(len(t)) % 20
        yield from (np.quantile(t, [0.1, 0.9], 1), np.quantile(long, [0.5]), t.groupby(0, groups).median())
        yield from (te.rank(long.with_fill_value(np.nan), nan_policy="omit"), t.map_rows(abs))
        yield from (long.cumsum(), long.rolling({0: 1000}, min_periods=1).max())
        te.rank_test(t, 0, groups)

    engine = te.Engine(memory="64MiB", scratch=sys.argv[1])
    for rows in 1000, 10_000:
        random = np.random.default_rng(0)
        cells = random.random((rows, 500), np.float32) * (random.random((rows, 500)) < 0.5)
        te.asarray(cells).save(store := f"{sys.argv[1]}/{rows}")
        del cells
        peak = watch()
        for result in jobs(te.open(store, engine=engine)):
            for _ in result.blocks():
                pass
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_fibres_far_larger_than_the_budget_stay_within_it(scratch):
    assert max(printed(PEAKS, scratch)) <= 1.1 * 64


def test_a_rolling_statistic_that_is_lacking_names_those_that_exist(engine):
    windows = te.asarray([1, 0, 2], engine=engine).rolling(dim_0=2)
    for name in "std", "var":
        with pytest.raises(AttributeError, match=f"no '{name}'") as caught:
            getattr(windows, name)
        assert all(each in str(caught.value) for each in dir(windows) if not each.startswith("_"))
