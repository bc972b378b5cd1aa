"""Reading sorted scans whose key ranges follow each other, as those of a concatenation along the first axis do."""

import bisect
from collections.abc import Iterator, Sequence

from tensor_engine.model import Block, Schema
from tensor_engine.runtime import Task
from tensor_engine.store import Interleaved, Scan


class Chained(Interleaved):
    """A scan that reads `scans` in turn, without merging. The keys of each lie from its start up to the next one's."""

    def __init__(self, schema: Schema, scans: Sequence[Scan], starts: Sequence[int]) -> None:
        super().__init__(schema, [scan for scan in scans if scan.count], 1)
        self._starts = [start for start, scan in zip(starts, scans, strict=True) if scan.count]

    def read(self, task: Task) -> Iterator[Block]:
        for scan in self._scans:
            yield from scan.read(task)

    def narrow(self, low: int, high: int | None) -> Scan:
        first = max(0, bisect.bisect_right(self._starts, low) - 1)
        some = slice(first, None if high is None else bisect.bisect_left(self._starts, high))
        return Chained(self.schema, [scan.narrow(low, high) for scan in self._scans[some]], self._starts[some])
