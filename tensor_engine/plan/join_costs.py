"""Estimates of the memory and work that it takes to read sources at points, reading each touched chunk once."""

import functools
import math
from collections.abc import Sequence

from tensor_engine.model import Field, KeySpace
from tensor_engine.runtime import MinMemory, TaskShare, batch_length
from tensor_engine.sources import AxisChunks, Index, Source
from tensor_engine.sources.views.remapped import select as select_axes

#: The keys of points that keep their input order are their row numbers.
ROWS = KeySpace((2**63 - 1,))

_WORTH_A_TASK = 2**24  # Reading this many bytes of chunks is worth a task of its own.
_MAX_SHARES = 3  # An exchange takes about this many times as long, so a slab may take the memory of this many threads.
_REQUEST_BYTES = 200  # In an exchange, a request takes as long as reading this many bytes of a chunk.


class JoinCosts:
    """Estimates of the memory and work that it takes to read dense sources of one shape at points.

    A point's coordinate i indexes the axis ``axes[i]``. A *slab* is a shortest key range that shares no chunk with
    other keys. `slab_room` is the extra memory that each task gets for holding a slab.
    """

    def __init__(self, sources: Sequence[Source], axes: Index, slab_room: int = 0) -> None:
        self.sources, self.axes, self.slab_room = sources, axes, slab_room
        self.selections = [select_axes(source, axes) for source in sources]
        self.space = self.selections[0].space
        self.fields = tuple(Field(s.source.dtype, s.row_shape) for s in self.selections)
        self._row_bytes = sum(field.nbytes for field in self.fields)
        #: The selections that are read by chunk. If there are none, points cost nothing beyond their own values.
        self.chunked = [
            s for s in self.selections if not s.inner.source.resident and self._row_bytes * self.space.cells
        ]
        # Sources are read in turn. One that is converted holds its stored cells, and a mask, beside its values.
        converted = (s for s in self.selections if s.source.dtype != s.source.stored_dtype)
        self._spare_bytes = max(
            (math.prod(s.row_shape) * (s.source.stored_dtype.itemsize + 1) for s in converted), default=0
        )

    @property
    def need(self) -> MinMemory:
        """The least memory that a task needs to read the sources at points.

        It covers reading one chunk, a few copies of one point's values, and the extra room `slab_room`.
        """
        chunk = max((s.inner.source.need for s in self.selections), key=lambda need: need.nbytes)
        point = self.point_bytes(1) + 4 * self._row_bytes
        return chunk + MinMemory(point + self.slab_room, "the values of one point", "ask for fewer cells at each point")

    def point_bytes(self, count: int, low: int = 0, high: int | None = None) -> int:
        """Return the bytes that a task needs to read the sources at `count` points at once, not counting the chunks.

        That covers the points' keys, their values, and the work of grouping them by chunk. The keys lie from `low` to
        `high`.
        """
        key = self.space.key_bytes
        segments = max(s.working_bytes(count, low, high) for s in self.selections)
        return count * (key + max(key, self._row_bytes + self._spare_bytes)) + segments

    def slab_bytes(self, memory: int) -> float:
        """Return the bytes that it takes to keep in memory all the chunks that later sorted points may need again.

        Those are the chunks of one *slab*, a range of keys whose chunks no other keys touch. `memory` is the task's
        working memory, which decides how many points it takes at once.
        """
        return sum(selection.slab_bytes(batch_length(memory, self.point_bytes(1))) for selection in self.chunked)

    def with_slab_room(self, count: int, pool: int, threads: int) -> "JoinCosts":
        """Return these costs with extra memory for each task if that lets it read `count` sorted points directly.

        A task must hold the points or the chunks of one slab, a key range with chunks of its own. If an average slab is
        too large for one of the `threads` that share `pool` bytes, but fits the share of a few, the copy asks for that
        room. That costs threads, but far less time than routing the points to their chunks. Otherwise this returns
        `self`.
        """
        if not self.chunked or not count or threads == 1:
            return self
        points = self.point_bytes(-(-count // self.slab_count), 0, -(-self.space.cells // self.slab_count))
        share, need = pool // threads, self.need.nbytes
        chunks = self.slab_bytes(share)
        minimum = int(min(points, chunks))  # A task holds either a slab's points or its chunks.
        fits_a_share = minimum <= TaskShare.SLAB_CHUNKS.of(share - need)
        if fits_a_share or minimum + need > min(TaskShare.LARGEST_SLAB.of(pool), _MAX_SHARES * share):
            return self
        if points >= chunks:
            return JoinCosts(self.sources, self.axes, minimum)
        # Only so many threads can have a slab's points and as much again to work in. Ask for enough to stop one more.
        kept = max(1, pool // (need + 2 * points))
        return JoinCosts(self.sources, self.axes, max(points, pool // (kept + 1) - need))

    def is_crowded(self, count: int, memory: int, parallel: int) -> bool:
        """Return whether `count` sorted points are too many to read range by range, so they must be grouped by chunk.

        That is so if a task with this much `memory` can hold neither the points nor the chunks of an average *slab*, a
        range of keys whose chunks no other keys touch. Holding chunks counts only if there are slabs for all `parallel`
        tasks. It is never so if the sources are all in memory, or if tasks have been given `slab_room` for a slab.
        """
        if self.slab_room or not self.chunked:
            return False
        if self.slab_count >= parallel and self.slab_bytes(memory) <= TaskShare.SLAB_CHUNKS.of(memory):
            return False
        return count * (self.space.key_bytes + self._row_bytes) > self.slab_count * TaskShare.POINTS.of(memory)

    def is_mostly_reading(self, count: int) -> bool:
        """Return whether reading the chunks of `count` points takes so long that several tasks should share it."""
        inner = [(count * s.spread, s.inner) for s in self.chunked]
        requests = sum(points * s.tile_space.cells for points, s in inner)
        reading = sum(
            min(points, s.chunk_space.cells) * s.tile_space.cells * s.source.chunk_bytes for points, s in inner
        )
        return reading > max(_WORTH_A_TASK, requests * _REQUEST_BYTES)

    @functools.cached_property
    def _slabs(self) -> tuple[int, AxisChunks]:
        """The first axis along which points can share a chunk, and the chunk borders on it that all sources have.

        Those borders cut the keys into slabs, which are key ranges that have no chunk in common.
        """
        for axis in range(self.space.ndim):
            chunking = functools.reduce(AxisChunks.common, (selection.chunkings[axis] for selection in self.chunked))
            if chunking.longest > 1:
                break
        return axis, chunking

    @property
    def slab_count(self) -> int:
        axis, chunking = self._slabs
        return chunking.count * math.prod(self.space.shape[:axis])

    def slab_start(self, key: int) -> int:
        axis, chunking = self._slabs
        below = math.prod(self.space.shape[axis + 1 :])
        outer, index = divmod(key // below, chunking.size)
        return (outer * chunking.size + int(chunking.start_of(chunking.chunk_of(index)))) * below
