"""What the engine needs of dense storage."""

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
#: Gives the chunk at an index of the grid. At the array's edge it may be longer than its span.
ChunkReader: TypeAlias = Callable[[Index], Array]
#: A file, by its storage and its name there.
StoredFile: TypeAlias = tuple[Storage, str]


def dimension_names(names: Iterable[Any]) -> tuple[str | None, ...]:
    """The names that libraries make up for axes, such as dim_0, count as none."""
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
                f"{storage.describe(name)} was removed, or this host cannot see it. Put it where all workers can."
            ) from None


def stamps(files: Iterable[StoredFile]) -> list[Any]:
    """What tells whether the files are the same in another process."""
    found = [(storage.describe(name), storage.stamp(name)) for storage, name in files]
    if unknown := [name for name, stamp in found if stamp is None]:
        raise NotFingerprintable(f"{unknown[0]}, which has no ETag")
    return found


def require_visible(job: Job, files: Iterable[StoredFile]) -> None:
    """Raise unless all workers see the files. One file stands for the others in its folder."""
    for storage, name in {storage.describe(): (storage, name) for storage, name in files}.values():
        if storage.shareable:  # What is in memory is sent along with the tasks.
            job.require_visible(storage, name, "source")


class Source(ABC):
    """An array that is read a chunk at a time. It can be sent to a worker."""

    #: Whether it is all in the caller's memory, as one chunk that costs nothing to read.
    resident = False
    #: What reading a chunk takes, in sizes of the chunk.
    overhead = 2.0
    #: Checks the stored bytes, and raises if they are damaged. It is called before the whole array is read.
    verifier: Callable[[], None] | None = None
    #: Whether it can be sent to a worker as it is. What `for_job` gives always can.
    portable = True
    #: The name of each axis, or None for an axis without one. It is empty if the source names none.
    dims: tuple[str | None, ...] = ()
    #: Whether dask computes its chunks. A task can then read only those that it was given as `inputs`.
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
                f"The cells of {label} are Python objects or text of any length. Convert them to a type of fixed size."
            )
        self.grid = tuple(grid)
        self.shape = tuple(chunking.size for chunking in self.grid)
        self.ndim = len(self.grid)
        self.stored_dtype = dtype  # that of the chunks
        self.label = label
        self.attributes = attributes or {}
        self.unpacker: Unpacker | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values, after `finish`."""
        return self.unpacker.dtype if self.unpacker else self.stored_dtype.newbyteorder("=")

    @property
    def is_decoded(self) -> bool:
        """Whether `finish` does more than put bytes in order."""
        return self.unpacker is not None

    @property
    def null(self) -> Any:
        """The value that stands for a missing one in a type without NaN, or None."""
        return self.unpacker.null if self.unpacker else None

    @property
    def chunk_bytes(self) -> int:
        return math.prod(chunking.longest for chunking in self.grid) * self.stored_dtype.itemsize

    @property
    def need(self) -> MinMemory:
        return MinMemory(int(self.chunk_bytes * self.overhead), f"a chunk of {self.label}")

    @abstractmethod
    def open(self) -> AbstractContextManager[ChunkReader]:
        """A reader for one thread."""

    def finish(self, cells: Array) -> Array:
        """The values of cells that were taken from chunks."""
        return self.unpacker(cells) if self.unpacker else cells.astype(self.dtype, copy=False)

    def only(self, indices: Iterable[Index]) -> "Source":
        """A source for a task that reads these chunks. It may be cheaper to send, and may have `inputs`."""
        return self

    @property
    def inputs(self) -> Sequence[Chunk]:
        """What dask has to compute before a task reads the chunks that were given to `only`."""
        return ()

    def for_job(self, job: Job) -> "Source":
        """The same cells in a form that every task of `job` can be given."""
        return self if job.shares_memory else self.for_workers(job)

    def for_workers(self, job: Job) -> "Source":
        """`for_job` for tasks in other processes."""
        require_visible(job, self.files())
        return self

    def as_workers_see_it(self) -> "Source":
        """A stand-in for planning, with the chunks that `for_workers` will give. Nothing is written yet."""
        return self

    def files(self) -> Iterable[StoredFile]:
        """The files that a worker has to see."""
        return ()

    def named(self, dims: Iterable[Any]) -> Self:
        source = copy.copy(self)
        source.dims = dimension_names(dims)
        return source

    def indices(self) -> Iterator[Index]:
        """Those of all chunks, in row-major order."""
        chunks = KeySpace(chunking.count for chunking in self.grid)
        return map(chunks.point, range(chunks.cells)) if self.grid else iter([()])

    def stored_indices(self) -> Iterator[Index]:
        """As `indices`, in any order, but of the chunks that were never written there may be only one."""
        return self.indices()

    def spans(self, index: Index) -> tuple[slice, ...]:
        return tuple(chunking.span(number) for chunking, number in zip(self.grid, index, strict=True))

    def trimmed(self, chunk: Array, index: Index) -> Array:
        """`chunk` without what lies beyond the array's edge."""
        return chunk[tuple(slice(span.stop - span.start) for span in self.spans(index))] if index else chunk
