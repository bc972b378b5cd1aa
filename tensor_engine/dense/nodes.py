"""The coordinates of an axis as ascending nodes, among which points are found."""

from typing import Any

import numpy as np

from tensor_engine.dense.footprint import Between
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array

_kernels = LazyModule("tensor_engine.kernels.locate")
_WIDEST_SEAM = 1.5  # in steps; an axis with a wider gap covers only a part of its period


class Nodes:
    """`values` are distinct, in any order, and float32, float64 or int64. Points are rounded to that type.

    A point is on the axis up to half a step beyond its ends if it `overhangs`, and within `tolerance` of a node.
    """

    def __init__(self, values: Array, overhangs: bool, tolerance: Any = None, period: Any = None) -> None:
        is_whole = values.dtype.kind == "i"
        if period and len(values) > 2 and not (np.diff(values) > 0).all() and not (np.diff(values) < 0).all():
            unwrapped = np.unwrap(values, period=period).astype(values.dtype)  # as in 170, 175, -180, -175
            values = unwrapped if abs(np.sign(np.diff(unwrapped)).sum()) == len(values) - 1 else values
        self._cells = np.argsort(values, kind="stable")
        self._nodes, self._period = values[self._cells], period
        if len(values) == 1:
            self._nodes, self._cells = self._nodes.repeat(2), self._cells.repeat(2)
        first, second, last_but_one, last = self._nodes[[0, 1, -2, -1]].tolist()
        steps = second - first, last - last_but_one
        reach = [(step // 2 if is_whole else step / 2) * overhangs for step in steps]
        if len(values) == 1 and overhangs and tolerance:  # It has no step to go by.
            reach = [tolerance] * 2
        low, high = first - reach[0], last + reach[1]
        if period:
            gap = first + period - last
            #: Points are moved by whole periods to this or beyond.
            self._origin = first if gap <= _WIDEST_SEAM * max(steps) else first - (gap // 2 if is_whole else gap / 2)
            if gap > 0 and self._origin == first:
                self._nodes = np.append(self._nodes, self._nodes.dtype.type(first + period))
                self._cells, high = np.append(self._cells, self._cells[0]), max(first + period, self._nodes[-1].item())
        far = 2**63 - 1 if is_whole else np.inf
        limits = [max(low, -far), min(high, far), far if tolerance is None else min(tolerance, far)]
        self._limits = np.array(limits, np.int64 if is_whole else np.float64)

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes + self._cells.nbytes

    def _moved(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            if self._period and points.dtype.kind == "i":
                points = self._origin + (points % self._period - self._origin % self._period) % self._period
            elif self._period:
                points = np.maximum(
                    points - np.floor((points - self._origin) / self._period) * self._period, self._origin
                )
            moved = np.ascontiguousarray(points, self._nodes.dtype).view()
        moved.flags.writeable = False  # so that one compiled version serves all callers
        return moved

    def nearest(self, points: Array) -> Array:
        """The cell of each point, or -1."""
        found = np.empty(len(points), np.int64)
        _kernels.nearest(self._nodes, self._cells, self._limits, self._moved(points), found)
        return found

    def between(self, points: Array, side: int) -> Between:
        """The cells are -1 for a point that is not on the axis.

        One that is on a node gets the next node too, or the one before, or neither, for a `side` of 1, -1 or 0.
        """
        found, weights = np.empty((2, len(points)), np.int64), np.empty(len(points))
        _kernels.between(self._nodes, self._cells, self._limits, self._moved(points), side, found, weights)
        return Between(found[0], found[1], weights)
