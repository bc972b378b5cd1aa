"""Writes a TensorFlow checkpoint."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.errors import TensorEngineError
from tensor_engine.formats.checkpoint.index_file import encode_index
from tensor_engine.formats.checkpoint.messages import STRING, Entry, Header, dtype_code
from tensor_engine.formats.checkpoint.reading import index_file, read_index, shard_file
from tensor_engine.formats.checkpoint.strings import encode_strings
from tensor_engine.formats.checkpoint.wire import masked_crc
from tensor_engine.model import Array
from tensor_engine.runtime import Engine
from tensor_engine.sources import Source
from tensor_engine.sources.flat import raw_bytes
from tensor_engine.storage import File, whole_file


def _code(name: Any, tensor: Source | Array) -> int:
    """Check a tensor's name and type, and return TensorFlow's code for the type."""
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be a string; got {name!r}.")
    if not name or name.startswith("\0"):
        raise ValueError(f"The name {name!r} is reserved by the format. Start a name with any character but NUL.")
    if isinstance(tensor, np.ndarray):
        if not all(isinstance(cell, bytes | str) for cell in tensor.flat):
            raise TypeError(f"{name!r} holds Python objects other than bytes and str. Convert it to numbers.")
        return STRING
    if (code := dtype_code(tensor.dtype)) is None:
        raise TypeError(f"{name!r} is {tensor.dtype}, for which TensorFlow has no type. Convert it first.")
    return code


def _write_through(stream: BinaryIO, buffers: Iterator[Array]) -> Iterator[Array]:
    """Write each buffer to `stream`, and then yield it."""
    for buffer in buffers:
        stream.write(buffer.data)
        yield buffer
        del buffer


def _write_tensor(stream: BinaryIO, tensor: Source | Array, engine: Engine) -> int:
    """Write a tensor's bytes to a shard, and return their checksum."""
    if isinstance(tensor, Source):
        return masked_crc(_write_through(stream, raw_bytes(tensor, tensor.dtype.newbyteorder("<"), engine)))
    data, crc = encode_strings([cell.encode() if isinstance(cell, str) else bytes(cell) for cell in tensor.flat])
    stream.write(data)
    return crc


def _old_shards(prefix: File, shards: int) -> list[File]:
    """Return the data files of an existing checkpoint at `prefix` that a new one of `shards` files leaves behind.

    The list is empty if the old one has as many files, because the new files then take their names.
    """
    try:
        old = read_index(index_file(prefix))[0].shards
    except (FileNotFoundError, TensorEngineError):
        return []
    return [shard_file(prefix, shard, old) for shard in range(old if old != shards and old < 10**5 else 0)]


def write(prefix: File, tensors: Mapping[str, Source | Array], shards: int, engine: Engine) -> None:
    """Write tensors as a TensorFlow checkpoint with `shards` data files, replacing any checkpoint at `prefix`.

    Each tensor goes to the file that is smallest so far. A NumPy array among the `tensors` holds strings, and a
    `Source` holds numbers.
    """
    codes = {name: _code(name, tensor) for name, tensor in tensors.items()}
    keys = {name: name.encode(errors="surrogateescape") for name in tensors}
    stale = _old_shards(prefix, shards)
    values = {b"": Header(shards).encode()}
    with ExitStack() as stack:  # Files are published in reverse order, so the index comes last.
        index = stack.enter_context(whole_file(index_file(prefix), overwrite=True))
        streams = [
            stack.enter_context(whole_file(shard_file(prefix, i, shards), overwrite=True)) for i in range(shards)
        ]
        sizes = [0] * shards
        for name, tensor in tensors.items():
            shard = sizes.index(offset := min(sizes))
            crc = _write_tensor(streams[shard], tensor, engine)
            sizes[shard] = streams[shard].tell()
            values[keys[name]] = Entry(codes[name], tensor.shape, shard, offset, sizes[shard] - offset, crc).encode()
        index.write(encode_index(values.items()))
        # A full disk must be noticed while the old checkpoint is still whole.
        for stream in (index, *streams) if prefix.path else ():
            stream.flush()
            os.fsync(stream.fileno())
        if not stale:
            index_file(prefix).delete()  # An old index must never describe new shards.
    for file in stale:
        file.delete()
