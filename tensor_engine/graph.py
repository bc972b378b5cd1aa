"""Algorithms on a graph that is given as a square sparse matrix, whose entry ``a[i, j]`` is an edge from i to j.

A zero that you gave as a weight is an edge, but one that arithmetic between tensors left behind is not, and neither is
False. The edges stay on disk. Each function keeps a few numbers for each node in memory, and returns a NumPy array with
a value for each node.
"""

import math
import operator
from typing import Any

import numpy as np

from tensor_engine.algorithms.checkpoints import checkpoints
from tensor_engine.algorithms.held_edges import HeldEdges, node_type
from tensor_engine.api.graph_edges import edges_of, in_both_directions
from tensor_engine.api.graph_inputs import check_graph, node_name, node_position, restart_chances
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.model import Array
from tensor_engine.runtime import BudgetShare
from tensor_engine.tensor import matmul, persist

__all__ = ["connected_components", "pagerank", "shortest_paths", "triangles"]


def _product(a: Any, b: Any, semiring: str = "plus_times") -> Array:
    """Return the product of a matrix and a vector as an array, also if it is very long and mostly empty."""
    result = matmul(a, b, semiring=semiring)
    return result.todense() if isinstance(result, SparseTensor) else result


def _degrees(a: SparseTensor) -> Array:
    """Return the number of entries in each row."""
    return _product(a, np.ones(len(a), bool), "plus_pair")


def _transposed(a: SparseTensor, dtype: Any) -> SparseTensor:
    """Return the transpose of `a`, prepared for repeated products with vectors of `dtype`.

    If such a vector does not fit the budget, the transpose is sorted once and kept, so that no product needs a sort.
    """
    fits = len(a) * (np.dtype(dtype).itemsize + 1) <= BudgetShare.OPERANDS.of(a._engine.memory)
    return a.T if fits else a.T.persist()


def pagerank(
    a: SparseTensor, *, damping: float = 0.85, personalization: Any = None, tol: float = 1e-6, directed: bool = True
) -> Array:
    """Compute the share of its time that a random walk spends at each node, as networkx does. The shares add up to 1.

    The walk leaves a node along an edge with a chance in proportion to the edge's weight, which must not be negative.
    It restarts with the chance ``1 - damping``, and always at a node without edges.

    Each iteration is one pass over the edges. If an array with a number for each node takes over a quarter of the
    budget, a copy of the edges is first sorted by their targets, in scratch space.

    Parameters
    ----------
    personalization
        A number for each node, in proportion to the chance that the walk restarts there. By default all are equal.
        A dict or a pandas Series gives the numbers by label, and the nodes that it leaves out get 0.
    tol
        The iterations stop when the changes of all nodes add up to less than this. networkx instead multiplies its
        ``tol`` by the number of nodes.
    directed
        Whether an edge leads only from its row to its column. Otherwise it leads both ways, which takes a sort. As in
        a ``networkx.Graph``, a self-loop counts once, and so does an edge that is stored both ways. If its two weights
        differ, the greater counts.

    Examples
    --------
    >>> te.graph.pagerank(te.asarray([[0, 1, 1], [0, 0, 1], [1, 0, 0]])).round(3)
    array([0.388, 0.215, 0.397])
    """
    if not (0 <= damping < 1 and tol > 0):
        raise ValueError(f"damping must be at least 0 and below 1, and tol positive; got {damping!r} and {tol!r}.")
    check_graph(a, 32)
    restart = restart_chances(a, personalization)
    edges = edges_of(a, for_negative="To ignore the signs, pass abs(a)", do_zeros_matter=False)
    edges = edges if directed else edges._apply(np.maximum, [edges, edges.T]).persist()
    totals = _product(edges, np.ones(len(a)))
    if not np.isfinite(totals).all():
        node = node_name(a, int(totals.argmax()))
        raise ValueError(f"The weights of the edges from node {node} add up to infinity. Scale them down.")
    shares = np.divide(damping, totals, out=totals, where=totals > 0)
    incoming = _transposed(edges, float) if directed else edges
    # The change is at most 2 at first, and shrinks by the factor `damping`. Beyond that there is only rounding.
    limit = 2 + math.log(min(tol, 2) / 2, damping) if damping else 1
    with checkpoints(a._engine, edges._node, None, "pagerank", damping, restart, tol) as kept:
        ranks, change, done = next(kept.read(), None) or (np.full(len(a), restart), math.inf, 0)
        while change >= tol and done < limit:
            old, ranks = ranks, _product(incoming, ranks * shares)
            ranks += (1 - ranks.sum()) * restart
            change, done = np.abs(np.subtract(old, ranks, out=old), out=old).sum(), done + 1
            del old
            if kept.is_due(ranks.nbytes):
                kept.write([(ranks, change, done)])
    return ranks


