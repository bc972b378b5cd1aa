"""Several sources joined end to end, as when a year is split over many files."""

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
    """A source made of several `members` that are joined along `axis`.

    Its chunks are already decoded, as each member may be packed in its own way. On the other axes it has the chunks of
    the first member. The members are in files, of which a reader has one open at a time.
    """

    def __init__(self, members: Sequence[Source], axis: int) -> None:
        self._members, self._axis = members, axis
        chunkings = [member.grid[axis] for member in members]
        lengths = [
            (span := chunking.span(i)).stop - span.start for chunking in chunkings for i in range(chunking.count)
        ]
        self._firsts = np.cumsum([0, *(chunking.count for chunking in chunkings)])
        grid = [*members[0].grid[:axis], AxisChunks.of(lengths), *members[0].grid[axis + 1 :]]
        label = f"{members[0].label} and {len(members) - 1} more"
        super().__init__(grid, np.result_type(*{member.dtype for member in members}), label)
        nulls = [member.null for member in members if member.null is not None and member.dtype == self.dtype]
        if self.dtype.kind in "iu" and any(member.null is not None for member in members):
            nulls = [netcdf_attributes({}, self.dtype)[DEFAULT_FILL]]
        self._null = nulls[0] if nulls else None

    @property
    def null(self) -> Any:
        return self._null

    @property
    def need(self) -> MinMemory:
        largest = max((member.need for member in self._members), key=lambda need: need.nbytes)
        return largest + MinMemory(self.chunk_bytes * 3 // 2, largest.what)

    def files(self) -> Iterable[StoredFile]:
        return itertools.chain.from_iterable(member.files() for member in self._members)

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        readers: dict[int, ChunkReader] = {}

        def read(index: Index) -> Array:
            axis = self._axis
            number = int(self._firsts.searchsorted(index[axis], "right")) - 1
            member, own = (
                self._members[number],
                (*index[:axis], index[axis] - int(self._firsts[number]), *index[axis + 1 :]),
            )
            spans = list(self.spans(index))
            spans[axis] = member.grid[axis].span(own[axis])
            if tuple(spans) != member.spans(own):  # This file has other chunks than the first.
                values = read_all(sliced(member, [range(span.start, span.stop) for span in spans]))
            else:
                if number not in readers:
                    stack.close()
                    readers.clear()
                    readers[number] = stack.enter_context(member.open())
                values = member.finish(member.trimmed(readers[number](own), own))
            widened = values.astype(self.stored_dtype, copy=False)
            if member.null is not None and member.dtype != self.dtype:
                widened[values == member.null] = np.nan if self.null is None else self.null
            return widened

        with ExitStack() as stack:
            yield read
