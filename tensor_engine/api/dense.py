"""Opening dense storage."""

from typing import Any

from tensor_engine.api.sources import open_array
from tensor_engine.ingest import is_location
from tensor_engine.sources import DenseTensor, as_source
from tensor_engine.storage import StorageOptions


def open_dense(x: Any, *, decode: bool | None = None, storage_options: StorageOptions = None) -> DenseTensor:
    """Open dense storage without reading its values.

    Parameters
    ----------
    x
        A NumPy array or memory map; a zarr, dask, h5py, netCDF or xarray array; the path, URL or store of a
        ``.npy`` file or a zarr array; or the path or URL of a variable in HDF5 or netCDF (``"file.nc/name"``).
    decode
        Whether to decode by the CF conventions, which is the default: missing values become NaN, ``scale_factor``
        and ``add_offset`` are applied, and times become ``datetime64``. False gives the stored numbers. True also
        takes the fill value of any zarr 2 array for a missing value, as xarray does.
    storage_options
        Settings for a URL.

    Examples
    --------
    >>> te.open_dense(np.ones((2, 3), "float32")).shape
    (2, 3)
    """
    if isinstance(x, DenseTensor):
        return DenseTensor(as_source(x, decode), x.strides, x.offset)
    return DenseTensor(as_source(open_array(x, storage_options) if is_location(x) else x, decode))
