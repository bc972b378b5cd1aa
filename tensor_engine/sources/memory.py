"""Sources whose cells lie in flat bytes: NumPy arrays, mapped files, and files that are read by byte range."""

import copy
import math
import mmap
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensor_engine.errors import FormatError
from tensor_engine.model import Array
from tensor_engine.runtime import Job, MinMemory, attributes
from tensor_engine.sources.chunks import VIRTUAL_CHUNK_BYTES, AxisChunks, boxes, regular_grid, virtual_grid
from tensor_engine.sources.source import ChunkReader, Index, Source, StoredFile, local_file, stamps
from tensor_engine.storage import Storage

_LARGE_PAGE = 2**21  # Touching one byte of a mapped file can bring this much of it into memory.


class FlatSource(Source):
    """A source whose cells are a NumPy array, either in memory or over a mapped file."""

    array: Array

    @staticmethod
    @abstractmethod
    def _grid(array: Array) -> tuple[AxisChunks, ...]: ...

    @property
    def is_finished(self) -> bool:
        """Return whether the stored cells are the values already, with no decoding or change of byte order."""
        return self.unpacker is None and self.dtype == self.stored_dtype

    def over(self, view: Array) -> Self:
        """Return a copy of this source that reads `view`, which is a view of its array."""
        source = copy.copy(self)
        source.array, source.grid, source.shape, source.ndim = view, self._grid(view), view.shape, view.ndim
        return source

    def __copy__(self) -> Self:
        source = object.__new__(type(self))
        source.__dict__.update(self.__dict__)
        return source


class ArraySource(FlatSource):
    resident = True
    overhead = 0

    def __init__(self, array: Array, attributes: Mapping[str, Any] | None = None) -> None:
        super().__init__(self._grid(array), array.dtype, "the array", attributes)
        self.array = array

    @staticmethod
    def _grid(array: Array) -> tuple[AxisChunks, ...]:
        return regular_grid(array.shape, array.shape)

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(lambda index: self.array)

    def for_workers(self, job: Job) -> Source:
        return self if (sent := self.as_workers_see_it()) is self else sent.for_workers(job)

    def as_workers_see_it(self) -> Source:
        return self if self.array.nbytes <= VIRTUAL_CHUNK_BYTES else _ArrayForWorkers(self)


