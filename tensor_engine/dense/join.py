"""Planning a join of points with sources, so that each touched chunk is read once."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from tensor_engine.blocks import (
    Block,
    Field,
    Piece,
    Scan,
    Schema,
    Transform,
    batches,
    concatenate,
    cut,
    grouped,
    key_ranges,
)
from tensor_engine.dense.detour import Detour
from tensor_engine.dense.grid import Ruler
from tensor_engine.dense.pick import Selection
from tensor_engine.dense.remapped import select
from tensor_engine.dense.source import Index, Source
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Job, Need, Task
from tensor_engine.runtime.task import batch_length
from tensor_engine.sort import piece_size, result_pieces

#: The keys of points that keep their input order are their row numbers.
ROWS = KeySpace((2**63 - 1,))

_POINTS_SHARE = 0.75  # of a task's memory, for points, their values and the scan that they come from
_CHUNKS_SHARE = 0.5  # what that scan leaves of it in any case
_WORTH_A_TASK = 2**24  # bytes of chunks
_MOST_SHARES = 3  # the detour takes about this many times as long
_FEW_SLOTS = 4  # with more, repeated points are worth dropping before they make their requests
_DETOUR_BYTES = 200  # a request takes as long on the detour as reading this much of a chunk


class Join:
    """Sources of one shape, to be read at points whose coordinate i indexes their axis ``axes[i]``."""

    #: The selections that are read by chunk.
    _chunked: Sequence[Selection] = ()
    #: What each task has for a slab's points beyond its share, as part of `need`.
    _slab_room = 0

    def __init__(self, sources: Sequence[Source], axes: Index) -> None:
        self._selections = [select(source, axes) for source in sources]
        self._axes, self.space = axes, self._selections[0].space
        self.fields = tuple(Field(s.source.dtype, s.row_shape) for s in self._selections)
        self._row_bytes = sum(field.nbytes for field in self.fields)
        self._chunked = [s for s in self._selections if not s.inner.source.resident] if self._row_bytes else []
        # Sources are read in turn. One that is converted holds its cells and its values for a moment.
        converted = (s for s in self._selections if s.source.dtype != s.source.stored_dtype)
        self._spare_bytes = max(
            (math.prod(s.row_shape) * (s.source.stored_dtype.itemsize + 1) for s in converted), default=0
        )

    @property
    def need(self) -> Need:
        chunk = max((s.inner.source.need for s in self._selections), key=lambda need: need.nbytes)
        return chunk + Need(4 * self._row_bytes + self._bytes(1) + self._slab_room, "the values of one point")

    def with_slab_room(self, count: int, pool: int, threads: int) -> "Join":
        """The join for `count` points under `threads` that share `pool` bytes.

        If an average slab is too large for a thread's share but fits that of a few, the join asks for the room.
        That costs threads, but far less time than the detour.
        """
        if not self._chunked or not count or not self.space.cells:
            return self
        slab = self._bytes(-(-count // self._slab_count), 0, -(-self.space.cells // self._slab_count))
        share, need = pool // threads, self.need.nbytes
        chunks = self._slab_bytes(share)
        least = int(min(slab, chunks))
        if least <= (share - need) // 2 or least + need > min(pool * 5 // 8, _MOST_SHARES * share) or threads == 1:
            return self
        join = copy.copy(self)
        join._slab_room = least
        if slab < chunks:  # leave only as many threads as can have a slab's points and as much again to work in
            join._slab_room = max(slab, pool // (max(1, pool // (need + 2 * slab)) + 1) - need)
        return join

    def for_job(self, job: Job) -> "Join":
        join = Join([selection.source.for_job(job) for selection in self._selections], self._axes)
        join._slab_room = self._slab_room
        return join

    @property
    def is_resident(self) -> bool:
        """Whether any few points can be read at no cost beyond their own."""
        return not self._chunked

    def sorted_pieces(self, job: Job, points: Scan) -> Iterator[Piece]:
        """The entries of `points`, in order, with a column from each source in place of their own."""
        schema = Schema.of(self.space, *self.fields)
        if self.is_resident:
            yield from (piece.then(self._read_batches) for piece in result_pieces(job, points, schema))
            return
        room = int(job.memory * _POINTS_SHARE) + self._slab_room - points.memory
        most = min(room // self._bytes(1), job.result_bytes() // schema.entry_bytes)
        size = piece_size(job, points.count, most)
        if self._is_mostly_reading(points.count):
            size = max(1, min(size, points.count // (4 * job.parallel)))
        alone = self._slab_count < job.parallel

        slab_fits = self._slab_bytes(job.memory) <= room

        def way(span: tuple[int, int | None, int], doubt: int) -> Transform | None:
            """Hold the points while the chunks pass, or the chunks while the points pass. None is the detour."""
            low, high, count = span
            if alone and self._is_mostly_reading(count):
                return None
            if count + doubt <= most or self._bytes(count + doubt, low, high) <= room:
                return self._read_all
            return self._read_batches if slab_fits else None

        # Counting closely reads all the keys once more, which is needless if even the greatest error leaves room.
        ranges, grain = functools.partial(key_ranges, points, size, self._slab_start), points.free_grain
        if not size // 8 < grain <= 2 * size or not all(way(span, grain) for span in ranges(grain)):
            grain = 0
        for read, spans in itertools.groupby(ranges(grain), lambda span: way(span, grain)):
            if read:
                for low, high, count in spans:
                    yield Piece(points.narrow(low, high).read, count).then(read)
            else:
                lows, highs, counts = zip(*spans, strict=True)
                joined = self.detour(job, functools.partial(cut, points.narrow(lows[0], highs[-1])), sum(counts))
                yield from result_pieces(job, joined, schema)

    def is_crowded(self, job: Job, count: int) -> bool:
        """Whether so many points are bound for the detour, which needs them neither sorted nor distinct."""
        if self._slab_room or not self._chunked:
            return False
        if self._slab_count >= job.parallel and self._slab_bytes(job.memory) <= job.memory * _CHUNKS_SHARE:
            return False
        if sum(s.spread * s.inner.tile_space.cells for s in self._selections) > _FEW_SLOTS:
            return False
        return count * (self.space.key_bytes + self._row_bytes) > self._slab_count * job.memory * _POINTS_SHARE

    def detour(self, job: Job, points: Callable[[int], Iterable[Piece]], count: int) -> Scan:
        """The distinct ones of about `count` points, with their values. `points` gives about so many to a piece."""
        return Detour(self._selections, Schema.of(self.space, *self.fields)).run(job, points, count)

    def row_pieces(self, job: Job, pieces: Iterable[Piece], count: int | None) -> Iterator[Piece]:
        """For pieces of row numbers and points, the rows in order with a column from each source.

        `count` is exact. It may be unknown only if the join `is_resident`.
        """
        if self.is_resident:
            yield from (piece.then(functools.partial(self._read_batches, numbered=True)) for piece in pieces)
        elif count:
            spread = job.parallel > 1 and self._is_mostly_reading(count)
            if not spread and count * (self._bytes(1) + 16) <= job.memory * _POINTS_SHARE:
                (whole,) = grouped(pieces, count)
                yield whole.then(functools.partial(self._read_all, numbered=True))
            else:
                schema = Schema.of(ROWS, *self.fields)
                answers = Detour(self._selections, schema, count).run(job, functools.partial(grouped, pieces), count)
                yield from result_pieces(job, answers, schema)

    def _bytes(self, count: int, low: int = 0, high: int | None = None) -> int:
        """The memory that a task needs to read `count` points of a key range at once."""
        key = self.space.key_bytes
        segments = max(s.working_bytes(count, low, high) for s in self._selections)
        return count * (key + max(key, self._row_bytes + self._spare_bytes)) + segments

    def _is_mostly_reading(self, count: int) -> bool:
        """Whether chunks cost so much more than points that few points are worth several tasks."""
        inner = [(count * s.spread, s.inner) for s in self._chunked]
        requests = sum(points * s.tile_space.cells for points, s in inner)
        reading = sum(
            min(points, s.chunk_space.cells) * s.tile_space.cells * s.source.chunk_bytes for points, s in inner
        )
        return reading > max(_WORTH_A_TASK, requests * _DETOUR_BYTES)

    @functools.cached_property
    def _slabs(self) -> tuple[int, Ruler]:
        """A *slab* is a shortest key range that shares no chunk with other keys. This axis and ruler cut them."""
        for axis in range(self.space.ndim):
            ruler = functools.reduce(Ruler.common, (selection.rulers[axis] for selection in self._chunked))
            if ruler.longest > 1:
                break
        return axis, ruler

    @property
    def _slab_count(self) -> int:
        axis, ruler = self._slabs
        return ruler.count * math.prod(self.space.shape[:axis])

    def _slab_bytes(self, memory: int) -> float:
        """What a task with so much memory would need to keep a slab's chunks."""
        return sum(selection.slab_bytes(batch_length(memory, self._bytes(1))) for selection in self._chunked)

    def _slab_start(self, key: int) -> int:
        axis, ruler = self._slabs
        below = math.prod(self.space.shape[axis + 1 :])
        line, index = divmod(key // below, ruler.size)
        return (line * ruler.size + int(ruler.start_of(ruler.chunk_of(index)))) * below

    def _read_all(self, task: Task, blocks: Iterator[Block], numbered: bool = False) -> Iterator[Block]:
        if found := [block.owned() for block in blocks]:
            block, columns = concatenate(found), []
            del found
            for selection in self._selections:
                with selection.open(task) as picker:
                    columns.append(picker.rows(block.values if numbered else block.keys))
                del picker
            yield Block(block.keys, *columns)

    def _read_batches(self, task: Task, blocks: Iterator[Block], numbered: bool = False) -> Iterator[Block]:
        """Unless all sources are resident, the points must be sorted."""
        with ExitStack() as stack:
            pickers = [stack.enter_context(selection.open(task, keep_slab=True)) for selection in self._selections]
            for block in batches(blocks, batch := task.batch(self._bytes(1)), batch // 2):
                keys = np.ascontiguousarray(block.values if numbered else block.keys)
                yield Block(block.keys, *(picker.rows(keys) for picker in pickers))
