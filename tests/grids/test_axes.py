"""Which cell of an axis a point is in: gaps, bounds, longitudes, missing coordinates and calendars."""

from decimal import Decimal

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensor_engine as te

EAST = {"units": "degrees_east"}


def line(nodes, attributes=None, bounds=None):
    """Each cell holds its position."""
    attributes = (attributes or {}) | ({} if bounds is None else {"bounds": "ends"})
    dataset = xr.Dataset({"v": ("x", np.arange(len(nodes), dtype=float))}, {"x": ("x", nodes, attributes)})
    return dataset if bounds is None else dataset.assign(ends=(("x", "end"), bounds))


def values(source, points, **options):
    return te.sample(source, {"x": points}, outside="fill", **options).collect()["v"].to_pylist()


@pytest.mark.parametrize("nodes", [np.r_[0:11, 350:360], np.r_[350:360, 0:11], np.r_[359:349:-1, 10:-1:-1]])
def test_a_region_across_the_seam_does_not_cover_the_rest_of_the_circle(nodes):
    source, at = line(nodes), nodes.tolist().index
    found = values(source, [100, 10.4, 10.6, 349.4, 349.6, -0.4], period=360)
    assert found == [None, at(10), None, None, at(350), at(0)]
    found = values(source, [100, 10, 10.1, 350, -0.5], period=360, method="linear")
    assert found == [None, at(10), None, at(350), (at(359) + at(0)) / 2]


def test_the_widest_step_of_a_circle_is_a_gap():
    assert values(line([5, 355]), [100, 1, 9, 11], period=360) == [None, 0, 0, None]


@pytest.mark.parametrize("attributes", [EAST, {"units": "degree_E"}, {"standard_name": "longitude"}])
def test_a_longitude_wraps_by_itself(attributes):
    source = line(np.arange(0, 360, 30), attributes)
    assert te.sample(source, {"x": [-90]}, outside="drop").collect()["v"].to_pylist() == [9]
    assert values(source, [-15], method="linear") == [5.5]
    assert values(source, [-90], period={"x": None}) == [None]


def test_a_long_step_between_even_stretches_is_a_gap():
    source = line([0, 1, 2, 50, 51, 52])
    source["v"][3] = np.nan
    assert values(source, [2.4, 2.6, 25, 51]) == [2, None, None, 4]
    assert values(source, [2, 25], method="linear") == [2, None]
    assert values(source.assign(v=source.v.fillna(3)), [50, 1.5], method="linear") == [3, 1.5]
    assert values(source, [25], tolerance=24) == [2]
    assert values(line([2, 10, 100, 1000, 1100]), [500]) == [2]
    with pytest.raises(te.CoordinateError, match="in a gap"):
        te.sample(source, {"x": [25]}).collect()


@pytest.mark.parametrize("kind", ["netcdf4", "scipy", "zarr", "decoded", "not decoded"])
def test_monthly_means_stamped_at_the_end(tmp_path, kind):
    source = line([31.0, 59, 90], {"units": "days since 2001-01-01"}, [[0.0, 31], [31, 59], [59, 90]])
    if kind == "decoded":
        source = xr.decode_cf(source)
    elif kind == "zarr":
        source.to_zarr(source := tmp_path / "a.zarr", zarr_format=2)
    elif kind != "not decoded":
        source.to_netcdf(source := tmp_path / "a.nc", engine=kind)
    days = ["2001-02-10", "2001-01-01", "2001-02-01", "2001-04-01", "2001-04-02", "2000-12-31"]
    assert values(source, days) == [1, 0, 1, 2, None, None]
    assert values(source, ["2001-02-01"], method="exact") == [0]


def test_our_own_daily_map(tmp_path):
    days = pd.date_range("2026-01-01", periods=4)
    rows = pd.DataFrame({"time": days[:3] + pd.Timedelta("20h"), "v": [1.0, 2, 3]})
    te.from_table(rows, ["time"], "v", bins={"time": days}).todense(out=tmp_path / "map.zarr")
    assert te.sample(tmp_path / "map.zarr", rows).collect()["value"].to_pylist() == [1, 2, 3]


