"""Finding points on a grid whose latitude and longitude both vary along two axes."""

import numpy as np

from tensor_engine.grids.gaps import WIDEST_JOINT
from tensor_engine.grids.sphere import SAME_PLACE, SphereIndex
from tensor_engine.join.footprint import Between
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array

_kernels = LazyModule("tensor_engine.kernels.quadrilaterals")
_WIDEST_STEP = 3  # A step that is this many times those before and after it is a break in the grid.
_SIDE_MARGIN = (
    1e-7  # A point is on a side of a quadrilateral if it is within this fraction of the quadrilateral's size.
)
_EDGE_MARGIN = (
    0.02  # The grid's edge gets this wider margin, as it may be a parallel and so differ from a great circle.
)
#: A grid continues past its last node if another node is within this fraction of a step of where the next would be.
_CONTINUATION_MARGIN = 0.4
_OTHER_STARTS = 8
_BATCH = 2**12


def _dots(first: Array, second: Array) -> Array:
    return np.einsum("...i,...i->...", first, second)


def _is_closed(nodes: Array) -> bool:
    """Return whether a 2-D grid's first axis goes around the globe. `nodes` has a unit vector for each grid point."""
    if len(nodes) < 3:
        return False
    last, closing, first = nodes[-1] - nodes[-2], nodes[0] - nodes[-1], nodes[1] - nodes[0]
    longest = np.maximum(_dots(last, last), _dots(first, first))
    follows = (_dots(closing, last) > 0) & (_dots(closing, closing) <= WIDEST_JOINT**2 * longest)
    return bool(2 * follows.sum() > (longest > SAME_PLACE**2).sum())


def _links(nodes: Array, axis: int) -> tuple[Array, float]:
    """Return a mask of the nodes of a 2-D grid that adjoin the next along `axis`, and the longest such distance.

    `nodes` holds unit vectors. Two nodes do not adjoin if either is missing, or if they are far further apart than
    their neighbours. The last node adjoins the first only if the axis goes around the globe.
    """
    squares = np.zeros(nodes.shape[:2], np.float32)
    for component in np.moveaxis(nodes, 2, 0):
        steps = np.roll(component, -1, axis)
        steps -= component
        squares += np.square(steps, out=steps)
        del steps
    if not _is_closed(nodes.swapaxes(0, axis)):
        squares.swapaxes(0, axis)[-1] = np.nan
    beside = np.fmax(np.roll(squares, 1, axis), np.roll(squares, -1, axis))
    is_linked = ~np.isnan(squares) & ~(squares > _WIDEST_STEP**2 * beside + SAME_PLACE**2)
    return is_linked, float(np.sqrt(squares.max(where=is_linked, initial=0)))


