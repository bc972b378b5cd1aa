"""zarr arrays as sources.

Indexing a `zarr.Array` costs several copies and a trip through an event loop, and reads a shard's index
anew for each chunk. So chunks in the common codecs are fetched and decoded here, and only the rest by zarr.
"""

import base64
import itertools
import math
import operator
import os
import posixpath
import re
import socket
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from tensor_engine.cf.packing import STORAGE_FILL, bounds_units, cf_attributes, may_be_bounds
from tensor_engine.errors import CorruptionError
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import MinMemory, NotFingerprintable
from tensor_engine.sources.buffers import LARGE, Buffer
from tensor_engine.sources.chunks import regular_grid
from tensor_engine.sources.foreign import is_instance, metadata_file
from tensor_engine.sources.source import ChunkReader, Index, Source, StoredFile, dimension_names, require_present
from tensor_engine.storage import LocalStorage, checksum, open_storage

_ABSENT = 2**64 - 1  # A shard's index has this offset for a chunk that was never written.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_FEW_CHUNKS = 10_000  # Up to this many chunks are tried one by one, without a listing.
_INDEX_BYTES = 2**18  # A reader keeps this many bytes of shard indexes, beside the latest index.


def _declared_size(codec: Any, data: Any) -> int | None:
    """Return the decoded size that the header of Blosc or zstd data gives, or None if it gives none.

    The size must be checked, because a codec would silently fill only part of a buffer that is too large.
    """
    head = bytes(data[:18])
    if isinstance(codec, numcodecs.Blosc):
        return int.from_bytes(head[4:8], "little")
    if isinstance(codec, numcodecs.Zstd) and head[:4] == _ZSTD_MAGIC and len(head) == 18 and head[4] >> 6 >= 2:
        # The flags are followed by a window size unless the frame is one segment, a dictionary's number, and the size.
        start = 5 + (not head[4] & 32) + (0, 1, 2, 4)[head[4] & 3]
        return int.from_bytes(head[start : start + 2 ** (head[4] >> 6)], "little")
    return None


@dataclass
class _Reader:
    """The shard indexes and buffers that one thread keeps from one chunk to the next."""

    indexes: OrderedDict[str, Array | None] = field(default_factory=OrderedDict)
    stored: Buffer = field(default_factory=Buffer)
    decoded: Buffer = field(default_factory=Buffer)


