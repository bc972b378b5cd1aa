"""What is written as Parquet is read back equal by pandas, Polars, DuckDB, dask and this package."""

import datetime as dt
import threading
from decimal import Decimal
from functools import partial

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import tensor_engine as te
from tensor_engine.tables import parquet_output
from tests.support import assert_same, files_under

GRID = xr.DataArray([10.0, 20.0, 40.0], {"x": [0, 1, 2]}, name="depth")
TEXTS = ["", "007", 'a "b",\né', "x" * 300]
TIMES = [dt.datetime(1969, 12, 31, 23, 59, 59), dt.datetime(2026, 3, 29, 1, 30)]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
#: Each column's type, and the values that its cells are drawn from besides null.
COLUMNS = {
    **{name: (pa.type_for_alias(name), [np.iinfo(name).min, 1, np.iinfo(name).max]) for name in INTEGERS},
    **{f"float{bits}": (pa.type_for_alias(f"float{bits}"), [-0.5, 3.0, np.inf]) for bits in (32, 64)},
    "bool": (pa.bool_(), [False, True]),
    "null": (pa.null(), []),
    "string": (pa.string(), TEXTS),
    "large.string": (pa.large_string(), TEXTS),
    "view": (pa.string_view(), TEXTS),
    "binary": (pa.binary(), [b"", b"\0\xff"]),
    "fixed_binary": (pa.binary(2), [b"ab", b"\0\xff"]),
    "decimal": (pa.decimal128(18, 6), [Decimal("0.100000"), Decimal("-123456789012.000001")]),
    "date": (pa.date32(), [each.date() for each in TIMES]),
    "time": (pa.time64("us"), [each.time() for each in TIMES]),
    **{f"timestamp_{unit}": (pa.timestamp(unit), TIMES) for unit in ("s", "ms", "us", "ns")},
    "zoned": (pa.timestamp("us", "Asia/Tokyo"), TIMES),
    "duration": (pa.duration("us"), [dt.timedelta(0), dt.timedelta(-3, 5)]),
    "category": (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    "list": (pa.list_(pa.int64()), [[], [1, None, 3]]),
    "fixed_list": (pa.list_(pa.float64(), 2), [[1.0, 2.0], [3.0, 4.0]]),
    "struct": (pa.struct({"a": pa.int32(), "b": pa.string()}), [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
}


def by_pandas(path):
    return pa.Table.from_pandas(pd.read_parquet(path, dtype_backend="pyarrow"))


def by_dask(path):
    return pa.Table.from_pandas(dd.read_parquet(path, dtype_backend="pyarrow").compute(scheduler="sync"))


def by_duckdb(path):
    with duckdb.connect() as database:
        return pa.table(database.read_parquet(str(path / "*.parquet" if path.is_dir() else path)))


READERS = {
    "pyarrow": lambda path: pq.read_table(path, page_checksum_verification=True),
    "pandas": by_pandas,
    "Polars": lambda path: pl.read_parquet(path).to_arrow(),
    "DuckDB": by_duckdb,
    "dask": by_dask,
    "tensor_engine": lambda path: te.sample(GRID.rename("again"), path).collect(),
}


def assert_read_back(path, expected):
    for reader, read in READERS.items():
        found = read(path)
        for name, column in zip(expected.column_names, expected.columns, strict=True):
            if reader == "DuckDB" and pa.types.is_duration(
                column.type
            ):  # Parquet has no such type but in Arrow's notes.
                column = column.cast(pa.int64())
            assert found[name].to_pylist() == column.to_pylist(), (reader, name)
    for frame in pd.read_parquet(path), dd.read_parquet(path).compute(scheduler="sync"):
        assert list(frame) == expected.column_names and len(frame) == len(expected)


@pytest.mark.parametrize(("seed", "count", "memory"), [(0, 0, 2**24), (1, 1, 2**24), (2, 900, 2**20), (3, 900, 2**24)])
def test_every_type_of_column_is_read_back(tiny, scratch, tmp_path, seed, count, memory):
    random = np.random.default_rng(seed)
    columns = {"x": pa.array(random.integers(0, 3, count))}
    for name, (kind, values) in COLUMNS.items():
        columns[name] = pa.array([[*values, None][i] for i in random.integers(0, len(values) + 1, count)], kind)
    table, path = pa.table(columns), tmp_path / "t.parquet"
    with te.Engine(memory=memory, scratch=scratch, workers=2) as engine:
        te.sample(GRID, table, engine=engine).to_parquet(path)
    assert path.is_dir() == (memory == 2**20)
    assert_read_back(path, table.append_column("depth", pa.array(GRID.values[columns["x"].to_numpy()])))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"])
def test_every_type_of_tensor_is_read_back(engine, tmp_path, dtype):
    dense = np.random.default_rng(0).integers(0, 100, (3, 40)).astype(dtype)
    dense *= 1 + 2j if dense.dtype.kind == "c" else True
    te.write(te.asarray(dense, engine=engine), path := tmp_path / "t.parquet")
    assert_same(te.read(path).todense(), dense)
    values = dense[dense != 0]
    parts = [values.real, values.imag] if dense.dtype.kind == "c" else [values]
    for reader, read in list(READERS.items())[:-1]:
        found = [column.to_numpy().tolist() for column in read(path).columns[: 2 + len(parts)]]
        assert found == [each.tolist() for each in (*dense.nonzero(), *parts)], reader


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(TEXTS[:3]),
        pd.CategoricalIndex(["b", "c", "a"], ["c", "b", "a"], ordered=True),
        pd.date_range("2026-01-01", periods=3, tz="Asia/Tokyo"),
        pd.period_range("2026-01", periods=3, freq="M"),
        pd.interval_range(0, 3),
        pd.to_timedelta([1, 2, 3], "h"),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_are_read_back(engine, tmp_path, labels):
    t = te.asarray([4, 5, 6], engine=engine).with_labels({"label": labels})
    t.to_table().to_parquet(path := tmp_path / "t.parquet")
    for frame in pd.read_parquet(path), dd.read_parquet(path).compute(scheduler="sync"):
        assert frame.label.tolist() == labels.tolist()
    assert pl.read_parquet(path)["value"].to_list() == by_duckdb(path)["value"].to_pylist() == [4, 5, 6]


@pytest.mark.parametrize(
    "index", [None, [7, 8, 9], pd.MultiIndex.from_arrays([[1, 2, 3], list("abc")], names=[None, "k"])]
)
@pytest.mark.parametrize("in_dask", [False, True])
def test_an_index_without_a_name_leaves_no_trace(engine, tmp_path, index, in_dask):
    frame = pd.DataFrame({"x": [2, 0, 1]}, index)
    if in_dask:
        frame.to_parquet(tmp_path / "in.parquet") if frame.index.nlevels > 1 else dd.from_pandas(frame, 2).to_parquet(
            tmp_path / "in.parquet"
        )
    te.sample(GRID, tmp_path / "in.parquet" if in_dask else frame, engine=engine).to_parquet(
        path := tmp_path / "t.parquet"
    )
    for found in pd.read_parquet(path), dd.read_parquet(path).compute(scheduler="sync"):
        assert found.to_dict("list") == {"x": [2, 0, 1], "depth": [40, 10, 20]}
        assert list(found.index) == (list("abc") if frame.index.nlevels > 1 else [0, 1, 2])


@pytest.mark.parametrize("rows", [100, 70_000])
def test_files_with_other_categories(engine, tmp_path, rows):
    (tmp_path / "in").mkdir()
    names = [f"{part}{row % 100}" for part in "ab" for row in range(rows)]
    for part in range(2):
        frame = pd.DataFrame({"x": 1, "name": pd.Categorical(names[part * rows :][:rows])})
        frame.to_parquet(tmp_path / "in" / f"{part}.parquet")
    te.sample(GRID, tmp_path / "in", engine=engine).to_parquet(path := tmp_path / "t.parquet")
    assert pd.read_parquet(path).name.dtype == "category"
    assert te.sample(GRID, tmp_path / "in", engine=engine).to_pandas().name.tolist() == names
    if rows == 100:
        assert_read_back(path, pa.table({"x": [1] * 200, "name": names, "depth": [20] * 200}))
    assert pd.read_parquet(path).name.tolist() == pl.read_parquet(path)["name"].to_list() == names


def test_an_enum_of_polars_keeps_its_type(engine, tmp_path):
    frame = pl.DataFrame({"x": [0, 1], "size": pl.Series(["small", "large"], dtype=pl.Enum(["small", "mid", "large"]))})
    te.sample(GRID, frame, engine=engine).to_parquet(path := tmp_path / "t.parquet")
    assert pl.read_parquet(path).schema["size"] == frame.schema["size"]
    assert_read_back(path, pa.table({"x": [0, 1], "size": ["small", "large"], "depth": [10, 20]}))


@pytest.mark.parametrize("shape", [(3, 2), (3, 2, 4)])
def test_rows_outside_with_dimensions_that_come_along_whole(engine, tmp_path, shape):
    cells = np.random.default_rng(0).random(shape)
    grid = xr.DataArray(cells, dims=["x", "y", "z"][: len(shape)], name="v")
    te.sample(grid, {"x": [2, 9, 0]}, outside="fill", engine=engine).to_parquet(path := tmp_path / "t.parquet")
    for reader, read in list(READERS.items())[:-1]:
        assert read(path)["v"].to_pylist() == [cells[2].tolist(), None, cells[0].tolist()], reader
    assert te.sample(GRID, path, outside="fill").collect()["v"].null_count == 1
    sampled = partial(te.sample, grid, {"x": [2, 9, 0]}, outside="fill", engine=engine)
    for frame in sampled().to_pandas(), sampled().to_dask().compute(scheduler="sync"):
        assert frame.v.isna().tolist() == [False, True, False]


def test_tasks_encode_the_row_groups_of_one_file(scratch, tmp_path, monkeypatch):
    threads, real = set(), parquet_output._parquet_file

    def noted(schema, batches):
        threads.update([threading.current_thread()] * bool(batches))
        return real(schema, batches)

    monkeypatch.setattr(parquet_output, "_parquet_file", noted)
    dense = np.random.default_rng(0).random((600, 1000))
    with te.Engine(memory="16MiB", scratch=scratch, workers=2) as engine:
        te.write(te.asarray(dense, engine=engine), path := tmp_path / "t.parquet")
    assert threads and threading.current_thread() not in threads
    assert pq.read_metadata(path).num_row_groups > 15 and pq.read_metadata(path).num_rows == dense.size
    for reader in "pyarrow", "Polars", "DuckDB":
        assert_same(READERS[reader](path)["value"].to_numpy(), dense.ravel())
    # A filter goes by the statistics of the row groups.
    assert pq.read_table(path, filters=[("dim_0", "=", 599)])["value"].to_pylist() == dense[599].tolist()


def test_workers_of_a_cluster_encode_one_file(on_cluster, scratch, tmp_path):
    x = np.random.default_rng(0).integers(0, 3, 200_000)
    te.sample(GRID, {"x": x}, engine=on_cluster).to_parquet(path := tmp_path / "t.parquet")
    assert pq.read_metadata(path).num_row_groups > 1 and not files_under(scratch)
    assert_same(pq.read_table(path)["depth"].to_numpy(), GRID.values[x])
