"""Regrouping a caller's blocks of any length into batches of an efficient size."""

import bisect
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tensor_engine.ingest.readers import ColumnReader
from tensor_engine.model import Array

_SHORT_BLOCK_ROWS = 2**13  # A block of up to this many rows takes less time to copy than to handle by itself.


class Rebatcher:
    """A callable that regroups a caller's blocks of rows, of any length, into batches of at most `batch` rows.

    Long blocks are cut, and short ones are copied together. A batch is valid only until the next is drawn.
    """

    def __init__(
        self, batch: int, read: Callable[[ColumnReader], Iterator[list[Array]]], check: Callable[[], None]
    ) -> None:
        self._batch, self._read, self._check = batch, read, check
        self._first = 0  # This is the number of the first block in the latest batch.
        self._starts: list[int] = []  # These are the first rows of the blocks in the latest batch.

    def name(self, row: int) -> str:
        """Return text such as "Row 12 (row 2 of block 1)", which says where a row lies in the caller's blocks.

        `row` is counted from the start of the input, and must be in the batch that was yielded last.
        """
        position = bisect.bisect_right(self._starts, row) - 1
        number = self._first + position
        return f"Row {row}" + (f" (row {row - self._starts[position]} of block {number})" if number else "")

    def __call__(self, blocks: Iterable[ColumnReader | list[Array]]) -> Iterator[list[Array]]:
        batch, short = self._batch, min(self._batch // 2, _SHORT_BLOCK_ROWS)
        buffers: list[Array] = []
        form, filled, rows = None, 0, 0
        for number, block in enumerate(blocks):
            self._check()
            count, own = 0, None
            if isinstance(block, list) and 0 < (count := len(block[0])) <= short:
                own = [(type(column), column.dtype, column.shape[1:]) for column in block]
            if filled and (own != form or filled + count > batch):
                yield [buffer[:filled] for buffer in buffers]
                filled = 0
            if not filled:
                self._first, self._starts = number, []
            self._starts.append(rows)
            if not isinstance(block, list):
                for columns in self._read(block):
                    rows += len(columns[0])
                    yield columns
                    del columns
                continue
            if own and (own == form or all(kind is np.ndarray for kind, _, _ in own)):
                if own != form:
                    form, buffers = own, [np.empty((batch, *shape), dtype) for _, dtype, shape in own]
                for buffer, column in zip(buffers, block, strict=True):
                    buffer[filled : filled + count] = column
                filled += count
            else:
                for first in range(0, count, batch):
                    yield [column[first : first + batch] for column in block]
            rows += count
        if filled:
            yield [buffer[:filled] for buffer in buffers]
