"""A dask array as a source."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tensor_engine.model import Array
from tensor_engine.runtime import Chunk, Collection, Job
from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.sources.foreign import files_within, unmasked
from tensor_engine.sources.source import ChunkReader, Index, Source, StoredFile


class DaskSource(Source):
    overhead = 1  # The memory that the caller's own graph uses is not counted.
    is_in_dask = True

    def __init__(self, array: Any, attributes: Mapping[str, Any] | None = None) -> None:
        if any(map(math.isnan, array.shape)):
            raise ValueError("The dask array has chunks of unknown size. Call its compute_chunk_sizes() first.")
        super().__init__(
            [AxisChunks.of(lengths) for lengths in array.chunks], array.dtype, "the dask array", attributes
        )
        self._array, self._collection = array, Collection(array)
        self._inputs: Sequence[Chunk] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._array is not None and self._collection.is_sent:
            self._collection = Collection(self._array)

    def only(self, indices: Iterable[Index]) -> Source:
        source = copy.copy(self)
        source._array, source._inputs = None, list(map(self._collection.chunk, indices))
        return source

    @property
    def inputs(self) -> Sequence[Chunk]:
        return self._inputs

    def files(self) -> Iterable[StoredFile]:
        return files_within(self._array)

    def for_workers(self, job: Job) -> Source:
        return super().for_workers(job).only(())

    def open(self) -> AbstractContextManager[ChunkReader]:
        def read(index: Index) -> Array:
            chunk = self._collection.chunk(index).value()
            chunk = unmasked(chunk.todense() if hasattr(chunk, "todense") else chunk, self.label)
            if chunk.shape != (expected := tuple(span.stop - span.start for span in self.spans(index))):
                raise ValueError(
                    f"Chunk {index} of the dask array has shape {chunk.shape}, but the array declares {expected}. "
                    "Correct the chunks= that it was made with, as in map_blocks."
                )
            if not np.can_cast(chunk.dtype, self.stored_dtype, "same_kind"):
                raise TypeError(
                    f"Chunk {index} of the dask array is {chunk.dtype}, but the array declares {self.stored_dtype}. "
                    "Correct the dtype= that it was made with, as in map_blocks."
                )
            return chunk.astype(self.stored_dtype, copy=False)

        return nullcontext(read)
