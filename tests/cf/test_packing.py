"""Which cells are missing, against netCDF4's own masking."""

import netCDF4
import numpy as np
import pyarrow as pa
import pytest
import xarray as xr

import tensor_engine as te
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")

HALF, UNWRITTEN = np.float32(0.5), 9.969209968386869e36
CASES = {
    "fill": ("f4", [1, -999, 3], {"_FillValue": -999}),
    "default fill": ("f4", [1, UNWRITTEN, 3], {}),
    "default fill beside a mark": ("f8", [1, UNWRITTEN, -1], {"missing_value": -1.0}),
    "default fill, packed": ("i2", [1, -32767, 3], {"scale_factor": 0.1, "add_offset": 7.0}),
    "range": ("f4", [1, 11, 0.1], {"valid_range": np.float32([0.1, 10])}),
    "range of integers": ("i2", [1, 11, -1], {"valid_range": np.int16([0, 10])}),
    "range, packed": ("i2", [10, 11, 0], {"valid_range": np.int16([0, 10]), "scale_factor": np.float32(0.1)}),
    "range, scaled backward": ("i2", [10, 11, -7], {"valid_max": np.int16(10), "scale_factor": -0.3}),
    "wide fill, narrow scale": ("i4", [2, -2147483647, 4], {"_FillValue": -2147483647, "scale_factor": HALF}),
    "next to a wide fill": ("i4", [2**30, 2**30 + 1, 4], {"_FillValue": 2**30 + 1, "scale_factor": HALF}),
    "unsigned mark": ("i1", [1, -1, -56], {"_Unsigned": "true", "missing_value": np.int8(-1)}),
    "unsigned, in capitals": ("i1", [1, -56, 3], {"_Unsigned": "True"}),
    "unsigned range": (
        "i1",
        [1, -2, -56],
        {"_Unsigned": "true", "valid_range": np.int8([0, -6]), "_FillValue": np.int8(-1)},
    ),
}


def write(path, dtype, cells, attributes, format="NETCDF4", start=0):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("x", len(cells))
        file.createVariable("x", "f8", "x")[:] = start + np.arange(len(cells))
        variable = file.createVariable("v", dtype, "x", fill_value=attributes.get("_FillValue"))
        variable.setncatts({name: value for name, value in attributes.items() if name != "_FillValue"})
        variable.set_auto_maskandscale(False)
        variable[:] = np.array(cells, dtype)
    return path


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("case", CASES)
def test_values_are_those_of_netcdf4(tmp_path, engine, case, format):
    dtype, cells, attributes = CASES[case]
    path = write(tmp_path / "a.nc", dtype, cells, attributes, format)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:].astype(float).filled(np.nan)
    found = [
        te.gather(path / "v", range(3), engine=engine).collect(),
        te.sorted_values(path / "v", range(3), engine=engine).collect()[1],
        te.sample(path, {"x": range(3)}, engine=engine).collect()["v"],
        te.sample(xr.load_dataset(path, decode_cf=False), {"x": range(3)}, engine=engine).collect()["v"],
    ]
    if "_Unsigned" not in attributes and "wide" not in case:  # There xarray has lost what tells a mark.
        found.append(te.sample(xr.load_dataset(path), {"x": range(3)}, engine=engine).collect()["v"])
    for values in found:
        np.testing.assert_allclose(values, expected, 1e-6)
    blend = te.sample(path, {"x": [0.5, 1.5]}, method="linear", engine=engine).collect()["v"]
    np.testing.assert_allclose(blend, (expected[1:] + expected[:-1]) / 2, 1e-6)
    assert_same(te.gather(path / "v", range(3), decode=False, engine=engine).collect(), np.array(cells, dtype))


def test_a_mark_of_another_precision_is_still_a_mark(tmp_path):
    for dtype, mark in ("f4", 1e20), ("f8", np.float32(1e20)):
        path = write(tmp_path / f"{dtype}.nc", dtype, [1, 1e20], {"missing_value": mark})
        assert_same(te.gather(path / "v", [0, 1]).collect(), np.array([1, np.nan], dtype))


