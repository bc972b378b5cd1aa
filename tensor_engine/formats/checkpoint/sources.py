"""The sources of tensors that are not one range of one shard."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import numpy as np

from tensor_engine.errors import CorruptionError
from tensor_engine.formats.checkpoint.wire import masked_crc
from tensor_engine.model import Array
from tensor_engine.runtime import MinMemory
from tensor_engine.sources import Index, Source, read_all, virtual_grid
from tensor_engine.sources.source import ChunkReader
from tensor_engine.sources.views import sliced


def chunks_of(raw: Source) -> Iterator[Array]:
    with raw.open() as read:
        yield from map(read, raw.indices())


def verify(raw: Source, expected: int, label: str) -> None:
    """Raise CorruptionError unless the bytes of a tensor, which `raw` reads, have the `expected` checksum."""
    if masked_crc(chunks_of(raw)) != expected:
        raise CorruptionError(f"{label} is damaged: its checksum does not match. Restore or copy the checkpoint again.")


class UnreadableSource(Source):
    """A tensor of which only the shape and the type are known. Reading it raises `error`."""

    def __init__(self, shape: Index, dtype: np.dtype[Any], label: str, error: Exception) -> None:
        super().__init__(virtual_grid(shape, dtype.itemsize), dtype, label)
        self._error = error
        self.verifier = self.open

    def open(self) -> NoReturn:
        raise type(self._error)(*self._error.args)


class SlicedSource(Source):
    """This reads a variable that was saved as rectangular slices, which together cover each cell once.

    `sources` has the slices, and `corners` the coordinates at which each starts.
    """

    def __init__(self, shape: Index, label: str, sources: Sequence[Source], corners: Array) -> None:
        dtype = sources[0].dtype
        super().__init__(virtual_grid(shape, dtype.itemsize), dtype, label)
        self._sources, self._starts = sources, corners
        self._stops = corners + np.array([source.shape for source in sources], np.int64)
        self.verifier = self._verify

    def _verify(self) -> None:
        for source in self._sources:
            if source.verifier:
                source.verifier()

    @property
    def need(self) -> MinMemory:
        return super().need + max((source.need for source in self._sources), key=lambda need: need.nbytes)

    def open(self) -> AbstractContextManager[ChunkReader]:
        return nullcontext(self._read)

    def _read(self, index: Index) -> Array:
        spans = self.spans(index)
        starts, stops = np.array([(span.start, span.stop) for span in spans], np.int64).reshape(-1, 2).T
        out = np.empty(stops - starts, self.stored_dtype)
        lows, highs = np.maximum(self._starts, starts), np.minimum(self._stops, stops)
        for number in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            low, high, corner = lows[number], highs[number], self._starts[number]
            overlap = sliced(self._sources[number], list(map(range, low - corner, high - corner)))
            out[tuple(map(slice, low - starts, high - starts))] = read_all(overlap)
        return out
