"""The stored cells of dense arrays and of other libraries' sparse ones, as tables of entries."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.dense import ArraySource, Source, as_source, boxes, hdf5_files, is_instance
from tensor_engine.dense.foreign import files_within
from tensor_engine.dense.source import StoredFile, require_visible
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Engine, Evaluator, Graph, Job
from tensor_engine.sparse.build import Destination, Recipe, from_intake
from tensor_engine.sparse.node import Node
from tensor_engine.streams import LooseTable, Section, Table, TableIntake, check_value_type, compressed
from tensor_engine.streams.vectors import Chunked, Vector

_SECTION_CELLS = 4  # dense cells to a section, for each entry that was asked for
_LARGEST_PART = 2**20  # cells of an array in memory


def differs(values: Array, fill: Any) -> Array:
    """NaN counts as equal to NaN."""
    return values != fill if fill == fill else values == values


def _cells(chunk: Array, origin: Sequence[int], fill: Any, finish: Any, batch: int) -> Iterator[list[Array]]:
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


class _DenseTable(Table):
    """With `in_driver`, the chunks are read as the sections are made, and sent along with them."""

    def __init__(self, source: Source, fill: Any, in_driver: bool) -> None:
        self._source, self._fill, self._in_driver = source, fill, in_driver
        self.dtype, self.need = source.dtype, source.need

    def sections(self, length: int) -> Iterator[Section]:
        source, cells = self._source, length * _SECTION_CELLS
        if isinstance(source, ArraySource):  # each section takes only its own part of the array along
            for spans in boxes(source.shape, min(cells, _LARGEST_PART)):
                yield self._section(source.over(source.array[spans]), spans)
            return
        if self._in_driver:
            with source.open() as read:
                for index in source.indices():
                    values = np.array(source.finish(source.trimmed(read(index), index)))
                    yield self._section(ArraySource(values), source.spans(index))
            return
        indices = source.indices()
        chunks = min(4096, max(1, cells // math.prod(ruler.longest for ruler in source.grid)))
        while some := list(itertools.islice(indices, chunks)):
            yield Section(partial(_read_dense, source.only(some), some, [0] * source.ndim, self._fill), None)

    def _section(self, part: Source, spans: Sequence[slice]) -> Section:
        origin = [span.start for span in spans]
        return Section(partial(_read_dense, part, list(part.indices()), origin, self._fill), None)


def is_scipy(value: object) -> bool:
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def is_backed(value: object) -> bool:
    """Whether it is a sparse matrix that anndata leaves in its file."""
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


class _ItemTable(Table):
    """A LIL or DOK array, whose entries are Python objects."""

    resident = True

    def __init__(self, array: Any) -> None:
        self._array, self.count, self.dtype = array, array.nnz, array.dtype

    def sections(self, length: int) -> Iterator[Section]:
        yield Section(partial(_read_items, self._array), self.count)


def _vector(array: Array) -> Vector:
    source = as_source(array.reshape(-1))
    source.label = "a part of the sparse array"
    return Chunked(source)


def _sparse_table(array: Any) -> Table:
    """No format is converted to another, which would copy it whole."""
    check_value_type(array.dtype)
    format, shape = getattr(array, "format", ""), array.shape
    if format in ("lil", "dok"):
        return _ItemTable(array)
    if format == "dia":
        return compressed.diagonal_matrix(shape, array.data.shape[1], _vector(array.offsets), _vector(array.data))
    if hasattr(array, "indptr") and array.ndim > 1:
        used = slice(array.indptr[-1])  # scipy may keep room for more
        vectors = _vector(array.indptr), _vector(array.indices[used]), _vector(array.data[used])
        if not is_scipy(array):
            return compressed.compressed_array(shape, array.compressed_axes, *vectors)
        if format == "bsr":
            return compressed.block_matrix(shape, array.blocksize, *vectors)
        return compressed.compressed_matrix(shape, format == "csc", *vectors)
    axes = [array.indices] if hasattr(array, "indptr") else array.coords
    table = LooseTable([column[: array.nnz] for column in (*axes, array.data)])
    table.dtype = array.dtype
    return table


def _read_sparse_chunk(graph: Graph, origin: Sequence[int], fill: Any, batch: int) -> Iterator[list[Array]]:
    for index in graph.keys:
        chunk = Evaluator(graph)(index)
        if differs(np.asarray(own := getattr(chunk, "fill_value", 0)), fill):
            raise ValueError(
                f"Chunk {index} of the dask array has the fill value {own}, and its meta has {fill}. "
                "Give all chunks, and the meta, one fill value."
            )
        for section in _sparse_table(chunk).sections(2**62):
            for *axes, values in section.read(batch):
                yield [*(axis.astype(np.int64) + start for axis, start in zip(axes, origin, strict=True)), values]


class _SparseChunkTable(Table):
    """A dask array of sparse chunks."""

    def __init__(self, array: Any, fill: Any) -> None:
        self._array, self._fill, self.dtype = array, fill, array.dtype

    def sections(self, length: int) -> Iterator[Section]:
        graph = Graph.of(self._array)
        edges = [[0, *itertools.accumulate(lengths)] for lengths in self._array.chunks]
        for index in graph.keys:
            origin = [axis[i] for axis, i in zip(edges, index, strict=True)]
            yield Section(partial(_read_sparse_chunk, graph.only([index]), origin, self._fill), None)


def _on_cluster(engine: Engine | None, files: Iterable[StoredFile]) -> bool:
    """Whether `engine` runs on a cluster. It raises if the workers cannot see the files."""
    if engine is None:
        return False
    with Job(engine) as job:
        require_visible(job, files)
        return not job.is_local


def _backed_table(matrix: Any, engine: Engine | None) -> Table:
    member = hdf5_files.uncached if matrix.backend == "hdf5" else operator.getitem
    sources = [as_source(member(matrix.group, name), decode=False) for name in ("indptr", "indices", "data")]
    check_value_type(sources[-1].dtype)
    _on_cluster(engine, (file for source in sources for file in source.files()))
    return compressed.compressed_matrix(matrix.shape, matrix.format == "csc", *map(Chunked, sources))


def array_entries(array: Any, fill_value: Any, engine: Engine | None = None) -> tuple[Table, tuple[int, ...], Any]:
    """An array's entries, its shape and its fill value. `fill_value` may be None. `engine` is the one to read them."""
    # Only `_meta` tells the type of a dask array's chunks without computing one.
    in_dask = is_instance(array, "dask.array", "Array") and is_sparse(array._meta)
    if not (in_dask or is_sparse(array) or is_backed(array)):
        source, fill = as_source(array), 0 if fill_value is None else fill_value
        if source.verifier:
            source.verifier()
        is_sent = not source.resident and _on_cluster(engine, source.files())
        return _DenseTable(source, fill, is_sent and not source.portable), source.shape, fill
    own = getattr(array._meta if in_dask else array, "fill_value", 0)
    if fill_value is not None and differs(np.asarray(fill_value), own):
        raise ValueError(f"The sparse array's fill value is {own}, not {fill_value}. Leave fill_value out.")
    if in_dask:
        _on_cluster(engine, files_within(array))
        return _SparseChunkTable(array, own), array.shape, own
    return _backed_table(array, engine) if is_backed(array) else _sparse_table(array), array.shape, own


def as_node(array: Any, engine: Engine) -> Node:
    """A sparse array's entries, or the cells of a dense one that are not zero."""
    table, shape, fill = array_entries(array, None, engine)
    return from_intake(TableIntake(table, KeySpace(shape)), Recipe(fill_value=fill), Destination(engine))
