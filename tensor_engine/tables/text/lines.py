"""Reading a text file in chunks of whole lines, whatever its encoding and line ends."""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import charset_normalizer

from tensor_engine.errors import FormatError
from tensor_engine.runtime import MinMemory
from tensor_engine.storage import File
from tensor_engine.storage.compression import Content
from tensor_engine.storage.damage import decoding

LONGEST_LINE = 2**18  # This is in bytes.
_STEP = 2**14  # This many bytes are read at a time where few are likely to be needed.

Read: TypeAlias = Callable[[int], bytes]


class Place(NamedTuple):
    """A place is the line that comes `lines` lines after the one at the byte `offset` of a text.

    A task that starts in the middle of a file does not know its line numbers, so they are counted only for an error.
    """

    offset: int
    lines: int = 0


class Line(NamedTuple):
    offset: int
    end: int
    text: str  # The text does not include the line end.


def _transcoded(read: Read, encoding: str) -> Read:
    """Wrap `read` in a function that returns the same text as UTF-8.

    Where the input has an invalid byte, the output ends with one, so that `Text.decode` can report the line.
    """
    decoder, waiting, has_ended = codecs.getincrementaldecoder(encoding)(), bytearray(), False

    def read_utf8(size: int) -> bytes:
        nonlocal has_ended
        while len(waiting) < size and not has_ended:
            has_ended = not (data := read(_STEP))
            try:
                waiting.extend(decoder.decode(data, has_ended).encode())
            except UnicodeError as error:
                valid = error.start - len(error.object) + len(data) if isinstance(error, UnicodeDecodeError) else 0
                waiting.extend(decoder.decode(data[: max(0, valid)]).encode() + b"\xff")
                has_ended = True
        taken = bytes(waiting[:size])
        del waiting[:size]
        return taken

    return read_utf8


def last_line_end(data: bytes, start: int, stop: int) -> int:
    """Return the position after the last line end in `data[start:stop]`, or 0 if there is none."""
    feed = data.rfind(b"\n", start, stop)
    return max(feed, data.rfind(b"\r", max(start, feed), stop)) + 1


@dataclass(frozen=True)
class Text:
    """This is a text file, possibly compressed, that is read in chunks of lines. It can be sent to a worker."""

    content: Content
    #: This is None if the encoding extends ASCII, and `decode` is left to detect what the other bytes mean.
    encoding: str | None = None
    longest_line: int = LONGEST_LINE

    @classmethod
    def of(cls, file: File, encoding: str | None = None, key: str | None = None) -> "Text":
        content = Content.of(file, key)
        # Lines cannot be found before the width of a character is known. Text starts as JSON does, with a byte-order
        # mark or with ASCII, whereas detection by statistics takes some short files in Windows-1252 for UTF-16.
        family = json.detect_encoding(content.head())
        return cls(content, encoding or (None if family.startswith("utf-8") else family), LONGEST_LINE)

    def __str__(self) -> str:
        return str(self.content)

    @property
    def size(self) -> int:
        return self.content.size

    @property
    def _is_transcoded(self) -> bool:
        return self.encoding is not None and not "0\n".encode(self.encoding).endswith(b"0\n")

    @property
    def is_seekable(self) -> bool:
        return not (self.content.layers or self._is_transcoded)

    @property
    def need(self) -> MinMemory:
        return MinMemory(self.content.window, f"the {' and '.join(self.content.layers)} stream of {self}")

    def decode(self, offset: int, data: bytes) -> str:
        """Decode a chunk of whole lines that starts at the byte `offset`.

        If no encoding is given, it is detected for each chunk, since a file's first byte beyond ASCII may come
        anywhere.
        """
        encoding = "utf-8" if self._is_transcoded or (not self.encoding and data.isascii()) else self.encoding
        if encoding is None:
            # The library's own ranking takes some valid UTF-8, such as a minus sign, for Windows-1252.
            matches = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "cp1252"], threshold=math.inf)
            encoding = max(matches, key=lambda match: match.multi_byte_usage).encoding if matches else "utf-8"
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            place = Place(offset, len((error.object[: error.start] + b".").splitlines()) - 1)
            problem = f"the bytes cannot be decoded as {self.encoding or 'UTF-8 or Windows-1252'}."
            raise self.error(place, f"{problem} If this is text, name its encoding with encoding=.") from None

    @contextmanager
    def _open(self, start: int = 0) -> Iterator[Read]:
        with self.content.open() as stream:
            read = _transcoded(stream.read, self.encoding) if self.encoding and self._is_transcoded else stream.read
            if self.is_seekable:
                stream.seek(start)
            else:
                with decoding(self):
                    while start and (data := read(min(start, _STEP))):
                        start -= len(data)
            yield read

    def where(self, place: Place) -> str:
        """Return the file's name and the line number of a place, for a message."""
        number, left, last = 1 + place.lines, place.offset, b""
        with self._open() as read, suppress(FormatError), decoding(self):
            while left and (data := read(min(left, 2**18))):
                number += data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") - (last + data[:1] == b"\r\n")
                left, last = left - len(data), data[-1:]
            number -= last == b"\r" and place.lines > 0 and read(1) == b"\n"
        return f"{self}, line {number}"

    def error(self, place: Place, problem: str) -> FormatError:
        return FormatError(f"{self.where(place)}: {problem}")

    def line_start(self, offset: int) -> int:
        """Return the first byte offset at or after `offset` that follows a line-end character, or else the file's size.

        That may be between the two characters of a CRLF. The text must be seekable, and `offset` must be positive.
        """
        for start, data in self.chunks(_STEP, offset - 1):
            if found := re.search(rb"[\r\n]", data):
                return start + found.end()
        return self.size

    def chunks(self, size: int, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the bytes of each chunk of whole lines, of about `size` bytes.

        `start` and `stop` are byte offsets, at which lines must begin.
        """
        rest = b""
        with self._open(start) as read:
            while True:
                wanted = max(size, len(rest) // 4)
                try:
                    with decoding(self):
                        new = read(wanted if stop is None else min(wanted, stop - start - len(rest)))
                except FormatError as error:
                    place = f"{self.where(Place(start))} or later"
                    raise FormatError(str(error).replace(str(self), place, 1)) from None
                data, checked = rest + new, 0
                while len(data) - checked > self.longest_line:
                    if not (end := last_line_end(data, checked, checked + self.longest_line + 1)):
                        raise self.error(
                            Place(start + checked),
                            f"the line is longer than the limit of {self.longest_line} bytes. Lines may be longer "
                            'with format="dense" or "libsvm", where the limit grows with the memory budget.',
                        )
                    checked = end
                end = last_line_end(data, 0, len(data)) if new else len(data)
                if end:
                    yield start, data[:end]
                if not new:
                    return
                start, rest = start + end, data[end:]

    def lines(self, start: int = 0) -> Iterator[Line]:
        """Yield decoded lines one at a time. This is slow, and meant for the top of a file."""
        after_return = False
        for offset, data in self.chunks(_STEP, start):
            for line in data.splitlines(keepends=True):
                if not (after_return and line == b"\n"):
                    yield Line(offset, offset + len(line), self.decode(offset, line.rstrip(b"\r\n")).lstrip("\ufeff"))
                offset, after_return = offset + len(line), line.endswith(b"\r")
