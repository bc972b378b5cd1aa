"""The keys that put points in the order of their chunks.

A point makes one request for each tile of each of its inner points, in each source. A request's key is its tile,
its chunk and its *place*: where it is in the chunk and, if that does not tell, whose request it is.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensor_engine.join.sums import weighted_sum
from tensor_engine.model import Array, Block, KeySpace, batches, first_at_least, key_at
from tensor_engine.runtime import Task
from tensor_engine.sources import AxisChunks, Index
from tensor_engine.sources.points import Selection


def key_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Requests:
    """With `rows`, blocks come as row numbers and points, and a point's *tag* is its row; else it is its key."""

    def __init__(self, selections: Sequence[Selection], rows: int | None) -> None:
        self._selections, self._rows, self._points = selections, rows, selections[0].space
        inner = [selection.inner for selection in selections]
        self._first_tiles = [0, *itertools.accumulate(selection.tile_space.cells for selection in inner)]
        across = list(itertools.zip_longest(*(selection.rulers for selection in inner), fillvalue=AxisChunks(1)))
        self.tag_shape = (rows,) if rows else self._points.shape
        self._traced = any(selection.inner is not selection for selection in selections)
        self.ndim, self.tagged = len(across), bool(rows) or self._traced
        whose = [*self.tag_shape, max(selection.spread for selection in selections)] if self.tagged else []
        self._chunks = KeySpace([self._first_tiles[-1], *(max(ruler.count for ruler in each) for each in across)])
        self._places = KeySpace([*(max(ruler.longest for ruler in each) for each in across), *whose])
        self.space = KeySpace(self._chunks.shape + self._places.shape)

    def chunk_start(self, key: int) -> int:
        return key - key % self._places.cells

    def ask(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        regular = all(ruler.step for selection in self._selections for ruler in selection.rulers)
        if regular and self.space.words == 1 and not self._traced:
            return self._ask_by_sums(batches(blocks, batch := task.batch(32)), batch)
        return self._ask_by_axes(batches(blocks, batch := task.batch(16 * self.space.ndim + 32)), batch)

    def _ask_by_sums(self, blocks: Iterator[Block], batch: int) -> Iterator[Block]:
        strides = key_strides(self.space.shape)
        of_chunks, of_places = strides[1 : 1 + self.ndim], strides[1 + self.ndim : 1 + 2 * self.ndim]
        for block in blocks:
            for number, selection in enumerate(self._selections):
                steps = [ruler.step for ruler in selection.rulers]
                jumps = [chunk - step * place for chunk, step, place in zip(of_chunks, steps, of_places, strict=True)]
                points = block.values if self._rows else block.keys
                keys = weighted_sum(self._points, points, of_places, 0, self.space.dtype, steps, jumps)
                if self._rows:
                    keys += block.keys.astype(keys.dtype, copy=False)
                for tiles in self._tiles(number, batch // len(block)):
                    starts = self.space.array([tile * strides[0] for tile in tiles])
                    yield Block((starts[:, None] + keys).reshape(-1) if tiles.stop > 1 else keys)

    def _tiles(self, number: int, most: int) -> Iterator[range]:
        tiles, step = range(*self._first_tiles[number : number + 2]), max(1, most)
        return (tiles[first : first + step] for first in range(0, len(tiles), step))

    def _ask_by_axes(self, blocks: Iterator[Block], batch: int) -> Iterator[Block]:
        for block in blocks:
            coords = self._points.decode(block.values if self._rows else block.keys, by_axis=True)
            tags = [block.keys.astype(np.int64)] if self._rows else list(coords)
            step = max(1, batch // len(block))
            for number, selection in enumerate(self._selections):
                for first in range(0, selection.spread, step):
                    cells = range(first, min(first + step, selection.spread))
                    axes = self._divided(selection.inner, selection.inner_points(coords, cells))
                    if self.tagged:
                        axes += [np.repeat(tag, len(cells)) if len(cells) > 1 else tag for tag in tags]
                        axes.append(np.tile(np.arange(cells.start, cells.stop), len(block)))
                    for tiles in self._tiles(number, batch // len(axes[0])):
                        each = np.repeat(np.arange(tiles.start, tiles.stop), len(axes[0]))
                        rest = (axis if len(tiles) == 1 else np.tile(axis, len(tiles)) for axis in axes)
                        yield Block(self.space.encode(each, *rest))

    def _divided(self, selection: Selection, coords: Sequence[Array]) -> list[Array]:
        """The chunk on each axis, then the position in the chunk on each."""
        chunks = [ruler.chunk_of(axis) for ruler, axis in zip(selection.rulers, coords, strict=True)]
        within = [axis - r.start_of(chunk) for r, axis, chunk in zip(selection.rulers, coords, chunks, strict=True)]
        padding = [np.zeros_like(chunks[0]) for _ in range(self.ndim - len(chunks))]
        return chunks + padding + within + padding

    def by_chunk(self, keys: Array) -> Iterator[tuple[int, int, Index, slice]]:
        """For each chunk of sorted requests: its source's number, its tile, its index and which requests they are."""
        start = 0
        while start < len(keys):
            chunk = key_at(keys, start) // self._places.cells
            stop = first_at_least(keys, (chunk + 1) * self._places.cells)
            tile, *index = self._chunks.point(chunk)
            number = bisect.bisect_right(self._first_tiles, tile) - 1
            ndim = self._selections[number].inner.space.ndim
            yield number, tile - self._first_tiles[number], tuple(index[:ndim]), slice(start, stop)
            start = stop

    def places(self, keys: Array) -> tuple[KeySpace, Array]:
        """The places of requests for one chunk, as keys of a space whose last axes are those of a place."""
        if self.space.words > 1:
            return self.space, keys
        return self._places, keys - keys.dtype.type(self.chunk_start(key_at(keys, 0)))

    @property
    def place_axes(self) -> int:
        return self._places.ndim
