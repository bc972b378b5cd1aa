"""Product-quantized matrices, decoded as they are read."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

import numpy as np

from tensor_engine.errors import FormatError
from tensor_engine.formats.finalfusion.chunks import FLOAT, FLOAT_ID, U8_ID, Cursor
from tensor_engine.model import Array
from tensor_engine.runtime import MinMemory
from tensor_engine.sources import Index, Source, read_all
from tensor_engine.sources.chunks import regular_grid
from tensor_engine.sources.flat import BYTE
from tensor_engine.sources.source import ChunkReader
from tensor_engine.sources.views import sliced

_CHUNK_BYTES = 2**17  # Chunks are small, because looking up one row decodes its whole chunk.
_CHUNKS_AT_ONCE = 16  # The codes of this many chunks are fetched together.


class QuantizedSource(Source):
    """A product-quantized matrix. A row is one centroid from each codebook, end to end, then projected and scaled."""

    overhead = 4 + _CHUNKS_AT_ONCE / 2

    def __init__(
        self, label: str, centroids: Array, projection: Array | None, scales: Source | None, codes: Source
    ) -> None:
        width = centroids.shape[0] * centroids.shape[2]
        grid = regular_grid((codes.shape[0], width), (max(1, _CHUNK_BYTES // (4 * width)), width))
        super().__init__(grid, np.dtype(np.float32), label)
        self._centroids, self._projection = centroids, projection
        self._stored = [codes, scales] if scales else [codes]

    @property
    def need(self) -> MinMemory:
        return sum((source.need for source in self._stored), super().need)

    def _decode(self, codes: Array, scales: Array | None = None) -> Array:
        books, size, _ = self._centroids.shape
        if codes.max() >= size:
            raise FormatError(
                f"{self.label} has the code {codes.max()} for a codebook of {size} centroids. Copy or write it again."
            )
        rows = self._centroids[np.arange(books), codes].reshape(len(codes), -1)
        with np.errstate(all="ignore"):
            if self._projection is not None:
                rows = rows @ self._projection.T
            return rows if scales is None else rows * scales[:, None]

    def _fetch(self, stretch: int) -> list[Array]:
        length = self.grid[0].step * _CHUNKS_AT_ONCE
        rows = range(self.shape[0])[stretch * length : (stretch + 1) * length]
        return [read_all(sliced(source, [rows, *map(range, source.shape[1:])])) for source in self._stored]

    def open(self) -> AbstractContextManager[ChunkReader]:
        fetch, step = lru_cache(1)(self._fetch), self.grid[0].step

        def read(index: Index) -> Array:
            stretch, chunk = divmod(index[0], _CHUNKS_AT_ONCE)
            return self._decode(*(array[chunk * step : (chunk + 1) * step] for array in fetch(stretch)))

        return nullcontext(read)


def read_quantized(cursor: Cursor, label: str) -> Source:
    projected, scaled, books, width, size, rows = cursor.fields("IIIIIQ")
    if projected > 1 or scaled > 1 or not (books and width and size) or width % books:
        raise cursor.error(f"it declares {books} codebooks of {size} centroids for rows of {width}")
    cursor.start_data(U8_ID, FLOAT_ID)
    projection = cursor.array((width, width)) if projected else None
    centroids = cursor.array((books, size, width // books))
    scales = cursor.source((rows,), FLOAT) if scaled else None
    return QuantizedSource(label, centroids, projection, scales, cursor.source((rows, books), BYTE))
