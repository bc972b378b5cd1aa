"""Joining more points than memory holds: sort them by chunk, read, and sort the values back.

Each point makes one request per *slot*, which is a tile of one of its inner points in one source. A request's key
is its tile, its chunk and its place in the chunk. The answer's key is the point's *tag* and the slot. Where a
request's place does not tell its tag, the request carries it.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensor_engine.blocks import Block, Field, Piece, Scan, Schema, batches, cut, exact_batches
from tensor_engine.dense.grid import Ruler
from tensor_engine.dense.pick import Selection
from tensor_engine.keys import Array, KeySpace, group_starts
from tensor_engine.runtime import Job, Task
from tensor_engine.sort import Sorter

_TASKS_PER_THREAD = 4  # chunks differ in cost, so equal counts of points are not equal work


class Detour:
    """With `rows`, blocks come as row numbers and points, and a point's tag is its row; else it is its key."""

    def __init__(self, selections: Sequence[Selection], schema: Schema, rows: int | None = None) -> None:
        self._selections, self.schema, self._rows = selections, schema, rows
        self._space, inner = selections[0].space, [selection.inner for selection in selections]
        self._first_tiles = [0, *itertools.accumulate(s.tile_space.cells for s in inner)]
        self._first_slots = [0, *itertools.accumulate(s.spread * s.inner.tile_space.cells for s in selections)]
        self.slots = self._first_slots[-1]
        across = list(itertools.zip_longest(*(s.rulers for s in inner), fillvalue=Ruler(1)))
        counts = [max(ruler.count for ruler in rulers) for rulers in across]
        within = [max(ruler.longest for ruler in rulers) for rulers in across]
        tags = (rows,) if rows else self._space.shape
        self._ndim, self._tagged = len(across), bool(rows) or any(s.inner is not s for s in selections)
        if self._tagged:
            within += [*tags, max(selection.spread for selection in selections)]
        self._chunk_keys = math.prod(within)
        self._sizes = [self._first_tiles[-1], *counts, *within]
        self._used = [axis for axis, size in enumerate(self._sizes) if size > 1] or [0]
        self._requests = KeySpace(self._sizes[axis] for axis in self._used)
        self._answers = KeySpace((*tags, self.slots))
        self._widths = [math.prod(s.tile_shape) * s.source.stored_dtype.itemsize for s in inner]
        unit = math.gcd(8, *self._widths)
        self._payload = Field(np.dtype(f"u{unit}"), () if max(self._widths) == unit else (max(self._widths) // unit,))

    def run(self, job: Job, pieces: Iterable[Piece], count: int) -> Scan:
        """The tags of `count` points, each with a row of values from each source."""
        total = count * self.slots
        by_chunk = Sorter(job, Schema.of(self._requests), None, total)
        asking = (Piece(piece.read, piece.count * self.slots).then(self._ask) for piece in pieces)
        requests = by_chunk.sort(asking, "sort by chunk")
        back = Sorter(job, Schema.of(self._answers, self._payload), None, total)
        size = min(back.run_length, -(-total // (_TASKS_PER_THREAD * job.parallel)))
        reading = (piece.then(self._answer) for piece in cut(requests, max(1, size), self._chunk_start))
        return _Assembled(self, back.sort(reading, "read chunks"))

    def _chunk_start(self, key: int) -> int:
        return key - key % self._chunk_keys

    def _ask(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        batch = task.batch(16 * len(self._sizes) + 32)
        for block in batches(blocks, batch):
            coords = self._space.decode(block.values if self._rows else block.keys, by_axis=True)
            tags = [block.keys.astype(np.int64)] if self._rows else list(coords)
            step = max(1, batch // len(block))
            for number, selection in enumerate(self._selections):
                for first in range(0, selection.spread, step):
                    cells = range(first, min(first + step, selection.spread))
                    axes = self._places(selection.inner, selection.inner_points(coords, cells))
                    if self._tagged:
                        axes += [np.repeat(tag, len(cells)) if len(cells) > 1 else tag for tag in tags]
                        axes.append(np.tile(np.arange(cells.start, cells.stop), len(block)))
                    yield from self._for_each_tile(number, axes, batch)

    def _places(self, selection: Selection, coords: Sequence[Array]) -> list[Array]:
        """The chunk on each axis, then the place in the chunk on each."""
        chunks = [ruler.chunk_of(axis) for ruler, axis in zip(selection.rulers, coords, strict=True)]
        within = [axis - r.start_of(chunk) for r, axis, chunk in zip(selection.rulers, coords, chunks, strict=True)]
        padding = [np.zeros_like(chunks[0]) for _ in range(self._ndim - len(chunks))]
        return chunks + padding + within + padding

    def _for_each_tile(self, number: int, places: list[Array], batch: int) -> Iterator[Block]:
        count, (start, stop) = len(places[0]), self._first_tiles[number : number + 2]
        step = max(1, batch // count)
        for first in range(start, stop, step):
            tiles = np.arange(first, min(first + step, stop))
            axes = [
                np.repeat(tiles, count),
                *(axis if len(tiles) == 1 else np.tile(axis, len(tiles)) for axis in places),
            ]
            yield Block(self._requests.encode(*(axes[axis] for axis in self._used)))

    def _answer(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        for number, requests in itertools.groupby(self._by_tile(task, blocks), lambda request: request[0]):
            selection = self._selections[number].inner
            with selection.open(task) as picker:
                for _, tile, axes in requests:
                    coords = [
                        r.start_of(axes[1 + i]) + axes[1 + self._ndim + i] for i, r in enumerate(selection.rulers)
                    ]
                    keys = selection.space.encode(*coords)
                    tiles, slot = picker.tiles(keys, tile), self._first_slots[number] + tile
                    if self._tagged:
                        *tags, cells = axes[1 + 2 * self._ndim :]
                        keys = self._answers.encode(*tags, cells * selection.tile_space.cells + slot)
                    elif self.slots > 1:
                        keys = self._answers.encode(*coords, axes[0])
                    yield Block(keys, self._padded(tiles))

    def _by_tile(self, task: Task, blocks: Iterator[Block]) -> Iterator[tuple[int, int, list[Array]]]:
        """Requests for one tile at a time: the number of its source, its number there, and all the requests' axes."""
        for block in batches(blocks, task.batch(16 * len(self._sizes) + 64 + 2 * self._payload.nbytes)):
            axes = [np.zeros(len(block), np.int64)] * len(self._sizes)
            for position, axis in zip(self._used, self._requests.decode(block.keys, by_axis=True), strict=True):
                axes[position] = axis
            starts = group_starts(axes[0].view(np.uint64))
            for start, stop in itertools.pairwise(range(len(block) + 1) if starts is None else [*starts, len(block)]):
                tile = int(axes[0][start])
                number = bisect.bisect_right(self._first_tiles, tile) - 1
                yield number, tile - self._first_tiles[number], [axis[start:stop] for axis in axes]

    def _padded(self, tiles: Array) -> Array:
        words = tiles.reshape(len(tiles), -1).view(np.uint8).view(self._payload.dtype)
        if missing := math.prod(self._payload.shape) - words.shape[1]:
            words = np.pad(words, ((0, 0), (0, missing)))
        return words.reshape(len(tiles), *self._payload.shape)

    def assemble(self, task: Task, answers: Iterator[Block]) -> Iterator[Block]:
        """From the answers in order to one entry per tag."""
        points = task.batch(3 * self.slots * (self._payload.nbytes + self._answers.key_bytes) + 8 * self._answers.ndim)
        for block in exact_batches(answers, points * self.slots):
            tags = block.keys[:: self.slots]
            if self.slots > 1:
                coords = self._answers.decode(tags)[:, :-1]
                tags = coords[:, 0] if self._rows else self._space.encode(coords)
            data = np.ascontiguousarray(block.values).reshape(len(tags), self.slots, -1).view(np.uint8)
            rows = [self._rows_of(number, data) for number in range(len(self._selections))]
            yield Block(tags.astype(self.schema.fields[0].dtype), *rows)

    def _rows_of(self, number: int, data: Array) -> Array:
        outer, slots = self._selections[number], slice(*self._first_slots[number : number + 2])
        selection, count = outer.inner, len(data) * outer.spread
        grid, tile, others = selection.tile_space.shape, selection.tile_shape, len(selection.others)
        tiles = np.ascontiguousarray(data[:, slots, : self._widths[number]])
        tiles = tiles.view(selection.source.stored_dtype).reshape(count, *grid, *tile)
        # Interleave each axis's chunk number with the place in the chunk, then drop the padding.
        rows = tiles.transpose(0, *(1 + axis + half for axis in range(others) for half in (0, others)))
        rows = rows.reshape(count, *map(math.prod, zip(grid, tile, strict=True)))
        for position, axis in enumerate(selection.others, 1):
            if (ruler := selection.source.grid[axis]).count * ruler.longest != ruler.size:
                cells = np.arange(ruler.size)
                chunks = ruler.chunk_of(cells)
                rows = rows.take(chunks * ruler.longest + cells - ruler.start_of(chunks), axis=position)
        return outer.source.finish(outer.arranged(np.ascontiguousarray(rows)))


class _Assembled(Scan):
    def __init__(self, detour: Detour, answers: Scan) -> None:
        self._detour, self._answers, self.schema = detour, answers, detour.schema
        self.first = answers.first // detour.slots

    @property
    def count(self) -> int:
        return -(-self._answers.count // self._detour.slots)

    @property
    def memory(self) -> int:
        return self._answers.memory

    def read(self, task: Task) -> Iterator[Block]:
        return self._detour.assemble(task, self._answers.read(task))

    def narrow(self, low: int, high: int | None) -> Scan:
        slots = self._detour.slots
        return _Assembled(self._detour, self._answers.narrow(low * slots, None if high is None else high * slots))

    def fences(self, grain: int) -> Iterator[tuple[int, int]]:
        slots, owed = self._detour.slots, 0
        for key, count in self._answers.fences(grain * slots):
            points, owed = divmod(owed + count, slots)
            yield key // slots, points
