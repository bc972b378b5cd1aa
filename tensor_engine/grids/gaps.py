"""Finding the steps of an axis that are gaps in the data, as opposed to uneven spacing.

Each function takes the steps between ascending coordinates, and returns which of them are gaps.
"""

import numpy as np

from tensor_engine.model import Array

#: At a place where data is likely to end, a step is a gap if it is this many times the steps around it.
WIDEST_JOINT = 1.5
_WIDEST_STEP = 3  # Between two evenly spaced stretches, a step is a gap if it is this many times their steps.
_EVEN = 1.15  # Steps count as equal up to this ratio, so that the lengths of months do.


def _shifted(values: Array, by: int) -> Array:
    """Return an array whose item i is ``values[i + by]``, or NaN where that is outside `values`."""
    padded = np.pad(values, abs(by), constant_values=np.nan)
    return padded[abs(by) + by :][: len(values)]


def _are_even(first: Array, second: Array | float) -> Array:
    return np.maximum(first, second) <= _EVEN * np.minimum(first, second)


def typical(values: Array) -> float:
    """Return the lower median, or 0 if there are no values."""
    return float(np.quantile(values, 0.5, method="lower")) if len(values) else 0.0


def between_stretches(steps: Array) -> Array:
    """Return a mask of the `steps` between an axis's coordinates that are gaps between two evenly spaced stretches.

    An example is the step over the winter in a series that holds only summers.
    """
    before, after = _shifted(steps, -1), _shifted(steps, 1)
    is_long = steps > _WIDEST_STEP * np.maximum(before, after)
    return is_long & _are_even(before, _shifted(steps, -2)) & _are_even(after, _shifted(steps, 2))


def between_files(steps: Array, is_seam: Array, are_dates: bool) -> Array:
    """Return a mask of the `steps` between an axis's coordinates that are so long that a file seems to be missing.

    Only steps from one file to the next count, which `is_seam` marks. `are_dates` says that the axis is one of time.
    """
    inner = np.where(is_seam, np.nan, steps)
    beside, usual = np.fmax(_shifted(inner, -1), _shifted(inner, 1)), typical(steps)
    # Between files of one value each, only the other seams tell the step. Levels may be spaced in any way, and
    # three equal steps in a row are a change of spacing, as in a forecast that goes from hours to three hours.
    is_regular = are_dates or 2 * _are_even(steps, usual).sum() > len(steps)
    is_middle = (_are_even(steps, _shifted(steps, -1)) & _are_even(steps, _shifted(steps, 1))).astype(float)
    is_in_run = (is_middle > 0) | (_shifted(is_middle, -1) > 0) | (_shifted(is_middle, 1) > 0)
    is_long = (steps > WIDEST_JOINT * usual) & ~is_in_run & is_regular
    return is_seam & np.where(np.isnan(beside), is_long, steps > WIDEST_JOINT * beside)


def between_bounds(widths: Array, holes: Array, is_seam: Array) -> Array:
    """Return a mask of the spaces between an axis's consecutive cells that are so wide that a cell seems to be missing.

    `widths` has each cell's width, and `holes` the space between its bounds and the next cell's. `is_seam` marks the
    spaces between two files, which are ignored in finding the usual space.
    """
    return holes > max(typical(holes[~is_seam]), 0) + np.minimum(widths[:-1], widths[1:]) / 2


def around_circle(steps: Array, closing: float) -> Array:
    """Return a mask of the `steps` between longitudes that marks the part of the circle that a regional grid lacks.

    At most one step is marked. None is if the widest is `closing`, the step from the last longitude round to the first.
    """
    circle, found = np.append(steps, closing) if closing > 0 else steps, np.zeros(len(steps), bool)
    if (widest := int(circle.argmax())) < len(steps):
        found[widest] = circle[widest] > WIDEST_JOINT * max(circle[widest - 1], circle[(widest + 1) % len(circle)])
    return found
