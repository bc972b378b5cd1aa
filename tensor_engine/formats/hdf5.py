"""An HDF5 file as a tree of arrays."""

import gc
import io
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.dense import Source, virtual_grid
from tensor_engine.dense.grid import regular_grid
from tensor_engine.dense.source import ChunkReader, Index
from tensor_engine.errors import import_extra
from tensor_engine.formats.groups import Tree
from tensor_engine.keys import Array
from tensor_engine.storage import File
from tensor_engine.streams import check_numeric


class _CollectorPause:
    """Keeps the garbage collector off while any thread is inside.

    h5py holds its one lock while it waits for the threads that fetch a remote file. If one of those collected an
    h5py object, it would wait for that lock, and neither would ever go on.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.RLock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = gc.isenabled()
                gc.disable()
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside and self._was_on:
                gc.enable()


_PAUSE = _CollectorPause()


def _waiting_for(file: File) -> AbstractContextManager[None]:
    return nullcontext() if file.path else _PAUSE


class _HeapGuard(io.RawIOBase):
    """Checks each heap of strings as the HDF5 library reads it, since a damaged one makes the library loop forever."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw = raw

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, data = self._raw.tell(), self._raw.read(len(buffer))
        if data.startswith(b"GCOL\x01"):
            self._check(start, int.from_bytes(data[8:16], "little"))
            self._raw.seek(start + len(data))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def _check(self, start: int, size: int) -> None:
        """The heap and each of its objects have a header of 16 bytes. Object 0 is free space, header included."""
        at = 16
        while at + 16 <= size:
            self._raw.seek(start + at)
            number, length = struct.unpack("<H6xQ", self._raw.read(16))
            step = 16 + -(-length // 8) * 8 if number else length
            if not 0 < step <= size - at:
                raise ValueError("a heap of strings is broken")
            at += step


@contextmanager
def _opened(file: File, for_strings: bool = False) -> Iterator[Any]:
    h5py = import_extra("h5py", "h5py")
    with (
        file.open() as raw,
        h5py.File(_HeapGuard(raw) if for_strings else file.path or raw, "r", rdcc_nbytes=0) as opened,
    ):
        yield opened


@contextmanager
def _hdf5(file: File, for_strings: bool = False) -> Iterator[Any]:
    """For a brief use."""
    with _waiting_for(file), _opened(file, for_strings) as opened:
        yield opened


class _Dataset(Source):
    """Each task opens the file for itself, so that none stays open, and it can be at a URL."""

    def __init__(self, file: File, name: str, dataset: Any) -> None:
        shape, dtype = dataset.shape, dataset.dtype
        check_numeric(dtype, f"{file}/{name}")
        grid = regular_grid(shape, dataset.chunks) if dataset.chunks else virtual_grid(shape, 4 * dtype.itemsize)
        super().__init__(grid, dtype, f"{file}/{name}")
        self._file, self._name = file, name

    @contextmanager
    def open(self) -> Iterator[ChunkReader]:
        def read(index: Index) -> Array:
            with _waiting_for(self._file):
                return np.asarray(dataset[self.spans(index)], self.stored_dtype)

        with ExitStack() as stack:
            with _waiting_for(self._file):
                dataset = stack.enter_context(_opened(self._file))[self._name]
            yield read


class Hdf5Tree(Tree):
    def __init__(self, file: File) -> None:
        self._file, self.label = file, str(file)

    def __contains__(self, name: str) -> bool:
        with _hdf5(self._file) as opened:
            return (name or "/") in opened

    def attributes(self, name: str) -> Mapping[str, Any]:
        with _hdf5(self._file, for_strings=True) as opened:
            attributes, kinds = opened[name or "/"].attrs, import_extra("h5py", "h5py").h5t
            # No others are needed, and a string whose type is damaged counts as another and crashes the library.
            plain = kinds.STRING, kinds.INTEGER, kinds.FLOAT
            found = {
                key: attributes[key] for key in attributes if attributes.get_id(key).get_type().get_class() in plain
            }
        return {key: value.decode() if isinstance(value, bytes) else value for key, value in found.items()}

    def children(self, name: str) -> list[str] | None:
        with _hdf5(self._file) as opened:
            return sorted(node.keys()) if hasattr(node := opened[name or "/"], "keys") else None

    def source(self, name: str) -> Source:
        with _hdf5(self._file) as opened:
            return _Dataset(self._file, name, opened[name])
