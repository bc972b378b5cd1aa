"""The name, labels and annotations of each axis, and how they change when axes are moved, combined or cut."""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.kernels import Array
from tensor_engine.labels.bins import Bins, are_same_bins
from tensor_engine.labels.columns import Column, as_frame, as_index, column_of_type, keeps_values
from tensor_engine.labels.libraries import pa, pd
from tensor_engine.labels.matching import Coder, alike, check_distinct, hits
from tensor_engine.labels.tables import LabelTable, PickedTable, beside, chained_annotations, chained_labels, subset
from tensor_engine.model import Span
from tensor_engine.notes import warn
from tensor_engine.runtime import DriverShare

_ALIGN = (
    "Operations go by position. If an operand is a reduction, such as each row's sum, give it keepdims=True. Otherwise "
    "match the labels first with te.align, and the order of axes with transpose. For the two ends of an edge list, "
    "give shared= to te.from_table."
)


@dataclass(frozen=True)
class Axis:
    """An axis holds the name, the labels and the annotations of one dimension of a tensor.

    An axis without a name is called by its number, as in `dim_0`. An axis with labels or annotations always has a name.
    """

    name: str | None = None
    labels: LabelTable | None = None
    annotations: LabelTable | None = None
    #: This is true if the labels were found in the rows of a table, so that an absent label simply had no rows.
    #: Otherwise the labels were given as the list of what was measured, and nothing is known about any other label.
    is_found: bool = False
    #: These are the bins that the labels stand for, if any.
    bins: Bins | None = None
    #: Axes that have the same name here, and equal labels, keep equal labels when a stored tensor is updated.
    shared: str | None = None

    @property
    def has_tables(self) -> bool:
        return bool(self.labels or self.annotations)

    @property
    def bare(self) -> "Axis":
        """Return an axis with only the name, for a result whose positions no longer mean what they did."""
        return Axis(self.name)

    def taken(self, positions: Span) -> "Axis":
        """Return the axis with the labels and annotations at `positions`. A position of -1 gives a missing row."""
        labels, annotations = (table and subset(table, positions) for table in (self.labels, self.annotations))
        return replace(self, labels=labels, annotations=annotations)

    @property
    def token(self) -> tuple[Any, ...]:
        """Return a value that is equal for two axes only if they are the same, without reading their labels."""
        tables = (table.token if table else None for table in (self.labels, self.annotations))
        return self.name, *tables, self.is_found, self.bins, self.shared

    @property
    def annotation_names(self) -> list[str]:
        return [str(name) for name, _ in self.annotations.summary] if self.annotations else []

    def annotation(self, names: Sequence[str], dim: str) -> LabelTable:
        """Return a table of the columns `names` of this axis's annotations, which hold further facts about each
        position.

        Raise KeyError if one is absent. `dim` names the axis in the message.
        """
        known = self.annotation_names
        for name in names:
            if name not in known:
                listing = f"Its annotations are {listed(known)}." if known else "Add some with with_labels."
                raise KeyError(f"The axis {dim!r} has no annotation {name!r}. {listing}")
        assert self.annotations
        return PickedTable(self.annotations, list(map(known.index, names)))


#: An AxisList has an Axis for each of a tensor's axes.
AxisList: TypeAlias = tuple[Axis, ...]


def listed(items: Sequence[Any]) -> str:
    """Return the first 20 items as text for a message."""
    return ", ".join(map(repr, items[:20])) + ", ..." * (len(items) > 20)


def unnamed(ndim: int) -> AxisList:
    return (Axis(),) * ndim


def has_names(axes: Sequence[Axis]) -> bool:
    return any(axis.name is not None for axis in axes)


def dims_of(axes: Sequence[Axis]) -> tuple[str, ...]:
    """Return the name of each axis. An axis without one gets an unused name such as `dim_0`."""
    taken, names = {axis.name for axis in axes}, []
    for place, axis in enumerate(axes):
        free = (name for number in itertools.count(place) if (name := f"dim_{number}") not in taken)
        names.append(next(free) if axis.name is None else axis.name)
        taken.add(names[-1])
    return tuple(names)