@dataclass(frozen=True)
class _Coding:
    """The steps that decode the stored bytes of a chunk into an array."""

    codecs: tuple[Any, ...]  # Each is a numcodecs codec or "crc32c", in the order of decoding.
    dtype: np.dtype[Any]
    order: Index  # These are the array's axes, in the order in which they lie in the bytes.

    def decode(self, data: Any, shape: Index, room: Buffer | None = None) -> Array:
        nbytes = math.prod(shape) * self.dtype.itemsize
        for position, codec in enumerate(self.codecs, 1):
            if isinstance(codec, str):
                data, expected = bytes(data[:-4]), bytes(data[-4:])
                if checksum(data).to_bytes(4, "little") != expected:
                    raise ValueError("its checksum does not match")
            elif isinstance(codec, numcodecs.Blosc) and int.from_bytes(data[12:16], "little") > len(data):
                raise ValueError("it is cut short")  # Blosc would read beyond the end.
            elif room and position == len(self.codecs) and nbytes >= LARGE and _declared_size(codec, data) == nbytes:
                data = codec.decode(data, room.take(nbytes))
            else:
                data = codec.decode(data)
        flat = (
            data.reshape(-1, order="A").view(self.dtype)
            if isinstance(data, np.ndarray)
            else np.frombuffer(data, self.dtype)
        )
        return flat.reshape([shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


def _coding(codecs: Any, dtype: np.dtype[Any], ndim: int) -> _Coding | None:
    """Return an object that decodes chunks stored with these zarr 3 codecs, or None if only zarr can decode them.

    `codecs` are dictionaries as in zarr.json. Those handled here are transpose, bytes, blosc, zstd, gzip and crc32c.
    """
    known = {
        "blosc": numcodecs.Blosc(),
        "zstd": numcodecs.Zstd(),
        "gzip": numcodecs.GZip(),
        "crc32c": "crc32c",
    }
    steps: list[Any] = []
    order = tuple(range(ndim))
    for codec in codecs:
        name, settings = codec["name"], codec.get("configuration") or {}
        if name == "transpose":
            order = tuple(order[axis] for axis in settings["order"])
        elif name == "bytes":
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        elif name in known:
            steps.insert(0, known[name])
        else:
            return None
    return _Coding(tuple(steps), dtype, order)


def _inherited_units(array: Any) -> dict[str, Any]:
    """Return the time units that an array inherits if it holds the bounds of a coordinate.

    That coordinate is looked up by the name of the array's first axis.
    """
    dims, (folder, name) = list(zarr_dims(array)), posixpath.split(array.path)
    if not (may_be_bounds(array.shape) and len(dims) == 2 and dims[0]) or "units" in array.attrs:
        return {}
    with suppress(OSError, KeyError, ValueError):
        store = array.store
        if not name and isinstance(store, LocalStore):  # The array was opened by its own path.
            store, name = LocalStore(store.root.parent, read_only=True), store.root.name
        if name:
            return bounds_units(name, [zarr.open_array(store, path=posixpath.join(folder, dims[0]), mode="r").attrs])
    return {}


def _attributes(array: Any) -> dict[str, Any]:
    """Return the CF attributes of a zarr array, with the fill value taken from where xarray keeps it."""
    attributes = _inherited_units(array) | cf_attributes(array.attrs)
    if isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
        attributes["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0] if len(fill) == 12 else float(fill)
    if array.metadata.zarr_format == 2 and array.metadata.fill_value is not None:
        # Every zarr 2 array has a fill value, by default zero. It marks missing cells for certain only if xarray wrote
        # the array and the value is not zero.
        if "_ARRAY_DIMENSIONS" in array.attrs and "_FillValue" not in attributes and array.fill_value:
            attributes["_FillValue"] = array.fill_value
        elif "_FillValue" not in attributes or array.fill_value:
            attributes[STORAGE_FILL] = array.fill_value
    return attributes


def zarr_dims(array: Any) -> Iterable[Any]:
    """Return the names of a zarr array's dimensions, from where zarr 3 or xarray keeps them, or () if it has none."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return names if isinstance(names, list | tuple) and len(names) == array.ndim else ()


def _lists_everything(store: Any) -> bool:
    """Return whether a store is of a kind whose listing is known to be complete.

    A listing can be empty or partial while every read works, as it is over HTTP.
    """
    if type(store) is ObjectStore:
        return is_instance(store.store, "obstore.store", "S3Store", "GCSStore", "AzureStore", "MemoryStore")
    if type(store) is FsspecStore:
        return bool({"s3", "gs", "abfs", "memory"} & set(np.ravel(store.fs.protocol)))
    return type(store) in (MemoryStore, ZipStore)


def _walk(folder: str, depth: int) -> Iterator[str]:
    """Yield the relative names of the files at most `depth` folders down, following symbolic links."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield entry.name
            elif depth:
                yield from (f"{entry.name}/{name}" for name in _walk(entry.path, depth - 1))


class ZarrSource(Source):
    def __init__(self, array: Any) -> None:
        self._array, self._chunks = array, tuple(array.chunks)
        self._storage = open_storage(array.store_path, to_read=True)
        self._coding: _Coding | None = None
        self._index_coding: _Coding | None = None
        self._per_shard: Index = ()
        self._seen_by: tuple[str, int] | None = None
        if array.dtype.kind in "biufcmM" and array.ndim:
            self._choose_coding(array)
        dtype = self._coding.dtype if self._coding else array.dtype
        super().__init__(regular_grid(array.shape, self._chunks), dtype, self._storage.describe(), _attributes(array))
        self.dims = dimension_names(zarr_dims(array))

    def _choose_coding(self, array: Any) -> None:
        metadata, axes = array.metadata, tuple(range(array.ndim))
        if metadata.zarr_format == 2:
            steps = [step for step in (*(metadata.filters or ()), metadata.compressor) if step is not None]
            self._coding = _Coding(tuple(steps[::-1]), array.dtype, axes[::-1] if metadata.order == "F" else axes)
            return
        codecs = [codec.to_dict() for codec in metadata.codecs]
        if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
            sharding = codecs[0]["configuration"]
            names = [codec["name"] for codec in sharding["index_codecs"]]
            if names not in (["bytes"], ["bytes", "crc32c"]):
                return
            self._per_shard = tuple(shard // chunk for shard, chunk in zip(array.shards, self._chunks, strict=True))
            self._index_coding = _coding(sharding["index_codecs"], np.dtype(np.uint64), array.ndim + 1)
            self._index_bytes = 16 * math.prod(self._per_shard) + 4 * (len(names) - 1)
            self._index_at_end = sharding["index_location"] == "end"
            codecs = sharding["codecs"]
        self._coding = _coding(codecs, array.dtype, array.ndim)

    @property
    def need(self) -> MinMemory:
        # A chunk is stored whole, even if the array is smaller.
        nbytes = math.prod(self._chunks) * self.stored_dtype.itemsize
        copies = min(3, 1 + len(self._coding.codecs)) if self._coding else 3
        return MinMemory(nbytes * copies + 32 * math.prod(self._per_shard or (0,)), f"a chunk of {self.label}")

    def identity(self) -> None:
        raise NotFingerprintable(f"the zarr array {self.label}, whose chunks may have changed unseen")

    def files(self) -> Iterable[StoredFile]:
        return [metadata_file(self._array)]

    def stored_indices(self) -> Iterator[Index]:
        is_local = isinstance(self._storage, LocalStorage)
        if math.prod(chunking.count for chunking in self.grid) > _FEW_CHUNKS and (
            is_local or _lists_everything(self._array.store)
        ):
            with suppress(OSError):  # Reading may be allowed where listing is not.
                yield from self._listed(
                    _walk(self._storage.describe(), self.ndim) if is_local else self._storage.walk("")
                )
                return
        yield from self.indices()

    def _listed(self, names: Iterable[str]) -> Iterator[Index]:
        """Yield the indices of the chunks that are stored in the files `names`, a listing of the array's folder.

        If some chunk files were never written, the index of one chunk in one of them is yielded last. It stands for all
        the unwritten chunks, which hold only the fill value.
        """
        per_file = [size // chunk for size, chunk in zip(self._array.shards or self._chunks, self._chunks, strict=True)]
        files = KeySpace(-(-chunking.count // count) for chunking, count in zip(self.grid, per_file, strict=True))
        present = set()
        for name in names:
            file = tuple(map(int, re.findall(r"\d+", name)))
            inside = len(file) == self.ndim and all(map(operator.lt, file, files.shape))
            if inside and self._array.metadata.encode_chunk_key(file) == name:
                present.add(files.offset(file))
                axes = zip(file, per_file, self.grid, strict=True)
                yield from itertools.product(*(range(i * n, min(i * n + n, chunking.count)) for i, n, chunking in axes))
        if (absent := next(number for number in itertools.count() if number not in present)) < files.cells:
            yield tuple(map(operator.mul, files.point(absent), per_file))

    def open(self) -> AbstractContextManager[ChunkReader]:
        if self._coding is None:
            self._require_visible()
            return nullcontext(lambda index: np.asarray(self._array[self.spans(index)], self.stored_dtype))
        return nullcontext(partial(self._read, _Reader()))

    def _read(self, reader: _Reader, index: Index) -> Array:
        assert self._coding
        file, inner = index, ()
        if self._per_shard:
            file, inner = zip(*map(divmod, index, self._per_shard), strict=True)
        name = self._array.metadata.encode_chunk_key(file)
        data = self._from_shard(reader, name, inner) if inner else self._fetch(name, room=reader.stored)
        if data is None:
            fill = self._array.fill_value
            return np.broadcast_to(np.array(0 if fill is None else fill).astype(self.stored_dtype), self._chunks)
        return self._decode(name, self._coding, data, self._chunks, reader.decoded)

    def _from_shard(self, reader: _Reader, name: str, inner: Index) -> Any:
        assert self._index_coding
        indexes = reader.indexes
        if name not in indexes:
            data = self._fetch(name, *((-self._index_bytes,) if self._index_at_end else (0, self._index_bytes)))
            while len(indexes) * (self._index_bytes + 200) > _INDEX_BYTES:
                indexes.popitem(last=False)
            indexes[name] = (
                None if data is None else self._decode(name, self._index_coding, data, (*self._per_shard, 2))
            )
        if (shard_index := indexes[name]) is None or shard_index[inner][0] == _ABSENT:
            return None
        return self._load(name, reader.stored, *shard_index[inner].tolist())

    def _load(self, name: str, room: Buffer | None, start: int = 0, length: int | None = None) -> Any:
        if room is None or self.chunk_bytes < LARGE or not isinstance(self._storage, LocalStorage):
            return self._storage.read(name, start, length)
        with open(self._storage.describe(name), "rb") as file:
            rest = os.fstat(file.fileno()).st_size - start
            if (length := rest if length is None else min(length, rest)) < LARGE:
                return self._storage.read(name, start, max(0, length))
            file.seek(start)
            data = memoryview(room.take(length))  # type: ignore[arg-type]
            return data[: file.readinto(data)]

    def _fetch(self, name: str, *where: int, room: Buffer | None = None) -> Any:
        try:
            return self._load(name, room, *where)
        except FileNotFoundError:
            self._require_visible()
            return None

    def _require_visible(self) -> None:
        """Raise if this process cannot see the array at all, as its chunks would then be read as fill values."""
        if self._seen_by != (here := (socket.gethostname(), os.getpid())):
            require_present(self.files())
            self._seen_by = here

    def _decode(self, name: str, coding: _Coding, data: Any, shape: Index, room: Buffer | None = None) -> Array:
        try:
            return coding.decode(data, shape, room)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has exception classes of its own.
            raise CorruptionError(
                f"Cannot decode the chunk {self._storage.describe(name)}: {error}. Restore or rewrite it."
            ) from error
