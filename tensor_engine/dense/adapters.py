"""From the arrays of other libraries to sources. A library is only looked at if the caller has imported it."""

import copy
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.dense.grid import Ruler, regular_grid, virtual_grid
from tensor_engine.dense.memory import array_source
from tensor_engine.dense.packing import CF_ATTRIBUTES, PACKING, Unpacker
from tensor_engine.dense.source import ChunkReader, Index, Source
from tensor_engine.dense.tensor import DenseTensor
from tensor_engine.errors import import_extra
from tensor_engine.keys import Array
from tensor_engine.runtime import Evaluator, Graph, Job, Need


def is_instance(value: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def _cf(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in CF_ATTRIBUTES if name in attributes}


def _unmasked(array: Any, label: str) -> Array:
    if np.ma.is_masked(array):
        raise ValueError(f"Some cells of {label} are masked. Give them a value first, as with .filled(np.nan).")
    return np.asarray(array)


class DaskSource(Source):
    overhead = 1  # what the graph's own tasks use is the caller's

    def __init__(self, array: Any, attributes: Mapping[str, Any] | None = None) -> None:
        if any(map(math.isnan, array.shape)):
            raise ValueError("The dask array has chunks of unknown size. Call its compute_chunk_sizes() first.")
        super().__init__([Ruler.of(lengths) for lengths in array.chunks], array.dtype, "the dask array", attributes)
        self._array = array

    @cached_property
    def _graph(self) -> Graph:
        return Graph.of(self._array)

    def _with(self, graph: Graph) -> Source:
        source = copy.copy(self)
        source._array, source._graph = None, graph
        return source

    def only(self, indices: Iterable[Index]) -> Source:
        return self._with(self._graph.only(indices))

    def for_job(self, job: Job) -> Source:
        return self._with(self._graph)

    def open(self) -> AbstractContextManager[ChunkReader]:
        evaluate = Evaluator(self._graph)

        def read(index: Index) -> Array:
            chunk = evaluate(index)
            chunk = _unmasked(chunk.todense() if hasattr(chunk, "todense") else chunk, self.label)
            if chunk.shape != (expected := tuple(span.stop - span.start for span in self.spans(index))):
                raise ValueError(
                    f"Chunk {index} of the dask array has shape {chunk.shape}, not {expected}. Correct its chunks."
                )
            if not np.can_cast(chunk.dtype, self.stored_dtype, "same_kind"):
                raise TypeError(
                    f"Chunk {index} of the dask array is {chunk.dtype}, not {self.stored_dtype}. Correct its dtype."
                )
            return chunk.astype(self.stored_dtype, copy=False)

        return nullcontext(read)


class Hdf5Source(Source):
    def __init__(self, dataset: Any) -> None:
        shape = dataset.shape
        grid = regular_grid(shape, dataset.chunks) if dataset.chunks else virtual_grid(shape, dataset.dtype.itemsize)
        super().__init__(grid, dataset.dtype, f"{dataset.file.filename}{dataset.name}", _cf(dataset.attrs))
        self._dataset = dataset
        self._place = dataset.file.filename, dataset.name
        # HDF5 decodes into a buffer of its own, which it may then keep in the dataset's cache.
        self.overhead = 3.0 if dataset.compression else 2.0
        cache = min(dataset.id.get_access_plist().get_chunk_cache()[1], dataset.nbytes) if dataset.chunks else 0
        self._cache = Need(cache if self.chunk_bytes <= cache else 0, f"through the chunk cache of {self.label}")

    @property
    def need(self) -> Need:
        return super().need + self._cache

    def __getstate__(self) -> dict[str, Any]:
        if self._dataset:  # false once its file is closed
            self._dataset.file.flush()
        return {**self.__dict__, "_dataset": None}

    def __copy__(self) -> "Hdf5Source":
        source = object.__new__(Hdf5Source)
        source.__dict__.update(self.__dict__)
        return source

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        with nullcontext() if self._dataset else self._reopen() as file:
            dataset = self._dataset if file is None else file[self._place[1]]
            yield lambda index: np.asarray(dataset[self.spans(index)], self.stored_dtype)

    def _reopen(self) -> Any:
        h5py = import_extra("h5py", "h5py")
        try:
            return h5py.File(self._place[0], "r", rdcc_nbytes=0)
        except BlockingIOError:  # the process that sent this has the file open for writing
            return h5py.File(self._place[0], "r", rdcc_nbytes=0, locking=False)


class LazyVariableSource(Source):
    """An xarray variable that is backed by a file, without dask."""

    overhead = 4

    def __init__(self, variable: Any) -> None:
        preferred = variable.encoding.get("preferred_chunks") or {}
        grid = virtual_grid(variable.shape, variable.dtype.itemsize)
        if preferred and all(isinstance(preferred.get(name), int) for name in variable.dims):
            grid = regular_grid(variable.shape, [preferred[name] for name in variable.dims])
        super().__init__(grid, variable.dtype, "the xarray variable", _cf(variable.attrs))
        self._variable = variable

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(lambda index: np.asarray(self._variable[self.spans(index)].values, self.stored_dtype))


def is_array(value: object) -> bool:
    """Whether `value` is one of the kinds of array that are read where they lie."""
    return (
        isinstance(value, np.ndarray | DenseTensor | Source)
        or is_instance(value, "zarr", "Array")
        or is_instance(value, "dask.array", "Array")
        or is_instance(value, "h5py", "Dataset")
        or is_instance(value, "xarray", "DataArray", "Variable")
    )


def _adapt(array: Any, attributes: Mapping[str, Any] | None = None) -> Source:
    if isinstance(array, Source):
        return array
    if isinstance(array, DenseTensor):
        return array._source
    if is_instance(array, "zarr", "Array"):
        from tensor_engine.dense.zarr_source import ZarrSource

        return ZarrSource(array)
    if is_instance(array, "dask.array", "Array"):
        return DaskSource(array, attributes)
    if is_instance(array, "h5py", "Dataset"):
        return Hdf5Source(array)
    if is_instance(array, "xarray", "DataArray", "Variable"):
        variable = getattr(array, "variable", array)
        if variable.chunks is None and not variable._in_memory:
            return LazyVariableSource(variable)
        return _adapt(variable.data, _cf(variable.attrs))
    if not (isinstance(array, list | tuple) or hasattr(array, "__array__")):
        raise TypeError(
            f"Cannot read a {type(array).__name__} as dense storage. "
            "Give a NumPy, zarr, dask, h5py or xarray array, or the path of one."
        )
    return array_source(_unmasked(array, "the array"), attributes)


def as_source(array: Any, decode: bool | None = None) -> Source:
    """`decode` says whether to unpack by the CF conventions. A packed array is refused until it does."""
    source = _adapt(array)
    if decode is None:
        if packing := [name for name in PACKING if name in source.attributes]:
            raise ValueError(
                f"The values of {source.label} are packed with {' and '.join(packing)}. Open it with "
                "te.open_dense(..., decode=True) to unpack them as xarray would, "
                "or decode=False for the stored numbers."
            )
    elif source.attributes:
        source = copy.copy(source)
        source.unpacker = Unpacker(source.stored_dtype, source.attributes) if decode else None
        source.attributes = {}
    return source
