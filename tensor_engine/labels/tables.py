"""Tables with a row for each position of an axis. They are immutable and lazy, and can be read a stretch at a time."""

import bisect
import hashlib
import itertools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.kernels import Array
from tensor_engine.labels.columns import (
    Column,
    are_convertible,
    as_index,
    common_column,
    conformed,
    converted,
    joined,
    keeps_values,
    missing,
)
from tensor_engine.labels.libraries import pa, pc
from tensor_engine.model import Runs, Span
from tensor_engine.runtime import DriverShare, Share, attributes
from tensor_engine.runtime.machine import check_fits_machine

#: Rows are passed around as a list with an Arrow array for each column.
Arrays: TypeAlias = list[Any]

#: Work on a stretch of labels takes this many bytes a row, as Python objects and in hash tables, besides the Arrow
#: data.
WORKING_BYTES = 100
_CHECKING_MEMORY = 2**24  # Values are checked against a type under the least budget, so that any budget covers it.
_MAX_ROWS = 2**34  # Going through a longer table would take hours, however few entries the tensor has.


def token_of(*members: Any) -> str:
    """Return a hash of the arguments as text, to identify a label table that is made from them without reading it."""
    digest = hashlib.sha256()
    for member in members:
        for each in ("runs", member.starts, member.offsets) if isinstance(member, Runs) else [member]:
            digest.update(np.ascontiguousarray(each).data if isinstance(each, np.ndarray) else repr(each).encode())
    return digest.hexdigest()[:32]


class LabelTable(ABC):
    """A read-only table with a row for each position of an axis, which holds the axis's labels or its annotations.

    Labels with several levels have a column for each. Annotations are further facts about each position.
    """

    length: int
    #: Two tables have the same token only if they have the same rows.
    token: str

    def identity(self) -> Any:
        """Return the attributes by which equal tables are recognised across processes.

        They are all but `token`, an id that may be random and so means nothing to another process.
        """
        return attributes(self, "token")

    @property
    @abstractmethod
    def columns(self) -> Sequence[Column]: ...

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """Return the approximate number of bytes that a row takes in Arrow."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Arrays: ...

    @abstractmethod
    def take(self, positions: Array) -> Arrays:
        """Return the rows at `positions`, which need not be sorted, as an Arrow array for each column.

        A position of -1 gives a row of missing values.
        """

    @property
    def summary(self) -> list[tuple[str | None, str]]:
        """Return the name and the type of each column, without reading any rows."""
        return [(column.name, column.label) for column in self.columns]

    def whole(self) -> Arrays:
        """Read all rows, or raise if they do not fit in the machine's memory."""
        what = f"The labels or annotations of {self.length:,} positions"
        check_fits_machine(self.length * self.row_bytes, what, "Take a slice of the axis first")
        return self.read(0, self.length)

    @cached_property
    def index(self) -> Any:
        """Return all rows as a pandas Index, for the user.

        The engine's own work uses `stretches` instead, to stay within the budget.
        """
        return as_index(self.columns, self.whole())

    def stretches(
        self, memory: int, extra: int = WORKING_BYTES, share: Share = DriverShare.BLOCK
    ) -> Iterator[tuple[int, Arrays]]:
        """Yield the first position and the rows of each consecutive stretch of the table.

        A stretch fits in `share` of the budget `memory`, allowing `extra` bytes of working memory for each row.
        """
        if self.length > _MAX_ROWS:
            raise BudgetError(
                f"An axis of {self.length:,} positions is too long to have labels or annotations, such as the 'source' "
                "that keys= adds in te.concatenate. Leave the keys out, or remove the annotations with "
                "with_labels(annotations={dim: None})."
            )
        step = max(1, share.of(memory) // (self.row_bytes + extra))
        return ((start, self.read(start, min(start + step, self.length))) for start in range(0, self.length, step))

    def at(self, position: int) -> Any:
        """Return the label at one position as a Python value."""
        return as_index(self.columns, self.read(position, position + 1)).tolist()[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}


def taken(arrays: Arrays, positions: Array) -> Arrays:
    """Return the rows of some Arrow arrays at the given positions. A position of -1 gives a missing row."""
    indices = pa.array(positions, mask=absent if (absent := positions < 0).any() else None)
    return [pc.take(array, indices) for array in arrays]


class HeldTable(LabelTable):
    """This table holds its rows in memory."""

    def __init__(self, columns: Sequence[Column], arrays: Arrays) -> None:
        self._columns, self._arrays = columns, arrays
        self.length, self.token = len(arrays[0]), uuid.uuid4().hex

    @property
    def columns(self) -> Sequence[Column]:
        return self._columns

    @cached_property
    def row_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays) // max(1, self.length) + 1

    def read(self, start: int, stop: int) -> Arrays:
        return [array[start:stop] for array in self._arrays]

    def take(self, positions: Array) -> Arrays:
        return taken(self._arrays, positions)


