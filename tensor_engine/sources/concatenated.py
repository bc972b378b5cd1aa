"""Several sources end to end, as when a year is split over many files."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tensor_engine.cf.packing import DEFAULT_FILL, netcdf_attributes
from tensor_engine.model import Array
from tensor_engine.runtime import MinMemory
from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.sources.reading import read_all
from tensor_engine.sources.source import ChunkReader, Index, Source, StoredFile
from tensor_engine.sources.views import sliced


class Concatenated(Source):
    """Its chunks are decoded, as each part may be packed in its own way. Across `axis` they are the first part's.

    The parts are in files, of which a reader has one open at a time.
    """

    def __init__(self, parts: Sequence[Source], axis: int) -> None:
        self._parts, self._axis = parts, axis
        rulers = [part.grid[axis] for part in parts]
        lengths = [(span := ruler.span(i)).stop - span.start for ruler in rulers for i in range(ruler.count)]
        self._firsts = np.cumsum([0, *(ruler.count for ruler in rulers)])
        grid = [*parts[0].grid[:axis], AxisChunks.of(lengths), *parts[0].grid[axis + 1 :]]
        label = f"{parts[0].label} and {len(parts) - 1} more"
        super().__init__(grid, np.result_type(*{part.dtype for part in parts}), label)
        nulls = [part.null for part in parts if part.null is not None and part.dtype == self.dtype]
        if self.dtype.kind in "iu" and any(part.null is not None for part in parts):
            nulls = [netcdf_attributes({}, self.dtype)[DEFAULT_FILL]]
        self._null = nulls[0] if nulls else None

    @property
    def null(self) -> Any:
        return self._null

    @property
    def need(self) -> MinMemory:
        largest = max((part.need for part in self._parts), key=lambda need: need.nbytes)
        return largest + MinMemory(self.chunk_bytes * 3 // 2, largest.what)

    def files(self) -> Iterable[StoredFile]:
        return itertools.chain.from_iterable(part.files() for part in self._parts)

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        readers: dict[int, ChunkReader] = {}

        def read(index: Index) -> Array:
            axis = self._axis
            number = int(self._firsts.searchsorted(index[axis], "right")) - 1
            part, own = (
                self._parts[number],
                (*index[:axis], index[axis] - int(self._firsts[number]), *index[axis + 1 :]),
            )
            spans = list(self.spans(index))
            spans[axis] = part.grid[axis].span(own[axis])
            if tuple(spans) != part.spans(own):  # This file has other chunks than the first.
                values = read_all(sliced(part, [range(span.start, span.stop) for span in spans]))
            else:
                if number not in readers:
                    stack.close()
                    readers.clear()
                    readers[number] = stack.enter_context(part.open())
                values = part.finish(part.trimmed(readers[number](own), own))
            widened = values.astype(self.stored_dtype, copy=False)
            if part.null is not None and part.dtype != self.dtype:
                widened[values == part.null] = np.nan if self.null is None else self.null
            return widened

        with ExitStack() as stack:
            yield read