class Curvilinear:
    """This finds points on a grid of `shape` whose latitudes and longitudes vary along both axes.

    `nodes` has a unit vector for each cell, in row-major order.
    """

    def __init__(self, nodes: Array, shape: tuple[int, ...]) -> None:
        (down, longest_down), (across, longest_across) = (_links(nodes.reshape(*shape, 3), axis) for axis in (0, 1))
        self._is_linked = down, across
        #: These say whether each node has a link on all four sides, and whether each quadrilateral has all four of its
        #: own.
        self._is_inner = down & across & np.roll(down, 1, 0) & np.roll(across, 1, 1)
        self._is_whole = down & across & np.roll(down, -1, 1) & np.roll(across, -1, 0)
        #: No point on the grid is further than this from a node.
        self._reach = longest_down + longest_across + SAME_PLACE
        self.index = SphereIndex(nodes)
        self._slots = np.empty(shape, np.int32)
        self._slots.reshape(-1)[self.index.cells] = np.arange(len(nodes), dtype=np.int32)

    def _steps(self, place: tuple[Array, ...], axis: int) -> tuple[Array, Array, Array]:
        """Return the 3-D vector of one grid step along `axis` at the nodes whose rows and columns are in `place`.

        Also return two masks: whether each node has a neighbour before it, and whether it has one after it.
        """
        before, after, nodes = list(place), list(place), self.index.nodes
        before[axis], after[axis] = place[axis] - 1, (place[axis] + 1) % self._slots.shape[axis]
        has_before, has_after = self._is_linked[axis][tuple(before)], self._is_linked[axis][place]
        start = np.where(has_before, self._slots[tuple(before)], self._slots[place])
        stop = np.where(has_after, self._slots[tuple(after)], self._slots[place])
        return (nodes[stop] - nodes[start]) / (1 + (has_before & has_after))[:, None], has_before, has_after

    def _is_beyond_edge(self, points: Array, cells: Array) -> Array:
        """Return which points are over half a step past their nearest grid point, on a side where the grid ends."""
        place = np.divmod(cells, self._slots.shape[1])
        nodes, axes = self.index.nodes[self._slots[place]], [self._steps(place, axis) for axis in (0, 1)]
        offsets, lengths = points - nodes, [np.sqrt(_dots(step, step)) for step, _, _ in axes]
        is_beyond = np.sqrt(_dots(offsets, offsets)) > lengths[0] + lengths[1] + SAME_PLACE
        for axis, (step, has_before, has_after) in enumerate(axes):
            along = axes[1 - axis][0] / np.maximum(lengths[1 - axis], SAME_PLACE)[:, None]
            normal = step - along * _dots(step, along)[:, None]
            ahead, half = _dots(offsets, normal), (0.5 + _EDGE_MARGIN) * _dots(step, normal)
            rows = np.flatnonzero(~is_beyond & ((~has_after & (ahead > half)) | (~has_before & (ahead < -half))))
            # Where a grid folds or overlaps, as ocean grids do, it goes on although its axis ends.
            onward = nodes[rows] + np.sign(ahead[rows])[:, None] * step[rows]
            distances = self.index.nearest(onward / np.sqrt(_dots(onward, onward))[:, None], self._reach)[1]
            is_beyond[rows] = distances > _CONTINUATION_MARGIN * lengths[axis][rows] + SAME_PLACE
        return is_beyond

    def nearest(self, points: Array, reach: float | None) -> list[Array]:
        """Return the row and the column of the grid point (*node*) that is nearest to each of `points`.

        Both are -1 if that node is further than `reach`. If `reach` is None, they are -1 for a point beyond the cells
        at the grid's edge.
        """
        cells = self.index.cells_of(self.index.nearest(points, self._reach if reach is None else reach)[0])
        if reach is None:
            rows = np.flatnonzero(~self._is_inner.reshape(-1).take(cells) & (cells >= 0))
            for start in range(0, len(rows), _BATCH):
                some = rows[start : start + _BATCH]
                cells[some[self._is_beyond_edge(points[some], cells[some])]] = -1
        rows = cells // self._slots.shape[1]
        return [rows, np.where(cells < 0, cells, cells - rows * self._slots.shape[1])]

    def _walk(self, points: Array, slots: Array) -> tuple[Array, Array, Array]:
        cells, weights, misses = self.index.cells_of(slots), np.empty((2, len(points))), np.empty(len(points))
        _kernels.walk(self.index.nodes, self._slots, self._is_whole, points, cells, weights, misses)
        return cells, weights, misses

    def between(self, points: Array, reach: float | None) -> list[Between]:
        """Return, for each grid axis, the two indices around each point and the weight for bilinear interpolation.

        `points` are unit vectors on the sphere. The first index is -1 for a point that is outside the grid, or further
        than `reach` from every grid point.
        """
        slots = self.index.nearest(points, self._reach if reach is None else min(reach, self._reach))[0]
        cells, weights, misses = self._walk(points, slots)
        # A walk can end at a hole or an overlap that a walk from another node does not meet.
        lost = np.flatnonzero((misses > _SIDE_MARGIN) & (slots >= 0))
        for start in range(0, len(lost), _BATCH):
            rows = lost[start : start + _BATCH]
            for others in self.index.neighbours(points[rows], _OTHER_STARTS, self._reach)[0].T:
                its_cells, its_weights, its_misses = self._walk(points[rows], np.ascontiguousarray(others))
                better = rows[is_better := its_misses < misses[rows]]
                cells[better], misses[better] = its_cells[is_better], its_misses[is_better]
                weights[:, better] = its_weights[:, is_better]
        found, is_outside = [], ~(misses <= _EDGE_MARGIN)
        for first, weight, size in zip(np.divmod(cells, self._slots.shape[1]), weights, self._slots.shape, strict=True):
            # A point on a side takes nothing from the far corners, which may be missing, as on land.
            second = np.where(first + 1 < size, first + 1, 0)
            first, second = (
                np.where(weight > 1 - _SIDE_MARGIN, second, first),
                np.where(weight < _SIDE_MARGIN, first, second),
            )
            first[is_outside] = -1
            found.append(Between(first, second, np.where(first == second, 0.0, weight)))
        return found
