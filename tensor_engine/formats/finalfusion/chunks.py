"""The framing of a finalfusion file: a header, then chunks that each have an id and a length."""

import enum
import math
import struct
from typing import Any, BinaryIO

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.model import Array
from tensor_engine.sources import Source, as_source
from tensor_engine.sources.flat import FlatFile

MAGIC = b"FiFu"
FLOAT = np.dtype("<f4")
U8_ID, FLOAT_ID = 1, 10


class ChunkId(enum.IntEnum):
    SIMPLE_VOCABULARY = 1
    MATRIX = 2
    BUCKET_VOCABULARY = 3
    QUANTIZED_MATRIX = 4
    METADATA = 5
    NORMS = 6
    FASTTEXT_VOCABULARY = 7
    EXPLICIT_VOCABULARY = 8
    FLORET_VOCABULARY = 9

    @property
    def role(self) -> str:
        """Return what this kind of file section holds: "vocabulary", "matrix", "metadata" or "norms"."""
        return self.name.rpartition("_")[2].lower()


def padding(position: int) -> int:
    """Return how many zero bytes a finalfusion file puts at the offset `position` to align an array to 4 bytes.

    The result is from 1 to 4, as the format also pads an offset that is already aligned.
    """
    return 4 - position % 4


def packed_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<I", len(data)) + data


class Cursor:
    """Reads the fields of a file in turn. Each length is checked against the file's size before memory is allocated."""

    def __init__(self, flat: FlatFile, stream: BinaryIO, mmap: bool) -> None:
        self._flat, self._stream, self._mmap = flat, stream, mmap
        self.position = 0
        self.within = "header"

    @property
    def left(self) -> int:
        return self._flat.size - self.position

    def error(self, problem: str) -> FormatError:
        return FormatError(
            f"{self._flat.file} is not a valid finalfusion file: {problem} "
            f"(in the {self.within}, near byte {self.position}). Copy or write it again."
        )

    def require(self, nbytes: int) -> None:
        if nbytes > self.left:
            raise self.error(f"it is cut short, with {self.left} bytes left where {nbytes} are needed")

    def take(self, nbytes: int) -> bytes:
        self.require(nbytes)
        self.position += nbytes
        return self._stream.read(nbytes)

    def fields(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self, nbytes: int) -> str:
        try:
            return self.take(nbytes).decode()
        except UnicodeDecodeError:
            raise self.error("some text is not UTF-8") from None

    def string(self) -> str:
        return self.text(int.from_bytes(self.take(4), "little"))

    def start_data(self, *type_ids: int) -> None:
        """Read an array's type codes from the file, raise unless they equal `type_ids`, and skip the padding."""
        if (found := self.fields("I" * len(type_ids))) != type_ids:
            raise self.error(f"the type ids are {list(found)} and not {list(type_ids)}")
        self.take(padding(self.position))

    def _advance(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
        """Check that an array fits in the file, advance `position` past it, and return its size in bytes."""
        if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
            raise self.error(f"an array has the shape {shape}")
        self.require(nbytes := math.prod(shape) * dtype.itemsize)
        self.position += nbytes
        return nbytes

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT) -> Array:
        """Read the next array into memory, where it is read-only."""
        return np.frombuffer(self._stream.read(self._advance(shape, dtype)), dtype).reshape(shape)

    def source(self, shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT) -> Source:
        """Return the next array as a source, which stays in the file if the caller asked for `mmap`."""
        if not self._mmap:
            return as_source(self.array(shape, dtype))
        nbytes = self._advance(shape, dtype)
        self._stream.seek(self.position)
        return self._flat.source(self.position - nbytes, shape, dtype)