class _SubsetTable(LabelTable):
    """This table is a lazy view of the rows of another table at some positions."""

    def __init__(self, inner: LabelTable, positions: Span) -> None:
        self.inner, self.positions, self.length = inner, positions, len(positions)
        self.token = token_of(inner.token, positions)

    @property
    def columns(self) -> Sequence[Column]:
        return self.inner.columns

    @property
    def summary(self) -> list[tuple[str | None, str]]:
        return self.inner.summary

    @property
    def row_bytes(self) -> int:
        return self.inner.row_bytes

    def read(self, start: int, stop: int) -> Arrays:
        span = self.positions[start:stop]
        if isinstance(span, range) and span.step == 1 and span:
            return self.inner.read(span.start, span.stop)
        return self.inner.take(_as_array(span))

    def take(self, positions: Array) -> Arrays:
        return self.inner.take(_composed(self.positions, positions))


def _as_array(positions: Span) -> Array:
    if isinstance(positions, Runs):
        return positions[np.arange(len(positions))]
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions


def _composed(outer: Span, positions: Array) -> Array:
    """Return `outer[positions]`, but keep each position of -1 as -1."""
    if not len(outer):
        return positions
    found = outer.start + outer.step * positions if isinstance(outer, range) else outer[positions]
    return np.where(positions < 0, -1, found)


def subset(table: LabelTable, positions: Span) -> LabelTable:
    """Return a lazy view of a table's rows at int64 positions. A position of -1 gives a missing row.

    An array of positions is not copied, so it must not be changed afterwards.
    """
    if isinstance(table, _SubsetTable) and not isinstance(positions, Runs):
        if not isinstance(positions, range):
            positions = _composed(table.positions, positions)
        elif positions:
            positions = table.positions[positions[0] :: positions.step][: len(positions)]
        table = table.inner
    return (
        table if isinstance(positions, range) and positions == range(table.length) else _SubsetTable(table, positions)
    )


def origin(table: LabelTable) -> tuple[LabelTable, Array]:
    """Return the table whose rows `table` is a view of, and the positions of those rows there.

    A table that is not such a view, or that adds missing rows, is returned itself, with all its positions.
    """
    if isinstance(table, _SubsetTable) and (positions := _as_array(table.positions[:])).min(initial=0) >= 0:
        whole, places = origin(table.inner) if isinstance(table.inner, _SubsetTable) else (table.inner, None)
        return whole, positions if places is None else places[positions]
    return table, np.arange(table.length)


def is_held(table: LabelTable) -> bool:
    """Return whether a table's rows are known to be in memory, where any of them can be taken at little cost."""
    return is_held(table.inner) if isinstance(table, _SubsetTable) else isinstance(table, HeldTable)


def is_shuffled(table: LabelTable) -> bool:
    """Return whether a table is a view of another's rows out of order, so that neighbours may lie far apart."""
    positions = table.positions if isinstance(table, _SubsetTable) else None
    return isinstance(positions, np.ndarray) and bool((positions[1:] < positions[:-1]).any())


def prefix(table: LabelTable) -> tuple[LabelTable, int]:
    """Return ``(other, n)`` if `table` is a view of the rows ``range(n)`` of another table.

    Otherwise return `table` itself and its length.
    """
    if (
        isinstance(table, _SubsetTable)
        and isinstance(table.positions, range)
        and table.positions == range(table.length)
    ):
        return table.inner, table.length
    return table, table.length


