"""Entries that stay bit-packed until compiled code unpacks them, one frame at a time.

That code is the loop `unpack_next`. It keeps its place in a *cursor*, which is a short array that the loop describes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensor_engine.kernels import address_of
from tensor_engine.model import Array
from tensor_engine.store.blocks.codec import Chunks, frame_unpacker


def new_cursor() -> Array:
    """Return a cursor that has no entries left."""
    return np.zeros(15, np.int64)


def unpack_into(cursor: Array, keys: Array, values: Array) -> None:
    """Tell a cursor the buffers that get each frame. They must have the stored types, and outlive the cursor's use."""
    cursor[7:11] = frame_unpacker(keys.itemsize), frame_unpacker(values.itemsize), address_of(keys), address_of(values)


class Packed(NamedTuple):
    """The keys and values of consecutive stored blocks, with their checksums verified but not yet decoded."""

    keys: Chunks
    values: Chunks
    #: This function makes the error to raise if a frame turns out to be damaged.
    damage: Callable[[], Exception]

    def load(self, cursor: Array) -> None:
        """Put a cursor at the start of these entries, which must outlive its use."""
        keys, values, _ = self
        addresses = keys.base, values.base, address_of(keys.places), address_of(values.places)
        cursor[:7] = 0, keys.length, keys.block_length, *addresses
