"""Reducing axes: a scan if the kept ones lead, and otherwise a sort that combines."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.blocks import Block, Mapped, Scan, Schema, batches
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Job, Task
from tensor_engine.sort import combine_neighbours
from tensor_engine.sparse.node import Node, Outline
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.base import Blockwise, Derived, Grouped, Projection, sort
from tensor_engine.sparse.ops.pairs import distinct
from tensor_engine.sparse.ops.reducers import Position, Reducer

#: Makes a reducer from the fill value and the number of cells in each result.
MakeReducer: TypeAlias = Callable[[np.generic, int], Reducer]


def _lift(projection: Projection, reducer: Reducer, block: Block) -> Block:
    with np.errstate(all="ignore"):
        return Block(projection.keys(block.keys), *reducer.lift(block.values))


def _combine(reducer: Reducer, block: Block, starts: Array) -> tuple[Array, ...]:
    with np.errstate(all="ignore"):
        return reducer.combine(block, starts)


def _finish(reducer: Reducer, block: Block) -> Block:
    with np.errstate(all="ignore"):
        return Block(block.keys, reducer.finish(*block.columns))


def _combine_early(reducer: Reducer, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return combine_neighbours(blocks, partial(_combine, reducer))


def _with_positions(space: KeySpace, projection: Projection, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """The accumulators of `Position`, for whole rows along the last axis."""
    row, seen = -1, 0
    for block in batches(blocks, task.batch(8 * space.ndim + 128)):
        rows = Block(projection.keys(block.keys))
        indices, edges = space.decode(block.keys, by_axis=True)[-1], distinct(rows.keys)[1]
        ranks = np.arange(len(block)) - edges[:-1].repeat(np.diff(edges))
        ranks[: edges[1]] += seen if rows.first == row else 0
        row, seen = rows.last, int(ranks[-1]) + 1
        yield Block(rows.keys, block.values, indices, (indices == ranks).astype(np.int64))


class Reduced(Derived):
    """Has the `kept` axes, or one cell if there are none. The others have at least one cell."""

    def __init__(self, node: Node, kept: Sequence[int], make: MakeReducer, label: str) -> None:
        self._projection = projection = Projection(node.space, kept)
        self._reducer = reducer = make(node.fill, projection.group)
        with np.errstate(all="ignore"):
            fill = reducer.finish(*reducer.lift(np.array([node.fill])))[0]
        super().__init__(projection.target, fill, [node], node.most)
        self._node, self._kept, self._make, self.label = node, list(kept), make, label
        self._accumulators = Schema.of(self.space, *reducer.fields)
        # With one result, a scan would be one task, while the sort's tasks each combine their own piece.
        self._scans = isinstance(reducer, Position) or (
            projection.keeps_order and node.is_ordered and self.space.cells > 1
        )
        if not self._scans:
            self._reading = 0

    def make_scan(self, job: Job) -> Scan:
        reducer, projection, schema = self._reducer, self._projection, self._accumulators
        lift: Any = Blockwise(partial(_lift, projection, reducer), projection.entry_bytes + 3 * schema.entry_bytes)
        combine = partial(_combine, reducer)
        if self._scans:
            lift = partial(_with_positions, self._node.space, projection) if isinstance(reducer, Position) else lift
            scan: Scan = Grouped(self._node.scan(job), projection.group, lift, combine, schema)
        else:
            flow = self._node.flow(job).then(lift)
            if self._node.ndim - 1 not in self._kept:
                flow = flow.then(partial(_combine_early, reducer))
            scan = sort(job, flow, schema, combine)
        return Mapped(scan, Blockwise(partial(_finish, reducer), 4 * schema.entry_bytes), self.schema)

    def pushed(self, ranges: Sequence[range]) -> Node | None:
        if not self._kept:
            return None
        inner = [
            ranges[self._kept.index(axis)] if axis in self._kept else range(size)
            for axis, size in enumerate(self._node.shape)
        ]
        return Reduced(shapes.sliced(self._node, inner), self._kept, self._make, self.label)

    def outline(self, ordered: bool) -> Outline:
        sorts = [] if self._scans or self.space.cells == 1 else [self._node.most * self._accumulators.entry_bytes]
        return Outline(self.label, [(self._node, self._scans)], sorts)


def position(node: Node, axes: Sequence[int], ufunc: np.ufunc) -> Node:
    """The index of the first extreme value along the flattened `axes`, which have fewer than 2**63 cells."""
    kept = [axis for axis in range(node.ndim) if axis not in axes]
    shape = [*(node.shape[axis] for axis in kept), math.prod(node.shape[axis] for axis in axes)]
    rows = shapes.reshape(shapes.leading(node, kept), shape)
    return Reduced(
        rows, range(len(kept)), partial(Position, ufunc, dtype=np.dtype(np.intp)), f"arg{ufunc.__name__[:3]}"
    )
