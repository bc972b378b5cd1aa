"""What the engine needs of dense storage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.dense.grid import Ruler
from tensor_engine.dense.packing import Unpacker
from tensor_engine.keys import Array, KeySpace
from tensor_engine.runtime import Job, Need

Index: TypeAlias = tuple[int, ...]
#: Gives the chunk at an index of the grid. At the array's edge it may be longer than its span.
ChunkReader: TypeAlias = Callable[[Index], Array]


class Source(ABC):
    """An array that is read a chunk at a time. It can be sent to a worker."""

    #: Whether it is all in the caller's memory, as one chunk that costs nothing to read.
    resident = False
    #: What reading a chunk takes, in sizes of the chunk.
    overhead = 2.0
    #: Checks the stored bytes, and raises if they are damaged. It is called before the whole array is read.
    verifier: Callable[[], None] | None = None

    def __init__(
        self,
        grid: Sequence[Ruler],
        dtype: np.dtype[Any],
        label: str,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if dtype.hasobject or dtype.kind == "T":
            raise TypeError(
                f"The cells of {label} are Python objects or text of any length. Convert them to a type of fixed size."
            )
        self.grid = tuple(grid)
        self.shape = tuple(ruler.size for ruler in self.grid)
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
    def chunk_bytes(self) -> int:
        return math.prod(ruler.longest for ruler in self.grid) * self.stored_dtype.itemsize

    @property
    def need(self) -> Need:
        return Need(int(self.chunk_bytes * self.overhead), f"a chunk of {self.label}")

    @abstractmethod
    def open(self) -> AbstractContextManager[ChunkReader]:
        """A reader for one thread."""

    def finish(self, cells: Array) -> Array:
        """The values of cells that were taken from chunks."""
        return self.unpacker(cells) if self.unpacker else cells.astype(self.dtype, copy=False)

    def only(self, indices: Iterable[Index]) -> "Source":
        """A source that can read at least these chunks, and may be cheaper to send."""
        return self

    def for_job(self, job: Job) -> "Source":
        """The same cells in a form that every task of `job` can be given."""
        return self

    def indices(self) -> Iterator[Index]:
        """Those of all chunks, in row-major order."""
        chunks = KeySpace(ruler.count for ruler in self.grid)
        return map(chunks.point, range(chunks.cells)) if self.grid else iter([()])

    def stored_indices(self) -> Iterator[Index]:
        """As `indices`, in any order, but of the chunks that were never written there may be only one."""
        return self.indices()

    def spans(self, index: Index) -> tuple[slice, ...]:
        return tuple(ruler.span(number) for ruler, number in zip(self.grid, index, strict=True))

    def trimmed(self, chunk: Array, index: Index) -> Array:
        """`chunk` without what lies beyond the array's edge."""
        return chunk[tuple(slice(span.stop - span.start) for span in self.spans(index))] if index else chunk