def distinct(axes: Sequence[Axis]) -> AxisList:
    """Return the axes with distinct names. A repeated name, as in ``t @ t.T``, gets a number: `cell`, then `cell_1`."""
    taken, seen, result = {axis.name for axis in axes}, set(), []
    for axis in axes:
        if axis.name is not None and axis.name in seen:
            axis = replace(axis, name=next(n for i in itertools.count(1) if (n := f"{axis.name}_{i}") not in taken))
            taken.add(axis.name)
        seen.add(axis.name)
        result.append(axis)
    return tuple(result)


def axis_number(axes: Sequence[Axis], axis: Any) -> int:
    """Return the number of the axis with the given name. A number is returned as it is, even if it is negative."""
    if not isinstance(axis, str):
        return operator.index(axis)
    if axis not in (dims := dims_of(axes)):
        raise UnknownAxisError(f"There is no axis {axis!r}. The tensor's axes are {listed(dims)}.")
    return dims.index(axis)


class UnknownAxisError(KeyError, ValueError):
    """The tensor has no axis of this name. Selecting by name expects a KeyError, and `axis=` a ValueError."""

    __str__ = ValueError.__str__


def _objects(column: Column, array: Any) -> Array:
    """Convert the Arrow `array`, whose type `column` describes, to a NumPy array of Python objects.

    Those can be compared across types. Dates become timestamps, and missing values become None.
    """
    column, array = column.plain(array)
    index = as_index([column_of_type(None, array.type) if pa.types.is_date(array.type) else column], [array])
    objects = index.astype(object).to_numpy(copy=True)
    objects[index.isna()] = None
    return objects


def _differences(first: LabelTable, second: LabelTable, memory: int) -> Iterator[Array]:
    """Yield the positions at which two tables with as many rows and columns differ, a few at a time."""
    is_alike = all(
        ours.dtype == theirs.dtype and keeps_values(ours, theirs)
        for ours, theirs in zip(first.columns, second.columns, strict=True)
    )
    for start, ours in first.stretches(memory):
        theirs = second.read(start, start + len(ours[0]))
        if is_alike and all(mine.equals(other) for mine, other in zip(ours, theirs, strict=True)):
            continue
        differ = np.zeros(len(ours[0]), bool)
        for columns, arrays in zip(
            zip(first.columns, second.columns, strict=True), zip(ours, theirs, strict=True), strict=True
        ):
            mine, other = (_objects(column, array) for column, array in zip(columns, arrays, strict=True))
            differ |= mine != other
        if differ.any():
            yield start + np.flatnonzero(differ)


def first_difference(first: LabelTable, second: LabelTable, memory: int) -> int | None:
    """Return the first position at which two tables of the same length differ, or None if they are equal."""
    if first.token == second.token or not first.length:
        return None
    if len(first.columns) != len(second.columns):
        return 0
    return next((int(positions[0]) for positions in _differences(first, second, memory)), None)


def are_equal(first: LabelTable, second: LabelTable, memory: int) -> bool:
    return first.length == second.length and first_difference(first, second, memory) is None


def check_repeats(first: Axis, second: Axis, memory: int) -> None:
    """Raise if two axes with equal labels have different text annotations at a label that is repeated.

    Two genes may have one symbol, and only their ids then tell whether both axes have them in the same order.
    """
    if not (first.labels and first.annotations and second.labels and second.annotations):
        return
    if first.annotations.token == second.annotations.token or first.labels.token == second.labels.token:
        return
    for name in (name for name in first.annotation_names if name in second.annotation_names):
        ours, theirs = (axis.annotation([name], "") for axis in (first, second))
        if all((table.columns[0].categories or table.columns[0]).is_text for table in (ours, theirs)):
            for positions in _differences(ours, theirs, memory):
                check_distinct(first.labels, positions, str(first.name), memory)


def combined(alike: Sequence[Axis], labels: LabelTable | None, annotations: LabelTable | None) -> Axis:
    """Return an axis with the given labels and annotations, whose other attributes come from the axes `alike`.

    It takes the first name among them. Those of them that have labels decide the rest. `is_found` is kept if it holds
    for all, `bins` if all have the same, and the first one's `shared` if all have one.
    """
    name = next((axis.name for axis in alike if axis.name is not None), None)
    labelled = [axis for axis in alike if axis.labels and axis.name is not None]
    if not (labels and labelled):
        return Axis(name, labels, annotations)
    first = labelled[0]
    bins = first.bins if all(are_same_bins(first.bins, axis.bins) for axis in labelled) else None
    shared = first.shared if all(axis.shared for axis in labelled) else None
    return Axis(name, labels, annotations, all(axis.is_found for axis in labelled), bins, shared)


