"""The keys and values of the index. The values are protocol buffers: a header, then an entry per tensor."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from tensor_engine.formats.checkpoint.wire import Malformed, WireReader, varint

STRING = 7
_NUMBERS = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64"},
    **{10: "bool", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"},
}
_ML_NUMBERS = {
    **{14: "bfloat16", 24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz"},
    **{28: "float8_e5m2fnuz", 29: "int4", 30: "uint4", 31: "int2", 32: "uint2", 33: "float4_e2m1fn"},
}
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
_CODES = {name: code for code, name in (_NUMBERS | _ML_NUMBERS).items()}
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_VERSION = 1
_MAX_AXES = 64  # NumPy's limit

#: A slice has a start and a length on each axis. A length of None stands for the whole axis.
Extents: TypeAlias = tuple[tuple[int, int | None], ...]


def numeric_dtype(code: int) -> np.dtype[Any] | None:
    if code in _ML_NUMBERS:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, _ML_NUMBERS[code]))
    name = _NUMBERS.get(code) or _QUANTIZED.get(code)
    return np.dtype(name) if name else None


def dtype_code(dtype: np.dtype[Any]) -> int | None:
    return _CODES.get(dtype.name)


class _Message:
    """The fields of a protocol buffer. Those that nobody asks for are ignored."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._nested: defaultdict[int, list[bytes]] = defaultdict(list)
        reader = WireReader(data)
        while reader.left:
            field, kind = divmod(reader.varint(), 8)
            if kind == _BYTES:
                self._nested[field].append(reader.take(reader.varint()))
            elif kind == _VARINT:
                self._numbers[field] = reader.varint()
            elif kind in (_FIXED32, _FIXED64):
                self._numbers[field] = int.from_bytes(reader.take(4 if kind == _FIXED32 else 8), "little")
            else:
                raise Malformed(f"a field has the unknown encoding {kind}")

    def optional(self, field: int) -> int | None:
        return self[field] if field in self._numbers else None

    def __getitem__(self, field: int) -> int:
        if (number := self._numbers.get(field, 0)) >= 2**63:
            raise Malformed("a size, an offset or a code is negative")
        return number

    def all(self, field: int) -> list["_Message"]:
        return [_Message(data) for data in self._nested[field]]

    def one(self, field: int) -> "_Message":
        return _Message(b"".join(self._nested[field]))


def _number(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value) if value else b""


def _nested(field: int, data: bytes) -> bytes:
    return varint(field << 3 | _BYTES) + varint(len(data)) + data


@dataclass(frozen=True)
class Header:
    """The header of a checkpoint, which the index stores under the empty key."""

    shards: int
    big_endian: bool = False

    @classmethod
    def decode(cls, data: bytes) -> Self:
        message = _Message(data)
        if (needed := message.one(3)[2]) > _VERSION:
            raise Malformed(f"it needs a reader of version {needed}, and this one is of version {_VERSION}")
        return cls(message[1], bool(message[2]))

    def encode(self) -> bytes:
        return _number(1, self.shards) + _number(2, self.big_endian) + _nested(3, _number(1, _VERSION))


def _packed_extents(extents: Extents) -> bytes:
    lengths = [b"" if length is None else varint(2 << 3) + varint(length) for _, length in extents]
    return b"".join(_nested(1, _number(1, start) + n) for (start, _), n in zip(extents, lengths, strict=True))


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor's type and shape, and where its bytes are.

    A sliced variable has no bytes itself, and each of its slices has an entry of its own.
    """

    dtype: int
    shape: tuple[int, ...]
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: tuple[Extents, ...] = ()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        message = _Message(data)
        shape = tuple(axis[1] for axis in message.one(2).all(2))
        if len(shape) > _MAX_AXES:
            raise Malformed(f"a tensor has {len(shape)} axes")
        slices = (tuple((axis[1], axis.optional(2)) for axis in each.all(1)) for each in message.all(7))
        return cls(message[1], shape, message[3], message[4], message[5], message[6], tuple(slices))

    def encode(self) -> bytes:
        return b"".join(
            [
                _number(1, self.dtype),
                _nested(2, b"".join(_nested(2, _number(1, size)) for size in self.shape)),
                *map(_number, (3, 4, 5), (self.shard, self.offset, self.size)),
                varint(6 << 3 | _FIXED32) + struct.pack("<I", self.crc) if self.crc else b"",
                *(_nested(7, _packed_extents(extents)) for extents in self.slices),
            ]
        )


def _sortable_bytes(value: int) -> bytes:
    """Encode a signed number so that the bytes sort as the numbers do. The leading bits count the bytes."""
    length = (~value if value < 0 else value).bit_length() // 7 + 1
    return (value % 2 ** (8 * length) ^ (2**length - 1) << 7 * length).to_bytes(length)


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Return the key under which a TensorFlow checkpoint's index lists one rectangular slice of the variable `name`.

    `extents` has the slice's start and length on each axis, where a length of None means the whole axis.
    """
    escaped = b"".join({0: b"\x00\xff", 0xFF: b"\xff\x00"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    spans = (_sortable_bytes(start) + _sortable_bytes(-1 if length is None else length) for start, length in extents)
    return b"\0" + escaped + b"\0\1" + rank + b"".join(spans)
