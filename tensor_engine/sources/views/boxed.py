"""Lazy views in which each chunk comes from one chunk of the base."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Chunk, Job, MinMemory
from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.sources.source import ChunkReader, Index, Source, StoredFile
from tensor_engine.sources.views.reshaping import Group

_MAX_EDGES = 2**15  # A chunking's edges are sent with every task, so their number is limited.


def as_slice(cells: range, origin: int = 0) -> slice:
    """Convert a range of cells into a slice of an array whose first element is the cell `origin`."""
    if not cells:
        return slice(0, 0)
    stop = cells[-1] - origin + (1 if cells.step > 0 else -1)
    return slice(cells.start - origin, stop if stop >= 0 else None, cells.step)


class View(Source):
    """A source that shows some cells of another source, its `base`, in another arrangement."""

    def __init__(self, base: Source, grid: Sequence[AxisChunks]) -> None:
        super().__init__(grid, base.stored_dtype, base.label, base.attributes)
        self.base, self.portable, self.is_in_dask = base, base.portable, base.is_in_dask

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.unpacker.dtype if self.unpacker else self.base.dtype

    @property
    def is_decoded(self) -> bool:
        return self.unpacker is not None or self.base.is_decoded

    @property
    def null(self) -> Any:
        return self.unpacker.null if self.unpacker else self.base.null

    def finish(self, cells: Array) -> Array:
        return self.unpacker(cells) if self.unpacker else self.base.finish(cells)

    def _over(self, base: Source) -> Self:
        view = copy.copy(self)
        view.base, view.portable = base, base.portable
        return view

    @property
    def inputs(self) -> Sequence[Chunk]:
        return self.base.inputs

    def for_workers(self, job: Job) -> Source:
        return self._over(self.base.for_workers(job))

    def as_workers_see_it(self) -> Source:
        return self._over(self.base.as_workers_see_it())

    def files(self) -> Iterable[StoredFile]:
        return self.base.files()


class _Boxed(View):
    """A view in which each chunk comes from one chunk of the base."""

    @property
    def chunk_bytes(self) -> int:
        return self.base.chunk_bytes

    @property
    def need(self) -> MinMemory:
        return self.base.need

    @abstractmethod
    def _base_index(self, index: Index) -> Index: ...

    @abstractmethod
    def _arrange(self, chunk: Array, base_index: Index, index: Index) -> Array: ...

    def only(self, indices: Iterable[Index]) -> Source:
        return self._over(self.base.only(map(self._base_index, indices)))

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        with self.base.open() as read:

            def arranged(index: Index) -> Array:
                base_index = self._base_index(index)
                return self._arrange(read(base_index), base_index, index)

            yield arranged


def sliced_chunking(chunking: AxisChunks, cells: range) -> AxisChunks | None:
    """Return the chunking of the slice `cells` of an axis, or None if its chunks are uneven and too many to list."""
    if cells == range(chunking.size):
        return chunking
    first, last, stride = int(chunking.chunk_of(cells[0])), int(chunking.chunk_of(cells[-1])), abs(cells.step)
    if first == last:
        return AxisChunks(len(cells))
    if stride >= chunking.longest:
        return AxisChunks(len(cells), 1)
    if chunking.step and cells.step > 0 and chunking.step % stride == 0 and cells.start % chunking.step < stride:
        return AxisChunks(len(cells), chunking.step // stride)
    if abs(last - first) > max(_MAX_EDGES, 0 if chunking.step else chunking.count):
        return None
    starts = chunking.start_of(np.arange(min(first, last), max(first, last)) + 1)
    cuts = -((cells.start - starts) // stride) if cells.step > 0 else (cells.start - starts) // stride + 1
    return AxisChunks(len(cells), edges=np.unique(np.concatenate([[0, len(cells)], cuts])))


class Sliced(_Boxed):
    def __init__(self, base: Source, cells: Sequence[range], grid: Sequence[AxisChunks]) -> None:
        super().__init__(base, grid)
        self.cells = tuple(cells)

    def _base_index(self, index: Index) -> Index:
        axes = zip(self.base.grid, self.cells, self.spans(index), strict=True)
        return tuple(int(chunking.chunk_of(cells[span.start])) for chunking, cells, span in axes)

    def _arrange(self, chunk: Array, base_index: Index, index: Index) -> Array:
        axes = zip(self.cells, self.spans(index), self.base.spans(base_index), strict=True)
        return chunk[tuple(as_slice(cells[span], outer.start) for cells, span, outer in axes)]


class Transposed(_Boxed):
    def __init__(self, base: Source, axes: Index) -> None:
        super().__init__(base, [base.grid[axis] for axis in axes])
        self.axes = axes

    def _base_index(self, index: Index) -> Index:
        return tuple(index[self.axes.index(axis)] for axis in range(self.ndim))

    def _arrange(self, chunk: Array, base_index: Index, index: Index) -> Array:
        return chunk.transpose(self.axes)


class Refolded(_Boxed):
    """A reshaped view in which each chunk is one chunk of `base`, reshaped.

    Each of `groups` pairs some old axes with the new axes that hold the same cells. `grid` is the view's chunking.
    """

    def __init__(self, base: Source, groups: Sequence[Group], grid: Sequence[AxisChunks]) -> None:
        super().__init__(base, grid)
        self._groups = [
            (old, KeySpace(base.grid[axis].count for axis in old), new, KeySpace(grid[axis].count for axis in new))
            for old, new in groups
        ]
        self._may_copy = any(len(old) > 1 for old, _ in groups)

    @property
    def need(self) -> MinMemory:
        cells = math.prod(chunking.longest for chunking in self.grid)
        return self.base.need + MinMemory(self._may_copy * cells * self.stored_dtype.itemsize, self.base.need.what)

    def _base_index(self, index: Index) -> Index:
        found: dict[int, int] = {}
        for old, old_chunks, new, new_chunks in self._groups:
            found.update(zip(old, old_chunks.point(new_chunks.offset(index[axis] for axis in new)), strict=True))
        return tuple(found.get(axis, 0) for axis in range(self.base.ndim))

    def _arrange(self, chunk: Array, base_index: Index, index: Index) -> Array:
        return self.base.trimmed(chunk, base_index).reshape([span.stop - span.start for span in self.spans(index)])
