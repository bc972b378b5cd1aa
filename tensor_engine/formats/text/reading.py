"""Checks the headers of text formats, and turns parsed lines of indices and values into entries."""

from collections.abc import Sequence
from functools import partial

from tensor_engine.errors import FormatError
from tensor_engine.formats.entries import Entries, Request
from tensor_engine.formats.text.spool import RowSurvey, SpoolReader, TextSpool, rebased
from tensor_engine.model import MAX_AXIS_SIZE
from tensor_engine.tables.text.cells import Kind
from tensor_engine.tables.text.lines import Line, Place, Text


def undeclared_kind(request: Request) -> Kind:
    """Return how to parse the values of a text format that states no type: as "integer", "float" or "inferred".

    The requested dtype decides. If there is none, or it is bool, the type is "inferred" from how the values are
    written.
    """
    if request.dtype is None or request.dtype.kind == "b":
        return "inferred"
    return "integer" if request.dtype.kind in "iu" else "float"


def whole_numbers(text: Text, line: Line | None, what: str) -> list[int]:
    """Return the whole numbers on a line of a header. `what` says what they mean, for the error message."""
    if line is None:
        raise FormatError(f"{text} ends before the line with {what}. It is cut off; copy or write it again.")
    words = line.text.partition("#")[0].partition("%")[0].strip(" \t,;").split()
    if not words or not all(word.isascii() and word.isdigit() and len(word) < 40 for word in words):
        raise text.error(
            Place(line.offset), f"expected {what}, but found {line.text.strip()[:80]!r}. Correct the line."
        )
    return list(map(int, words))


def check_room(text: Text, line: Line, count: int, width: int) -> None:
    """Raise if the header `line` declares `count` entries of `width` numbers, and the rest of the file is too short.

    A text that cannot be seeked, such as a compressed one, is not checked.
    """
    if text.is_seekable and count * 2 * width - 1 > text.size - line.end:
        raise text.error(
            Place(line.offset),
            f"the header declares {count} entries, more than the file can hold. It is cut off, or the count is wrong.",
        )


def line_bytes(text: Text, count: int, width: int) -> float:
    """Estimate the length of a line in a text that declares `count` lines of `width` numbers."""
    return max(2, text.size / max(1, count)) if text.is_seekable else 8 * width


def check_count(text: Text, line: Line, count: int, spool: TextSpool) -> None:
    if spool.survey.count != count:
        raise text.error(
            Place(line.offset),
            f"the header declares {count} entries, but the file holds {spool.survey.count}. "
            f"{'It is cut off, or the' if spool.survey.count < count else 'The'} count is wrong.",
        )


def common_shape(request: Request, declared: Sequence[int], text: Text) -> tuple[int, ...]:
    """Return the smaller of the declared size and the requested size on each axis."""
    request.check_rank(len(declared), text)
    return tuple(map(min, declared, request.shape or declared))


def guess_bases(survey: RowSurvey, shape: Sequence[int] | None, ndim: int, label: object) -> tuple[int, ...]:
    """Guess whether a file counts its indices from 0 or 1, and return that number for each of `ndim` axes.

    It is 0 if any index in `survey` is 0, and else 1. Raise FormatError if one axis holds a 0 while another seems to
    count from 1.
    """
    if 0 not in survey.least:
        return (1,) * ndim
    for axis, (least, greatest) in enumerate(zip(survey.least, survey.greatest, strict=True)):
        if least == 1 if shape is None else least > 0 and greatest == shape[axis]:
            sign = "starts at 1" if shape is None else f"reaches its size of {greatest}"
            each = tuple(min(1, least) for least in survey.least)
            raise FormatError(
                f"The axes of {label} seem to disagree about the first index: axis {survey.least.index(0)} holds a 0, "
                f"but axis {axis} {sign}. Say which it is with index_base=0, or for each axis as in index_base={each}."
            )
    return (0,) * ndim


def spooled_entries(spool: TextSpool) -> Entries:
    """Return the entries and the shape of text files whose rows have already been parsed into `spool`.

    Where the shape, or whether indices start at 0 or 1, is not known yet, it is inferred from the indices.
    """
    parser, survey = spool.parsers[0], spool.survey
    ndim = len(parser.layout.axes)
    bases = parser.bases or guess_bases(survey, parser.shape, ndim, parser.text)
    needed = [min(greatest - base + 1, MAX_AXIS_SIZE) for greatest, base in zip(survey.greatest, bases, strict=False)]
    shape = tuple(parser.shape or needed or [0] * ndim)
    spool.check_limits(bases, shape)
    return Entries(SpoolReader(spool, partial(rebased, bases, spool.dtype), spool.dtype), shape)
