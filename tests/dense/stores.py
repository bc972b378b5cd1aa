"""Dense storage of each kind, and a store that counts its reads."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import zarr
from zarr.storage import MemoryStore

from tensor_engine.dense import Source
from tensor_engine.dense.grid import regular_grid


def numbered(shape, dtype="int32"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def in_zarr(data, chunks, store=None, **options):
    array = zarr.create_array(store or MemoryStore(), shape=data.shape, dtype=data.dtype, chunks=chunks, **options)
    array[...] = data
    return array


class Counted(Source):
    """An array in chunks, with the number of times that each was read."""

    def __init__(self, data, chunks):
        super().__init__(regular_grid(data.shape, chunks), data.dtype, "the counted array")
        self.data, self.log = data, []

    @property
    def reads(self):
        return Counter(self.log)

    def open(self):
        return nullcontext(self._read)

    def _read(self, index):
        self.log.append(index)
        return self.data[(*self.spans(index), ...)].copy()
