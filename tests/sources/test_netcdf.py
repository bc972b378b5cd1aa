"""netCDF by its path and through each library, and the CF attributes."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import h5netcdf
import h5netcdf.legacyapi
import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray as xr

import tensor_engine as te
from tests.formats.test_memory import IMPORTS
from tests.peaks import printed
from tests.sources.stores import in_netcdf, in_zarr
from tests.support import assert_same, random_points

pytestmark = pytest.mark.filterwarnings("ignore:Cannot close a netcdf_file", "error::UserWarning")

POINTS = random_points(0, (5, 7, 7), 300)
OPENERS = {
    "netCDF4": ("NETCDF4", netCDF4.Dataset),
    "netCDF4, classic": ("NETCDF3_CLASSIC", netCDF4.Dataset),
    "netCDF4, in memory": ("NETCDF4", lambda path: netCDF4.Dataset("nowhere", memory=path.read_bytes())),
    "netCDF4, for writing": ("NETCDF4", lambda path: netCDF4.Dataset(path, "a")),
    "h5netcdf": ("NETCDF4", h5netcdf.File),
    "h5netcdf, legacy": ("NETCDF4_CLASSIC", h5netcdf.legacyapi.Dataset),
    "scipy": ("NETCDF3_64BIT", scipy.io.netcdf_file),
}


def check(source, expected, engine):
    tensor = te.open_dense(source, decode=True)
    assert_same(te.gather(tensor, POINTS, engine=engine).collect(), expected.values[tuple(POINTS.T)])
    assert_same(te.asarray(tensor, fill_value=np.nan, engine=engine).todense(), expected.values)
    view, points = tensor[::-1, 1:].T, random_points(1, (7, 6, 5), 50)
    assert_same(te.gather(view, points, engine=engine).collect(), expected.values[::-1, 1:].T[tuple(points.T)])
    assert tensor._source.dims == expected.dims


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4_CLASSIC", "NETCDF4"])
def test_by_path(tmp_path, engine, format, records):
    expected = in_netcdf(path := tmp_path / "a.nc", format, records)
    check(path / "t", expected, engine)
    check(path, expected, engine)
    assert_same(np.asarray(te.open_dense(path / "time")), np.arange(5.0))
    assert_same(te.open_dense(path).materialize(), expected.values)
    with pytest.raises(FileNotFoundError):
        te.open_dense(path / "absent")


@pytest.mark.parametrize("kind", OPENERS)
def test_each_librarys_variable(tmp_path, engine, on_cluster, kind):
    format, opener = OPENERS[kind]
    expected = in_netcdf(path := tmp_path / "a.nc", format, chunksizes=(2, 3, 3) if "4" in format[:7] else None)
    stored = xr.load_dataset(path, mask_and_scale=False)["t"].values
    with opener(path) as file:
        check(file.variables["t"], expected, engine)
        check(file.variables["t"], expected, on_cluster)
        assert_same(np.asarray(te.open_dense(file.variables["t"], decode=False)), stored)


def test_a_variable_that_unpacks_itself_is_read_as_it_reads(tmp_path):
    expected = in_netcdf(path := tmp_path / "a.nc", "NETCDF3_CLASSIC").values
    with netCDF4.Dataset(path) as file, scipy.io.netcdf_file(path, maskandscale=True, mmap=False) as other:
        for dataset in (file, other):
            assert_same(te.gather(dataset, POINTS).collect()["t"], expected[tuple(POINTS.T)])
        assert file["t"].mask and file["t"].scale
        tensor = te.open_dense(file["t"])
    assert_same(tensor.materialize(), expected)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_cells_that_netcdf_masks_and_xarray_does_not(tmp_path, on_cluster, format):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=format) as file:
        file.createDimension("x", 3)
        file.createVariable("unwritten", "f4", "x")[:] = np.ma.masked_equal([1, 0, 2], 0)
        file.createVariable("ranged", "i2", "x", fill_value=-1)[:] = [1, 99, -1]
        file["ranged"].valid_range = np.int16([0, 9])
    with netCDF4.Dataset(path) as file:
        for name in "unwritten", "ranged":
            for engine in (None, on_cluster):
                found = te.gather(file[name], range(3), engine=engine).collect()
                assert_same(found, file[name][:].astype("f4").filled(np.nan))


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF4"])
@pytest.mark.parametrize("dtypes", [["i1"], ["i2"], ["i1", "f8", "i2"]], ids=" ".join)
def test_records_of_odd_sizes_and_unequal_numbers(tmp_path, format, dtypes):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=format) as file:
        file.createDimension("time", None)
        file.createDimension("x", 3)
        for count, dtype in enumerate(dtypes, 3):
            variable = file.createVariable(f"é{dtype}", dtype, ("time", "x"), fill_value=-1)
            variable[:count] = np.arange(count * 3).reshape(-1, 3)
    for name, expected in xr.load_dataset(path).items():
        assert_same(te.open_dense(path / name, decode=True).materialize(), expected.values)
        if format == "NETCDF4":
            with h5netcdf.File(path) as file:
                assert_same(te.open_dense(file[name], decode=True).materialize(), expected.values)


def test_groups_and_a_variable_named_like_a_dimension(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        group = file.createGroup("g")
        group.createDimension("x", 2)
        group.createDimension("y", 3)
        group.createVariable("x", "i4", "y")[:] = [4, 5, 6]
    for source in (path / "g/x", path / "g"):
        assert te.open_dense(source).materialize().tolist() == [4, 5, 6]


def test_classic_files_that_are_refused(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "five.nc", "w", format="NETCDF3_64BIT_DATA") as file:
        file.createDimension("x", 2)
        file.createVariable("a", "i8", "x")[:] = [1, 2**60]
    with pytest.raises(te.FormatError, match=r"CDF-5.*netCDF4\.Dataset"):
        te.open_dense(path / "a")
    with netCDF4.Dataset(path) as file:
        assert te.gather(file["a"], [1]).collect() == [2**60]
    for records in (True, False):
        in_netcdf(path := tmp_path / f"{records}.nc", "NETCDF3_CLASSIC", records)
        path.write_bytes(path.read_bytes()[:-110])
        with pytest.raises(te.FormatError, match="cut off"):
            te.open_dense(path / "t", decode=True)


MEANINGS = [
    {"_FillValue": -9},
    {"missing_value": [-9, 3]},
    {"_Unsigned": "true"},
    {"units": "hours since 2026-01-01 06:00", "calendar": "standard"},
    {"units": "days since 2000-1-1", "_FillValue": -9},
    {"units": "seconds", "dtype": "timedelta64[s]"},
]


class Chunky:
    """An array of a library that is not known here."""

    def __init__(self, cells, attrs):
        self.cells, self.attrs, self.shape, self.dtype, self.chunks = cells, attrs, cells.shape, cells.dtype, (2,)

    def __getitem__(self, key):
        assert len(self.cells[key]) <= 2
        return self.cells[key]

    def __array__(self, *arguments, **options):
        pytest.fail("It was loaded whole.")


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize("attributes", MEANINGS, ids=str)
def test_attributes_that_change_a_numbers_meaning(tmp_path, engine, attributes):
    stored = np.int16([10, -9, 3])
    dataset = xr.Dataset({"a": ("x", stored, attributes)})
    expected = xr.decode_cf(dataset)["a"].values
    dataset.to_netcdf(tmp_path / "3.nc", format="NETCDF3_CLASSIC")
    dataset.to_netcdf(tmp_path / "4.nc")
    in_zarr(stored, (2,), tmp_path / "2.zarr", zarr_format=2, fill_value=None, attributes=attributes)
    paths = [tmp_path / name for name in ("3.nc", "4.nc", "2.zarr")]
    for source in (*paths, dataset["a"], in_zarr(stored, (2,), attributes=attributes), Chunky(stored, attributes)):
        assert_same(te.gather(te.open_dense(source, decode=True), range(3), engine=engine).collect(), expected)
        assert_same(te.open_dense(source, decode=False).materialize(), stored)
        assert_same(te.gather(te.open_dense(source)[:], range(3), engine=engine).collect(), expected)
        assert_same(te.gather(te.open_dense(source)[::-1], [2, 1, 0], decode=False, engine=engine).collect(), stored)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_only_marks_that_are_meant_are_applied(tmp_path, zarr_format):
    cells = [[1.0, np.nan]]
    dataset = xr.Dataset({"nan": (("y", "x"), cells, {"units": "days"}), "marked": (("y", "x"), cells)})
    dataset["flag"] = dataset["nan"] > 0
    path = tmp_path / "a.zarr"
    dataset.to_zarr(path, zarr_format=zarr_format, consolidated=False, encoding={"marked": {"_FillValue": -999}})
    dataset.to_netcdf(tmp_path / "a.nc")
    ordinary = in_zarr(np.int8([0, 7]), (1,), zarr_format=zarr_format, fill_value=7)
    assert_same(te.gather(ordinary, [0, 1]).collect(), np.int8([0, 7]))
    for source in (path / "nan", tmp_path / "a.nc/nan", xr.open_zarr(path, consolidated=False)["marked"]):
        assert_same(te.asarray(source).todense(), np.array(cells))
    assert_same(te.open_dense(tmp_path / "a.nc/flag", decode=True).materialize(), dataset["flag"].values)
    for read in (te.read, te.asarray):
        assert_same(read(path / "marked").todense(), np.array(cells))


@pytest.mark.parametrize("attributes", [{"calendar": "noleap"}, {"units": "days since 0001-01-01"}])
def test_times_that_numpy_cannot_hold(attributes):
    array = in_zarr(np.int32([1]), (1,), attributes={"units": "days since 2000-01-01", **attributes})
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="datetime64.*decode=False"):
        te.open_dense(array, decode=True).materialize()


def test_an_unknown_array_keeps_its_mask(on_cluster):
    cells = np.ma.masked_equal([1.0, 0.0, 2.0], 0)
    marked = te.open_dense(Chunky(cells, {"_FillValue": -9}), decode=True)
    assert_same(te.gather(marked, [1, 2], engine=on_cluster).collect(), np.array([np.nan, 2]))
    with pytest.raises(ValueError, match="masked"):
        te.gather(Chunky(cells, {}), [1]).collect()


def test_threads_take_turns_in_the_netcdf_library(tmp_path):
    expected = in_netcdf(path := tmp_path / "a.nc", zlib=True, chunksizes=(1, 1, 2))
    with netCDF4.Dataset(path) as file, xr.open_dataset(path) as lazy, te.Engine(workers=4) as engine:
        sources = {"a": file["t"], "b": lazy["t"]}
        streams = [te.gather(sources, POINTS, engine=engine) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            for values in pool.map(te.Stream.collect, streams):
                assert_same(values["a"], expected.values[tuple(POINTS.T)])
                assert_same(values["b"], values["a"])


GATHER = r"""
    import h5netcdf, netCDF4, numpy as np, scipy.io
    folder, points = Path(sys.argv[1]), np.random.default_rng(0).integers(0, 4000, (20_000, 2))
    files = netCDF4.Dataset(folder / "4.nc"), h5netcdf.File(folder / "4.nc"), scipy.io.netcdf_file(folder / "3.nc")
    te.gather(te.open_dense(folder / "3.nc", decode=True), points).collect()
    for source in (*(file.variables["a"] for file in files), folder / "3.nc"):
        peak = watch()
        with te.Engine(memory="16MiB", scratch=folder, workers=2) as engine:
            assert (te.gather(te.open_dense(source, decode=True), points, engine=engine).collect() == 2).all()
        print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_variables_are_read_within_the_budget(tmp_path):
    dataset = xr.Dataset({"a": (("y", "x"), np.broadcast_to(np.float32(4), (4000, 4000)), {"scale_factor": 0.5})})
    dataset.to_netcdf(tmp_path / "3.nc", format="NETCDF3_CLASSIC")
    dataset.to_netcdf(tmp_path / "4.nc", encoding={"a": {"chunksizes": (400, 400), "zlib": True, "complevel": 1}})
    peaks = printed(IMPORTS + GATHER, tmp_path)
    assert len(peaks) == 4 and max(peaks) <= 1.1 * 16, peaks
