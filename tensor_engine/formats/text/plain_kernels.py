"""The inner loop for the commonest lines: indices in plain digits, then a value.

Arrow's CSV reader spends most of its time on quoting and on a table of all cells, and these lines need neither.
Floats are still converted by Arrow.
"""

import numpy as np

from tensor_engine.keys import Array
from tensor_engine.keys.jit import kernel

_ONE = np.uint64(1)  # unsigned positions spare each access a test for a negative one
_TAB, _FEED, _RETURN, _SPACE, _MINUS, _ZERO = b"\t\n\r -0"
_MOST_DIGITS = 18


@kernel
def _after_blanks(data: Array, at: np.uint64, delimiter: int) -> np.uint64:
    while data[at] == _SPACE or (data[at] == _TAB and delimiter == _SPACE):
        at += _ONE
    return at


@kernel
def split_lines(data: Array, delimiter: int, integers: Array, chars: Array, ends: Array) -> int:
    """The number of rows, or -1 if one is not plain. `data` ends with a line end.

    The first cells of each row go down the columns of `integers`. If `ends` has room, one more cell is copied into
    `chars`, which makes an Arrow array of strings.
    """
    count, has_text = integers.shape[0], len(ends) > 0
    at = used = row = np.uint64(0)
    while at < len(data):
        at = _after_blanks(data, at, delimiter)
        if data[at] == _FEED or data[at] == _RETURN:
            at += _ONE
            continue
        if row >= integers.shape[1]:
            return -1
        for column in range(count):
            is_negative = data[at] == _MINUS
            at += np.uint64(is_negative)
            start, number = at, np.int64(0)
            while np.uint8(data[at] - _ZERO) < 10:
                number = 10 * number + (np.int64(data[at]) - _ZERO)
                at += _ONE
            if at == start or at - start > _MOST_DIGITS:
                return -1
            integers[column, row] = -number if is_negative else number
            if column + 1 < count or has_text:
                if data[at] != delimiter and not (data[at] == _TAB and delimiter == _SPACE):
                    return -1
                at = _after_blanks(data, at + _ONE, delimiter)
        if has_text:
            while data[at] > _SPACE and data[at] != delimiter:
                chars[used] = data[at]
                used += _ONE
                at += _ONE
            ends[row + _ONE] = used
        at = _after_blanks(data, at, delimiter)
        if data[at] != _FEED and data[at] != _RETURN:
            return -1
        at += _ONE
        row += _ONE
    return np.int64(row)  # type: ignore[return-value]