def merged(alike: Sequence[Axis], memory: int, advice: str = _ALIGN) -> Axis:
    """Merge the versions of one axis that several operands have, or raise with `advice` if their labels differ.

    The result has the first name, and each annotation from the first operand that has it.
    """
    labelled = [(axis, axis.labels) for axis in alike if axis.labels]
    for other_axis, other in labelled[1:]:
        first_axis, first = labelled[0]
        if first.length != other.length:
            detail = f"one has {first.length:,} and another {other.length:,}"
        elif (place := first_difference(first, other, memory)) is not None:
            detail = f"at position {place}, one has {first.at(place)!r} and another {other.at(place)!r}"
        else:
            check_repeats(first_axis, other_axis, memory)
            continue
        dims = list(dict.fromkeys(axis.name for axis in (first_axis, other_axis) if axis.name is not None))
        names = " and ".join(map(repr, dims)) or "one axis"
        if None in (first_axis.name, other_axis.name):  # Only the index of a pandas object has labels and no name.
            wanted = f"t.labels[{repr(dims[0]) if dims else 'dim'}]"
            advice = (
                f"Operations go by position. Put the pandas operand in the order of the tensor t first, with "
                f"reindex({wanted}), or with reindex(columns={wanted}) for the columns of a DataFrame."
            )
        raise ValueError(f"The operands' labels on {names} differ: {detail}. {advice}")
    tables: list[LabelTable] = []
    seen: set[str] = set()
    for axis in alike:
        if new := [each for each in axis.annotation_names if each not in seen]:
            assert axis.annotations
            tables.append(axis.annotation(new, "") if seen else axis.annotations)
            seen.update(new)
    return combined(alike, labelled[0][1] if labelled else None, beside(tables))


def _have_common_label(first: LabelTable, second: LabelTable, memory: int) -> bool:
    try:
        shorter, longer = alike(sorted((first, second), key=operator.attrgetter("length")), "")
    except TypeError:
        return False
    for _, arrays in shorter.stretches(memory, share=DriverShare.WORKING):
        (coder := Coder()).add(arrays)
        if any(len(positions) for positions, _ in hits(coder, longer, memory)):
            return True
    return False


def check_diagonal(rows: Axis, columns: Axis, memory: int) -> None:
    """Raise ValueError if a matrix's diagonal would pair a row and a column whose labels differ.

    That is allowed for axes of unrelated things, such as cells and genes. Axes count as unrelated if they have no label
    in common, and neither had its labels collected from the rows of a table.
    """
    if not (rows.labels and columns.labels):
        return
    common = range(min(rows.labels.length, columns.labels.length))
    place = first_difference(subset(rows.labels, common), subset(columns.labels, common), memory)
    if place is not None and (
        rows.is_found or columns.is_found or _have_common_label(rows.labels, columns.labels, memory)
    ):
        raise ValueError(
            f"The diagonal of {rows.name!r} and {columns.name!r} would pair the labels {rows.labels.at(place)!r} and "
            f"{columns.labels.at(place)!r}, as the two axes have different labels. For an edge list, give "
            f"shared=({rows.name!r}, {columns.name!r}) to te.from_table. To go by position, remove the labels of one "
            f"axis with with_labels({{{columns.name!r}: None}})."
        )


def sharing(axes: Sequence[Axis], memory: int) -> list[int]:
    """Return, for each axis, the number of the first axis that it shares its labels with, or else its own number.

    Two axes share labels if they were declared to, as the two ends of an edge list are, and their labels are equal.
    """

    def shares(first: Axis, second: Axis) -> bool:
        is_declared = first.shared is not None and first.shared == second.shared
        return bool(is_declared and first.labels and second.labels and are_equal(first.labels, second.labels, memory))

    return [next((i for i in range(at) if shares(axes[i], axis)), at) for at, axis in enumerate(axes)]


