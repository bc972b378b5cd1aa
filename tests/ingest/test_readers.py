"""Tables as coordinates: their names, their index, and Polars."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import xarray as xr

import tensor_engine as te

GRID = xr.DataArray(np.arange(9).reshape(3, 3), dims=("lat", "lon"))
R = [[0, 0, 5], [3, 4, 0]]
CELLS = pd.DataFrame({"user": [0, 1, 1], "item": [2, 0, 1], "n": [5, 3, 4]})


def saved(frame, path, **options):
    getattr(frame, f"to_{path.suffix[1:]}")(path, index=False, **options)
    return path


KINDS = {
    "pandas": lambda frame, _: frame,
    "pandas, indexed": lambda frame, _: frame.set_index(frame.columns[0]),
    "arrow": lambda frame, _: pa.table(frame),
    "arrow dataset": lambda frame, folder: ds.dataset(saved(frame, folder / "t.parquet")),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "polars, lazy": lambda frame, _: pl.from_pandas(frame).lazy(),
    "dask": lambda frame, _: dd.from_pandas(frame, 2),
    "dict": lambda frame, _: frame.to_dict("list"),
    "records": lambda frame, _: frame.to_records(index=False),
    "parquet": lambda frame, folder: saved(frame, folder / "t.parquet"),
    "csv": lambda frame, folder: saved(frame, folder / "t.csv"),
    "blocks": lambda frame, _: iter([frame[:1], pl.from_pandas(frame[1:]).lazy()]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_columns_are_matched_to_dimensions(tmp_path, kind):
    def gather(names, **options):
        frame = pd.DataFrame(dict(zip(names.split(), [[0, 1], [2, 0], [7, 7]], strict=False)))
        return te.gather(GRID, KINDS[kind](frame, tmp_path), **options).collect().tolist()

    assert gather("lon lat") == gather("LON Lat") == gather("lon lat depth") == [6, 1]
    assert gather("lat lon") == gather("a b") == gather("lon lat", columns=["lon", "lat"]) == [2, 3]
    with pytest.raises(te.CoordinateError, match="'longitude', 'latitude'.*'lat', 'lon'.*columns="):
        gather("longitude latitude")
    assert gather("longitude latitude", columns=["latitude", "longitude"]) == [6, 1]


def test_a_partition_key_is_matched_to_a_dimension(tmp_path):
    saved(pd.DataFrame({"lat": [0, 1], "lon": [2, 0], "n": [1, 1]}), tmp_path / "t.parquet", partition_cols=["lat"])
    assert te.gather(GRID, tmp_path / "t.parquet").collect().tolist() == [2, 3]


@pytest.mark.parametrize("form", [lambda frame: frame, pa.table, lambda frame: pa.table(frame).to_reader(2)])
@pytest.mark.parametrize(
    "frame",
    [
        CELLS.groupby(["user", "item"]).sum(),
        CELLS.set_index("user"),
        CELLS.set_axis([7, 3, 5]).set_index("user", append=True),
        CELLS.set_axis(pd.Index([7, 3, 5], name="id")),
        CELLS.set_index("user", drop=False),
        CELLS.astype({"user": "category"}).set_index(["user", "item"]),
    ],
)
def test_a_named_index_supplies_the_first_coordinates(form, frame):
    assert te.from_coords(form(frame), "n", (2, 3)).todense().tolist() == R
    assert te.from_coords(form(frame), "n", (3, 2), columns=["item", "user"]).todense().T.tolist() == R


def test_the_index_of_a_dask_frame():
    frame = dd.from_pandas(CELLS, 2)
    for indexed in dd.from_pandas(CELLS.set_index("user"), 2), frame.groupby(["user", "item"]).sum():
        assert te.from_coords(indexed, "n", (2, 3), columns=["user", "item"]).todense().tolist() == R
        assert te.sorted_coords(indexed, (2,), columns="user").collect().tolist() == [[0], [1]]
    assert te.from_coords(dd.from_pandas(CELLS.set_index("user"), 2), "n", (2, 3)).todense().tolist() == R


def test_columns_that_fit_as_well_as_the_index_are_taken_with_a_warning():
    frame = CELLS.set_index("user")
    with pytest.warns(UserWarning, match="'item'.*'user'.*columns="):
        assert te.from_coords(frame, "n", 3).todense().tolist() == [3, 4, 5]
    with warnings.catch_warnings(action="error"):
        assert te.gather(np.arange(3), frame[["item"]]).collect().tolist() == [2, 0, 1]
        assert te.gather(np.arange(3), frame, columns=[-2]).collect().tolist() == [2, 0, 1]
        assert te.gather(np.arange(3), frame, columns="user").collect().tolist() == [0, 1, 1]


def test_polars_gives_coordinates_and_values():
    frame = pl.from_pandas(CELLS).with_columns(pl.col("n").cast(pl.Int16), note=pl.lit("text"))
    axes = frame["user"], frame["item"]
    for coords, values in (axes, frame["n"]), (frame.lazy().select("user", "item"), frame["n"]):
        tensor = te.from_coords(coords, values, (2, 3))
        assert (tensor.dtype, tensor.todense().tolist()) == ("int16", R)
    for table in frame, frame.lazy(), frame.lazy().filter(pl.col("n") > 9):
        tensor = te.from_coords(table, "n", (2, 3), columns=["user", "item"])
        assert (tensor.dtype, tensor.sum()) == ("int16", table.lazy().collect()["n"].sum())
    assert te.gather(np.arange(3), frame["item"]).collect().tolist() == [2, 0, 1]
    with pytest.raises(te.CoordinateError, match="Row 1.*missing"):
        te.sorted_coords((pl.Series([0, None]), pl.Series([0, 1])), (2, 2)).collect()


def test_a_lazy_frame_is_never_collected(tmp_path, on_cluster, monkeypatch):
    points = np.random.default_rng(0).integers(0, 3, (50_000, 2))
    pl.DataFrame(points, ["lat", "lon"]).write_parquet(tmp_path / "t.parquet", row_group_size=5000)
    monkeypatch.delattr(pl.LazyFrame, "collect")
    values = te.gather(GRID.values, pl.scan_parquet(tmp_path / "t.parquet"), engine=on_cluster).collect()
    assert (values == GRID.values[tuple(points.T)]).all()


def test_a_query_that_fails_does_not_just_end(monkeypatch):
    query = pl.LazyFrame({"i": ["1"] * 300_000 + ["x"]}).cast(pl.Int64)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        te.sorted_coords(query, (2,)).collect()
    monkeypatch.setattr(pl, "__version__", "1.36.1")
    with pytest.raises(ImportError, match="1.37"):
        te.sorted_coords(query, (2,)).collect()
