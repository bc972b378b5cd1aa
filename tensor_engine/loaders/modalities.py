"""The arrays that a loader draws rows from, behind one interface."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensor_engine import labels
from tensor_engine.ingest import is_sparse
from tensor_engine.ingest.arrays import is_scipy
from tensor_engine.loaders.csr import Csr, pointers_of
from tensor_engine.loaders.plan import RowLayout, cut_at, rows_in
from tensor_engine.model import Array
from tensor_engine.runtime import Chunk, DriverShare, Engine, Job, MinMemory, Task
from tensor_engine.sources import ArraySource, Source, as_source, is_instance, read_rows
from tensor_engine.sources.memory import MappedSource
from tensor_engine.tensor import BaseTensor
from tensor_engine.tensor.sparse_rows import RowEntries, SparseRows, column_dtype

Rows: TypeAlias = Array | Csr


class RowRead(NamedTuple):
    """A function that reads some rows of an array in a task, and the dask chunks that must be computed for it."""

    read: Callable[[Task], Any]
    inputs: Sequence[Chunk] = ()


#: A function that takes the starts and stops of ascending ranges of rows, and returns the work of reading them.
Reader: TypeAlias = Callable[[Array, Array], RowRead]

_DENSE_BLOCK_BYTES = 2**18
_STORED_BLOCK = 2**15  # A sparse tensor decodes this many entries at once.
_SPARSE_BLOCK = 6 * _STORED_BLOCK  # Reading a range of rows decodes one more stored block than it holds.


class WindowBuffer(Protocol):
    """Collects the rows of one array that tasks read, so that they can be shuffled in memory together.

    The same buffer is reused for each such window of rows.
    """

    def start(self, starts: Array, stops: Array) -> None: ...

    def add(self, load: Any) -> None: ...

    def finish(self) -> Rows: ...


class Modality(ABC):
    """One of the arrays from which a loader draws minibatches of rows.

    If it is sparse, `fill` is the value of its unstored cells, and its rows come as `Csr`. If it is dense, `fill` is
    None.
    """

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], fill: np.generic | None) -> None:
        if not shape:
            raise ValueError(f"{name} has no axes. Give an array with a row for each sample.")
        self.name, self.shape, self.dtype, self.fill = name, shape, dtype, fill
        self.width = math.prod(shape[1:])
        self.entry_bytes = dtype.itemsize + (0 if fill is None else column_dtype(self.width).itemsize)

    @property
    @abstractmethod
    def entries(self) -> int:
        """Return about how many values the array stores. A dense array stores one for each cell."""


class Resident(Modality):
    """One of a loader's arrays that is in the caller's memory, so that any row can be taken at any time."""

    @abstractmethod
    def take(self, rows: Array) -> Rows: ...


class Stored(Modality):
    """One of a loader's arrays that is not in memory, so that tasks must read its rows before they are used."""

    need: MinMemory
    row_layout: RowLayout

    @abstractmethod
    def reader(self, job: Job) -> Reader: ...

    @abstractmethod
    def buffer(self) -> WindowBuffer: ...


def take(matrix: Rows, rows: Array) -> Rows:
    if isinstance(matrix, Csr):
        return matrix[rows]
    # `take` is faster than indexing, but it would first copy a matrix that is strided or unaligned.
    is_plain = matrix.flags.c_contiguous and matrix.flags.aligned
    return matrix.take(rows, axis=0) if is_plain else np.ascontiguousarray(matrix[rows])


class _DenseResident(Resident):
    def __init__(self, name: str, source: ArraySource) -> None:
        super().__init__(name, source.shape, source.dtype, None)
        self._source = source

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    def take(self, rows: Array) -> Array:
        return self._source.finish(np.asarray(take(self._source.array, rows)))


class _SparseResident(Resident):
    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, tuple(map(int, array.shape)), array.dtype, array.dtype.type(0))
        matrix = (array if array.ndim == 2 else array.tocoo().reshape((self.shape[0], self.width))).tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        self._matrix = Csr(*map(np.ascontiguousarray, (matrix.indptr, matrix.indices, matrix.data)))

    @property
    def entries(self) -> int:
        return len(self._matrix.values)

    def take(self, rows: Array) -> Csr:
        return self._matrix[rows]


