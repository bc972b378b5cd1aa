"""The labels of a coarsened axis, on which each window of neighbouring positions becomes one position."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensor_engine.labels.axes import Axis
from tensor_engine.labels.bins import Edges, edges_checksum
from tensor_engine.labels.columns import as_index
from tensor_engine.labels.gaps import check_no_gaps
from tensor_engine.labels.given import label_table
from tensor_engine.labels.libraries import pd
from tensor_engine.labels.matching import check_room
from tensor_engine.labels.order import has_order, is_ascending
from tensor_engine.labels.tables import subset
from tensor_engine.runtime import DriverShare


def _window_labels(index: Any, length: int) -> Any:
    """Return the mean of each window of `length` labels, or for intervals the interval that covers the window."""
    windows = np.arange(len(index)) // length
    if isinstance(index, pd.IntervalIndex):
        left, right = (pd.Series(ends).groupby(windows) for ends in (index.left, index.right))
        return pd.IntervalIndex.from_arrays(left.min(), right.max(), index.closed, index.name)
    if index.dtype.kind != "M":
        return pd.Index(pd.Series(index).groupby(windows).mean(), name=index.name)
    # Times would lose their last digits as floats, so their offsets from the first time are averaged.
    first = pd.Series(index).groupby(windows).first()
    return pd.Index(first + pd.Series(index - first.array[windows]).groupby(windows).mean(), name=index.name)


def check_in_order(axis: Axis, memory: int) -> None:
    """Raise ValueError if an axis's labels are quantities, such as numbers or times, that neither ascend nor descend.

    Only labels that were collected from the rows of a table are checked. Those that the caller listed may have any
    order.
    """
    if (
        axis.is_found
        and (table := axis.labels)
        and has_order(table)
        and not any(is_ascending(each, memory) for each in (table, subset(table, range(table.length)[::-1])))
    ):
        raise ValueError(
            f"The labels of {axis.name!r} are out of order, so a window would not hold neighbouring values. Put them "
            f"in order first, as with sel({axis.name}=t.labels[{axis.name!r}].unique().sort_values())."
        )


def coarsened(axis: Axis, length: int, memory: int) -> Axis:
    """Return a shorter axis on which each `length` neighbouring positions become one. The annotations are dropped.

    Numbers and times are averaged, as in xarray, and intervals are merged. For other labels, the first one is taken.
    Raise ValueError if `check_in_order` or `check_no_gaps` finds that the merged labels are not neighbours. A `length`
    of 1 returns the axis as it is.
    """
    if length == 1:
        return axis
    if (table := axis.labels) is None:
        return axis.bare
    check_in_order(axis, memory)
    check_no_gaps(axis, length, memory)
    kind = as_index(table.columns, [column.nulls(0) for column in table.columns])
    if not table.length or not (isinstance(kind, pd.IntervalIndex) or kind.dtype.kind in "iufmM"):
        return Axis(axis.name, table).taken(range(0, table.length, length))
    check_room(48 * table.length // length, memory, f"Labelling the windows of {axis.name!r}")
    step = max(1, DriverShare.BLOCK.of(memory) // (128 * length)) * length  # Each label is allowed 128 bytes.
    stretches = (table.read(start, min(start + step, table.length)) for start in range(0, table.length, step))
    first, *others = (_window_labels(as_index(table.columns, arrays), length) for arrays in stretches)
    index, bins = first.append(others), None
    if isinstance(axis.bins, Edges) and axis.bins.period:  # The wider bins keep the period.
        bins = replace(axis.bins, checksum=edges_checksum(index.left.union(index.right), memory))
    return Axis(axis.name, label_table(index, str(axis.name)), bins=bins)
