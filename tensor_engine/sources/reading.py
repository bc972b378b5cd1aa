"""Reading a source in the caller's thread: whole, in slabs, or by rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from tensor_engine.model import Array
from tensor_engine.runtime import computed
from tensor_engine.sources.memory import ArraySource, FlatSource
from tensor_engine.sources.source import ChunkReader, Index, Source
from tensor_engine.sources.views import reshaped, sliced
from tensor_engine.sources.views.remapped import Remapped, select

_COMPUTED_BYTES = 2**22  # About this many bytes of a dask array are computed at once.
_TRACED_CELLS = 2**20
_TRACED_PASSES = 8  # Tracing takes several times the memory of the values, so a large view is read in this many passes.


def read_all(source: Source) -> Array:
    """Read all the values of a source into a new C-ordered array.

    Each chunk is read once, except under a large view whose cells are looked up one by one, which takes several passes.
    """
    out = np.empty(source.shape, source.dtype)
    if out.size and isinstance(source, Remapped):
        _read_traced(source, out)
    elif out.size:
        indices, step = source.indices(), max(1, _COMPUTED_BYTES // source.chunk_bytes)
        with source.open() as read:
            while some := list(itertools.islice(indices, step)):
                with computed(source.only(some).inputs):
                    for index in some:
                        out[source.spans(index)] = source.finish(source.trimmed(read(index), index))
    return out


def is_at_hand(data: object) -> bool:
    """Return whether `data` is a source over an array in memory that needs no decoding, and so no copy."""
    return isinstance(data, ArraySource) and data.is_finished


def all_values(source: Source) -> Array:
    """Return a source's values: its own array if that is in memory and needs no decoding, or else a new one."""
    return source.array if isinstance(source, ArraySource) and source.is_finished else read_all(source)


def _read_traced(source: Remapped, out: Array) -> None:
    selection = select(source, tuple(axis for axis in range(source.ndim) if axis not in source.plain))
    space, target = selection.space, out.transpose(selection.axes + selection.others)
    step = max(_TRACED_CELLS, -(-space.cells // _TRACED_PASSES))
    with selection.open(None) as picker:
        for start in range(0, space.cells, step):
            keys = np.arange(start, min(start + step, space.cells), dtype=space.dtype)
            rows = picker.rows(keys)
            for first in range(0, len(keys), _TRACED_CELLS):
                some = slice(first, first + _TRACED_CELLS)
                target[tuple(space.decode(keys[some], by_axis=True))] = rows[some]


class _LatestChunkCache(Source):
    def __init__(self, base: Source, read: ChunkReader) -> None:
        super().__init__(base.grid, base.stored_dtype, base.label)
        self.unpacker, self._read = base.unpacker, read
        self._last: dict[Index, Array] = {}

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(self._recall)

    def _recall(self, index: Index) -> Array:
        if index not in self._last:
            self._last.clear()
            self._last[index] = self._read(index)
        return self._last[index]


@contextmanager
def recalling(source: Source) -> Iterator[Source]:
    """Yield a source with the same cells that caches its latest chunk, for one thread that reads many short slices.

    A NumPy array, a mapped file, or a view whose cells are looked up one by one is yielded as it is.
    """
    if isinstance(source, FlatSource | Remapped):
        yield source
    else:
        with source.open() as read:
            yield _LatestChunkCache(source, read)


def read_rows(source: Source, axis: int, rows: Array) -> Array:
    """Return the values at the positions `rows` of one axis, with that axis first. The positions must be valid.

    Each chunk that they touch is read once.
    """
    selection = select(source, (axis,))
    with selection.open(None) as picker:
        return picker.rows(rows.astype(selection.space.dtype))


def slabs(source: Source, nbytes: int) -> Iterator[Array]:
    """Yield all the values of a source in row-major order, as a series of new flat arrays (*slabs*).

    Reading one takes about `nbytes` of memory, plus what the source needs to read a chunk. A slab ends at the edge of a
    chunk where it can. A chunk that reaches into several slabs is read again for each.
    """
    if source.verifier:
        source.verifier()
    if not math.prod(source.shape):
        return
    source = source if source.ndim else reshaped(source, (1,))
    cell_bytes = source.dtype.itemsize
    if isinstance(source, Remapped):
        cell_bytes = 3 * cell_bytes + 96 // math.prod(source.shape[axis] for axis in source.plain)
    elif source.dtype != source.stored_dtype:
        cell_bytes = 2 * cell_bytes + source.stored_dtype.itemsize
    cells = max(1, nbytes // cell_bytes)
    axis = next(axis for axis in range(source.ndim) if math.prod(source.shape[axis + 1 :]) <= cells)
    rest = [range(size) for size in source.shape[axis + 1 :]]
    for outer in itertools.product(*map(range, source.shape[:axis])):
        for some in _stretches(source, axis, cells // math.prod(map(len, rest))):
            box: Sequence[range] = [*(range(i, i + 1) for i in outer), some, *rest]
            yield read_all(sliced(source, box)).reshape(-1)


def _stretches(source: Source, axis: int, length: int) -> Iterator[range]:
    chunking, start = source.grid[axis], 0
    while start < chunking.size:
        stop = min(start + length, chunking.size)
        if stop < chunking.size and (edge := int(chunking.start_of(chunking.chunk_of(stop)))) > start:
            stop = edge
        yield range(start, stop)
        start = stop
