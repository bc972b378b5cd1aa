"""The scan that hands the fibres of a sorted input to a kernel.

Quantiles, ranks, running sums, rolling windows and `map_rows` are all one node, `AlongFibres`, with different kernels.
`tensor/along.py` moves the fibres to the last axes. The scan in this module then reads the sorted entries, and calls
the kernel with many whole fibres at once, or with the batches of one long fibre. Tasks are cut only between fibres. A
`FibreKernel` (`model/fibre_kernel.py`) states its result's shape and fill value and the memory that it takes, and
lowering chooses from that. If a fibre may not fit, this happens:

- `RunningSum`, `RollingStatistic`: They take any fibre in batches, and carry a sum or one window's entries from each to
  the next.
- `Quantiles`, `Ranks`, `RankSums`: The entries are sorted by fibre and value, and equal values are counted in the sort.
  The kernel takes these *tallies* in batches. Each carries the *census* of its fibre, which a segmented scan adds up
  beforehand. `Ranks` then looks up each entry's tally.
- `RowFunction`: A row that turns out not to fit raises `BudgetError`.

Values are compared as *order codes*, which are unsigned integers of 32 or 64 bits (`model/value_order.py`). So they can
be part of a key, and two compiled versions of each loop serve all types. Unstored cells are never listed: they are one
block of ties, whose place follows from the census. A kernel gives nothing for a fibre without entries. Where the result
of an unstored cell depends on its fibre or its position, as a rank does, that result is a background.

If the input has a background that is the same along each fibre, quantiles and ranks take it as a fill value for each
fibre, in a second column. Any other background is computed by tiles, after the entries have been put in order.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from tensor_engine.model import (
    Block,
    Fibres,
    Projection,
    Room,
    Schema,
    ValueKernel,
    batches,
    fibre_batches,
    whole_fibres,
)
from tensor_engine.plan import MapFibres
from tensor_engine.runtime import Task
from tensor_engine.store import Scan, Wrapper

_MAX_GROWTH = 256  # A bound on the results may be far too high, and would then make tasks that are far too short.


class MappedFibres(Wrapper):
    """A scan that applies an operation, such as a running sum or a quantile, to each fibre of the scan `inner`.

    A fibre is all the cells that differ only on the last axes, like a row of a matrix. The operation is
    ``action.kernel``. Only results with ``low <= key < high`` are given, though whole fibres are read for them. The
    scan's counts are estimates, which assume `growth` results for each input entry.
    """

    def __init__(
        self, inner: Scan, action: MapFibres, schema: Schema, low: int = 0, high: int | None = None, growth: int = 0
    ) -> None:
        self._action, self.schema, self._low, self._high = action, schema, low, high
        self._old, self._new = old, new = math.prod(action.kernel.shape), math.prod(action.kernel.result_shape)
        self._inner = inner.narrow(low // new * old, None if high is None else -(-high // new) * old)
        self.first = self._image(self._inner.first)
        cells = action.space.cells // old * new
        self._growth = growth or max(1, min(action.kernel.usual_growth, cells // max(1, inner.count), _MAX_GROWTH))

    def _image(self, key: int) -> int:
        return max(self._low, key // self._old * self._new)

    @property
    def count(self) -> int:
        return self._inner.count * self._growth

    @property
    def free_grain(self) -> int:
        return self._inner.free_grain * self._growth

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        found = self._inner.first_keys(max(1, grain // self._growth))
        return ((self._image(key), count * self._growth) for key, count in found)

    def narrow(self, low: int, high: int | None) -> Scan:
        high = min((end for end in (high, self._high) if end is not None), default=None)
        return MappedFibres(self._inner, self._action, self.schema, max(low, self._low), high, self._growth)

    def _batches(self, task: Task) -> Iterator[Fibres]:
        kernel, space = self._action.kernel, self._action.space
        outer = Projection(space, range(space.ndim - len(kernel.shape)))
        maximum = task.batch(kernel.entry_bytes + self._inner.schema.entry_bytes)
        blocks, longest = batches(self._inner.read(task), maximum, maximum // 4), max(maximum, self._action.held)
        is_tallied = isinstance(kernel, ValueKernel) and kernel.tallied is not None
        if is_tallied and kernel.shape[-1] > 1:  # The tallies of one value in all groups are ties, and stay together.
            blocks = whole_fibres(blocks, kernel.shape[-1])
        for block in fibre_batches(blocks, self._old, longest, kernel.streams or is_tallied):
            fibres = Fibres(space, block, outer.target, *outer.stretches(block.keys))
            yield from fibres.split(task.batch(kernel.fibre_bytes))

    def read(self, task: Task) -> Iterator[Block]:
        room = Room(task.batch(4 * self.schema.entry_bytes + 16), self._action.held)
        for _, group in itertools.groupby(self._batches(task), lambda fibres: fibres.block.first // self._old):
            results = self._action.kernel(group, room)
            while True:
                with np.errstate(all="ignore"):
                    if (block := next(results, None)) is None:
                        break
                task.checkpoint()
                yield from batches([block.between(self._low, self._high)], room.results)
                if self._high is not None and block.last >= self._high:
                    return
