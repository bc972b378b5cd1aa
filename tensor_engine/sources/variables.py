"""Sources that are read by indexing another library's variable, a chunk at a time."""

import fcntl
import mmap
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.cf import packing
from tensor_engine.errors import StorageError, UsageError
from tensor_engine.model import Array
from tensor_engine.runtime import Job
from tensor_engine.sources.chunks import AxisChunks, regular_grid, virtual_grid
from tensor_engine.sources.copied import Copied
from tensor_engine.sources.foreign import files_within, is_instance, unmasked
from tensor_engine.sources.source import (
    ChunkReader,
    Index,
    Source,
    StoredFile,
    dimension_names,
    local_file,
    require_present,
)

_lock = threading.RLock()  # This guards libraries that are not known to be thread-safe.


def _grid(shape: Sequence[int], dtype: np.dtype[Any], chunks: Any) -> Sequence[AxisChunks]:
    """Return the chunking of each axis from a library's `chunks`, or virtual chunks if those are missing or unusable.

    `chunks` may have one length for each axis, or the lengths of all the chunks along each.
    """
    if not isinstance(chunks, list | tuple) or len(chunks) != len(shape) or None in chunks:
        return virtual_grid(shape, dtype.itemsize)
    if all(np.ndim(each) == 0 for each in chunks):
        return regular_grid(shape, list(map(int, chunks)))
    if all(np.ndim(each) == 1 and sum(each) == size for each, size in zip(chunks, shape, strict=True)):
        return [AxisChunks.of(each) for each in chunks]
    return virtual_grid(shape, dtype.itemsize)


class LazyVariableSource(Source):
    """A source for an xarray variable that is read lazily from a file, without dask."""

    overhead = 4

    def __init__(self, variable: Any, attributes: Mapping[str, Any]) -> None:
        preferred = variable.encoding.get("preferred_chunks") or {}
        grid = _grid(variable.shape, variable.dtype, [preferred.get(name) for name in variable.dims])
        super().__init__(grid, variable.dtype, "the xarray variable", attributes)
        self._variable, self._files = variable, list(files_within(variable))

    def files(self) -> Iterable[StoredFile]:
        return self._files

    def open(self) -> AbstractContextManager[ChunkReader]:
        require_present(self._files)
        return nullcontext(lambda index: np.asarray(self._variable[self.spans(index)].values, self.stored_dtype))


def is_array_like(value: Any) -> bool:
    """Return whether `value` is an array of some other library that has chunks or CF attributes."""
    if isinstance(value, np.ndarray | np.generic | list | tuple) or is_instance(value, "pandas", "Series", "DataFrame"):
        return False
    if not hasattr(type(value), "__getitem__") or not isinstance(getattr(value, "dtype", None), np.dtype):
        return False
    attributes = getattr(value, "attrs", None)
    has_attributes = isinstance(attributes, Mapping) and bool(packing.cf_attributes(attributes))
    return hasattr(value, "shape") and (has_attributes or isinstance(getattr(value, "chunks", None), list | tuple))


class _InProcess(Source):
    """A source whose array cannot leave the caller's process, and so is copied to scratch space for workers."""

    portable = False

    def for_workers(self, job: Job) -> Source:
        return Copied(self, job)


class ArrayLikeSource(_InProcess):
    overhead = 3

    def __init__(self, array: Any) -> None:
        grid = _grid(array.shape, array.dtype, getattr(array, "chunks", None))
        attributes = packing.cf_attributes(getattr(array, "attrs", None) or {})
        super().__init__(grid, array.dtype, f"the {type(array).__name__}", attributes)
        self._array = array
        names = getattr(array, "dims", None) or getattr(array, "dimensions", None)
        if isinstance(names, list | tuple) and len(names) == self.ndim and all(isinstance(n, str) for n in names):
            self.dims = dimension_names(names)
        self._mark = np.ravel(attributes.get("_FillValue", attributes.get("missing_value", [])))[:1]

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(self._read)

    def _read(self, index: Index) -> Array:
        with _lock:
            chunk = self._array[self.spans(index)]
            chunk = unmasked(
                chunk.filled(*self._mark) if np.ma.is_masked(chunk) and len(self._mark) else chunk, self.label
            )
        if not np.can_cast(chunk.dtype, self.stored_dtype, "same_kind"):
            raise TypeError(
                f"Indexing {self.label} gives {chunk.dtype}, not its dtype {self.stored_dtype}. "
                "Turn its own decoding off, and give decode=True."
            )
        return chunk.astype(self.stored_dtype, copy=False)


def scipy_attributes(variable: Any) -> dict[str, Any]:
    """Return the CF attributes of a scipy netCDF variable, which keeps them as attributes of the Python object."""
    return packing.netcdf_attributes(vars(variable), variable.data.dtype)


def scipy_name(name: str) -> str:
    """Decode the name of a netCDF variable or dimension that scipy has read.

    netCDF's names are UTF-8, but scipy reads and writes them as Latin-1. A name that is not valid UTF-8 stays as it is.
    """
    try:
        return name.encode("latin-1").decode()
    except UnicodeError:
        return name


