"""Column readers for the entries of dense arrays and of other libraries' sparse arrays."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.ingest import compressed
from tensor_engine.ingest.checks import check_value_type
from tensor_engine.ingest.frames import LooseArrayReader
from tensor_engine.ingest.readers import ColumnReader, Columns
from tensor_engine.ingest.vectors import Chunked, Vector
from tensor_engine.model import Array, differs
from tensor_engine.runtime import Chunk, Collection, Job, Partition
from tensor_engine.sources import (
    ArraySource,
    Index,
    Source,
    as_source,
    boxes,
    files_within,
    hdf5_files,
    is_instance,
    require_visible,
)

_PARTITION_CELLS = 4  # A partition has this many dense cells for each entry that was asked for.
_LARGEST_PARTITION = 2**20  # A partition of an array in memory has at most this many cells.


def _cells(chunk: Array, origin: Sequence[int], fill: Any, finish: Any, batch: int) -> Iterator[list[Array]]:
    """Yield the coordinates and values of the cells of a dense chunk that differ from `fill`, a batch at a time.

    `origin` has the coordinates of the chunk's first cell. The function `finish` is applied to the values first.
    """
    for spans in boxes(chunk.shape, batch):
        values = finish(chunk[spans])
        if len(found := np.flatnonzero(differs(values, fill))):
            axes = np.unravel_index(found, values.shape)
            yield [
                *(axis + (start + span.start) for axis, start, span in zip(axes, origin, spans, strict=True)),
                values[axes],
            ]


def _read_dense(
    source: Source, indices: Sequence[Any], offset: Sequence[int], fill: Any, batch: int
) -> Iterator[list[Array]]:
    with source.open() as read:
        for index in indices:
            origin = [span.start + start for span, start in zip(source.spans(index), offset, strict=True)]
            yield from _cells(source.trimmed(read(index), index), origin, fill, source.finish, batch)


class _DenseReader(ColumnReader):
    def __init__(self, source: Source, fill: Any) -> None:
        self._source, self._fill = source, fill
        self.dtype, self.need, self.is_in_dask = source.dtype, source.need, source.is_in_dask

    def for_workers(self, job: Job) -> ColumnReader:
        return (
            self if isinstance(self._source, ArraySource) else _DenseReader(self._source.for_workers(job), self._fill)
        )

    def partitions(self, length: int) -> Iterator[Columns]:
        source, cells = self._source, length * _PARTITION_CELLS
        if isinstance(source, ArraySource):  # Each partition carries only its own part of the array.
            for spans in boxes(source.shape, min(cells, _LARGEST_PARTITION)):
                subset, origin = source.over(source.array[spans]), [span.start for span in spans]
                yield Partition(partial(_read_dense, subset, list(subset.indices()), origin, self._fill))
            return
        # A task holds all the chunks that dask computes for it.
        chunk_cells = math.prod(chunking.longest for chunking in source.grid)
        indices, chunks = (
            source.indices(),
            min(4096, max(1, (length // 4 if source.is_in_dask else cells) // chunk_cells)),
        )
        while some := list(itertools.islice(indices, chunks)):
            own = source.only(some)
            yield Partition(partial(_read_dense, own, some, [0] * source.ndim, self._fill), inputs=own.inputs)


def is_scipy(value: object) -> bool:
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def is_backed(value: object) -> bool:
    """Return whether a value is a sparse matrix that anndata leaves in its file."""
    return is_instance(value, "anndata.abc", "CSRDataset", "CSCDataset")


def is_sparse(value: object) -> bool:
    return is_scipy(value) or is_instance(value, "sparse", "SparseArray")


def _items(array: Any) -> Iterator[tuple[Any, Any]]:
    if array.format == "lil":
        for i, (columns, values) in enumerate(zip(array.rows, array.data, strict=True)):
            yield from zip(((i, j) for j in columns), values, strict=True)
    else:
        yield from (array if is_scipy(array) else array.data).items()


def _read_items(array: Any, batch: int) -> Iterator[list[Array]]:
    items, entry = _items(array), np.dtype([("point", np.int64, (array.ndim,)), ("value", array.dtype)], align=True)
    while len(entries := np.fromiter(itertools.islice(items, batch), entry)):
        yield [*entries["point"].T, entries["value"]]


class _ItemReader(ColumnReader):
    """This reads a LIL or DOK array, whose entries are Python objects."""

    count: int
    resident = True

    def __init__(self, array: Any) -> None:
        self._array, self.count, self.dtype = array, array.nnz, array.dtype

    def partitions(self, length: int) -> Iterator[Columns]:
        yield Partition(partial(_read_items, self._array), self.count)


def _vector(array: Array) -> Vector:
    source = as_source(array.reshape(-1))
    source.label = "a part of the sparse array"
    return Chunked(source)


def _sparse_reader(array: Any) -> ColumnReader:
    """Return a reader of the coordinates and values of the entries of a scipy or pydata sparse array in memory.

    The array is read in the format that it has, as converting it would copy it.
    """
    check_value_type(array.dtype)
    format, shape = getattr(array, "format", ""), array.shape
    if format in ("lil", "dok"):
        return _ItemReader(array)
    if format == "dia":
        return compressed.diagonal_matrix(shape, array.data.shape[1], _vector(array.offsets), _vector(array.data))
    if hasattr(array, "indptr") and array.ndim > 1:
        used = slice(array.indptr[-1])  # scipy's arrays may be longer than the entries need.
        vectors = _vector(array.indptr), _vector(array.indices[used]), _vector(array.data[used])
        if not is_scipy(array):
            return compressed.compressed_array(shape, array.compressed_axes, *vectors)
        if format == "bsr":
            return compressed.block_matrix(shape, array.blocksize, *vectors)
        return compressed.compressed_matrix(shape, format == "csc", *vectors)
    axes = [array.indices] if hasattr(array, "indptr") else array.coords
    reader = LooseArrayReader([column[: array.nnz] for column in (*axes, array.data)])
    reader.dtype = array.dtype
    return reader


def _read_sparse_chunk(
    given: Chunk, index: Index, origin: Sequence[int], fill: Any, batch: int
) -> Iterator[list[Array]]:
    chunk = given.value()
    if differs(np.asarray(own := getattr(chunk, "fill_value", 0)), fill):
        raise ValueError(
            f"Chunk {index} of the dask array has the fill value {own}, and its meta has {fill}. "
            "Give all chunks, and the meta, one fill value."
        )
    for partition in _sparse_reader(chunk).partitions(2**62):
        for *axes, values in partition.read(batch):
            yield [*(axis.astype(np.int64) + start for axis, start in zip(axes, origin, strict=True)), values]


class _SparseChunkReader(ColumnReader):
    """This reads a dask array whose chunks are sparse arrays."""

    is_in_dask = True

    def __init__(self, array: Any, fill: Any) -> None:
        self._array, self._fill, self.dtype = array, fill, array.dtype

    def for_workers(self, job: Job) -> ColumnReader:
        require_visible(job, files_within(self._array))
        return self

    def partitions(self, length: int) -> Iterator[Columns]:
        collection = Collection(self._array)
        edges = [[0, *itertools.accumulate(lengths)] for lengths in self._array.chunks]
        for index in np.ndindex(self._array.numblocks):
            chunk, origin = collection.chunk(index), [axis[i] for axis, i in zip(edges, index, strict=True)]
            yield Partition(partial(_read_sparse_chunk, chunk, index, origin, self._fill), inputs=[chunk])


def _backed_reader(matrix: Any) -> ColumnReader:
    member = hdf5_files.uncached if matrix.backend == "hdf5" else operator.getitem
    sources = [as_source(member(matrix.group, name), decode=False) for name in ("indptr", "indices", "data")]
    check_value_type(sources[-1].dtype)
    return compressed.compressed_matrix(matrix.shape, matrix.format == "csc", *map(Chunked, sources))


def array_entries(array: Any, fill_value: Any) -> tuple[ColumnReader, tuple[int, ...], Any]:
    """Return a reader of the coordinates and values of an array's entries, the array's shape, and its fill value.

    The entries of a dense array are its cells that differ from `fill_value`, which is 0 if it is None. A sparse array
    has its own fill value, and ValueError is raised if `fill_value` is another.
    """
    # Only `_meta` tells the type of a dask array's chunks without computing one.
    in_dask = is_instance(array, "dask.array", "Array") and is_sparse(array._meta)
    if not (in_dask or is_sparse(array) or is_backed(array)):
        source, fill = as_source(array), 0 if fill_value is None else fill_value
        if source.verifier:
            source.verifier()
        return _DenseReader(source, fill), source.shape, fill
    own = getattr(array._meta if in_dask else array, "fill_value", 0)
    if fill_value is not None and differs(np.asarray(fill_value), own):
        raise ValueError(f"The sparse array's fill value is {own}, not {fill_value}. Leave fill_value out.")
    if in_dask:
        return _SparseChunkReader(array, own), array.shape, own
    return _backed_reader(array) if is_backed(array) else _sparse_reader(array), array.shape, own
