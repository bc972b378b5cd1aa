"""Pairing the entries of two nodes that agree on some axes: the join under contractions and index arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensor_engine.blocks import Block, Piece, Scan, batches, key_ranges
from tensor_engine.keys import Array, KeySpace, group_starts, is_sorted, key_at, locate, stable_order
from tensor_engine.runtime import Job, Task
from tensor_engine.sort import sum_columns
from tensor_engine.sparse.node import Flow, Node, Outline
from tensor_engine.sparse.ops.base import Projection, Unordered, searchable_scan, sort
from tensor_engine.sparse.ops.shape import leading

_SKIPPED = 2**16  # entries that make it worth looking up each group by itself
_FEW = 2**17  # entries that may be read again for each batch of the other side


def distinct(keys: Array) -> tuple[Array, Array]:
    """The distinct ones of some sorted keys, and where each one's stretch starts, followed by the end."""
    starts = group_starts(keys)
    if starts is None:
        return keys, np.arange(len(keys) + 1)
    return keys.take(starts, axis=0), np.append(starts, len(keys))


def groups_of(task: Task, scan: Scan, group: int, wanted: Array) -> Iterator[Block]:
    """At least the entries whose key divided by `group` is among the sorted, distinct `wanted`."""
    if group == 1:
        return filter(len, scan.find(task, wanted))
    span = scan.narrow(key_at(wanted, 0) * group, (key_at(wanted, -1) + 1) * group)
    if len(wanted) * _SKIPPED >= span.count:
        return span.read(task)
    keys = (key_at(wanted, position) for position in range(len(wanted)))
    return (block for key in keys for block in span.narrow(key * group, (key + 1) * group).read(task))


def _matches(wanted: Array, edges: Array, keys: Array, batch: int) -> Iterator[tuple[Array, Array]]:
    """Each of the sorted `keys` with each row of its stretch of `wanted`: those rows, and the keys' own."""
    positions, found = locate(wanted, keys)
    rows = np.flatnonzero(found)
    firsts = edges[positions[rows]]
    lengths = edges[positions[rows] + 1] - firsts
    ends = lengths.cumsum()
    for start in range(0, int(ends[-1]) if len(rows) else 0, batch):
        stop = min(start + batch, int(ends[-1]))
        some = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
        begins = ends[some] - lengths[some]
        counts = np.minimum(ends[some], stop) - np.maximum(begins, start)
        yield np.arange(start, stop) + (firsts[some] - begins).repeat(counts), rows[some].repeat(counts)


@dataclass(frozen=True)
class _Pairing:
    """The outer side is taken a batch at a time, and the inner side is read for each, so no group is ever held."""

    spaces: tuple[KeySpace, KeySpace]  # outer, inner
    shared: tuple[Projection, Projection]
    axes: Sequence[tuple[int, int]]  # the side and the axis that each axis of the result comes from
    target: KeySpace
    function: Callable[[Array, Array], Array]
    swapped: bool
    inner: Scan

    def __call__(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        batch = task.batch(8 * (self.spaces[0].ndim + self.spaces[1].ndim + self.target.ndim) + 128)
        for outer in batches(blocks, batch):
            keys = self.shared[0].keys(outer.keys)
            if not is_sorted(keys):
                keys, order = stable_order(keys.copy())
                outer = outer.take(order)
            wanted, edges = distinct(keys)
            outer_coords = self.spaces[0].decode(outer.keys, by_axis=True)
            for inner in batches(groups_of(task, self.inner, self.shared[1].group, wanted), batch):
                coords = outer_coords, self.spaces[1].decode(inner.keys, by_axis=True)
                for rows in _matches(wanted, edges, self.shared[1].keys(inner.keys), batch):
                    task.checkpoint()
                    axes = [coords[side][axis].take(rows[side]) for side, axis in self.axes]
                    values = outer.values.take(rows[0]), inner.values.take(rows[1])
                    with np.errstate(all="ignore"):
                        result = self.function(*(values[::-1] if self.swapped else values))
                    yield Block(self.target.encode(*axes) if axes else np.zeros(len(result), np.uint32), result)


class Paired(Unordered):
    """An entry ``function(left value, right value)`` for each two entries that agree on their `shared` axes.

    `axes` gives the side (0 or 1) and the axis that each axis of the result comes from; with none it has one cell.
    If `summed`, pairs may meet in a cell, and are added up there.
    """

    def __init__(
        self,
        nodes: tuple[Node, Node],
        shared: tuple[Sequence[int], Sequence[int]],
        axes: Sequence[tuple[int, int]],
        function: Callable[[Array, Array], Array],
        fill: np.generic,
        *,
        summed: bool = False,
        label: str,
    ) -> None:
        groups = [Projection(node.space, own).group for node, own in zip(nodes, shared, strict=True)]
        most = min(nodes[0].most * min(groups[1], nodes[1].most), nodes[1].most * min(groups[0], nodes[0].most))
        super().__init__(KeySpace([nodes[side].shape[axis] for side, axis in axes] or [1]), fill, nodes, most)
        self._function, self._summed, self.label, self.is_ordered = function, summed, label, summed
        # The inner side must be sorted by the shared axes. So must the outer, unless the inner is short.
        ordered = [leading(node, own) for node, own in zip(nodes, shared, strict=True)]
        small = int(nodes[1].most < nodes[0].most)
        inner = 1 - small if ordered[1 - small].is_ordered else small
        self._loose = nodes[inner].most <= _FEW and not ordered[1 - inner].is_ordered
        self._swapped, self._inner, self._outer = inner == 0, ordered[inner], ordered[1 - inner]
        self._width = len(shared[0])

        def place(side: int, axis: int) -> tuple[int, int]:
            order = [*shared[side], *(i for i in range(nodes[side].ndim) if i not in shared[side])]
            return int(side == inner), order.index(axis)

        self._axes = [place(*axis) for axis in axes]

    def _pairs(self, job: Job) -> Flow:
        if not self.most:
            return Flow(lambda length: iter(()), 0)
        inner, spaces = searchable_scan(job, self._inner, 2), (self._outer.space, self._inner.space)
        shared = Projection(spaces[0], range(self._width)), Projection(spaces[1], range(self._width))
        pairing = partial(_Pairing, spaces, shared, self._axes, self.space, self._function, self._swapped)
        if self._loose:
            return Flow(self._outer.flow(job).then(pairing(inner)).pieces, None)
        outer = self._outer.scan(job)

        def pieces(length: int) -> Iterator[Piece]:
            size = min(length * outer.count // (outer.count + inner.count + 1), -(-outer.count // job.parallel))
            for low, high, count in key_ranges(outer, max(1, size, min(outer.count, _SKIPPED // (inner.count + 1)))):
                stop = None if high is None else (high // shared[0].group + 1) * shared[1].group
                part = inner.narrow(low // shared[0].group * shared[1].group, stop)
                yield Piece(outer.narrow(low, high).read, count).then(pairing(part))

        return Flow(pieces, None)

    def flow(self, job: Job) -> Flow:
        return Node.flow(self, job) if self._summed else self._pairs(job)

    def make_scan(self, job: Job) -> Scan:
        return sort(job, self._pairs(job), self.schema, sum_columns if self._summed else None)

    def outline(self, ordered: bool) -> Outline:
        sorts = [self.most * self.schema.entry_bytes] * (ordered or self._summed)
        return Outline(self.label, [(self._outer, not self._loose), (self._inner, True)], sorts)
