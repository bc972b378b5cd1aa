"""Reading a source's values at points that are in memory. Each chunk that they touch is read once.

A *segment* is a stretch of consecutive points that lie in one chunk and differ only on their last axis. Points are
grouped by chunk a segment at a time, so sorted points that lie close together cost little each.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, KeySpace, group_starts, is_sorted, low_words, stable_order
from tensor_engine.runtime import Task
from tensor_engine.runtime.machine import return_freed_memory
from tensor_engine.sources.buffers import flat_memory
from tensor_engine.sources.source import ChunkReader, Index, Source

_kernels = LazyModule("tensor_engine.kernels.pick")
_NO_EDGES = np.empty(0, np.int64)
_BATCH = 2**14  # This is the length of a batch when there is no task to set it.
_MIN_CELLS_PER_VISIT = 1024  # Visiting a chunk pays only if a batch takes about this many cells from it.


class Selection:
    """The indexing of a source by points, each of which has a coordinate on every one of `axes`.

    A point selects a *row*, which is all the cells on the other axes.
    """

    #: Each point stands for this many points of `inner`.
    spread = 1

    def __init__(self, source: Source, axes: Index) -> None:
        self.source, self.axes = source, axes
        self.others = tuple(axis for axis in range(source.ndim) if axis not in axes)
        self.chunkings = [source.grid[axis] for axis in axes]
        self.space = KeySpace(chunking.size for chunking in self.chunkings)
        self.chunk_space = KeySpace(chunking.count for chunking in self.chunkings)
        self.row_shape = tuple(source.shape[axis] for axis in self.others)
        #: A *tile* is the part of a point's row that one chunk holds.
        self.tile_space = KeySpace(source.grid[axis].count for axis in self.others)
        self.tile_shape = tuple(source.grid[axis].longest for axis in self.others)

    @property
    def inner(self) -> "Selection":
        """Return the selection whose chunks are actually read.

        That is this one, unless its source is a view whose cells are looked up one by one in an underlying array.
        """
        return self

    def inner_points(self, coords: Any, cells: range) -> Sequence[Array]:
        """Convert points of this selection into points of `inner`, the selection on the array that is actually read.

        `coords` and the result have an array for each axis. For most sources the two are the same, and `coords` is
        returned. In a view whose cells are looked up one by one in another array, each point expands to `spread` points
        of that array, and `cells` is the range of those that is wanted.
        """
        return coords

    def arranged(self, rows: Array) -> Array:
        """Rearrange values that were read from the underlying array into one row for each point of this selection.

        They need no change unless the source is a view whose cells are looked up one by one in that array.
        """
        return rows

    def tile(self, number: int) -> tuple[Index, tuple[slice, ...]]:
        """Return the chunk index and the slices, on the axes that the points do not index, of the tile `number`.

        A tile is the part of a point's values that one chunk holds.
        """
        index = self.tile_space.point(number) if self.others else ()
        return index, tuple(self.source.grid[axis].span(i) for axis, i in zip(self.others, index, strict=True))

    def working_bytes(self, count: int, low: int = 0, high: int | None = None) -> int:
        """Return the bytes of memory needed to group `count` sorted points by the chunks that they lie in.

        `low` and `high` bound the points' row-major positions. The points themselves and the values that are read are
        not counted.
        """
        if self.space.words == 1 and count and self.space.cells:
            rows = ((high or self.space.cells) - low) // self.space.shape[-1] + 2
            count = min(count, rows * self.chunkings[-1].count)
        return count * self.segment_bytes

    @property
    def segment_bytes(self) -> int:
        return 24 + 2 * self.chunk_space.key_bytes

    @property
    def slab_axes(self) -> int:
        """Return how many leading axes define a *slab*, which is all the chunks with the same index on those axes.

        Sorted points never come back to a slab once they have left it.
        """
        return next(
            (axis for axis, chunking in enumerate(self.chunkings, 1) if chunking.longest > 1), len(self.chunkings)
        )

    def slab_bytes(self, batch: int) -> float:
        """Return the bytes needed to cache enough chunks that looking up sorted points reads none of them twice.

        `batch` is the number of points looked up at once. The result is infinite if caching is of no use: for a view
        whose cells are looked up one by one in another array, or if a batch could have too few points for each chunk
        that it visits.
        """
        first, rest = self.chunkings[: self.slab_axes], self.chunkings[self.slab_axes :]
        chunks = math.prod(chunking.count for chunking in rest) * self.tile_space.cells
        if self.inner is not self or chunks * _MIN_CELLS_PER_VISIT > batch * math.prod(self.row_shape):
            return math.inf
        cells = math.prod(
            [*(chunking.longest for chunking in first), *(chunking.size for chunking in rest), *self.row_shape]
        )
        return cells * self.source.stored_dtype.itemsize

    @contextmanager
    def open(self, task: Task | None, keep_slab: bool = False) -> Iterator["Picker"]:
        with self.source.open() as read:
            yield Picker(self, read, task, keep_slab)


@functools.lru_cache(8)
def _runs(shape: Index, cell_strides: Index, out_strides: Index) -> tuple[Array, int, int]:
    """Plan the copying of an array of `shape` from a chunk to an output, as equal pieces contiguous in the output.

    `cell_strides` are the chunk's strides and `out_strides` the output's, both in elements. Return where each piece
    starts in the chunk and in the output, the length of a piece, and its stride in the chunk.
    """
    axes = [axis for axis in zip(shape, cell_strides, out_strides, strict=True) if axis[0] != 1]
    length = stride = 1
    while axes and axes[-1][2] == length and (length == 1 or axes[-1][1] == length * stride):
        size, cell_stride, _ = axes.pop()
        length, stride = length * size, cell_stride if length == 1 else stride
    starts = np.zeros((1, 2), np.int64)
    for size, *strides in axes:
        starts = (starts[:, None] + np.arange(size)[:, None] * strides).reshape(-1, 2)
    return starts, length, stride


def _flat_from(out: Array, target: Array, dtype: np.dtype[Any]) -> Array:
    """Return the memory of `out` as a flat array of `dtype`, from where its view `target` starts."""
    offset = target.__array_interface__["data"][0] - out.__array_interface__["data"][0]
    return out.reshape(-1).view(np.uint8)[offset:].view(dtype)


class Picker:
    """Reads a chunked array's values at given points, for one task. `selection` has the array and the indexed axes.

    It keeps the latest chunk in memory. With `keep_slab`, it keeps all the chunks that later points may come back to if
    they arrive in sorted order.
    """

    def __init__(self, selection: Selection, read: ChunkReader, task: Task | None, keep_slab: bool = False) -> None:
        self._outer, self._selection, self._read, self._task = selection, selection.inner, read, task
        # The allocator keeps a few freed chunks, which a task cannot afford if one is large beside its share.
        self._is_tight = task is not None and selection.source.need.nbytes > max(2**21, task.memory)
        self._kept: dict[Index, Array] = {}
        self._slab_axes = selection.slab_axes if keep_slab and not selection.source.resident else None
        self._batch = task.batch(32 * self._selection.space.ndim + 16) if task else _BATCH
        self._source_order = np.argsort(self._selection.axes + self._selection.others).tolist()

    def rows(self, keys: Array) -> Array:
        """Return the decoded values at the points `keys`, which are row-major positions on the indexed axes.

        The result has one axis for the points, in their order, followed by the axes that the points do not index.
        """
        return self._outer.source.finish(self.cells(keys))

    def cells(self, keys: Array) -> Array:
        """Return the stored, undecoded values at the points `keys`, which are row-major positions on the indexed axes.

        The result has one axis for the points, in their order, followed by the axes that the points do not index.
        """
        selection = self._selection
        out = np.empty((len(keys), *selection.row_shape), selection.source.stored_dtype)
        if out.nbytes:
            tiles = map(selection.tile, range(selection.tile_space.cells))
            self._fill(keys, out, [(index, out[(slice(None), *spans)]) for index, spans in tiles])
        return out

    def tiles(self, keys: Array, number: int) -> Array:
        """Return the undecoded cells at some points, within one chunk's extent on the axes that they do not index.

        `number` picks that extent, counting the chunks on those axes in row-major order. `keys` are the points'
        row-major positions in the array that is actually read, which is that of ``selection.inner``. Each point's cells
        are padded with zeros to the shape of the largest such extent.
        """
        selection = self._selection
        out = np.zeros((len(keys), *selection.tile_shape), selection.source.stored_dtype)
        index, spans = selection.tile(number)
        self._fill(keys, out, [(index, out[(slice(None), *(slice(span.stop - span.start) for span in spans))])])
        return out

    def _fill(self, keys: Array, out: Array, tiles: Sequence[tuple[Index, Array]]) -> None:
        """Copy the stored cells at the points `keys` into `out`, which has a row for each point.

        Each of `tiles` pairs a chunk index on the axes that the points do not index with the view of `out` that it
        fills.
        """
        selection = self._selection
        starts = self._segments(keys)
        low = np.ascontiguousarray(low_words(keys))
        for chunk_index, segments in self._by_chunk(keys, starts):
            corner = [chunking.start_of(i) for chunking, i in zip(selection.chunkings, chunk_index, strict=True)]
            for tile_index, target in tiles:
                cells, origin, strides, runs = self._layout(self._chunk(chunk_index + tile_index), out, target)
                flat = _flat_from(out, target, cells.dtype)
                for first in range(0, len(segments), self._batch):
                    some = segments[first : first + self._batch]
                    coords = selection.space.decode(keys.take(starts.take(some), axis=0))
                    coords -= corner
                    _kernels.copy_segments(cells, flat, low, starts, some, coords, strides, origin, *runs)
                del cells

    def _segments(self, keys: Array) -> Array:
        """Return the position in `keys` at which each segment starts, followed by the number of keys.

        A segment is a series of consecutive points that lie in one chunk and differ only on their last axis. If a key
        takes several words, each point is a segment of its own.
        """
        if keys.ndim > 1:
            return np.arange(len(keys) + 1)
        chunking = self._selection.chunkings[-1]
        starts = np.empty(len(keys) + 1, np.int64)  # Only the part that is filled takes up memory.
        edges = _NO_EDGES if chunking.edges is None else chunking.edges
        count = _kernels.find_segments(keys, np.uint64(chunking.size), np.uint64(chunking.step), edges, starts)
        return starts[: count + 1]

    def _by_chunk(self, keys: Array, starts: Array) -> Iterator[tuple[Index, Array]]:
        """Group points by chunk, and yield each chunk's index on the points' axes with the numbers of its segments.

        Segment i is ``keys[starts[i]:starts[i + 1]]``, and lies in one chunk.
        """
        selection, count = self._selection, len(starts) - 1
        grid = selection.chunk_space
        if grid.cells == 1:
            yield (0,) * grid.ndim, np.arange(count)
            return
        chunks = np.empty((count, *grid.key_shape), grid.dtype)
        for first in range(0, count, self._batch):
            span = slice(first, min(first + self._batch, count))
            coords = selection.space.decode(keys.take(starts[span], axis=0), by_axis=True)
            chunks[span] = grid.encode(
                *(chunking.chunk_of(axis) for chunking, axis in zip(selection.chunkings, coords, strict=True))
            )
        chunks, order = (chunks, np.arange(count)) if is_sorted(chunks) else stable_order(chunks)
        firsts = group_starts(chunks)
        for first, stop in itertools.pairwise(range(count + 1) if firsts is None else np.append(firsts, count)):
            yield tuple(grid.decode(chunks[first : first + 1])[0].tolist()), order[first:stop]

    def _chunk(self, index: Index) -> Array:
        """Return a chunk, reading it unless it is kept. Both the chunk and its `index` have the points' axes first."""
        selection = self._selection
        if index not in self._kept:
            if self._task:
                self._task.checkpoint()
                self._task.counts["chunks_read"] += not selection.source.resident
            if self._kept and next(iter(self._kept))[: self._slab_axes] != index[: self._slab_axes]:
                self._kept.clear()
            if self._is_tight:
                return_freed_memory()
            chunk = self._read(place := tuple(index[axis] for axis in self._source_order))
            if self._slab_axes:  # The chunk is copied, because the reader's memory may be larger, or be a file's pages.
                chunk = np.array(selection.source.trimmed(chunk, place))
            self._kept[index] = chunk.transpose(selection.axes + selection.others)
        return self._kept[index]

    def _layout(self, chunk: Array, out: Array, target: Array) -> tuple[Array, int, Array, tuple[Any, ...]]:
        """Return the arguments with which `copy_segments` copies cells from `chunk` into `target`, a view of `out`.

        They are the chunk as flat memory, the position of its first cell there, its strides on the points' axes, and a
        tuple that gives the length of a row of `out` and the contiguous pieces to copy for each point.
        """
        cells, origin = flat_memory(chunk)
        unit, ndim = cells.itemsize, self._selection.space.ndim
        strides = [stride // unit for stride in chunk.strides]
        runs, length, stride = _runs(
            (*target.shape[1:], chunk.itemsize // unit),
            (*strides[ndim:], 1),
            (*(stride // unit for stride in target.strides[1:]), 1),
        )
        return cells, origin, np.array(strides[:ndim]), (out.nbytes // len(out) // unit, runs, length, stride)
