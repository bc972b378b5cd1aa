"""An HDF5 file as a tree of arrays."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, BinaryIO

from tensor_engine.cf.packing import cf_attributes, plain_attribute
from tensor_engine.errors import import_extra
from tensor_engine.formats import hdf5_strings, hdf5_vectors
from tensor_engine.formats.groups import Tree
from tensor_engine.ingest import check_numeric
from tensor_engine.ingest.vectors import Vector
from tensor_engine.sources import Source, hdf5_files
from tensor_engine.sources.chunks import VIRTUAL_CHUNK_BYTES
from tensor_engine.sources.hdf5_source import Hdf5Source
from tensor_engine.storage import File

_MANY_STRINGS = 1000  # Fewer are not worth loading a compiled loop for.


class _HeapGuard(io.RawIOBase):
    """A wrapper of an HDF5 file's stream that raises ValueError when a damaged *heap*, a block of strings, is read.

    With 16 bytes of a heap zeroed, HDF5 2.0 loops forever on reading an attribute, and has no setting that stops it.
    """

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
        """Raise ValueError if the HDF5 heap (a block of strings) of `size` bytes at the offset `start` is damaged.

        It is damaged if it is cut short, or if an object in it runs past its end or takes no room at all. The heap and
        each object have a header of 16 bytes. Object 0 is free space, and its size includes its header.
        """
        at = 16
        while at + 16 <= size:
            self._raw.seek(start + at)
            window = self._raw.read(min(size - at, 2**16))
            if len(window) < 16:
                raise ValueError("a heap of strings is cut short")
            words, place = memoryview(window[: len(window) // 8 * 8]).cast("Q").tolist(), 0
            last = len(words) - 2
            while place <= last:
                step = 2 + (words[place + 1] + 7) // 8 if words[place] & 0xFFFF else words[place + 1] // 8
                if not step:
                    raise ValueError("a heap of strings is broken")
                place += step
            if (at := at + 8 * place) > size:
                raise ValueError("a heap of strings is broken")


class Hdf5Tree(Tree):
    """The groups and arrays of an HDF5 file. No file stays open between calls, except within `kept_open`."""

    def __init__(self, file: File) -> None:
        self.file, self.label = file, str(file)
        self._places: dict[str, tuple[File, str] | None] = {}
        self._attributes: dict[str, Mapping[str, Any]] = {}
        self._root: Any = None
        #: This gives the members of the file as opened through `_HeapGuard`, for reading strings.
        self._kept: Callable[[str], Any] | None = None

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Keep a local file open within the context, because the library can then open it again cheaply."""
        if not self.file.path:
            yield
            return
        h5py = import_extra("h5py", "h5py")
        with hdf5_files.opened(self.file) as root, self.file.open() as raw, h5py.File(_HeapGuard(raw), "r") as kept:
            try:
                # Calls for one member come in a row. Only one stays open, as each may hold a cache of chunks.
                self._root, self._kept = root, lru_cache(1)(kept.__getitem__)
                yield
            finally:
                self._root = self._kept = None

    def __contains__(self, name: str) -> bool:
        if name not in self._places:
            self._places[name] = hdf5_files.resolve(self.file, name, self._root)
        return self._places[name] is not None

    def place(self, name: str) -> tuple[File, str]:
        """Return the file that holds a member, and the member's path in it. A link may lead to another file."""
        self.require(name)
        place = self._places[name]
        assert place
        return place

    @contextmanager
    def node(self, name: str) -> Iterator[Any]:
        """Open a member as an h5py object for a brief use. To read strings, use `guarded` instead."""
        file, path = self.place(name)
        if self._root is not None and file == self.file:
            yield self._root[path]
            return
        with hdf5_files.waiting_for(file), hdf5_files.opened(file) as root:
            yield root[path]

    @contextmanager
    def guarded(self, name: str) -> Iterator[Any]:
        """Open a member as an h5py object for a ``with`` statement, in a way that is safe for reading strings.

        Damaged string storage then raises an error, where the HDF5 library alone could loop forever.
        """
        file, path = self.place(name)
        if self._kept is not None and file == self.file:
            yield self._kept(path)
            return
        h5py = import_extra("h5py", "h5py")
        with hdf5_files.waiting_for(file), file.open() as raw, h5py.File(_HeapGuard(raw), "r") as root:
            yield root[path]

    def attributes(self, name: str) -> Mapping[str, Any]:
        if name not in self._attributes:
            self._attributes[name] = self._read_attributes(name)
        return self._attributes[name]

    def _read_attributes(self, name: str) -> Mapping[str, Any]:
        with self.guarded(name) as node:
            attributes, kinds = node.attrs, import_extra("h5py", "h5py").h5t
            # No other types are needed. A string whose type is damaged looks like one of them, and crashes the library.
            plain = kinds.STRING, kinds.INTEGER, kinds.FLOAT, kinds.ENUM
            return {
                key: plain_attribute(attributes[key])
                for key in attributes
                if attributes.get_id(key).get_type().get_class() in plain
            }

    def is_array(self, name: str) -> bool:
        with (self.node if self._kept is None else self.guarded)(name) as node:
            return not hasattr(node, "keys")

    def children(self, name: str) -> list[str]:
        with self.node(name) as node:
            return sorted(node.keys()) if hasattr(node, "keys") else []

    def length(self, name: str) -> int:
        with (self.node if self._kept is None else self.guarded)(name) as node:
            return len(node)

    def values(self, name: str, span: slice) -> Any:
        with self.guarded(name) as node:
            return node[span]

    def column(self, name: str, span: slice) -> Any:
        with self.guarded(name) as node:
            rows = range(len(node))[span] if node.ndim else range(0)
            start = hdf5_strings.references_start(node) if len(rows) >= _MANY_STRINGS else None
            if start is None:
                return node[span]
        with self.place(name)[0].open() as raw:
            strings = hdf5_strings.read_strings(raw, start, rows)
        return self.values(name, span) if strings is None else strings

    def source(self, name: str, *, with_attributes: bool = False) -> Source:
        attributes = cf_attributes(self.attributes(name)) if with_attributes else None
        with self.node(name) as dataset:
            check_numeric(dataset.dtype, f"{self.label}/{name}")
            # Several vectors are read side by side, so each takes less than a source's usual chunk.
            return Hdf5Source(
                dataset,
                self.place(name)[0],
                attributes,
                chunk_bytes=VIRTUAL_CHUNK_BYTES // 4,
                is_scanned=not with_attributes,
            )

    def vector(self, name: str) -> Vector:
        with self.node(name) as dataset:
            check_numeric(dataset.dtype, f"{self.label}/{name}")
            return hdf5_vectors.raw_vector(dataset, self.place(name)[0]) or super().vector(name)
