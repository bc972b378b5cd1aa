"""Compiled loops that find points on the unit sphere. Points and nodes are matrices with a unit vector in each row.

To sort nodes into buckets, each is given to the face of a cube that it points at, and projected straight onto that
face. A face is cut into square buckets of one `size`. `corners` has the two coordinates at which each face's buckets
begin, and `faces` has the number of its first bucket, its number of rows and its number of columns.
"""

import math

from numpy import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch

#: The results for a point that has no node within reach, and for one whose search in the buckets would take too long.
ABSENT, UNSETTLED = -1, -2
_MOST_NODES = 400  # A point is left unsettled once this many nodes have been compared with it.
_WIDEST = 8  # The radius of a search is at most this many buckets.
_AHEAD = 8  # The nodes of this many later points are prefetched while one is settled.


@kernel
def unit_vectors(lats: Array, lons: Array, out: Array) -> None:
    """Write the 3-D unit vector of each latitude and longitude, in degrees, to a row of `out`.

    A latitude beyond a pole, or a missing coordinate, gives NaN.
    """
    for i in range(len(lats)):
        lat, lon = math.radians(lats[i]), math.radians(lons[i])
        if abs(lats[i]) <= 90.00001 and abs(lon) < math.inf:
            radius = math.cos(lat)
            out[i, 0], out[i, 1], out[i, 2] = radius * math.cos(lon), radius * math.sin(lon), math.sin(lat)
        else:
            out[i, 0] = out[i, 1] = out[i, 2] = math.nan


@inline
def _face(x: float, y: float, z: float) -> int:
    if abs(x) >= abs(y) and abs(x) >= abs(z):
        return int(x < 0)
    return 2 + int(y < 0) if abs(y) >= abs(z) else 4 + int(z < 0)


@inline
def _on_face(face: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Project a point onto one of a cube's six faces. Return its height toward that face, and its coordinates on it."""
    height, first, second = (x, y, z) if face < 2 else (y, z, x) if face < 4 else (z, x, y)
    return -height if face & 1 else height, first, second


@kernel
def face_extents(nodes: Array, lows: Array, highs: Array) -> None:
    """Widen a bounding box on each face of a cube, so that it covers the unit vectors in `nodes` that point at it.

    `lows` and `highs` have a row for each face, with the least and the greatest of the two projected coordinates.
    """
    for i in range(len(nodes)):
        x, y, z = nodes[i, 0], nodes[i, 1], nodes[i, 2]
        if x == x:
            face = _face(x, y, z)
            _, first, second = _on_face(face, x, y, z)
            lows[face, 0], lows[face, 1] = min(lows[face, 0], first), min(lows[face, 1], second)
            highs[face, 0], highs[face, 1] = max(highs[face, 0], first), max(highs[face, 1], second)


@kernel
def home_buckets(points: Array, corners: Array, faces: Array, size: float, absent: int, homes: Array) -> None:
    """Write to `homes` the bucket that each unit vector in `points` lies in, or `absent` if it lies in none.

    Buckets are squares of side `size` on the faces of a cube. `corners` has where each face's grid of buckets begins,
    and `faces` has its first bucket's number, its rows and its columns.
    """
    scale = 1 / size
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        face = _face(x, y, z)
        _, first, second = _on_face(face, x, y, z)
        row, column = (first - corners[face, 0]) * scale, (second - corners[face, 1]) * scale
        is_inside = 0 <= row < faces[face, 1] and 0 <= column < faces[face, 2]
        homes[i] = faces[face, 0] + int(row) * faces[face, 2] + int(column) if is_inside else absent


@kernel
def nearest_nodes(
    nodes: Array,
    starts: Array,
    corners: Array,
    faces: Array,
    size: float,
    reach: float,
    points: Array,
    homes: Array,
    found: Array,
    distances: Array,
) -> None:
    """Write the index of the node nearest to each point on a sphere to `found`, and its distance to `distances`.

    A point gets `ABSENT` if no node is within `reach`, and `UNSETTLED` if the search would take too long. The nodes are
    sorted into square buckets on the faces of a cube, and those of bucket b are ``starts[b]:starts[b + 1]``. `homes`
    has each point's own bucket.

    Projecting never lengthens a distance, so the buckets within some radius of a point hold every node within that
    radius. The radius grows until the nearest of their nodes is inside it.
    """
    scale, last = 1 / size, len(starts) - 1
    for i in range(len(points)):
        if i + 2 * _AHEAD < len(points):
            width = faces[_face(points[i + _AHEAD, 0], points[i + _AHEAD, 1], points[i + _AHEAD, 2]), 2]
            for step in (-width, 0, width):
                prefetch(starts, uint64(homes[i + 2 * _AHEAD] + step))
                start = 3 * starts[uint64(min(max(homes[i + _AHEAD] + step - 1, 0), last))]
                for line in range(3):
                    prefetch(nodes, uint64(start + 8 * line))
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        found[i], distances[i] = ABSENT, math.inf
        radius, top = min(0.75 * size, reach), max(abs(x), abs(y), abs(z))
        while x == x:
            best, least, compared = int64(0), math.inf, 0
            for face in range(6):
                height, first, second = _on_face(face, x, y, z)
                if height < top - 2 * radius or not faces[face, 1]:
                    continue
                first, second = (first - corners[face, 0]) * scale, (second - corners[face, 1]) * scale
                margin = radius * scale + 1e-6
                left, right = int(max(second - margin, 0.0)), min(int(second + margin + 1), faces[face, 2])
                if left >= right:
                    continue
                for row in range(int(max(first - margin, 0.0)), min(int(first + margin + 1), faces[face, 1])):
                    bucket = faces[face, 0] + row * faces[face, 2]
                    start, stop = starts[uint64(bucket + left)], starts[uint64(bucket + right)]
                    compared += stop - start
                    if compared <= _MOST_NODES:
                        for node in range(uint64(start), uint64(stop)):
                            square = (nodes[node, 0] - x) ** 2 + (nodes[node, 1] - y) ** 2 + (nodes[node, 2] - z) ** 2
                            best = int64(node) if square < least else best
                            least = min(square, least)
            least = math.sqrt(least)
            if compared > _MOST_NODES:
                found[i] = UNSETTLED
                break
            if least <= radius:
                found[i], distances[i] = best, least
                break
            if radius >= reach:
                break
            radius = min(least if least < math.inf else 2 * radius, reach)
            if radius > _WIDEST * size:
                found[i] = UNSETTLED
                break