class ScipyVariableSource(_InProcess):
    """A source for a variable of `scipy.io.netcdf_file`, which maps its file but does not keep the path."""

    overhead = 6  # This covers the chunk, and the large pages that it may straddle.

    def __init__(self, variable: Any) -> None:
        self._array = array = variable.data
        attributes = scipy_attributes(variable)
        grid = virtual_grid(array.shape, array.itemsize, array.strides)
        super().__init__(grid, array.dtype, "the netCDF variable", attributes)
        self.dims = dimension_names(map(scipy_name, variable.dimensions))

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(self._read)

    def _read(self, index: Index) -> Array:
        chunk, owner = np.array(self._array[self.spans(index)]), self._array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
            owner.obj.madvise(mmap.MADV_DONTNEED)  # Mapped pages count as resident memory.
        return chunk


@contextmanager
def _netcdf_lock() -> Iterator[None]:
    """Hold the lock on the netCDF library, which crashes if two threads use it at once.

    xarray's lock is taken too, as xarray may be reading another source through that library.
    """
    with _lock, getattr(sys.modules.get("xarray.backends.netCDF4_"), "NETCDF4_PYTHON_LOCK", nullcontext()):
        yield


@contextmanager
def _as_stored(variable: Any) -> Iterator[None]:
    """Turn off a netCDF4 variable's decoding during the block, and its chunk cache, which would take 16 MiB or more."""
    mask, scale, strings = variable.mask, variable.scale, variable.chartostring
    cache = variable.get_var_chunk_cache() if isinstance(variable.chunking(), list) else None
    try:
        variable.set_auto_maskandscale(False)
        variable.set_auto_chartostring(False)
        if cache:
            variable.set_var_chunk_cache(0)
        yield
    finally:
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
        variable.set_auto_chartostring(strings)
        if cache:
            variable.set_var_chunk_cache(*cache)


def _can_be_opened(path: str) -> bool:
    """Return whether the file exists and is free of the lock that HDF5 holds while a file is open for writing."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks.
            return not isinstance(error, BlockingIOError)
    return True


class NetcdfSource(Source):
    """A source for a `netCDF4.Variable`. A worker opens the variable's file again."""

    overhead = 4

    def __init__(self, variable: Any) -> None:
        with _netcdf_lock():
            group, shape, chunks = variable.group(), variable.shape, variable.chunking()
            is_ragged = is_instance(variable.datatype, "netCDF4", "VLType")
            dtype = np.dtype(object if is_ragged else variable.dtype)
            attributes = packing.netcdf_attributes(variable.__dict__, dtype)
            if packing.may_be_bounds(shape):
                siblings = (each.__dict__ for each in group.variables.values())
                attributes = packing.bounds_units(variable.name, siblings) | attributes
            path, self._name = group.filepath(), f"{group.path.rstrip('/')}/{variable.name}"
            self.dims = dimension_names(variable.dimensions)
        super().__init__(_grid(shape, dtype, chunks), dtype, path + self._name, attributes)
        self._variable, self._path = variable, os.path.abspath(path)
        self.portable = _can_be_opened(path)

    def files(self) -> Iterable[StoredFile]:
        return [local_file(self._path)] if self.portable else []

    def for_workers(self, job: Job) -> Source:
        return super().for_workers(job) if self.portable else Copied(self, job)

    def __copy__(self) -> "NetcdfSource":
        source = object.__new__(NetcdfSource)
        source.__dict__.update(self.__dict__)
        return source

    def __getstate__(self) -> dict[str, Any]:
        with _netcdf_lock():
            if self._variable is not None and self._is_open():
                self._variable.group().sync()
        return {**self.__dict__, "_variable": None}

    def _is_open(self) -> bool:
        """Return whether the variable's file is still open.

        The library gives the number of a closed file to the next that it opens, and would then read the wrong file.
        """
        root = self._variable.group()
        while root.parent is not None:
            root = root.parent
        return bool(root.isopen())

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        if self._variable is not None and self._is_open():
            yield partial(self._read, self._variable)
            return
        import netCDF4

        try:
            with _netcdf_lock():
                dataset = netCDF4.Dataset(self._path)
        except OSError as error:
            raise StorageError(
                f"Cannot open {self._path} again to read {self._name}: {error.strerror}. Keep it open, "
                "and where all workers can see it."
            ) from None
        try:
            yield partial(self._read, dataset[self._name])
        finally:
            with _netcdf_lock():
                dataset.close()

    def _read(self, variable: Any, index: Index) -> Array:
        with _netcdf_lock():
            if variable is self._variable and not self._is_open():
                raise UsageError(f"The file of {self.label} was closed while it was read. Keep it open to the end.")
            with _as_stored(variable):
                return np.asarray(variable[self.spans(index) or ...], self.stored_dtype)
