"""The scan that hands the fibres of a sorted input to a kernel."""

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
    """A scan of a kernel's results with keys from `low` up to `high`. It reads whole fibres, and its counts are
    estimates.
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
