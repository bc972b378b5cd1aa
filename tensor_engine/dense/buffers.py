"""Room for chunks that bypasses the allocator, which would keep several freed chunks for each thread."""

import mmap
import weakref

import numpy as np

from tensor_engine.model import Array

#: The allocator serves anything shorter well.
LARGE = 2**18


class Buffer:
    """Pages that are used again once no array refers to them, and that go back to the system with their last user."""

    def __init__(self) -> None:
        self._pages: mmap.mmap | None = None
        self._lent: weakref.ref[Array] | None = None

    def take(self, nbytes: int) -> Array:
        if self._pages is None or len(self._pages) < nbytes or (self._lent and self._lent() is not None):
            self._pages = mmap.mmap(-1, nbytes + nbytes // 8, mmap.MAP_PRIVATE)  # the spare pages are not resident
        array = np.frombuffer(self._pages, np.uint8, nbytes)
        self._lent = weakref.ref(array)
        return array
