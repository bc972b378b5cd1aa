"""Gaps between the bins of an axis: refusing windows that would run across one, and filling those between tensors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis
from tensor_engine.labels.bins import Bins, are_same_bins, bin_labels, starts_between, ticks_of
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.order import is_ascending
from tensor_engine.labels.tables import LabelTable, origin, subset
from tensor_engine.runtime import DriverShare


def _are_neighbours(bins: Bins, array: Any) -> Array:
    """Return, for each bin label in an Arrow array but the last, whether its bin touches that of the next label."""
    if isinstance(bins, Frequency):
        ticks = bins.ticks_of(array)
        return bins.starts(np.maximum(ticks[1:], ticks[:-1]) - 1) == np.minimum(ticks[1:], ticks[:-1])
    left, right = (ends.to_numpy(zero_copy_only=False) for ends in array.flatten())
    if bins.period is None:
        return (right[:-1] == left[1:]) | (left[:-1] == right[1:])
    steps = np.abs([right[:-1] - left[1:], left[:-1] - right[1:]])
    return ((steps == 0) | np.isclose(steps, bins.period, 1e-9, 0)).any(axis=0)


def check_no_gaps(axis: Axis, length: int | None, memory: int) -> None:
    """Raise ValueError if a binned axis skips a bin within a window, when it is cut into windows of `length` positions.

    If `length` is None, the whole axis is one window.
    """
    if not (axis.bins and (table := axis.labels)):
        return
    step, dim = max(1, DriverShare.BLOCK.of(memory) // 128), axis.name  # Each label is allowed 128 bytes.
    for start in range(0, table.length - 1, step):
        array = table.columns[0].plain(table.read(start, min(start + step + 1, table.length))[0])[1]
        after = start + 1 + np.flatnonzero(~_are_neighbours(axis.bins, array))
        if len(after := after[after % (length or table.length) > 0]):
            raise ValueError(
                f"On {dim!r}, the bin {table.at(int(after[0]) - 1)} is followed by {table.at(int(after[0]))}, which is "
                "not its neighbour. Select a stretch without gaps, or use groupby. Deleting with keep_labels=True "
                f"leaves no gaps. To go by position, forget the bins with with_labels({{{dim!r}: t.labels[{dim!r}]}})."
            )


def bins_between(axes: Sequence[Axis], dim: str, memory: int) -> dict[int, LabelTable]:
    """Return the bins that are missing between axes that are concatenated, by the number of the axis after each gap.

    The result is empty unless the axes have bins of one frequency and are in order. A gap between two slices of one
    axis is taken to be deliberate, and is not filled.
    """
    frequency = next((axis.bins for axis in axes if axis.labels and axis.labels.length), None)
    if not isinstance(frequency, Frequency) or not all(axis.labels for axis in axes):
        return {}
    tables = {number: axis.labels for number, axis in enumerate(axes) if axis.labels and axis.labels.length}
    if not all(are_same_bins(axes[n].bins, frequency) and is_ascending(tables[n], memory) for n in tables):
        return {}
    found = {}
    for (_, earlier), (number, later) in pairwise(tables.items()):
        ends = subset(earlier, np.array([earlier.length - 1])), subset(later, np.array([0]))
        last, first = (int(ticks_of(frequency, end)[0]) for end in ends)
        if first <= last:
            return {}
        is_cut = origin(ends[0])[0].token == origin(ends[1])[0].token
        if not is_cut and len(ticks := starts_between(frequency, last, first, dim, memory)[1:-1]):
            found[number] = bin_labels(frequency, ticks, later.columns[0])
    return found