class ChainedTable(LabelTable):
    """This table has the rows of several tables, its members, one after the other.

    `places[m][c]` is the number that column `c` has in member `m`, or None if that member lacks the column.
    """

    def __init__(
        self, columns: Sequence[Column], members: Sequence[LabelTable], places: Sequence[Sequence[int | None]]
    ) -> None:
        self._columns, self.members, self.places = columns, members, places
        self._edges = [0, *itertools.accumulate(member.length for member in members)]
        self.length, self.token = self._edges[-1], token_of([member.token for member in members], places)

    @property
    def columns(self) -> Sequence[Column]:
        return self._columns

    @cached_property
    def row_bytes(self) -> int:
        return sum(member.row_bytes * member.length for member in self.members) // max(1, self.length) + 1

    def _joined(self, found: Sequence[tuple[int, Arrays]]) -> Arrays:
        def values(number: int, arrays: Arrays, position: int) -> Any:
            column, place = self._columns[position], self.places[number][position]
            if place is None:
                return column.nulls(len(arrays[0]))
            return conformed(arrays[place], self.members[number].columns[place], column)

        return [
            joined([values(*each, position) for each in found] or [column.nulls(0)])
            for position, column in enumerate(self._columns)
        ]

    def read(self, start: int, stop: int) -> Arrays:
        edges, found = self._edges, []
        for number in range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop)):
            low, high = max(start, edges[number]), min(stop, edges[number + 1])
            if low < high:
                found.append((number, self.members[number].read(low - edges[number], high - edges[number])))
        return self._joined(found)

    def take(self, positions: Array) -> Arrays:
        """Return the rows at the given positions, reading each member at most once."""
        order = None if (positions[1:] >= positions[:-1]).all() else positions.argsort()
        ordered = positions if order is None else positions[order]
        cuts = ordered.searchsorted(self._edges)
        arrays = self._joined(
            [
                (number, self.members[number].take(ordered[cuts[number] : cuts[number + 1]] - self._edges[number]))
                for number in np.flatnonzero(np.diff(cuts)).tolist()
            ]
        )
        if order is None and not cuts[0]:
            return arrays
        back = np.empty(len(positions), np.int64)
        back[slice(None) if order is None else order] = np.arange(len(positions)) - cuts[0]
        return taken(arrays, back)


def _holds_all(column: Column, table: LabelTable, place: int) -> bool:
    """Return whether the numbers or times in column number `place` of `table` convert exactly to the type of `column`.

    Return True without reading them unless the two columns hold the same kind of quantity in different types.
    """
    own = table.columns[place]
    if not are_convertible(own.categories or own, column):
        return True
    for _, arrays in table.stretches(_CHECKING_MEMORY):
        try:
            conformed(arrays[place], own, column)
        except pa.ArrowInvalid:
            return False
        if converted(own.plain(arrays[place])[1], column.type)[1].any():
            return False
    return True


def _are_among(ordered: Column, table: LabelTable, place: int) -> bool:
    """Return whether the column at `place` in `table` fits the ordered categories of the column `ordered`.

    All its values must be among them. If it has ordered categories itself, it must need no conversion.
    """
    own = table.columns[place]
    assert ordered.categories
    if own.is_ordered:
        return keeps_values(own, ordered)
    kind = ordered.categories.type
    if pa.types.is_struct(kind) or (own.categories or own).type not in (kind, pa.null()):
        return False
    return all(
        (missing(conformed(arrays[place], own, ordered)) == missing(arrays[place])).all()
        for _, arrays in table.stretches(_CHECKING_MEMORY)
    )


def _exact_common_column(sources: Sequence[tuple[LabelTable, int]], what: str) -> Column:
    """Return a column whose type holds the values of several columns exactly, or raise TypeError about `what`.

    Each of `sources` is a table and the number of a column in it. Only columns that have another type than the result
    are read.
    """
    columns = [table.columns[place] for table, place in sources]
    try:
        common = common_column(columns)
        if (
            columns[0].is_ordered
            and not common.is_ordered
            and all(_are_among(columns[0], *each) for each in sources[1:])
        ):
            return columns[0]
        # The finest unit of time has the shortest range, and a float or an int64 does not hold every integer.
        for column in (common, *((each.categories or each).named(common.name) for each in columns)):
            if (column is common or are_convertible(column, common)) and all(
                _holds_all(column, *source) for source in sources
            ):
                return column
        raise TypeError(f"none of {' and '.join(dict.fromkeys(each.label for each in columns))} holds them all exactly")
    except (TypeError, pa.ArrowInvalid) as error:
        raise TypeError(
            f"{what} do not go together, as {error}. Give them one type, with types= in from_table or by with_labels."
        ) from None


def chained_labels(members: Sequence[LabelTable], dim: str) -> LabelTable:
    """Concatenate tables of labels in a common type. Raise TypeError if there is no such type."""
    members = [member for member in members if member.length] or members[:1]
    if len(widths := {len(member.columns) for member in members}) > 1:
        raise TypeError(f"The labels of {dim!r} have {min(widths)} and {max(widths)} levels. Give all the same number.")
    if len(members) == 1:
        return members[0]
    columns = [
        _exact_common_column([(member, place) for member in members], f"The labels of {dim!r}")
        for place in range(min(widths))
    ]
    return ChainedTable(columns, members, [range(len(columns))] * len(members))


