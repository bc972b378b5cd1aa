"""Reading a vector or a narrow matrix from top to bottom."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from tensor_engine.model import Array
from tensor_engine.sources.memory import ArraySource
from tensor_engine.sources.source import Source


class RowReader:
    """Reads the rows of a source from `start` up to `stop`. It holds only what it needs, so it is cheap to send."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        if isinstance(source, ArraySource):
            source, start, stop = source.over(source.array[start:stop]), 0, stop - start
        chunking = source.grid[0]
        self._start, self._stop = start, stop
        self._chunks = range(chunking.chunk_of(start), chunking.chunk_of(stop - 1) + 1) if stop > start else range(0)
        self._across = list(itertools.product(*(range(chunking.count) for chunking in source.grid[1:])))
        self._source = source.only((row, *rest) for row in self._chunks for rest in self._across)
        self.inputs = self._source.inputs

    def read(self, batch: int) -> Iterator[list[Array]]:
        """Yield the decoded rows, at most `batch` at a time, each batch as a list of arrays.

        A matrix whose columns are split over several chunks gives an array for each of them, from left to right.
        Otherwise the list has one array.
        """
        source = self._source
        with ExitStack() as stack:
            readers = [(stack.enter_context(source.open()), rest) for rest in self._across]
            for row in self._chunks:
                span = source.grid[0].span(row)
                first, stop = (
                    max(self._start, span.start) - span.start,
                    min(self._stop, span.stop) - span.start,
                )
                chunks = [source.trimmed(read((row, *rest)), (row, *rest)) for read, rest in readers]
                for start in range(first, stop, batch):
                    arrays = [source.finish(chunk[start : min(start + batch, stop)]) for chunk in chunks]
                    if start + batch >= stop and first + batch < stop and not source.resident:
                        # The consumer still holds this batch when the next chunks are read.
                        arrays = [array.copy() for array in arrays]
                    yield arrays
                    del arrays
                del chunks


def in_step(readers: Sequence[Iterable[list[Any]]]) -> Iterator[list[list[Any]]]:
    """Go through several readers of equally many rows together, and yield each one's arrays for the same rows.

    If one reader ends before another, this raises `UnevenError`.
    """
    rest = [(arrays for arrays in reader if len(arrays[0])) for reader in readers]
    held: list[list[Any] | None] = [None] * len(rest)
    done = 0
    while True:
        held = [arrays or next(reader, None) for arrays, reader in zip(held, rest, strict=True)]
        present = [arrays for arrays in held if arrays]
        if not present:
            return
        if len(present) < len(held):
            raise UnevenError(held.index(None), done)
        count = min(len(arrays[0]) for arrays in present)
        held = [[array[count:] for array in arrays] if len(arrays[0]) > count else None for arrays in present]
        yield [[array[:count] for array in arrays] for arrays in present]
        done += count
        del present


class UnevenError(ValueError):
    """The reader with the number `reader` ended after `rows` rows, while another had more."""

    def __init__(self, reader: int, rows: int) -> None:
        super().__init__(reader, rows)
        self.reader, self.rows = reader, rows
