"""The memory of chunks. Room for them bypasses the allocator, which would keep several freed ones for each thread."""

import math
import mmap
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensor_engine.model import Array

#: The allocator serves anything shorter well.
LARGE = 2**18
_HUGE = 2**21


class Buffer:
    """Pages that are used again once no array refers to them, and that go back to the system with their last user."""

    def __init__(self) -> None:
        self._pages: mmap.mmap | None = None
        self._lent: weakref.ref[Array] | None = None

    def take(self, nbytes: int) -> Array:
        if self._pages is None or len(self._pages) < nbytes or (self._lent and self._lent() is not None):
            self._pages = mmap.mmap(-1, nbytes + nbytes // 8, mmap.MAP_PRIVATE)  # the spare pages are not resident
            if nbytes >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy does for its own large arrays
                with suppress(OSError):
                    self._pages.madvise(mmap.MADV_HUGEPAGE, 0, nbytes)
        array = np.frombuffer(self._pages, np.uint8, nbytes)
        self._lent = weakref.ref(array)
        return array


def flat_memory(chunk: Array) -> tuple[Array, int]:
    """All the memory that `chunk` spans, in the widest unsigned type that fits its layout, and its first cell."""
    (low, high), address = byte_bounds(chunk), chunk.__array_interface__["data"][0]
    unit = math.gcd(8, chunk.itemsize, address, *chunk.strides)
    interface = {"version": 3, "data": (low, True), "shape": ((high - low) // unit,)}
    interface["typestr"] = np.dtype(f"u{unit}").str
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=chunk)), (address - low) // unit
