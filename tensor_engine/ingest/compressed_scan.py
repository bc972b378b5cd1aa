"""A scan of a CSR matrix that stays in its file. Only the rows that are asked for are read."""

import copy
import itertools
from collections.abc import Iterator

import numpy as np

from tensor_engine.errors import FileCoordinateError
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import (
    Aggregator,
    Array,
    Block,
    Field,
    KeySpace,
    Schema,
    combined,
    concatenate,
    join_rows,
    stable_order,
)
from tensor_engine.runtime import Task, TaskShare
from tensor_engine.sources import in_step
from tensor_engine.storage.damage import decoding
from tensor_engine.store import Scan


def _ascends(keys: Array) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def _items(vector: Vector, start: int, stop: int, batch: int) -> Iterator[list[Array]]:
    with decoding(vector.label):
        yield from ([items] for items in vector.read(start, stop, batch))


class CompressedScan(Scan):
    """A reader of the entries of a CSR matrix in a file, in row-major order. Its number of cells must fit in 64 bits.

    Row i has the entries from ``pointers[i]`` to ``pointers[i + 1]``. Within a row, a file may have its indices in any
    order, and may repeat them. `aggregator` combines the values of repeated ones.
    """

    def __init__(self, space: KeySpace, pointers: Array, indices: Vector, values: Vector, aggregator: Aggregator):
        self.schema, self._space, self._width = Schema.of(space, Field(values.dtype)), space, space.shape[1]
        self._pointers, self._indices, self._values, self._aggregator = pointers, indices, values, aggregator
        #: These are the row that the first pointer is for, and the key before which the scan ends.
        self._first_row, self._high = 0, space.cells

    @property
    def count(self) -> int:
        return int(self._pointers[-1] - self._pointers[0])

    @property
    def memory(self) -> int:
        return self._indices.need.nbytes + self._values.need.nbytes

    @property
    def free_grain(self) -> int:
        return 0

    def narrow(self, low: int, high: int | None) -> Scan:
        scan = copy.copy(self)
        scan.first, scan._high = max(low, self.first), self._high if high is None else min(high, self._high)
        if scan.first >= scan._high:
            scan._pointers = self._pointers[:1]
        else:
            scan._first_row, stop = scan.first // self._width, -(-scan._high // self._width)
            scan._pointers = self._pointers[scan._first_row - self._first_row : stop - self._first_row + 1]
        return scan

    def first_keys(self, grain: int) -> Iterator[tuple[int, int]]:
        """Cut the scan into ranges of about `grain` entries, and yield the first key and the count of each.

        A row is never cut, because the task for each of its parts would have to read all of it.
        """
        pointers, row = self._pointers, 0
        while pointers[row] < pointers[-1]:
            limit = min(int(pointers[row]) + grain, int(pointers[-1]))
            stop = max(row + 1, int(pointers.searchsorted(limit, "right")) - 1)
            yield max(self.first, (self._first_row + row) * self._width), int(pointers[stop] - pointers[row])
            row = stop

    def _keys(self, start: int, indices: Array) -> Array:
        """Return ``row * width + column`` for the CSR matrix's entries from number `start` on, given their columns.

        Raise FileCoordinateError if one of those columns, `indices`, is outside the matrix.
        """
        first, last = (self._pointers.searchsorted([start, start + len(indices) - 1], "right") - 1).tolist()
        keys = join_rows(self._space, self._first_row + first, self._pointers[first + 1 : last + 2] - start, indices)
        if keys is None:
            raise FileCoordinateError(
                f"{self._indices.label} has indices from {indices.min()} to {indices.max()}, but its axis has "
                f"{self._width:,} cells. Write the file again."
            )
        return keys

    def _in_file_order(
        self, task: Task, start: int, stop: int, batch: int, *, with_values: bool = True
    ) -> Iterator[Block]:
        """Yield the entries between two positions of the file, in the order in which they lie there."""
        vectors = [self._indices, self._values] if with_values else [self._indices]
        for arrays in in_step([_items(vector, start, stop, batch) for vector in vectors] if start < stop else []):
            task.checkpoint()
            indices, *values = itertools.chain(*arrays)
            yield Block(self._keys(start, indices), *values)
            start += len(indices)

    def _combined(self, lifted: Block) -> Block:
        keys, order = stable_order(lifted.keys.copy())
        return combined(Block(keys, *(column[order] for column in lifted.columns)), self._aggregator.combine)

    def _short_rows(self, task: Task, start: int, stop: int, batch: int) -> Iterator[Block]:
        """Yield the entries from position `start` to `stop` of the file as sorted blocks of whole rows.

        About `batch` entries are read at a time. Rows whose indices do not ascend are sorted in memory.
        """
        held = self.schema.empty()
        for more in self._in_file_order(task, start, stop, batch):
            block = concatenate([held, more]) if len(held) else more
            whole = int(self._pointers[self._pointers.searchsorted(start + len(block), "right") - 1]) - start
            block, held, start = block[:whole], block[whole:], start + whole
            if _ascends(block.keys):
                yield block
            else:
                yield self._aggregator.finish(self._combined(self._aggregator.lift(block)))

    def _is_in_order(self, task: Task, start: int, stop: int, batch: int) -> bool:
        last = -1
        for block in self._in_file_order(task, start, stop, batch, with_values=False):
            if block.first <= last or not _ascends(block.keys):
                return False
            last = block.last
        return True

    def _long_row(self, task: Task, start: int, stop: int, batch: int, room: int) -> Iterator[Block]:
        """Yield sorted blocks of one row of more than `room` entries, which lies from `start` to `stop` in the file.

        If the row is out of order, it is read repeatedly, and each pass finds the next `room` keys.
        """
        if self._is_in_order(task, start, stop, batch):
            yield from self._in_file_order(task, start, stop, batch)
            return
        low = self.first
        while low < self._high:
            found, high = self._aggregator.lift(self.schema.empty()), self._high
            for block in self._in_file_order(task, start, stop, batch):
                if len(block := block.where((block.keys >= low) & (block.keys <= high - 1))):
                    found = self._combined(concatenate([found, self._aggregator.lift(block)]))
                    found, high = (found[:room], int(found.keys[room])) if len(found) > room else (found, high)
            yield self._aggregator.finish(found) if len(found) else self.schema.empty()
            low = high

    def _rows(self, task: Task) -> Iterator[Block]:
        # An entry is held as it was read, joined with the rest of its row, lifted and sorted, with its row number.
        entry_bytes = (4 * self.schema.entry_bytes + 48) * task.readers
        batch, room = task.batch(2 * entry_bytes), max(1, TaskShare.BATCH.of(task.memory) // entry_bytes)
        pointers, done = self._pointers, int(self._pointers[0])
        for row in np.flatnonzero(np.diff(pointers) > room).tolist():
            yield from self._short_rows(task, done, int(pointers[row]), batch)
            yield from self._long_row(task, int(pointers[row]), done := int(pointers[row + 1]), batch, room)
        yield from self._short_rows(task, done, int(pointers[-1]), batch)

    def read(self, task: Task) -> Iterator[Block]:
        return filter(len, (block.between(self.first, self._high) for block in self._rows(task)))
