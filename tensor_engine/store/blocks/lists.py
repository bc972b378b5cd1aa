"""Block lists, which hold entries as a sequence of parts."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import attrgetter

import numpy as np

from tensor_engine.model import Array, Block, Schema, batches, key_at
from tensor_engine.runtime import Task, TaskShare
from tensor_engine.store.blocks.packed import Packed
from tensor_engine.store.blocks.parts import Part, StoredPart
from tensor_engine.store.blocks.scan import Scan

_PACKED_BYTES = 2**23  # Reading this much at once leaves little of a scan's time to Python.


class BlockList(Scan):
    """A sequence of entries that is held as consecutive stretches (`parts`), each in memory or in files.

    Only the keys from `low` up to `high` are read. If the entries are not sorted by key, the list can only be read
    whole. `ahead` is extra memory, in bytes, for reading in long requests. `room` is the memory for decoding several
    blocks at once, and counts only if it is more than a task would allow by itself.
    """

    def __init__(
        self,
        schema: Schema,
        parts: Iterable[Part],
        low: int = 0,
        high: int | None = None,
        ahead: int = 0,
        room: int = 0,
    ) -> None:
        self.schema, self.parts, self._ahead, self.room = schema, tuple(parts), ahead, room
        self._low, self._high = low, high
        self.first = max(low, self.parts[0].first) if self.parts else low

    @cached_property
    def count(self) -> int:
        """Return the number of entries, which is only an upper bound if the list is limited to a range of keys."""
        return sum(part.count for part in self.parts)

    @cached_property
    def free_grain(self) -> int:
        return max((part.block_length for part in self.parts if isinstance(part, StoredPart)), default=0)

    @property
    def memory(self) -> int:
        # Merges double this figure, so `ahead` is halved here. `room` is to spare, and is no reason for long tasks.
        return self.free_grain and self.free_grain * self.schema.entry_bytes + self._ahead // 2

    @property
    def last(self) -> int:
        return self.parts[-1].last

    def _in_turn(self) -> Iterator[Part]:
        """Yield each part, and let the disk fetch the start of the next while that one is read."""
        for part, following in itertools.zip_longest(self.parts, self.parts[1:]):
            if following:
                following.expect_read()
            yield part

    def blocks(self, room: int = 0) -> Iterator[Block]:
        """Yield the entries in blocks as they were written, or in larger ones if `room` bytes allow.

        Some blocks may be empty.
        """
        for part in self._in_turn():
            yield from part.read(self._low, self._high, room, self._ahead)

    def read(self, task: Task) -> Iterator[Block]:
        room = max(TaskShare.BLOCK.of(task.memory) // task.readers, self.room)
        for block in batches(self.blocks(room), task.batch(2 * self.schema.entry_bytes)):
            task.checkpoint()
            yield block

    def read_packed(self, task: Task) -> Iterator[Block | Packed]:
        room = max(TaskShare.BLOCK.of(task.memory) // task.readers, self.room)
        # Object storage does not use the buffer, and has two requests of its size under way.
        buffer = np.empty(
            min(_PACKED_BYTES, room // 2, self.count * self.schema.entry_bytes) * bool(self.free_grain), np.uint8
        )
        for part in self._in_turn():
            yield from part.read_packed(self._low, self._high, room, self._ahead, buffer)

    def narrow(self, low: int, high: int | None) -> "BlockList":
        low = max(low, self._low)
        high = min((bound for bound in (high, self._high) if bound is not None), default=None)
        start = bisect.bisect_left(self.parts, low, key=attrgetter("last"))
        stop = None if high is None else bisect.bisect_left(self.parts, high, key=attrgetter("first"))
        parts = self.parts[start:stop] if high is None or low < high else ()
        return BlockList(self.schema, parts, low, high, self._ahead, self.room)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        for part in self.parts:
            for key, count in part.first_keys(grain, self._low, self._high):
                yield max(key, self._low), count

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        keys = Block(keys).between(self._low, self._high).keys
        for part in self.narrow(key_at(keys, 0), key_at(keys, -1) + 1).parts if len(keys) else ():
            if len(some := Block(keys).between(part.first, part.last + 1)):
                for block in part.find(some.keys):
                    task.checkpoint()
                    yield block

    def delete(self) -> None:
        for part in self.parts:
            part.delete()
