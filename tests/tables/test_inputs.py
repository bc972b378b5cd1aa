"""The forms of the table and of the grid."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import tensor_engine as te
from tests.grids.weather import assert_sampled, by_xarray, observations, weather
from tests.storage.s3 import s3, s3_server  # noqa: F401

DATASET, FRAME = weather(), observations()
EXPECTED = by_xarray(DATASET, FRAME)


def written(path, write):
    write(path)
    return path


FORMS = {
    "pandas": lambda folder: FRAME.set_index(FRAME.index[::-1]),
    "arrow": lambda folder: pa.Table.from_batches(pa.table(FRAME).to_batches(70)),
    "stream": lambda folder: pa.table(FRAME).to_reader(7),
    "polars": lambda folder: pl.from_pandas(FRAME),
    "query": lambda folder: pl.from_pandas(FRAME).lazy(),
    "dask": lambda folder: dd.from_pandas(FRAME.astype({"station": str}), npartitions=3).astype(
        {"station": "category"}
    ),
    "parquet": lambda folder: written(folder / "t.parquet", lambda path: FRAME.to_parquet(path, row_group_size=90)),
    "csv": lambda folder: written(folder / "t.csv.gz", lambda path: FRAME.to_csv(path, index=False)),
}


@pytest.mark.parametrize(
    ("form", "where"), [*((form, "engine") for form in FORMS), ("pandas", "on_cluster"), ("dask", "on_cluster")]
)
def test_other_columns_pass_through(request, tmp_path, form, where):
    table = te.sample(DATASET, FORMS[form](tmp_path), engine=request.getfixturevalue(where)).collect()
    assert table.column_names == [*FRAME, *DATASET]
    assert table.select(list(FRAME)).to_pydict() == pa.table(FRAME).to_pydict()
    assert pa.types.is_dictionary(table["station"].type) == (form != "csv")
    assert_sampled(table, EXPECTED)


def test_a_frame_comes_back_with_its_index_and_types(engine):
    frame = FRAME.assign(
        count=pd.array([None, *range(299)], "Int16"), time=FRAME.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    )
    for given in (frame, frame[::-2], frame.set_index(["station", "time"]), frame[:0]):
        found = te.sample(DATASET, given, engine=engine).to_pandas()
        pd.testing.assert_frame_equal(found[list(given)], given, check_categorical=bool(len(given)))
    lazy = dd.from_pandas(frame, npartitions=3)
    lazy = lazy[(lazy["count"] < 50) | (lazy["count"] > 250)]
    found = te.sample(DATASET, lazy, engine=engine).to_dask()
    assert found.map_partitions(len).compute().tolist() == [50, 0, 48]
    assert found.compute().rain.equals(EXPECTED.rain.to_pandas()[lazy.index.compute()])


def test_one_result_is_sampled_again(engine):
    first = te.sample(DATASET.heat, FRAME, engine=engine)
    assert_sampled(te.sample(DATASET[["rain", "height"]], first, engine=engine).collect(), EXPECTED)


def test_the_types_of_csv_go_by_all_of_its_rows(engine, tmp_path):
    rows = "lon;id;late;flag\n" + "30;007;1;true\n" * 100_000 + " 60.5;8;x;NA\n"
    (tmp_path / "t.csv").write_text(rows)
    table = te.sample(DATASET.height[0], tmp_path / "t.csv", engine=engine).collect()
    assert table.drop_columns("height").take([0, 100_000]).to_pydict() == {
        "lon": [30, 60.5],
        "id": ["007", "8"],
        "late": ["1", "x"],
        "flag": [True, None],
    }
    (tmp_path / "t.csv").write_text("time,country\n,NA\n")
    table = te.sample(DATASET.rain[:, 0, 0], tmp_path / "t.csv", outside="fill", engine=engine).collect()
    assert table.to_pylist() == [{"time": None, "country": "NA", "rain": None}]
    (tmp_path / "t.csv").write_text("lon,id\n1,2\n3\n")
    with pytest.raises(te.FormatError, match="t.csv, line 3.*1 cell where 2"):
        te.sample(DATASET, tmp_path / "t.csv")


def test_the_keys_of_partitions_are_columns(engine, tmp_path):
    FRAME.assign(lon=(FRAME.lon // 100).astype(int)).to_parquet(tmp_path, partition_cols=["lon"])
    table = te.sample(DATASET, tmp_path, engine=engine).collect()
    assert len(table) == len(FRAME)
    assert_sampled(table, by_xarray(DATASET, table.to_pandas()))


@pytest.mark.parametrize("kind", ["zarr", "netcdf4", "scipy"])
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_days_in_files_that_are_each_packed_in_their_own_way(engine, tmp_path, kind, method):
    gappy, parts = DATASET.assign(heat=DATASET.heat.where(DATASET.heat < 300)), []
    for number, days in enumerate([slice(3, 6), slice(0, 1), slice(1, 3)]):
        packing = {"dtype": "i2", "scale_factor": 0.01 * (number + 1), "add_offset": 280.0, "_FillValue": -32767}
        packing |= {"zarr": {"chunks": (2, 4 + number, 5)}, "netcdf4": {"chunksizes": (1, 4 + number, 5)}}.get(kind, {})
        encoding = {
            "heat": packing,
            "time": {"units": f"hours since {number * 999 + 1:04}-01-01", "calendar": "standard", "dtype": "f8"},
        }
        part, path = gappy.isel(time=days), tmp_path / f"part{number}.{kind}"
        part = part.convert_calendar("standard", use_cftime=True)
        part.to_zarr(path, encoding=encoding, zarr_format=2) if kind == "zarr" else part.to_netcdf(
            path, engine=kind, encoding=encoding
        )
        parts.append(xr.load_dataset(path, engine=kind, decode_times=False).assign_coords(time=DATASET.time[days]))
    whole = xr.concat(parts, "time", data_vars="minimal").sortby("time")
    table = te.sample(tmp_path / f"part*.{kind}", FRAME, method=method, engine=engine).collect()
    assert_sampled(table, by_xarray(whole, FRAME, method))
    stored = te.sample(path / "heat", {"lat": [0], "lon": [0]}, decode=False, engine=engine).collect()
    assert stored.schema.field(2) == pa.field("heat", pa.list_(pa.int16(), 2))


def test_bounds_are_not_data(engine, tmp_path):
    dataset = DATASET.assign(lon_bounds=(("lon", "end"), np.ones((12, 2))), crs=0).copy(deep=True)
    dataset.lon.attrs["bounds"], dataset.rain.attrs["grid_mapping"] = "lon_bounds", "crs"
    dataset.to_netcdf(tmp_path / "t.nc")
    for source in (dataset, tmp_path / "t.nc"):
        assert te.sample(source, FRAME, engine=engine).schema.names == [*FRAME, *DATASET]


def test_files_that_do_not_fit_together(engine, tmp_path):
    parts = {
        "a1": DATASET.heat[:3],
        "a2": DATASET.heat[3:],
        "b1": DATASET.rain[:3],
        "b2": DATASET.rain[3:],
        "over": DATASET.heat[2:],
        "cut": DATASET.heat[3:, 1:],
    }
    for name, part in parts.items():
        part.to_netcdf(tmp_path / f"{name}.nc")
    assert_sampled(te.sample(tmp_path / "[ab]?.nc", FRAME, engine=engine).collect(), EXPECTED[["heat", "rain"]])
    for names, message in {
        "a1 a1": "same coordinates",
        "a1 over": "more than once",
        "a1 cut": "only in",
        "a1 a2 b1": "a file is missing",
    }.items():
        with pytest.raises(ValueError, match=message):
            te.sample([tmp_path / f"{name}.nc" for name in names.split()], FRAME, engine=engine)
    with pytest.raises(FileNotFoundError):
        te.sample(tmp_path / "none*.nc", FRAME, engine=engine)


def test_a_cluster_with_everything_in_a_bucket(client, s3, tmp_path):  # noqa: F811
    DATASET[["heat"]].isel(time=slice(3)).to_netcdf(tmp_path / "1.nc")
    DATASET[["heat"]].isel(time=slice(3, 6)).to_netcdf(tmp_path / "2.nc", engine="scipy")
    DATASET[["rain"]].to_zarr(tmp_path / "rain.zarr", zarr_format=2)
    FRAME.to_parquet(tmp_path / "t.parquet")
    files, storage = (path for path in tmp_path.rglob("*") if path.is_file()), s3.storage()
    storage.put_all({str(path.relative_to(tmp_path)): path.read_bytes() for path in files})
    options = {"storage_options": s3.options}
    with te.Engine(memory="16MiB", scheduler=client, scratch=f"{s3.url}/scratch", **options) as engine:
        first = te.sample(f"{s3.url}/*.nc", f"{s3.url}/t.parquet", method="linear", engine=engine, **options)
        first.to_parquet(f"{s3.url}/out.parquet", **options)
        table = te.sample(
            f"{s3.url}/rain.zarr", f"{s3.url}/out.parquet", method="linear", engine=engine, **options
        ).collect()
    assert_sampled(table, by_xarray(DATASET[["heat", "rain"]], FRAME, "linear"))
    assert not storage.children("scratch")
