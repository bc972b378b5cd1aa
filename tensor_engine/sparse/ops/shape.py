"""Operations that select or move the entries of one node, and leave their values alone."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from tensor_engine.blocks import Block, BlockList, Scan
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Job
from tensor_engine.sparse.node import Flow, Node, Outline
from tensor_engine.sparse.ops.base import Blockwise, Derived, Projection, Unordered, sort
from tensor_engine.sparse.window import Box, Span, Window, moved

#: The boxes of each node that are in use. A node that many paths lead to is then sliced, and computed, once.
_BOXES: WeakKeyDictionary[Node, WeakValueDictionary[tuple[range, ...], Node]] = WeakKeyDictionary()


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
    ranges = tuple(span for span in spans if isinstance(span, range))
    if len(ranges) < len(spans):
        return _Sliced(node, spans)
    known = _BOXES.setdefault(node, WeakValueDictionary())
    known[ranges] = box = known.get(ranges) or node.pushed(ranges) or _Sliced(node, spans)
    return box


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


class _Empty(Derived):
    nnz, label = 0, "no entries"

    def make_scan(self, job: Job) -> Scan:
        return BlockList(self.schema, ())


def empty(space: KeySpace, fill: np.generic) -> Node:
    return _Empty(space, fill, (), 0)
