"""HDF5 and netCDF in a bucket."""

import netCDF4
import numpy as np
import pytest

import tensor_engine as te
from tests.sources.stores import SQUARE, hdf5_layouts, in_netcdf, numbered
from tests.support import assert_same, files_under, random_points


def upload(s3, folder):
    for path in files_under(folder):
        s3.storage().put(f"data/{path.relative_to(folder)}", path.read_bytes())
    return f"{s3.url}/data"


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_netcdf(s3, tmp_path, engine, on_cluster, format):
    expected, points = in_netcdf(tmp_path / "a.nc", format).values, random_points(0, (5, 7, 7), 99)
    url = f"{upload(s3, tmp_path)}/a.nc"
    for path, runner in (f"{url}/t", engine), (url, on_cluster):
        source = te.open_dense(path, decode=True, storage_options=s3.options)
        assert_same(te.gather(source, points, engine=runner).collect(), expected[tuple(points.T)])
    for absent in (f"{url}/u", f"{url}x/t"):
        with pytest.raises(FileNotFoundError):
            te.open_dense(absent, storage_options=s3.options)


def test_classic_netcdf_with_a_long_header_and_many_records(s3, tmp_path):
    cells = numbered((900, 301), "f8")
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_64BIT_OFFSET") as file:
        file.history = "x" * 100_000
        file.createDimension("time", None)
        file.createDimension("x", 301)
        file.createVariable("odd", "i1", ("time", "x"))[:] = np.ones(cells.shape)
        file.createVariable("a", "f8", ("time", "x"))[:] = cells
    source = te.open_dense(f"{upload(s3, tmp_path)}/a.nc/a", storage_options=s3.options)
    assert_same(source.materialize(), cells)


def test_links_are_followed_and_other_files_are_never_sought_here(s3, tmp_path, monkeypatch):
    hdf5_layouts(tmp_path)
    monkeypatch.chdir(tmp_path)
    url, options = f"{upload(s3, tmp_path)}/main.h5ad", {"storage_options": s3.options}
    for key in ("layers/counts", "layers/soft", "layers/chained", "linked/csc", "parts", "within"):
        assert_same(te.read(url, key=key, **options).todense(), SQUARE)
    assert_same(te.open_dense(f"{url}/linked/dense", **options).materialize(), SQUARE)
    for key in ("virtual", "nested", "raw"):
        with pytest.raises(te.FormatError, match="other files.*Copy them"):
            te.read(url, key=key, **options)
    s3.storage().delete("data/sub/other.h5")
    with pytest.raises(te.FormatError, match="sub/other.h5, which is missing"):
        te.read(url, key="counts", **options)
