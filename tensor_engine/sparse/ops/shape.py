"""Operations that move entries and leave their values alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tensor_engine.blocks import Block, BlockList, Piece, Scan, batches, grouped
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Job, Need, Task
from tensor_engine.sort import Merged
from tensor_engine.sparse.node import Flow, Node, Outline
from tensor_engine.sparse.ops.base import Blockwise, Derived, Projection, Spooled, Unordered, lean_scan, sort
from tensor_engine.sparse.window import Box, Span, Window, moved

_FEW_COPIES = 4
_MOST_INTERLEAVED = 8  # operands of a concatenation that are read in step; more go through the sort


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


class _Kept(Derived):
    """A step that keeps whatever order its one input has."""

    def __init__(self, space: KeySpace, node: Node) -> None:
        super().__init__(space, node.fill, [node], node.most)
        self.node, self.is_ordered = node, node.is_ordered

    def outline(self, ordered: bool) -> Outline:
        return Outline(self.label, [(self.node, ordered)])


class _Reshaped(_Kept):
    """Row-major offsets do not depend on the shape."""

    def __init__(self, node: Node, shape: Sequence[int]) -> None:
        super().__init__(KeySpace(shape), node)
        self.nnz, self.label = node.nnz, f"reshape to {self.shape}"

    def make_scan(self, job: Job) -> Scan:
        return self.node.scan(job)

    def flow(self, job: Job) -> Flow:
        return self.node.flow(job)

    def pushed(self, ranges: Sequence[range]) -> Node | None:
        old, new = _long_axes(self.node.shape), _long_axes(self.shape)
        if [self.node.shape[axis] for axis in old] != [self.shape[axis] for axis in new] or not all(ranges):
            return None
        inner = [range(1)] * self.node.ndim
        for old_axis, new_axis in zip(old, new, strict=True):
            inner[old_axis] = ranges[new_axis]
        return reshape(sliced(self.node, inner), tuple(map(len, ranges)))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    node = node.node if isinstance(node, _Reshaped) else node
    return node if tuple(shape) == node.shape else _Reshaped(node, shape)


class _Sliced(_Kept):
    def __init__(self, node: Node, spans: Sequence[Span]) -> None:
        self._box = Box(node.space, spans)
        super().__init__(self._box.inner, node)
        self.label = f"select {self.shape} of {node.shape}"

    def make_scan(self, job: Job) -> Scan:
        if not self.is_ordered:
            return sort(job, self.flow(job), self.schema)
        return Window(self.node.scan(job), self._box, Box.whole(self.space))

    def flow(self, job: Job) -> Flow:
        if self.is_ordered:
            return super().flow(job)
        return self.node.flow(job).then(partial(moved, self._box, Box.whole(self.space)))

    def pushed(self, ranges: Sequence[range]) -> Node:
        return sliced(
            self.node, [span[r.start : r.stop : r.step] for span, r in zip(self._box.spans, ranges, strict=True)]
        )

    def outline(self, ordered: bool) -> Outline:
        sorts = [self.most * self.schema.entry_bytes] * (ordered and not self.is_ordered)
        return Outline(self.label, [(self.node, ordered and self.is_ordered)], sorts)


def sliced(node: Node, spans: Sequence[Span]) -> Node:
    """The cells at ascending indices of each axis. Ranges are passed on toward the stored blocks."""
    if tuple(map(len, spans)) == node.shape:
        return node
    ranges = [span for span in spans if isinstance(span, range)]
    return (node.pushed(ranges) if len(ranges) == len(spans) else None) or _Sliced(node, spans)


class _Transposed(Unordered):
    def __init__(self, node: Node, axes: Sequence[int]) -> None:
        self._projection = Projection(node.space, axes)
        super().__init__(self._projection.target, node.fill, [node], node.most)
        self.node, self.axes, self.nnz, self.label = node, tuple(axes), node.nnz, f"transpose {tuple(axes)}"

    def flow(self, job: Job) -> Flow:
        return self.node.flow(job).then(self._projection.transform)

    def pushed(self, ranges: Sequence[range]) -> Node:
        return transpose(sliced(self.node, [ranges[self.axes.index(axis)] for axis in range(self.ndim)]), self.axes)


def transpose(node: Node, axes: Sequence[int]) -> Node:
    if isinstance(node, _Transposed):
        axes, node = list(map(node.axes.__getitem__, axes)), node.node
    if Projection(node.space, axes).keeps_order:
        return reshape(node, [node.shape[axis] for axis in axes])
    return _Transposed(node, axes)


def leading(node: Node, axes: Sequence[int]) -> Node:
    """With `axes` first, and the others after them in their order."""
    return transpose(node, [*axes, *(axis for axis in range(node.ndim) if axis not in axes)])


def _flip(space: KeySpace, axes: Sequence[int], block: Block) -> Block:
    coords = space.decode(block.keys, by_axis=True)
    for axis in axes:
        np.subtract(space.shape[axis] - 1, coords[axis], out=coords[axis])
    return Block(space.encode(*coords), block.values)


class _Flipped(Unordered):
    def __init__(self, node: Node, axes: Sequence[int]) -> None:
        super().__init__(node.space, node.fill, [node], node.most)
        self.node, self.axes, self.nnz, self.label = node, sorted(axes), node.nnz, f"flip axes {tuple(axes)}"

    def flow(self, job: Job) -> Flow:
        return self.node.flow(job).then(Blockwise(partial(_flip, self.space, self.axes), 8 * self.ndim + 32))

    def pushed(self, ranges: Sequence[range]) -> Node:
        inner = [
            range(size - 1, -1, -1)[span.start : span.stop : span.step][::-1] if axis in self.axes else span
            for axis, (span, size) in enumerate(zip(ranges, self.shape, strict=True))
        ]
        return flip(sliced(self.node, [tidy(span) for span in inner]), self.axes)


def tidy(span: range) -> range:
    """The same ascending indices, with bounds that are not negative and a step that is no longer than needed."""
    return range(span[0], span[-1] + 1, span.step if len(span) > 1 else 1) if span else range(0)


def flip(node: Node, axes: Sequence[int]) -> Node:
    flipped = {axis for axis in axes if node.shape[axis] > 1}
    if isinstance(node, _Flipped):
        flipped, node = flipped ^ set(node.axes), node.node
    return _Flipped(node, sorted(flipped)) if flipped else node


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


def _on_diagonal(space: KeySpace, first: int, second: int, target: KeySpace, block: Block) -> Block:
    coords = space.decode(block.keys, by_axis=True)
    rows = np.flatnonzero(coords[first] == coords[second])
    axes = [*(axis for axis in range(space.ndim) if axis not in (first, second)), first]
    return Block(target.encode(*(coords[axis][rows] for axis in axes)), block.values[rows])


class _Diagonal(Unordered):
    label = "diagonal"

    def __init__(self, node: Node, first: int, second: int) -> None:
        others = [size for axis, size in enumerate(node.shape) if axis not in (first, second)]
        super().__init__(KeySpace([*others, node.shape[first]]), node.fill, [node], node.most)
        self._select = partial(_on_diagonal, node.space, first, second, self.space)

    def flow(self, job: Job) -> Flow:
        return self.inputs[0].flow(job).then(Blockwise(self._select, 16 * self.ndim + 48))


def diagonal(node: Node, offset: int, first: int, second: int) -> Node:
    """It becomes the last axis."""
    spans = [range(size) for size in node.shape]
    rows, columns = spans[first][max(0, -offset) :], spans[second][max(0, offset) :]
    spans[first], spans[second] = tidy(rows[: len(columns)]), tidy(columns[: len(rows)])
    return _Diagonal(sliced(node, spans), first, second)


class _Concatenated(Derived):
    """The nodes have one type and one fill value."""

    label = "concatenate"

    def __init__(self, nodes: Sequence[Node], axis: int) -> None:
        first, self.axis = nodes[0], axis
        self._edges = [0, *itertools.accumulate(node.shape[axis] for node in nodes)]
        space = KeySpace((*first.shape[:axis], self._edges[-1], *first.shape[axis + 1 :]))
        super().__init__(space, first.fill, (), sum(node.most for node in nodes))
        self.inputs = tuple(nodes)
        counts = [node.nnz for node in nodes if node.nnz is not None]
        self.nnz = sum(counts) if len(counts) == len(nodes) else None
        #: How many of them are read in step.
        self._depth = len(nodes) if math.prod(self.shape[:axis]) > 1 else 1
        self.is_ordered = self._depth <= _MOST_INTERLEAVED and all(node.is_ordered for node in nodes)
        if self.is_ordered:
            self._reading = sum(sorted(node.reading for node in nodes)[-self._depth - 1 :])
        self.require(Need(self._reading, "a block of each stored operand"), *(node.need for node in nodes))

    def _boxes(self) -> Iterator[tuple[Node, Box, Box]]:
        for node, start in zip(self.inputs, self._edges, strict=False):
            whole = Box.whole(node.space)
            spans = [*whole.spans]
            spans[self.axis] = range(start, start + node.shape[self.axis])
            if node.most:
                yield node, whole, Box(self.space, spans)

    def make_scan(self, job: Job) -> Scan:
        if not self.is_ordered:
            return sort(job, self.flow(job), self.schema)
        scans = [Window(lean_scan(job, node, self._depth), source, target) for node, source, target in self._boxes()]
        return Merged(self.schema, scans, None, self._depth)

    def flow(self, job: Job) -> Flow:
        flows = [node.flow(job).then(partial(moved, source, target)) for node, source, target in self._boxes()]
        counts = [flow.count for flow in flows if flow.count is not None]

        def pieces(length: int) -> Iterator[Piece]:
            return grouped((piece for flow in flows for piece in flow.pieces(length)), length)

        return Flow(pieces, sum(counts) if len(counts) == len(flows) else None)

    def pushed(self, ranges: Sequence[range]) -> Node:
        span = ranges[self.axis]
        parts: list[Node] = []
        for node, start in zip(self.inputs, self._edges, strict=False):
            low, high = (
                len(range(span.start, min(edge, span.stop), span.step))
                for edge in (start, start + node.shape[self.axis])
            )
            own = range(span.start - start, span.stop - start, span.step)[low:high]
            if own or not (parts or span):
                parts.append(sliced(node, [*ranges[: self.axis], tidy(own), *ranges[self.axis + 1 :]]))
        return concatenate(parts, self.axis)

    def outline(self, ordered: bool) -> Outline:
        sorts = [self.most * self.schema.entry_bytes] * (ordered and not self.is_ordered)
        return Outline(self.label, [(node, ordered and self.is_ordered) for node in self.inputs], sorts)


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    """One that grows in a loop stays flat."""
    nested = [node.inputs if isinstance(node, _Concatenated) and node.axis == axis else [node] for node in nodes]
    return nodes[0] if len(nodes) == 1 else _Concatenated(list(itertools.chain(*nested)), axis)


class _Empty(Derived):
    nnz, label = 0, "no entries"

    def make_scan(self, job: Job) -> Scan:
        return BlockList(self.schema, ())


def empty(space: KeySpace, fill: np.generic) -> Node:
    return _Empty(space, fill, (), 0)
