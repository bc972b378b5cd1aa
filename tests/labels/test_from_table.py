"""from_table, against pandas."""

import decimal
import gc
import pickle

import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.labels.dictionary import Dictionary, keys_of, values_of
from tests.labels.examples import KINDS
from tests.support import files_under


def events(count, users=50):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": [f"user/{'long ' * (number % 4)}{number}" for number in random.integers(0, users, count)],
            "item": random.integers(-5, 5, count) * 2**40,
            "time": pd.Timestamp("2026-03-27") + pd.to_timedelta(random.integers(0, 6 * 24 * 60, count), "min"),
            "units": random.integers(1, 9, count),
        }
    )


def assert_grouped(t, expected):
    """`expected` is a Series by the sorted keys."""
    found = t.to_table().to_pandas().set_index(list(t.dims)).value
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected)


STRINGS = st.lists(st.sampled_from([b"", b"\0", b"a", b"\xff", b"12345678"]), max_size=4).map(b"".join)


@given(
    st.lists(STRINGS, max_size=120).map(lambda items: pa.array(items, pa.large_binary()))
    | st.lists(st.floats(allow_nan=False)).map(lambda items: pa.array(items, pa.float64()))
    | st.lists(st.integers(-(2**63), 2**63 - 1)).map(lambda items: pa.array(items, pa.int64()))
    | st.lists(st.dates()).map(lambda items: pa.array(items, pa.date32()))
)
def test_a_dictionary_numbers_and_sorts(array):
    dictionary, items = Dictionary(), array.to_pylist()
    codes = np.concatenate([dictionary.add(keys_of(array[:7])), dictionary.add(keys_of(array[7:]))])
    distinct = list(dict.fromkeys(items))
    assert codes.tolist() == dictionary.find(keys_of(array)).tolist() == list(map(distinct.index, items))
    found = [zip(some, values_of(keys, array.type).to_pylist(), strict=True) for some, keys in dictionary.in_order(500)]
    assert [pair for pairs in found for pair in pairs] == sorted(enumerate(distinct), key=lambda pair: pair[1])


def test_labels_that_do_not_fit(tiny, scratch, tmp_path):
    frame = events(3000, 1500)
    t = te.from_table(frame, ["item", "user"], "units", engine=tiny)
    assert t.labels["user"].tolist() == sorted(set(frame.user)) and files_under(scratch)
    assert_grouped(t, frame.groupby(["item", "user"]).units.sum())
    assert t.save(tmp_path / "t").labels["user"].equals(t.labels["user"])
    del t
    gc.collect()
    assert not files_under(scratch)


def test_on_a_cluster(on_cluster, tmp_path):
    (frame := events(3000, 1500)).to_parquet(tmp_path / "t.parquet", row_group_size=1000)
    items = sorted(set(frame.item))
    t = te.from_table(tmp_path / "t.parquet", ["user", "item"], labels={"item": items}, engine=on_cluster)
    assert_grouped(pickle.loads(pickle.dumps(t)), frame.groupby(["user", "item"]).size())
    halves = t.groupby("item", np.array(items) < 0).mean()
    assert np.allclose(halves.todense()[:, 1], t.todense()[:, :5].mean(axis=1))


def test_every_kind_of_table(engine, tmp_path):
    frame = events(200)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=["item"])
    frame[:80].to_csv(tmp_path / "a.csv.gz", index=False)
    frame[80:].to_csv(tmp_path / "b.csv", index=False)
    expected = frame.groupby(["user", "item"]).units.sum()
    for table in (
        frame.set_index("user"),
        frame.astype({"user": "category"}),
        frame.assign(other=1j, mixed=[[1], "x"] * 100),
        frame.to_dict("list"),
        frame.to_dict("records"),
        frame.to_records(),
        pa.table(frame).to_reader(50),
        pl.from_pandas(frame).lazy(),
        dask.dataframe.from_pandas(frame, 3),
        tmp_path / "t.parquet",
        tmp_path / "parts",
        [tmp_path / "a.csv.gz", tmp_path / "b.csv"],
        te.from_table(frame, ["user", "item"], "units").to_table(),
    ):
        values = "value" if isinstance(table, te.TableStream) else "units"
        assert_grouped(te.from_table(table, ["user", "item"], values, engine=engine), expected)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("levels", "interval", "time interval")])
def test_keys_of_each_kind(engine, kind):
    frame = pd.DataFrame({"key": KINDS[kind], "n": [1, 20, 300, 4000]})
    expected = frame.groupby("key", observed=True).n.sum()
    t = te.from_table(frame, "key", "n", skipna=True, engine=engine)
    keys = pd.DatetimeIndex(expected.index) if kind == "date" else expected.index
    assert (list(t.labels["key"]), t.todense().tolist()) == (list(keys), expected.tolist())
    given = KINDS[kind].dropna().unique()[::-1]
    t = te.from_table(frame, "key", "n", labels={"key": given}, skipna=True, engine=engine)
    assert t.labels["key"].equals(given) and t.todense().tolist() == [expected[key] for key in given]


