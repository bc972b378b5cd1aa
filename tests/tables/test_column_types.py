"""The types that the columns of text, of Parquet and of Python objects get."""

import csv
import datetime
import decimal
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.formats.entries import saved

GRID = xr.DataArray([10, 20], {"x": [0, 1]}, name="v")
DAYS = [pd.Timestamp("2026-02-01"), pd.Timestamp("2026-02-13")]


def totals(table, dim="k", values="n", **options):
    tensor = te.from_table(table, dim, values, **options)
    return {label: total for label, total in zip(tensor.labels[dim], tensor.todense().tolist(), strict=True) if total}


def column(folder, cells, delimiter=",", repeats=1):
    """The first cell comes `repeats` times, so that the others are in later chunks."""
    rows = [cells[0]] * (repeats - 1) + list(cells)
    return saved(
        folder, "t.csv", "".join(delimiter.join(row) + "\n" for row in ["kxn", *((k, "0", "1") for k in rows)])
    )


@pytest.mark.parametrize("repeats", [1, 1500])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12E5901", "34E7702"], None),
        (["1.1", "1.10"], None),
        (["9007199254740992", "9007199254740993", "7.0"], None),
        (["9007199254740993", "0.5"], None),
        (["7", "7.0"], None),
        (["7", "007"], None),
        (["7", "+7"], None),
        (["0", "-0"], None),
        (["1000", "1e3"], None),
        (["1", "0x1"], None),
        (["0.00001", "1e-05"], None),
        (["-1", "18446744073709551615"], None),
        (["1", "1" * 30], None),
        (["1", "true"], None),
        (["US", "NA"], None),
        (["01/02/2026", "13/02/2026"], None),
        (["1", "\uff11"], None),
        (["-3", "9007199254740993"], [-3, 2**53 + 1]),
        (["1", "18446744073709551615"], [1, 2**64 - 1]),
        (["7", "0.25"], [7.0, 0.25]),
        (["7.0", "1e-05", "0.30000000000000004"], [7.0, 1e-5, 0.1 + 0.2]),
        (["TRUE", "FALSE"], [True, False]),
    ],
)
def test_keys_stay_as_typed_unless_they_print_back(tmp_path, tiny, cells, expected, repeats):
    path, expected = column(tmp_path, cells, repeats=repeats), expected or cells
    passed = te.sample(GRID, path, engine=tiny).collect()["k"].to_pylist()[repeats - 1 :]
    assert (passed, list(map(type, passed))) == (expected, list(map(type, expected)))
    assert te.from_table(path, "k", engine=tiny).labels["k"].tolist() == sorted(expected)


def test_decimal_marks_in_keys(tmp_path):
    assert totals(column(tmp_path, ["1,5", "2"], ";")) == {1.5: 1, 2: 1}
    assert totals(column(tmp_path, ['"1,5"', "2"])) == {"1,5": 1, "2": 1}
    path = column(tmp_path, ["1.234", "1234"], ";")
    assert totals(path) == {"1.234": 1, "1234": 1}
    assert totals(path, decimal=".") == {1.234: 1, 1234: 1}
    with pytest.raises(te.FormatError, match="line 2.*decimal="):
        totals(path, "x", "k")
    assert totals(path, "x", "k", decimal=",") == {0: 2468}


def test_types_that_are_given(tmp_path):
    path = column(tmp_path, ["007", "12", "7"])
    assert totals(path, types={"K": int}) == totals(path, labels={"k": [7, 12]}) == {7: 2, 12: 1}
    assert te.from_table(path, "k", "n", types={"n": "float32"}).dtype == np.float32
    path = column(tmp_path, ["12", "7"])
    frame = pd.read_csv(path)
    assert totals(path, types={"k": str}) == totals(frame, types={"k": str}) == {"12": 1, "7": 1}
    assert totals(path, labels={"k": ["007", "7", "12"]}) == {"7": 1, "12": 1}
    assert te.sample(GRID, frame, types={"k": str}).to_pandas()["k"].tolist() == ["12", "7"]
    assert totals({"k": [20260201, 20260213], "n": [1, 1]}, types={"k": "%Y%m%d"}) == dict.fromkeys(DAYS, 1)
    with pytest.raises(te.FormatError, match="'k' cannot be converted to int64.*'a'"):
        totals({"k": ["a"], "n": [1]}, types={"k": int})
    with pytest.raises(TypeError, match=r"types\['k'\]"):
        totals(path, types={"k": "words"})
    with pytest.raises(te.CoordinateError, match="types= names 'kk'"):
        totals(path, types={"kk": str})


