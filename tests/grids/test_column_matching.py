"""Which columns are matched to which coordinates."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensor_engine as te
from tests.grids.weather import assert_sampled, by_xarray, observations, weather

GRID, ROWS = weather()[["rain"]], observations(20)
EXPECTED = by_xarray(GRID, ROWS)


def advice(source, points, **options):
    """The values of `on` that an error suggests."""
    with pytest.raises(te.CoordinateError, match="on=") as caught:
        te.sample(source, points, **options)
    return [ast.literal_eval(each) for each in re.findall(r"on=(\{.*?\})", str(caught.value))]


@pytest.mark.parametrize(
    ("dim", "column"), [("valid_time", "time"), ("valid_time", "timestamp"), ("time", "timestamp"), ("t", "when")]
)
def test_time_under_another_name_is_not_ignored(dim, column):
    source, points = GRID.rename(time=dim), ROWS.rename(columns={"time": column})
    matched, whole = advice(source, points)
    assert_sampled(te.sample(source, points, on=matched).collect(), EXPECTED)
    assert len(te.sample(source, points, on=whole).collect()["rain"][0]) == 6


@pytest.mark.parametrize("column", ["time", "timestamp"])
def test_a_scalar_time_is_not_ignored(tmp_path, column):
    (day := GRID.isel(time=1)).to_netcdf(tmp_path / "a.nc")
    points = {column: pd.to_datetime(["2024-02-27 01:00", "2024-03-05 00:00"]), "lat": [0, 0], "lon": [0, 0]}
    value = day.rain.sel(lat=0, lon=0).item()
    for source in (day, tmp_path / "a.nc"):
        matched, ignored = advice(source, points)
        assert te.sample(source, points, on=ignored).collect()["rain"].to_pylist() == [value, value]
        table = te.sample(source, points, on=matched, tolerance={"time": "2h"}, outside="fill").collect()
        assert table["rain"].to_pylist() == [value, None]


def test_a_forecast_is_matched_by_its_valid_time():
    steps = GRID.time.values - GRID.time.values[0]
    source = GRID.rename(time="step").assign_coords(
        step=steps, time=GRID.time.values[0], valid_time=("step", GRID.time.values)
    )
    assert_sampled(te.sample(source, ROWS, on=advice(source, ROWS)[0]).collect(), EXPECTED)


def test_a_mapping_adds_to_the_matches_by_name_and_a_list_does_not():
    source = GRID.rename(lat="latitude")
    assert_sampled(te.sample(source, ROWS, on={"latitude": "lat"}).collect(), EXPECTED)
    for on in {"time": None}, ["lat", "lon"]:
        assert_sampled(te.sample(GRID, ROWS, on=on).collect(), by_xarray(GRID, ROWS[["lat", "lon"]]))
    assert advice(source, ROWS, on={"lon": "lon"})[0]["latitude"] == "lat"


@pytest.mark.parametrize("is_data", [False, True])
def test_degrees_are_not_taken_as_positions(tmp_path, is_data):
    source = GRID.assign_coords(latitude=("lat", GRID.lat.values)).drop_vars("lat")
    (source.reset_coords("latitude") if is_data else source).to_netcdf(path := tmp_path / "a.nc")
    by_degrees, by_position = advice(path, ROWS)
    table = te.sample(path, ROWS, on=by_degrees).collect()
    assert table.column_names == [*ROWS, "rain"]
    assert_sampled(table, EXPECTED)
    table = te.sample(path, ROWS.assign(lat=4), on=by_position, variables=["rain"]).collect()
    assert_sampled(table, by_xarray(GRID, ROWS.assign(lat=0)))


def test_a_second_time_axis_is_not_ignored():
    source = GRID.assign(snow=GRID.rain.rename(time="time1"))
    table = te.sample(source, ROWS, on=advice(source, ROWS)[0]).collect()
    assert table["snow"].equals(table["rain"])


def test_identifiers_are_not_taken_as_positions():
    source = xr.Dataset({"v": ("station", [1, 2, 3])}, {"station_id": ("station", [2, 0, 1])})
    on = advice(source, {"station": [0]})[0]
    assert te.sample(source, {"station": [0]}, on=on).collect()["v"].to_pylist() == [2]


@pytest.mark.parametrize("axes", [None, {"units": "m"}, {"standard_name": "grid_latitude"}])
def test_degrees_are_not_matched_to_the_axes_of_a_curved_grid(axes):
    y, x = np.mgrid[:4, :5]
    source = xr.Dataset({"v": (("y", "x"), 10 * y + x)}, {"lat": (("y", "x"), 3 - y), "lon": (("y", "x"), x - 2)})
    if axes:
        source = source.assign_coords(y=("y", range(4), axes), x=("x", range(5), axes))
    points = {"lat": [1], "lon": [1]}
    (on,) = advice(source, points, on={"y": "lat", "x": "lon"})
    assert te.sample(source, points, on=on).collect()["v"].to_pylist() == [23]
    positions = {"lat_index": [1], "lon_index": [1]}
    assert te.sample(source, positions, on={"y": "lat_index", "x": "lon_index"}).collect()["v"].to_pylist() == [11]


def test_dates_are_not_matched_to_a_dimension_without_them():
    source = GRID.rename_dims(time="Time").rename_vars(time="XTIME").drop_indexes("XTIME")
    (on,) = advice(source, ROWS, on={"Time": "time"})
    assert on == {"XTIME": "time"} and advice(source, ROWS)[0]["XTIME"] == "time"
    assert_sampled(te.sample(source, ROWS, on=on).collect(), EXPECTED)


def test_the_true_places_of_a_tripolar_grid_are_advised_and_not_its_nominal_axes():
    y, x = np.mgrid[70:74, :5]
    axes = {"yh": ("yh", y[:, 0], {"units": "degrees_north"}), "xh": ("xh", x[0], {"units": "degrees_east"})}
    places = {"geolat": (("yh", "xh"), y - 1), "geolon": (("yh", "xh"), x)}
    source = xr.Dataset({"v": (("yh", "xh"), y, {"coordinates": "geolat geolon"})}, axes | places)
    points = {"lat": [71], "lon": [1]}
    assert te.sample(source, points, on=advice(source, points)[0]).collect()["v"].to_pylist() == [72]


def test_a_mapping_in_the_wrong_direction_is_explained():
    source = GRID.rename(lat="latitude")
    assert advice(source, ROWS, on={"lat": "latitude"}) == [{"latitude": "lat"}]


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_stations_whose_names_are_arrays_of_characters(tmp_path, format):
    source = xr.Dataset({"v": ("station", [1.0, 2])}, {"name": ("station", np.array(["Oslo", "Rio"], "S"))})
    source.to_netcdf(path := tmp_path / "a.nc", format=format)
    points = {"name": ["Rio", "Oslo"]}
    assert te.sample(path, points, on=advice(path, points)[0]).collect()["v"].to_pylist() == [2, 1]


@pytest.mark.parametrize(("dim", "column"), [("deptht", "depth"), ("plev", "level"), ("pressure_level", "Level")])
def test_a_vertical_dimension_under_a_longer_name_is_not_ignored(dim, column):
    source, points = xr.Dataset({"v": (("x", dim), [[1, 2]])}, {dim: [5, 50]}), {"x": [0], column: [45]}
    found = [te.sample(source, points, on=on).collect()["v"].to_pylist() for on in advice(source, points)]
    assert found == [[2], [[1, 2]]]


def test_other_columns_of_times_are_left_alone():
    points = ROWS.assign(received=ROWS.time, travel_time=np.arange(20.0))
    assert_sampled(te.sample(GRID.assign_coords(issued=GRID.time.values[0]), points).collect(), EXPECTED)
