"""Wrapping the arrays of other libraries as sources. A library is only looked at if the caller has imported it."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor_engine.cf import packing
from tensor_engine.sources import hdf5_source
from tensor_engine.sources.dask_source import DaskSource
from tensor_engine.sources.dense_tensor import DenseTensor
from tensor_engine.sources.foreign import found_within, is_instance, unmasked
from tensor_engine.sources.memory import array_source
from tensor_engine.sources.source import Source
from tensor_engine.sources.variables import (
    ArrayLikeSource,
    LazyVariableSource,
    NetcdfSource,
    ScipyVariableSource,
    is_array_like,
)


def is_array(value: object) -> bool:
    """Return whether `value` is a kind of array that can be read in place, without converting all of it first."""
    return (
        isinstance(value, np.ndarray | DenseTensor | Source)
        or is_instance(value, "zarr", "Array")
        or is_instance(value, "dask.array", "Array")
        or is_instance(value, "h5py", "Dataset")
        or is_instance(value, "xarray", "DataArray", "Variable")
        or is_instance(value, "netCDF4", "Variable")
        or is_instance(value, "h5netcdf.core", "BaseVariable")
        or (is_array_like(value) and hasattr(value, "ndim"))
    )


def _from_xarray(variable: Any) -> Source:
    attributes = packing.xarray_attributes(variable)
    # Asking for `data` would load a variable that is still in its file. Every backend of xarray wraps such a variable's
    # array in one of these classes.
    lazy = "xarray.core.indexing", "LazilyIndexedArray", "LazilyVectorizedIndexedArray"
    if variable.chunks is None and found_within(variable, *lazy):
        source: Source = LazyVariableSource(variable, attributes)
    else:
        source = stored_source(variable.data, attributes)
    return source.named(variable.dims)


def stored_source(array: Any, attributes: Mapping[str, Any] | None = None) -> Source:
    """Return a source for an array's cells as they are stored, without applying its CF attributes."""
    if isinstance(array, Source):
        return array
    if isinstance(array, DenseTensor):
        return array._source
    if is_instance(array, "zarr", "Array"):
        from tensor_engine.sources.zarr_source import ZarrSource

        return ZarrSource(array)
    if is_instance(array, "dask.array", "Array"):
        return DaskSource(array, attributes)
    if is_instance(array, "h5py", "Dataset"):
        return hdf5_source.of_dataset(array)
    if is_instance(array, "xarray", "DataArray", "Variable"):
        return _from_xarray(getattr(array, "variable", array))
    if is_instance(array, "netCDF4", "Variable"):
        return NetcdfSource(array)
    if is_instance(array, "scipy.io", "netcdf_variable"):
        return ScipyVariableSource(array)
    # h5netcdf has no public way to reach its h5py dataset, and its own indexing loads all of a variable whose last
    # records were never written.
    if is_instance(array, "h5netcdf.core", "BaseVariable") and is_instance(array._h5ds, "h5py", "Dataset"):
        return hdf5_source.of_dataset(array._h5ds, as_netcdf=True)
    if is_array_like(array):
        return ArrayLikeSource(array)
    if not (isinstance(array, list | tuple) or hasattr(array, "__array__")):
        raise TypeError(
            f"Cannot read a {type(array).__name__} as dense storage. "
            "Give a NumPy, zarr, dask, h5py, netCDF or xarray array, or the path of one."
        )
    return array_source(unmasked(array, "the array"), attributes)


def as_source(array: Any, decode: bool | None = None, *, for_table: bool = False) -> Source:
    """Wrap an array of any supported library as a Source, which reads it a chunk at a time.

    Unless `decode` is False, the values are decoded as the array's CF (netCDF) attributes say, for example by scaling
    them and masking fill values. With None, the storage's own fill value in an unscaled zarr 2 array is left as a
    number, because it is usually a 0 that is meant as one. With True it counts as missing. True and False are final:
    passing the result to this function again does not change them.

    `for_table` allows missing values in types without NaN, which become a table's nulls.
    """
    source = stored_source(array)
    attributes, dtype, label = source.attributes, source.stored_dtype, source.label
    if not attributes or (decode is None and source.unpacker):
        return source
    source = copy.copy(source)
    if decode is None and not any(name in attributes for name in packing.PACKING):
        attributes = packing.without(attributes, packing.STORAGE_FILL)
    if decode is None or decode:
        source.unpacker = packing.unpacker(dtype, attributes, label, for_table)
    elif source.unpacker:  # A view without an unpacker would use that of its base.
        source.unpacker = packing.Unpacker(dtype, {}, label)
    if decode is not None:
        source.attributes = {}
    return source
