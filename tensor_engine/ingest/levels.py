"""Reading sparse arrays as a tree of levels, which describes COO, CSR, CSC, BSR, DIA, GCXS and all of binsparse.

Each level has numbered positions, and those of the last level are the positions of the values. Walking up the levels
from a value's position gives its indices.
"""

import bisect
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.ingest.checks import check_numeric
from tensor_engine.ingest.readers import ColumnReader, Columns, Keyed
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array, KeySpace, first_at_least, join_rows
from tensor_engine.runtime import Job, Partition
from tensor_engine.sources import in_step, require_visible

#: Such a function converts the indices of the levels, and the values, to coordinates and values.
Arrange: TypeAlias = Callable[[list[Array]], list[Array]]


@dataclass(frozen=True)
class Dense:
    """A level of a sparse format that stores no indices, such as the rows of CSR.

    It has `size` positions for each position of the level above.
    """

    size: int


@dataclass(frozen=True)
class Sparse:
    """This describes a level of a sparse format that stores its indices, as the columns of CSR do.

    The indices from ``pointers[p]`` to ``pointers[p + 1]`` belong to position p of the level above. The top level needs
    no pointers.
    """

    indices: Sequence[Vector]
    pointers: Vector | None = None


Level: TypeAlias = Dense | Sparse


class _Cursor:
    """A cursor reads a long 1-D array forward in batches, so the positions asked for must not decrease."""

    def __init__(self, vector: Vector, batch: int) -> None:
        self._vector, self._batch = vector, batch
        self._windows: Iterator[Array] | None = None
        self._window, self._start = np.empty(0, vector.dtype), 0

    def _advance(self) -> None:
        self._windows = self._windows or self._vector.read(self._start, self._vector.length, self._batch)
        self._start += len(self._window)
        if (window := next(self._windows, None)) is None:
            raise FormatError(f"{self._vector.label} ends too soon. Copy or write it again.")
        self._window = window

    def take(self, positions: Array, is_run: bool) -> Array:
        """Return the items of the array that this cursor reads, at the ascending `positions`.

        They must not lie before those of an earlier call. `is_run` says that they are consecutive, which is faster.
        """
        if self._windows is None:
            self._start = int(positions[0])
        if self._start + len(self._window) == positions[0]:
            self._advance()
        if is_run and positions[-1] < self._start + len(self._window):
            return self._window[positions[0] - self._start :][: len(positions)]
        items, done = np.empty(len(positions), self._vector.dtype), 0
        while True:
            stop = positions.searchsorted(self._start + len(self._window))
            if is_run:
                items[done:stop] = self._window[positions[done] - self._start :][: stop - done]
            else:
                items[done:stop] = self._window.take(positions[done:stop] - self._start)
            if (done := int(stop)) == len(positions):
                return items
            self._advance()

    def _reach(self, position: int) -> None:
        """Move forward through a vector of pointers, to the first window that has a pointer beyond `position`."""
        vector = self._vector
        # Each step of the search is a read.
        if self._windows is None and position and vector.is_seekable and vector.length > 16 * self._batch:
            self._start = bisect.bisect_right(range(1, vector.length), position, key=vector.item)
        while not len(self._window) or self._window.item(-1) <= position:
            self._advance()

    def row_ends(self, start: int, stop: int) -> tuple[int, Array]:
        """Return the row of the position `start`, and where it and the next rows end, counted from `start`.

        The cursor's vector must hold pointers. The rows reach up to `stop`, or else as far as the cursor has read.
        """
        self._reach(start)
        first = first_at_least(self._window, start + 1)
        ends = self._window[first:]
        return self._start + first - 1, ends[: first_at_least(ends, stop) + 1].astype(np.int64) - start

    def parents(self, positions: Array) -> Array:
        """Return, for each of the ascending `positions`, the p for which ``vector[p] <= position < vector[p + 1]``.

        The cursor's vector must hold pointers. For those of CSR, this gives the row of each entry.
        """
        self._reach(int(positions[0]))
        parents, done = np.empty(len(positions), np.int64), 0
        while True:
            window = self._window.astype(np.int64, copy=False)
            stop = positions.searchsorted(window[-1])
            if stop - done > 4:  # Each pointer is looked for among the positions, which are usually many more.
                first, last = window.searchsorted(positions[[done, stop - 1]], "right")
                edges = np.concatenate([[0], positions[done:stop].searchsorted(window[first:last]), [stop - done]])
                found = np.arange(self._start - 1 + first, self._start + last).repeat(edges[1:] - edges[:-1])
                if len(found) == len(positions):
                    return found
                parents[done:stop] = found
            else:
                parents[done:stop] = window.searchsorted(positions[done:stop], "right") + (self._start - 1)
            if (done := int(stop)) == len(positions):
                return parents
            self._advance()


