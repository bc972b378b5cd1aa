"""The edges that a search for shortest paths follows in memory, so that a long path needs no product for each step."""

from typing import Any

import numpy as np

from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array
from tensor_engine.runtime import BudgetShare, Job, Lifetime
from tensor_engine.tensor import BaseTensor

# This many edges for each node are held under any budget, like the other numbers for each node. A path has no more.
_EDGES_PER_NODE = 2

_kernels = LazyModule("tensor_engine.kernels.paths")


def node_type(count: int) -> np.dtype[Any]:
    """Return the integer type for the positions of a graph's `count` nodes: int32 if that is enough, or else int64."""
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def _fewest(degrees: Array, total: int) -> Array:
    """Return a mask of the nodes with the fewest edges, taking as many as have at most `total` edges together."""
    order, chosen = degrees.argsort(kind="stable"), np.zeros(len(degrees), bool)
    chosen[order[: degrees[order].cumsum().searchsorted(total, "right")]] = True
    return chosen


class HeldEdges:
    """A graph's outgoing edges, held in memory for a search for shortest paths.

    If the whole graph does not fit, it has all the edges of the nodes that have the fewest.
    """

    def __init__(self, a: BaseTensor, degrees: Array, weighted: bool) -> None:
        dtype, free, count = node_type(len(a)), _EDGES_PER_NODE * len(a), int(degrees.sum())
        edge_bytes = dtype.itemsize + 8 * weighted
        with Job(a._engine) as job:
            room = min(BudgetShare.OPERANDS.of(job.budget), job.room(Lifetime.JOB) if job.shares_memory else job.budget)
            held = min(count, free + room // edge_bytes)
            self._reservation = job.hold(max(0, held - free) * edge_bytes, Lifetime.JOB)
        self._is_held = (degrees > 0) & (held == count or _fewest(degrees, held))
        pointers = np.append(0, (degrees * self._is_held).cumsum())
        columns, weights = np.empty(pointers[-1], dtype), np.empty(pointers[-1] * weighted)
        done, rows = 0, a if held == count else a[np.flatnonzero(self._is_held)]
        with rows.blocks() as blocks:
            for coords, values in blocks:
                span, done = slice(done, done + len(values)), done + len(values)
                columns[span] = coords[:, 1]
                if weighted:
                    weights[span] = values
        self._edges, self._heap = (pointers, columns, weights), (np.empty(len(a), dtype), np.full(len(a), -1, dtype))

    def follow(self, distances: Array, changed: Array) -> None:
        """Lower `distances` in place by Dijkstra's algorithm, starting from the nodes marked in `changed`.

        Only the edges in memory are followed. Afterwards the marks are on the nodes whose distances have changed, but
        whose edges are not in memory.
        """
        new = np.flatnonzero(changed & self._is_held).astype(self._heap[0].dtype)
        changed[new], count = False, 0
        while count or len(new):
            count, new = _kernels.follow_edges(self._edges, distances, changed, self._heap, count, new), new[:0]