def test_several_values_from_one_sort(tiny, tmp_path):
    frame, sorts = events(2000, 500).assign(flag=lambda rows: rows.units > 4), []
    frame["price"] = frame.units.where(frame.units % 3 > 0) / 2
    values = {"rows": (None, "sum"), "last": ("units", "last"), "mean": ("units", "mean"), "flags": "flag"}
    tiny._progress = lambda phase, done, total: sorts.append(phase == "sort" and not done)
    found = te.from_table(frame, ["user", "item"], values, store=tmp_path, engine=tiny)
    groups = frame.groupby(["user", "item"])
    assert sum(sorts) == 1 and list(found) == list(values) and te.open(tmp_path / "mean").dims == ("user", "item")
    for t, expected in zip(
        found.values(), (groups.size(), groups.units.last(), groups.units.mean(), groups.flag.sum()), strict=True
    ):
        assert_grouped(t, expected)
    values = {"price": ("price", "max"), "priced": ("price", "count"), "units": "units"}
    found = te.from_table(frame, ["user", "item"], values, skipna=True, engine=tiny)
    assert_grouped(found["price"], groups.price.max().dropna())
    assert_grouped(found["priced"], groups.price.count()[lambda counts: counts > 0])
    assert_grouped(found["units"], groups.units.sum())


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("engine_name", ["tiny", "on_cluster"])
def test_few_cells_take_no_sort(request, tmp_path, is_given, engine_name):
    engine, frame, phases = request.getfixturevalue(engine_name), events(3000, 7), set()
    frame["price"] = frame.units.where((frame.units % 3 > 0) & (frame.user != frame.user[0])) / 2
    frame["large"] = np.resize([2**62 + 1, -(2**62)], len(frame)) * (frame.user != frame.user[1])
    frame = frame.loc[frame.index.repeat(2)].assign(large=lambda rows: rows.large * np.resize([1, -1], len(rows)) - 1)
    frame.to_parquet(tmp_path / "t.parquet", index=False, row_group_size=2000)
    rules = "sum", "mean", "count", "min", "max", "first", "last"
    values = {rule: ("price", rule) for rule in rules} | {"large": "large"}
    labels = {"user": sorted(set(frame.user))} if is_given else None
    engine._progress = lambda phase, done, total: phases.add(phase)
    table = frame if engine_name == "tiny" else tmp_path / "t.parquet"
    found = te.from_table(table, "user", values, labels=labels, skipna=True, store=tmp_path / "out", engine=engine)
    assert "sort" not in phases and ("code the labels" in phases) != is_given
    for rule in rules:
        assert_grouped(found[rule], frame.dropna().groupby("user").price.agg(rule))
    assert te.open(tmp_path / "out" / "large").todense().tolist() == (-frame.groupby("user").size()).tolist()


@pytest.mark.parametrize(
    ("values", "edges"),
    [
        (np.array([2**60, 2**60 + 1, 2**60 + 2, -5]), [2**60, 2**60 + 1, 2**60 + 2]),
        (np.array([0, 3, 255], "u1"), [-1.5, 3, 255]),
        (np.array([-np.inf, 0.1, 0.3, np.inf], "f4"), [-np.inf, 0.1, 0.3, np.inf]),
        (np.linspace(0, 1, 41), np.linspace(0, 1, 11)),
    ],
)
def test_values_on_the_edges_of_bins(engine, values, edges):
    t = te.from_table({"x": values}, ["x"], bins={"x": edges}, unknown="drop", engine=engine)
    assert t.todense().tolist() == np.histogram(values, edges)[0].tolist()


@settings(max_examples=10)
@given(values=st.lists(st.integers(-2, 12).map(lambda number: number / 2), min_size=1))
def test_bins_as_in_numpy(engine, values):
    t = te.from_table({"x": values}, ["x"], bins={"x": [0, 1, 2.5, 5]}, unknown="drop", engine=engine)
    assert t.todense().tolist() == np.histogram(values, [0, 1, 2.5, 5])[0].tolist()
    assert t.labels["x"].equals(pd.IntervalIndex.from_breaks([0, 1, 2.5, 5], "left"))


@pytest.mark.parametrize("zone", [None, "Europe/Berlin", "Asia/Kolkata"])
@pytest.mark.parametrize("frequency", ["1D", "h", "MS", "W"])
def test_bins_of_a_frequency_as_in_pandas(engine, zone, frequency):
    frame = events(60)
    frame["time"] = frame.time if zone is None else frame.time.dt.tz_localize("UTC").dt.tz_convert(zone)
    rule = "W-MON" if frequency == "W" else frequency
    expected = frame.resample(rule, on="time", label="left", closed="left").units.sum()
    t = te.from_table(frame, ["time"], "units", bins={"time": frequency}, engine=engine)
    pd.testing.assert_index_equal(t.labels["time"], expected.index)
    assert t.todense().tolist() == expected.tolist()
    halves = te.from_table(frame, ["time"], bins={"time": ["2026-01-01", "2026-03-30", "2027"]}, engine=engine)
    assert halves.sel(time="2026-02-01") == (frame.time < "2026-03-30").sum()


