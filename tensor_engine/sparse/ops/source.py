"""Nodes as sources of the main job."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from tensor_engine.blocks import Block, Field, Piece, Scan, Schema, batches
from tensor_engine.dense import ROWS, Join, Source
from tensor_engine.keys import Array, KeySpace, locate
from tensor_engine.runtime import Job, Need, Task
from tensor_engine.sort import result_pieces
from tensor_engine.sparse.node import Flow, Node
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.base import Blockwise, Projection, searchable_scan, sort
from tensor_engine.sparse.ops.lookup import find_sorted, group_keys, joined
from tensor_engine.sparse.ops.pairs import groups_of


class _Rows:
    """A scan whose leading axes are those of the points."""

    def __init__(self, scan: Scan, node: Node, ndim: int) -> None:
        self._scan, self._fill, self._shape = scan, node.fill, node.shape[ndim:]
        self._points, self._cells = Projection(node.space, range(ndim)), Projection(node.space, range(ndim, node.ndim))

    def __call__(self, task: Task, keys: Array) -> Array:
        out = np.full((len(keys), math.prod(self._shape)), self._fill)
        for block in groups_of(task, self._scan, self._points.group, keys) if out.size else ():
            rows, found = locate(keys, self._points.keys(block.keys))
            out[rows[found], self._cells.keys(block.keys)[found]] = block.values[found]
        return out.reshape(len(keys), *self._shape)


def _attach(readers: Sequence[_Rows | None], entry_bytes: int, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Add a column for each reader. Where there is none, the block's next column goes."""
    for block in batches(blocks, task.batch(2 * entry_bytes + 32)):
        dense = iter(block.columns)
        yield Block(block.keys, *(read(task, block.keys) if read else next(dense) for read in readers))


def _request(points: KeySpace, requests: KeySpace, block: Block) -> Block:
    return Block(requests.encode(points.decode(block.values), block.keys.astype(np.int64)))


def _answer(found: Scan, points: Projection, rows: Projection, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in batches(blocks, task.batch(3 * found.schema.entry_bytes + points.entry_bytes + 48)):
        yield Block(rows.keys(block.keys).astype(ROWS.dtype), *find_sorted(task, found, points.keys(block.keys))[0])


class SparseJoin(Join):
    """A join with some nodes among its sources."""

    def __init__(self, sources: Sequence[Source | Node], axes: tuple[int, ...]) -> None:
        dense = [source for source in sources if isinstance(source, Source)]
        self._dense = Join(dense, axes) if dense else None
        self._nodes = [shapes.leading(source, axes) if isinstance(source, Node) else None for source in sources]
        shape = sources[0].shape
        self.space = KeySpace(shape[axis] for axis in axes)
        row = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        self.fields = tuple(Field(source.dtype, row) for source in sources)
        self._schema = Schema.of(self.space, *self.fields)

    @property
    def need(self) -> Need:
        rows = Need(4 * self._schema.entry_bytes, "the values of one point")
        return sum((each.need for each in (*self._nodes, self._dense) if each), rows)

    @property
    def is_resident(self) -> bool:
        return False

    def for_job(self, job: Job) -> Join:
        ready = copy.copy(self)
        ready._dense = self._dense and self._dense.for_job(job)
        return ready

    def sorted_pieces(self, job: Job, points: Scan) -> Iterator[Piece]:
        among = len(self._nodes) + 1
        readers = [
            _Rows(searchable_scan(job, node, among), node, self.space.ndim) if node else None for node in self._nodes
        ]
        pieces = self._dense.sorted_pieces(job, points) if self._dense else result_pieces(job, points, self._schema)
        return (piece.then(partial(_attach, readers, self._schema.entry_bytes)) for piece in pieces)

    def row_pieces(self, job: Job, pieces: Iterable[Piece], count: int | None) -> Iterator[Piece]:
        """Sort by point, look the distinct points up, and sort back by row."""
        if not count:
            return iter(())
        space, schema = KeySpace((*self.space.shape, count)), Schema.of(ROWS, *self.fields)
        asking = Blockwise(partial(_request, self.space, space), 8 * space.ndim + 32)
        requests = sort(job, Flow(lambda _: iter(pieces), count).then(asking), Schema.of(space))
        points, rows = Projection(space, range(self.space.ndim)), Projection(space, [self.space.ndim])
        answer = partial(_answer, joined(job, group_keys(requests, points), self), points, rows)
        return result_pieces(job, sort(job, Flow.of(requests).then(answer), schema), schema)
