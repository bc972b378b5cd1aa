"""Where the positions of several axes go when their labels are matched."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.axes import Axis, are_equal, merged
from tensor_engine.labels.matching import check_room, factorized, places_among, repeated
from tensor_engine.labels.tables import LabelTable, chained_annotations, chained_labels, subset

JOINS = "outer", "inner", "left", "exact"


def _join(tables: Sequence[LabelTable], join: str, dim: str, memory: int) -> tuple[LabelTable, list[Array]]:
    whole, work = chained_labels(tables, dim), f"Aligning the labels of {dim!r}"
    codes, union = factorized(whole, memory, work, keeps_missing=True)
    check_room(8 * whole.length + 8 * union.length * sum(table.length > 0 for table in tables), memory, work)
    numbers = np.split(codes, np.cumsum([table.length for table in tables])[:-1])
    for table, own in zip(tables, numbers, strict=True):
        if (is_repeat := np.bincount(own)[own] > 1).any():
            raise repeated(table, int(is_repeat.argmax()), dim)
    if join == "outer":
        return union, numbers
    kept = numbers[0] if join == "left" else numbers[0][np.bincount(codes)[numbers[0]] == len(tables)]
    places = np.full(union.length, -1, np.int32)
    places[kept] = np.arange(len(kept))
    return subset(union, kept.astype(np.int64)), [places[own] for own in numbers]


def aligned(
    axes: Sequence[Axis], sizes: Sequence[int], join: str, dim: str, memory: int
) -> list[tuple[Axis, int, Array | None]]:
    """For each of some axes: what it becomes, its size, and the new place of each position, or None if all stay."""
    tables = [axis.labels for axis in axes if axis.labels]
    numbers: list[Array] = []
    if not tables or all(are_equal(tables[0], table, memory) for table in tables[1:]):
        table, size = tables[0] if tables else None, tables[0].length if tables else sizes[0]
    else:
        if join == "exact":
            merged(
                [Axis(dim, table) for table in tables],
                memory,
                "To match them, give join='outer' or 'inner' to te.align or te.concatenate.",
            )
        table, numbers = _join(tables, join, dim, memory)
        size = table.length
    result, rest = list[tuple[Axis, int, Array | None]](), iter(numbers)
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
        result.append(
            (Axis(axis.name, table, axis.annotations and subset(axis.annotations, origins[:-1])), size, places)
        )
    return result


def _lacking(dim: str, which: str) -> ValueError:
    return ValueError(
        f"Only {which} has labels on {dim!r}, so the positions cannot be matched. Label both with with_labels."
    )


def continued(old: Axis, new: Axis, sizes: Sequence[int], dim: str) -> Axis:
    """A stored axis, with all of another's positions after its own."""
    if all(sizes) and (old.labels is None) != (new.labels is None):
        raise _lacking(dim, "the stored tensor" if old.labels else "the new tensor")
    if not sizes[1]:
        return old
    tables = [axis.labels for axis in (old, new) if axis.labels] if new.labels else []
    annotations = chained_annotations([old.annotations, new.annotations], sizes)
    name = dim if new.has_tables else old.name
    return Axis(name, chained_labels(tables, dim) if tables else None, annotations)


def extended(old: Axis, new: Axis, sizes: Sequence[int], dim: str, memory: int) -> tuple[Axis, int, Array | None]:
    """A stored axis with the labels that it lacks at its end, its size, and where the new tensor's positions go."""
    if old.labels and new.labels and not are_equal(old.labels, new.labels, memory):
        places = places_among(old.labels, new.labels, dim, memory)
        added = np.flatnonzero(places < 0)
        places[added] = np.arange(sizes[0], sizes[0] + len(added))
        return continued(old, new.taken(added), [sizes[0], len(added)], dim), sizes[0] + len(added), places
    if sizes[0] == sizes[1]:
        is_first = not old.has_tables and new.has_tables
        return replace(new, name=dim) if is_first else replace(old, labels=old.labels or new.labels), sizes[0], None
    if all(sizes) and (old.labels or new.labels):
        raise _lacking(dim, "the stored tensor" if old.labels else "the new tensor")
    more = range(sizes[0], max(sizes))
    return continued(old, new.taken(more), [sizes[0], len(more)], dim), max(sizes), None
