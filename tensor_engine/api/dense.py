"""Opening dense storage."""

from typing import Any

from tensor_engine.api.sources import open_array
from tensor_engine.ingest import is_location
from tensor_engine.sources import DenseTensor, as_source
from tensor_engine.storage import StorageOptions


def open_dense(x: Any, *, decode: bool | None = None, storage_options: StorageOptions = None) -> DenseTensor:
    """Open a dense array as a `DenseTensor`, without reading its values.

    Parameters
    ----------
    x
        A NumPy array or memory map; a zarr, dask, h5py, netCDF or xarray array; the path, URL or store of a ``.npy``
        file or a zarr array; or the path or URL of a variable in HDF5 or netCDF (``"file.nc/name"``). The path of a
        file or group means its only array, or its only data variable.
    decode
        Whether to decode by the CF conventions, which is the default. False gives the stored numbers. True also takes
        the fill value of any zarr 2 array for a missing value, as xarray does.
    storage_options
        Settings for a URL; see `Engine`.

    Notes
    -----
    **Sources.** Arrays may be in C or Fortran order, and in either byte order. zarr may be version 2 or 3, also
    sharded, and a chunk that was never written holds the fill value. A netCDF variable may come from netCDF4, h5netcdf
    or scipy. Any other array with ``chunks``, or with CF attributes in ``attrs``, is indexed a chunk at a time, by one
    thread at a time.

    **Decoding.** A cell is missing where netCDF4 would mask it, and the others have the values that xarray gives.

    - ``scale_factor`` and ``add_offset`` are applied, and always give floats.
    - Cells that equal ``_FillValue`` or ``missing_value`` become NaN, so integers become floats.
    - So do cells beyond ``valid_range``, ``valid_min`` or ``valid_max``. Limits that are floats beside packed integers
      are taken as unpacked values if they can be. A range also applies to a variable that xarray has read, but not to
      new floats that were computed from one.
    - ``_Unsigned`` gives integers of the other signedness.
    - ``units`` such as ``"days since 2000-01-01"`` give ``datetime64[ns]``, also for the variable's bounds. This needs
      xarray, and only `sample` takes other calendars.
    - Without ``_FillValue``, a cell that holds netCDF's default fill becomes NaN. Plain integers keep their type, so
      there such a cell is null in `sample` and an error elsewhere.

    Every zarr 2 array has a fill value, which is usually a 0 that is meant as a number. It counts as missing only if
    xarray wrote the array and it is not 0, if the array is packed, with ``decode=True``, and in `sample`.

    **HDF5.** Soft and external links are followed; at a URL, the other file is sought beside this one. Through a URL or
    a Python file object, external storage is refused, and so is a virtual dataset whose sources are in other files.
    Locally, the relative name of external storage starts at the working folder, or at ``HDF5_EXTFILE_PREFIX``. A link
    or source whose file is missing is an error, although h5py reads such a part of a virtual dataset as fill values.

    At a URL outside S3, the path must name its dataset. Python's garbage collector is paused during each remote read,
    as h5py could otherwise deadlock. HDF5 files have no checksums by default, so a changed value goes unnoticed, and
    damage to their structure can crash the HDF5 library.

    **netCDF.** A path needs the ``h5py`` extra for netCDF 4, and the ``scipy`` extra for CDF-1 and CDF-2. The path of a
    CDF-5 file is refused; give ``netCDF4.Dataset(path)[name]``. The netCDF library is not safe in threads, so do not
    call netCDF4 yourself while a stream over a ``netCDF4.Variable`` is open. A path has no such limit.

    Examples
    --------
    >>> te.open_dense(np.ones((2, 3), "float32")).shape
    (2, 3)
    """
    if isinstance(x, DenseTensor):
        return DenseTensor(as_source(x, decode), x.strides, x.offset)
    return DenseTensor(as_source(open_array(x, storage_options) if is_location(x) else x, decode))
