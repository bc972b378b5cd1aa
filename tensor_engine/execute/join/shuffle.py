"""Joining more points than memory holds: sort their requests by chunk, read, and sort the answers back.

Each of a point's requests fills one of its *slots*. An answer's key is the point's tag and the slot. Its value
is a tile as it is stored, which rides in the key's spare bits if it fits there, as keys alone sort fastest.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from tensor_engine.execute.flow import Flow
from tensor_engine.execute.join.requests import Requests, key_strides
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.join.sums import weighted_sum
from tensor_engine.model import Array, Block, Field, KeySpace, Schema, batches, exact_batches, key_at
from tensor_engine.runtime import Chunk, Job, Partition, ScratchDir, Task
from tensor_engine.sources import Index
from tensor_engine.sources.points import Selection
from tensor_engine.store import Blocks, Scan, cut

TASKS_PER_THREAD = 4  # chunks differ in cost, so equal counts of points are not equal work
_OFFSETS = np.dtype(np.int64)


class ShuffleJoin:
    """`rows` is as for `Requests`."""

    def __init__(self, selections: Sequence[Selection], schema: Schema, rows: int | None = None) -> None:
        self._selections, self.schema = selections, schema
        self._requests = Requests(selections, rows)
        self._first_slots = [0, *itertools.accumulate(s.spread * s.inner.tile_space.cells for s in selections)]
        self.slots = self._first_slots[-1]
        self._tags = KeySpace(self._requests.tag_shape)
        self._widths = [math.prod(s.inner.tile_shape) * s.source.stored_dtype.itemsize for s in selections]
        width, unit = max(self._widths), math.gcd(8, *self._widths)
        self._payload = Field(np.dtype(f"u{unit}"), () if width == unit else (width // unit,))
        self._bits = 8 * width if width == unit < 8 and self._tags.cells * self.slots << 8 * width < 2**64 else 0
        self._answers = KeySpace((*self._tags.shape, self.slots, 1 << self._bits))
        #: The answers' keys per tag.
        self.scale = self.slots << self._bits

    def run(self, job: Job, points: Flow, scratch: ScratchDir | None = None, readers: int = 1) -> Scan:
        """The distinct tags of the points, each with a row of values from each source. The rest is as for Sorter."""
        count, slots, first_scratch = points.count, self.slots, job.new_scratch()
        by_chunk = Sorter(job, Schema.of(self._requests.space), None, count and count * slots, scratch=first_scratch)
        requests = by_chunk.sort(
            points.then(self._requests.ask, slots).partitions(by_chunk.run_length), "sort by chunk"
        )
        schema = Schema.of(self._answers, *[self._payload] * (not self._bits))
        back = Sorter(job, schema, None, requests.count, scratch=scratch, readers=readers)
        size = max(1, min(back.run_length * 7 // 8, -(-requests.count // (TASKS_PER_THREAD * job.parallel))))
        partitions = cut(requests, size, self._requests.chunk_start)
        if any(selection.inner.source.is_in_dask for selection in self._selections):
            partitions = self._with_inputs(job, requests, partitions, size)
        answers = back.sort((partition.then(self._answer) for partition in partitions), "read chunks")
        first_scratch.close()
        return _Assembled(self, answers)

    def _touched(self, task: Task, partition: Blocks) -> list[tuple[tuple[int, int, Index], int, int]]:
        """Each chunk that is asked for: which it is, the first key of its requests, and their number."""
        found: dict[tuple[int, int, Index], tuple[int, int]] = {}
        for block in partition.read(task):
            for number, tile, index, some in self._requests.by_chunk(block.keys):
                first, count = found.get((number, tile, index), (key_at(block.keys, some.start), 0))
                found[number, tile, index] = first, count + some.stop - some.start
        return [(chunk, *facts) for chunk, facts in found.items()]

    def _with_inputs(self, job: Job, requests: Scan, partitions: Iterable[Blocks], size: int) -> Iterator[Blocks]:
        """Partitions that name the chunks which dask is to compute for them, as many as fit a quarter of a task."""
        inputs: dict[Chunk, None] = {}
        low = total = nbytes = 0
        for (number, tile, index), first, count in itertools.chain.from_iterable(
            job.map("plan", self._touched, partitions)
        ):
            selection = self._selections[number].inner
            if total and (total + count > size or nbytes + selection.source.chunk_bytes > job.memory // 4):
                yield Partition(requests.narrow(low, first).read, total, inputs=list(inputs))
                inputs, low, total, nbytes = {}, first, 0, 0
            place = dict(zip(selection.axes + selection.others, index + selection.tile(tile)[0], strict=True))
            inputs |= dict.fromkeys(own := selection.source.only([tuple(place[axis] for axis in sorted(place))]).inputs)
            total, nbytes = total + count, nbytes + selection.source.chunk_bytes * bool(own)
        if total:
            yield Partition(requests.narrow(low, None).read, total, inputs=list(inputs))

    def _answer(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        wide = self._requests.space.words + self._answers.words > 2
        batch = task.batch(16 * self._requests.space.ndim * wide + 32 + 2 * self._payload.nbytes)
        current, picker = -1, None
        with ExitStack() as stack:
            for block in batches(blocks, batch):
                keys = np.empty((len(block), *self._answers.key_shape), self._answers.dtype)
                payload = np.zeros((len(block), *self._payload.shape), self._payload.dtype)
                for number, tile, index, some in self._requests.by_chunk(block.keys):
                    selection = self._selections[number].inner
                    if picker is None or number != current:
                        picker = None
                        stack.close()
                        current, picker = number, stack.enter_context(selection.open(task))
                    space, places = self._requests.places(block.keys[some])
                    keys[some] = self._answer_keys(number, tile, index, space, places)
                    own = payload[some].reshape(len(places), -1).view(np.uint8)
                    tiles = own if own.shape[1] == self._widths[number] else own[:, : self._widths[number]].copy()
                    cells = tiles.view(selection.source.stored_dtype).reshape(len(places), *selection.tile_shape)
                    picker.tiles_at(index, tile, functools.partial(self._offsets, space, places), cells)
                    if tiles is not own:
                        own[:, : self._widths[number]] = tiles
                yield Block(keys | payload) if self._bits else Block(keys, payload)

    def _offsets(self, space: KeySpace, places: Array, strides: Sequence[int]) -> Array:
        return weighted_sum(space, places, [*strides, *[0] * (self._requests.place_axes - len(strides))], 0, _OFFSETS)

    def _answer_keys(self, number: int, tile: int, index: Index, space: KeySpace, places: Array) -> Array:
        requests, selection = self._requests, self._selections[number].inner
        slot, tiles = self._first_slots[number] + tile, selection.tile_space.cells
        corner = [int(ruler.start_of(chunk)) for ruler, chunk in zip(selection.rulers, index, strict=True)]
        if self._answers.words > 1:
            axes = space.decode(places, by_axis=True)[-requests.place_axes :]
            zeros = np.zeros(len(places), np.int64)
            if requests.tagged:
                return self._answers.encode(*axes[requests.ndim : -1], axes[-1] * tiles + slot, zeros)
            return self._answers.encode(axes.T + corner, zeros + slot, zeros)
        weights = key_strides(self._answers.shape)[:-2]
        if requests.tagged:
            return weighted_sum(space, places, [*weights, tiles << self._bits], slot << self._bits, self._answers.dtype)
        return weighted_sum(space, places, weights, self._answers.offset([*corner, slot, 0]), self._answers.dtype)

    def assemble(self, task: Task, answers: Iterator[Block]) -> Iterator[Block]:
        """From the answers in order to one entry per tag."""
        answer_bytes = self._payload.nbytes + self._answers.key_bytes
        points = task.batch(3 * self.slots * answer_bytes + 8 * self._answers.ndim * (self._answers.words > 1))
        for block in exact_batches(answers, points * self.slots) if self.slots > 1 else batches(answers, points):
            tags = block.keys[:: self.slots]
            if self._answers.words > 1 and self.scale > 1:
                tags = self._tags.encode(self._answers.decode(tags)[:, :-2])
            elif self.scale > 1:
                tags = tags // tags.dtype.type(self.scale) if self._tags.cells > 1 else np.zeros_like(tags)
            payload = block.keys.astype(self._payload.dtype) if self._bits else np.ascontiguousarray(block.values)
            data = payload.reshape(len(tags), self.slots, -1).view(np.uint8)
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
    def __init__(self, join: ShuffleJoin, answers: Scan) -> None:
        self._join, self._answers, self.schema = join, answers, join.schema
        self.first = answers.first // join.scale

    @property
    def count(self) -> int:
        return -(-self._answers.count // self._join.slots)

    @property
    def memory(self) -> int:
        return self._answers.memory

    @property
    def free_grain(self) -> int:
        return -(-self._answers.free_grain // self._join.slots)

    def read(self, task: Task) -> Iterator[Block]:
        return self._join.assemble(task, self._answers.read(task))

    def narrow(self, low: int, high: int | None) -> Scan:
        scale = self._join.scale
        return _Assembled(self._join, self._answers.narrow(low * scale, None if high is None else high * scale))

    def fences(self, grain: int) -> Iterator[tuple[int, int]]:
        slots, owed = self._join.slots, 0
        for key, count in self._answers.fences(grain * slots):
            points, owed = divmod(owed + count, slots)
            yield key // self._join.scale, points