class _GrowingArray:
    """An array that grows as it is filled from the front.

    Its memory is reused while the expected sizes stay similar.
    """

    def __init__(self, dtype: np.dtype[Any], row_shape: tuple[int, ...] = ()) -> None:
        self._array, self._count = np.empty((0, *row_shape), dtype), 0

    def _resize(self, length: int) -> None:
        kept = self.filled if self._count else self.filled.copy()
        del self._array
        # The spare room costs nothing, because only the pages that are filled take memory.
        self._array = np.empty((length + length // 4, *kept.shape[1:]), kept.dtype)
        self._array[: self._count] = kept

    def start(self, expected: int) -> None:
        self._count = 0
        if not expected <= len(self._array) <= expected * 3 // 2:
            self._resize(expected)

    def add(self, array: Array) -> None:
        stop = self._count + len(array)
        if stop > len(self._array):
            self._resize(stop)
        self._array[self._count : stop] = array
        self._count = stop

    @property
    def filled(self) -> Array:
        return self._array[: self._count]


class _DenseBuffer:
    def __init__(self, modality: Modality) -> None:
        self._rows = _GrowingArray(modality.dtype, modality.shape[1:])

    def start(self, starts: Array, stops: Array) -> None:
        self._rows.start(int((stops - starts).sum()))

    def add(self, load: Array) -> None:
        self._rows.add(load)

    def finish(self) -> Array:
        return self._rows.filled


def _read_dense(source: Source, starts: Array, stops: Array, task: Task) -> Array:
    return read_rows(source, 0, rows_in(starts, stops))


def _read_mapped(source: Source, starts: Array, stops: Array, task: Task) -> Array:
    """Read ranges of rows from a memory-mapped source whose chunks hold whole rows.

    The chunks are so small that finding each row's chunk, as `read_rows` does, would take longer than copying.
    """
    out = np.empty((int((stops - starts).sum()), *source.shape[1:]), source.stored_dtype)
    step, across, done, number = source.grid[0].step, (0,) * (source.ndim - 1), 0, -1
    with source.open() as read:
        for start, stop in np.transpose(cut_at(starts, stops, step)).tolist():
            if start // step != number:
                number = start // step
                chunk = read((number, *across))
            out[done : done + stop - start] = chunk[start - number * step : stop - number * step]
            done += stop - start
    return source.finish(out)


class _DenseStored(Stored):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.shape, source.dtype, None)
        self._source, self.need = source, source.need
        count, row_bytes = self.shape[0], self.width * self.entry_bytes
        chunk_rows = 1 if isinstance(source, MappedSource) else source.grid[0].longest
        sizes = np.array([0.0, count]), np.array([0.0, count * row_bytes])
        self.row_layout = RowLayout(*sizes, _DENSE_BLOCK_BYTES, chunk_rows)

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    def reader(self, job: Job) -> Reader:
        source = self._source.for_job(job)
        is_plain = isinstance(source, MappedSource) and all(chunking.count == 1 for chunking in source.grid[1:])

        def reading(starts: Array, stops: Array) -> RowRead:
            subset = source
            if source.is_in_dask:
                rows = np.unique(source.grid[0].chunk_of(rows_in(starts, stops))).tolist()
                subset = source.only(itertools.product(rows, *(range(chunking.count) for chunking in source.grid[1:])))
            return RowRead(partial(_read_mapped if is_plain else _read_dense, subset, starts, stops), subset.inputs)

        return reading

    def buffer(self) -> WindowBuffer:
        return _DenseBuffer(self)


class _SparseBuffer:
    def __init__(self, modality: "_SparseStored") -> None:
        self._modality = modality
        self._lengths = _GrowingArray(np.dtype(np.int64))
        self._columns, self._values = _GrowingArray(column_dtype(modality.width)), _GrowingArray(modality.dtype)

    def start(self, starts: Array, stops: Array) -> None:
        self._lengths.start(int((stops - starts).sum()))
        for array in (self._columns, self._values):
            array.start(self._modality.expected(starts, stops))

    def add(self, load: RowEntries) -> None:
        self._lengths.add(load.lengths)
        self._columns.add(load.columns)
        self._values.add(load.values)
        load.release()

    def finish(self) -> Csr:
        return Csr(pointers_of(self._lengths.filled), self._columns.filled, self._values.filled)


class _SparseStored(Stored):
    def __init__(self, name: str, tensor: BaseTensor, engine: Engine) -> None:
        super().__init__(name, tensor.shape, tensor.dtype, tensor.fill_value)
        self._rows = SparseRows(tensor, engine)
        self.need = self._rows.need
        fitting = DriverShare.CHUNK.of(engine.memory) // 8  # Each entry is counted as 8 bytes.
        positions, before = self._rows.profile(min(_STORED_BLOCK, fitting))
        self._entries = int(before[-1])
        grain = max(1, _STORED_BLOCK * self.shape[0] // max(1, self._entries))
        self.row_layout = RowLayout(
            positions, before * self.entry_bytes, _SPARSE_BLOCK * self.entry_bytes, grain, False
        )

    @property
    def entries(self) -> int:
        return self._entries

    def expected(self, starts: Array, stops: Array) -> int:
        """Estimate the number of entries in these ranges of rows."""
        return int(self.row_layout.nbytes(starts, stops).sum()) // self.entry_bytes

    def reader(self, job: Job) -> Reader:
        work = self._rows.reader(job)
        return lambda starts, stops: RowRead(
            work(zip(starts.tolist(), stops.tolist(), strict=True), self.expected(starts, stops))
        )

    def buffer(self) -> WindowBuffer:
        return _SparseBuffer(self)


def _category_codes(column: Any) -> Any:
    """Return the int64 codes of a categorical pandas column whose categories are text or other Python objects.

    Return anything else unchanged, including categories that are NumPy numbers or times.
    """
    is_categorical = is_instance(getattr(column, "dtype", None), "pandas", "CategoricalDtype")
    if not is_categorical or np.asarray(column.dtype.categories).dtype != object:
        return column
    return np.asarray(getattr(column, "array", column).codes, np.int64)


def annotation_values(tensor: BaseTensor, name: str, engine: Engine) -> tuple[Array, Any]:
    """Return the annotation `name` of a tensor's first axis as a NumPy array, and its categories.

    Numbers and booleans are returned with None for the categories, and become float64 if some are missing. Other values
    become int64 codes, with -1 for a missing value, and come with a pandas Index of what the codes stand for.
    """
    table, work = tensor._axes[0].annotation([name], tensor.dims[0]), f"Holding the annotation {name!r}"
    labels.check_room(12 * table.length, engine.memory, work)
    (column,) = table.columns
    plain = column.categories or column
    if labels.as_index([plain], [plain.nulls(0)]).dtype.kind in "biuf":
        subsets = [column.plain(array)[1] for _, (array,) in table.stretches(engine.memory)] or [plain.nulls(0)]
        subsets = (
            [labels.pc.cast(subset, "float64") for subset in subsets]
            if any(subset.null_count for subset in subsets)
            else subsets
        )
        return np.concatenate([subset.to_numpy(zero_copy_only=False) for subset in subsets]), None
    if column.categories:
        codes = [labels.numbers(array, -1) for _, (array,) in table.stretches(engine.memory)]
        return np.concatenate([np.empty(0, np.int64), *codes]), column.category_type.categories
    numbers, distinct = labels.factorized(table, engine.memory, work, keeps_missing=False)
    return numbers.astype(np.int64), distinct.index


def as_modality(name: str, array: Any, engine: Engine) -> Modality:
    if isinstance(array, BaseTensor):
        return _SparseStored(name, array, engine)
    if is_scipy(array):
        return _SparseResident(name, array)
    if isinstance(array, str | os.PathLike):
        raise TypeError(f"{name} is a path. Open it first, with te.open, te.read or te.open_dense.")
    if is_sparse(array):
        raise TypeError(f"{name} is a pydata/sparse array. Convert it first, with te.asarray.")
    if is_instance(array, "pandas", "DataFrame"):
        array = array.apply(_category_codes)
    source = as_source(_category_codes(array))
    return _DenseResident(name, source) if isinstance(source, ArraySource) else _DenseStored(name, source)
