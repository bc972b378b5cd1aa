"""A text file as chunks of whole lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import lzma
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import decoding
from tensor_engine.runtime import Need
from tensor_engine.storage import File

LONGEST_LINE = 2**18  # bytes
_STEP = 2**14  # bytes that are read at a time where few are likely to be needed
_LINE_END = re.compile(rb"[\r\n]")
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_ENCODINGS = {  # by a byte-order mark, or by the zero bytes of a first character in ASCII
    "utf-32": rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"[^\x00]\x00[^\x00]\x00",
    "utf-16-be": rb"\x00[^\x00]\x00[^\x00]",
}

Read: TypeAlias = Callable[[int], bytes]


class Place(NamedTuple):
    """The line that comes `lines` after the one at a byte `offset` of the text in UTF-8.

    A task that starts in the middle of a file does not know its line numbers, so they are counted only for an error.
    """

    offset: int
    lines: int = 0


class Line(NamedTuple):
    offset: int
    end: int
    text: str  # without its line end


def _recognised(patterns: dict[str, bytes], head: bytes) -> str:
    return next((name for name, pattern in patterns.items() if re.match(pattern, head)), "")


def _decompressed(codec: str, raw: BinaryIO) -> Any:
    if codec == "zstd":
        import pyarrow as pa

        return pa.CompressedInputStream(raw, "zstd")
    return gzip.GzipFile(fileobj=raw) if codec == "gzip" else bz2.BZ2File(raw) if codec == "bz2" else lzma.LZMAFile(raw)


def _window(codec: str, head: bytes) -> int:
    """The memory that decompressing takes, as the stream's first bytes state it."""
    if codec == "xz" and (found := re.search(rb"\x21\x01([\x00-\x28])", head[14:])):
        return (2 | found[1][0] & 1) << (found[1][0] // 2 + 11)
    if codec == "zstd":
        return 2**21 + (2**23 if len(head) < 6 or head[4] & 0x20 else 1 << min(27, 10 + (head[5] >> 3)))
    return 2**22 if codec == "bz2" else 0


def _transcoded(read: Read, encoding: str) -> Read:
    decoder, waiting = codecs.getincrementaldecoder(encoding)(), bytearray()

    def read_utf8(size: int) -> bytes:
        while len(waiting) < size:
            data = read(_STEP)
            waiting.extend(decoder.decode(data, not data).encode())
            if not data:
                break
        taken = bytes(waiting[:size])
        del waiting[:size]
        return taken

    return read_utf8


def _last_end(data: bytes, start: int, stop: int) -> int:
    """The position after the last line end in a range, or 0."""
    feed = data.rfind(b"\n", start, stop)
    return max(feed, data.rfind(b"\r", max(start, feed), stop)) + 1


def _as_string(line: bytes) -> str:
    try:
        return line.decode().lstrip("\ufeff")
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


@dataclass(frozen=True)
class Text:
    """It can be sent to a worker."""

    file: File
    size: int  # as stored
    codec: str = ""
    encoding: str = ""  # unless it is UTF-8, or another in which digits are ASCII
    window: int = 0

    @classmethod
    def of(cls, file: File) -> "Text":
        with file.open() as raw:
            head = raw.read(64)
            size = raw.seek(0, os.SEEK_END)
        codec = _recognised(_CODECS, head)
        # Pages of a window that a short file never reaches cost nothing.
        window = min(_window(codec, head), 100 * size)
        with cls(file, size, codec)._open() as read, decoding(file):
            return cls(file, size, codec, _recognised(_ENCODINGS, read(4)), window)

    def __str__(self) -> str:
        return str(self.file)

    @property
    def is_seekable(self) -> bool:
        return not (self.codec or self.encoding)

    @property
    def need(self) -> Need:
        return Need(self.window, f"the {self.codec} stream of {self}")

    @contextmanager
    def _open(self, start: int = 0) -> Iterator[Read]:
        with ExitStack() as stack:
            stream = stack.enter_context(self.file.open())
            if self.codec:
                stream = stack.enter_context(_decompressed(self.codec, stream))
            read: Read = _transcoded(stream.read, self.encoding) if self.encoding else stream.read
            if self.is_seekable:
                stream.seek(start)
            else:
                with decoding(self):
                    while start and (data := read(min(start, _STEP))):
                        start -= len(data)
            yield read

    def where(self, place: Place) -> str:
        """The file and the line, for a message."""
        number, left, last = 1 + place.lines, place.offset, b""
        with self._open() as read, suppress(FormatError), decoding(self):
            while left and (data := read(min(left, 2**18))):
                number += data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") - (last + data[:1] == b"\r\n")
                left, last = left - len(data), data[-1:]
            number -= last == b"\r" and place.lines > 0 and read(1) == b"\n"
        return f"{self}, line {number}"

    def error(self, place: Place, problem: str) -> FormatError:
        return FormatError(f"{self.where(place)}: {problem}")

    def _too_long(self, offset: int) -> FormatError:
        return self.error(
            Place(offset), f"the line is longer than the limit of {LONGEST_LINE} bytes. Give text with an entry a line."
        )

    def line_start(self, offset: int) -> int:
        """That of the first line that begins at or after `offset`, in a text that `is_seekable`."""
        with self._open(offset - 1) as read:
            for passed in range(0, LONGEST_LINE + _STEP, _STEP):
                data = read(_STEP)
                if (found := _LINE_END.search(data)) or not data:
                    return offset - 1 + passed + found.end() if found else self.size
        raise self._too_long(offset)

    def chunks(self, size: int, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, bytes]]:
        """The offsets and bytes of whole lines, about `size` at a time, between two starts of lines."""
        rest = b""
        with self._open(start) as read:
            while True:
                wanted = max(size, len(rest))
                try:
                    with decoding(self):
                        new = read(wanted if stop is None else min(wanted, stop - start - len(rest)))
                except FormatError as error:
                    place = f"{self.where(Place(start))} or later"
                    raise FormatError(str(error).replace(str(self), place, 1)) from None
                data, checked = rest + new, 0
                while len(data) - checked > LONGEST_LINE:
                    if not (end := _last_end(data, checked, checked + LONGEST_LINE + 1)):
                        raise self._too_long(start + checked)
                    checked = end
                end = _last_end(data, 0, len(data)) if new else len(data)
                if end:
                    yield start, data[:end]
                if not new:
                    return
                start, rest = start + end, data[end:]

    def lines(self) -> Iterator[Line]:
        """One at a time, for the top of a file."""
        after_return = False
        for offset, data in self.chunks(_STEP):
            for line in data.splitlines(keepends=True):
                if not (after_return and line == b"\n"):
                    yield Line(offset, offset + len(line), _as_string(line.rstrip(b"\r\n")))
                offset, after_return = offset + len(line), line.endswith(b"\r")
