"""Long 1-D arrays that are read from front to back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.model import Array
from tensor_engine.runtime import MinMemory
from tensor_engine.sources import RowReader, Source, StoredFile


class Vector(ABC):
    """A vector is a long 1-D array that is read in batches. It can be sent to a worker."""

    #: This is true if a read can start anywhere at little cost.
    is_seekable = True
    need = MinMemory()
    #: This is true if the vector is in the caller's memory, and would have to be sent with the tasks.
    resident = False

    def __init__(self, length: int, dtype: np.dtype[Any], label: str) -> None:
        self.length, self.dtype, self.label = length, dtype.newbyteorder("="), label

    @abstractmethod
    def read(self, start: int, stop: int, batch: int) -> Iterator[Array]:
        """Yield the items from `start` to `stop`, at most `batch` at a time."""

    def files(self) -> Iterable[StoredFile]:
        """Return the files that a worker must be able to see to read the vector."""
        return ()

    def item(self, position: int) -> Any:
        (items,) = self.read(position, position + 1, 1)
        return items[0]


class Chunked(Vector):
    """A reader of a dense 1-D array, in memory or in a file, that yields any range of its items in batches."""

    def __init__(self, source: Source) -> None:
        if source.ndim != 1:
            raise FormatError(f"{source.label} has shape {source.shape}, but should have one axis. Write it again.")
        super().__init__(source.shape[0], source.dtype, source.label)
        self._source, self.need, self.resident = source, source.need, source.resident

    def files(self) -> Iterable[StoredFile]:
        return self._source.files()

    def read(self, start: int, stop: int, batch: int) -> Iterator[Array]:
        return (arrays[0] for arrays in RowReader(self._source, start, stop).read(batch))
