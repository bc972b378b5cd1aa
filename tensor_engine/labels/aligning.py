"""Aligning axes by their labels: joining the labels, and finding the new position of each old one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis, are_equal, check_repeats, combined, merged
from tensor_engine.labels.bins import Bins, are_same_bins, bin_labels, first_stray, starts_between, ticks_of
from tensor_engine.labels.converting import comparable
from tensor_engine.labels.frequencies import Frequency
from tensor_engine.labels.matching import check_room, factorized, places_among, repeated
from tensor_engine.labels.tables import LabelTable, chained_labels, subset

JOINS = "outer", "inner", "left", "exact"
_JOIN_ADVICE = (
    "Give join='inner' to keep the labels that all have, or join='outer' to use the fill value for absent labels."
)


def _stray_label(binned: Axis, other: Axis, dim: str, memory: int) -> int | None:
    """Return the position of the first label of the axis `other` that is not a bin of the axis `binned`, or None."""
    assert binned.labels and other.labels
    if isinstance(binned.bins, Frequency):
        return first_stray(binned.bins, other.labels, memory)
    try:
        places = places_among(binned.labels, other.labels, dim, memory)
    except TypeError:
        return 0
    return int(places.argmin()) if places.min() < 0 else None


def common_bins(axes: Sequence[Axis], dim: str, memory: int) -> Bins | None:
    """Return the intervals that the labels of the first binned axis stand for, or None if no axis is binned.

    Raise ValueError if another axis is binned differently, or has a label that is not one of those intervals.
    """
    if (binned := next((axis for axis in axes if axis.bins), None)) is None:
        return None
    bins = binned.bins
    for axis in axes:
        if not (axis.labels and axis.labels.length) or are_same_bins(axis.bins, bins):
            continue
        has_same_steps = (
            isinstance(bins, Frequency) and isinstance(axis.bins, Frequency) and bins.has_steps_of(axis.bins)
        )
        if axis.bins and not has_same_steps:
            problem = f"another has {'other edges' if str(axis.bins) == str(bins) else axis.bins}"
        elif (stray := _stray_label(binned, axis, dim, memory)) is not None:
            problem = f"another has the label {axis.labels.at(stray)}, which is not one of those bins"
        else:
            continue
        options = "the same bins="
        if isinstance(bins, Frequency):
            options = f"bins={{{dim!r}: {bins.name!r}}}"
            # A fixed offset may be right for only half of the year.
            if bins.zone and bins.zone.startswith(("+", "-", "UTC+", "UTC-")):
                options += " and the name of the place's zone, as in timezone='Europe/Paris'"
            elif bins.zone:
                options += f" and timezone={bins.zone!r}"
        raise ValueError(f"On {dim!r}, one tensor has {bins}, and {problem}. Build both with {options}.")
    return bins


def unmeasured(table: LabelTable, position: int, dim: str, whose: str, advice: str) -> ValueError:
    """Return the ValueError for a label that one tensor of several lacks, so that its values there are unknown.

    The label is at `position` in `table`. `whose` names that tensor in the message, and `advice` says what to do.
    """
    return ValueError(
        f"The labels of {dim!r} differ: {whose} lacks {table.at(position)!r}, so nothing is known of its values there. "
        f"{advice} If the labels are of different kinds, such as gene symbols and ids, read all with one var_names=."
    )


def _with_all_bins(union: LabelTable, frequency: Frequency, dim: str, memory: int) -> tuple[LabelTable, Array]:
    """Add the time bins that are missing between those of `union`, a sorted table of the times at which bins start.

    Return the table of all bins, and the position in it of each row of `union`.
    """
    ticks, column = ticks_of(frequency, union), union.columns[0]
    every = starts_between(frequency, int(ticks[0]), int(ticks[-1]), dim, memory)
    return bin_labels(frequency, every, column), every.searchsorted(ticks).astype(np.int32)


def _join(
    axes: Sequence[Axis], join: str | None, bins: Bins | None, dim: str, memory: int
) -> tuple[LabelTable, list[Array]]:
    """Join the labels of several axes. Return the result and, for each axis, the new position of each label.

    A label that the join leaves out gets the position -1.
    """
    tables = [axis.labels for axis in axes if axis.labels]
    whole, work = chained_labels(tables, dim), f"Aligning the labels of {dim!r}"
    codes, union = factorized(whole, memory, work, keeps_missing=True)
    check_room(8 * whole.length + 8 * union.length * sum(table.length > 0 for table in tables), memory, work)
    numbers = np.split(codes, np.cumsum([table.length for table in tables])[:-1])
    for table, own in zip(tables, numbers, strict=True):
        if (is_repeat := np.bincount(own)[own] > 1).any():
            raise repeated(table, int(is_repeat.argmax()), dim)
    for number, (axis, own) in enumerate(zip(axes, numbers, strict=False)):
        if join is None and not axis.is_found and len(own) < union.length:
            lacking = int(np.bincount(own, minlength=union.length).argmin())
            raise unmeasured(union, lacking, dim, f"tensor {number}", _JOIN_ADVICE)
    if join in (None, "outer"):
        if isinstance(bins, Frequency) and all(axis.is_found for axis in axes):
            union, places = _with_all_bins(union, bins, dim, memory)
            numbers = [places[own] for own in numbers]
        return union, numbers
    kept = numbers[0] if join == "left" else numbers[0][np.bincount(codes)[numbers[0]] == len(tables)]
    places = np.full(union.length, -1, np.int32)
    places[kept] = np.arange(len(kept))
    return subset(union, kept.astype(np.int64)), [places[own] for own in numbers]


def check_exact(tables: Sequence[LabelTable], dim: str, memory: int) -> None:
    """Raise unless all tables have the same labels in the same order."""
    merged(
        [Axis(dim, table) for table in tables],
        memory,
        "To match them, give join='outer' or 'inner' to te.align or te.concatenate, or join='outer' to append.",
    )


def aligned(
    axes: Sequence[Axis], sizes: Sequence[int], join: str | None, dim: str, memory: int
) -> list[tuple[Axis, int, Array | None]]:
    """Join the labels that several tensors have on the axis `dim`, so that all can be given the same ones.

    Return for each tensor its new axis, the new size, and the new position of each old position, which is -1 for one
    that is left out. The positions are None if the labels were all equal already. `join` is "outer", "inner", "left",
    "exact" or None. None makes an outer join, but raises if an axis lacks a label, unless its labels were collected
    from the rows of a table.
    """
    axes = axes if join == "exact" else comparable(axes, memory)
    labelled, bins = [axis for axis in axes if axis.labels], common_bins(axes, dim, memory)
    tables = [axis.labels for axis in axes if axis.labels]
    numbers: list[Array] = []
    if not tables or all(are_equal(tables[0], table, memory) for table in tables[1:]):
        table, size = tables[0] if tables else None, tables[0].length if tables else sizes[0]
        for axis in labelled[1:]:
            check_repeats(labelled[0], axis, memory)
    else:
        if join == "exact":
            check_exact(tables, dim, memory)
        table, numbers = _join(labelled, join, bins, dim, memory)
        size = table.length
    result, rest = list[tuple[Axis, int, Array | None]](), iter(numbers)
    joint = replace(combined(axes, table, None), bins=bins)
    for number, (axis, own) in enumerate(zip(axes, sizes, strict=True)):
        if axis.labels is None and (own != size or numbers):
            raise ValueError(
                f"Tensor {number} has no labels on {dim!r}, so its {own:,} positions cannot be matched with the "
                f"{size:,} of the others. Label it with with_labels, or leave the axis out of the alignment."
            )
        if (places := next(rest, None)) is None:
            result.append((axis, size, None))
            continue
        origins = np.full(size + 1, -1)
        origins[places] = np.arange(own)
        annotations = axis.annotations and subset(axis.annotations, origins[:-1])
        result.append((replace(joint, name=axis.name, annotations=annotations), size, places))
    return result
