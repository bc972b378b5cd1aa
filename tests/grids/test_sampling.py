import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.grids.weather import assert_sampled, by_xarray, observations, weather
from tests.plan.plans import run_as_explained
from tests.support import files_under


@st.composite
def axes(draw):
    """Uneven coordinates, and points on them, midway between them, and anywhere."""
    random = np.random.default_rng(draw(st.integers(0, 99)))
    whole = 4 * np.cumsum(random.integers(1, draw(st.sampled_from([2, 4])), draw(st.integers(2, 7))))
    points = random.integers(whole[0], whole[-1] + 1, 80)
    whole = whole[:: draw(st.sampled_from([1, -1]))]
    match kind := draw(st.sampled_from(["i4", "f4", "f8", "M8[s]", "M8[ns]"])):
        case "i4" | "f4":
            return whole.astype(kind), points.astype(draw(st.sampled_from(["i8", "f8"])))
        case "f8":
            return whole * 0.1, points * 0.1
    return (whole * 60).astype("M8[s]").astype(kind), (points * 60).astype("M8[s]").astype("M8[ms]")


@given(st.lists(axes(), min_size=1, max_size=4), st.sampled_from(["nearest", "linear"]), st.data())
def test_answers_are_those_of_xarray(tiny, found, method, data):
    dims, random = "wxyz"[: len(found)], np.random.default_rng(0)
    cells = random.random([len(values) for values, _ in found])
    cells[cells < 0.02] = np.nan
    variables = {
        "a": (list(dims), cells),
        "b": (list(dims[::-1]), cells.T.astype("f4")),
        "c": (dims[0], np.arange(len(cells))),
    }
    dataset = xr.Dataset(variables, {dim: values for dim, (values, _) in zip(dims, found, strict=True)})
    indexed = data.draw(st.permutations(dims))[: data.draw(st.integers(max(1, len(dims) - 2), len(dims)))]
    frame = pd.DataFrame({dim: found[dims.index(dim)][1] for dim in indexed})
    chunks = {dim: data.draw(st.sampled_from([3, 7])) for dim in dims}
    source = dataset.chunk(chunks) if data.draw(st.booleans()) else dataset
    with te.Engine(memory="2MiB", workers=2) as engine:
        table, _ = run_as_explained(te.sample(source, frame, method=method, engine=engine))
    assert table.column_names == [*indexed, "a", "b", "c"]
    # xarray misplaces points whose unit is finer than the coordinate's.
    dataset = dataset.assign_coords(
        {dim: dataset[dim].astype("M8[ns]") for dim in dims if dataset[dim].dtype.kind == "M"}
    )
    assert_sampled(table, by_xarray(dataset, frame, method))


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_each_chunk_is_read_once_and_the_budget_changes_no_bit(tiny, engine, scratch, tmp_path, method):
    dataset, frame = weather()[["heat", "rain"]], observations(1500)
    dataset.to_zarr(tmp_path, zarr_format=2, encoding={name: {"chunks": (2, 3, 4)} for name in dataset})
    streams = [te.sample(tmp_path, frame, method=method, engine=each) for each in (tiny, engine)]
    spilled, held = (stream.collect() for stream in streams)
    assert spilled.equals(held) and streams[0].stats.bytes_spilled and not streams[1].stats.bytes_spilled
    assert streams[0].stats.chunks_read == streams[1].stats.chunks_read == 2 * 27 and not files_under(scratch)
    assert_sampled(held, by_xarray(dataset, frame, method))


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize("form", ["0 to 360", "-180 to 180", "descending", "rolled", "both ends"])
def test_longitudes_wrap_across_the_seam(engine, method, form):
    dataset, frame = weather(), observations()
    frame["lon"] = np.random.default_rng(0).uniform(-400, 400, len(frame))
    closed = xr.concat([dataset, dataset.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    rolled = dataset.assign_coords(lon=(dataset.lon + 180) % 360 - 180)
    forms = {
        "-180 to 180": rolled.sortby("lon"),
        "descending": dataset.isel(lon=slice(None, None, -1)),
        "rolled": rolled,
        "both ends": closed,
    }
    table = te.sample(
        forms.get(form, dataset).chunk(lon=5), frame, method=method, period={"lon": 360}, engine=engine
    ).collect()
    assert_sampled(table, by_xarray(closed, frame.assign(lon=frame.lon % 360), method))


def values(array, points, **options):
    return te.sample(array, {"x": points}, outside="fill", **options).collect()["value"].to_pylist()


def test_what_is_outside():
    line = xr.DataArray([1, 2, 3], {"x": [10, 20, 40]})
    assert values(line, [4.9, 5, 50, 50.1, None, np.nan, np.inf]) == [None, 1, 3, None, None, None, None]
    assert values(line, [9, 10, 30, 40, 41, None], method="linear") == [None, 1, 2.5, 3, None, None]
    assert values(line, [12, 13, 38], tolerance=2) == [1, None, 3]
    assert values(line, [12.5, 14], tolerance=3, method="linear") == [1.25, None]
    assert values(line, [20, 21], method="exact") == [2, None]
    assert values(line[:1], [10, 11]) == values(line[:1], [11, 13], tolerance=2) == [1, None]
    assert values(line[:1], [10, 11], method="linear") == [1, None]
    # An axis that covers a part of its period is not joined up.
    assert values(line, [-350, 200, 390, 366], period=360, method="linear") == [1, None, 2.5, None]
    assert values(line, [366, 200], period=360) == [1, None]


def test_coordinates_of_other_kinds():
    assert values(xr.DataArray([1, 2], {"x": ["b", "a"]}), pd.Categorical(["a", "c", None, "b"])) == [2, None, None, 1]
    assert values(xr.DataArray([1, 2], {"x": [2**60, 2**60 + 1]}), [2**60 + 1], method="exact") == [2]
    assert values(xr.DataArray([1, 2], {"x": np.float32([0.1, 0.2])}), [0.2], method="exact") == [2]
    assert values(xr.DataArray([1, 2, 3], {"x": [5, 1, 3]}), [2, 4.5], method="linear") == [2.5, 1.5]
    assert values(xr.DataArray([1, 2], dims="x"), [1]) == [2]
    steps = xr.DataArray([1, 2], {"x": ("x", [0, 6], {"units": "hours"})})
    assert values(steps, [datetime.timedelta(hours=3)], method="linear") == [1.5]


def test_times_of_any_resolution_and_zone():
    days = xr.DataArray([1, 2, 3], {"x": np.array(["1000-01-01", "2024-03-01", "2024-03-02"], "M8[s]")})
    noon = pd.to_datetime(["2024-03-01 21:00"]).tz_localize("Asia/Tokyo")
    for points in (noon, ["2024-03-01T12:00"], ["2024-03-01T07:00:00-05:00"], noon.tz_convert(None).as_unit("s")):
        assert values(days, points, method="linear") == [2.5]
    assert values(days, [datetime.date(1000, 1, 1), datetime.date(2024, 3, 2), None], method="exact") == [1, 3, None]
    assert values(days, np.array(["2024-03-01T00:00:00.000000001"], "M8[ns]"), method="exact") == [None]
    recent = days[1:].assign_coords(x=days.x[1:].astype("M8[ns]"))
    assert values(recent, np.array(["2608-09-19T23:34:33", "2024-03-01T01"], "M8[s]"), tolerance="1h") == [None, 2]
    assert values(recent.assign_coords(x=recent.x.to_index().tz_localize("Etc/GMT+12")), noon, method="exact") == [2]


def test_variables_of_other_types_are_blended_or_taken_whole():
    times = np.array([0, 10, "NaT"], "M8[s]")
    dataset = xr.Dataset(
        {
            "z": ("x", [1j, 2, 0]),
            "t": ("x", times),
            "b": ("x", [True, False, True]),
            "s": ("x", np.array(["p", "q", "r"], object)),
            "crs": 7,
        }
    )
    frame = te.sample(dataset, {"x": [0.25, 1.75]}, method="linear").to_pandas()
    assert frame.iloc[0].tolist() == [0.25, 0.5, 0.75, pd.Timestamp(2, unit="s"), True, "p", 7]
    assert frame.t.isna().tolist() == [False, True]


def test_rows_that_are_outside_are_named_filled_or_dropped(tiny):
    dataset, frame = weather(2).isel(lat=slice(3)), observations(days=2).assign(lat=50.0)
    frame.loc[250, "lat"], frame.loc[200, "time"] = 91.5, pd.NaT
    with pytest.raises(te.CoordinateError, match="Row 200: time is missing"):
        te.sample(dataset, frame, engine=tiny).collect()
    with pytest.raises(te.CoordinateError, match=r"Row 249: lat is 91.5, .* from 30.0 to 60.0"):
        te.sample(dataset, frame.drop(200), engine=tiny).collect()
    filled = te.sample(dataset, frame, outside="fill", engine=tiny).collect()
    assert (filled["heat"].null_count, filled["height"].null_count, filled["height"].type) == (2, 1, pa.int16())
    dropped = te.sample(dataset, frame, outside="drop", engine=tiny).to_pandas()
    pd.testing.assert_frame_equal(dropped[list(frame)], frame.drop([200, 250]))
    assert dropped.rain.tolist() == filled["rain"].drop_null().to_pylist()


def test_methods_go_by_dimension_and_other_dimensions_come_whole(engine):
    dataset, frame = weather(), observations().rename(columns={"lat": "y"})
    table = te.sample(dataset, frame, on={"lat": "y", "lon": None}, method={"lat": "linear"}, engine=engine).collect()
    rows = {name: xr.DataArray(frame[name].values, dims="row") for name in ("time", "y")}
    expected = dataset.sel(time=rows["time"], method="nearest").drop_vars("time").interp(lat=rows["y"])
    assert table["heat"].type == pa.list_(pa.float64(), 12)
    assert_sampled(table, expected)


CURVED = xr.Dataset({"v": (("y", "x"), np.eye(2))}, {"XLAT": (("y", "x"), np.eye(2), {"units": "degrees_north"})})


@pytest.mark.parametrize(
    ("source", "columns", "options", "message"),
    [
        (CURVED, {"lat": [0]}, {}, "on={'XLAT': 'lat'}"),
        (CURVED, {"lat": [0]}, {"on": {"XLAT": "lat"}}, "both are needed"),
        (weather(), {"lat": [0], "Longitude": [0]}, {}, "on={'lat': 'lat', 'lon': 'Longitude'}"),
        (weather(), {"lat": [0], "rain": [0]}, {}, "has a column 'rain'"),
        (weather(), {"a": [0]}, {}, "No column"),
        (weather(), {"a": [0]}, {"on": {"lat": "b"}}, "no column 'b'"),
        (weather(), {"a": [0]}, {"on": {"level": "a"}}, "dimensions and coordinates"),
        (weather(), {"time": [0]}, {}, "holds dates"),
        (weather(), {"time": ["soon"]}, {}, "soon"),
        (weather(), {"time": ["2024-03-01"]}, {"tolerance": 1}, "a duration"),
        (weather(), {"lat": [0]}, {"tolerance": -1}, "negative"),
        (weather(), {"lat": [0]}, {"period": {"lon": 360}}, "period= names 'lon'"),
        (weather(), {"lat": [0]}, {"method": "cubic"}, "nearest, linear, exact"),
        (weather(), {"lat": [0]}, {"variables": ["wind"]}, "no variable 'wind'"),
        (weather(), {"lon": [-90]}, {}, "period={'lon': 360}"),
        (weather().isel(lat=[0, 0]), {"lat": [0]}, {}, "more than once"),
        (np.eye(2), {"lat": [0]}, {}, "te.gather"),
    ],
)
def test_refusals(engine, source, columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        te.sample(source, columns, engine=engine, **options).collect()
