import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr

from tensor_engine import cli
from tests.grids.weather import assert_sampled, by_xarray, observations, weather


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weather().isel(time=slice(3)).to_netcdf("1.nc")
    weather().isel(time=slice(3, 6)).to_netcdf("2.nc")
    observations().rename(columns={"lat": "y"}).to_parquet("t.parquet")


def test_all_options():
    line = "sample 1.nc 2.nc t.parquet -o out.parquet --on time,lon --on lat=y --method linear --period lon=360"
    assert cli.run(f"{line} --tolerance time=1D,lat=20 --outside fill --variables rain,height".split()) == 0
    assert_sampled(pq.read_table("out.parquet"), by_xarray(weather()[["rain", "height"]], observations(), "linear"))


def test_the_advice_for_an_unmatched_column_works(capsys):
    observations().rename(columns={"time": "when"}).to_parquet("when.parquet")
    assert cli.run(["sample", "1.nc", "when.parquet", "-o", "a.parquet"])
    assert "--on lat=lat,lon=lon,time= to leave" in capsys.readouterr().err
    assert cli.run(["sample", "1.nc", "when.parquet", "-o", "a.parquet", "--on", "lat=lat,lon=lon,time="]) == 0
    assert len(pq.read_table("a.parquet")["heat"][0]) == 3


def test_csv_keeps_text_as_text_and_spreads_rows():
    assert cli.run(["sample", "*.nc", "t.parquet", "--on", "lon", "--variables", "height", "-o", "out.csv"]) == 0
    frame = pd.read_csv("out.csv")
    assert set(frame.station) == {"z", "m", "'=a"} and frame.note[3] == observations().note[3]
    assert frame.height_8.tolist() == by_xarray(weather(), frame[["lon"]]).height[8].values.tolist()


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "Give --outside fill or drop."),
        ("--on lat=z", "no column"),
        ("--period 1,lon=2", "DIM=VALUE"),
        ("-o a.nc", ".parquet"),
    ],
)
def test_errors_name_the_options(capsys, rest, message):
    assert cli.run(f"sample 1.nc t.parquet {rest}".split())
    out, err = capsys.readouterr()
    assert message in err and not out


def test_zarr_outputs_open_in_xarray():
    np.save("source.npy", np.arange(6).reshape(2, 3))
    np.save("points.npy", [[1, 2], [0, 0], [5, 0]])
    assert cli.run(["join", "source.npy", "points.npy", "--outside", "drop", "-o", "j.zarr"]) == 0
    assert xr.open_zarr("j.zarr")["values"].values.tolist() == [0, 5]
    assert (
        cli.run(
            [
                "gather",
                "source.npy",
                "points.npy",
                "--outside",
                "fill",
                "--fill-value",
                "-1",
                "--window",
                "1,2",
                "--group",
                "-o",
                "g.zarr",
            ]
        )
        == 0
    )
    assert xr.open_zarr("g.zarr")["values"].values.tolist() == [[[5, -1]], [[0, 1]], [[-1, -1]]]
