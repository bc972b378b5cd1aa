"""Sorting entries again after they have moved only within their rows, which needs no scratch space."""

from collections.abc import Iterator

from tensor_engine.model import Block, Schema, batches, concatenate, first_at_least, sorted_within
from tensor_engine.plan import MoveWithin
from tensor_engine.runtime import Task
from tensor_engine.store import Scan, Wrapper


class MovedWithin(Wrapper):
    """A scan that moves the entries of `inner` to other columns of their rows, and sorts each row again in memory.

    It gives the entries whose new keys are from `low` up to `high`, and reads whole rows for them.
    """

    def __init__(self, inner: Scan, action: MoveWithin, schema: Schema, low: int = 0, high: int | None = None) -> None:
        self._action, self.schema, self._low, self._high = action, schema, low, high
        old, new = action.widths
        self._inner = inner.narrow(low // new * old, None if high is None else -(-high // new) * old)
        self.first = max(low, self._inner.first // old * new)

    def _whole_rows(self, task: Task) -> Iterator[Block]:
        width, waiting = self._action.widths[0], list[Block]()
        for block in batches(self._inner.read(task), task.batch(4 * self.schema.entry_bytes + 48)):
            if ended := first_at_least(block.keys, block.last // width * width):
                yield concatenate([*waiting, block[:ended]])
                waiting = []
            elif waiting and waiting[-1].last // width < block.first // width:
                yield concatenate(waiting)
                waiting = []
            waiting.append(block[ended:].owned())
        if waiting:
            yield concatenate(waiting)

    def read(self, task: Task) -> Iterator[Block]:
        for block in filter(len, map(self._action.move, self._whole_rows(task))):
            block = sorted_within(block, self._action.widths[1])
            if block.first < self._low or (self._high is not None and block.last >= self._high):
                block = block.between(self._low, self._high)  # This gives a view, which has to be copied to be kept.
            if len(block):
                yield block

    def narrow(self, low: int, high: int | None) -> Scan:
        high = min((end for end in (high, self._high) if end is not None), default=None)
        return MovedWithin(self._inner, self._action, self.schema, max(low, self._low), high)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        old, new = self._action.widths
        return ((max(self._low, key // old * new), count) for key, count in self._inner.first_keys(grain))
