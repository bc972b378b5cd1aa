"""A compiled loop that finds the quadrilateral of a curvilinear grid that holds a point, and the place within it.

The quadrilateral (row, column) has that node and the next along each axis as its corners. The last node's next is the
first. Its sides are great circles. Corners are projected onto the plane that touches the sphere at the point, where
they are complex numbers and the point is 0.
"""

import math

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch

_AHEAD = 6  # The corners of this many later points are prefetched while one is placed.


@inline
def _cross(first: complex, second: complex) -> float:
    return first.real * second.imag - first.imag * second.real


@inline
def _dot(first: complex, second: complex) -> float:
    return first.real * second.real + first.imag * second.imag


@inline
def _projected(nodes: Array, node: int, x: complex, y: complex, z: complex) -> complex:
    return nodes[node, 0] * x + nodes[node, 1] * y + nodes[node, 2] * z


@inline
def _clamped(weight: float) -> float:
    return min(weight, 1.0) if weight > 0 else 0.0


@inline
def _place(origin: complex, across: complex, down: complex, twist: complex) -> tuple[float, float, float]:
    """Invert a bilinear map: return the position (t, s) of the point 0 in a quadrilateral, and the remaining error.

    This solves ``origin + s * across + t * down + s * t * twist = 0`` for t and s from 0 to 1, where points of the
    plane are complex numbers. The error is the distance from 0, which is positive if that lies outside.
    """
    a, b, c = _cross(down, twist), _cross(origin, twist) + _cross(down, across), _cross(origin, across)
    spread = math.sqrt(max(b * b - 4 * a * c, 0.0))
    half = (spread - b) / 2 if b < 0 else -(spread + b) / 2  # This form of the roots loses no digits.
    best = 0.0, 0.0, math.inf
    for root in (c / half, half / a):
        t = _clamped(root)
        start, line = origin + t * down, across + t * twist
        s = _clamped(-_dot(start, line) / _dot(line, line))
        rest = start + s * line
        miss = math.sqrt(_dot(rest, rest))
        if miss < best[2]:
            best = t, s, miss
    return best


@kernel
def walk(
    nodes: Array, slots: Array, is_whole: Array, points: Array, cells: Array, weights: Array, misses: Array
) -> None:
    """Find the quadrilateral of a curvilinear grid that holds each point, by walking toward it from a nearby node.

    `nodes` and `points` are unit vectors, and `slots` has the row in `nodes` of each node of the grid. Only
    quadrilaterals that are marked in `is_whole` are entered. `cells` has the flat position of the node to start from,
    or -1, and gets that of the last quadrilateral. `weights` gets the interpolation weights, with a row for each axis.
    `misses` gets the distance of the point from that quadrilateral, as a part of its size.
    """
    height, width = slots.shape
    flat = slots.reshape(-1)
    for i in range(len(points)):
        if i + 2 * _AHEAD < len(points):
            for step in (-width, 0, width):
                prefetch(slots, uint64(cells[i + 2 * _AHEAD] + step))
                prefetch(is_whole, uint64(cells[i + 2 * _AHEAD] + step))
                for cell in range(cells[i + _AHEAD] + step - 1, cells[i + _AHEAD] + step + 2):
                    prefetch(nodes, uint64(3 * flat[uint64(min(max(cell, 0), len(flat) - 1))] + 1))
        misses[i], weights[0, i], weights[1, i] = math.inf, 0.0, 0.0
        if cells[i] < 0:
            continue
        row, column = cells[i] // width, cells[i] % width
        for corner in range(4):
            if is_whole[row - (corner >> 1), column - (corner & 1)]:
                row, column = (row - (corner >> 1)) % height, (column - (corner & 1)) % width
                break
        if not is_whole[row, column]:
            continue
        # The real parts point east and the imaginary parts north. At a pole, any direction serves as east.
        px, py, pz = points[i, 0], points[i, 1], points[i, 2]
        radius = math.sqrt(px * px + py * py)
        cosine, sine = (px / radius, py / radius) if radius > 0 else (1.0, 0.0)
        x, y, z = complex(-sine, -pz * cosine), complex(cosine, -pz * sine), complex(0.0, radius)
        for remaining in range(height + width, -1, -1):
            below, right = row + 1 if row + 1 < height else 0, column + 1 if column + 1 < width else 0
            a, b = _projected(nodes, slots[row, column], x, y, z), _projected(nodes, slots[row, right], x, y, z)
            d, c = _projected(nodes, slots[below, column], x, y, z), _projected(nodes, slots[below, right], x, y, z)
            area = _cross(c - a, d - b) / 2
            # Cross the side that the point is furthest beyond, of those that have a quadrilateral behind them.
            worst, next_row, next_column = -1e-9, row, column
            for beyond, its_row, its_column in (
                (_cross(a, b) / area, row - 1, column),
                (_cross(b, c) / area, row, right),
                (_cross(c, d) / area, below, column),
                (_cross(d, a) / area, row, column - 1),
            ):
                if beyond < worst and is_whole[its_row, its_column]:
                    worst, next_row, next_column = beyond, its_row, its_column
            if not remaining or (next_row == row and next_column == column):
                weights[0, i], weights[1, i], miss = _place(a, b - a, d - a, a - b + c - d)
                cells[i], misses[i] = row * width + column, miss / math.sqrt(abs(area)) if area else math.inf
                break
            row, column = next_row if next_row >= 0 else height - 1, next_column if next_column >= 0 else width - 1
