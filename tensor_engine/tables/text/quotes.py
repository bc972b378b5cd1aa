"""Handling quoted cells that hold line breaks, and cutting text into chunks of whole rows.

A quote opens a cell only at the cell's start, so the one in `5" pipe` is an ordinary character.
"""

import functools
import re
from collections.abc import Iterator

import pyarrow as pa

from tensor_engine.tables import arrow
from tensor_engine.tables.text.cells import matches
from tensor_engine.tables.text.layout import SPACES, TextLayout
from tensor_engine.tables.text.lines import Text, last_line_end

LONGEST_CELL = 2**22  # This is in bytes.
#: These characters replace the line breaks within a cell while rows are split. Unicode reserves them for such use.
HIDDEN = {"\n": "\ufdd0", "\r": "\ufdd1"}
_HIDING = str.maketrans(HIDDEN)
_LINE_END = re.compile(rb"\r\n?|\n")


def contains(data: bytes, pattern: str) -> bool:
    """Return whether `data` matches a pattern. Arrow's search is many times faster than Python's on a whole chunk."""
    return bool(matches(arrow.array([data], pa.large_binary()), pattern)[0])


def is_plainly_quoted(data: bytes, delimiter: str) -> bool:
    """Return whether each quote is where RFC 4180 allows one, so that Arrow finds the same cells as we do."""
    if b'"' not in data:
        return True
    edge = rf"\x{delimiter.encode()[-1]:02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{edge}]*)'
    return contains(data, rf"\A(?:{cell}[{edge}])*{cell}\z")


@functools.lru_cache(maxsize=32)
def _quoted_cell(delimiter: str, is_labelled: bool, is_complete: bool) -> re.Pattern[str]:
    edge = "[\r\n" + re.escape(" \t" if delimiter == SPACES else delimiter) + "]"
    inside = '(?:[^"]++|"")*+'
    ending = rf'" *(?={edge})' if is_complete else rf'(?:" *(?={edge})|\Z)'
    comment = r"[\r\n][ \t]*(?:#|%|//)" + " " * is_labelled + r"[^\r\n]*"
    return re.compile(rf'{comment}|"(?:(?<={edge}")|(?<={edge} "))(?:({inside}{ending})|[^"\r\n]*")')


def hide_breaks(text: str, delimiter: str, is_labelled: bool = False, is_complete: bool = True) -> str:
    """Return `text` with the line breaks in quoted cells replaced by placeholders, so that each row is one line.

    `HIDDEN` lists the placeholders. If `is_complete` is false, the text may end within a quoted cell. `delimiter` has
    all the characters that may separate cells. `is_labelled` says that rows start with a label, which may look like a
    comment.
    """

    def hidden(found: re.Match[str]) -> str:
        return found[0].translate(_HIDING) if found[1] and ("\n" in found[1] or "\r" in found[1]) else found[0]

    return _quoted_cell(delimiter, is_labelled, is_complete).sub(hidden, f"\n{text}\n")[1:-1]


def _end_of_rows(data: bytes, layout: TextLayout) -> int:
    """Return the number of bytes that the complete rows at the start of `data` take."""
    if not is_plainly_quoted(data, layout.delimiter):
        delimiter = layout.delimiter.encode().decode("latin-1")  # In Latin-1, each byte is one character.
        data = hide_breaks(data.decode("latin-1"), delimiter, layout.labelled, False).encode("latin-1", "replace")
    end = last_line_end(data, 0, len(data))
    if layout.has_blank_rows and (found := _LINE_END.search(data, filled := len(data[:end].rstrip()), end)):
        return found.end() if filled else 0  # Blank lines are rows only if another row follows them.
    return end


def row_chunks(
    text: Text, layout: TextLayout, size: int, start: int, stop: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """Yield the byte offset and the bytes of consecutive pieces of `text`, each of about `size` bytes and whole rows.

    A row may span lines if a quoted cell does. `start` and `stop` are byte offsets at which rows begin, and a `stop` of
    None means the end.
    """
    if layout.is_line_by_line:
        yield from text.chunks(size, start, stop)
        return
    waiting, has_quote, after_return = bytearray(), False, False
    for _, data in text.chunks(size, start, stop):
        if after_return and not waiting and data.startswith(b"\n"):  # The return and this line feed are one line end.
            start, data = start + 1, data[1:]
        after_return = data.endswith(b"\r")
        is_still_open = has_quote and len(waiting) > 4 * size and b'"' not in data
        waiting += data
        has_quote = has_quote or b'"' in data
        end = 0 if is_still_open else _end_of_rows(bytes(waiting), layout)
        if end := end or len(waiting) * (len(waiting) > LONGEST_CELL):
            yield start, bytes(waiting[:end])
            del waiting[:end]
            start, has_quote = start + end, b'"' in waiting
    if rest := bytes(waiting).rstrip(b"\r\n"):
        yield start, rest
