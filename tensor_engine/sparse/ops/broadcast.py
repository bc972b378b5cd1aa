"""Repeating a node's entries along axes of one cell."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tensor_engine.blocks import Block, batches
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Job, Task
from tensor_engine.sparse.node import Flow, Node
from tensor_engine.sparse.ops.base import Spooled, Unordered
from tensor_engine.sparse.ops.shape import reshape, sliced

_FEW_COPIES = 4


def broadcast_shapes(*given: Sequence[int]) -> tuple[int, ...]:
    """NumPy's own refuses shapes of many cells."""
    ndim = max(map(len, given), default=0)
    sizes = [set(sizes) - {1} for sizes in zip(*(padded(shape, ndim) for shape in given), strict=True)]
    if any(len(size) > 1 for size in sizes):
        raise ValueError(
            f"The shapes {' and '.join(str(tuple(shape)) for shape in given)} cannot be broadcast together."
        )
    return tuple(size.pop() if size else 1 for size in sizes)


def _repeat(source: KeySpace, target: KeySpace, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    axes = [axis for axis in range(target.ndim) if source.shape[axis] != target.shape[axis]]
    copies, batch = KeySpace(target.shape[axis] for axis in axes), task.batch(24 * target.ndim + 48)
    step = min(batch, copies.cells)
    for block in batches(blocks, batch // step):
        points = source.decode(block.keys, by_axis=True)
        for start in range(0, copies.cells, step):
            task.checkpoint()
            count = min(step, copies.cells - start)
            numbers = (
                np.arange(start, start + count, dtype=copies.dtype)
                if copies.words == 1
                else copies.array(range(start, start + count))
            )
            coords = points.repeat(count, axis=1)
            coords[axes] = np.tile(copies.decode(numbers, by_axis=True), len(block))
            yield Block(target.encode(*coords), block.values.repeat(count))


class Broadcast(Unordered):
    """`node` has as many axes."""

    def __init__(self, node: Node, shape: Sequence[int]) -> None:
        self._copies = math.prod(new for old, new in zip(node.shape, shape, strict=True) if old != new)
        # Work is planned by counts, and a bound that is far too high would be multiplied here.
        counted = Spooled(node) if node.nnz is None and self._copies > _FEW_COPIES else node
        super().__init__(KeySpace(shape), node.fill, [counted], node.most * self._copies)
        self.node, self.label = node, f"broadcast to {self.shape}"
        self.nnz = None if node.nnz is None else node.nnz * self._copies

    def flow(self, job: Job) -> Flow:
        if not self.most:
            return Flow(lambda length: iter(()), 0)
        return self.inputs[0].flow(job).then(partial(_repeat, self.node.space, self.space), self._copies)

    def pushed(self, ranges: Sequence[range]) -> Node:
        return broadcast(sliced(self.node, operand_ranges(self.node.shape, ranges)), tuple(map(len, ranges)))


def operand_ranges(shape: Sequence[int], ranges: Sequence[range]) -> list[range]:
    """The part of an operand of `shape` that is broadcast to a box."""
    return [range(1) if size == 1 else span for size, span in zip(shape, ranges, strict=True)]


def padded(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def broadcast(node: Node, shape: Sequence[int]) -> Node:
    node = node.node if isinstance(node, Broadcast) else node
    node = reshape(node, padded(node.shape, len(shape)))
    return node if node.shape == tuple(shape) else Broadcast(node, shape)


def tile(node: Node, repeats: Sequence[int]) -> Node:
    ndim = max(node.ndim, len(repeats))
    pairs = list(zip(padded(repeats, ndim), padded(node.shape, ndim), strict=True))
    apart = reshape(node, [size for _, length in pairs for size in (1, length)])
    return reshape(broadcast(apart, [size for pair in pairs for size in pair]), [times * size for times, size in pairs])
