"""Reads a stack of layers as one scan."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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

#: These functions combine a layer's value with the one below it. Integer sums wrap around. Appending makes sure that
#: every total fits, so a partial sum that overflows comes right in the end.
SETTLE: dict[str, Any] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "replace": lambda old, new: new,
    "keep": lambda old, new: old,
}


def _settled_values(base: Block, uppers: Block, ways: Sequence[str]) -> Block:
    """Return one entry for each key of `uppers`, with its values in `base` and in the upper layers combined.

    A layer is one of a stored tensor's sorted lists of entries, and `base` is from the oldest. `uppers` is sorted, and
    its second column holds each entry's layer. `ways` has the name of each layer's rule.
    """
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


def _stacked(found: Sequence[tuple[int, Block]]) -> Block:
    """Merge blocks from a stored tensor's lists of entries (*layers*), oldest first, into one sorted block.

    An added column has each entry's layer number.
    """
    both = concatenate([Block(*block.arrays, np.full(len(block), layer, np.int16)) for layer, block in found])
    if found[0][0] == found[-1][0]:
        return both
    keys, order = stable_order(both.keys)
    return Block(keys, *(column[order] for column in both.columns))


def _fold(base: Block, uppers: Block, ways: Sequence[str], are_distinct: bool) -> Block:
    """Merge the newer entries `uppers` into `base`, a block of a store's oldest layer, combining equal keys' values.

    `are_distinct` says that no key occurs twice in `uppers`. Most keys are in one layer only, and `base`, which is the
    largest, is then copied only once.
    """
    if not len(uppers):
        return base
    if are_distinct:
        folded = inserted(base, uppers) if len(base) else Block(uppers.keys, uppers.values)
        if len(folded) == len(base) + len(uppers):
            return folded
    settled = _settled_values(base, uppers, ways)
    return inserted(base, settled) if len(base) else settled


class Against(Mapped):
    """A scan of `inner` whose blocks go through ``transform(other, task, blocks)``, to look their keys up in `other`.

    Narrowing it narrows both scans, so a task is sent only its own key range of each.
    """

    def __init__(self, inner: Scan, other: Scan, transform: Callable[[Scan, Task, Iterator[Block]], Iterator[Block]]):
        super().__init__(inner, partial(transform, other), inner.schema)
        self._given = inner, other, transform

    def narrow(self, low: int, high: int | None) -> Scan:
        inner, other, transform = self._given
        return Against(inner.narrow(low, high), other.narrow(low, high), transform)


class Layered(Interleaved):
    """A scan that merges the sorted layers of a stored tensor, combining the values of a key that is in several.

    The layers are given oldest first, each with the name of the rule, such as "sum", that combines it with older ones.
    """

    def __init__(self, schema: Schema, layers: Sequence[tuple[str, Scan]]) -> None:
        self._layers = [(existing, scan) for existing, scan in layers if scan.count]
        super().__init__(schema, [scan for _, scan in self._layers])

    def _fold_streams(self, bases: Iterator[Block], uppers: Iterator[Block]) -> Iterator[Block]:
        """Yield the blocks of the oldest layer, `bases`, merged with `uppers`, and combine the values of equal keys.

        `uppers` has the sorted entries of all later layers, with a column that numbers those layers from 0.
        """
        ways, base = [existing for existing, _ in self._layers[1:]], next(bases, None)
        for upper in uppers:
            are_distinct = group_starts(upper.keys) is None
            while upper:
                base = base or self.schema.empty()
                end = min(base.last, upper.last) if base else upper.last
                own, others = first_at_least(base.keys, end + 1), first_at_least(upper.keys, end + 1)
                yield _fold(base if own == len(base) else base[:own], upper[:others], ways, are_distinct)
                base, upper = base[own:] or next(bases, None), upper[others:]
        if base:
            yield base
            del base
            yield from bases

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._scans) < 2:
            return itertools.chain.from_iterable(scan.read(task) for scan in self._scans)
        # The base holds more than all the others together, and gets half of the room for reading.
        half, batch = replace(task, readers=2 * task.readers), task.batch(4 * self.schema.entry_bytes + 64)
        return self._fold_streams(self._scans[0].read(half), map(_stacked, aligned(half, self._scans[1:], batch)))

    def narrow(self, low: int, high: int | None) -> Scan:
        return Layered(self.schema, [(existing, scan.narrow(low, high)) for existing, scan in self._layers])

    def find(self, task: Task, keys: Array) -> Iterator[Block]:
        step = task.batch((2 + len(self._scans)) * self.schema.entry_bytes + 48)
        for start in range(0, len(keys), step):
            some = keys[start : start + step]
            found = [(i, each) for i, scan in enumerate(self._scans[1:]) for each in scan.find(task, some) if len(each)]
            bases = (block for scan in self._scans[:1] for block in scan.find(task, some) if len(block))
            yield from self._fold_streams(bases, map(_stacked, [found] if found else []))
