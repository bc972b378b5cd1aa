"""Merges of sorted runs that one compiled loop unpacks and merges, a frame at a time.

They take keys of one word with up to one column of values. `Merged` takes any entries.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tensor_engine.kernels import PIECE_BITS, RUN_ROW, LazyModule, address_of
from tensor_engine.model import Array, Block, Combine, Field, Schema, combined, drop_repeats, for_loop, raw_rows
from tensor_engine.runtime import Task
from tensor_engine.store import (
    BlockList,
    Interleaved,
    Packed,
    Scan,
    can_stay_packed,
    new_cursor,
    new_frame,
    new_spare,
    unpack_into,
)

_STRETCH = 2  # Each run must have this many entries in a group, on average. Otherwise sorting them is faster.
_MIN_ENTRIES = 2**17  # For fewer entries, `MergedByKeys` saves a millisecond, and a job would wait for it to compile.
_MAX_RUNS = 2**10  # `MergedByKeys` visits every run for each frame, even those that have not begun.
_LONG_BLOCK = 2**16  # NumPy sorts keys without values faster, which pays for Python's steps from this block length on.
_TIES = 2**16  # This many entries with equal keys are combined at once.

_kernels = LazyModule("tensor_engine.kernels.merging")
_radix = LazyModule("tensor_engine.kernels.radix")
_tiles = LazyModule("tensor_engine.kernels.tiles")

#: This takes a block, and returns a function that fills it further until it is full or a run needs input.
_Filler: TypeAlias = Callable[[Block], Callable[[], None]]


def _has_one_value(schema: Schema) -> bool:
    return schema.words == 1 and len(schema.columns) == 1 and schema.columns[0].nbytes > 0


def has_long_stretches(schema: Schema, runs: Sequence[BlockList], group: int) -> bool:
    """Return whether `MergedByGroups` can merge these runs, and is faster than sorting their entries."""
    if not _has_one_value(schema) or not 1 < group < 2**64 or not runs:
        return False
    groups = max(run.last for run in runs) // group - min(run.first for run in runs) // group
    return groups * len(runs) * _STRETCH <= sum(run.count for run in runs)


def suits_key_merge(schema: Schema, runs: Sequence[BlockList]) -> bool:
    """Return whether `MergedByKeys` can merge these runs, and is faster than `Merged`."""
    if len(runs) > _MAX_RUNS or sum(run.count for run in runs) < _MIN_ENTRIES:
        return False
    has_short_blocks = min(run.free_grain or _LONG_BLOCK for run in runs) < _LONG_BLOCK
    if not (_has_one_value(schema) or (schema.words == 1 and not schema.columns and has_short_blocks)):
        return False
    return max(run.last for run in runs) < 2**64 - 1  # The loop needs the number after each key.


class _Run:
    """Feeds one sorted run to a compiled merge, which sees it through a `row` of numbers."""

    def __init__(self, task: Task, scan: BlockList, row: Array) -> None:
        self._schema, self._row, self._block_length = scan.schema, row, scan.free_grain
        self._inputs = scan.read_packed(task) if can_stay_packed(scan.schema) else scan.read(task)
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
                self._frame = new_frame(self._schema, self._block_length)
                unpack_into(self._cursor, self._frame)
            entries.load(self._cursor)
            self._row[:4] = 0, 0, address_of(self._frame.keys), address_of(self._frame.arrays[-1])
        else:
            fields = zip(entries.arrays, self._schema.fields, strict=True)
            entries = Block(*[for_loop(array.astype(field.dtype, copy=False)) for array, field in fields])
            self._row[:4] = 0, len(entries), address_of(entries.keys), address_of(entries.arrays[-1])
        self._entries = entries
        return True


class _MergedFrames(Interleaved):
    """A base class for scans that merge sorted `runs` with one of the loops of `kernels/merging.py`."""

    _scans: Sequence[BlockList]

    def __init__(self, schema: Schema, runs: Sequence[BlockList], depth: int) -> None:
        super().__init__(schema, [run for run in runs if run.count], depth)

    @abstractmethod
    def _filler(self, task: Task, inputs: tuple[Array | int, ...], state: Array) -> _Filler:
        """Return a function that prepares the calls of the loop for a block. `inputs` are its first arguments."""

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._scans) < 2:
            for scan in self._scans:
                yield from scan.read(task)
            return
        shared, left = replace(task, readers=task.readers * len(self._scans)), len(self._scans)
        heads, rows = np.array([scan.first for scan in self._scans], np.uint64), np.zeros((left, RUN_ROW), np.int64)
        runs = [_Run(shared, scan, row) for scan, row in zip(self._scans, rows, strict=True)]
        state, spare = np.zeros(8, np.int64), new_spare()
        filler = self._filler(task, (heads, rows, left, _tiles.unpack_next.address(state, state, spare), spare), state)
        length = min(task.long_batch(4 * self.schema.entry_bytes), self.count)  # Two batches take half of the room.

        def advance(run: int) -> None:
            nonlocal left
            if not runs[run].advance():
                heads[run], left = 2**64 - 1, left - 1

        if self._depth == len(runs):  # All have room at once, so the loop need not stop to ask for each.
            for run in range(len(runs)):
                advance(run)
        while left:
            merged, state[0] = self.schema.empty(length), 0
            fill = filler(merged)
            while left:
                task.checkpoint()
                fill()
                count, run = state.item(0), state.item(1)
                assert run >= 0, "The keys of a group came out of order."
                if count == length:
                    break
                if run < len(runs):
                    advance(run)
            if count:
                yield merged[:count] if count < length else merged
            del merged, fill


class MergedByGroups(_MergedFrames):
    """A scan that merges sorted `runs` whose keys fall into groups of `group` consecutive keys, as in a transpose.

    Within a group, the keys of an earlier run must be the smaller, so the runs' entries are simply copied in turn.
    """

    def __init__(self, schema: Schema, runs: Sequence[BlockList], depth: int, group: int) -> None:
        super().__init__(schema, runs, depth)
        self._group = group

    def _filler(self, task: Task, inputs: tuple[Array | int, ...], state: Array) -> _Filler:
        size = self.schema.columns[0].nbytes
        return lambda merged: _kernels.merge_groups.bound(
            *inputs, merged.keys, address_of(merged.values), size, len(merged), state, self._group
        )

    def narrow(self, low: int, high: int | None) -> Scan:
        return MergedByGroups(self.schema, [run.narrow(low, high) for run in self._scans], self._depth, self._group)


class MergedByKeys(_MergedFrames):
    """A scan that merges sorted `runs` by sorting the few entries of one range of keys at a time.

    Entries with equal keys are combined by `combine`, in the order of the runs. Without values, each key is kept
    once. Keys must be distinct within a run.
    """

    def __init__(self, schema: Schema, runs: Sequence[BlockList], depth: int, combine: Combine | None) -> None:
        super().__init__(schema, runs, depth)
        self._combine = combine

    def _filler(self, task: Task, inputs: tuple[Array | int, ...], state: Array) -> _Filler:
        # The loop needs arrays for values even if there are none.
        field, runs = self.schema.columns[0] if self.schema.columns else Field(np.dtype(np.uint64)), len(self._scans)
        # The work arrays and the ties each take up to a quarter of the room for a batch.
        piece = state[7] = max(runs, min(2**PIECE_BITS, task.batch(4 * (field.nbytes + 18))))
        tied_room = min(_TIES, task.batch(4 * (3 * field.nbytes + 40))) if self._combine else 0
        tied_room = tied_room if self.schema.columns else 1
        tied, places = field.empty(tied_room + runs), np.empty(tied_room + runs, np.int64)
        gathered = raw_rows(field.empty(piece))[0]
        work = np.empty(piece + _radix.room_to_sort(piece), np.uint64)
        rooms = piece, gathered, work, address_of(tied), places, tied_room

        def fill(merged: Block, merge: Callable[[], None]) -> None:
            merge()
            if count := state.item(2):
                state[2], some = 0, places[:count]
                values = combined(Block(merged.keys[some], tied[:count]), self._combine).values
                merged.values[drop_repeats(some.view(np.uint64)).view(np.int64)] = values

        def filler(merged: Block) -> Callable[[], None]:
            values = (address_of(merged.values), len(gathered) // piece) if merged.columns else (address_of(tied), 0)
            output = merged.keys, *values, len(merged)
            return partial(fill, merged, _kernels.merge_keys.bound(*inputs, *output, state, *rooms))

        return filler

    def narrow(self, low: int, high: int | None) -> Scan:
        return MergedByKeys(self.schema, [run.narrow(low, high) for run in self._scans], self._depth, self._combine)
