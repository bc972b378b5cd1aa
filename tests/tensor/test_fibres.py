"""Operations along fibres against NumPy, scipy.stats, pandas and xarray, on fibres that fit and on ones that do not."""

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.tensor.models import check, pick, quietly, random_shape, random_tensor

SEEDS = st.integers(0, 2**32)
REAL = ["bool", "int8", "uint16", "int64", "uint64", "float32", "float32", "float64", "float64"]
METHODS = ["linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf"]
METHODS += [
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
]


def drawn(seed, engine, dtypes=REAL):
    """Return a generator, a tensor, its cells and an axis. Under `tiny`, that axis is often too long to be held."""
    random = np.random.default_rng(seed)
    shape = [max(1, size) for size in random_shape(random, 4, random.integers(1, 4))]
    shape[axis := int(random.integers(len(shape)))] = pick(random, [1, 2, 7, 30, 30, 250])
    t, cells = random_tensor(random, engine, tuple(shape), pick(random, dtypes))
    if cells.dtype.kind == "f" and random.random() < 0.4:  # These have few ties.
        factors = random.uniform(0.5, 2, shape).astype(cells.dtype)
        t = t.map_stored(np.multiply, factors).persist()
        cells = t.todense()
    if random.random() < 0.4:  # The unstored cells get a background, which may or may not vary along the axis.
        operand, values = random_tensor(random, engine, [pick(random, [1, size]) for size in shape], cells.dtype)
        function = pick(random, [np.add, np.add, np.maximum, np.multiply])
        with quietly():
            t, cells = function(t, pick(random, [operand, values])), function(cells, values)
    return random, t, cells, axis


@settings(max_examples=80)
@given(SEEDS)
def test_quantiles_match_numpy(tiny, seed):
    random, t, cells, axis = drawn(seed, tiny)
    axes = pick(random, [axis, axis, axis - t.ndim, None, tuple(random.permutation(t.ndim)[:2].tolist())])
    name = pick(random, ["", "nan"]) + pick(random, ["median", "quantile", "quantile", "percentile"])
    options = {"axis": axes, "keepdims": bool(random.integers(2))}
    if "median" not in name:
        q = pick(random, [0.5, 0, 1, random.random(), [0.9, 0, 0.25, 0.25, 1], random.random(3), [0.3]])
        options |= {"q": q if "quantile" in name else np.multiply(q, 100), "method": pick(random, METHODS)}
        if cells.dtype == bool:  # NumPy cannot interpolate between these.
            options["method"] = "nearest"
    with quietly():
        expected = getattr(np, name)(cells, **options)
    if "nan" in name and np.isnan(cells).any():  # NumPy's type then depends on whether the first fibre is all NaN.
        expected = expected.astype(getattr(np, name)(np.ones(2, cells.dtype), **options | {"axis": 0}).dtype)
    actual = getattr(pick(random, [np, te]), name)(t, **options)
    if cells.dtype == np.float32 and expected.dtype == np.float64:  # NumPy subtracts in single precision.
        actual, expected = actual.astype("f4"), expected.astype("f4")
    check(actual, expected, f"{name} {options} {t}")


@given(SEEDS)
def test_quantiles_of_groups_match_numpy(tiny, seed):
    random, t, cells, axis = drawn(seed, tiny, [*REAL[1:5], "float64"])
    by = random.choice([3.0, 1, 2, np.nan], t.shape[axis], p=[0.7, 0.1, 0.1, 0.1])
    by[0] = 3
    name = pick(random, ["median", "nanmedian", "quantile", "nanquantile"])
    q = [pick(random, [0.3, [0.75, 0.1]])] * ("quantile" in name)
    with quietly():
        parts = [getattr(np, name)(cells.compress(by == g, axis), *q, axis=axis) for g in np.unique(by[by == by])]
    check(getattr(t.groupby(axis, by), name)(*q), np.stack(parts, axis - t.ndim), f"{name} {q} {t}")


@given(SEEDS)
def test_ranks_match_scipy(tiny, seed):
    random, t, cells, axis = drawn(seed, tiny)
    options = {"axis": pick(random, [axis, axis, axis, None]), "nan_policy": pick(random, ["propagate", "omit"])}
    check(te.rank(t, **options), scipy.stats.rankdata(cells.astype("f8"), **options), f"{options} {t}")


@settings(max_examples=50)
@given(SEEDS)
def test_the_rank_test_matches_scipy(tiny, seed):
    random, t, cells, axis = drawn(seed, tiny)
    if t.shape[axis] < 2:
        return
    by = random.choice(np.array(["a", "b", "c", None]), t.shape[axis])
    by[:2] = "b", "a"
    result = te.rank_test(t, axis, by)
    assert result.groups.tolist() == sorted(set(by) - {None})
    for row, group in enumerate(result.groups):
        own, rest = (cells.astype("f8").compress(mask, axis) for mask in (by == group, (by != group) & pd.notna(by)))
        with quietly():
            u, p = scipy.stats.mannwhitneyu(own, rest, False, axis=axis, method="asymptotic")
        auc = u / (own.shape[axis] * rest.shape[axis])
        np.testing.assert_allclose(result.auc[row], auc, 1e-12, 1e-12)
        np.testing.assert_allclose(result.pvalue[row], p, 1e-9)
        np.testing.assert_allclose(result.statistic[row], np.sign(auc - 0.5) * scipy.stats.norm.isf(p / 2), 1e-6, 1e-9)


