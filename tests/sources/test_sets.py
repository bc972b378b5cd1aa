"""The names of dimensions, and sets of sources that have them."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import tensor_engine as te
from tests.sources.stores import in_zarr, numbered
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Consolidated")


def named(cells, *dims):
    return xr.DataArray(cells, dims=dims)


def with_labels(path):
    file = h5py.File(path.with_suffix(".h5"), "w")
    for name, variable in xr.load_dataset(path).data_vars.items():
        for axis, dim in zip(file.create_dataset(name, data=variable.values).dims, variable.dims, strict=True):
            axis.label = dim
    return file


SETS = {
    "zarr 2": lambda path: zarr.open(
        xr.load_dataset(path).to_zarr(path.with_suffix(""), zarr_format=2).zarr_group.store
    ),
    "zarr 3": lambda path: zarr.open(xr.load_dataset(path).to_zarr(path.with_suffix("")).zarr_group.store),
    "DataArrays": lambda path: dict(xr.load_dataset(path).data_vars),
    "netCDF4": netCDF4.Dataset,
    "dimension scales": h5py.File,
    "dimension labels": with_labels,
    "paths": lambda path: {name: path / name for name in "uv"},
}


@pytest.mark.parametrize("shape", [(3, 3), (3, 4)])
@pytest.mark.parametrize("kind", SETS)
def test_sources_are_aligned_by_name(tmp_path, kind, shape):
    cells, coords = numbered(shape), {"y": np.arange(shape[0]), "x": np.arange(shape[1]), "note": "text"}
    xr.Dataset({"u": (("y", "x"), cells), "v": (("x", "y"), -cells.T)}, coords).to_netcdf(tmp_path / "a.nc")
    values = te.gather(SETS[kind](tmp_path / "a.nc"), [[0, 2], [2, 1]]).collect()
    assert list(values) == ["u", "v"]
    assert_same(values["u"], cells[[0, 2], [2, 1]])
    assert_same(values["v"], -values["u"])


def test_names_that_do_not_settle_the_order():
    cells = numbered((3, 3))
    u, v = named(cells, "y", "x"), named(cells, "x", "y")
    for sources in ({"u": u, "v": named(cells, "x", "z")}, {"u": u, "v": v, "w": cells}):
        with pytest.raises(ValueError, match=r"'u' has \('y', 'x'\), 'v' has \('x', '[yz]'\)"):
            te.gather(sources, [[0, 1]])
    with pytest.warns(UserWarning, match="by position.*'x_edge'"):
        assert te.gather({"u": u, "v": named(cells, "y", "x_edge")}, [[0, 1]]).collect() == {"u": [1], "v": [1]}
    assert te.gather({"u": u, "v": xr.DataArray(cells).T}, [[0, 1]]).collect() == {"u": [1], "v": [3]}


@pytest.mark.parametrize("make", [xr.DataArray, lambda cells, dims: in_zarr(cells, (1, 2, 2), dimension_names=dims)])
def test_names_follow_their_axes_through_views(make):
    tensor = te.open_dense(make(numbered((1, 4, 6)), dims=("t", "y", "x")))
    views = {
        ("x", "y", "t"): tensor.T,
        ("x", "y"): tensor[0, ::2].T,
        ("t", "x"): tensor[:, 1],
        ("y", "x"): tensor[0, :1],
        (None, "t", "y"): tensor[None, ..., 2],
        ("y", None, None): tensor.reshape(4, 2, 3),
        (): tensor.reshape(6, 4),
        ("t", "y", "x"): tensor[:, :0],
    }
    assert [view._source.dims for view in views.values()] == list(views)


def test_a_tables_columns_are_matched_to_the_indexed_dimensions():
    source = named(numbered((2, 3, 3)), "time", "lat", "lon")
    points = pd.DataFrame({"lon": [2], "lat": [1]})
    assert_same(te.gather(source[0], points).collect(), source.values[0, [1], [2]])
    assert_same(te.gather(te.open_dense(source).T, points, axes=(1, 0)).collect(), source.values[None, :, 1, 2])
