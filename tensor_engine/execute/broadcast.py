"""Broadcasting: copying entries to all the cells that they are broadcast to."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensor_engine.execute.loading import Loaded
from tensor_engine.model import Block, KeySpace, Schema, batches, first_at_least, key_at
from tensor_engine.plan import Spread
from tensor_engine.runtime import Task
from tensor_engine.store import Scan

_PROBES = 256  # One step of a search tries this many positions.


def repeat(source: KeySpace, target: KeySpace, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    axes = [axis for axis in range(target.ndim) if source.shape[axis] != target.shape[axis]]
    copies, batch = KeySpace(target.shape[axis] for axis in axes), task.batch(24 * target.ndim + 48)
    step = min(batch, copies.cells)
    for block in batches(blocks, batch // step):
        points = source.decode(block.keys, by_axis=True)
        for start in range(0, copies.cells, step):
            task.checkpoint()
            count = min(step, copies.cells - start)
            numbers = (
                np.arange(start, start + count, dtype=copies.dtype)
                if copies.words == 1
                else copies.array(range(start, start + count))
            )
            coords = points.repeat(count, axis=1)
            coords[axes] = np.tile(copies.decode(numbers, by_axis=True), len(block))
            yield Block(target.encode(*coords), block.values.repeat(count))


class SpreadScan(Scan):
    """A scan that broadcasts a tensor held in memory to a larger shape, and gives the entries in key order.

    The nth entry is worked out from n alone, so no sort is needed.
    """

    memory = free_grain = 0

    def __init__(self, action: Spread, get: Callable[[], Loaded], schema: Schema) -> None:
        self._source, self._target, self._get, self.schema = action.source, action.target, get, schema
        sizes = zip(self._source.shape, self._target.shape, strict=True)
        self._copies = [new if old != new else 1 for old, new in sizes]
        self._positions = range(len(get().values) * math.prod(self._copies))

    @property
    def count(self) -> int:
        return len(self._positions)

    def _at(self, positions: Sequence[int]) -> Block:
        """Return a block with the nth entry of the broadcast result, in row-major order, for each n in `positions`.

        Each entry's index is found one axis at a time, by searching among the entries of the original tensor that share
        the indices found so far.
        """
        values, _, keys = self._get()
        assert keys is not None
        rest = np.array(positions, np.int64)
        low, high, coords = np.zeros_like(rest), np.full_like(rest, len(keys)), []
        for axis, size in enumerate(self._source.shape):
            each = math.prod(self._copies[axis + 1 :])  # The later axes make this many copies of an entry.
            if size == 1:
                index, rest = np.divmod(rest, (high - low) * each)
            else:
                below = np.uint64(math.prod(self._source.shape[axis + 1 :]))
                entry = low + rest // each
                prefix = keys[entry] // below
                start, high = entry, entry + 1
                if below > 1:
                    start = keys.searchsorted((prefix * below).astype(keys.dtype))
                    high = keys.searchsorted((prefix * below + (below - np.uint64(1))).astype(keys.dtype), "right")
                index, rest, low = (prefix % np.uint64(size)).astype(np.int64), rest - (start - low) * each, start
            coords.append(index)
        return Block(self._target.encode(*coords), values[low])

    def read(self, task: Task) -> Iterator[Block]:
        batch, positions = task.batch(8 * self._target.ndim + 96), self._positions
        for start in positions[::batch]:
            task.checkpoint()
            yield self._at(np.arange(start, min(start + batch, positions.stop)))  # type: ignore[arg-type]

    def _first_at_least(self, key: int) -> int:
        left = self._positions
        while left:
            probes = left[:: -(-len(left) // _PROBES)]
            found = first_at_least(self._at(probes).keys, key)
            left = range(
                probes[found - 1] + 1 if found else left.start, probes[found] if found < len(probes) else left.stop
            )
        return left.start

    def narrow(self, low: int, high: int | None) -> Scan:
        scan = copy.copy(self)
        start = self._first_at_least(low)
        scan._positions = range(start, self._positions.stop if high is None else max(start, self._first_at_least(high)))
        scan.first = max(self.first, low)
        return scan

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        starts = self._positions[::grain]
        for some in (starts[first : first + _PROBES] for first in range(0, len(starts), _PROBES)):
            keys = self._at(some).keys
            yield from ((key_at(keys, i), min(grain, self._positions.stop - start)) for i, start in enumerate(some))
