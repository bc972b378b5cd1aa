"""Compiled loops that find points among the ascending `nodes` of an axis. `cells` has each node's place in the source.

`limits` are the least and the greatest point that is on the axis, and how far it may be from a node. Any other point
gets -1.
"""

import numpy as np
from numpy import float64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel


@inline
def _interval(nodes: Array, point: float, scale: float) -> int:
    """Return the i for which ``nodes[i] <= point < nodes[i + 1]``, or the first or last interval if there is none.

    `scale` is the inverse of the mean step between the ascending nodes. It gives a guess, so even steps need no search.
    """
    last = len(nodes) - 2
    steps = (float64(point) - float64(nodes[0])) * scale
    guess = int(min(steps, last)) if steps > 0 else 0
    if nodes[uint64(guess)] <= point < nodes[uint64(guess + 1)]:
        return guess
    return min(max(int(np.searchsorted(nodes, point, "right")) - 1, 0), last)


@inline
def _scale(nodes: Array) -> float:
    span = float64(nodes[-1]) - float64(nodes[0])
    return (len(nodes) - 1) / span if span > 0 else 0.0


@kernel
def bins(edges: Array, points: Array, found: Array) -> None:
    """Write the bin of each point to `found`, or -1 if it is in none. The last bin includes both its edges."""
    scale = _scale(edges)
    for i in range(len(points)):
        found[i] = _interval(edges, points[i], scale) if edges[0] <= points[i] <= edges[-1] else -1


@kernel
def nearest(nodes: Array, cells: Array, limits: Array, points: Array, found: Array) -> None:
    """For each point, find the nearest of an axis's ascending coordinates, `nodes`, and write its `cells` to `found`.

    `cells` has each node's index in the source. `limits` has the least and greatest valid point and the greatest
    distance, and a point beyond those gets -1. Distances are in the type of the nodes, and a tie goes to the greater
    node, as in pandas.
    """
    scale = _scale(nodes)
    for i in range(len(points)):
        point = points[i]
        found[i] = -1
        if limits[0] <= point <= limits[1]:
            node = _interval(nodes, point, scale)
            below, above = abs(point - nodes[uint64(node)]), abs(nodes[uint64(node + 1)] - point)
            if min(below, above) <= limits[2]:
                found[i] = cells[uint64(node + (above <= below))]


@kernel
def containing(nodes: Array, cells: Array, limits: Array, bounds: Array, points: Array, found: Array) -> None:
    """For each point, write to `found` the index of the grid cell whose `bounds`, both included, hold it, or else -1.

    `nodes` has the cells' ascending coordinates and `cells` their indices. Only the two cells around the point are
    tried, and if both hold it, the nearer one is taken. `limits` has the least and greatest valid point, and its
    greatest distance from a node.
    """
    scale = _scale(nodes)
    for i in range(len(points)):
        point = points[i]
        found[i] = -1
        if limits[0] <= point <= limits[1]:
            first, least = _interval(nodes, point, scale), limits[2]
            for node in range(first, first + 2):
                if bounds[node, 0] <= point <= bounds[node, 1] and abs(point - nodes[node]) <= least:
                    found[i], least = cells[node], abs(point - nodes[node])


@kernel
def between(nodes: Array, cells: Array, limits: Array, points: Array, side: int, found: Array, weights: Array) -> None:
    """For each point, find the two grid cells to interpolate between, and write the second one's weight to `weights`.

    `nodes` has the cells' ascending coordinates and `cells` their indices. `found` gets the lower index of each pair in
    its first row, and the higher in its second. `limits` has the least and greatest valid point and its greatest
    distance from a node, and any other point gets -1 twice. A point exactly on a node takes the interval below if
    `side` is negative, the one above if it is positive, and that node twice if it is 0.
    """
    scale = _scale(nodes)
    for i in range(len(points)):
        point = points[i]
        found[0, i] = found[1, i] = -1
        weights[i] = 0
        if limits[0] <= point <= limits[1]:
            point = min(max(point, nodes[0]), nodes[-1])  # The limits allow for rounding.
            node = _interval(nodes, point, scale)
            if side < 0 and node > 0 and point == nodes[node]:
                node -= 1
            below, above = point - nodes[uint64(node)], nodes[uint64(node + 1)] - point
            if min(below, above) <= limits[2]:
                first, second = cells[uint64(node)], cells[uint64(node + 1)]
                if side == 0 and min(below, above) == 0:
                    first = second = first if below == 0 else second
                step = nodes[uint64(node + 1)] - nodes[uint64(node)]
                found[0, i], found[1, i] = min(first, second), max(first, second)
                if step > 0:
                    weights[i] = abs((below if first < second else above) / step)