def test_a_range_in_unpacked_units_does_not_mask_good_values(tmp_path):
    attributes = {"scale_factor": 0.01, "add_offset": 477.65, "valid_range": np.float32([150, 350])}
    path = write(tmp_path / "a.nc", "i2", [-20000, 0], attributes)
    for source in (path / "v", xr.load_dataset(path)["v"]):
        np.testing.assert_allclose(te.gather(source, [0, 1]).collect(), [277.65, np.nan])


def test_a_range_does_not_apply_to_what_was_computed_from_the_values(tmp_path):
    kelvin = xr.load_dataset(write(tmp_path / "a.nc", "f8", [280], {"valid_range": [150.0, 350.0]}))["v"]
    assert te.gather((kelvin - 273).assign_attrs(kelvin.attrs), [0]).collect() == [7]


def test_one_files_packed_range_does_not_mask_the_files_that_xarray_joined_to_it(tmp_path):
    paths = [
        write(tmp_path / f"{start}.nc", "i2", cells, {"valid_range": np.int16([-30000, 30000]), **packing}, start=start)
        for start, cells, packing in [
            (0, [0, 30000, 30001], {"scale_factor": 1e-4, "add_offset": 280.0}),
            (3, [0, 30000, -9999], {"scale_factor": 3e-4, "add_offset": 290.0}),
        ]
    ]
    with xr.open_mfdataset(paths) as joined:
        for source in paths, joined, joined.compute():
            found = te.sample(source, {"x": range(6)}).collect()["v"]
            np.testing.assert_allclose(found, [280, 283, np.nan, 290, 299, 287.0003])


def test_unwritten_integers_are_null_in_a_table_and_an_error_in_an_array(tmp_path, on_cluster):
    path = write(tmp_path / "a.nc", "i2", [1, -32767, 3, 5], {})
    column = te.sample(path, {"x": range(3)}, engine=on_cluster).collect()["v"]
    assert column.type == pa.int16() and column.to_pylist() == [1, None, 3]
    np.testing.assert_equal(te.sample(path, {"x": [0.5, 2.5]}, method="linear").collect()["v"].to_numpy(), [np.nan, 4])
    assert_same(te.gather(path / "v", [0, 2]).collect(), np.int16([1, 3]))
    with pytest.raises(ValueError, match="unwritten cell.*decode=False"):
        te.gather(path / "v", [1]).collect()
    for dtype in "i2", "i4", "f4":
        both = [path, write(tmp_path / "b.nc", dtype, [7, 8], {}, start=4)]
        np.testing.assert_equal(te.sample(both, {"x": [1, 4]}).collect()["v"].to_numpy(), [np.nan, 7])


def test_unwritten_times_are_missing(tmp_path):
    path = write(tmp_path / "a.nc", "f8", [1, UNWRITTEN], {"units": "days since 2000-01-01"})
    assert_same(te.gather(path / "v", [0, 1]).collect(), np.array(["2000-01-02", "NaT"], "M8[ns]"))


@pytest.mark.parametrize("kind", ["netcdf4", "scipy", "zarr"])
def test_bounds_have_the_units_of_their_coordinate(tmp_path, kind):
    time = ("time", [15.0, 45.0], {"units": "days since 2001-01-01", "bounds": "time_bnds"})
    dataset = xr.Dataset({"time_bnds": (("time", "end"), [[0.0, 31.0], [31.0, 59.0]])}, {"time": time})
    path, february = tmp_path / "a", np.array([["2001-02-01", "2001-03-01"]], "M8[ns]")
    dataset.to_zarr(path, zarr_format=2) if kind == "zarr" else dataset.to_netcdf(path, engine=kind)
    assert_same(te.gather(path / "time_bnds", [1], axes=0).collect(), february)
    for source in (path, dataset):
        table = te.sample(source, {"time": ["2001-02-10"]}, variables=["time_bnds"]).collect()
        assert_same(table["time_bnds"].combine_chunks().flatten().to_numpy(), february[0])
    if kind != "zarr":
        with netCDF4.Dataset(path) as file:
            assert_same(te.gather(file["time_bnds"], [1], axes=0).collect(), february)