def test_bounds_of_numbers():
    layers = line([1, 5, 50], bounds=[[0, 2.5], [2.5, 10], [20, 100]])
    for source in (layers, layers.isel(x=slice(None, None, -1), end=[1, 0])):
        assert values(source, [0, 2.4, 2.5, 10, 15, 20, 100, 101]) == [0, 0, 1, 1, None, 2, 2, None]
    assert values(layers, [21, 45], tolerance=6) == [None, 2]
    wrapped = line([0.0, 120, 240], EAST, [[330, 30], [30, 180], [180, 330]])
    assert values(wrapped, [-29, 31, 329, 330]) == [0, 1, 2, 0]
    assert values(line([180.0], EAST, [[0, 360]]), [-10, 10]) == [0, 0]
    sums = line([3, 6, 9, 12], bounds=[[0, 3], [0, 6], [6, 9], [6, 12]])
    assert values(sums, [1, 4, 7, 10, 13]) == [0, 1, 2, 3, None]
    assert values(line([0, 10], bounds=[[0, 0], [10, 10]]), [6]) == [1]


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("kind", ["netcdf4", "scipy", "zarr"])
def test_a_missing_coordinate_is_no_node(tmp_path, kind, dtype):
    source, path = line([10, 20, 30, np.nan]), tmp_path / "a"
    encoding = {"x": {"dtype": dtype, "_FillValue": -999}}
    if kind == "zarr":
        source.to_zarr(path, encoding=encoding, zarr_format=2)
    else:
        source.to_netcdf(path, encoding=encoding, engine=kind)
    for each in (path, source):
        assert values(each, [-999, -500, 0, 30]) == [None, None, None, 2]
        assert values(each, [0, 25], method="linear") == [None, 1.5]


def test_a_missing_time_is_no_node():
    source = line([0, -1, 2], {"units": "days since 2001-01-01", "calendar": "noleap", "_FillValue": -1})
    assert values(source, ["2000-12-30", "2001-01-03"]) == [None, 2]


def test_the_ends_of_an_axis_allow_for_rounding():
    nodes = np.linspace(0.1, 0.7, 7)
    assert values(line(nodes.astype("f4")), [0.1, 0.7, 0.0999, 0.7001], method="linear") == [0, 6, None, None]
    assert values(line(np.array([0.1, 0.2, 0.3])), np.float32([0.3]), method="linear") == [2]


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize("calendar", ["noleap", "all_leap", "360_day", "julian"])
def test_calendars_match_xarray(tmp_path, tiny, calendar, method):
    times = xr.date_range("1899-12-01", periods=400, freq="30h", calendar=calendar, use_cftime=True)
    dataset, random = line(times), np.random.default_rng(0)
    dataset["v"][:] = random.random(400)
    dataset.to_netcdf(tmp_path / "a.nc")
    dates = [times[0] + pd.Timedelta(seconds=int(each)).to_pytimedelta() for each in random.integers(0, 4e7, 1000)]
    places = xr.DataArray(dates, dims="row")
    expected = (dataset.interp(x=places) if method == "linear" else dataset.sel(x=places, method=method))["v"].values
    for source, points in (dataset, pd.DataFrame({"x": dates})), (tmp_path / "a.nc", {"x": dates}):
        table = te.sample(source, points, method=method, engine=tiny).collect()
        np.testing.assert_allclose(table["v"], expected, 1e-6)
        assert table["x"][0].as_py() == dates[0].isoformat()
    real = pd.to_datetime([each.isoformat() for each in dates], errors="coerce")
    found = values(dataset, real.dropna().tz_localize("UTC").tz_convert("Asia/Tokyo"), method=method)
    np.testing.assert_allclose(found, expected[real.notna()], 1e-6)


