"""Reads ranges of a tensor's rows in compressed-row form. A row is all the cells at one position of axis 0."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from tensor_engine.model import Array, KeySpace, key_at, split_rows
from tensor_engine.runtime import Engine, Job, Task
from tensor_engine.store import Materialized, Scan, reading_need
from tensor_engine.tensor.tensor import BaseTensor

_MAX_FIRST_KEYS = 2**16


class RowEntries(NamedTuple):
    """Some rows in compressed form: the number of entries in each, and the columns and values of those entries."""

    lengths: Array
    columns: Array
    values: Array
    spares: list[list[Array]]  # These are the reader's spare arrays, if the rows were read in its process.

    def release(self) -> None:
        """Let a later task reuse the arrays of these entries, which is cheaper than allocating new memory."""
        self.spares.append([cast(Array, self.columns.base), cast(Array, self.values.base)])


def column_dtype(width: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if width < 2**31 else np.int64)


def _read(
    space: KeySpace, ranges: Sequence[tuple[int, int, Scan]], expected: int, spares: list[list[Array]], task: Task
) -> RowEntries:
    """Read rows of a matrix, which have about `expected` entries, and return their lengths, columns and values.

    Each of `ranges` is a start row, a stop row and a scan of those rows. Arrays from `spares` are reused if there are
    any. Each block is copied while it is in the processor's cache, and its memory is then reused for the next.
    """
    dtypes = column_dtype(space.shape[1]), ranges[0][2].schema.columns[0].dtype
    lengths = np.zeros(sum(stop - start for start, stop, _ in ranges), np.int64)
    try:
        columns, values = spares.pop()
    except IndexError:
        # Only the pages that get filled become resident, so the margin costs nothing.
        columns, values = (np.empty(expected + expected // 4, dtype) for dtype in dtypes)
    rows_done = count = 0
    for start, stop, scan in ranges:
        counts = lengths[rows_done : rows_done + stop - start]
        rows_done += stop - start
        for block in scan.read(task):
            span = slice(count, count + len(block))
            if span.stop > len(columns):
                columns, values = (_grown(array[:count], span.stop * 3 // 2) for array in (columns, values))
            split_rows(space, block.keys, start, counts, columns[span])
            # A memoryview makes this short copy without handing the GIL to another thread.
            values[span].view(np.uint8).data[:] = np.ascontiguousarray(block.values).view(np.uint8).data
            count = span.stop
    return RowEntries(lengths, columns[:count], values[:count], spares)


def _grown(array: Array, length: int) -> Array:
    longer = np.empty(length, array.dtype)
    longer[: len(array)] = array
    return longer


def _counted_first_keys(scan: Scan, task: Task, grain: int) -> Iterator[tuple[int, int]]:
    """Read the entries of `scan`, and yield the flat index of every `grain`-th one, starting with the first.

    Each comes with the number of entries from it up to the next, which is `grain` except at the end.
    """
    done = 0
    for block in scan.read(task):
        for position in range(-done % grain, len(block), grain):
            yield key_at(block.keys, position), min(grain, scan.count - done - position)
        done += len(block)


class SparseRows:
    """Reads a tensor as a matrix, with the axes after the first flattened. A lazy tensor is computed first."""

    def __init__(self, tensor: BaseTensor, engine: Engine) -> None:
        self.width = math.prod(tensor.shape[1:])
        if self.width >= 2**63:
            raise ValueError(f"A row of a tensor of shape {tensor.shape} has 2**63 cells or more. Use fewer axes.")
        self._data, self._engine = tensor._computed(engine), engine
        self._space = KeySpace((tensor.shape[0], self.width))
        data = self._data
        #: A loader's order depends on this, so it is the same whether or not the entries happened to spill.
        self.need = reading_need(data.schema, data.nnz) if isinstance(data, Materialized) else data.need

    def profile(self, grain: int) -> tuple[Array, Array]:
        """Describe how the entries are spread over the rows, by marking a point about every `grain` entries.

        Return the points as ascending fractional row numbers, and the number of entries before each. The result is the
        same whenever the same stored version, or a tensor in memory or scratch space with the same entries, is
        profiled.
        """
        with Job(self._engine, self.need) as job:
            scan = self._data.scan(job)
            grain = max(grain, scan.count // _MAX_FIRST_KEYS)
            is_held = isinstance(self._data, Materialized)
            positions, before, total = [0.0], [0], 0
            for key, count in _counted_first_keys(scan, job.local_task(), grain) if is_held else scan.first_keys(grain):
                if len(before) == 1 or total - before[-1] >= grain // 2:
                    positions.append(key / self.width)
                    before.append(total)
                total += count
        return np.array([*positions, self._space.shape[0]], np.float64), np.array([*before, total], np.float64)

    def reader(self, job: Job) -> Callable[[Iterable[tuple[int, int]], int], Callable[[Task], RowEntries]]:
        """Return a function that takes ranges of rows and their expected number of entries, and plans reading them.

        It returns the function that a task calls to get those rows as `RowEntries`.
        """
        scan, width = self._data.scan(job), self.width
        spares: list[list[Array]] = []

        def work(ranges: Iterable[tuple[int, int]], expected: int) -> Callable[[Task], RowEntries]:
            narrowed = [(start, stop, scan.narrow(start * width, stop * width)) for start, stop in ranges]
            return partial(_read, self._space, narrowed, expected, spares)

        return work
