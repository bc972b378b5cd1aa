"""Reads a TensorFlow checkpoint."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.errors import ConflictError, CorruptionError, FormatError
from tensor_engine.formats.checkpoint.index_file import check_footer, decode_index
from tensor_engine.formats.checkpoint.messages import STRING, Entry, Header, numeric_dtype, slice_key
from tensor_engine.formats.checkpoint.sources import SlicedSource, UnreadableSource, chunks_of, verify
from tensor_engine.formats.checkpoint.strings import Strings, decode_strings
from tensor_engine.formats.checkpoint.wire import Malformed, Mismatch
from tensor_engine.model import Array
from tensor_engine.sources import DenseTensor, Source
from tensor_engine.sources.flat import BYTE, FlatFile
from tensor_engine.storage import File

_OPAQUE = np.dtype("V1")


def index_file(prefix: File) -> File:
    return File(f"{prefix.location}.index", prefix.options)


def shard_file(prefix: File, shard: int, shards: int) -> File:
    return File(f"{prefix.location}.data-{shard:05}-of-{shards:05}", prefix.options)


@contextmanager
def _naming_errors(subject: object) -> Iterator[None]:
    """Turn a `Malformed` error into a FormatError or CorruptionError that names `subject`."""
    try:
        yield
    except Malformed as error:
        kind = CorruptionError if isinstance(error, Mismatch) else FormatError
        raise kind(f"Cannot read {subject}: {error}. Restore or copy the checkpoint again.") from None


def read_index(file: File) -> tuple[Header, dict[bytes, Entry]]:
    size = FlatFile(file).size
    with _naming_errors(file), file.open() as stream:
        stream.seek(max(0, size - 64))
        check_footer(stream.read())
        stream.seek(0)
        values = dict(decode_index(stream.read()))
        if b"" not in values:
            raise Malformed("it has no header")
        return Header.decode(values.pop(b"")), {key: Entry.decode(value) for key, value in values.items()}


def _file_version(file: File) -> tuple[int, int] | None:
    """Return a local file's inode and modification time, which show if it is replaced, or None for any other."""
    with suppress(OSError):
        if file.path:
            status = os.stat(file.path)
            return status.st_ino, status.st_mtime_ns
    return None


class Checkpoint(Mapping[str, DenseTensor]):
    """The tensors of a checkpoint by name. A shard is opened when one of its tensors is asked for."""

    def __init__(self, prefix: File) -> None:
        if prefix.location.endswith(".index") and not index_file(prefix).is_file():
            prefix = File(prefix.location.removesuffix(".index"), prefix.options)
        self._prefix = prefix
        self._version = _file_version(index_file(prefix))
        self._header, self._entries = read_index(index_file(prefix))
        self._keys = {key.decode(errors="surrogateescape"): key for key in self._entries if not key.startswith(b"\0")}
        self._shards: dict[int, FlatFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._prefix,)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __repr__(self) -> str:
        return f"<Checkpoint tensors={len(self)}, from {self._prefix}>"

    def __getitem__(self, name: str) -> Any:
        key, label = self._keys[name], f"{name!r} in {self._prefix}"
        entry = self._entries[key]
        with _naming_errors(label):
            if math.prod(filter(None, entry.shape)) >= 2**59:
                raise Malformed(f"its shape is {entry.shape}")
            dtype = numeric_dtype(entry.dtype)
            try:
                if entry.dtype == STRING:
                    return self._strings(key, entry).view(Strings)
                if dtype is not None:
                    return DenseTensor(self._numbers(key, entry, dtype, label))
                error: Exception = FormatError(
                    f"{label} has TensorFlow's type {entry.dtype}, which holds neither numbers nor strings. "
                    "Read it with TensorFlow."
                )
            except FileNotFoundError as missing:
                error = CorruptionError(f"{missing.filename} is missing. Put it beside the index to read {name!r}.")
        return DenseTensor(UnreadableSource(entry.shape, _OPAQUE if dtype is None else dtype, label, error))

    def _shard(self, entry: Entry) -> FlatFile:
        if entry.shard >= self._header.shards:
            raise Malformed(f"it lies in shard {entry.shard} of only {self._header.shards}")
        if entry.shard not in self._shards:
            if _file_version(index_file(self._prefix)) != self._version:
                raise ConflictError(f"{self._prefix} has been replaced since it was opened. Read it again.")
            self._shards[entry.shard] = FlatFile(shard_file(self._prefix, entry.shard, self._header.shards))
        shard = self._shards[entry.shard]
        if entry.offset + entry.size > shard.size:
            raise Malformed(
                f"{shard.file} is cut short, with {shard.size} bytes of {entry.offset + entry.size} or more"
            )
        return shard

    def _slices(self, key: bytes, entry: Entry) -> tuple[list[Entry], Array]:
        """Return the index entries of the slices in which the variable `key` was saved, and where each slice starts.

        Raise Malformed unless the slices cover each cell exactly once.
        """
        stored_slices, corners = [], []
        for extents in entry.slices:
            stored_slice = self._entries.get(slice_key(key, extents)) if len(extents) == len(entry.shape) else None
            if stored_slice is None or stored_slice.slices or stored_slice.dtype != entry.dtype:
                raise Malformed("one of its slices is missing from the index")
            spans = [(start, size if n is None else n) for (start, n), size in zip(extents, entry.shape, strict=True)]
            outside = any(start + n > size for (start, n), size in zip(spans, entry.shape, strict=True))
            if outside or stored_slice.shape != tuple(n for _, n in spans):
                raise Malformed(f"a slice of shape {stored_slice.shape} does not fit its place")
            stored_slices.append(stored_slice)
            corners.append([start for start, _ in spans])
        starts = np.array(corners, np.int64)
        stops = starts + np.array([stored_slice.shape for stored_slice in stored_slices], np.int64)
        for i in range(1, len(stored_slices)):
            if (np.maximum(starts[:i], starts[i]) < np.minimum(stops[:i], stops[i])).all(axis=1).any():
                raise Malformed("its slices overlap")
        if sum(math.prod(stored_slice.shape) for stored_slice in stored_slices) != math.prod(entry.shape):
            raise Malformed("its slices do not cover it")
        return stored_slices, starts

    def _numbers(self, key: bytes, entry: Entry, dtype: np.dtype[Any], label: str) -> Source:
        if entry.slices:
            stored_slices, corners = self._slices(key, entry)
            return SlicedSource(
                entry.shape, label, [self._numbers(key, each, dtype, label) for each in stored_slices], corners
            )
        if entry.size != math.prod(entry.shape) * dtype.itemsize:
            raise Malformed(f"it has {entry.size} bytes for {dtype} of shape {entry.shape}")
        shard = self._shard(entry)
        source = shard.source(entry.offset, entry.shape, dtype.newbyteorder(">" if self._header.big_endian else "<"))
        source.label = label
        source.verifier = partial(verify, shard.source(entry.offset, (entry.size,), BYTE), entry.crc, label)
        return source

    def _strings(self, key: bytes, entry: Entry) -> Array:
        if not entry.slices:
            raw = self._shard(entry).source(entry.offset, (entry.size,), BYTE)
            return decode_strings(b"".join(chunk.tobytes() for chunk in chunks_of(raw)), entry.shape, entry.crc)
        stored_slices, corners = self._slices(key, entry)
        arrays = [self._strings(key, stored_slice) for stored_slice in stored_slices]
        whole = np.empty(entry.shape, object)
        for array, corner in zip(arrays, corners, strict=True):
            place: Any = (*map(slice, corner, corner + array.shape), ...)
            whole[place] = array
        return whole
