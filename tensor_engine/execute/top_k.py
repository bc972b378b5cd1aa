"""Scans for top-k, which hold only the best entries of the current fibre."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from tensor_engine.execute.row_product import ProductScan
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Block, batches, best_of_fibres, concatenate, first_at_least
from tensor_engine.plan import BestByRow, KeepBest
from tensor_engine.runtime import Task
from tensor_engine.store import Scan, Wrapper

_kernels = LazyModule("tensor_engine.kernels.best")


class BestOfFibres(Wrapper):
    """A scan of the ``action.count`` largest or smallest entries of each row (*fibre*) along the last axis of `inner`.

    It gives those with ``low <= key < high``. The inner scan must have whole fibres.
    """

    def __init__(self, inner: Scan, action: KeepBest, low: int = 0, high: int | None = None) -> None:
        self._inner, self._action, self._low, self._high = inner, action, low, high
        self._length = action.space.shape[-1]
        self.schema, self.first = inner.schema, max(low, inner.first)

    def _best(self, task: Task) -> Iterator[Block]:
        best = partial(best_of_fibres, self._action.space, self._action.count, self._action.largest)
        maximum = max(task.batch(3 * self.schema.entry_bytes + 16), self._action.count)
        last = None  # This holds the best entries so far of a fibre that may continue in the next block.
        for block in map(best, batches(self._inner.read(task), maximum, min(maximum // 2, self._action.count))):
            if last is not None:
                count = first_at_least(block.keys, (last.first // self._length + 1) * self._length)
                last, block = best(concatenate([last, block[:count]])) if count else last, block[count:]
                if not len(block):
                    continue
                yield last
            yield block[: (count := first_at_least(block.keys, block.last - block.last % self._length))]
            last = block[count:].owned()
        if last is not None:
            yield last

    def read(self, task: Task) -> Iterator[Block]:
        blocks = (block.between(self._low, self._high) for block in self._best(task))
        return batches(blocks, maximum := task.batch(4 * self.schema.entry_bytes), maximum // 8)

    def narrow(self, low: int, high: int | None) -> Scan:
        low = max(low, self._low)
        high = min((bound for bound in (high, self._high) if bound is not None), default=None)
        inner = self._inner.narrow(low - low % self._length, None if high is None else high + -high % self._length)
        return BestOfFibres(inner, self._action, low, high)

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        return ((max(key - key % self._length, self._low), count) for key, count in self._inner.first_keys(grain))


class BestOfProduct(ProductScan):
    """A scan of the few largest or smallest entries in each row of the product of two sparse matrices.

    It picks them straight from the buffer in which a row is summed, so the row's other entries are never sorted.
    """

    _action: BestByRow

    def read(self, task: Task) -> Iterator[Block]:
        action, panel, dtype = self._action, self._right.get(), self.schema.columns[0].dtype
        width, state = len(panel.names) or action.width, np.zeros(2, np.uint64)
        touched = np.empty(width + 1, panel.columns.dtype)
        row = state, np.zeros(width, action.dtype), np.zeros(width, np.uint8), touched, np.empty(width, dtype)
        heap = np.empty(action.count, dtype), np.empty(action.count, np.uint64)
        room = action.count + task.batch(4 * self.schema.entry_bytes)
        for block in itertools.chain(batches(self._left.read(task), task.batch(256)), [self._left.schema.empty()]):
            left, is_last = self._left_arrays(panel, block, action.dtype), not len(block)
            while len(left[0]) or (is_last and state[1]):
                task.checkpoint()
                out = self.schema.empty(room)
                taken, given = _kernels.best_of_products(
                    tuple(left), panel[3:], row, heap, action.largest, is_last, *out.arrays
                )
                left = [array[taken:] for array in left]
                if len(out := out.take(out.keys[:given].argsort()).between(self._low, self._high)):
                    yield out
