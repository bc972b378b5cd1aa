"""Joining nodes along an axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

from tensor_engine.blocks import Piece, Scan, grouped
from tensor_engine.keys import KeySpace
from tensor_engine.runtime import Job, Need
from tensor_engine.sort import Merged
from tensor_engine.sparse.node import Flow, Node, Outline
from tensor_engine.sparse.ops.base import Derived, lean_scan, sort
from tensor_engine.sparse.ops.shape import sliced, tidy
from tensor_engine.sparse.window import Box, Window, below, moved

_MOST_INTERLEAVED = 8  # operands of a concatenation that are read in step; more go through the sort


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
            low, high = below(span, start), below(span, start + node.shape[self.axis])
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
