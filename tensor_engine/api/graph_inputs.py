"""Checking the arguments of the functions in `te.graph`."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor_engine import labels
from tensor_engine.model import Array
from tensor_engine.runtime.machine import check_fits_machine
from tensor_engine.tensor import BaseTensor, TensorT, checked_tensor, labelled


def edges_of(a: TensorT, node_bytes: int) -> TensorT:
    """Return the edges of an adjacency matrix, with no labels and a fill value of zero.

    `node_bytes` is the memory that the caller is going to need for each node.
    """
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
    if a.fill_value != 0 and np.isfinite(a.fill_value):
        raise ValueError(
            f"The edges of a graph are its stored entries, but its other cells are {a.fill_value}, as if they were "
            "edges too. If they are none, use with_fill_value(0)."
        )
    advice = "Number the nodes from 0 without gaps, as te.from_table does"
    check_fits_machine(len(a) * node_bytes, f"The arrays for {len(a):,} nodes", advice)
    edges = a._like(a._node, labels.unnamed(2))
    edges = edges if a.fill_value == 0 else edges.with_fill_value(0)
    return edges.prune() if a.dtype == bool else edges  # A comparison stores False where it fails.


def check_weights(a: BaseTensor, advice: str) -> None:
    """Raise unless all weights are real, and none is negative or NaN."""
    if a.dtype.kind == "c":
        raise TypeError(f"The weights of the edges are complex, but must be real. {advice}.")
    if a.dtype.kind in "if" and a.size and not (least := a.min()) >= 0:
        row, column = map(int, np.unravel_index(a.argmin(), a.shape))
        raise ValueError(
            f"The edge from node {row} to node {column} has the weight {least}, but no weight may be negative or NaN. "
            f"{advice}."
        )


def node_position(a: BaseTensor, node: Any) -> int:
    """Return the position of a node that is given by its position, or by a label that is not an integer."""
    if isinstance(node, numbers.Integral):
        if not -len(a) <= operator.index(node) < len(a):
            raise IndexError(f"source is the position of a node, and the graph has {len(a):,} nodes; got {node}.")
        return operator.index(node) % len(a)
    dim = next(iter(a.labels), None)
    if dim is None or not isinstance(position := a.labels[dim].get_loc(node), numbers.Integral):
        raise TypeError(f"source must be the position of one node, or a label that one node has; got {node!r:.60}.")
    return operator.index(position)


def restart_chances(a: BaseTensor, personalization: Any) -> Array:
    """Return the chance that a random walk starts again at each node, or one number if it is the same for all."""
    if personalization is None:
        return np.array(1 / max(1, len(a)))
    if isinstance(personalization, Mapping) or np.shape(personalization) != (len(a),):
        raise ValueError(f"personalization must be an array with a number for each of the {len(a):,} nodes.")
    for side in a, a.T:
        labelled.elementwise_axes([side, personalization], a._engine.memory)  # It raises if their labels differ.
    chances = np.array(personalization.todense() if hasattr(personalization, "todense") else personalization, float)
    if not ((chances >= 0).all() and 0 < chances.sum() < np.inf):
        raise ValueError("The numbers in personalization must be finite and not negative, and one must be positive.")
    return np.divide(chances, chances.sum(), out=chances)
