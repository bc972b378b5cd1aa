"""Requests that name their point in full, for vast sources and very long rows, which a `Footprint` cannot serve.

A point makes one request for each tile of its row, and the answer is that tile as it is stored. If the source is a view
whose cells are traced to another array, the point does so for each of the points that it stands for there. The requests
of a point are numbered by *slot*, so those of a very long row can be made a few at a time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tensor_engine.join.requests import MAX_KEY_BITS, RequestFormat
from tensor_engine.model import Array, KeySpace, stable_order, stretches
from tensor_engine.runtime import Job
from tensor_engine.sources.points import Picker
from tensor_engine.sources.source import Index, Source
from tensor_engine.sources.views.remapped import select

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # This is 2**64 over the golden ratio, as in Fibonacci hashing.


class TileRequests(RequestFormat):
    """A format for asking a source's chunks for points' values, which suits vast sources and very long rows.

    Coordinate i of a point is on ``axes[i]``, and its *row* is all the cells on the other axes. The part of the row in
    one chunk is a *tile*. A request holds the number of its chunk, the number of its tile, and the key of its point.
    """

    place_bits = 0

    def __init__(self, source: Source, axes: Index) -> None:
        self.selection = select(source, axes)
        inner = self.selection.inner
        self.sources = [inner.source]
        self.chunks = KeySpace(chunking.count for chunking in inner.source.grid)
        self.void = min(self.chunks.cells, 2**MAX_KEY_BITS)
        self.requests_per_point = self.selection.spread * inner.tile_space.cells
        self.request_dtype = np.dtype(np.uint32 if inner.space.key_bytes == 4 and self.void < 2**32 else np.uint64)
        self.request_bytes = self.request_dtype.itemsize * (2 + inner.space.words)
        self.answer_bytes = math.prod(inner.tile_shape) * inner.source.stored_dtype.itemsize
        self.answer_dtype = np.dtype(f"u{math.gcd(8, self.answer_bytes)}")

    def for_job(self, job: Job) -> Self:
        return type(self)(self.selection.source.for_job(job), self.selection.axes)

    @property
    def bytes_per_request(self) -> int:
        """Return the memory that a task needs to ask one chunk for a point's cells, with a copy of its key."""
        inner = self.selection.inner
        return super().bytes_per_request + inner.space.key_bytes + inner.segment_bytes

    @property
    def point_bytes(self) -> int:
        coordinate_bytes = 24 * self.sources[0].ndim
        return self.requests_per_point * (self.bytes_per_request + coordinate_bytes + 2 * self.answer_bytes)

    def ask(self, keys: Array, slots: range) -> Array:
        """Return a matrix with a row for each request that the points with these `keys` make to a chunk for cells.

        A point reads all cells on the axes that it does not index, and makes a request for each chunk that those lie
        in. Its requests are numbered from 0, and only those in `slots` are made. A row has the chunk's number, which of
        the point's chunks that is, and the point's key.
        """
        inner = self.selection.inner
        requests = np.empty((len(keys), len(slots), 2 + inner.space.words), self.request_dtype)
        if slots:
            cells, tiles = np.divmod(np.arange(slots.start, slots.stop), inner.tile_space.cells)
            coords = self.selection.space.decode(keys, by_axis=True)
            traced = self.selection.inner_points(coords, range(cells[0], cells[-1] + 1))
            own = cells - cells[0] if inner.tile_space.cells > 1 else slice(None)
            index = {
                axis: chunking.chunk_of(column).reshape(len(keys), -1)[:, own]
                for axis, chunking, column in zip(inner.axes, inner.chunkings, traced, strict=True)
            }
            if inner.others:
                index.update(zip(inner.others, np.unravel_index(tiles, inner.tile_space.shape), strict=True))
            requests[..., 0] = self._chunk_numbers([index[axis] for axis in sorted(index)])
            requests[..., 1] = tiles
            requests[..., 2:] = inner.space.encode(*traced).reshape(len(keys), -1, inner.space.words)[:, own]
        return requests.reshape(-1, requests.shape[-1])

    def _chunk_numbers(self, index: Sequence[Array]) -> Array:
        """Return a number for each chunk, given their indices as an array for each axis.

        It is the row-major position, or a hash if there are too many chunks for that. The number only brings a chunk's
        requests to one task, so two chunks with one hash still get the right answers.
        """
        numbers = np.zeros(1, np.uint64)
        for column, count in zip(index, self.chunks.shape, strict=True):
            if self.void == self.chunks.cells:
                numbers = numbers * np.uint64(count) + column.astype(np.uint64)
            else:
                numbers = (numbers ^ column.astype(np.uint64)) * _MIXER
                numbers ^= numbers >> np.uint64(32)
        return numbers if self.void == self.chunks.cells else numbers >> np.uint64(64 - MAX_KEY_BITS)

    def answer(self, picker: Picker, requests: Array) -> Array:
        """Read from each request's chunk the cells that its point selects, and return them undecoded, a row for each.

        `requests` is a matrix that `ask` made, and its rows may come in any order. `picker` reads the chunks, and must
        have been opened on ``selection.inner``.
        """
        space = self.selection.inner.space

        def answers_for(tile: int, chosen: Array | slice) -> Array:
            keys = requests[chosen, 2:].astype(space.dtype).reshape(-1, *space.key_shape)
            return picker.tiles(keys, tile).reshape(len(keys), -1).view(np.uint8).view(self.answer_dtype)

        if self.selection.inner.tile_space.cells == 1:
            return answers_for(0, slice(None))
        answers = np.empty((len(requests), self.answer_bytes // self.answer_dtype.itemsize), self.answer_dtype)
        tiles, order = stable_order(requests[:, 1].copy())
        tiles, edges = stretches(tiles)
        for tile, (start, stop) in zip(map(int, tiles), itertools.pairwise(edges), strict=True):
            answers[order[start:stop]] = answers_for(tile, order[start:stop])
        return answers

    def values(self, answers: Array) -> Array:
        """Return an array with the decoded values of the cells that each point selects, and a row for each point.

        `answers` has, point by point, a row of undecoded bytes from each chunk that the point's cells lie in.
        """
        inner = self.selection.inner
        grid, others = inner.tile_space.shape, len(inner.others)
        tiles = answers.view(np.uint8).view(inner.source.stored_dtype).reshape(-1, *grid, *inner.tile_shape)
        # Interleave each axis's chunk number with the place in the chunk, then drop the padding.
        rows = tiles.transpose(0, *(1 + axis + half for axis in range(others) for half in (0, others)))
        rows = rows.reshape(len(tiles), *map(math.prod, zip(grid, inner.tile_shape, strict=True)))
        for position, axis in enumerate(inner.others, 1):
            if (chunking := inner.source.grid[axis]).count * chunking.longest != chunking.size:
                cells = np.arange(chunking.size)
                chunks = chunking.chunk_of(cells)
                rows = rows.take(chunks * chunking.longest + cells - chunking.start_of(chunks), axis=position)
        return self.selection.source.finish(self.selection.arranged(np.ascontiguousarray(rows)))
