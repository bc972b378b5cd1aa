"""Deciding which entries of a matrix are the edges of its graph, and checking their weights."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.api.graph_inputs import node_name
from tensor_engine.model import means_no_value
from tensor_engine.plan import Node, Pair, RowProduct, SampledProduct, TopK, Within, Without, walk
from tensor_engine.plan.nodes.elementwise import Elementwise
from tensor_engine.tensor import BaseTensor, TensorT
from tensor_engine.tensor.backgrounds.operands import PICKING


class _Zeros(Enum):
    """Whether an adjacency matrix's stored zeros are edges, are left over from arithmetic, or may be either."""

    EDGES = auto()  # The caller gave them as weights.
    LEFT_OVER = auto()  # Arithmetic left them where it removed edges.
    UNKNOWN = auto()


def _is_infinite(fill: Any) -> bool:
    return means_no_value(fill) and not np.isnan(fill)


def _zeros_of_node(node: Node, found: Mapping[Node, _Zeros]) -> _Zeros:
    """Return whether the zeros that a plan node stores count as graph edges. `found` has the answer for its inputs."""
    given = {found[each] for each in node.inputs if each.max_entries}
    if node.dtype == bool or node.is_deferred:
        return _Zeros.LEFT_OVER
    if isinstance(node, Elementwise):
        is_alone = len(node.inputs) == 1 and all(len(step.arguments) < 2 for step in node.steps)
        return found[node.inputs[0]] if is_alone else _Zeros.LEFT_OVER
    if node.history.is_built or node.history.duplicates:
        return _Zeros.EDGES
    if isinstance(node, TopK | Within | Without) or (isinstance(node, Pair) and node.label == PICKING):
        return found[node.inputs[0]]
    if node.keeps_values:
        return given.pop() if len(given) == 1 else _Zeros.UNKNOWN
    is_product = isinstance(node, Pair | RowProduct | SampledProduct)
    return _Zeros.LEFT_OVER if node.fill == 0 and (is_product or given == {_Zeros.LEFT_OVER}) else _Zeros.UNKNOWN


def _zeros_of(a: BaseTensor) -> _Zeros:
    if _is_infinite(a.fill_value):
        return _Zeros.EDGES
    found: dict[Node, _Zeros] = {}
    for node in walk([a._lazy]):
        found[node] = _zeros_of_node(node, found)
    return found[a._lazy]


def _first_edge(a: BaseTensor, place: Any) -> str:
    """Return "The edge from node x to node y" for an error message, given its position in the flattened matrix."""
    row, column = divmod(int(place), len(a))
    return f"The edge from node {node_name(a, row)} to node {node_name(a, column)}"


def _nan_error(a: BaseTensor, problem: str, may_be_edges: bool) -> ValueError:
    absent = "a.fill_value" if _is_infinite(a.fill_value) else "0"
    advice = f"To leave those cells out of the graph, pass te.where(np.isnan(a), {absent}, a)."
    keeping = " To count every entry as an edge of weight 1, pass a.map_stored(np.ones_like)."
    return ValueError(f"{problem}, and NaN is not taken as an edge. {advice}{keeping * may_be_edges}")


def _check_no_zeros(a: BaseTensor, edges: BaseTensor) -> None:
    """Raise if any edge between two different nodes has the weight zero."""
    zeros = edges.map_stored(np.logical_not).prune().persist()
    if count := zeros.nnz and zeros.nnz - zeros.diagonal().nnz:
        dropping = "a.prune()" if a.fill_value == 0 else "a.with_fill_value(0).prune()"
        keeping = f"a{'' if a.dtype.kind in 'fc' else '.astype(float)'}.with_fill_value(np.inf)"
        raise ValueError(
            f"The matrix stores zeros ({count:,} of them), and the way it was computed or saved does not tell whether "
            f"they are edges. If they are not, pass {dropping}. If they are edges of weight zero, pass {keeping}."
        )


def edges_of(a: TensorT, *, for_negative: str | None = None, do_zeros_matter: bool = True) -> TensorT:
    """Compute the edges of the adjacency matrix `a`, as a tensor with no labels and a fill value of zero.

    Entries that stand for no edge, such as zeros that arithmetic has left, are dropped. A weight of NaN is an error. If
    `for_negative` is given, so is a complex or negative weight, and that text is the advice in the error for a negative
    one. With `do_zeros_matter`, raise if it cannot be told whether stored zeros off the diagonal are edges.
    """
    if for_negative and a.dtype.kind == "c":
        raise TypeError("The weights of the edges are complex, but must be real. Pass abs(a) or a.real.")
    zeros, edges = _zeros_of(a), a._like(a._node, labels.unnamed(2))
    edges = edges if a.fill_value == 0 else edges.prune().with_fill_value(0)
    edges = (edges.prune() if zeros is _Zeros.LEFT_OVER else edges).persist()
    if a.size and (a.dtype.kind in "fc" or (for_negative and a.dtype.kind == "i")):
        if np.isnan(least := edges.min()):
            raise _nan_error(a, f"{_first_edge(a, edges.argmin())} has the weight nan", zeros is _Zeros.EDGES)
        if for_negative and least < 0:
            edge = _first_edge(a, edges.argmin())
            raise ValueError(f"{edge} has the weight {least}, but no weight may be negative. {for_negative}.")
    if zeros is _Zeros.UNKNOWN and do_zeros_matter:
        _check_no_zeros(a, edges)
    return edges


def in_both_directions(edges: TensorT, weighted: bool) -> TensorT:
    """Compute the adjacency matrix of the undirected graph that has each of `edges` in both directions.

    Where two nodes have an edge each way, both get the lesser weight. Without `weighted`, every weight is 1.
    """
    lengths = edges if weighted else edges.map_stored(np.ones_like)
    lengths = lengths.astype(float if weighted else np.float32).with_fill_value(np.inf)
    return lengths._apply(np.minimum, [lengths, lengths.T]).with_fill_value(0).persist()
