"""Reading a stack of layers as one scan."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.model import (
    Array,
    Block,
    Schema,
    concatenate,
    drop_repeats,
    first_at_least,
    group_starts,
    inserted,
    locate,
    stable_order,
)
from tensor_engine.runtime import Task
from tensor_engine.store.blocks.align import Interleaved, aligned
from tensor_engine.store.blocks.scan import Mapped, Scan

_RANGE = 2**19  # entries

#: How a layer's value settles against the one below it. Integer sums wrap around: appending makes sure that
#: every total fits, so a partial sum that does not comes right in the end.
SETTLE: dict[str, Any] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "replace": lambda old, new: new,
    "keep": lambda old, new: old,
}


def _settled_values(base: Block, uppers: Block, ways: Sequence[str]) -> Block:
    """One entry for each key of the sorted `uppers`, whose second column numbers their layers' `ways`."""
    keys, dtype = drop_repeats(uppers.keys.copy()), base.values.dtype
    positions, present = locate(base.keys, keys)
    values = np.zeros(len(keys), np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype)
    with np.errstate(all="ignore"):
        values[present] = base.values[positions[present]]
        for layer in np.unique(uppers.columns[1]).tolist():
            block = uppers.where(uppers.columns[1] == layer)
            at, _ = locate(keys, block.keys)
            values[at] = np.where(present[at], SETTLE[ways[layer]](values[at], block.values), block.values)
            present[at] = True
        return Block(keys, values.astype(dtype))


def _fold(base: Block, uppers: Block, ways: Sequence[str]) -> Block:
    """The upper layers are settled among their own keys first, so the base, which is largest, is copied once."""
    if not len(uppers):
        return base
    positions, in_base = locate(base.keys, uppers.keys)
    if in_base.any() or group_starts(uppers.keys) is not None:
        uppers = _settled_values(base, uppers, ways)
        positions, in_base = locate(base.keys, uppers.keys)
    return Block(*(inserted(*arrays, positions, in_base) for arrays in zip(base.arrays, uppers.arrays, strict=False)))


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
        bases = [block for position, block in found if position == found[0][0]]
        if not (rest := found[len(bases) :]):
            yield from bases
            return
        uppers = concatenate([block for _, block in rest])
        layers = np.repeat([position for position, _ in rest], [len(block) for _, block in rest])
        keys, order = stable_order(uppers.keys)
        uppers, ways = Block(keys, uppers.values[order], layers[order]), [existing for existing, _ in self._layers]
        for base in bases:
            count = len(uppers) if base is bases[-1] else first_at_least(uppers.keys, base.last + 1)
            yield _fold(base, uppers[:count], ways)
            uppers = uppers[count:]

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._scans) == 1:
            yield from self._scans[0].read(task)
            return
        # The cost of a range grows with the number of layers, and it is folded a block at a time. So ranges are long.
        for found in aligned(
            task, self._scans, max(1, min(_RANGE, task.memory // 8 // (4 * self.schema.entry_bytes + 64)))
        ):
            yield from self._settled(found)

    def narrow(self, low: int, high: int | None) -> Scan:
        return Layered(self.schema, [(existing, scan.narrow(low, high)) for existing, scan in self._layers])

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        step = task.batch((2 + len(self._scans)) * self.schema.entry_bytes + 48)
        for start in range(0, len(keys), step):
            some = keys[start : start + step]
            found = [(i, block) for i, scan in enumerate(self._scans) for block in scan.find(task, some) if len(block)]
            yield from self._settled(found)
