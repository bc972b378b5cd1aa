"""Finding points among cells with a latitude and a longitude but no order, as in a mesh or a set of stations."""

from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.grids.sphere import SAME_PLACE, SphereIndex
from tensor_engine.model import Array

_NEIGHBOURS = 8
_MAX_REACH_RATIO = 3  # A node reaches at most this many times as far as its neighbours do.
_SAMPLED_NODES = 256  # This many nodes are sampled to find the typical spacing.
_BATCH = 2**12


class Mesh:
    """Finds the nearest of some unordered places on the globe (*nodes*), such as weather stations, to each point.

    Such a mesh has no clear edge. By default a point counts as outside if it is further from its nearest node than
    about the spacing of the nodes there.
    """

    def __init__(self, nodes: Array) -> None:
        self.index = SphereIndex(nodes)
        self._rank = 1 + min(_NEIGHBOURS, max(1, (self.index.count - 1) // 2))  # The nearest to a node is itself.

    def __getstate__(self) -> dict[str, Any]:
        return {"index": self.index, "_rank": self._rank}

    @cached_property
    def _known_spacings(self) -> Array:
        """Return the cache of each mesh point's distance to its furthest neighbour, which is NaN until computed.

        No lock is needed, because threads that fill in the same item write the same number.
        """
        return np.full(self.index.count, np.nan, np.float32)

    @cached_property
    def _typical_spacing(self) -> float:
        return float(np.median(self._spacings(np.arange(0, self.index.count, -(-self.index.count // _SAMPLED_NODES)))))

    def _spacings(self, slots: Array) -> Array:
        """Return the distance from each of the mesh points numbered `slots` to the furthest of its few nearest ones."""
        known = self._known_spacings
        if len(new := np.unique(slots[np.isnan(known[slots])])):
            known[new] = np.nan_to_num(self.index.neighbours(self.index.nodes[new], [self._rank])[1][:, 0], posinf=0)
        return known[slots]

    def _is_surrounded(self, points: Array) -> Array:
        """Return a mask of the `points` that have their nearest points of the mesh on all sides of them."""
        slots = self.index.neighbours(points, list(range(1, min(2 * _NEIGHBOURS, self.index.count) + 1)))[0]
        around = self.index.nodes[slots]
        # Directions are measured from that of the nearest node.
        left = np.cross(points, around[:, 0])
        angles = np.sort(
            np.arctan2(*(np.einsum("ijk,ik->ij", around, each) for each in (left, np.cross(left, points))))
        )
        return np.diff(angles, append=angles[:, :1] + 2 * np.pi).max(axis=1) < np.pi

    def _is_covered(self, points: Array, slots: Array, distances: Array) -> Array:
        """Return a mask of the points that are close enough to their nearest node to count as inside the mesh.

        `slots` has the number of that node for each point, and `distances` the distance to it.
        """
        spacings = self._spacings(slots)
        is_covered = distances <= spacings + SAME_PLACE
        # Scattered nodes leave small voids by chance, and a point in one is still inside the mesh.
        if len(rows := np.flatnonzero(~is_covered & (distances <= 2 * spacings))):
            is_covered[rows] = self._is_surrounded(points[rows])
        # A lone station's neighbours are far away, and it must not cover all that lies between.
        if len(
            rows := np.flatnonzero(is_covered & (distances > _MAX_REACH_RATIO * self._typical_spacing + SAME_PLACE))
        ):
            own, inverse = np.unique(slots[rows], return_inverse=True)
            around = self.index.neighbours(self.index.nodes[own], list(range(2, self._rank + 1)))[0]
            is_covered[rows] = distances[rows] <= _MAX_REACH_RATIO * self._spacings(around).max(axis=1)[inverse]
        return is_covered

    def nearest(self, points: Array, reach: float | None) -> list[Array]:
        """Return a list of one array, which has the mesh's nearest cell to each of the unit vectors `points`.

        The cell is -1 if it is further than `reach`. If `reach` is None, the spacing of the nodes nearby sets the
        limit.
        """
        slots, distances = self.index.nearest(points, np.inf if reach is None else reach)
        if reach is None:
            found = np.flatnonzero(slots >= 0)
            for start in range(0, len(found), _BATCH):
                rows = found[start : start + _BATCH]
                slots[rows[~self._is_covered(points[rows], slots[rows], distances[rows])]] = -1
        return [self.index.cells_of(slots)]