def test_a_date_that_the_calendar_lacks_is_outside(on_cluster):
    def days(calendar):
        return line(np.arange(800), {"units": "days since 2000-01-01", "calendar": calendar})

    points = ["2000-02-29", "2000-02-30", "2000-03-01", "2000-03-31", "2001-02-29", None]
    assert values(days("365_day"), points, engine=on_cluster) == [None, None, 59, 89, None, None]
    assert values(days("all_leap"), points) == [59, None, 60, 90, 425, None]
    assert values(days("360_day"), points) == [58, 59, 60, None, 418, None]
    assert values(days("standard"), points) == values(days("julian"), points) == [59, None, 60, 90, None, None]
    assert values(days("noleap"), ["2000-02-28T18:00"], method="linear") == [58.75]
    assert values(days("noleap"), ["2000-02-28T18:00"], tolerance="5h") == [None]
    with pytest.raises(te.CoordinateError, match="noleap calendar lacks"):
        te.sample(days("noleap"), {"x": ["2000-02-29"]}).collect()


def test_decimals_are_matched_by_the_numbers_that_they_spell():
    points = [Decimal(each) / 100 for each in range(1000)]
    assert values(line(np.arange(1000) / 100), points, method="exact") == list(range(1000))
    assert values(line([2**60, 2**60 + 1]), [Decimal(2**60), None], method="exact") == [0, None]


NOLEAP = line(np.arange(90), {"units": "days since 2000-01-01", "calendar": "noleap"})
DAYS = line(pd.date_range("2000-01-01", periods=90))


@pytest.mark.parametrize(
    ("source", "point", "options", "message"),
    [
        (line([0, 1, 2, 50, 51, 52]), 60, {}, "beyond the coordinate 'x', which runs from 0 to 52. Give outside"),
        (line([0, 1, 2, 50, 51, 52]), 20, {"method": "linear"}, "is in a gap of"),
        (line([0, 10]), 4, {"tolerance": 1}, "is further than 1 from every value"),
        (line([1, 9], bounds=[[0, 2], [8, 10]]), 5, {}, "is not within the bounds of any cell"),
        (line([1, 9], bounds=[[0, 5], [5, 10]]), 4, {"tolerance": 1}, "is further than 1"),
        (line([3]), 4, {}, "is too far from 3, the only value"),
        (line(["a"]), "b", {}, "is not a value of the coordinate 'x'. Give outside"),
        (NOLEAP, "2001-03-01", {}, "is beyond"),
        (NOLEAP, "2000-02-30", {"method": "exact"}, "is a date that the noleap calendar lacks"),
        (DAYS, "2000-02-30", {}, "is a date that the standard calendar lacks"),
        (DAYS, pd.Timestamp("2999-01-01"), {}, "00:00:00, which is beyond .* to 2000-03-30T00:00:00. Give"),
    ],
)
def test_an_error_gives_the_one_reason_why_a_point_is_outside(source, point, options, message):
    with pytest.raises(te.CoordinateError, match=message):
        te.sample(source, {"x": [point]}, **options).collect()


def test_a_distance_is_refused_on_axes():
    with pytest.raises(ValueError, match="in km is for curvilinear grids"):
        te.sample(line([0, 1], EAST), {"x": [0]}, tolerance={"distance": 25})


def test_a_control_run_with_bounds_in_several_files(tmp_path):
    for year in 1, 2:
        attributes = {"units": f"days since {year:04}-01-01", "calendar": "360_day"}
        ends = 30.0 * (np.arange(12)[:, None] + [0, 1])
        (line(ends[:, 1], attributes, ends).assign(v=lambda part, year=year: part.v + 100 * year)).to_netcdf(
            tmp_path / f"{year}.nc"
        )
    points = {"x": [cftime.Datetime360Day(2, 2, 30), cftime.Datetime360Day(1, 12, 1)]}
    table = te.sample(tmp_path / "*.nc", points, variables=["v", "ends"]).collect()
    assert table["v"].to_pylist() == [201, 111]
    assert table["ends"][0].as_py() == ["0002-02-01T00:00:00", "0002-03-01T00:00:00"]
