"""Finding points among the coordinates of an axis, which are sorted into ascending *nodes*."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from tensor_engine.grids import gaps
from tensor_engine.join.footprint import Between
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array

_kernels = LazyModule("tensor_engine.kernels.locate")
_TOUCHING = 1e-3  # Bounds that are floats touch if the hole between them is at most this fraction of a cell.

#: A point can be beyond the ends of an axis, in a gap, within the bounds of no cell, or beyond the tolerance.
Reason: TypeAlias = Literal["ends", "gap", "bounds", "tolerance"]


@dataclass(frozen=True)
class AxisValues:
    """The coordinate values along one axis of a grid, such as its latitudes, each with its index on that axis."""

    values: Array
    #: This is the position of each value in the source.
    cells: Array
    #: These are the two ends of each cell, if the source gives them.
    bounds: Array | None = None
    #: These are the positions in the source at which another file begins.
    seams: tuple[int, ...] = ()

    def take(self, rows: Array) -> "AxisValues":
        bounds = None if self.bounds is None else self.bounds[rows]
        return AxisValues(self.values[rows], self.cells[rows], bounds, self.seams)

    def astype(self, dtype: Any) -> "AxisValues":
        bounds = None if self.bounds is None else self.bounds.astype(dtype)
        return replace(self, values=self.values.astype(dtype), bounds=bounds)


def _ascending(axis: AxisValues, period: Any) -> AxisValues:
    """Return an axis's coordinates in ascending order, with each cell's lower bound before its upper one.

    If the values repeat after a `period`, as longitudes do, bounds are moved by whole periods next to their value.
    """
    values, bounds = axis.values, axis.bounds
    if period and len(values) > 2 and not (np.diff(values) > 0).all() and not (np.diff(values) < 0).all():
        # Longitudes may wrap in the middle of an axis, as in 170, 175, -180, -175.
        unwrapped = np.unwrap(values, period=period).astype(values.dtype)
        values = unwrapped if abs(np.sign(np.diff(unwrapped)).sum()) == len(values) - 1 else values
    if bounds is not None:
        if period and len(values) > 1:
            bounds = bounds - (np.rint((bounds - values[:, None]) / period).astype(bounds.dtype) * period)
        bounds = np.sort(bounds, axis=1).astype(values.dtype)
        if not (bounds[:, 0] < bounds[:, 1]).any():  # Instants are often given bounds of no width.
            bounds = None
    return replace(axis, values=values, bounds=bounds).take(np.argsort(values, kind="stable"))


def _steps(values: Array) -> Array:
    steps = np.diff(values if values.dtype.kind == "i" else values.astype(np.float64))
    return steps.view(np.uint64).astype(np.float64) if values.dtype.kind == "i" else steps


def _find_gaps(axis: AxisValues, steps: Array, period: Any, are_dates: bool) -> Array:
    is_seam = np.diff(np.searchsorted(axis.seams, axis.cells, "right")) != 0
    if axis.bounds is not None:
        lows, highs = axis.bounds.astype(np.float64).T
        is_gap = gaps.between_bounds(highs - lows, lows[1:] - highs[:-1], is_seam)
    else:
        is_gap = gaps.between_stretches(steps)
        if is_seam.any():
            is_gap |= gaps.between_files(steps, is_seam, are_dates)
    if period:
        is_gap |= gaps.around_circle(steps, axis.values[0].item() + period - axis.values[-1].item())
    return is_gap


def _closed_cells(axis: AxisValues, period: Any, are_dates: bool) -> Array:
    """Return an array with a row for each cell of an axis, holding the least and the greatest point that belong to it.

    The cells are given by ``axis.bounds``. A point on the edge between two cells belongs to the upper one. An upper
    edge that no cell follows belongs to its cell, except on an axis of dates, where it does only if it is also the
    cell's coordinate.
    """
    assert axis.bounds is not None
    lows, highs = axis.bounds.T.copy()
    if lows.dtype.kind == "i":
        is_followed, below = np.isin(highs, lows), highs - 1
    else:
        following = np.append(lows[1:], lows[0] + period if period else np.inf).astype(lows.dtype)
        is_touching = abs(following - highs) <= _TOUCHING * (highs - lows)
        highs[is_touching] = following[is_touching]
        is_followed, below = np.isin(highs, lows), np.nextafter(highs, -np.inf)
    is_open = (is_followed | (are_dates & (highs != axis.values))) & (lows < highs)
    return np.stack([lows, np.where(is_open, below, highs)], axis=1)


class Nodes:
    """Finds where points lie among the coordinate values (*nodes*) of one axis of a grid, such as its latitudes.

    The values must be distinct, and float32, float64 or int64, but may be in any order. Points are rounded to that
    type.

    A point is *on the axis* unless it is further than `tolerance` from every node, beyond the ends, or in a gap where
    data seems to be missing. At an end or a gap, the method "nearest" still accepts a point half a step past a node, or
    within a cell's bounds if the axis has those. "linear" accepts one that is past by `precision` times the node's
    magnitude, which allows for rounding.
    """

    def __init__(
        self,
        axis: AxisValues,
        method: str,
        tolerance: Any = None,
        period: Any = None,
        *,
        precision: float = 0,
        are_dates: bool = False,
    ) -> None:
        axis = _ascending(axis, period)
        self._nodes, self._cells, self._period = axis.values, axis.cells, period
        #: These are the least and the greatest point of each cell, if points are found by the cells' bounds.
        self._bounds: Array | None = None
        #: This has the start and the end of each gap in turn. A point that equals one of them is not in the gap.
        self._gaps: Array | None = None
        if method == "nearest" and axis.bounds is not None:
            self._bounds = _closed_cells(axis, period, are_dates)
            self._nodes = self._nodes.clip(*axis.bounds.T)
            low, high = self._bounds.min().item(), self._bounds.max().item()
            #: Points are moved by whole periods into the period that starts here.
            self._origin = low
        else:
            low, high = self._find_extent(axis, method, tolerance, precision, are_dates)
        if len(self._nodes) == 1:  # The kernels need an interval.
            self._nodes, self._cells = self._nodes.repeat(2), self._cells.repeat(2)
            self._bounds = None if self._bounds is None else self._bounds.repeat(2, axis=0)
        is_whole = self._nodes.dtype.kind == "i"
        far = 2**63 - 1 if is_whole else np.inf
        limits = [max(low, -far), min(high, far), far if tolerance is None else min(tolerance, far)]
        self._limits = np.array(limits, np.int64 if is_whole else np.float64)

    def _find_extent(
        self, axis: AxisValues, method: str, tolerance: Any, precision: float, are_dates: bool
    ) -> tuple[Any, Any]:
        """Return the least and the greatest point that count as being on the axis.

        Also record the gaps in its coordinates, and join its last coordinate to its first if it goes round a full
        period.
        """
        nodes, period, steps = axis.values, self._period, _steps(axis.values)
        is_whole, first, last = nodes.dtype.kind == "i", nodes[0].item(), nodes[-1].item()
        is_gap = _find_gaps(axis, steps, period, are_dates) if len(steps) else np.zeros(0, bool)
        if tolerance is not None:  # The caller accepts every point in a gap that is this short.
            is_gap &= steps > 2 * tolerance
        closing = first + period - last if period else 0
        is_closed = bool(period) and closing <= gaps.WIDEST_JOINT * max(steps[[0, -1]] if len(steps) else [0])
        usual = gaps.typical(steps[~is_gap]) or (closing if is_closed else 0)

        def reach(node: int, step: int) -> Any:
            """Return how far past coordinate number `node` a point is accepted, at a gap or an end of the axis.

            For the method "nearest" this is half of interval number `step`, which lies on the coordinate's other side.
            Other methods allow only for rounding.
            """
            if method != "nearest":
                return 0 if is_whole else abs(nodes[node].item()) * precision
            if not len(steps):
                return tolerance or 0
            length = steps[step] if 0 <= step < len(steps) and not is_gap[step] else usual
            return int(length) // 2 if is_whole else length / 2

        low, high = first - reach(0, 0), last + reach(-1, len(steps) - 1)
        if method != "exact" and is_gap.any():
            ends = [
                (nodes[i].item() + reach(i, i - 1), nodes[i + 1].item() - reach(i + 1, i + 1))
                for i in np.flatnonzero(is_gap).tolist()
            ]
            self._gaps = np.array([pair for pair in ends if pair[0] < pair[1]], nodes.dtype).reshape(-1)
        if period:
            self._origin = first if is_closed else first - (closing // 2 if is_whole else closing / 2)
        if is_closed and closing > 0:
            self._nodes = np.append(nodes, nodes.dtype.type(first + period))
            self._cells, high = np.append(self._cells, self._cells[0]), max(first + period, self._nodes[-1].item())
        return low, high

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._nodes, self._cells, self._bounds, self._gaps) if each is not None)

    @property
    def has_bounds(self) -> bool:
        return self._bounds is not None

    def why_outside(self, points: Array) -> Reason:
        """Return why the single point in `points` was not found on the axis.

        It is beyond the "ends", in a "gap", within the "bounds" of no cell, or further than the "tolerance" from every
        value.
        """
        (point,) = points = self._moved(points)
        if not self._limits[0] <= point <= self._limits[1]:
            return "ends"
        if self._gaps is not None and self._in_gaps(points)[0]:
            return "gap"
        if self._bounds is not None and not ((self._bounds[:, 0] <= point) & (point <= self._bounds[:, 1])).any():
            return "bounds"
        return "tolerance"

    def _moved(self, points: Array) -> Array:
        """Return the points as a read-only array in the type of the axis's coordinates.

        If the axis is periodic, as longitude is, they are first shifted by whole periods into the period that it
        covers.
        """
        with np.errstate(all="ignore"):
            if self._period and points.dtype.kind == "i":
                points = self._origin + (points % self._period - self._origin % self._period) % self._period
            elif self._period:
                points = np.maximum(
                    points - np.floor((points - self._origin) / self._period) * self._period, self._origin
                )
            moved = np.ascontiguousarray(points, self._nodes.dtype).view()
        moved.flags.writeable = False  # Then one compiled version serves all callers.
        return moved

    def _in_gaps(self, points: Array) -> Array:
        assert self._gaps is not None
        before = self._gaps.searchsorted(points, "left")
        return (before % 2 == 1) & (before == self._gaps.searchsorted(points, "right"))

    def nearest(self, points: Array) -> Array:
        """Return the index of the coordinate value nearest to each point, or -1 if the axis does not cover it.

        If the cells' bounds are in use, it is the index of the cell whose bounds hold the point.
        """
        found, points = np.empty(len(points), np.int64), self._moved(points)
        if self._bounds is None:
            _kernels.nearest(self._nodes, self._cells, self._limits, points, found)
        else:
            _kernels.containing(self._nodes, self._cells, self._limits, self._bounds, points, found)
        if self._gaps is not None:
            found[self._in_gaps(points)] = -1
        return found

    def between(self, points: Array, side: int) -> Between:
        """Return the cells on either side of each point, and the weight for interpolating linearly between them.

        The cells are -1 for a point that is not on the axis. A point exactly on a cell's coordinate is paired with the
        next cell if `side` is 1, the one before if -1, and no other if 0.
        """
        found, weights, points = np.empty((2, len(points)), np.int64), np.empty(len(points)), self._moved(points)
        _kernels.between(self._nodes, self._cells, self._limits, points, side, found, weights)
        if self._gaps is not None and len(self._gaps):
            # A point on the node at the edge of a gap takes nothing from the far side.
            sides = self._nodes.searchsorted(self._gaps[::2], "right") - 1
            ends = np.stack([self._nodes[sides], self._nodes[sides + 1]], axis=1).reshape(-1)
            rows = np.flatnonzero((ends.searchsorted(points, "left") | ends.searchsorted(points, "right")) & 1)
            found[:, rows], weights[rows] = found[(weights[rows] > 0.5).astype(int), rows], 0
            found[:, self._in_gaps(points)] = -1
        return Between(found[0], found[1], weights)
