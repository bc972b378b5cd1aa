"""Finding the memory of an array, for compiled loops that take addresses."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POINTER_AT = ctypes.c_ssize_t.from_address
_HEADER_BYTES = object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """Return where the first element of an array lies.

    That address is the first field of an array in NumPy's binary interface. Reading it there takes an eighth of the
    time of ``array.ctypes.data``, which was a fifth of the time in which a transpose holds the GIL.
    """
    return _POINTER_AT(id(array) + _HEADER_BYTES).value


def aligned_words(count: int) -> NDArray[np.uint64]:
    """Return `count` uninitialised words that begin a line of the cache, so that no vector of them spans two lines."""
    words = np.empty(count + 7, np.uint64)
    start = -address_of(words) % 64 // 8
    return words[start : start + count]