def connected_components(a: SparseTensor) -> Array:
    """Give each node the least position among the nodes that it is connected to, by edges in either direction.

    This usually takes a few passes over the edges, and their number grows at most with the logarithm of the number of
    nodes. With very many nodes, the edges are sorted once, as in `pagerank`.

    Examples
    --------
    >>> te.graph.connected_components(te.asarray([[0, 0, 0], [0, 0, 0], [1, 0, 0]]))
    array([0, 1, 0])
    """
    check_graph(a, 32)
    edges = edges_of(a)
    with checkpoints(a._engine, edges._node, None, "components") as kept:
        roots = next(kept.read(), np.arange(len(a), dtype=node_type(len(a))))
        sides, unchanged = [edges, _transposed(edges, roots.dtype)], 0
        while unchanged < 2:
            least = _product(sides[0], roots, "min_second")
            falls = least < roots
            # A whole group joins the least group that any of its nodes has an edge to, and so on from there.
            np.minimum.at(roots, roots[falls], least[falls])
            while not np.array_equal(further := roots[roots], roots):
                roots = further
            sides, unchanged = sides[::-1], 0 if falls.any() else unchanged + 1
            del least, further
            if kept.is_due(roots.nbytes):
                kept.write([roots])
    return roots.astype(np.int64)


def shortest_paths(a: SparseTensor, source: Any, *, weighted: bool = True, directed: bool = True) -> Array:
    """Compute the length of the shortest path from one node to each node, or infinity where there is none.

    Parameters
    ----------
    source
        The label of the node to start from. If the nodes have no labels, or their labels are text, an integer is taken
        as a position.
    weighted
        Whether the length of an edge is its value, which must not be negative. Otherwise each edge has length 1.
    directed
        Whether an edge leads only from its row to its column. Otherwise it leads both ways, which takes a sort.

    Notes
    -----
    If the edges fit in a quarter of the budget, this takes three passes. Otherwise the edges of the nodes that have the
    fewest are followed in memory, so a long, thin path costs no more passes than a short one. Each step through the
    other nodes takes a product, which reads only their rows if they are few. A graph that is dense all along a long
    path is therefore slow under a small budget.

    Examples
    --------
    >>> te.graph.shortest_paths(te.asarray([[0, 2, 9], [0, 0, 3], [0, 0, 0]]), 0)
    array([0., 2., 5.])
    """
    check_graph(a, 80)
    start, weighted = node_position(a, source), bool(weighted)
    edges = edges_of(a, for_negative="To count the edges instead, pass weighted=False" if weighted else None)
    edges = edges if directed else in_both_directions(edges, weighted)
    held, distances = HeldEdges(edges, degrees := _degrees(edges), weighted), np.full(len(a), np.inf)
    distances[start] = 0
    with checkpoints(a._engine, edges._node, None, "paths", start, weighted) as kept:
        distances, changed = next(kept.read(), (distances, distances == 0))
        while True:
            held.follow(distances, changed)
            if not len(front := np.flatnonzero(changed & (degrees > 0))):
                return distances
            found = _product(edges[front].T, distances[front], "min_plus" if weighted else "min_second")
            found += not weighted
            changed = found < distances
            np.minimum(distances, found, out=distances)
            if kept.is_due(distances.nbytes):
                kept.write([(distances, changed)])


def _is_less(values: Array, first: Array, second: Array) -> Array:
    return first < second


def triangles(a: SparseTensor) -> Array:
    """Count the triangles that each node is a corner of. Directions, weights and self-loops are ignored.

    The total number of triangles is a third of the sum. Counting takes two sorts and two masked products.

    Examples
    --------
    >>> te.graph.triangles(te.asarray([[0, 1, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]))
    array([1, 1, 1, 0])
    """
    check_graph(a, 40)
    edges = edges_of(a)
    # Each edge is turned to point at the node with more edges. Then even a hub has a short row.
    ranks = np.empty(len(a), node_type(len(a)))
    ranks[(_degrees(edges) + _degrees(edges.T)).argsort(kind="stable")] = np.arange(len(a))
    halves = (side.map_stored(_is_less, ranks[:, None], ranks).prune() for side in (edges, edges.T))
    up = operator.or_(*persist(*halves)).persist()
    # A triangle is counted at its edge from the first corner to the last, and at that from the middle one to the last.
    outer, inner = (matmul(side, up, semiring="plus_pair", mask=up) for side in (up, up.T))
    first, middle, last = persist(outer.sum(axis=1), inner.sum(axis=1), outer.sum(axis=0))
    return first.todense() + middle.todense() + last.todense()
