"""Dense storage of each kind, and a store that counts its reads."""

from collections import Counter
from contextlib import nullcontext

import anndata
import h5py
import numpy as np
import scipy.sparse
import xarray as xr
import zarr
from zarr.storage import MemoryStore

from tensor_engine.sources.chunks import regular_grid
from tensor_engine.sources.source import Source


def numbered(shape, dtype="int32"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def in_zarr(data, chunks, store=None, **options):
    array = zarr.create_array(store or MemoryStore(), shape=data.shape, dtype=data.dtype, chunks=chunks, **options)
    array[...] = data
    return array


class Counted(Source):
    """An array in chunks, with the number of times that each was read."""

    def __init__(self, data, chunks):
        super().__init__(regular_grid(data.shape, chunks), data.dtype, "the counted array")
        self.data, self.log = data, []

    @property
    def reads(self):
        return Counter(self.log)

    def open(self):
        return nullcontext(self._read)

    def _read(self, index):
        self.log.append(index)
        return self.data[(*self.spans(index), ...)].copy()


SQUARE = np.array([[0, 0, 5], [3, 4, 0], [0, 7, 0]], "f8")


def _virtual(file, name, sources):
    layout = h5py.VirtualLayout(SQUARE.shape, SQUARE.dtype)
    for where, source in sources:
        layout[where] = source
    file.create_virtual_dataset(name, layout, fillvalue=-1)


def hdf5_layouts(folder):
    """main.h5ad, which holds SQUARE in many ways. Its own X, at the path that the links name, is the transpose."""
    (folder / "sub").mkdir()
    with h5py.File(folder / "sub/other.h5", "w") as file:
        anndata.io.write_elem(file, "X", scipy.sparse.csc_matrix(SQUARE))
        file.update({"group/csc": h5py.SoftLink("/X"), "group/dense": SQUARE})
        file["onward"] = h5py.ExternalLink("other.h5", "/group/csc")
    for number, row in enumerate(SQUARE):
        with h5py.File(folder / f"row{number}.h5", "w") as file:
            file.create_dataset("row", data=row, compression="gzip")
    with h5py.File(folder / "main.h5ad", "w") as file:
        anndata.io.write_elem(file, "X", scipy.sparse.csr_matrix(SQUARE.T))
        file["layers/counts"] = h5py.ExternalLink("sub/other.h5", "/X")
        file["layers/soft"] = h5py.SoftLink("/layers/counts")
        file["layers/chained"] = h5py.ExternalLink("sub/other.h5", "/onward")
        file["linked"] = h5py.ExternalLink("sub/other.h5", "/group")
        file.update({"relative/plain": SQUARE, "relative/soft": h5py.SoftLink("plain")})
        file.create_group("parts").attrs.update({"encoding-type": "csc_matrix", "shape": SQUARE.shape})
        for part in ("data", "indices", "indptr"):
            file[f"parts/{part}"] = h5py.ExternalLink("sub/other.h5", f"/X/{part}")
        _virtual(file, "virtual", [(i, h5py.VirtualSource(f"row{i}.h5", "row", (3,))) for i in range(3)])
        _virtual(file, "nested", [(..., h5py.VirtualSource(file["virtual"]))])
        _virtual(file, "within", [(..., h5py.VirtualSource(file["relative/plain"]))])
        file.create_dataset("raw", data=SQUARE, external=[(folder / "raw.bin", 8, SQUARE.nbytes)])


PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}


def in_netcdf(path, format="NETCDF4", records=True, **encoding):
    """A packed variable t(time, lat, lon) with missing cells, beside its coordinates. Gives what xarray reads back."""
    random = np.random.default_rng(0)
    cells = np.where(random.random((5, 7, 7)) < 0.2, np.nan, random.uniform(270, 290, (5, 7, 7)))
    coords = {"time": np.arange(5.0), "lat": np.arange(7.0), "lon": np.arange(7.0), "height": 2.0}
    dataset = xr.Dataset({"t": (("time", "lat", "lon"), cells)}, coords)
    dataset.to_netcdf(path, format=format, encoding={"t": PACKED | encoding}, unlimited_dims=["time"] * records)
    return xr.load_dataset(path)["t"]
