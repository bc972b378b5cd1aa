"""The contraction of a node with a dense operand: each entry times a row of that operand, added to a row."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.blocks import Block, BlockList, Field, Mapped, Scan, Schema, batches, cut, deliver
from tensor_engine.dense import Join, Source, boxes
from tensor_engine.keys import Array, KeySpace, LazyModule
from tensor_engine.runtime import Engine, Job, Need, Task
from tensor_engine.sort import piece_size, sum_columns
from tensor_engine.sparse.node import Flow, Node, Outline
from tensor_engine.sparse.ops import shape as shapes
from tensor_engine.sparse.ops.base import Blockwise, Derived, Grouped, Projection, sort
from tensor_engine.sparse.ops.lookup import find_sorted, group_keys, is_loadable, joined, load
from tensor_engine.sparse.ops.pairs import distinct

kernels = LazyModule("tensor_engine.sparse.ops.product_kernels")


def _multiply(
    matrix: Array, sources: Projection, targets: Projection, dtype: np.dtype[Any], task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    """For entries in the order of their targets."""
    most_rows = task.batch(3 * matrix.shape[1] * dtype.itemsize)
    for block in batches(blocks, batch := task.batch(64), batch // 2):
        keys, edges = distinct(targets.keys(block.keys))
        rows, values = sources.keys(block.keys), block.values.astype(dtype)
        for start in range(0, len(keys), most_rows):
            some = edges[start : start + most_rows + 1]
            span, out = slice(some[0], some[-1]), np.zeros((len(some) - 1, matrix.shape[1]), dtype)
            kernels.add_rows(
                np.arange(len(out), dtype=np.uint32).repeat(np.diff(some)), rows[span], values[span], matrix, out
            )
            yield Block(keys[start : start + most_rows], out)


def _scatter(
    matrix: Array, sources: Projection, targets: Projection, dtype: np.dtype[Any], task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    """For entries in any order, whose targets all fit in memory."""
    out, touched = np.zeros((targets.target.cells, matrix.shape[1]), dtype), np.zeros(targets.target.cells, bool)
    for block in batches(blocks, task.batch(64)):
        keys = targets.keys(block.keys)
        touched[keys] = True
        kernels.add_rows(keys, sources.keys(block.keys), block.values.astype(dtype), matrix, out)
    found, step = np.flatnonzero(touched), task.batch(2 * out.strides[0])
    for start in range(0, len(found), step):
        yield Block(found[start : start + step].astype(targets.target.dtype), out[found[start : start + step]])


def _multiply_found(
    rows: Scan, sources: Projection, targets: Projection, field: Field, task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    """For entries in the order of their sources."""
    for block in batches(blocks, task.batch(4 * field.nbytes + 64)):
        (found,), _ = find_sorted(task, rows, sources.keys(block.keys))
        with np.errstate(all="ignore"):
            products = found.reshape(len(block), -1).astype(field.dtype) * block.values.astype(field.dtype)[:, None]
        yield Block(targets.keys(block.keys), products)


def _spread(rows: KeySpace, width: int, block: Block) -> Block:
    coords = rows.decode(block.keys, by_axis=True).repeat(width, axis=1)
    keys = KeySpace((*rows.shape, width)).encode(*coords, np.tile(np.arange(width), len(block)))
    return Block(keys, block.values.reshape(-1))


class DenseProduct(Derived):
    """Its axes are the node's `kept` ones, then the source's that are not `shared`, or else one of one cell.

    `shared` pairs axes of the node with axes of the source. `dtype` is one to accumulate in.
    """

    label = "multiply by a dense operand"

    def __init__(
        self, node: Node, source: Source, shared: Sequence[tuple[int, int]], kept: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        self._node, self._source, self._kept = node, source, list(kept)
        self._own, self._theirs = [own for own, _ in shared], [theirs for _, theirs in shared]
        self._free = [axis for axis in range(source.ndim) if axis not in self._theirs]
        self.row_space = Projection(node.space, kept).target
        self._width = math.prod(source.shape[axis] for axis in self._free)
        shape = [*(node.shape[axis] for axis in kept), *(source.shape[axis] for axis in self._free)]
        super().__init__(KeySpace(shape or [1]), dtype.type(0), [node], node.most * self._width)
        self._rows = Schema.of(self.row_space, Field(dtype, (self._width,)))
        self.row_axes, self.is_ordered = len(kept), self._width == 1
        self.require(
            Need(
                self._reading + source.need.nbytes + 8 * self._rows.entry_bytes, f"a chunk and a row of {source.label}"
            )
        )

    def _matrix(self, job: Job) -> Array | None:
        """The source with a row for each cell of its shared axes, if that can be had in memory."""
        if self._own and not is_loadable(self._source, job):
            return None
        array = load(self._source).transpose(self._theirs + self._free)
        usable = array.dtype not in (np.float16, np.uint64) and array.flags.aligned
        if not (usable and array.flags.c_contiguous):
            dtype = array.dtype if usable else self.dtype
            if array.size * dtype.itemsize > job.memory // 2 and self._own:
                return None
            array = np.array(array, dtype, order="C")
        matrix = array.reshape(-1, self._width)
        matrix.flags.writeable = False
        return matrix

    def rows(self, job: Job) -> Scan:
        """A row of the result for each cell of the kept axes that has entries."""
        node, own, kept, schema = self._node, self._own, self._kept, self._rows
        if not self.most:
            return BlockList(schema, ())
        matrix = self._matrix(job)
        small = self.row_space.cells * schema.entry_bytes <= job.memory // 4
        if matrix is not None and small and not (shapes.leading(node, kept).is_ordered and self.row_space.cells > 1):
            steps = partial(_scatter, matrix, Projection(node.space, own), Projection(node.space, kept), self.dtype)
            flow = node.flow(job).then(steps)
            length = max(2**16, min((flow.count or 2**62) // job.parallel + 1, 2**24))
            return sort(job, Flow(lambda _: flow.pieces(length), None), schema, sum_columns)
        first = own if matrix is None else kept
        order = [*first, *(axis for axis in range(node.ndim) if axis not in first)]
        turned = shapes.transpose(node, order)
        sources, targets = (Projection(turned.space, [order.index(axis) for axis in axes]) for axes in (own, kept))
        scan = turned.scan(job)
        if matrix is not None:
            return Grouped(
                scan, targets.group, partial(_multiply, matrix, sources, targets, self.dtype), sum_columns, schema
            )
        found = joined(job, group_keys(scan, sources), Join([self._source], tuple(self._theirs)))
        return sort(
            job,
            Flow.of(scan).then(partial(_multiply_found, found, sources, targets, schema.columns[0])),
            schema,
            sum_columns,
        )

    def _spreading(self) -> Blockwise:
        return Blockwise(partial(_spread, self.row_space, self._width), self._width * (8 * self.row_space.ndim + 48))

    def flow(self, job: Job) -> Flow:
        return Flow.of(self.rows(job)).then(self._spreading(), self._width)

    def make_scan(self, job: Job) -> Scan:
        if self._width == 1:
            return Mapped(self.rows(job), self._spreading(), self.schema)
        return sort(job, self.flow(job), self.schema)

    def outline(self, ordered: bool) -> Outline:
        sorts = [self.most * self.schema.entry_bytes] * (ordered and self._width > 1)
        return Outline(self.label, [(shapes.leading(self._node, self._kept), True)], sorts)


def _blocks(job: Job, node: Node) -> tuple[int, Iterator[Block]]:
    """How many leading axes the keys are of, and the blocks. Each value is all the cells of the other axes."""
    scan, axes = (node.rows(job), node.row_axes) if isinstance(node, DenseProduct) else (node.scan(job), node.ndim)
    rows = math.prod(node.shape[:axes])
    # A scan counts the entries that are combined into its rows, of which a piece can then take more.
    per_row = max(1, scan.count // max(1, rows) // 4)
    pieces = cut(scan, piece_size(job, scan.count, min(job.result_bytes() // scan.schema.entry_bytes * per_row, 2**23)))
    return axes, deliver(job, "multiply", pieces, scan.schema, scan.count)


def write_dense(node: Node, order: Sequence[int], out: Any, engine: Engine, *, is_zeroed: bool) -> None:
    """Write a node whose fill value is zero to an array whose axis i is its axis ``order[i]``."""
    with Job(engine, node.need) as job, np.errstate(all="ignore"):
        axes, blocks = _blocks(job, node)
        space, rest = KeySpace(node.shape[:axes] or [1]), node.shape[axes:]
        if is_zeroed:
            view = out.transpose(np.argsort(order))
            for block in batches(blocks, job.local_task().batch(8 * axes + 16 * math.prod(rest))):
                (view if axes else view[None])[tuple(space.decode(block.keys, by_axis=True))] = block.values.reshape(
                    -1, *rest
                )
            return
        # Boxes that are each a key range, so that the output is written once and in order.
        ahead = next(blocks, None)
        for box in boxes(space.shape, engine.memory // 32 // (out.dtype.itemsize * math.prod(rest))):
            shape, low = [span.stop - span.start for span in box], space.offset(span.start for span in box)
            cells, high = np.zeros((math.prod(shape), *rest), out.dtype), low + math.prod(shape)
            while ahead is not None and ahead.first < high:
                inside = ahead.between(low, high)
                cells[inside.keys - inside.keys.dtype.type(low)] = inside.values.reshape(-1, *rest)
                ahead = ahead[len(inside) :] if len(inside) < len(ahead) else next(blocks, None)
            place = [*box[:axes], *[slice(None)] * len(rest)]
            out[tuple(place[axis] for axis in order)] = cells.reshape(*shape[:axes], *rest).transpose(order)
