"""Reading a stack of layers as one scan."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from tensor_engine.model import Array, Block, Schema, concatenate, locate, sort_distinct
from tensor_engine.runtime import Task
from tensor_engine.store.blocks.align import Interleaved, aligned
from tensor_engine.store.blocks.scan import Mapped, Scan

#: How a layer's value settles against the one below it. Integer sums wrap around: appending makes sure that
#: every total fits, so a partial sum that does not comes right in the end.
SETTLE: dict[str, Any] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "replace": lambda old, new: new,
    "keep": lambda old, new: old,
}


def _fold(base: Block, uppers: Sequence[tuple[str, Block]]) -> Block:
    """The upper layers are settled among their own keys first, so the base, which is largest, is copied once."""
    keys = sort_distinct(np.concatenate([block.keys for _, block in uppers]))
    positions, in_base = locate(base.keys, keys)
    dtype = base.values.dtype
    values = np.zeros(len(keys), np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype)
    with np.errstate(all="ignore"):
        values[in_base] = base.values[positions[in_base]]
        present = in_base.copy()
        for existing, block in uppers:
            at, _ = locate(keys, block.keys)
            values[at] = np.where(present[at], SETTLE[existing](values[at], block.values), block.values)
            present[at] = True
        places = positions + np.cumsum(~in_base) - ~in_base
        from_base = np.ones(len(base) + np.count_nonzero(~in_base), bool)
        from_base[places[~in_base]] = False
        arrays = []
        for old, new in zip(base.arrays, (keys, values), strict=True):
            merged = np.empty((len(from_base), *old.shape[1:]), old.dtype)
            merged[from_base] = old
            merged[places] = new
            arrays.append(merged)
    return Block(*arrays)


class Against(Mapped):
    """A scan through a transform that looks its keys up in another. A task is sent only its own range of both."""

    def __init__(self, inner: Scan, other: Scan, transform: Callable[[Scan, Task, Iterator[Block]], Iterator[Block]]):
        super().__init__(inner, partial(transform, other), inner.schema)
        self._given = inner, other, transform

    def narrow(self, low: int, high: int | None) -> Scan:
        inner, other, transform = self._given
        return Against(inner.narrow(low, high), other.narrow(low, high), transform)


class Layered(Interleaved):
    """Scans from the lowest to the highest, each with the name of its way to settle."""

    def __init__(self, schema: Schema, layers: Sequence[tuple[str, Scan]]) -> None:
        self._layers = [(existing, scan) for existing, scan in layers if scan.count]
        super().__init__(schema, [scan for _, scan in self._layers])

    def _settled(self, found: Sequence[tuple[int, Block]]) -> Iterator[Block]:
        if found and found[0][0] == found[-1][0]:
            yield from (block for _, block in found)
        elif found:
            layers = [
                (self._layers[position][0], concatenate([block for _, block in blocks]))
                for position, blocks in itertools.groupby(found, itemgetter(0))
            ]
            yield _fold(layers[0][1], layers[1:])

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._scans) == 1:
            yield from self._scans[0].read(task)
            return
        for found in aligned(task, self._scans, task.batch(4 * self.schema.entry_bytes + 48)):
            yield from self._settled(found)

    def narrow(self, low: int, high: int | None) -> Scan:
        return Layered(self.schema, [(existing, scan.narrow(low, high)) for existing, scan in self._layers])

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        step = task.batch((2 + len(self._scans)) * self.schema.entry_bytes + 48)
        for start in range(0, len(keys), step):
            some = keys[start : start + step]
            found = [(i, block) for i, scan in enumerate(self._scans) for block in scan.find(task, some) if len(block)]
            yield from self._settled(found)