def test_shared_columns_get_one_type(tmp_path):
    graph = te.from_table(saved(tmp_path, "t.csv", "a,b\n7,007\n12,7\n"), ["a", "b"], shared=("a", "b"))
    assert graph.labels["a"].tolist() == graph.labels["b"].tolist() == ["007", "12", "7"]


def test_a_file_without_a_header(tmp_path):
    path = saved(tmp_path, "t.csv", "anna,tea\nbob,tea\n")
    assert totals(path, "1", None, header=False) == {"tea": 2}
    with pytest.raises(te.CoordinateError, match="no column 'user'.*t.csv.*'anna', 'tea'"):
        totals(path, "user", None)


def test_text_that_may_be_misread(tmp_path):
    assert totals(saved(tmp_path, "t.csv", 'x,k,n\na, tea,1\n b ,tea ,2\nc, "tea",4\n')) == {"tea": 7}
    assert totals(saved(tmp_path, "t.csv", "k\nSmith, John\nNew York\n"), values=None) == {
        "Smith, John": 1,
        "New York": 1,
    }
    assert totals(saved(tmp_path, "t.csv", "k,x\nab,cd\n1,2\n3,4\n"), values=None)["ab"] == 1
    assert totals(saved(tmp_path, "t.csv", "k,x\nz,a\n# 1,b\n% done,c\n"), values=None).keys() == {"z", "# 1", "% done"}
    for content, message in {
        "k,n\n東京,1\n".encode("cp932"): "line 2.*encoding=",
        "k,n\n\u0447\u0430\u0439,1\n".encode("cp1251"): "line 2.*encoding=",
        "k,n\nanna,five\nbob,2\n": "line 2.*'five'",
        "x,k,n\nanna,tea,1,5\nbob,tea,2,5\n": "line 1.*3 names.*4 cells",
    }.items():
        with pytest.raises(te.FormatError, match=message):
            totals(saved(tmp_path, "t.csv", content))


@pytest.mark.parametrize("repeats", [1, 1500])
@pytest.mark.parametrize(
    "cells",
    [
        ["2026-02-01", "2026-02-13"],
        ["2026-02-01", "2026-02-13T23:59:59.123456789"],
        ["01/02/2026", "13/02/2026 9:30"],
        ["2/1/2026", "2/13/2026 11:30 PM"],
        ["01.02.2026", "13.02.2026"],
        ["2026/2/1", "13 Feb 2026"],
    ],
)
def test_dates_as_people_write_them(tmp_path, tiny, cells, repeats):
    found = totals(column(tmp_path, cells, repeats=repeats), bins={"k": "1D"}, engine=tiny)
    assert found == dict(zip(DAYS, [repeats, 1], strict=True))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2026-02-01", "2026-02-30"], "line 901: .*'k' is '2026-02-30'"),
        (["2026-02-01 10:00+01:00", "soon"], "line 901: .*'soon'"),
        (["01/02/2026", "02/02/2026"], "line 2: .*day or the month first.*types="),
        (["13/02/2026", "02/13/2026"], "line 2: .*day first.*line 901|line 901: .*'02/13/2026'"),
        (["2026-02-01 10:00Z", "2026-02-01 10:00"], "line 901: .*no UTC offset"),
        (["2026-02-01 10:00+01:00", "2026-07-01 10:00+02:00"], "line 901: .*timezone="),
    ],
)
def test_dates_that_are_wrong_or_ambiguous(tmp_path, tiny, cells, message):
    with pytest.raises(te.FormatError, match=message):
        totals(column(tmp_path, cells, repeats=899), bins={"k": "1D"}, engine=tiny)


def test_times_are_binned_by_their_own_clock(tmp_path):
    options = {"bins": {"k": "1D"}}
    assert totals(column(tmp_path, ["01/02/2026"]), types={"k": "%d/%m/%Y"}, **options) == {DAYS[0]: 1}
    assert totals(column(tmp_path, ["2026-02-01 23:00:00 UTC"]), **options) == {DAYS[0].tz_localize("UTC"): 1}
    for zone, times in {
        "Asia/Tokyo": ["02-01 08:00", "02-01 10:00"],
        "Europe/Paris": ["02-01 00:30", "07-01 00:30"],
    }.items():
        naive = pd.DataFrame({"k": pd.to_datetime([f"2026-{time}" for time in times]), "n": 1})
        frame = naive.assign(k=naive.k.dt.tz_localize(zone))
        frame.to_csv(path := tmp_path / "t.csv")
        expected = frame.groupby(frame.k.dt.normalize()).n.sum().to_dict()
        for table in path, naive, frame.assign(k=frame.k.dt.tz_convert("UTC")):
            assert totals(table, timezone=zone, **options) == expected
        if zone == "Asia/Tokyo":
            assert totals(path, **options) == expected
    named = column(tmp_path, ["2026-02-01 00:30 CET"])
    assert totals(named, types={"k": "%Y-%m-%d %H:%M %Z"}) == {pd.Timestamp("2026-01-31 23:30Z"): 1}
    with pytest.raises(te.FormatError, match="2026-10-25 02:30.*Leave timezone= out"):
        totals(column(tmp_path, ["2026-10-25 02:30"]), timezone="Europe/Oslo", **options)
    with pytest.raises(ValueError, match="timezone must be"):
        totals(path, timezone="Mars/Olympus")


