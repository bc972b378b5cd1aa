"""Keys for points that may lie outside their source, or that stand for windows of it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tensor_engine.errors import CoordinateError
from tensor_engine.ingest.checks import complaint, signed_columns
from tensor_engine.model import Array, KeySpace

_FAR = 2**62


class Margins(KeySpace):
    """An encoding of points as integer keys that allows for points outside an array of the shape `sizes`.

    Each point is the first corner of a window of cells of the shape `window`, which by default is one cell. `mode` says
    what happens to a window that is not wholly inside the array. "refuse" raises an error. "clip" replaces a coordinate
    that is missing, or at which the window misses its axis altogether, by minus the window's length. "keep" keeps the
    corner as it is, and raises only for a coordinate that is missing or about 2**62 or more from zero.
    """

    def __init__(self, sizes: Sequence[int], window: Sequence[int] | None, mode: Literal["refuse", "clip", "keep"]):
        self.sizes, self.window, self.mode = tuple(sizes), None if window is None else tuple(window), mode
        self.extents = self.window or (1,) * len(sizes)
        self._before = {"refuse": [0] * len(sizes), "clip": self.extents, "keep": [_FAR] * len(sizes)}[mode]
        super().__init__(
            2 * _FAR - 1 if mode == "keep" else sum(pair) for pair in zip(sizes, self._before, strict=True)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Margins, (self.sizes, self.window, self.mode)

    def admit(self, groups: Sequence[Array], where: Callable[[int], str]) -> Array:
        """Return the keys of windows' first corners, or raise CoordinateError for one that `mode` does not allow.

        Each array in `groups` holds the corners' coordinates on one or several axes. `where` describes a row by its
        number, for the message.
        """
        shifted = []
        for axis, (given, cells, is_missing) in enumerate(signed_columns(self.ndim, groups, where)):
            size, extent, before = self.sizes[axis], self.extents[axis], self._before[axis]
            last = size - extent if self.mode == "refuse" else self.shape[axis] - before - 1
            is_off = is_missing | (cells < -before) | (cells > last)
            if self.mode != "clip" and is_off.any():
                row = int(is_off.argmax())
                problem = complaint(given[row], size)
                if 0 <= cells[row] < size and not is_missing[row]:
                    problem = f"is {cells[row]}, so a window of {extent} ends beyond an axis of size {size}. "
                    problem += 'Move it, or give outside="fill"'
                raise CoordinateError(f"{where(row)}: the coordinate on axis {axis} {problem}.")
            shifted.append(np.where(is_off, 0, cells + before))
        return self.encode(*shifted)

    def decode(self, keys: Array, *, by_axis: bool = False) -> Array:
        """Convert integer keys back to the coordinates of windows' first corners, which may lie outside the array.

        The result has a row for each key, or with `by_axis` a row for each axis.
        """
        coords = super().decode(keys, by_axis=by_axis)
        coords -= np.array(self._before)[:, None] if by_axis else self._before
        return coords

    def overhanging(self, corners: Array) -> Array:
        """Return the numbers of the windows that are not wholly on the source. `corners` has a row for each axis."""
        lasts = np.subtract(self.sizes, self.extents)
        return np.flatnonzero(((corners < 0) | (corners > lasts[:, None])).any(axis=0))

    def off_cells(self, corners: Array) -> Array:
        """Return a mask of the cells that lie outside the array, in the window that starts at each of `corners`.

        `corners` has a row for each axis. The mask has the shape ``(points, *window)``, or ``(points,)`` without a
        window.
        """
        mask = np.zeros((corners.shape[1], *self.extents), bool)
        for axis, (size, extent) in enumerate(zip(self.sizes, self.extents, strict=True)):
            cells = corners[axis][:, None] + np.arange(extent)
            np.moveaxis(mask, axis + 1, 1)[(cells < 0) | (cells >= size)] = True
        return mask if self.window else mask.reshape(-1)
