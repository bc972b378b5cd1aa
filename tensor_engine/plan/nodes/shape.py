"""Nodes that select or move entries without changing their values. Each function makes one, or a simpler equivalent."""

import itertools
import math
from collections.abc import Callable, Sequence

from tensor_engine.model import Array, KeySpace, Span, leading, long_axes, normalized, padded
from tensor_engine.plan.nodes.base import Empty, Node, Unary


class Rearranging(Unary):
    """A node that selects or moves the entries of its one input."""

    keeps_values = True


class Reshape(Rearranging):
    """The input with another shape. This takes no work, since keys do not depend on the shape."""

    def __init__(self, node: Node, shape: Sequence[int]) -> None:
        super().__init__([node], (shape,), KeySpace(shape), node.fill, node.max_entries)
        old, new = long_axes(node.shape), long_axes(shape)
        #: If only axes of size 1 come or go, this maps each of the input's other axes to its new number.
        self.renamed = None
        if [node.shape[axis] for axis in old] == [shape[axis] for axis in new]:
            self.renamed = dict(zip(old, new, strict=True))
        self.nnz, self.order = node.nnz, self.row_major if node.order == node.row_major else None
        if node.order and self.renamed and not self.order:
            self.order = tuple(leading([self.renamed[axis] for axis in node.order if axis in old], self.ndim))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    node = node.input if isinstance(node, Reshape) else node
    return node if tuple(shape) == node.shape else Reshape(node, shape)


class Select(Rearranging):
    """The input's cells at chosen indices. `spans` has the indices for each axis, in ascending order."""

    def __init__(self, node: Node, spans: Sequence[Span]) -> None:
        super().__init__([node], (spans,), KeySpace(map(len, spans)), node.fill, node.max_entries)
        self.spans, self.order = tuple(spans), node.order


def select(node: Node, spans: Sequence[Span]) -> Node:
    if (shape := tuple(map(len, spans))) == node.shape:
        return node
    return Select(node, spans) if all(shape) and node.max_entries else Empty(shape, node.fill)


class Transpose(Rearranging):
    def __init__(self, node: Node, axes: Sequence[int]) -> None:
        super().__init__([node], (axes,), KeySpace(node.shape[axis] for axis in axes), node.fill, node.max_entries)
        self.axes, self.nnz = tuple(axes), node.nnz
        self.order = node.order and tuple(map(self.axes.index, node.order))


def transpose(node: Node, axes: Sequence[int]) -> Node:
    if isinstance(node, Transpose):
        axes, node = [node.axes[axis] for axis in axes], node.input
    if [axis for axis in axes if node.shape[axis] != 1] == long_axes(node.shape):
        return reshape(node, [node.shape[axis] for axis in axes])
    return Transpose(node, axes)


class Flip(Rearranging):
    def __init__(self, node: Node, axes: Sequence[int]) -> None:
        super().__init__([node], (axes,), node.space, node.fill, node.max_entries)
        self.axes, self.nnz = tuple(axes), node.nnz


def flip(node: Node, axes: Sequence[int]) -> Node:
    flipped = {axis for axis in axes if node.shape[axis] > 1}
    if isinstance(node, Flip):
        flipped, node = flipped ^ set(node.axes), node.input
    return Flip(node, sorted(flipped)) if flipped else node


class Filter(Rearranging):
    """The entries whose coordinates pass a test from `model/filters.py`."""

    def __init__(self, node: Node, test: Callable[[Array], Array], label: str) -> None:
        super().__init__([node], (test, label), node.space, node.fill, node.max_entries)
        self.test, self.label = test, label
        self.order = self.row_major if node.order == node.row_major else None


class Diagonal(Rearranging):
    """The cells with equal indices on two axes of one size. That index becomes the last axis."""

    def __init__(self, node: Node, first: int, second: int) -> None:
        others = [size for axis, size in enumerate(node.shape) if axis not in (first, second)]
        super().__init__([node], (first, second), KeySpace([*others, node.shape[first]]), node.fill, node.max_entries)
        self.first, self.second = first, second


def diagonal(node: Node, offset: int, first: int, second: int) -> Node:
    spans = [range(size) for size in node.shape]
    rows, columns = spans[first][max(0, -offset) :], spans[second][max(0, offset) :]
    spans[first], spans[second] = normalized(rows[: len(columns)]), normalized(columns[: len(rows)])
    return Diagonal(select(node, spans), first, second)


class Broadcast(Rearranging):
    """The input's entries repeated along its axes of size 1. The input has as many axes as the result."""

    def __init__(self, node: Node, shape: Sequence[int]) -> None:
        self.copies = math.prod(new for old, new in zip(node.shape, shape, strict=True) if old != new)
        super().__init__([node], (shape,), KeySpace(shape), node.fill, node.max_entries * self.copies)
        self.nnz = None if node.nnz is None else node.nnz * self.copies


def unbroadcast(node: Node, ndim: int) -> Node:
    """Return the input of `node` if that is a `Broadcast`, or else `node`, with axes of size 1 in front up to
    `ndim`.
    """
    node = node.input if isinstance(node, Broadcast) else node
    return reshape(node, padded(node.shape, ndim))


def broadcast(node: Node, shape: Sequence[int]) -> Node:
    node = unbroadcast(node, len(shape))
    return node if node.shape == tuple(shape) else Broadcast(node, shape)


def tile(node: Node, repeats: Sequence[int]) -> Node:
    ndim = max(node.ndim, len(repeats))
    pairs = list(zip(padded(repeats, ndim), padded(node.shape, ndim), strict=True))
    apart = reshape(node, [size for _, length in pairs for size in (1, length)])
    return reshape(broadcast(apart, [size for pair in pairs for size in pair]), [times * size for times, size in pairs])


class Concatenate(Node):
    """The inputs joined along an axis. They must have the same type and fill value."""

    keeps_values = True

    def __init__(self, nodes: Sequence[Node], axis: int) -> None:
        first, self.axis = nodes[0], axis
        edges = list(itertools.accumulate((node.shape[axis] for node in nodes), initial=0))
        #: Where each input lies along the axis.
        self.spans = list(itertools.starmap(range, itertools.pairwise(edges)))
        space = KeySpace((*first.shape[:axis], edges[-1], *first.shape[axis + 1 :]))
        super().__init__(nodes, (axis,), space, first.fill, sum(node.max_entries for node in nodes))
        counts = [node.nnz for node in nodes if node.nnz is not None]
        self.nnz = sum(counts) if len(counts) == len(nodes) else None
        self.order = first.order if all(node.order == first.order for node in nodes) else None


def concatenation(nodes: Sequence[Node], axis: int) -> Node:
    """Return a node that joins `nodes` along an axis.

    Nested concatenations are flattened, so that one built in a loop stays shallow.
    """
    nested = [node.inputs if isinstance(node, Concatenate) and node.axis == axis else [node] for node in nodes]
    return nodes[0] if len(nodes) == 1 else Concatenate(list(itertools.chain(*nested)), axis)