class _ArrayForWorkers(Source):
    """A large array in memory that goes to a cluster once, through scratch space, and not with every task."""

    overhead = 1

    def __init__(self, source: ArraySource) -> None:
        super().__init__(virtual_grid(source.shape, source.array.itemsize), source.stored_dtype, source.label)
        self._array, self.unpacker = source.array, source.unpacker

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(lambda index: self._array[self.spans(index)])

    def for_workers(self, job: Job) -> Source:
        slabs = (self._array[spans] for spans in boxes(self.shape, VIRTUAL_CHUNK_BYTES // self._array.itemsize))
        shared = RawSource(*write_scratch(job, slabs), 0, self.shape, self.stored_dtype)
        shared.unpacker = self.unpacker
        return shared


def write_scratch(job: Job, slabs: Iterable[Array]) -> StoredFile:
    """Write the bytes of the arrays `slabs` to one new file in the job's scratch space. Return its storage and name."""
    storage, name = job.scratch.storage(), uuid.uuid4().hex
    upload = storage.upload(name)
    try:
        for slab in slabs:
            upload.write(slab.tobytes())
        upload.finish()
    finally:
        upload.abandon()
    return storage, name


def _mapping(array: Any) -> "np.memmap[Any, Any] | None":
    """Return the `np.memmap` that `array` is a view of, or None if there is none or it is copy-on-write.

    Releasing the pages of a copy-on-write mapping would lose the changes to them.
    """
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    shared = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c"
    return array if shared else None


def is_mapped(array: Array) -> bool:
    return array.base is not None and _mapping(array) is not None


def map_file(path: str, offset: int, shape: Index, dtype: np.dtype[Any], strides: Index | None = None) -> Array:
    """Map a file as a read-only array whose first cell is at the byte `offset`."""
    if not math.prod(shape) * dtype.itemsize:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


class MappedSource(FlatSource):
    """A source over a mapped file. A chunk's pages count as resident memory, so the next read releases them."""

    def __init__(self, array: Array, attributes: Mapping[str, Any] | None = None) -> None:
        mapping = _mapping(array)
        assert mapping is not None
        super().__init__(self._grid(array), array.dtype, str(mapping.filename or "the mapped file"), attributes)
        self.array = array

    @staticmethod
    def _grid(array: Array) -> tuple[AxisChunks, ...]:
        return virtual_grid(array.shape, array.itemsize, array.strides)

    @property
    def need(self) -> MinMemory:
        return MinMemory(min(self.array.nbytes, 2 * _LARGE_PAGE), f"a stretch of {self.label}")

    def files(self) -> Iterable[StoredFile]:
        mapping = _mapping(self.array)
        return [local_file(str(mapping.filename))] if mapping is not None and mapping.filename else []

    def __getstate__(self) -> dict[str, Any]:
        mapping = _mapping(self.array)
        if mapping is None or not mapping.filename:
            return self.__dict__
        offset = mapping.offset + self.array.ctypes.data - mapping.ctypes.data
        place = str(mapping.filename), offset, self.shape, self.stored_dtype, self.array.strides
        return {**self.__dict__, "array": place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["array"], tuple):
            self.array = map_file(*state["array"])

    def _release(self, chunk: Array) -> None:
        if (mapping := _mapping(chunk)) is None or not chunk.size:
            return
        pages: Any = mapping.base
        origin = mapping.ctypes.data - mapping.offset % mmap.ALLOCATIONGRANULARITY
        low, high = byte_bounds(chunk)
        start = max(0, low - low % _LARGE_PAGE - origin)
        pages.madvise(mmap.MADV_DONTNEED, start, high + -high % _LARGE_PAGE - origin - start)

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        current: list[Array] = []

        def read(index: Index) -> Array:
            if current:
                self._release(current.pop())
            current.append(self.array[self.spans(index) or ...])
            return current[0]

        try:
            yield read
        finally:
            if current:
                self._release(current.pop())


def array_source(array: Array, attributes: Mapping[str, Any] | None = None) -> Source:
    kind = MappedSource if is_mapped(array) else ArraySource
    return kind(np.asarray(array), attributes)


class RawSource(Source):
    """A source for an array that starts at `offset` in a file that cannot be mapped, and is read by byte range.

    The array is in C order, in Fortran order, or has the given positive `strides`.
    """

    overhead = 1

    def __init__(
        self,
        storage: Storage,
        name: str,
        offset: int,
        shape: Index,
        dtype: np.dtype[Any],
        fortran: bool = False,
        chunk_bytes: int = VIRTUAL_CHUNK_BYTES,
        strides: Sequence[int] = (),
    ) -> None:
        lengths = [shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape))]
        self._strides = strides or [dtype.itemsize * math.prod(sizes) for sizes in lengths]
        super().__init__(virtual_grid(shape, dtype.itemsize, self._strides, chunk_bytes), dtype, storage.describe(name))
        self._storage, self._name, self._offset = storage, name, offset

    def _extent(self, shape: Iterable[int]) -> int:
        """Return the number of bytes from the first cell of a box of this shape to the end of its last cell."""
        steps = zip(shape, self._strides, strict=True)
        return sum((size - 1) * stride for size, stride in steps) + self.stored_dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return self._extent(chunking.longest for chunking in self.grid)

    def files(self) -> Iterable[StoredFile]:
        return [(self._storage, self._name)]

    def identity(self) -> Any:
        return attributes(self, "_storage"), stamps(self.files())

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(self._read)

    def _read(self, index: Index) -> Array:
        spans = self.spans(index)
        shape = [span.stop - span.start for span in spans]
        start = sum(span.start * stride for span, stride in zip(spans, self._strides, strict=True))
        length = self._extent(shape)
        data = self._storage.read(self._name, self._offset + start, length)
        if len(data) < length:
            raise FormatError(f"{self.label} is shorter than its array. Copy or write the file again.")
        return np.ndarray(shape, self.stored_dtype, data, strides=self._strides)
