import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import tensor_engine as te
from tests.storage.s3 import s3, s3_server  # noqa: F401
from tests.support import distinct, files_under, random_points

DATA = np.arange(600.0).reshape(20, 30)
POINTS = random_points(0, DATA.shape, 3000)
VALUES = DATA[tuple(POINTS.T)].tolist()


def gathered(engine, points=POINTS):
    return te.gather(DATA, points, engine=engine).to_table()


def test_the_three_jobs_as_tables(tiny, scratch):
    points = distinct(POINTS)
    table = te.sorted_coords(POINTS, DATA.shape, engine=tiny).to_table().collect()
    assert table.to_pydict() == {"dim_0": points[:, 0].tolist(), "dim_1": points[:, 1].tolist()}
    dataset = xr.Dataset({"a": (("y", "x"), DATA), "b": (("y", "x"), DATA * 1j)})
    frame = te.sorted_values(dataset, POINTS, engine=tiny).to_table().to_pandas()
    assert list(frame) == ["y", "x", "a", "b_real", "b_imag"]
    assert frame.a.tolist() == frame.b_imag.tolist() == DATA[tuple(points.T)].tolist()
    rows = te.gather(DATA.reshape(20, 5, 6), [3, 1], axes=0, engine=tiny).to_table().collect()
    assert rows["value"].to_pylist() == DATA.reshape(20, 5, 6)[[3, 1]].tolist()
    assert not files_under(scratch)


def test_a_table_and_its_stream_are_used_once(engine):
    stream = te.gather(DATA, POINTS, engine=engine)
    table = stream.to_table()
    assert pa.RecordBatchReader.from_stream(table).schema == table.schema
    assert pl.DataFrame(table)["value"].to_list() == VALUES
    assert stream.stats.entries_out == table.stats.entries_out == len(POINTS)
    for use in (stream.collect, table.collect, table.__arrow_c_stream__):
        with pytest.raises(RuntimeError, match="used once"):
            use()


def test_no_rows_keep_their_columns(engine, tmp_path):
    gathered(engine, POINTS[:0]).to_parquet(tmp_path / "t.parquet")
    assert pq.read_table(tmp_path / "t.parquet").schema == pa.schema({"value": pa.float64()})
    assert list(gathered(engine, POINTS[:0]).to_dask().compute()) == ["value"]


def test_a_dask_frame_has_the_partitions_of_the_input(engine):
    frame = gathered(engine, da.from_array(POINTS, ((1000, 0, 2000), 2))).to_dask()
    assert frame.map_partitions(len).compute().tolist() == [1000, 0, 2000]
    assert frame.compute()["value"].tolist() == VALUES
    engine.close()
    with pytest.raises(RuntimeError, match="before the engine closes"):
        frame.compute()


def test_a_file_and_a_folder_of_parts_replace_each_other_only_when_told(engine, tiny, tmp_path):
    path = tmp_path / "t.parquet"
    for each in (tiny, tiny, engine, engine, tiny):
        gathered(each).to_parquet(path, overwrite=True)
        assert path.is_dir() == (each is tiny) and list(tmp_path.iterdir()) == [path]
        with pytest.raises(FileExistsError):
            gathered(each).to_parquet(path)
        with pytest.raises(te.CoordinateError):
            gathered(each, POINTS + 1).to_parquet(path, overwrite=True)
        assert pd.read_parquet(path)["value"].tolist() == VALUES
    (path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="something else"):
        gathered(engine).to_parquet(path, overwrite=True)


def test_parts_in_a_bucket(engine, tiny, s3):  # noqa: F811
    for each, points in (tiny, POINTS[:1000]), (engine, POINTS[:10]):
        stream = te.gather({"i": DATA.astype(int), "v": DATA}, points, engine=each).to_table()
        stream.to_parquet(f"{s3.url}/t.parquet", overwrite=True, storage_options=s3.options)
        assert (len(list(s3.storage().walk(""))) > 1) == (each is tiny)
        found = te.read(f"{s3.url}/t.parquet", value_column="v", storage_options=s3.options)
        assert found.sum() == sum(VALUES[: len(points)])
