"""Finding labels among others, and numbering distinct labels. Only the labels that are searched for are in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.errors import BudgetError
from tensor_engine.kernels import Array
from tensor_engine.labels.columns import missing
from tensor_engine.labels.dictionary import KEY_BYTES, Dictionary, Keys, keys_of
from tensor_engine.labels.libraries import pa, pc
from tensor_engine.labels.tables import Arrays, HeldTable, LabelTable, chained_labels, subset, taken
from tensor_engine.runtime import DriverShare, format_size

_ALWAYS_HELD = 2**23  # Any budget has room for this many bytes.


def _leaves(arrays: Arrays) -> Arrays:
    """Return the arrays with each struct, such as an array of intervals, replaced by its fields."""
    return [leaf for array in arrays for leaf in (array.flatten() if pa.types.is_struct(array.type) else [array])]


class Coder:
    """A coder numbers the distinct rows of some columns from 0. Missing values equal each other."""

    def __init__(self) -> None:
        self._columns: dict[int, Dictionary] = {}
        self._rows = Dictionary()

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + sum(each.nbytes for each in self._columns.values())

    def _codes(self, arrays: Arrays, method: Any) -> Array:
        if len(leaves := _leaves(arrays)) == 1:
            # Nine bytes of 255 stand for a missing value. No number has so long a key, and no text has that byte.
            keys, absent = keys_of(leaves[0]), missing(leaves[0])
            if not absent.any():
                return method(self._rows, keys)
            codes = np.empty(len(absent), np.int32)
            codes[~absent] = method(self._rows, keys_of(pc.filter(leaves[0], ~absent)))
            codes[absent] = method(self._rows, Keys(np.array([0, 9]), np.full(9, 255, np.uint8)))
            return codes
        words = np.empty((len(leaves[0]), len(leaves)), np.int64)
        for place, leaf in enumerate(leaves):
            codes = method(self._columns.setdefault(place, Dictionary()), keys_of(leaf))
            words[:, place] = np.where(missing(leaf), -2, codes)
        return method(self._rows, Keys.of_words(words))

    def add(self, arrays: Arrays) -> Array:
        """Return the integer id of each row of `arrays`, and give the next free ids to rows not yet known."""
        return self._codes(arrays, Dictionary.add)

    def find(self, arrays: Arrays) -> Array:
        """Return the integer id of each row of `arrays`, or -1 for a row that was never added."""
        return self._codes(arrays, Dictionary.find)


def check_room(nbytes: int, memory: int, work: str) -> None:
    """Raise BudgetError if work on labels needs `nbytes`, and that exceeds both 8 MiB and half the budget `memory`.

    `work` describes the step in the message.
    """
    if nbytes > max(DriverShare.LABELS.of(memory), _ALWAYS_HELD):
        raise BudgetError(
            f"{work} takes over {format_size(nbytes)}, which is more than half of the budget of {format_size(memory)}. "
            "Give a larger memory=, or work on a part of the axis at a time."
        )


def alike(tables: Sequence[LabelTable], dim: str) -> list[LabelTable]:
    """Return the tables with their labels converted to a common type. Raise TypeError if there is no such type."""
    whole, start, result = chained_labels(tables, dim), 0, []
    for table in tables:
        result.append(subset(whole, range(start, start := start + table.length)))
    return result


def hits(coder: Coder, table: LabelTable, memory: int) -> Iterator[tuple[Array, Array]]:
    """Look each label of `table` up in `coder`, which gives labels integer ids, and yield the matches in batches.

    A batch is a pair of arrays: the positions in `table` of the labels that `coder` knows, and their ids.
    """
    for start, arrays in table.stretches(memory):
        codes = coder.find(arrays)
        yield start + (rows := np.flatnonzero(codes >= 0)), codes[rows]


class RepeatedLabelError(ValueError):
    """Positions were to be matched by a label that several of them have."""


def repeated(table: LabelTable, position: int, dim: str) -> RepeatedLabelError:
    """Return the error for a label that occurs more than once. The label is at `position` in `table`."""
    by_ids = " To label genes by their ids, give var_names='gene_ids' to te.read." if dim == "var" else ""
    return RepeatedLabelError(
        f"The label {table.at(position)!r} is on {dim!r} more than once, so positions cannot be matched by it. Make "
        f"the labels distinct with with_labels, or add up the repeats with groupby({dim!r}, {dim!r}).sum().{by_ids}"
    )


def _places(table: LabelTable, wanted: LabelTable, dim: str, memory: int) -> Array:
    """Return the position in `table` of each label of `wanted`, or -1. Raise if `table` repeats a wanted label."""
    found = np.empty(wanted.length, np.int64)
    extra = wanted.row_bytes + 2 * KEY_BYTES
    for start, arrays in wanted.stretches(max(memory, _ALWAYS_HELD), extra, DriverShare.WORKING):
        own = (coder := Coder()).add(arrays)
        places = np.full(len(coder), -1)
        for positions, codes in hits(coder, table, memory):
            is_again = places[codes] >= 0
            places[codes] = positions
            if (is_again := is_again | (places[codes] != positions)).any():
                raise repeated(table, int(positions[is_again.argmax()]), dim)
        found[start : start + len(own)] = places[own]
    return found


def check_distinct(table: LabelTable, positions: Array, dim: str, memory: int) -> None:
    """Raise if the label at any of the given positions also occurs at another position."""
    _places(table, subset(table, positions), dim, memory)


def places_among(table: LabelTable, wanted: LabelTable, dim: str, memory: int) -> Array:
    """Return the position in `table` of each label of `wanted`, or -1 if it is not there.

    A wanted label must not be repeated in either table. Neither table has to fit in memory, but the result does.
    """
    check_room(16 * wanted.length, memory, f"Matching {wanted.length:,} labels of {dim!r}")
    table, wanted = alike([table, wanted], dim)
    _places(wanted, wanted, dim, memory)
    return _places(table, wanted, dim, memory)


def factorized(table: LabelTable, memory: int, work: str, *, keeps_missing: bool) -> tuple[Array, LabelTable]:
    """Return an int32 code for each row of a table, and the sorted distinct rows that the codes refer to.

    A row with a missing value gets the code -1, unless `keeps_missing` is true. Missing values then sort after the
    others of their column. `work` describes the step if it does not fit the budget `memory`.
    """
    check_room(4 * table.length, memory, work)
    coder, codes, firsts = Coder(), np.full(table.length, -1, np.int32), [np.empty(0, np.int64)]
    for start, arrays in table.stretches(memory):
        rows, known = np.arange(len(arrays[0])), len(coder)
        if not keeps_missing and (absent := np.logical_or.reduce(list(map(missing, arrays)))).any():
            arrays = taken(arrays, rows := rows[~absent])
        codes[start + rows] = own = coder.add(arrays)
        firsts.append(np.empty(len(coder) - known, np.int64))
        firsts[-1][own[own >= known] - known] = start + rows[own >= known]
        check_room(codes.nbytes + coder.nbytes + len(coder) * (table.row_bytes + 8), memory, work)
    del coder
    arrays = table.take(np.concatenate(firsts))
    leaves = {str(place): leaf for place, leaf in enumerate(_leaves(arrays))}
    order = pc.sort_indices(pa.record_batch(leaves), [(name, "ascending") for name in leaves]).to_numpy().view(np.int64)
    ranks = np.full(len(order) + 1, -1, np.int32)
    ranks[order] = np.arange(len(order))
    for start in range(0, len(codes), 2**16):
        codes[start : start + 2**16] = ranks[codes[start : start + 2**16]]
    return codes, HeldTable(table.columns, taken(arrays, order))
