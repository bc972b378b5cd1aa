"""Reading the accumulators of several tasks as one scan, by adding up their arrays."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensor_engine.execute.accumulate import WholeTotals, marked_entries
from tensor_engine.model import Block, Schema
from tensor_engine.runtime import Task
from tensor_engine.store import Scan


class AddedTotals(Scan):
    """A scan of the sums of `parts`, for the keys from `low` up to `high` that have had an entry in any of them.

    The parts are added in turn, which gives the same sums as a merge of their entries, in a fraction of the time.
    """

    memory = free_grain = 0

    def __init__(self, schema: Schema, parts: Sequence[WholeTotals], low: int = 0, high: int | None = None) -> None:
        cells = len(parts[0].seen)
        self.schema, self._parts = schema, parts
        self.first, self._high = low, max(low, cells if high is None else min(high, cells))

    @property
    def count(self) -> int:
        return self._high - self.first

    def read(self, task: Task) -> Iterator[Block]:
        step = task.batch(3 * self.schema.entry_bytes + 16)
        for start in range(self.first, self._high, step):
            task.checkpoint()
            span = slice(start, min(start + step, self._high))
            seen = np.zeros(span.stop - start, bool)
            sums = [np.zeros_like(total[span]) for total in self._parts[0].totals]
            with np.errstate(all="ignore"):
                for part in self._parts:
                    seen |= part.seen[span]
                    for added, total in zip(sums, part.totals, strict=True):
                        added += total[span]
            if len(block := marked_entries(self.schema, start, seen, sums)):
                yield block

    def narrow(self, low: int, high: int | None) -> Scan:
        high = self._high if high is None else min(high, self._high)
        return AddedTotals(self.schema, self._parts, max(low, self.first), high)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        return ((start, min(grain, self._high - start)) for start in range(self.first, self._high, grain))