def _check_pointers(levels: Sequence[Level], batch: int) -> Iterator[list[Array]]:
    """Raise unless each level's pointers rise from 0 to its number of indices.

    This is a generator that yields nothing, so that it can run as a partition without rows.
    """
    for level in levels:
        if isinstance(level, Sparse) and (pointers := level.pointers):
            last, is_valid, count = None, True, level.indices[0].length
            for window in pointers.read(0, pointers.length, batch):
                is_valid &= window[0] == 0 if last is None else last <= window[0]
                is_valid &= bool((window[1:] >= window[:-1]).all())
                last = int(window[-1])
            if not is_valid or last != count:
                raise FormatError(f"{pointers.label} does not rise from 0 to the {count} indices. Write it again.")
    yield from ()


def _read(
    levels: Sequence[Level], values: Vector, arrange: Arrange | None, start: int, stop: int, batch: int
) -> Iterator[list[Array]]:
    cursors = {id(vector): _Cursor(vector, batch) for vector in _vectors(levels)}
    for items in values.read(start, stop, batch):
        columns, positions = [items], np.arange(start, start + len(items))
        start += len(items)
        for level in reversed(levels):
            if isinstance(level, Dense):
                positions, indices = (positions, positions) if level is levels[0] else np.divmod(positions, level.size)
                columns.insert(0, indices)
            else:
                columns[:0] = [cursors[id(vector)].take(positions, level is levels[-1]) for vector in level.indices]
                positions = cursors[id(level.pointers)].parents(positions) if level.pointers else positions
        yield arrange(columns) if arrange else columns


def _read_keyed(
    space: KeySpace, pointers: Vector, indices: Vector, values: Vector, start: int, stop: int, batch: int
) -> Iterator[list[Array]]:
    """Yield a CSR matrix's entries from `start` to `stop` with their keys, which takes no array of row numbers.

    From the first batch with an index out of range, they come as coordinates, so that the error can name the entry.
    """
    cursor = _Cursor(pointers, batch)
    readers = [([items] for items in vector.read(start, stop, batch)) for vector in (indices, values)]
    for (columns,), (items,) in in_step(readers):
        while len(items):
            row, ends = cursor.row_ends(start, start + len(items))
            count = min(len(items), int(ends[-1]))
            if row < 0 or count <= 0 or (keys := join_rows(space, row, ends, columns[:count])) is None:
                yield from _read([Dense(space.shape[0]), Sparse([indices], pointers)], values, None, start, stop, batch)
                return
            yield Keyed([keys, items[:count]])
            start, columns, items = start + count, columns[count:], items[count:]


def _vectors(levels: Sequence[Level]) -> list[Vector]:
    sparse = [level for level in levels if isinstance(level, Sparse)]
    return [vector for level in sparse for vector in (*level.indices, level.pointers) if vector]


def _check_length(vector: Vector, length: int) -> None:
    if vector.length != length:
        raise FormatError(f"{vector.label} has {vector.length} items where {length} are expected. Write it again.")


class LevelReader(ColumnReader):
    """A reader of the coordinates and values of a sparse array whose format is described by `levels` of indices.

    CSR, for example, has a `Dense` level of rows and a `Sparse` level of columns. The function `arrange`, if given,
    converts the levels' indices and the values to coordinates and values. It may change the number of entries, but
    `count` is always that of the stored values.
    """

    count: int

    def __init__(self, levels: Sequence[Level], values: Vector, arrange: Arrange | None = None) -> None:
        self._levels, self._values, self._read = levels, values, partial(_read, levels, values, arrange)
        self.count, self.is_often_sorted = 1, arrange is None
        for level in levels:
            if isinstance(level, Dense):
                self.count *= level.size
                continue
            if level.pointers:
                _check_length(level.pointers, self.count + 1)
            self.count = level.indices[0].length
            for vector in level.indices:
                _check_length(vector, self.count)
        _check_length(values, self.count)
        check_numeric(values.dtype, values.label)
        for vector in _vectors(levels):
            if vector.dtype.kind not in "iu" and vector.length:
                raise FormatError(f"{vector.label} holds {vector.dtype}, not integers. Write it again.")
        self.dtype, self.need = values.dtype, sum((vector.need for vector in _vectors(levels)), values.need)
        self.resident = any(vector.resident for vector in (*_vectors(levels), values))
        match levels:
            case [Dense(), Sparse([indices], Vector() as pointers)] if not arrange:
                self.compressed_rows = pointers, indices, values

    def for_workers(self, job: Job) -> ColumnReader:
        require_visible(job, (file for vector in (*_vectors(self._levels), self._values) for file in vector.files()))
        return self

    def for_keys(self, space: KeySpace) -> ColumnReader:
        vectors = self.compressed_rows
        if not vectors or space.ndim != 2 or space.words > 1 or vectors[0].length - 1 > space.shape[0]:
            return self
        reader = copy.copy(self)
        reader._read = partial(_read_keyed, space, *vectors)
        return reader

    def partitions(self, length: int) -> Iterator[Columns]:
        yield Partition(partial(_check_pointers, self._levels), 0)
        if not all(vector.is_seekable for vector in (*_vectors(self._levels), self._values)):
            length = max(1, self.count)
        for start in range(0, self.count, length):
            stop = min(start + length, self.count)
            yield Partition(partial(self._read, start, stop), stop - start, start)
