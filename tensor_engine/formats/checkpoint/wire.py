"""The encodings that the index and the shards share: varints and masked checksums."""

from collections.abc import Iterable
from typing import Any

import google_crc32c


class Malformed(Exception):
    """Some bytes do not follow the format. The reader catches this error and adds which file they are from."""


class Mismatch(Malformed):
    """A checksum does not match."""


def varint(value: int) -> bytes:
    data = bytearray()
    while value > 0x7F:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    data.append(value)
    return bytes(data)


def masked_crc(buffers: Iterable[Any]) -> int:
    """Return the CRC-32C of the buffers, rotated and offset so that it can itself be part of checksummed data."""
    crc = 0
    for buffer in buffers:
        crc = google_crc32c.extend(crc, buffer)  # type: ignore[no-untyped-call]
        del buffer
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


class WireReader:
    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    @property
    def left(self) -> int:
        return len(self._data) - self.position

    def take(self, nbytes: int) -> bytes:
        if nbytes > self.left:
            raise Malformed(f"a field needs {nbytes} bytes where {self.left} are left")
        self.position += nbytes
        return self._data[self.position - nbytes : self.position]

    def varint(self) -> int:
        value = 0
        for count, byte in enumerate(self._data[self.position : self.position + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                self.position += count + 1
                return value
        raise Malformed("a number has no end")
