"""The dense accumulator: a reduction without a sort, for a result that fits in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensor_engine.model import Aggregator, Array, Block, Schema
from tensor_engine.runtime import Task
from tensor_engine.store import BlockList, Target, write_list

#: Adds a block to the totals, and marks its keys as seen.
Scatter: TypeAlias = Callable[[Sequence[Array], Array, Block], None]


def scatter_lifted(aggregator: Aggregator, totals: Sequence[Array], seen: Array, block: Block) -> None:
    rows = block.keys.astype(np.intp)
    with np.errstate(all="ignore"):
        aggregator.scatter(totals, seen, rows, block)
    seen[rows] = True


class Accumulator:
    """One task's totals. They leave it as a sorted run, to be merged with those of the other tasks."""

    def __init__(self, scatter: Scatter, cells: int, schema: Schema, target: Target, task: Task) -> None:
        self._scatter, self._schema, self._target, self._task = scatter, schema, target, task
        self._totals = [np.zeros((cells, *field.shape), field.dtype) for field in schema.columns]
        self._seen = np.zeros(cells, bool)

    def add(self, block: Block) -> None:
        self._scatter(self._totals, self._seen, block)

    def _blocks(self) -> Iterator[Block]:
        step = self._task.batch(2 * self._schema.entry_bytes + 8)
        for start in range(0, len(self._seen), step):
            if len(rows := start + np.flatnonzero(self._seen[start : start + step])):
                yield Block(rows.astype(self._schema.fields[0].dtype), *(total[rows] for total in self._totals))

    def finish(self) -> list[BlockList]:
        return [write_list(self._task, self._blocks(), self._schema, self._target)]
