"""Memory for chunks. It is mapped directly, because the allocator would keep several freed chunks for each thread."""

import math
import mmap
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensor_engine.model import Array

#: A `Buffer` is only worth using from this many bytes on. The allocator serves anything shorter well.
LARGE = 2**18
_HUGE = 2**21


class Buffer:
    """Mapped memory that is reused once no array refers to it, and goes back to the system with its last user."""

    def __init__(self) -> None:
        self._pages: mmap.mmap | None = None
        self._lent: weakref.ref[Array] | None = None

    def take(self, nbytes: int) -> Array:
        """Return an uninitialised array of `nbytes` bytes.

        It reuses the memory of the previous array if that memory is large enough and nothing refers to it any more.
        """
        if self._pages is None or len(self._pages) < nbytes or (self._lent and self._lent() is not None):
            # An eighth more is mapped for later, larger chunks. Those pages are not resident until they are used.
            self._pages = mmap.mmap(-1, nbytes + nbytes // 8, mmap.MAP_PRIVATE)
            # NumPy also asks for huge pages for its large arrays.
            if nbytes >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
                with suppress(OSError):
                    self._pages.madvise(mmap.MADV_HUGEPAGE, 0, nbytes)
        array = np.frombuffer(self._pages, np.uint8, nbytes)
        self._lent = weakref.ref(array)
        return array


def flat_memory(chunk: Array) -> tuple[Array, int]:
    """Return all the memory that `chunk` spans as a flat array, and the position of the chunk's first cell in it.

    The flat array has the widest unsigned type that divides the chunk's item size, strides and address.
    """
    (low, high), address = byte_bounds(chunk), chunk.__array_interface__["data"][0]
    unit = math.gcd(8, chunk.itemsize, address, *chunk.strides)
    interface = {"version": 3, "data": (low, True), "shape": ((high - low) // unit,)}
    interface["typestr"] = np.dtype(f"u{unit}").str
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=chunk)), (address - low) // unit