@given(st.data())
def test_any_text_comes_back_as_it_was_written(tmp_path, tiny, data):
    words = st.text(st.sampled_from('ab1 ,;"\n\r#\\\té\u2212'), max_size=6).map(lambda text: f"x{text}y")
    words |= st.sampled_from(['"', '"a" b', "#b", "\n."])
    pool, random = (
        data.draw(st.lists(words, min_size=1, max_size=6)),
        np.random.default_rng(data.draw(st.integers(0, 9))),
    )
    rows = [[pool[a], x, pool[b]] for a, x, b in random.integers(0, [len(pool), 2, len(pool)], (300, 3)).tolist()]
    style = {"delimiter": data.draw(st.sampled_from(",;\t|")), "quoting": data.draw(st.sampled_from([0, 1, 2]))}
    with open(path := tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **style).writerows([["k", "x", "note"], *rows])
    if data.draw(st.booleans()):
        path = saved(tmp_path, "t.csv.gz", gzip.compress(path.read_bytes()))
    table = te.sample(GRID, path, engine=tiny).collect()
    assert [list(row.values()) for row in table.to_pylist()] == [[*row, 10 + 10 * row[1]] for row in rows]
    assert te.gather(np.arange(2), path, columns="x", engine=tiny).collect().tolist() == [row[1] for row in rows]


def test_text_on_a_cluster(tmp_path, on_cluster):
    path = column(tmp_path, ["a", "b"], repeats=50_000)
    assert totals(path, engine=on_cluster) == {"a": 50_000, "b": 1}
    with pytest.raises(te.CoordinateError, match="line 50002: 'b'"):
        totals(path, labels={"k": ["a"]}, engine=on_cluster)


