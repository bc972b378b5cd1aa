"""Several files as one grid."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensor_engine as te
from tests.grids.test_axes import line, values


@pytest.fixture
def written(tmp_path_factory):
    def write(*parts):
        folder = tmp_path_factory.mktemp("files")
        for number, part in enumerate(parts):
            part.to_netcdf(folder / f"{number}.nc")
        return folder / "*.nc"

    return write


@pytest.mark.parametrize("step", ["D", "MS"])
def test_absent_months_are_outside(written, step):
    whole = line(pd.date_range("2001-01-01", "2001-06-30", freq=step))
    source = written(*(whole.sel(x=slice(month, month)) for month in ("2001-01", "2001-02", "2001-05", "2001-06")))
    points = ["2001-02-01", "2001-03-20", "2001-04-10", "2001-05-01"]
    first, last = whole.v.sel(x=[points[0], points[-1]]).values
    for method in "nearest", "linear":
        assert values(source, points, method=method) == [first, None, None, last]
    assert values(source, ["2001-01-31T12:00"], method="linear") != [None]
    assert None not in values(source, points, tolerance="60D")


def test_a_file_between_two_gaps_is_found(written):
    days = np.datetime64("2001-01-01", "ns") + np.array([0, 1, 2, 3, 10, 20, 21], "m8[D]")
    source = written(*(line([day]) + number for number, day in enumerate(days)))
    for method in "nearest", "linear":
        assert values(source, ["2001-01-10", "2001-01-11", "2001-01-12"], method=method) == [None, 4, None]


def test_bounds_show_an_absent_file(written):
    units = {"units": "days since 2001-01-01"}
    source = written(line([15.0], units, [[0.0, 31]]), line([105.0], units, [[90.0, 120]]))
    assert values(source, ["2001-01-31", "2001-02-02", "2001-04-01"]) == [0, None, 0]
    assert values(source, ["2001-03-01"], method="linear") == [None]


@pytest.mark.parametrize("nodes", [[1000, 925, 850, 700, 500, 300, 250], [0, 1, 2, 3, 4, 5, 8, 11, 14]])
def test_uneven_steps_between_files_are_no_gaps(written, nodes):
    source = written(*(line([each]) for each in nodes))
    assert None not in values(source, np.linspace(min(nodes), max(nodes), 50), method="linear")


def with_units(dataset, units):
    return dataset.assign(v=dataset.v.assign_attrs(units=units))


def test_steps_are_in_each_files_own_units(written):
    source = written(line([0, 12], {"units": "hours"}), line([1, 1.5], {"units": "days"}) + 2)
    assert values(source, pd.to_timedelta([12, 24, 36], "h")) == [1, 2, 3]
    with pytest.raises(TypeError, match="durations"):
        values(source, [12])


def test_an_auxiliary_coordinate_is_each_files_own(written):
    source = written(*(line([x, x + 1]).assign_coords(depth=("x", [10 * x, 10 * x + 10])) + x for x in (2, 0)))
    assert te.sample(source, {"d": [0, 30]}, on={"depth": "d"}).collect()["v"].to_pylist() == [0, 3]


def test_files_as_wrf_writes_them_are_joined_by_their_times(written):
    def part(*hours):
        times = ("Time", 60.0 * np.array(hours), {"units": "minutes since 2020-01-01"})
        return xr.Dataset({"v": (("Time", "x"), np.add.outer(hours, [0, 0.5]))}, {"XTIME": times})

    source = written(part(8), part(2, 3), part(0, 1))
    points = {"time": pd.Timestamp("2020-01-01") + pd.to_timedelta([0, 3, 6, 8], "h"), "x": [0, 1, 0, 1]}
    table = te.sample(source, points, on={"XTIME": "time"}, outside="fill").collect()
    assert table["v"].to_pylist() == [0, 3.5, None, 8.5]
    assert te.sample(source, {"Time": [4], "x": [0]}, on=["Time", "x"]).collect()["v"].to_pylist() == [8]


@pytest.mark.parametrize("engine_name", ["netcdf4", "scipy"])
def test_files_with_a_scalar_time_each_are_stacked(tmp_path, on_cluster, engine_name):
    for day in 2, 0, 1, 5:
        time = (), day + 1.0, {"units": "days since 2001-01-01", "bounds": "ends"}
        part = (line([0, 1]) + 10 * day).assign(ends=("end", [day, day + 1.0])).assign_coords(time=time, height=2)
        part["v"].encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": day, "_FillValue": -99}
        part.to_netcdf(tmp_path / f"{9 - day}.nc", engine=engine_name)
    line([0, 1]).rename(v="land").to_netcdf(tmp_path / "static.nc")
    points = {"time": ["2001-01-01T01:00", "2001-01-03T05:00", "2001-01-04T12:00", "2001-01-06"], "x": [1, 0, 0, 1]}
    table = te.sample(tmp_path.glob("*.nc"), points, outside="fill", engine=on_cluster).collect()
    assert table["v"].to_pylist() == [1, 20, None, 51] and table["land"].to_pylist() == points["x"]


def test_spellings_of_one_unit_agree(written):
    assert values(written(with_units(line([0, 1]), "K"), with_units(line([2, 3]), "kelvin")), [3]) == [1]


def test_dates_beyond_nanoseconds_follow_those_within(written):
    source = written(*(line([0.0, 1], {"units": f"days since {year}-01-01"}) for year in (2200, 2300)))
    assert values(source, ["2200-01-01", "2300-01-02"]) == [0, 1]


def layered(x, depths):
    return xr.Dataset({"v": (("x", "level"), [[1, 2]])}, {"x": [x], "depth": ("level", depths)})


def dated(start, calendar="standard"):
    return line([0, 1], {"units": f"days since {start}", "calendar": calendar})


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([with_units(line([0]), "K"), with_units(line([1]), "degC")], {}, "'K' in .*0.nc, but 'degC' in .*1.nc"),
        ([line([0], {"units": "hPa"}), line([1], {"units": "Pa"})], {}, "'hPa'.*'Pa'"),
        ([dated("2001-01-01"), dated("2001-01-03")], {"decode": False}, "since 2001-01-01.*since 2001-01-03"),
        ([dated("2001-01-01"), dated("2001-01-03", "noleap")], {}, "calendar 'standard'.*'noleap'"),
        ([layered(0, [0, 5]), layered(1, [0, 9])], {"on": {"depth": "d"}}, "'depth' differs"),
        ([line([0], bounds=[[0, 1]]), line([1])], {}, "1.nc lacks 'ends'"),
        ([line([0]).assign(land=("y", [0, 1])), line([1]).assign(land=("y", [1, 1]))], {}, "values of 'land'"),
    ],
)
def test_files_that_disagree_are_refused(written, parts, options, message):
    with pytest.raises(te.FormatError, match=message):
        te.sample(written(*parts), {"x": [0], "d": [0]}, **options)
