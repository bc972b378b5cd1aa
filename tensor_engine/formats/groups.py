"""Named arrays with attributes, in zarr, HDF5 or an .npz file."""

import io
import posixpath
import struct
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.dense import Source, as_source, virtual_grid
from tensor_engine.dense.grid import regular_grid
from tensor_engine.dense.source import ChunkReader
from tensor_engine.errors import FormatError, import_extra
from tensor_engine.formats.entries import check_numeric, decoding
from tensor_engine.formats.vectors import Chunked, Member, Vector
from tensor_engine.storage import File

#: The names of the files that make a folder a zarr array or group.
ZARR_ROOTS = ("zarr.json", ".zgroup", ".zarray")


class Group(ABC):
    """Its members are named by paths, and it is itself the member ``""``."""

    label: str

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def vector(self, name: str) -> Vector: ...

    def require(self, name: str) -> None:
        if name not in self:
            raise FormatError(f"{self.label} has no {name!r}. It is incomplete; copy or write it again.")


class Archive(Group):
    """An .npz file."""

    def __init__(self, file: File) -> None:
        self.file, self.label = file, str(file)
        with file.open() as raw, decoding(file), zipfile.ZipFile(raw) as archive:
            self.names = archive.namelist()

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self.names

    def vector(self, name: str) -> Member:
        self.require(name)
        return Member(self.file, f"{name}.npy")

    def text(self, name: str) -> str:
        text = self.vector(name).whole().item()
        return text.decode() if isinstance(text, bytes) else str(text)

    def zarr_root(self) -> str | None:
        """Where the zarr group is, if the archive holds one. It may have been zipped along with its folder."""
        roots = [posixpath.dirname(name) for name in self.names if posixpath.basename(name) in ZARR_ROOTS]
        return min(roots, key=len, default=None)


class Tree(Group):
    @abstractmethod
    def attributes(self, name: str) -> Mapping[str, Any]: ...

    @abstractmethod
    def children(self, name: str) -> list[str] | None:
        """None for an array."""

    @abstractmethod
    def source(self, name: str) -> Source:
        """An array of numbers, as they are stored."""

    def vector(self, name: str) -> Vector:
        self.require(name)
        return Chunked(self.source(name))


class ZarrTree(Tree):
    def __init__(self, store: Any, path: str, label: str) -> None:
        import zarr

        self.label = label
        with decoding(label):
            self._root: Any = zarr.open(store, path=path, mode="r")

    def _node(self, name: str) -> Any:
        return self._root[name] if name else self._root

    def __contains__(self, name: str) -> bool:
        return not name or (hasattr(self._root, "keys") and name in self._root)

    def attributes(self, name: str) -> Mapping[str, Any]:
        return dict(self._node(name).attrs)

    def children(self, name: str) -> list[str] | None:
        return sorted(node.keys()) if hasattr(node := self._node(name), "keys") else None

    def source(self, name: str) -> Source:
        check_numeric(self._node(name).dtype, f"{self.label}/{name}")
        source = as_source(self._node(name), decode=False)
        source.label = f"{self.label}/{name}".rstrip("/")
        return source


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
def _hdf5(file: File, for_strings: bool = False) -> Iterator[Any]:
    h5py = import_extra("h5py", "h5py")
    with (
        file.open() as raw,
        h5py.File(_HeapGuard(raw) if for_strings else file.path or raw, "r", rdcc_nbytes=0) as opened,
    ):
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
        with _hdf5(self._file) as opened:
            dataset = opened[self._name]
            yield lambda index: np.asarray(dataset[self.spans(index)], self.stored_dtype)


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