def test_text_in_several_files(tmp_path):
    saved(tmp_path, "a.csv", "k,n,other\n7,1,x\n")
    saved(tmp_path, "b.csv", "N;K\n0,5;007\n")
    saved(tmp_path, "c.csv", "k,n\n")
    assert totals(tmp_path) == {"7": 1, "007": 0.5}
    saved(tmp_path, "d.csv", "n,x\n1,2\n")
    with pytest.raises(te.FormatError, match="d.csv has no column 'k'"):
        totals(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("keys", [["01234", "1234", "K1A"], ["01", "1"], [1, 2**64 - 1], [-1, 5]])
def test_the_keys_in_the_names_of_folders(tmp_path, keys, suffix):
    for key in keys:
        (folder := tmp_path / f"k={key}").mkdir()
        getattr(pl.DataFrame({"n": [1]}), f"write_{suffix}")(folder / f"part.{suffix}")
    assert totals(tmp_path) == dict.fromkeys(keys, 1)


def test_decimals_are_rounded_correctly():
    table = pa.table({"x": pa.array([decimal.Decimal(n) / 10 for n in range(10)], pa.decimal128(18, 6))})
    tenths = [n / 10 for n in range(11)]
    assert te.from_table(table, "x", bins={"x": tenths}).todense().tolist() == [1] * 10
    grid = xr.DataArray(range(11), {"x": tenths}, name="v")
    assert te.sample(grid, table, method="exact").collect()["v"].to_pylist() == list(range(10))


@pytest.mark.parametrize("keys", [["1234567890123456.78", "1234567890123456.79"], ["1" * 23, "2"]])
def test_long_decimals_are_not_merged(keys):
    table = {"k": list(map(decimal.Decimal, keys)), "n": [1, 1]}
    with pytest.raises(te.FormatError, match="too many digits.*types="):
        totals(table)
    assert totals(table, types={"k": str}) == dict.fromkeys(keys, 1)
    assert totals(pa.table({"k": pa.array([decimal.Decimal("0.1")], pa.decimal128(38, 6)), "n": [1]})) == {0.1: 1}


def test_columns_that_are_not_read_may_have_any_type():
    frame = pl.DataFrame({"k": ["a"], "n": [1], "other": pl.Series([1], dtype=pl.Int128)})
    assert totals(frame) == totals(frame.lazy()) == {"a": 1}


def test_advice_for_batches_and_files_that_differ(tmp_path):
    options = {"dims": "k", "bins": {"k": "1D"}}
    stored = te.from_table(column(tmp_path, ["2026-03-28 23:30+01:00"]), store=tmp_path / "t", **options)
    with pytest.raises(ValueError, match="name of the place's zone"):
        stored.append(te.from_table(column(tmp_path, ["2026-04-01 00:30+02:00"]), **options))
    files = [saved(tmp_path, f"{k[:4]}.csv", f"k,n\n{k},1\n") for k in ("2026-02-01 10:00:00.123456789", "9999-12-31")]
    assert len(totals(files)) == 2
    with pytest.raises(te.FormatError, match="9999.csv, line 2.*nanoseconds"):
        totals(files, bins={"k": "YS"})
    with pytest.raises(te.FormatError, match="one by one"):
        totals([saved(tmp_path, "a.csv", "k,n\na,2.125\n"), saved(tmp_path, "b.csv", "k;n\nb;4,5\n")])


def test_an_offset_of_half_an_hour_is_written_so_that_polars_reads_it(tmp_path):
    te.sample(GRID, column(tmp_path, ["2026-02-01 10:00+05:30"])).to_parquet(path := tmp_path / "t.parquet")
    assert pl.read_parquet(path)["k"][0] == pd.read_parquet(path).k[0] == pd.Timestamp("2026-02-01 04:30Z")


def test_a_named_range_index(tmp_path):
    frame = pd.DataFrame({"n": [3, 4]}, pd.RangeIndex(2, name="x"))
    frame.to_parquet(path := tmp_path / "t.parquet")
    for table in frame, path, pa.table(frame):
        assert totals(table, "x") == {0: 3, 1: 4}
        assert te.from_coords(table, "n", 2).todense().tolist() == [3, 4]
        pd.testing.assert_frame_equal(te.sample(GRID, table).to_pandas(), frame.assign(v=[10, 20]))
        te.sample(GRID, table).to_parquet(out := tmp_path / "out.parquet", overwrite=True)
        pd.testing.assert_frame_equal(pd.read_parquet(out), frame.assign(v=[10, 20]))


def test_nan_is_a_missing_value_in_every_table(tmp_path):
    columns = {"k": ["a", "a"], "n": [1.0, np.nan]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    files = tmp_path / "t.parquet", saved(tmp_path, "t.csv", "k,n\na,1\na,NaN\n")
    for table in columns, pd.DataFrame(columns), pa.table(columns), pl.DataFrame(columns), *files:
        assert totals(table, skipna=True) == {"a": 1}
        with pytest.raises(te.CoordinateError, match="'n' is missing.*skipna"):
            totals(table)


@pytest.mark.parametrize("order", [1, -1])
def test_python_objects_lose_nothing(order):
    times = [datetime.date(2026, 2, 1), datetime.datetime(2026, 2, 1, 9, 30)]
    columns = {"k": times[::order], "n": [1, 1]}
    for table in columns, pd.DataFrame(columns):
        assert totals(table) == dict.fromkeys(map(pd.Timestamp, times), 1)
    assert totals({"k": [np.datetime64("2026-02-01")], "n": [1]}) == {DAYS[0]: 1}
    assert totals(pd.DataFrame({"k": [pd.NA, "a"], "n": 1}, dtype=object), skipna=True) == {"a": 1}
    rows = [{"k": key, "n": 1} for key in (2**53 + 1, None, 2**53)]
    assert totals(rows, skipna=True) == {2**53: 1, 2**53 + 1: 1}


def test_parquet_files_that_differ(tmp_path):
    def parts(*columns):
        for number, each in enumerate(columns):
            pq.write_table(pa.table({"n": [1], **each}), tmp_path / f"{number}.parquet")
        return tmp_path

    noon = pd.Timestamp("2026-02-01 12:00", tz="UTC")
    assert totals(parts({"k": [noon]}, {"k": [noon.tz_convert("Asia/Tokyo")]})) == {noon: 2}
    assert totals(parts({"k": pa.array(["a"]).dictionary_encode()}, {"k": ["b"]})) == {"a": 1, "b": 1}
    assert totals(parts({"k": [1], "other": [1]}, {"k": [2.0], "other": ["x"]})) == {1: 1, 2: 1}
    with pytest.raises(te.FormatError, match="'k' holds int64 in .*0.parquet.*9007199254740993.*one type"):
        totals(parts({"k": [2**53 + 1]}, {"k": [2.0]}))
    with pytest.raises(te.FormatError, match="'k' holds string in .*1.parquet, but int64"):
        totals(parts({"k": [1]}, {"k": ["a"]}))
