"""Checking the arguments of the functions in `te.graph`."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.model import Array, means_no_value
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.sources import is_instance
from tensor_engine.tensor import BaseTensor, checked_tensor, labelled


def check_graph(a: BaseTensor, node_bytes: int) -> None:
    """Raise unless `a` is an adjacency matrix, and the machine has `node_bytes` of memory for each of its nodes."""
    if checked_tensor(a).ndim != 2:
        raise ValueError(f"A graph is a matrix with a row and a column for each node; got shape {a.shape}.")
    rows, columns = (axis.labels for axis in a._axes)
    if rows and columns and not labels.are_equal(rows, columns, a._engine.memory):
        raise ValueError(
            f"The axes {a.dims[0]!r} and {a.dims[1]!r} have different labels, so row i and column i are not the same "
            f"node. For an edge list, give shared={a.dims!r} to te.from_table. To go by position, remove the labels of "
            f"one axis with with_labels({{{a.dims[1]!r}: None}})."
        )
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"A graph is a square matrix, with a row and a column for each node; got shape {a.shape}.")
    if a._lazy.is_deferred and a.dtype.kind in "fc" and np.isnan(a).any():
        # Whole rows may be NaN, so this is checked before they are written out as entries.
        raise ValueError(
            "Some cells are NaN, as after dividing a row without edges by its sum, and NaN is not taken as an edge. "
            "To leave those cells out of the graph, pass te.where(np.isnan(a), 0, a)."
        )
    if a.fill_value != 0 and not means_no_value(a.fill_value):
        raise ValueError(
            f"The edges of a graph are its stored entries, but its other cells are {a.fill_value}, as if they were "
            "edges too. If they are none, use with_fill_value(0)."
        )
    advice = "Number the nodes from 0 without gaps, as te.from_table does"
    check_fits_machine(len(a) * node_bytes, f"The arrays for {len(a):,} nodes", advice)


def _node_axis(a: BaseTensor) -> int:
    """Return the number of the axis whose labels name the nodes, or 0 if neither has any."""
    return int(not a._axes[0].labels and bool(a._axes[1].labels))


def _node_labels(a: BaseTensor) -> labels.LabelTable | None:
    return a._axes[_node_axis(a)].labels


def node_name(a: BaseTensor, position: int) -> str:
    """Return a node's label for a message, or its position if it has none."""
    return repr(table.at(position)) if (table := _node_labels(a)) else str(position)


def _takes_positions(a: BaseTensor) -> bool:
    """Return whether an integer means the position of a node, as the nodes have no labels or only text."""
    table = _node_labels(a)
    return not table or all((column.categories or column).is_text for column in table.columns)


def _positions(a: BaseTensor, nodes: Any, skips_unknown: bool = False) -> Array:
    """Return the positions in the graph `a` of `nodes`, which is one node's label or a list of them, as `sel` takes it.

    With `skips_unknown`, a label that no node has is left out, and is no error.
    """
    axis = _node_axis(a)
    found = labels.selections(a._axes, a.shape, {axis: nodes}, a._engine.memory, skips_unknown=skips_unknown)
    return labels.as_array(found[axis])


def node_position(a: BaseTensor, node: Any) -> int:
    """Return the position of the node that has this label. With no labels or only text, an integer is a position."""
    node = node[()] if isinstance(node, np.ndarray) and not node.ndim else node
    table = _node_labels(a)
    if isinstance(node, numbers.Integral) and _takes_positions(a):
        is_single = bool(table and len(table.columns) == 1)
        if is_single and any(_positions(a, [str(node)], skips_unknown=True) != node):
            raise ValueError(f"The nodes' labels are text. To start from the node {str(node)!r}, pass that string.")
        if not -len(a) <= operator.index(node) < len(a):
            raise IndexError(f"source is the position of a node, and the graph has {len(a):,} nodes; got {node}.")
        return operator.index(node) % len(a)
    is_tuple = isinstance(node, tuple) and bool(table and len(table.columns) > 1)
    if isinstance(node, slice) or (np.iterable(node) and not (isinstance(node, str | bytes) or is_tuple)):
        raise TypeError(
            f"source must be the label or position of one node; got {node!r:.60}. Make a call for each source."
        )
    if len(found := _positions(a, node)) != 1:
        raise ValueError(
            f"source must be one node, but {node!r:.60} selects {len(found):,}. Give a label that one has."
        )
    return int(found[0])


def _by_node(a: BaseTensor, given: Any) -> Array:
    """Return the numbers of a dict or a Series in the order of the nodes, with zero for those that it leaves out."""
    nodes, chances = list(given) if isinstance(given, Mapping) else given.index, np.zeros(len(a))
    if len(nodes):
        if not len(found := _positions(a, nodes)) == len(np.unique(found)) == len(nodes):
            raise ValueError("Each key of personalization must name exactly one node, and no node may come twice.")
        chances[found] = np.array(list(given.values()) if isinstance(given, Mapping) else given, float)
    return chances


def restart_chances(a: BaseTensor, personalization: Any) -> Array:
    """Return the chance that PageRank's random walk starts again at each node of the graph `a`.

    `personalization` gives the nodes' weights, as a dict, a Series or an array, and they are scaled to add up to 1. If
    it is None, all nodes have the same chance, which is returned as one number.
    """
    if personalization is None:
        return np.array(1 / max(1, len(a)))
    is_labelled = isinstance(personalization, Mapping)
    if is_instance(personalization, "pandas", "Series"):
        is_labelled = not (labels.is_numbering(personalization.index) and _takes_positions(a))
    if is_labelled:
        chances = _by_node(a, personalization)
    elif np.shape(personalization) != (len(a),):
        raise ValueError(
            f"personalization must be a dict or a Series by node, or an array with a number for each of the {len(a):,} "
            "nodes."
        )
    else:
        for side in a, a.T:
            labelled.elementwise_axes([side, personalization], a._engine.memory)  # It raises if their labels differ.
        chances = np.array(personalization.todense() if hasattr(personalization, "todense") else personalization, float)
    if not ((chances >= 0).all() and 0 < chances.sum() < np.inf):
        raise ValueError("The numbers in personalization must be finite and not negative, and one must be positive.")
    return np.divide(chances, chances.sum(), out=chances)
