"""Finding the nearest of many nodes on the sphere. Distances are chords between unit vectors."""

import math
import threading
from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.errors import import_extra
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, stable_order

_kernels = LazyModule("tensor_engine.kernels.sphere")
_tree_lock = threading.Lock()

#: A node takes at most this much: while it is indexed, with its share of the tree, or while it is sent to a worker.
NODE_BYTES = 88
#: Places this close, about 3 m, may be one place that was rounded to float32.
SAME_PLACE = 5e-7
_EARTH_RADIUS_KM = 6371.0088
_BATCH = 2**14


def chord(km: float) -> float:
    """Convert `km` along the Earth's surface to a straight distance on the unit sphere, rounded slightly up."""
    return 2 * math.sin(min(km / _EARTH_RADIUS_KM, math.pi) / 2) + 1e-14


def unit_vectors(lats: Array, lons: Array) -> Array:
    """Return the 3-D unit vector of each latitude and longitude in degrees, or NaN for an invalid pair."""
    vectors, lats, lons = np.empty((lats.size, 3)), lats.reshape(-1), lons.reshape(-1)
    for start in range(0, len(vectors), _BATCH):
        some = slice(start, start + _BATCH)
        _kernels.unit_vectors(lats[some].astype(np.float64), lons[some].astype(np.float64), vectors[some])
    return vectors


class SphereIndex:
    """This finds the nearest of a grid's points (*nodes*) on a sphere.

    A search in square buckets is enough for most points, and a k-d tree serves the others. It sorts the array of nodes
    in place, and keeps it. A node is then known by its *slot*, which is its row in `nodes`.
    """

    def __init__(self, nodes: Array) -> None:
        import_extra("scipy.spatial", "scipy")
        lows, highs = np.full((6, 2), np.inf), np.full((6, 2), -np.inf)
        _kernels.face_extents(nodes, lows, highs)
        is_used = lows[:, :1] < np.inf
        self._corners, extents = np.where(is_used, lows, 0), np.where(is_used, highs - lows, 0)
        # There are about as many buckets as nodes, also if the nodes lie along a line.
        self._size = max(math.sqrt(extents.prod(axis=1).sum() / len(nodes)), 2 * extents.sum() / len(nodes), 1e-7)
        shapes = (np.floor(extents / self._size + 1e-6).astype(np.int64) + 1) * is_used
        ends = np.cumsum([0, *shapes.prod(axis=1)])
        self._faces, self._buckets = np.column_stack([ends[:-1], shapes]), int(ends[-1])
        homes, order = stable_order(self._homes(nodes))
        self._starts = homes.searchsorted(np.arange(self._buckets + 1, dtype=homes.dtype)).astype(np.int32)
        for column in nodes.T:
            column[:] = column[order]
        #: The nodes that are missing come last.
        self.nodes = nodes
        #: This is the position in the grid of each slot.
        self.cells = order.astype(np.int32)
        #: This is the number of nodes that are not missing.
        self.count = int(self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tree"}

    def _homes(self, points: Array) -> Array:
        homes = np.empty(len(points), np.uint32)
        _kernels.home_buckets(points, self._corners, self._faces, self._size, self._buckets, homes)
        return homes

    @cached_property
    def _tree(self) -> Any:
        tree = import_extra("scipy.spatial", "scipy").cKDTree
        return tree(self.nodes[: self.count], leafsize=32, balanced_tree=False)

    def neighbours(self, points: Array, ranks: Any, reach: float = np.inf) -> tuple[Array, Array]:
        """Return the rows in `nodes` of each point's k-th nearest nodes, for each k in `ranks`, and their distances.

        Rank 1 is the nearest, and an integer `ranks` means all ranks up to it. The row is -1 if there is no such node
        within the distance `reach`.
        """
        with _tree_lock:
            tree = self._tree
        distances, slots = tree.query(points, ranks, distance_upper_bound=np.nextafter(reach, np.inf))
        return np.where(slots < self.count, slots, -1), distances

    def nearest(self, points: Array, reach: float) -> tuple[Array, Array]:
        """Find the nearest indexed point on the sphere to each of the unit vectors `points`.

        Return its row in ``self.nodes``, or -1 if none is within the distance `reach`, and the straight-line distance
        to it.
        """
        slots, distances = np.empty(len(points), np.int64), np.empty(len(points))
        buckets = self.nodes, self._starts, self._corners, self._faces, self._size
        _kernels.nearest_nodes(*buckets, float(reach), points, self._homes(points), slots, distances)
        if len(rows := np.flatnonzero(slots == _kernels.UNSETTLED)):
            slots[rows], distances[rows] = self.neighbours(points[rows], 1, reach)
        return slots, distances

    def cells_of(self, slots: Array) -> Array:
        """Convert rows of the sorted array `nodes` to flat positions in the grid. A row of -1 gives -1."""
        return np.where(slots < 0, slots, self.cells.take(slots))
