"""Entries that stay bit-packed until compiled code unpacks them, one frame at a time.

That code is the loop `unpack_next`. It keeps its place in a *cursor*, which is a short array that the loop describes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensor_engine.kernels import FRAME, LazyModule, address_of
from tensor_engine.model import Array, Schema
from tensor_engine.store.blocks.codec import Chunks, frame_unpacker

_unpacking = LazyModule("tensor_engine.kernels.unpacking")


def new_cursor() -> Array:
    """Return a cursor that has no entries left."""
    return np.zeros(19, np.int64)


def unpack_into(cursor: Array, keys: Array, values: Array) -> None:
    """Tell a cursor the buffers that get each frame. They must have the stored types, and outlive the cursor's use."""
    sizes = keys.itemsize, values.itemsize
    cursor[9:15] = *map(frame_unpacker, sizes), address_of(keys), address_of(values), *sizes


class Packed(NamedTuple):
    """The keys and values of consecutive stored blocks, with their checksums verified but not yet decoded."""

    keys: Chunks
    values: Chunks
    #: This function makes the error to raise if a frame turns out to be damaged.
    damage: Callable[[], Exception]
    #: Only the entries with ``low <= key < high`` count. The blocks must be sorted unless that is all of them.
    low: int = 0
    high: int | None = None

    def between(self, low: int, high: int | None) -> "Packed":
        """Return the same blocks, of which only the entries with ``low <= key < high`` will be unpacked."""
        return Packed(self.keys, self.values, self.damage, low, high)

    def load(self, cursor: Array) -> None:
        """Put a cursor at the start of these entries, which must outlive its use."""
        keys, values, _, low, high = self
        last = 2**64 - 1 if high is None else min(high, 2**64) - 1
        addresses = keys.base, values.base, address_of(keys.places), address_of(values.places)
        cursor.view(np.uint64)[:9] = 0, keys.length, keys.block_length, low, last, *addresses

    def by_remainder(self, divisor: int, schema: Schema) -> "Packed | None":
        """Return the same entries with their frames in the order of ``key % divisor``, each taken at its first key.

        If `divisor` is the width of a matrix, the frames of different rows come together where they cover the same
        columns. Return None if there are more such rows than frames, or if blocks end in short frames.
        """
        if self.keys.block_length % FRAME or (count := self.keys.length // FRAME) < 2:
            return None
        keys = _frames(self.keys)
        starts = keys.places[:count, 2].astype(schema.fields[0].dtype)  # A short frame has to stay last.
        if (starts[-1:] - starts[:1]).item() > count * divisor:
            return None
        values, order = _frames(self.values), np.argsort(starts % np.uint64(divisor), kind="stable")
        for places in keys.places, values.places:
            places[:count] = places[order]
        return self._replace(keys=keys, values=values)


def _frames(chunks: Chunks) -> Chunks:
    """Return `chunks` as if each frame were a chunk.

    Frames have no checksums. For keys, the third number of a row of `places` is instead close to the frame's first key.
    """
    places = np.empty((-(-chunks.length // FRAME), 3), np.int64)
    _unpacking.list_frames(chunks.base, chunks.places, chunks.block_length, chunks.length, places)
    return chunks._replace(places=places, block_length=FRAME)
