"""What is not seen, by a listing or by a worker, is never taken for fill."""

import functools
import http.server
import os
import threading

import anndata
import dask.array as da
import h5py
import netCDF4
import numpy as np
import obstore.store
import pytest
import scipy.sparse
import xarray as xr
import zarr
from zarr.storage import MemoryStore, ObjectStore, WrapperStore

import tensor_engine as te
from tensor_engine.sources import zarr_source
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Unlisted(WrapperStore):
    def __init__(self, store):
        super().__init__(store.with_read_only(True))  # The oldest zarr cannot make a wrapper read-only.

    async def list_prefix(self, prefix):
        yield "zarr.json"

    async def list_dir(self, prefix):
        yield "zarr.json"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def served(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield ObjectStore(obstore.store.HTTPStore(url, client_options={"allow_http": True}), read_only=True)
        server.shutdown()


@pytest.mark.parametrize("kind", ["c", "c/3", "http", "unlisted"])
def test_chunks_that_a_listing_leaves_out(tmp_path, served, monkeypatch, kind):
    monkeypatch.setattr(zarr_source, "_FEW_CHUNKS", 4)
    array = zarr.create_array(tmp_path / "a", shape=(4, 4), chunks=(1, 1), dtype="f8")
    array[3, 2] = 5
    if kind.startswith("c"):
        os.rename(tmp_path / "a" / kind, tmp_path / "elsewhere")
        os.symlink(tmp_path / "elsewhere", tmp_path / "a" / kind)
    else:
        array = zarr.open_array(served if kind == "http" else Unlisted(zarr.open(tmp_path).store), path="a", mode="r")
    t, expected = te.from_coords([[0, 0]], [1.0], (4, 4)) + array, np.zeros((4, 4))
    expected[0, 0], expected[3, 2] = 1, 5
    assert_same(t.persist().todense(), expected)


def test_members_that_a_listing_leaves_out():
    matrix = scipy.sparse.csr_matrix(np.eye(2))
    anndata.io.write_elem(zarr.create_group(store := MemoryStore()), "layers/counts", matrix)
    assert_same(te.read(Unlisted(store), key="counts").todense(), np.eye(2))
    with pytest.raises(ValueError, match="lists no arrays"):
        te.gather(zarr.open_group(Unlisted(store), path="layers/counts", mode="r"), [0])


@pytest.fixture
def unshared(client, tmp_path, monkeypatch):
    """A folder that only this process sees."""
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("needs /proc")
    monkeypatch.chdir(tmp_path)
    dataset = xr.Dataset({"a": (("y", "x"), np.ones((4, 4)))})
    dataset.to_zarr("a.zarr")
    dataset.to_netcdf("a.nc")
    dataset.to_netcdf("3.nc", format="NETCDF3_CLASSIC")
    return "/proc/self/cwd"


def virtual(folder):
    layout = h5py.VirtualLayout((4, 4), "f8")
    layout[:] = h5py.VirtualSource(f"{folder}/a.nc", "a", (4, 4))
    os.mkdir("shared")
    with h5py.File("shared/virtual.h5", "w") as file:
        file.create_virtual_dataset("a", layout)
    return os.path.abspath("shared/virtual.h5/a")


HIDDEN = {
    "xarray, lazy": lambda folder: xr.open_zarr(f"{folder}/a.zarr", chunks=None)["a"],
    "xarray, dask": lambda folder: te.open_dense(xr.open_zarr(f"{folder}/a.zarr")["a"] + 1).T,
    "xarray, netCDF": lambda folder: xr.open_dataset(f"{folder}/a.nc", chunks={})["a"],
    "dask": lambda folder: da.from_zarr(f"{folder}/a.zarr/a"),
    "zarr": lambda folder: f"{folder}/a.zarr/a",
    "HDF5": lambda folder: f"{folder}/a.nc/a",
    "virtual": virtual,
    "classic": lambda folder: f"{folder}/3.nc",
    "netCDF4": lambda folder: netCDF4.Dataset(f"{folder}/a.nc")["a"],
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_source_that_workers_cannot_see_is_refused_before_any_work(on_cluster, unshared, kind):
    source = HIDDEN[kind](unshared)
    with pytest.raises(OSError, match="2 of the workers.*cannot see the source"):
        te.gather(source, map(pytest.fail, ["The points were read."]), engine=on_cluster).collect()
    with pytest.raises(OSError, match="2 of the workers.*cannot see the source"):
        te.asarray(source, engine=on_cluster)


def test_a_variable_that_was_loaded_needs_no_file(on_cluster, unshared):
    source = xr.open_zarr(f"{unshared}/a.zarr")["a"].load()
    assert te.gather(source, [[1, 1]], engine=on_cluster).collect() == [1]
