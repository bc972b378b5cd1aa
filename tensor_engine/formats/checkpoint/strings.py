"""String tensors: a varint length for each cell, a checksum of the lengths, then the bytes end to end."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from tensor_engine.formats.checkpoint.wire import Malformed, Mismatch, WireReader, masked_crc, varint
from tensor_engine.model import Array


class Strings(np.ndarray):
    """A checkpoint's tensor of strings, as a NumPy array of ``bytes`` objects.

    It has a `materialize` method, so that callers can treat it like the `DenseTensor` that holds a tensor of numbers.
    """

    def materialize(self) -> Array:
        return np.array(self)


def _length_bytes(lengths: Sequence[int]) -> bytes:
    """Encode the lengths of a tensor's strings as TensorFlow does for its checksums, in 4 bytes each if they fit."""
    return b"".join(length.to_bytes(4 if length < 2**32 else 8, "little") for length in lengths)


def encode_strings(cells: Sequence[bytes]) -> tuple[bytes, int]:
    """Encode the cells of a string tensor, and return the bytes and their checksum."""
    lengths = list(map(len, cells))
    rest = struct.pack("<I", masked_crc([_length_bytes(lengths)])) + b"".join(cells)
    return b"".join(map(varint, lengths)) + rest, masked_crc([_length_bytes(lengths), rest])


def decode_strings(data: bytes, shape: tuple[int, ...], crc: int) -> Array:
    reader = WireReader(data)
    lengths = [reader.varint() for _ in range(math.prod(shape))]
    if sum(lengths) + 4 != reader.left:
        raise Malformed("the lengths of its strings do not add up to its size")
    if masked_crc([_length_bytes(lengths), data[reader.position :]]) != crc:
        raise Mismatch("its checksum does not match")
    reader.take(4)
    return np.array([reader.take(length) for length in lengths], object).reshape(shape)
