"""Parquet as pandas, dask, pyarrow and Polars write it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import tensor_engine as te

pytestmark = pytest.mark.filterwarnings("ignore:The DataFrame has non-str")

R = [[0, 0, 5], [3, 4, 0]]
CELLS = pd.DataFrame({"user": [0, 1, 1], "item": [2, 0, 1], "n": [5, 3, 4]})
BOTH = CELLS.set_index(["user", "item"])
RANGED = pd.DataFrame({"item": [2, 0, 1, 1, 0], "n": [1, 2, 3, 4, 5]}, pd.RangeIndex(9, -1, -2, name="user"))


def dense(frame, axes, value="n"):
    cells = np.zeros([int(frame[axis].astype(int).max()) + 1 for axis in axes], np.int64)
    np.add.at(cells, tuple(frame[axis].astype(int) for axis in axes), 1 if value is None else frame[value])
    return cells.tolist()


def read(path, **options):
    return te.read(path, **options).todense().tolist()


def advice_in(error):
    return eval(f"dict({str(error).partition('as in ')[2].rstrip('.')})")


FRAMES = {
    "groupby": CELLS.groupby(["user", "item"]).sum(),
    "one level": CELLS.set_index("user"),
    "unnamed": CELLS.set_axis([7, 3, 5]),
    "unnamed levels": CELLS.set_axis(pd.MultiIndex.from_arrays([[7, 3, 5], list("abc")])),
    "partly named": CELLS.set_axis([7, 3, 5]).set_index("user", append=True),
    "categorical": CELLS.astype({"user": "category", "item": pd.CategoricalDtype([2, 9, 1, 0])}).set_index(
        ["user", "item"]
    ),
    "nullable": CELLS.astype("Int32").set_index(["user", "item"]),
    "numbers as names": BOTH.rename_axis([0, 1]),
    "tuples as names": BOTH.rename_axis([("a", "b"), 1.5]),
    "one name twice": BOTH.rename_axis(["a", "a"]),
    "kept as columns": CELLS.set_index(["user", "item"], drop=False),
    "the value has a level's name": BOTH.rename_axis(["user", "n"]),
    "size": CELLS.loc[CELLS.index.repeat(CELLS.n)].groupby(["user", "item"]).size().to_frame(),
}


@pytest.mark.parametrize("index", [None, True])
@pytest.mark.parametrize("kind", FRAMES)
def test_a_named_index_comes_first_and_an_unnamed_one_is_left_out(tmp_path, kind, index):
    FRAMES[kind].to_parquet(tmp_path / "t.parquet", index=index, row_group_size=2)
    if pq.read_schema(tmp_path / "t.parquet").names.count("a") == 2:
        pytest.skip("this pyarrow writes two columns of one name, and cannot read them back")
    assert read(tmp_path / "t.parquet") == R


@pytest.mark.parametrize("kind", ["one level", "unnamed"])
def test_an_index_that_dask_writes(tmp_path, kind):
    dd.from_pandas(FRAMES[kind], 2).to_parquet(tmp_path, write_metadata_file=True)
    assert read(tmp_path) == R


def test_an_unnamed_index_is_known_without_the_note(tmp_path):
    dd.from_pandas(CELLS, 1).to_parquet(tmp_path / "dask")
    pl.read_parquet(tmp_path / "dask/part.0.parquet").write_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == R


def test_a_range_that_is_only_in_the_metadata(tmp_path, engine):
    expected = dense(RANGED.reset_index(), ["user", "item"])
    RANGED.to_parquet(tmp_path / "t.parquet", row_group_size=2)
    assert pq.read_schema(tmp_path / "t.parquet").names == ["item", "n"]
    ds.write_dataset(pa.table(RANGED), tmp_path / "split", format="parquet", max_rows_per_file=2, max_rows_per_group=2)
    (tmp_path / "mixed").mkdir()
    for number, (rows, index) in enumerate([(RANGED[:0], None), (RANGED[:2], None), (RANGED[2:], True)]):
        rows.to_parquet(tmp_path / f"mixed/{number}.parquet", index=index)
    for name in "t.parquet", "split", "mixed":
        assert read(tmp_path / name) == expected
        assert te.gather(np.arange(10), tmp_path / name, columns="user").collect().tolist() == list(RANGED.index)
    # Whoever picks the columns, or gives a shape that the stored ones fill, has no use for it.
    assert read(tmp_path / "t.parquet", columns="item") == read(tmp_path / "t.parquet", shape=3) == [7, 7, 1]


def test_a_range_that_no_longer_fits_the_rows(tmp_path):
    pq.write_table(pa.table(RANGED)[:3], tmp_path / "t.parquet")
    assert pd.read_parquet(tmp_path / "t.parquet").index.name is None
    assert read(tmp_path / "t.parquet") == [2, 3, 1]
    RANGED.to_parquet(tmp_path / "hive", partition_cols=["item"])
    with pytest.raises(te.FormatError, match=r"'user'.*index=True.*columns="):
        te.read(tmp_path / "hive", value_column="n")
    assert read(tmp_path / "hive", columns="item") == [7, 7, 1]


def test_positions_count_the_columns_as_they_are_stored(tmp_path):
    BOTH.to_parquet(path := tmp_path / "t.parquet")
    assert read(path, columns=[1, 2], value_column=0) == read(path, columns=["user", "item"]) == R
    assert read(path, columns=["item", "n"]) == dense(CELLS, ["item", "n"], "user")


@pytest.mark.parametrize("kind", ["groupby", "one level", "unnamed", "partly named"])
def test_an_index_as_coordinates(tmp_path, kind):
    FRAMES[kind].to_parquet(tmp_path / "t.parquet")
    FRAMES[kind].drop(columns="n").to_parquet(tmp_path / "points.parquet")
    assert te.from_coords(tmp_path / "t.parquet", "n", (2, 3)).todense().tolist() == R
    assert te.gather(np.array(R), tmp_path / "points.parquet").collect().tolist() == [5, 3, 4]


def test_rows_are_counted_when_no_column_is_the_value(tmp_path):
    edges = pd.DataFrame({"source": [0, 2, 0], "target": [2, 1, 2]})
    for frame in edges, edges.set_index("source"), edges.set_index(["source", "target"]):
        frame.to_parquet(tmp_path / "t.parquet")
        with pytest.raises(te.FormatError, match="value_column=False"):
            te.read(tmp_path / "t.parquet")
        assert read(tmp_path / "t.parquet", value_column=False) == [[0, 0, 2], [0, 0, 0], [0, 1, 0]]


EVENTS = pd.DataFrame({"day": [0, 10, 2, 2], "shop": [1, 0, 1, 0], "i": [2, 0, 1, 1], "n": [5, 3, 4, 6]})


def as_spark_writes(path, keys):
    for values, rows in EVENTS.groupby(keys):
        folder = path.joinpath(*(f"{key}={value:02}" for key, value in zip(keys, values, strict=True)))
        folder.mkdir(parents=True)
        pq.write_table(pa.table(rows.drop(columns=keys).to_dict("list")), folder / "part-00000.c000.snappy.parquet")
        (folder / ".part-00000.c000.snappy.parquet.crc").write_bytes(b"crc")
    (path / "_SUCCESS").touch()


WRITERS = {
    "pandas": lambda path, keys: EVENTS.to_parquet(path, partition_cols=keys),
    "pyarrow": lambda path, keys: pq.write_to_dataset(pa.table(EVENTS.to_dict("list")), path, keys),
    "dask": lambda path, keys: dd.from_pandas(EVENTS, 2).to_parquet(path, partition_on=keys),
    "polars": lambda path, keys: pl.from_pandas(EVENTS).write_parquet(path, partition_by=keys),
    "spark": as_spark_writes,
}


@pytest.mark.parametrize("keys", [["day"], ["day", "shop"]])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_partition_key_is_a_column(tmp_path, writer, keys):
    WRITERS[writer](path := tmp_path / "v=1" / "t", keys)
    axes = ["day", "shop", "i"]
    for location in path, path / "**/*.parquet", path / "day=*/**/*.parquet":
        assert read(location, columns=axes) == dense(EVENTS, axes)
    assert read(path, columns=["i", "DAY"], value_column=False) == dense(EVENTS, ["i", "day"], None)
    assert read(path, columns="i", value_column="day") == dense(EVENTS, ["i"], "day")
    assert read(path, columns="i", value_column=-1) == dense(EVENTS, ["i"])
    assert te.sorted_coords(path, (11,), columns="day").collect().tolist() == [[0], [2], [10]]
    if writer == "polars":  # which keeps the keys in the files too
        assert read(path) == dense(EVENTS, axes)
        return
    read_back = [name for name in pq.read_table(path).column_names if name in axes]
    with pytest.raises(te.FormatError, match="day=0.*columns=") as caught:
        te.read(path)
    assert read(path, **advice_in(caught.value)) == dense(EVENTS, axes if writer == "pandas" else read_back)
    if writer != "pandas":  # which notes another order than it reads back
        assert read(path, value_column="n") == dense(EVENTS, read_back)


def test_partitions_whose_order_is_clear(tmp_path):
    CELLS.to_parquet(tmp_path / "a", partition_cols=["item"])
    BOTH.to_parquet(tmp_path / "b", partition_cols=["user"])
    assert read(tmp_path / "a") == read(tmp_path / "b") == R
    assert te.from_coords(tmp_path / "a", "n", (2, 3)).todense().tolist() == R


def test_a_key_that_the_axes_leave_no_room_for(tmp_path):
    CELLS.assign(part=["a", "b", "b"]).to_parquet(tmp_path / "two", partition_cols=["part"])
    with pytest.warns(UserWarning, match="'part'.*columns="):
        assert te.from_coords(tmp_path / "two", "n", (2, 3)).todense().tolist() == R
    with pytest.raises(te.FormatError, match="columns="):
        te.read(tmp_path / "two", shape=(2, 3))
    CELLS.assign(part=1).to_parquet(tmp_path / "one", partition_cols=["part"])
    assert read(tmp_path / "one") == R
    assert read(tmp_path / "one", columns=["part", "user", "item"])[1] == R


@pytest.mark.parametrize(("key", "message"), [(None, "missing"), ("a b/c", "'a b/c', not a number"), ("1_0", "'1_0'")])
def test_a_key_that_is_no_coordinate(tmp_path, key, message):
    pq.write_to_dataset(pa.table({"day": ["1", key], "i": [0, 1], "n": [1, 2]}), tmp_path, ["day"])
    with pytest.raises(te.FormatError, match=f"day=.*{message}"):
        te.read(tmp_path, columns=["day", "i"])


def test_frames_that_hold_no_coordinates_in_their_columns(tmp_path):
    pd.DataFrame(R).stack().to_frame("v").to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(te.FormatError, match="rename_axis"):
        te.read(path)
    pd.read_parquet(path).rename_axis(["a", "b"]).to_parquet(path)
    assert read(path) == R

    CELLS.pivot_table("n", "user", "item", "sum", fill_value=0).rename(columns=str).to_parquet(path)
    with pytest.raises(te.FormatError, match="numbered alike.*te.asarray"):
        te.read(path)
    with pytest.raises(te.FormatError, match="only text.*te.asarray"):
        te.read(path, format="dense")
    assert te.asarray(pd.read_parquet(path).to_numpy()).todense().tolist() == R


def test_a_last_column_of_times(tmp_path):
    CELLS.assign(when=pd.Timestamp("2020")).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(te.FormatError, match="'when'.*value_column="):
        te.read(tmp_path / "t.parquet")
