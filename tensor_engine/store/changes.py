"""Writes the entries of an updated version, which may remove entries, move them and add a batch.

A version adds at most one layer. The layers that the change does not touch stay as they are, and the others are merged
with the batch. Small layers are merged too, which keeps the layers few.
"""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import DuplicateError
from tensor_engine.labels import Axis
from tensor_engine.model import (
    Block,
    Box,
    Field,
    KeySpace,
    Schema,
    Span,
    batches,
    below,
    duplicates_aggregator,
    filtered,
    locate,
    outside_box,
)
from tensor_engine.runtime import Job, Lifetime, Task
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.scan import Blocks, Mapped, Scan, cut
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.blocks.window import Window, grown
from tensor_engine.store.blocks.writer import Target
from tensor_engine.store.layers import Against, Layered
from tensor_engine.store.manifest import Layer
from tensor_engine.store.orders import Orders, orders_of
from tensor_engine.store.snapshot import Snapshot
from tensor_engine.store.writing import Draft, Written, part_length, write_entries


@dataclass(frozen=True)
class Change:
    """The entries to remove, move and add in order to turn one version of a stored tensor into the next.

    `space` has the shape of the new version, and `axes` has its axis names and labels.
    """

    space: KeySpace
    axes: Sequence[Axis]
    #: The stored entries in this box are removed. It has ascending positions for some axes, or is empty for no box.
    cleared: Mapping[int, Span] = field(default_factory=dict)
    #: For some axes, this holds the stored positions that stay and the ascending positions that they move to.
    moves: Mapping[int, tuple[Span, Span]] = field(default_factory=dict)
    #: `batch` holds the sorted entries to add, and `existing` says how each is combined with a stored value.
    batch: Scan | None = None
    existing: str = "sum"
    #: This is set if only the orders change. By default the new version has the orders of the previous one.
    orders: Orders | None = None


class StoredCellError(DuplicateError):
    """A batch has a cell that is already stored, and no rule says how to combine the two values."""


