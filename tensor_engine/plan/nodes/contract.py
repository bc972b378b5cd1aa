"""Nodes that combine the entries of a tensor with those of another, or with rows of a dense operand."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.model import PLUS_TIMES, Array, Field, KeySpace, Semiring
from tensor_engine.plan.nodes.base import UNBOUNDED, Node, Unary
from tensor_engine.sources import Source


class Masking(NamedTuple):
    """Says how a sparse product uses its mask, a tensor whose stored cells are the only ones that are wanted.

    The mask's values do not matter. `axes` matches its axes to the product's, and `finite_in` makes it only a hint.
    """

    #: The mask's axis for each axis of the product.
    axes: Sequence[int]
    #: If this is set, the mask is only a hint: a cell outside it may be left out if it is finite in this type.
    finite_in: np.dtype[Any] | None = None


class Pair(Node):
    """A product of two sparse tensors, which pairs the entries that agree on their `shared` axes.

    Each pair gives ``function(left value, right value)``. `axes` gives the side (0 or 1) and the axis that each axis of
    the result comes from; with none it has one cell. If `is_summed`, pairs may meet in a cell, and are added up there.
    No left entry is in more than `partners` pairs. Pairs are added in the `semiring`, whose product `function` must be.
    With a `masking`, a third input is the mask.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        shared: Sequence[Sequence[int]],
        axes: Sequence[tuple[int, int]],
        function: Callable[[Array, Array], Array],
        fill: np.generic,
        label: str,
        is_summed: bool = False,
        partners: int = UNBOUNDED,
        semiring: Semiring = PLUS_TIMES,
        masking: Masking | None = None,
    ) -> None:
        self.shared, self.axes, self.function, self.label, self.is_summed = shared, axes, function, label, is_summed
        self.semiring, self.masking = semiring, masking
        left, right = (
            min(node.max_entries, math.prod(size for axis, size in enumerate(node.shape) if axis not in own))
            for node, own in zip(nodes[:2], shared, strict=True)
        )
        #: A bound on the number of pairs.
        self.max_pairs = min(nodes[0].max_entries * min(right, partners), nodes[1].max_entries * left)
        space = KeySpace([nodes[side].shape[axis] for side, axis in axes] or [1])
        parameters = shared, axes, function, fill, label, is_summed, partners, semiring, masking
        bound = min(self.max_pairs, nodes[2].max_entries) if masking and masking.finite_in is None else self.max_pairs
        super().__init__(nodes, parameters, space, fill, bound)
        self.order = self.row_major if is_summed else None

    def masked(self, mask: Node, masking: Masking) -> "Pair":
        """Return the same product with a `mask`, so that it need only be computed at the cells that the mask stores.

        `masking` matches the mask's axes to the product's, and says whether cells outside the mask may still be
        computed.
        """
        parameters: Any = *self.parameters[:-1], masking
        return Pair([*self.inputs[:2], mask], *parameters)


class RowProduct(Unary):
    """The product of a tensor and a dense operand, which has a dense row for each cell of the `kept` axes.

    Each entry is multiplied by a row of the source. The entry's `own` axes pick that row on the source's axes `theirs`,
    and the source's other axes make up the row. Products are added up in `dtype`. The entry is the first factor of the
    `semiring`.
    """

    def __init__(
        self,
        node: Node,
        own: Sequence[int],
        kept: Sequence[int],
        source: Source,
        theirs: Sequence[int],
        dtype: np.dtype[Any],
        semiring: Semiring = PLUS_TIMES,
    ) -> None:
        self.semiring, parameters = semiring, (own, kept, source, theirs, dtype, semiring)
        self.own, self.kept, self.source, self.theirs = list(own), list(kept), source, list(theirs)
        self.row_shape = [size for axis, size in enumerate(source.shape) if axis not in theirs]
        self.width = math.prod(self.row_shape)
        space, fill = KeySpace([node.shape[axis] for axis in kept] or [1]), semiring.identity_of(dtype)
        super().__init__([node], parameters, space, fill, node.max_entries, [Field(dtype, (self.width,))])
        self.order = self.row_major


class Factor(NamedTuple):
    """One dense operand of a `SampledProduct`, from which each entry of the sparse input takes a row.

    The entry's indices on its axes `own` pick that row, by indexing the source's axes `theirs`.
    """

    source: Source
    own: Sequence[int]
    theirs: Sequence[int]


class SampledProduct(Unary):
    """The product of two dense `factors`, computed only at the cells that the input stores."""

    def __init__(self, node: Node, factors: Sequence[Factor], dtype: np.dtype[Any], semiring: Semiring) -> None:
        super().__init__([node], (factors, dtype, semiring), node.space, semiring.identity_of(dtype), node.max_entries)
        self.factors, self.semiring, self.nnz = factors, semiring, node.nnz
        self.order = self.row_major if node.order == node.row_major else None


class Unfold(Unary):
    """The result of a `RowProduct`, whose values are dense rows, as an ordinary tensor with one value in each entry.

    Its axes are the sparse operand's axes that the product keeps, followed by the dense operand's that make up a row.
    If there are none of either, it has one cell.
    """

    def __init__(self, node: RowProduct) -> None:
        shape = [*node.shape[: len(node.kept)], *node.row_shape]
        super().__init__([node], (), KeySpace(shape or [1]), node.fill, node.max_entries * node.width)
        self.rows, self.order = node, self.row_major if node.width == 1 else None
