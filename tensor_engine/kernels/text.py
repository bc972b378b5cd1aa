"""The compiled loop that parses the commonest lines of text: indices in plain digits, then a value.

Arrow's CSV reader spends most of its time on quoting and on a table of all cells, and these lines need neither. With
Arrow's reader in place of this loop, `te.read` of 5e6 lines of .tns or CSV takes 40 to 47% longer for integers and 32
to 45% longer for floats. Floats are still converted by Arrow.
"""

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, trailing_zeros, word_at

_ONE = uint64(1)  # Unsigned positions spare each access a test for a negative one.
_TAB, _FEED, _RETURN, _SPACE, _MINUS, _ZERO = b"\t\n\r -0"
_MOST_AT_ONCE, _MOST_DIGITS = uint64(7), uint64(18)


@inline
def _short_number(word: uint64) -> tuple[uint64, uint64]:
    """Parse the decimal digits, up to seven, that start the eight characters in `word`. Return their count and value.

    There is no branch, as the processor could not foresee where a number ends.
    """
    digits = word ^ uint64(0x3030303030303030)
    others = ((digits + uint64(0x7676767676767676)) | digits) & uint64(0x8080808080808080)
    length = trailing_zeros(others | uint64(1 << 63)) >> uint64(3)
    digits = digits << (uint64(56) - uint64(8) * length) << uint64(8)
    pairs = (digits * uint64(10 << 8 | 1) >> uint64(8)) & uint64(0x00FF00FF00FF00FF)
    fours = (pairs * uint64(100 << 16 | 1) >> uint64(16)) & uint64(0x0000FFFF0000FFFF)
    return length, fours * uint64(10000 << 32 | 1) >> uint64(32)


@inline
def _is_blank(char: int, delimiter: int) -> bool:
    return (char == _SPACE) | ((char == _TAB) & (delimiter == _SPACE))


@kernel
def split_lines(data: Array, delimiter: int, integers: Array, chars: Array, ends: Array) -> int:
    """Parse delimited lines of integers from the bytes `data`, skipping blank ones, and return their number.

    Return -1 if a line has another form, or if `integers` has too few columns for the lines. `data` must end with a
    line end. Field j of line i goes to ``integers[j, i]``. Unless `ends` is empty, each line has one more field, which
    is copied as text into `chars`, with its end in ``ends[i + 1]``, as in an Arrow array of strings.
    """
    count, has_text = integers.shape[0], len(ends) > 0
    size, room = uint64(len(data)), uint64(integers.shape[1])
    at = used = row = uint64(0)
    while at < size:
        while _is_blank(data[at], delimiter):
            at += _ONE
        if data[at] == _FEED or data[at] == _RETURN:
            at += _ONE
            continue
        if row >= room:
            return -1
        for column in range(count):
            length, leading = _short_number(word_at(data, at)) if at + uint64(8) <= size else (uint64(0), uint64(0))
            at, number = at + length, np.int64(leading)
            if not length or length == _MOST_AT_ONCE:
                is_negative = not length and data[at] == _MINUS
                at += uint64(is_negative)
                start = at - length
                while np.uint8(data[at] - _ZERO) < 10:
                    number = 10 * number + (np.int64(data[at]) - _ZERO)
                    at += _ONE
                if at == start or at - start > _MOST_DIGITS:
                    return -1
                number = -number if is_negative else number
            integers[column, row] = number
            if column + 1 < count or has_text:
                if data[at] != delimiter and not (delimiter == _SPACE and data[at] == _TAB):
                    return -1
                at += _ONE
                while _is_blank(data[at], delimiter):
                    at += _ONE
        if has_text:
            while data[at] > _SPACE and data[at] != delimiter:
                chars[used] = data[at]
                used += _ONE
                at += _ONE
            ends[row + _ONE] = used
        while _is_blank(data[at], delimiter):
            at += _ONE
        if data[at] != _FEED and data[at] != _RETURN:
            return -1
        at += _ONE
        row += _ONE
    return np.int64(row)  # type: ignore[return-value]
