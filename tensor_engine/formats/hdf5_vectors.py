"""Reading uncompressed 1-D arrays of numbers straight from a local HDF5 file.

The HDF5 library lets only one thread read at a time, and each task would have to open the file again. So the library is
asked once where the bytes lie, and tasks read them without it.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensor_engine.errors import FormatError, import_extra
from tensor_engine.ingest.vectors import Vector
from tensor_engine.model import Array, first_at_least
from tensor_engine.sources import StoredFile
from tensor_engine.storage import File

_MAX_CHUNKS = 2**13  # To list this many chunks, the library takes about 3 MB, which no budget accounts for.


class RawVector(Vector):
    """A vector whose bytes from ``edges[i]`` to ``edges[i + 1]`` lie in a local file at the offset ``addresses[i]``."""

    def __init__(self, file: File, stored: np.dtype[Any], edges: Array, addresses: Array, label: str) -> None:
        super().__init__(int(edges[-1]) // stored.itemsize, stored, label)
        self._file, self._stored, self._edges, self._addresses = file, stored, edges, addresses

    def files(self) -> Iterable[StoredFile]:
        return [self._file.in_storage()]

    def _fill(self, descriptor: int, position: int, rest: memoryview) -> None:
        """Fill the buffer `rest` with the vector's bytes from `position` on."""
        while rest:
            stretch = first_at_least(self._edges, position + 1) - 1
            low, high = self._edges[stretch : stretch + 2].tolist()
            count = os.preadv(descriptor, [rest[: high - position]], self._addresses.item(stretch) + position - low)
            if not count:
                raise FormatError(f"{self.label} is cut off. Copy or write it again.")
            position, rest = position + count, rest[count:]

    def read(self, start: int, stop: int, batch: int) -> Iterator[Array]:
        assert self._file.path
        with open(self._file.path, "rb", buffering=0) as raw:
            for first in range(start, stop, batch):
                items = np.empty(min(batch, stop - first), self._stored)
                self._fill(raw.fileno(), first * items.itemsize, items.view(np.uint8).data)
                yield items.astype(self.dtype, copy=False)


def _holds_plain_numbers(dataset: Any) -> bool:
    """Return whether a dataset is a vector whose bytes in its own file are those that NumPy would hold in memory."""
    if dataset.ndim != 1 or not dataset.size or dataset.dtype.kind not in "iuf":
        return False
    settings, file = dataset.id.get_create_plist(), dataset.file
    return (
        not (settings.get_nfilters() or settings.get_external_count() or file.userblock_size)
        and file.mode == "r"  # If this process is writing the file, the library may hold newer values.
        and dataset.id.get_type().equal(import_extra("h5py", "h5py").h5t.py_create(dataset.dtype))
    )


def _chunk_addresses(dataset: Any, length: int) -> list[int] | None:
    """Return the file offsets of a vector's chunks of `length` items, unless they are too many or one is not stored."""
    count, nbytes, addresses = -(-len(dataset) // length), length * dataset.dtype.itemsize, list[int]()
    if count > _MAX_CHUNKS or not hasattr(dataset.id, "chunk_iter"):  # Older HDF5 libraries lack that method.
        return None

    def note(chunk: Any) -> bool | None:
        if chunk.chunk_offset != (len(addresses) * length,) or chunk.size != nbytes or len(addresses) == count:
            return True  # This ends the listing.
        addresses.append(chunk.byte_offset)
        return None

    return None if dataset.id.chunk_iter(note) or len(addresses) < count else addresses


def raw_vector(dataset: Any, file: File) -> RawVector | None:
    """Return a reader of an h5py dataset in `file` that needs no library, or None if the library must read it."""
    if not file.path or not _holds_plain_numbers(dataset):
        return None
    length = (dataset.chunks or dataset.shape)[0]
    found = _chunk_addresses(dataset, length) if dataset.chunks else [dataset.id.get_offset()]
    step = length * dataset.dtype.itemsize
    if not found or None in found or max(found) + step > file.size():
        return None
    addresses = np.array(found, np.int64)
    # Chunks that follow each other in the file are read as one.
    firsts = np.append(0, np.flatnonzero(np.diff(addresses) != step) + 1)
    edges = np.append(firsts * step, dataset.nbytes)
    return RawVector(file, dataset.dtype, edges, addresses[firsts], f"{file}{dataset.name}")
