"""Sorting the entries of a transposed tensor in one move.

The keys of a transposed tensor fall into groups of consecutive keys, such as the rows of a matrix, and come in order
within each group. So it is enough to append each entry to a bucket for its group, and to read the buckets in turn. A
bucket is a chain of short pages from one pool, as its length is not known beforehand.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block, Schema
from tensor_engine.model.sorting import raw_rows
from tensor_engine.model.tiles import as_bits, for_loop, run_loop

_kernels = LazyModule("tensor_engine.kernels.transposing")

_PAGE_BITS = 6, 5, 4, 3  # Longer pages are read faster, but each bucket leaves a part of one empty.
_PAGE_BYTES = 20  # These bytes hold a page's link, its row in the list of pages, and at most one bucket's cursor.
_EMPTY = 3  # At most one place in this many is set aside for the empty ends of pages.


@dataclass(frozen=True)
class BucketLayout:
    """The sizes with which `GroupBuckets` sorts up to `capacity` entries by dealing them into buckets.

    There are `groups` buckets, each for a range of `group` consecutive keys. A bucket grows by pages of
    ``2**page_bits`` entries.
    """

    schema: Schema
    group: int
    groups: int
    page_bits: int
    capacity: int

    @classmethod
    def within(cls, room: int, schema: Schema, group: int, groups: int, longest: int) -> Self | None:
        """Return the sizes for a bucket sort in `room` bytes, with `groups` buckets of `group` consecutive keys each.

        Its capacity is as many entries as fit, up to `longest`. Return None if the buckets' partly empty pages would
        waste too much room, or if the entries do not suit the sort, which needs one-word keys and one value of 1, 2, 4,
        8 or 16 bytes.
        """
        keys, *columns = schema.fields
        if keys.shape or group < 2 or not 0 < group * groups <= 2**63:
            return None
        if [column.nbytes for column in columns] not in ([1], [2], [4], [8], [16]):
            return None
        word, words = _record(schema, group)
        for bits in _PAGE_BITS:
            places, empty = room // ((word * words << bits) + _PAGE_BYTES) << bits, groups << bits
            if _EMPTY * empty <= min(places, longest + empty):
                return cls(schema, group, groups, bits, min(longest, places - empty))
        return None


def _record(schema: Schema, group: int) -> tuple[int, int]:
    """Return the word size in bytes, and the number of words, that one entry takes in a bucket of `GroupBuckets`.

    That is two 4-byte words if the value fits in one and a bucket's range of `group` keys is at most 2**32 long, since
    the low half of a key then identifies it. Otherwise the key and the value are stored in 8-byte words.
    """
    value_bytes = schema.columns[0].nbytes
    return (4, 2) if value_bytes <= 4 and group <= 2**32 else (8, 1 + -(-value_bytes // 8))


class GroupBuckets:
    """Sorts entries by appending each to the bucket for its range of keys, such as a row of a transposed matrix.

    Within each range, the keys must arrive in ascending order.
    """

    def __init__(self, layout: BucketLayout) -> None:
        self._layout = layout
        word, words = _record(layout.schema, layout.group)
        pages = (layout.capacity >> layout.page_bits) + layout.groups
        self._records = np.empty(pages * words << layout.page_bits, f"u{word}")
        self._links = np.empty(layout.groups + pages, np.uint32)
        # With this rounded-up inverse, a product and a shift divide any key below 2**63 by the group exactly.
        shift = (layout.group - 1).bit_length() - 1
        inverse, value_words = -(-(2 ** (64 + shift)) // layout.group), words - 1
        self._sizes = np.array([layout.groups, layout.page_bits, value_words, inverse, shift], np.uint64)
        self._cursors, self._state = np.empty(layout.groups, np.uint32), np.empty(3, np.int64)
        self._clear()

    def _clear(self) -> None:
        layout = self._layout
        self._cursors[:] = np.arange(1, layout.groups + 1, dtype=np.uint32) << layout.page_bits
        self._state[:] = 0, layout.capacity, layout.groups

    @property
    def count(self) -> int:
        return self._state.item(0)

    def add(self, block: Block) -> None:
        """Add entries, which must not take the count beyond the capacity."""
        assert self.count + len(block) <= self._layout.capacity
        self._state[1] = self._layout.capacity
        if len(block):
            self._append(for_loop(block.keys), raw_rows(for_loop(block.values))[0])

    def trace(self, block: Block) -> Block:
        """Record a step of a tile program that adds the entries of its tiles, and return those that are left over.

        Once some are left over for lack of room, so are all that follow, until `add` is called.
        """
        self._append(block.keys, as_bits(block.values))
        return block

    def _append(self, keys: Array, values: Array) -> None:
        buckets = self._state, self._sizes, self._cursors, self._links, self._records
        run_loop(_kernels.append_to_buckets, keys, keys, values, *buckets)

    def drain(self, batch: int) -> Iterator[Block]:
        """Yield the entries in order, `batch` at a time. The buckets are empty afterwards."""
        layout, count = self._layout, self.count
        pages = np.empty((self._state.item(2) - layout.groups, 3), np.uint32)
        _kernels.list_pages(self._cursors, self._links, layout.page_bits, pages)
        page = 0
        for start in range(0, count, batch):
            some = layout.schema.empty(min(batch, count - start))
            values = raw_rows(some.values)
            page = _kernels.take_pages(self._records, pages, page, np.uint64(layout.group), some.keys, *values)
            assert page >= 0, "The keys of a group came out of order."
            yield some
        self._clear()
