"""Copying a source that only the caller's process can read to scratch space, where workers can read it."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from tensor_engine.errors import CorruptionError
from tensor_engine.model import Array
from tensor_engine.runtime import Job
from tensor_engine.sources.memory import write_scratch
from tensor_engine.sources.source import ChunkReader, Index, Source


class Copied(Source):
    """A copy of a source in one scratch file, which holds its chunks in row-major order.

    The copy has the same chunks as the original, because views rely on them.
    """

    overhead = 1

    def __init__(self, source: Source, job: Job) -> None:
        super().__init__(source.grid, source.stored_dtype, source.label)
        self.unpacker = source.unpacker
        with source.open() as read:
            self._storage, self._name = write_scratch(job, (self.trimmed(read(i), i) for i in self.indices()))

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(self._read)

    def _read(self, index: Index) -> Array:
        spans, itemsize = self.spans(index), self.stored_dtype.itemsize
        shape = [span.stop - span.start for span in spans]
        # Each term counts the cells of the chunks that first differ from this one on that axis, and come before it.
        start = sum(
            math.prod(shape[:axis]) * span.start * math.prod(self.shape[axis + 1 :]) for axis, span in enumerate(spans)
        )
        data = self._storage.read(self._name, start * itemsize, length := math.prod(shape) * itemsize)
        if len(data) < length:
            raise CorruptionError(f"{self._storage.describe(self._name)} is cut short. Run the job again.")
        return np.ndarray(shape, self.stored_dtype, data)
