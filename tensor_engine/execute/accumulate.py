"""The dense accumulator: a reduction without a sort, for a result that fits in memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensor_engine.execute.products import gathered_length
from tensor_engine.model import Array, Block, Schema, batches, concatenate
from tensor_engine.plan import Accumulate
from tensor_engine.runtime import Lifetime, Reservation, Task
from tensor_engine.store import BlockList, Target, write_list

#: A function that adds a block to the totals and marks its keys as seen. It need not mark a key whose total is not
#: zero.
Scatter: TypeAlias = Callable[[Sequence[Array], Array, Block], None]


def marked_entries(schema: Schema, first: int, seen: Array, totals: Sequence[Array]) -> Block:
    """Return the rows of `totals` that are marked in `seen` as a block. The first row has the key `first`."""
    rows = seen.nonzero()[0]
    keys = np.add(rows, first, dtype=schema.fields[0].dtype, casting="unsafe")
    return Block(keys, *(total.take(rows, axis=0, mode="clip") for total in totals))


class Accumulator:
    """Adds up one task's entries by key, in arrays that have a row for every possible key.

    `finish` writes the totals as a sorted list, to be merged with those of other tasks.
    """

    def __init__(self, scatter: Scatter, action: Accumulate, schema: Schema, target: Target, task: Task) -> None:
        self._scatter, self._schema, self._target, self._task = scatter, schema, target, task
        self.cells, self._totals = action.cells, action.aggregator.totals(action.cells)
        # Values may be lifted, and then sorted and combined with their totals.
        self._batch = task.batch(3 * schema.entry_bytes + 16) if action.lifts else 2**62
        self._multiplies = action.rows is not None
        self._seen = np.zeros(action.cells, bool)
        self._waiting: list[Block] = []

    def trace(self, block: Block) -> None:
        self._scatter(self._totals, self._seen, block)

    def wanted_length(self, entry_bytes: int) -> int:
        """Return how many entries of `entry_bytes` are best added at once, or 0 if that does not matter."""
        return gathered_length(self._task, self._totals[0], entry_bytes) if self._multiplies else 0

    def add(self, block: Block) -> None:
        wanted = self.wanted_length(block.nbytes // max(1, len(block)))
        if sum(map(len, self._waiting), len(block)) < wanted * 3 // 4:  # The rest is for the block that comes last.
            self._waiting.append(block.owned())
        else:
            self._add_waiting(block)

    def _add_waiting(self, *more: Block) -> None:
        block, self._waiting = concatenate([*self._waiting, *more]) if self._waiting else more[0], []
        with np.errstate(all="ignore"):
            for some in batches([block], self._batch):
                self._scatter(self._totals, self._seen, some)

    def _marked(self) -> Iterator[slice]:
        """Mark the keys whose totals are not zero as seen too, and yield each range of keys once it is done."""
        step = self._task.batch(2 * self._schema.entry_bytes + 8)
        for span in (slice(start, start + step) for start in range(0, len(self._seen), step)):
            for total in self._totals:
                self._seen[span] |= total[0].size == 1 and total[span].reshape(-1) != 0
            yield span

    def _blocks(self) -> Iterator[Block]:
        for span in self._marked():
            totals = [total[span] for total in self._totals]
            if len(block := marked_entries(self._schema, span.start, self._seen[span], totals)):
                yield block

    def finish(self) -> list[BlockList]:
        if self._waiting:
            self._add_waiting()
        return [write_list(self._task, self._blocks(), self._schema, self._target)]


class WholeTotals(NamedTuple):
    """The result of one task of a reduction, left in memory as arrays with a total for every possible key.

    `seen` marks the keys that had entries, though `UnmergedAccumulator` need not mark one whose total is not zero.
    `reservation` keeps the arrays counted against the memory budget.
    """

    totals: Sequence[Array]
    seen: Array
    reservation: Reservation


class UnmergedAccumulator(Accumulator):
    """Combines one task's values in an array with a total for each key, and hands that array over whole if it can.

    The caller then adds up the tasks' arrays, which saves writing and merging sorted lists. If there is no room to keep
    the array, or some entries are still waiting to be added, `finish` writes a sorted list after all. There must be
    only one column of totals.
    """

    def finish(self) -> list[Any]:
        nbytes = self._totals[0].nbytes + self._seen.nbytes
        if self._waiting or not (reservation := self._task.hold(nbytes, Lifetime.TRANSIT)):
            return super().finish()
        return [WholeTotals(self._totals, self._seen, reservation)]


class KeptAccumulator(Accumulator):
    """Adds up one task's entries by key, and hands its arrays over whole, under a `reservation` made for it."""

    def __init__(self, reservation: Reservation, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reservation = reservation

    def finish(self) -> list[Any]:
        if self._waiting:
            self._add_waiting()
        deque(self._marked(), 0)
        return [WholeTotals(self._totals, self._seen, self._reservation)]