def _refuse_stored(space: KeySpace, stored: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Pass blocks on, and raise StoredCellError if `stored` has any of their keys."""
    for block in blocks:
        for found in filter(len, stored.find(task, block.keys)):
            raise StoredCellError(f"The cell {space.point(found.first)} is already stored.")
        yield block


def _add_stored(space: KeySpace, stored: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Add the stored value to each entry of `blocks`. Raise OverflowError if a total does not fit the type."""
    dtype = stored.schema.columns[0].dtype
    adding = duplicates_aggregator("sum", space, dtype)
    for block in batches(blocks, task.batch(2 * stored.schema.entry_bytes + 96)):
        pairs = np.zeros((len(block), 2), dtype)
        pairs[:, 0] = block.values
        for found in stored.find(task, block.keys):
            pairs[locate(block.keys, found.keys)[0], 1] = found.values
        lifted = adding.lift(Block(block.keys.repeat(2, axis=0), pairs.reshape(-1)))
        yield adding.finish(Block(block.keys, *adding.combine(lifted, np.arange(0, len(lifted), 2))))


def _look_up(whole: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield the entries that `whole` has for the keys of `blocks`."""
    for block in blocks:
        yield from whole.find(task, block.keys)


def _kept_layers(layers: Sequence[Layer], count: int) -> int:
    """Return how many of a store's oldest layers, its sorted lists of entries, stay when `count` entries are added.

    Each must hold more entries than all the layers above it together. So there are at most log2(entries) layers, and an
    entry is rewritten at most that many times.
    """
    kept = len(layers)
    for position in reversed(range(len(layers))):
        if layers[position].entries <= count:
            kept = position
        count += layers[position].entries
    return kept


def _is_apart(layers: Sequence[Layer], batch: BlockList, space: KeySpace) -> bool:
    """Return whether the key range of the new entries `batch` overlaps no stored list of entries in `layers`."""
    first, last = list(space.point(batch.first)), list(space.point(batch.last))
    return all(layer.last < first or last < layer.first for layer in layers)


def _outside(space: KeySpace, box: Mapping[int, Span], task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield the entries of `blocks` that lie outside `box`, which has the selected positions on some axes."""
    test = partial(outside_box, box)
    return (filtered(space, test, block) for block in batches(blocks, task.batch(16 * space.ndim + 48)))


def _unmoved(span: Span) -> int:
    """Return the length of the longest start of the ascending positions `span` that is exactly 0, 1, 2 and so on."""
    return bisect.bisect(range(len(span)), False, key=lambda place: span[place] != place)


class _Writer:
    """Applies a `Change` to the stored version `base`, and writes the new sorted list of entries (*layer*)."""

    def __init__(self, job: Job, base: Snapshot, change: Change) -> None:
        self._job, self._base, self._change, self._space = job, base, change, change.space
        self._schema = Schema.of(change.space, Field(base.dtype))
        #: These are the stored layers that have entries left, and the names of those that must be rewritten.
        self._layers: list[Layer] = []
        self._touched: set[str] = set()
        for layer in base.manifest.layers:
            left = self._after_clearing(layer) if change.cleared else [layer]
            if left is None or any(layer.shape[axis] > min(map(_unmoved, move)) for axis, move in change.moves.items()):
                self._touched.add(layer.name)
            self._layers += [layer] if left is None else left

    def _from_row(self, layer: Layer, row: int) -> Layer:
        """Return a stored list of entries, `layer`, without those before `row` on the first axis.

        One of its parts is read to count them.
        """
        space, entries = KeySpace(layer.shape), self._base.block_list(layer)
        low = space.offset([row, *[0] * (space.ndim - 1)])
        cut_part, *whole = entries.narrow(low, None).parts
        first, count = None, sum(part.count for part in whole)
        for block in BlockList(entries.schema, [cut_part], low).read(self._job.local_task()):
            first, count = block.first if first is None else first, count + len(block)
        assert first is not None
        return replace(layer, first=list(space.point(first)), entries=count)

    def _after_clearing(self, layer: Layer) -> list[Layer] | None:
        """Return what is left of a stored layer once the change has removed its cells, as a list of one layer or none.

        Return None if the remaining entries cannot use the layer's files as they are, and have to be written again.
        """
        box = self._change.cleared
        rows, (first, last) = box.get(0, range(layer.shape[0])), (layer.first[0], layer.last[0])
        count = below(rows, last + 1) - below(rows, first)
        inside = {axis: below(span, layer.shape[axis]) for axis, span in box.items() if axis}
        if not (count and all(inside.values())):
            return [layer]
        is_whole_rows = all(found == layer.shape[axis] for axis, found in inside.items())
        if not is_whole_rows or below(rows, first + count) - below(rows, first) < count:
            return None
        return [] if first + count > last else [self._from_row(layer, first + count)]

    def _scan(self, layer: Layer) -> Scan:
        """Return a scan of the entries of a stored layer that the change keeps, with their keys in the new version."""
        scan: Scan = self._base.block_list(layer)
        space, change = KeySpace(layer.shape), self._change
        if layer.name in self._touched and change.cleared:
            scan = Mapped(scan, partial(_outside, space, change.cleared), scan.schema)
        if layer.name not in self._touched or not change.moves:
            return grown(scan, space, self._space)
        old, new = list[Span](map(range, layer.shape)), list[Span](map(range, layer.shape))
        for axis, (kept, places) in change.moves.items():
            count = below(kept, layer.shape[axis])
            old[axis], new[axis] = kept[:count], places[:count]
        return (
            Window(scan, Box(space, old), Box(self._space, new)) if all(map(len, old)) else BlockList(self._schema, [])
        )

    def _stack(self, start: int = 0) -> list[tuple[str, Scan]]:
        return [(layer.existing, self._scan(layer)) for layer in self._layers[start:]]

    def _partitions(self, scan: Scan) -> Iterator[Blocks]:
        return cut(surveyed(self._job, scan), part_length(self._job, scan.count))

    def _hold(self, scan: Scan) -> Written:
        return write_entries(self._job, self._partitions(scan), self._schema, Target(Lifetime.JOB), scan.count)

    def _against_stored(self, batch: Scan, transform: Callable[..., Iterator[Block]]) -> Written:
        stored = Layered(self._schema, self._stack())
        return self._hold(Against(batch, stored, partial(transform, self._space)))

    def _held_batch(self) -> tuple[BlockList, str, bool, list[int] | None]:
        """Write the entries that the change adds to memory or scratch space, and return a tuple of four.

        It has the entries, the rule that combines them with stored values, whether it is certain that none of their
        cells is stored already, and the bounds of the new version's integer values or None. If integer sums might
        overflow, they are computed and checked here, and the rule becomes "replace". With the rule "error", a cell that
        is already stored raises StoredCellError.
        """
        scan, existing, bounds = self._change.batch, self._change.existing, self._base.manifest.bounds
        if scan is None:
            return BlockList(self._schema, []), existing, True, bounds
        batch = self._against_stored(scan, _refuse_stored) if existing == "error" else self._hold(scan)
        all_new = existing == "error" or not batch.entries.count
        all_new = all_new or (not self._change.moves and _is_apart(self._layers, batch.entries, self._space))
        if not (bounds and batch.bounds):
            return batch.entries, existing, all_new, None
        if existing == "sum" and not all_new:
            sums, limits = [bounds[0] + batch.bounds[0], bounds[1] + batch.bounds[1]], np.iinfo(self._base.dtype.name)
            if limits.min <= sums[0] and sums[1] <= limits.max:
                return batch.entries, existing, False, sums
            batch, existing = self._against_stored(batch.entries, _add_stored), "replace"
        assert batch.bounds
        return batch.entries, existing, all_new, [min(bounds[0], batch.bounds[0]), max(bounds[1], batch.bounds[1])]

    def run(self, draft: Draft) -> dict[str, Any]:
        """Apply the change, writing the added entries and any that must be rewritten to `draft` as one sorted list.

        Return a dict for the new version's manifest. It has the number of "entries" or None if that is unknown, the
        "bounds" of integer values, and the "layers", which are all of the version's sorted lists.
        """
        old, layers = self._base.manifest, self._layers
        batch, existing, all_new, bounds = self._held_batch()
        untouched = next((place for place, layer in enumerate(layers) if layer.name in self._touched), len(layers))
        added = batch.count + sum(layer.entries for layer in layers[untouched:])
        kept = _kept_layers(layers[:untouched], added) if added else len(layers)
        # No values are combined, so any rule is right. This one lets layers merge without reading the layers below
        # them.
        if all_new:
            existing = layers[-1].existing if len(layers) > 1 else existing.replace("error", "sum")
        merged: Scan = Layered(self._schema, [*self._stack(kept), (existing, batch)])
        if kept and any(layer.existing != existing for layer in layers[kept:]):
            whole = Layered(self._schema, [*self._stack(), (existing, batch)])
            merged, existing = Against(merged, whole, _look_up), "replace"
        new, written = draft.write_layer(
            self._partitions(merged), self._space, self._base.dtype, merged.count, existing
        )
        left, entries = layers[:kept] + new, None
        if len(left) < 2 or (all_new and old.entries == sum(layer.entries for layer in old.layers)):
            entries = sum(layer.entries for layer in left)
        elif all_new and old.entries is not None and not self._touched and layers == old.layers:
            entries = old.entries + batch.count
        return {"entries": entries, "bounds": bounds if kept else written.bounds, "layers": left}


def write_change(job: Job, draft: Draft, base: Snapshot, change: Change) -> dict[str, Any]:
    """Write to `draft` the files of the version that results from applying `change` to the stored version `base`.

    Return the members of its manifest that describe the entries, their copies in other sort orders, and the axes.
    Nothing is committed.
    """
    content = _Writer(job, base, change).run(draft)
    orders = orders_of(base.manifest) if change.orders is None else change.orders
    content["orders"] = draft.write_orders(orders, content["layers"], base.fill, base)
    return content | {"axes": draft.write_axes(change.axes, base.axes)}
