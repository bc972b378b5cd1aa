"""The interface that every source implements."""

import copy
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, TypeAlias

import numpy as np

from tensor_engine.cf.packing import Unpacker
from tensor_engine.errors import StorageError
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Chunk, Job, MinMemory, NotFingerprintable
from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.storage import LocalStorage, Storage

Index: TypeAlias = tuple[int, ...]
#: A reader returns the chunk at an index of the grid. At the array's edge, the chunk may be longer than its span.
ChunkReader: TypeAlias = Callable[[Index], Array]
#: A file is given by its storage and its name there.
StoredFile: TypeAlias = tuple[Storage, str]


def dimension_names(names: Iterable[Any]) -> tuple[str | None, ...]:
    """Return the names of axes as strings, with None for made-up names such as dim_0, or () if no real name is left."""
    found = (None if name is None or re.fullmatch(r"((phony_)?dim_\d+)?", str(name)) else str(name) for name in names)
    return dims if any(dims := tuple(found)) else ()


def local_file(path: str) -> StoredFile:
    folder, name = os.path.split(os.path.abspath(path))
    return LocalStorage(folder), name


def require_present(files: Iterable[StoredFile]) -> None:
    """Raise unless this process sees the files, since some libraries read a missing one as fill values."""
    for storage, name in files:
        try:
            # zarr's metadata is read whole, as a plain web server gives no ranges.
            storage.read(name, 0, None if name in ("zarr.json", ".zarray", ".zgroup") else 1)
        except FileNotFoundError:
            raise StorageError(
                f"{storage.describe(name)} was removed, or this host cannot see it. "
                "Put it where all workers can read it."
            ) from None


def stamps(files: Iterable[StoredFile]) -> list[Any]:
    """Return the location of each file with metadata, such as its ETag, that changes whenever the file does.

    This raises NotFingerprintable if a file has no such metadata.
    """
    found = [(storage.describe(name), storage.stamp(name)) for storage, name in files]
    if unknown := [name for name, stamp in found if stamp is None]:
        raise NotFingerprintable(f"{unknown[0]}, which has no ETag")
    return found


def require_visible(job: Job, files: Iterable[StoredFile]) -> None:
    """Raise unless all workers can see the files. One file of each folder is checked, unless it is in memory."""
    for storage, name in {storage.describe(): (storage, name) for storage, name in files}.values():
        if storage.shareable:  # What is in memory is sent along with the tasks.
            job.require_visible(storage, name, "source")


class Source(ABC):
    """An array that is read a chunk at a time. It can be sent to a worker."""

    #: If this is true, the array is in the caller's memory, as one chunk that costs nothing to read.
    resident = False
    #: Reading a chunk takes this many times the chunk's size in memory.
    overhead = 2.0
    #: This function raises if the stored bytes are damaged. It is called before the whole array is read.
    verifier: Callable[[], None] | None = None
    #: If this is true, the source can be sent to a worker as it is. The result of `for_job` always can.
    portable = True
    #: This has the name of each axis, or None for an axis without one. It is empty if no axis has a name.
    dims: tuple[str | None, ...] = ()
    #: If this is true, dask computes the chunks, and a task can read only those that it was given as `inputs`.
    is_in_dask = False

    def __init__(
        self,
        grid: Sequence[AxisChunks],
        dtype: np.dtype[Any],
        label: str,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if dtype.hasobject or dtype.kind == "T":
            raise TypeError(
                f"The cells of {label} are Python objects or variable-length text. "
                "Convert them to a type of fixed size."
            )
        self.grid = tuple(grid)
        self.shape = tuple(chunking.size for chunking in self.grid)
        self.ndim = len(self.grid)
        self.stored_dtype = dtype  # This is the type of the chunks, before they are decoded.
        self.label = label
        self.attributes = attributes or {}
        self.unpacker: Unpacker | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the type of the decoded values, which `finish` gives."""
        return self.unpacker.dtype if self.unpacker else self.stored_dtype.newbyteorder("=")

    @property
    def is_decoded(self) -> bool:
        """Return whether the stored cells need decoding, such as scaling or masking, beyond a change of byte order."""
        return self.unpacker is not None

    @property
    def null(self) -> Any:
        """Return the value that stands for a missing one in a type without NaN, or None if there is no such value."""
        return self.unpacker.null if self.unpacker else None

    @property
    def chunk_bytes(self) -> int:
        return math.prod(chunking.longest for chunking in self.grid) * self.stored_dtype.itemsize

    @property
    def need(self) -> MinMemory:
        """Return the memory that a task needs to read one chunk."""
        return MinMemory(int(self.chunk_bytes * self.overhead), f"a chunk of {self.label}")

    @abstractmethod
    def open(self) -> AbstractContextManager[ChunkReader]:
        """Return a context manager that gives a function to read chunks, for use by one thread."""

    def finish(self, cells: Array) -> Array:
        """Decode stored cells, which were taken from chunks, into values."""
        return self.unpacker(cells) if self.unpacker else cells.astype(self.dtype, copy=False)

    def only(self, indices: Iterable[Index]) -> "Source":
        """Return a source with the same cells, of which only the chunks at `indices` may be read.

        It may be cheaper to send to a task. For a dask array, its `inputs` are the dask chunks that have to be computed
        first.
        """
        return self

    @property
    def inputs(self) -> Sequence[Chunk]:
        """Return the dask chunks that must be computed before this source is read, if it wraps a dask array.

        They are those of the chunk indices that were given to `only` to make this source.
        """
        return ()

    def for_job(self, job: Job) -> "Source":
        """Return a source with the same cells that can be given to every task of `job`."""
        return self if job.shares_memory else self.for_workers(job)

    def for_workers(self, job: Job) -> "Source":
        """Return a source with the same cells that other processes can read, which may be a copy in scratch space."""
        require_visible(job, self.files())
        return self

    def as_workers_see_it(self) -> "Source":
        """Return a source, for planning only, that is chunked as this one will be once it is sent to workers.

        Unlike `for_workers`, this copies nothing to scratch space.
        """
        return self

    def files(self) -> Iterable[StoredFile]:
        """Return the files that a worker must be able to see in order to read this source."""
        return ()

    def named(self, dims: Iterable[Any]) -> Self:
        """Return a copy of this source whose axes have the names `dims`."""
        source = copy.copy(self)
        source.dims = dimension_names(dims)
        return source

    def indices(self) -> Iterator[Index]:
        """Return an iterator over the indices of all chunks, in row-major order."""
        chunks = KeySpace(chunking.count for chunking in self.grid)
        return map(chunks.point, range(chunks.cells)) if self.grid else iter([()])

    def stored_indices(self) -> Iterator[Index]:
        """Return an iterator over the indices of the stored chunks, in any order.

        If some chunks were never written, at least one of those is included, and it stands for them all.
        """
        return self.indices()

    def spans(self, index: Index) -> tuple[slice, ...]:
        """Return the slice of each axis that the chunk at `index` covers."""
        return tuple(chunking.span(number) for chunking, number in zip(self.grid, index, strict=True))

    def trimmed(self, chunk: Array, index: Index) -> Array:
        """Return `chunk` without the padding that lies beyond the array's edge."""
        return chunk[tuple(slice(span.stop - span.start) for span in self.spans(index))] if index else chunk
