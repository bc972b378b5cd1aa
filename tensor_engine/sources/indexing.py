"""Parsing the index that stands between a DenseTensor's square brackets."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_engine.model import Array
from tensor_engine.sources.source import Index


@dataclass
class Subscript:
    """A parsed index: a slice of each axis, and at most one list of positions to look up afterwards."""

    #: These are the cells to keep of each axis.
    cells: list[range]
    #: This gives the old axis of each axis of the result, or None for a new one.
    axes: list[int | None]
    #: The positions `rows` are looked up afterwards, on the result's axis `rows_axis`. With `rows_first`, their axes
    #: come first in the result.
    rows: Array | None = None
    rows_axis: int = 0
    rows_first: bool = False


def _outside(position: Any, axis: int, size: int) -> IndexError:
    return IndexError(f"The index {position} is outside axis {axis}, whose size is {size}.")


def _positions(item: Any, axis: int, size: int) -> Array:
    rows = np.asarray(item)
    if rows.dtype.kind == "b" and rows.ndim == 1:
        if len(rows) != size:
            raise IndexError(f"The mask has {len(rows)} cells and axis {axis} has {size}. Give one for each.")
        return np.flatnonzero(rows)
    if rows.size and rows.dtype.kind not in "iu":
        raise IndexError(
            f"Cannot index axis {axis} with {rows.dtype} values. "
            "Give an integer, a slice, None, ..., or a list of integers or booleans."
        )
    if (wrong := (rows < -size) | (rows >= size)).any():
        raise _outside(rows[wrong][0], axis, size)
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + size, rows)


def as_integer(item: Any) -> int | None:
    """Return an item of an index as an integer if NumPy would take it as one, and otherwise None."""
    if getattr(item, "shape", None) == ():
        item = np.asarray(item)[()]
    elif hasattr(item, "shape"):
        return None
    return operator.index(item) if hasattr(item, "__index__") and not isinstance(item, bool | np.bool_) else None


def parse(key: Any, shape: Index) -> Subscript:
    items = list(key) if isinstance(key, tuple) else [key]
    picking = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    used = sum(item is not None and item is not ... for item in items)
    gaps = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    if len(gaps) > 1:
        raise IndexError("An index can hold only one ellipsis.")
    if used > len(shape):
        raise IndexError(f"There are {used} indices for {len(shape)} axes. Give at most one for each.")
    items[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(shape) - used)
    # As in NumPy, a list's axes come first if a slice stands between it and an integer.
    found = Subscript([], [], rows_first=bool(picking) and picking[-1] - picking[0] >= len(picking))
    for item in items:
        axis = len(found.cells)
        if item is None:
            found.axes.append(None)
        elif (position := as_integer(item)) is not None:
            if not -shape[axis] <= position < shape[axis]:
                raise _outside(position, axis, shape[axis])
            found.cells.append(range(position % shape[axis], position % shape[axis] + 1))
        else:
            if not isinstance(item, slice):
                if found.rows is not None:
                    raise IndexError("Only one axis can be indexed with a list. To read points, use te.gather.")
                found.rows, found.rows_axis, item = _positions(item, axis, shape[axis]), len(found.axes), slice(None)
            found.cells.append(range(shape[axis])[item])
            found.axes.append(axis)
    return found
