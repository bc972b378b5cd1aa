"""The merge of the sorted runs of a transposed tensor, which copies long stretches and compares few keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensor_engine.execute.sort.merge import long_batch
from tensor_engine.kernels import FRAME, LazyModule, address_of
from tensor_engine.model import Array, Block, Schema, fits_a_tile, for_loop
from tensor_engine.runtime import Task
from tensor_engine.store import BlockList, Interleaved, Packed, Scan, new_cursor, unpack_into

_STRETCH = 2  # Each run must have this many entries in a group, on average. Otherwise sorting them is faster.
_MIN_FRAMES = 4  # A run is unpacked by frames only if its share of memory has room for this many.

_kernels = LazyModule("tensor_engine.kernels.transposing")
_tiles = LazyModule("tensor_engine.kernels.tiles")


def has_long_stretches(schema: Schema, runs: Sequence[BlockList], group: int) -> bool:
    """Return whether `MergedByGroups` can merge these runs, and is faster than sorting their entries."""
    if schema.words > 1 or len(schema.columns) != 1 or not 1 < group < 2**64 or not runs:
        return False
    groups = max(run.last for run in runs) // group - min(run.first for run in runs) // group
    return groups * len(runs) * _STRETCH <= sum(run.count for run in runs)


class _Run:
    """Feeds one sorted run to the loop `merge_groups`, which sees it through a `row` of numbers."""

    def __init__(self, task: Task, scan: Scan, row: Array) -> None:
        self._schema, self._row, values = scan.schema, row, scan.schema.columns[0]
        is_unpackable = not values.shape and values.nbytes >= 4 and fits_a_tile(values.dtype)
        has_room = scan.memory >= _MIN_FRAMES * FRAME * scan.schema.entry_bytes
        self._inputs = scan.read_packed(task) if is_unpackable and has_room else scan.read(task)
        self._cursor = new_cursor()
        row[4] = address_of(self._cursor)
        # The compiled code has the addresses of these two.
        self._entries: Block | Packed | None = None
        self._frame: Block | None = None

    def advance(self) -> bool:
        """Give the merge the next entries of this run, or mark the run as ended and return False."""
        if self._row.item(1) < 0:
            assert isinstance(self._entries, Packed)
            raise self._entries.damage()
        self._entries = None  # Its memory is free for the next.
        if (entries := next(self._inputs, None)) is None:
            self._row[1], self._frame = -1, None
            return False
        if isinstance(entries, Packed):
            if self._frame is None:
                self._frame = self._schema.empty(FRAME)
                unpack_into(self._cursor, *self._frame.arrays)
            entries.load(self._cursor)
            self._row[:4] = 0, 0, *map(address_of, self._frame.arrays)
        else:
            fields = zip(entries.arrays, self._schema.fields, strict=True)
            entries = Block(*[for_loop(array.astype(field.dtype, copy=False)) for array, field in fields])
            self._row[:4] = 0, len(entries), *map(address_of, entries.arrays)
        self._entries = entries
        return True


class MergedByGroups(Interleaved):
    """A scan that merges sorted `runs` whose keys, of one word, fall into groups of `group` consecutive keys.

    Within a group, the keys of an earlier run must be the smaller, so the runs' entries are simply copied in turn.
    Stored runs are unpacked a frame at a time by the same compiled loop.
    """

    def __init__(self, schema: Schema, runs: Sequence[Scan], depth: int, group: int) -> None:
        super().__init__(schema, [run for run in runs if run.count], depth)
        self._group = group

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._scans) == 1:
            yield from self._scans[0].read(task)
            return
        shared, left = replace(task, readers=task.readers * len(self._scans)), len(self._scans)
        heads, rows = np.array([scan.first for scan in self._scans], np.uint64), np.zeros((left, 5), np.int64)
        runs = [_Run(shared, scan, row) for scan, row in zip(self._scans, rows, strict=True)]
        state, spare = np.zeros(2, np.int64), np.empty(2 * FRAME, np.uint64)
        inputs = heads, rows, left, self._group, _tiles.unpack_next.address(state, state, spare), spare
        length, value_bytes = min(long_batch(task, self.schema), self.count), self.schema.columns[0].nbytes
        while left:
            merged, state[0] = self.schema.empty(length), 0
            while left:
                task.checkpoint()
                _kernels.merge_groups(*inputs, merged.keys, address_of(merged.values), value_bytes, length, state)
                count, run = state.tolist()
                assert run >= 0, "The keys of a group came out of order."
                if count == length:
                    break
                if not runs[run].advance():
                    heads[run], left = 2**64 - 1, left - 1
            if count:
                yield merged[:count] if count < length else merged
            del merged

    def narrow(self, low: int, high: int | None) -> Scan:
        return MergedByGroups(self.schema, [run.narrow(low, high) for run in self._scans], self._depth, self._group)