def with_cell_labels(message: str, axes: Sequence[Axis]) -> str:
    """Return `message` with the first "cell (1, 2)" or "at (1, 2)" in it rewritten to give axis names and labels.

    The message is unchanged if no axis has labels.
    """

    def cell(match: re.Match[str]) -> str:
        positions = map(int, re.findall(r"\d+", match[0]))
        found = (axis.labels.at(at) if axis.labels else at for axis, at in zip(axes, positions, strict=True))
        return f"({', '.join(f'{dim}={label!r}' for dim, label in zip(dims_of(axes), found, strict=True))})"

    pattern = r"(?<=cell )\([\d, ]+\)|(?<= at )\([\d, ]+\)"
    return re.sub(pattern, cell, message, count=1) if any(axis.labels for axis in axes) else message


def met(alike: Sequence[tuple[Axis, int]], memory: int) -> Axis:
    """Merge the operands' versions of one axis, each given with its size, or raise if their labels differ.

    An axis of size 1 that is broadcast contributes only its name.
    """
    is_broadcast = any(size != 1 for _, size in alike)
    full = [axis for axis, size in alike if size != 1 or not is_broadcast]
    return merged([*full, *(axis.bare for axis, _ in alike)], memory)


def chained(alike: Sequence[Axis], lengths: Sequence[int]) -> Axis:
    """Return the axis that results from concatenating the given axes, which have the given `lengths`.

    Their labels and annotations are joined end to end. If one that is not empty lacks labels and others have them, a
    warning is given and the result has none.
    """
    name = next((axis.name for axis in alike if axis.name is not None), None)
    tables = [axis.labels for axis in alike if axis.labels]
    if tables and any(length and not axis.labels for axis, length in zip(alike, lengths, strict=True)):
        warn(f"Only some of the tensors have labels on {name!r}, so the result has none there. Label all, or none.")
        tables = []
    annotations = chained_annotations([axis.annotations for axis in alike], lengths)
    return combined(alike, chained_labels(tables, str(name)) if tables else None, annotations)


def reshaped(axes: Sequence[Axis], old: Sequence[int], new: Sequence[int]) -> AxisList:
    """Return the axes after a reshape from the shape `old` to `new`.

    An axis keeps its name and labels if its size and the product of the sizes before it are unchanged.
    """
    left = [((math.prod(old[:place]), size), axes[place]) for place, size in enumerate(old)]
    result = []
    for place, size in enumerate(new):
        found = next((i for i, (key, _) in enumerate(left) if key == (math.prod(new[:place]), size)), None)
        result.append(Axis() if found is None else left.pop(found)[1])
    return tuple(result)


class Labels(Mapping[str, Any]):
    """This mapping gives the pandas Index of each axis that has labels. Labels are read on first access."""

    _what = "labels"

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = axes

    def _find(self, dim: Any) -> tuple[str, Axis]:
        if isinstance(dim, int | np.integer) and -len(self._axes) <= dim < len(self._axes):
            dim = dims_of(self._axes)[dim]
        if not isinstance(dim, str):
            raise KeyError(dim)
        return dim, self._axes[axis_number(self._axes, dim)]

    def _absent(self, dim: str) -> KeyError:
        return KeyError(f"The axis {dim!r} has no {self._what}. Add them with with_labels, or read with labels=True.")

    def __getitem__(self, dim: Any) -> Any:
        dim, axis = self._find(dim)
        if axis.labels is None:
            raise self._absent(dim)
        return axis.labels.index.copy()

    def __iter__(self) -> Iterator[str]:
        return (str(axis.name) for axis in self._axes if getattr(axis, self._what))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, dim: object) -> bool:
        try:
            return bool(getattr(self._find(dim)[1], self._what))
        except KeyError:
            return False

    def __repr__(self) -> str:
        return f"<{self._what} of {listed(list(self)) or 'no axis'}>"


class Annotations(Labels):
    """This mapping gives a new pandas DataFrame of each axis's annotations.

    An axis with only labels gives a DataFrame without columns.
    """

    _what = "annotations"

    def __getitem__(self, dim: Any) -> Any:
        dim, axis = self._find(dim)
        if not (table := axis.annotations or axis.labels):
            raise self._absent(dim)
        index = axis.labels.index.copy() if axis.labels else pd.RangeIndex(table.length)
        return as_frame(table.columns, table.whole(), index) if axis.annotations else as_frame([], [], index)


def describe(axis: Axis) -> str:
    """Describe the type of an axis's labels and the names of its annotations, without reading their values."""
    facts = [" x ".join(kind for _, kind in axis.labels.summary) + " labels"] if axis.labels else []
    if names := axis.annotation_names:
        facts.append("annotations " + ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6))
    return "; ".join(facts)