def test_rows_that_are_left_out_add_no_labels(engine):
    table = {"a": ["x", None, "y", "z"], "b": ["p", "q", "?", "p"], "n": [decimal.Decimal("1.5")] * 4}
    t = te.from_table(table, ["a", "b"], "n", labels={"b": ["q", "p"]}, unknown="drop", skipna=True, engine=engine)
    assert (t.labels["a"].tolist(), t.todense().tolist()) == (["x", "z"], [[0, 1.5], [0, 1.5]])


def test_an_empty_table_starts_a_store(engine, tmp_path):
    options = {"dims": ["user", "time"], "bins": {"time": "D"}, "engine": engine}
    empty = te.from_table(events(0), store=tmp_path / "t", **options)
    assert empty.shape == (0, 0) and empty.append(te.from_table(events(9), **options)).sum() == 9


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dims": ["gap"]}, te.CoordinateError, "Row 1700: 'gap' is missing.*skipna"),
        ({"values": "gap"}, te.CoordinateError, "Row 1700: 'gap' is missing"),
        ({"labels": {"key": ["a"]}}, KeyError, "Row 1999: 'b' is not among.*unknown='drop'"),
        ({"labels": {"key": ["a", "b", "a"]}}, ValueError, "'a' is on 'key' more than once"),
        ({"labels": {"key": [1, 2]}}, TypeError, "string and int64"),
        ({"labels": {"gap": [1]}}, ValueError, "not among dims"),
        ({"duplicates": "error"}, te.DuplicateError, r"cell \(key='a'\)"),
        ({"dtype": "i1"}, OverflowError, r"sum at \(key='a'\) is 1999"),
        ({"dims": ["kee"]}, te.CoordinateError, "no column 'kee'.*'key', 'gap'"),
        ({"dims": ["key", "key"]}, ValueError, "different columns"),
        ({"values": "key"}, TypeError, "not numbers"),
        ({"bins": {"key": "1D"}}, TypeError, "for times"),
        ({"dims": "gap", "bins": {"gap": 10}}, TypeError, "linspace"),
        ({"dims": "gap", "bins": {"gap": [2, 1]}}, ValueError, "greater than"),
    ],
)
def test_bad_input(tiny, tmp_path, options, error, message):
    frame = pd.DataFrame({"key": ["a"] * 1999 + ["b"], "gap": np.where(np.arange(2000) == 1700, np.nan, 1)})
    with pytest.raises(error, match=message):
        te.from_table(frame, **{"dims": ["key"], **options}, store=tmp_path / "t", engine=tiny)
    with pytest.raises(FileNotFoundError):
        te.open(tmp_path / "t")


@pytest.mark.parametrize("second", ["2026-01-02", "2026-01-02T06:30:00"])
def test_a_list_of_numpy_dates(engine, second):
    times = [np.datetime64("2026-01-01"), np.datetime64(second)]
    t = te.from_table({"time": times, "n": [3, 4]}, ["time"], "n", bins={"time": "1D"}, engine=engine)
    assert list(t.labels["time"]) == list(pd.date_range("2026-01-01", periods=2))
    assert t.todense().tolist() == [3, 4]


@pytest.mark.parametrize("labels", [None, {"station": ["a", "b"]}])
def test_each_output_has_its_own_fill_value(engine, labels):
    rows = {"station": ["a", "a", "b"], "day": [1, 1, 2], "err": [1.0, 3.0, 5.0]}
    outputs = {"n": ("err", "count"), "mse": ("err", "mean"), "rows": (None, "sum")}

    def build(fill_value, values=outputs, **options):
        dims = ["station", "day"] if labels is None else ["station"]
        return te.from_table(rows, dims, values, labels=labels, fill_value=fill_value, engine=engine, **options)

    with pytest.raises(ValueError, match=r"output 'n'.*int64.*fill_value=\{'n': 0, 'mse': np.nan, 'rows': 0\}"):
        build(np.nan)
    made = build({"n": -1, "mse": np.nan})
    np.testing.assert_equal([each.fill_value for each in made.values()], [-1, np.nan, 0])
    np.testing.assert_equal(made["n"].todense(), [2, 1] if labels else [[2, -1], [-1, 1]])
    np.testing.assert_equal(made["mse"].todense(), [2, 5] if labels else [[2, np.nan], [np.nan, 5]])
    assert np.isnan(build(np.nan, dtype=float)["n"].fill_value)
    with pytest.raises(ValueError, match=r"'mean', which is not an output.*'n', 'mse'"):
        build({"mean": np.nan})
    with pytest.raises(TypeError, match="For one tensor"):
        build({"err": np.nan}, "err")


def test_a_first_day_of_whole_numbers_needs_a_dtype_if_fractions_follow(engine, tmp_path):
    def day(units, **options):
        return te.from_table({"shop": ["Oslo"], "units": [units]}, "shop", "units", engine=engine, **options)

    with pytest.raises(ValueError, match="int64 cannot hold"):
        day(2, store=tmp_path / "whole").append(day(0.5))
    assert day(2, store=tmp_path / "floats", dtype=float).append(day(0.5)).todense().tolist() == [2.5]