@settings(max_examples=80)
@given(SEEDS)
def test_running_sums_match_numpy(tiny, seed):
    random, t, cells, axis = drawn(seed, tiny, [*REAL, "complex128"])
    options = {"axis": pick(random, [axis, axis, None])}
    if cells.dtype.kind in "biu":
        options["dtype"] = pick(random, [None, None, "int8", "bool", "float64"])
    function = pick(random, [np.cumsum, np.cumsum, np.nancumsum])
    with quietly():
        expected = (
            function(cells.astype("f8"), **options).astype("f4") if t.dtype == "f4" else function(cells, **options)
        )
    check(function(t, **options), expected, f"{options} {t}")


@settings(max_examples=80)
@given(SEEDS)
def test_rolling_windows_match_xarray(tiny, seed):
    random, t, cells, axis = drawn(seed, tiny)
    name, length = pick(random, ["sum", "mean", "min", "max", "count_nonzero"]), pick(random, [1, 2, 3, 7, 40])
    options = {"min_periods": pick(random, [None, 1, int(random.integers(1, length + 1))])}
    options["center"] = bool(random.random() < 0.3)
    windows = {t.dims[axis]: length}
    with quietly(), xr.set_options(use_bottleneck=False, use_numbagg=False):
        array = xr.DataArray((cells != 0 if name == "count_nonzero" else cells).astype("f8"), dims=t.dims)
        expected = getattr(array.rolling(windows, **options), name.replace("count_nonzero", "sum"))().values
    expected = expected.astype("f4" if t.dtype == "f4" and name != "count_nonzero" else "f8")
    check(getattr(t.rolling(windows, **options), name)(), expected, f"{name} {windows} {options} {t}")


@given(SEEDS)
def test_windows_of_a_duration_match_pandas(tiny, seed):
    random = np.random.default_rng(seed)
    count = pick(random, [1, 5, 40, 300])
    steps = pick(random, [np.full(count, 24), random.integers(0, 60, count)])
    times = pd.DatetimeIndex(np.datetime64("2026-01-01", "s") + steps.cumsum().astype("m8[h]"))
    t, cells = random_tensor(random, tiny, (count, 3), "float64", special=False)
    window = pick(random, ["7D", "36h", "1s", pd.Timedelta(days=2), np.timedelta64(3, "D")])
    name, minimum = pick(random, ["sum", "mean", "min", "max"]), pick(random, [None, None, 3])
    actual = getattr(t.with_labels({"time": times, "site": [*"abc"]}).rolling(time=window, min_periods=minimum), name)()
    expected = getattr(pd.DataFrame(cells, times).rolling(pd.Timedelta(window), min_periods=minimum), name)()
    check(actual, expected.to_numpy(), f"{name} {window} {minimum} {t}")
    assert actual.labels["time"].equals(times)


def shares(rows):
    return scipy.sparse.diags_array(1 / np.maximum(1, abs(rows).sum(axis=1))) @ rows


def backwards_in_place(rows):
    rows.indices[:] = rows.shape[1] - 1 - rows.indices
    rows.data *= 2
    return rows


def count_and_one(rows):
    return np.column_stack([(rows != 0).sum(axis=1), np.ones(rows.shape[0], int)])


@given(SEEDS)
def test_mapped_rows_match_the_function_of_the_whole_matrix(tiny, seed):
    random = np.random.default_rng(seed)
    t, cells = random_tensor(random, tiny, (pick(random, [1, 9, 120]), pick(random, [1, 3, 20])), "int64", 0)
    if random.random() < 0.3:
        t = t.T.persist().T
    function, columns = pick(random, [(shares, None), (backwards_in_place, None), (count_and_one, 2)])
    expected = scipy.sparse.csr_array(function(scipy.sparse.csr_array(cells))).toarray()
    check(t.map_rows(function, columns=columns), expected)
    check(t, cells)


OPERATIONS = {
    "median": lambda x: np.median(x, -1, keepdims=True),
    "quantiles": lambda x: np.moveaxis(np.quantile(x, [0.2, 0.9], -1), 0, -1),
    "rank": lambda x: (te.rank if isinstance(x, te.SparseTensor) else scipy.stats.rankdata)(x, axis=-1),
    "cumsum": lambda x: np.cumsum(x, -1),
    "rolling": lambda x: (
        x.rolling({-1: 3}, min_periods=1).sum()
        if isinstance(x, te.SparseTensor)
        else sum(np.pad(x, [(0, 0), (shift, 0)])[:, : x.shape[1]] for shift in range(3))
    ),
}


@settings(max_examples=50)
@given(SEEDS)
def test_chains_with_slices_and_other_operations(tiny, seed):
    random = np.random.default_rng(seed)
    t, cells = random_tensor(random, tiny, pick(random, [(30, 20), (4, 150)]), "float64", pick(random, [0, 1]), False)
    first, second = (OPERATIONS[pick(random, list(OPERATIONS))] for _ in range(2))
    between = pick(
        random,
        [
            lambda x, y: y[1::2, : (y.shape[1] + 1) // 2],
            lambda x, y: y[1:] - y[:-1],
            lambda x, y: y[:2] * y[2:4],
            lambda x, y: y[:, :1] - y[:, -1:],
            lambda x, y: y.T,
            lambda x, y: x * y[:, -1:] if y.shape != x.shape else x - y,
        ],
    )
    middle = check(lazy := between(t, first(t)), between(cells, first(cells)))
    check(second(lazy), second(middle))
