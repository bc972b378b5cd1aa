"""Named arrays with attributes, in a tree such as zarr's or in an .npz file."""

import posixpath
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tensor_engine.cf.packing import plain_attribute
from tensor_engine.errors import FormatError
from tensor_engine.formats.vectors import Member
from tensor_engine.ingest import check_numeric
from tensor_engine.ingest.vectors import Chunked, Vector
from tensor_engine.sources import Source, as_source
from tensor_engine.storage import ZARR_ROOTS, File
from tensor_engine.storage.damage import UnsupportedError, decoding


class Group(ABC):
    """A collection of arrays whose members are named by paths. The group itself is the member ``""``."""

    label: str

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def vector(self, name: str) -> Vector: ...

    def kept_open(self) -> AbstractContextManager[None]:
        """Return a context that may keep the file open, which makes many small reads within it faster."""
        return nullcontext()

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

    def arrays(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self.names]

    def text(self, name: str) -> str:
        text = self.vector(name).whole().item()
        return text.decode() if isinstance(text, bytes) else str(text)

    def zarr_root(self) -> str | None:
        """Return the path of the zarr group in the archive, or None. It may have been zipped along with its folder."""
        roots = [posixpath.dirname(name) for name in self.names if posixpath.basename(name) in ZARR_ROOTS]
        return min(roots, key=len, default=None)


class Tree(Group):
    """A hierarchy of groups and arrays with attributes, in zarr or HDF5."""

    @abstractmethod
    def attributes(self, name: str) -> Mapping[str, Any]: ...

    @abstractmethod
    def guarded(self, name: str) -> AbstractContextManager[Any]:
        """Open a member as a zarr or h5py object for a brief use. Any of its values, even strings, are safe to read."""

    @abstractmethod
    def is_array(self, name: str) -> bool: ...

    @abstractmethod
    def children(self, name: str) -> list[str]:
        """Return the names of the members of a group.

        A store may list fewer than it holds, as over HTTP. Only `in` can tell that a member is absent.
        """

    @abstractmethod
    def length(self, name: str) -> int:
        """Return the length of a 1-D array of any type."""

    @abstractmethod
    def values(self, name: str, span: slice) -> Any:
        """Return a slice of a 1-D array of any type as a NumPy array. Text may come as bytes."""

    def column(self, name: str, span: slice) -> Any:
        """Return a slice of a 1-D array, in NumPy or, for text where that is faster, as Arrow's ``large_binary``."""
        return self.values(name, span)

    def items(self, name: str, span: slice) -> list[Any]:
        """Return a slice of a 1-D array as a list of plain Python values."""
        return list(map(plain_attribute, self.values(name, span).tolist()))

    @abstractmethod
    def source(self, name: str, *, with_attributes: bool = False) -> Source:
        """Return a `Source` that reads the numeric array `name` lazily.

        With `with_attributes`, it carries the array's CF attributes, such as scale_factor, which say how to decode the
        stored numbers.
        """

    def vector(self, name: str) -> Vector:
        self.require(name)
        return Chunked(self.source(name))


class ZarrTree(Tree):
    def __init__(self, store: Any, path: str, label: str) -> None:
        import zarr

        self.label = label
        try:
            with decoding(label):
                self._root: Any = zarr.open(store, path=path, mode="r")
        except UnsupportedError:  # Consolidated metadata describes all members, also those that nobody asks for.
            with decoding(label):
                self._root = zarr.open(store, path=path, mode="r", use_consolidated=False)
        self._nodes = {"": self._root}

    def _node(self, name: str) -> Any:
        if name not in self._nodes:
            with decoding(f"{self.label}/{name}"):
                self._nodes[name] = self._root[name]
        return self._nodes[name]

    def __contains__(self, name: str) -> bool:
        try:
            with decoding(f"{self.label}/{name}"):
                return not name or (hasattr(self._root, "keys") and name in self._root)
        except UnsupportedError:
            return True

    def attributes(self, name: str) -> Mapping[str, Any]:
        return {key: plain_attribute(value) for key, value in self._node(name).attrs.items()}

    def guarded(self, name: str) -> AbstractContextManager[Any]:
        return nullcontext(self._node(name))

    def is_array(self, name: str) -> bool:
        return not hasattr(self._node(name), "keys")

    def children(self, name: str) -> list[str]:
        from tensor_engine.storage.zarr_stores import names_in

        if not hasattr(node := self._node(name), "keys"):
            return []
        if node.metadata.consolidated_metadata is not None:
            return sorted(node.keys())
        # zarr's own listing opens each member, and so fails if it cannot read one of them.
        names = set(names_in(node.store, node.path)) - {*ZARR_ROOTS, ".zattrs", ".zmetadata"}
        return sorted(each for each in names if f"{name}/{each}".lstrip("/") in self)

    def length(self, name: str) -> int:
        return self._node(name).shape[0]

    def values(self, name: str, span: slice) -> Any:
        return self._node(name)[span]

    def source(self, name: str, *, with_attributes: bool = False) -> Source:
        from tensor_engine.sources.zarr_source import ZarrSource

        check_numeric(self._node(name).dtype, f"{self.label}/{name}")
        source = ZarrSource(self._node(name))
        source.label = f"{self.label}/{name}".rstrip("/")
        return source if with_attributes else as_source(source, decode=False)