def _by_name(members: Sequence[LabelTable]) -> tuple[list[Column], list[list[int | None]]]:
    """Match the columns of several tables by name, and return one column of a common type for each name.

    Also return, for each table, the number that each of those columns has in it, or None where it lacks one.
    """
    names = [{column.name: place for place, column in enumerate(member.columns)} for member in members]
    columns = [
        _exact_common_column(
            [(member, own[name]) for member, own in zip(members, names, strict=True) if name in own],
            f"The annotations named {name!r}",
        )
        for name in dict.fromkeys(itertools.chain(*names))
    ]
    return columns, [[own.get(column.name) for column in columns] for own in names]


def constant(table: LabelTable, position: int, length: int) -> LabelTable:
    """Return a table that repeats the row at `position` `length` times. A position of -1 gives missing rows."""
    return _SubsetTable(HeldTable(table.columns, table.take(np.array([position]))), _Zeros(length))  # type: ignore[arg-type]


class _Zeros:
    """This sequence of zeros serves as positions that take no memory, even when it is pickled."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: slice | Array) -> Array:
        return np.zeros(len(range(self._length)[key] if isinstance(key, slice) else key), np.int64)

    def __repr__(self) -> str:
        return f"{self._length} zeros"


def chained_annotations(given: Sequence[LabelTable | None], lengths: Sequence[int]) -> LabelTable | None:
    """Concatenate tables of annotations, of which any may be None. `lengths` has the number of rows of each.

    The result has the columns of all, with missing values where a table lacks one.
    """
    if (first := next(filter(None, given), None)) is None:
        return None
    members = [member or constant(first, -1, length) for member, length in zip(given, lengths, strict=True)]
    columns, places = _by_name(members)
    return ChainedTable(columns, members, places) if len(members) > 1 else members[0]


class _SideBySideTable(LabelTable):
    """This table has the columns of several tables of the same length, side by side."""

    def __init__(self, members: Sequence[LabelTable]) -> None:
        self._members, self.length = members, members[0].length
        self._columns, self._places = _by_name(members)
        self.token = token_of("beside", [member.token for member in members])

    @property
    def columns(self) -> Sequence[Column]:
        return self._columns

    @property
    def row_bytes(self) -> int:
        return sum(member.row_bytes for member in self._members)

    def _merged(self, found: Iterator[Arrays]) -> Arrays:
        merged: Arrays = [None] * len(self._columns)
        for member, places, arrays in zip(self._members, self._places, found, strict=True):
            for position, place in enumerate(places):
                if place is not None and ((old := merged[position]) is None or old.null_count):
                    new = conformed(arrays[place], member.columns[place], self._columns[position])
                    merged[position] = new if old is None else pc.if_else(missing(old), new, old)
        return merged

    def read(self, start: int, stop: int) -> Arrays:
        return self._merged(member.read(start, stop) for member in self._members)

    def take(self, positions: Array) -> Arrays:
        return self._merged(member.take(positions) for member in self._members)


def beside(given: Sequence[LabelTable | None]) -> LabelTable | None:
    """Combine several tables of annotations for the same positions into one table.

    If several have a column of the same name, each row takes the first value that is not missing.
    """
    members = list({member.token: member for member in given if member}.values())
    return _SideBySideTable(members) if len(members) > 1 else members[0] if members else None


class PickedTable(LabelTable):
    """This table is a lazy view of some columns of another table, which may be given new `names`."""

    def __init__(self, inner: LabelTable, places: Sequence[int], names: Sequence[str | None] = ()) -> None:
        self._inner, self._places, self._names = inner, places, names or [inner.summary[at][0] for at in places]
        self.length, self.token = inner.length, token_of(inner.token, "columns", list(places), names)

    @cached_property
    def columns(self) -> Sequence[Column]:
        return [self._inner.columns[at].named(name) for at, name in zip(self._places, self._names, strict=True)]

    @property
    def row_bytes(self) -> int:
        return self._inner.row_bytes

    def read(self, start: int, stop: int) -> Arrays:
        return list(map(self._inner.read(start, stop).__getitem__, self._places))

    def take(self, positions: Array) -> Arrays:
        return list(map(self._inner.take(positions).__getitem__, self._places))
