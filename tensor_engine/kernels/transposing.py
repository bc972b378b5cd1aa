"""Compiled loops that sort and merge the keys of a transposed tensor. `model/transposing.py` describes the buckets.

An entry lies in its bucket as one *record*, which has a word for the key and then the words of the value. Writing it is
likely to miss the cache, and separate arrays of keys and values would miss it twice.

Pages are numbered, and so are the places in them. Each bucket begins with an imaginary page that counts as full and has
the bucket's own number. The pages in the pool come after those. A bucket's *cursor* is the place after its last record,
and a page's *link* is the next page of its bucket.
"""

from typing import Any

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, kernel, prefetch

_AHEAD = 32  # entries whose places are asked of the memory before they are needed
_PAGES_AHEAD = 4
_LINE = 64  # bytes that the memory sends at once
_STEP = 16  # keys that vector instructions compare at once
_1 = uint64(1)


@kernel
def append_to_buckets(
    keys: Array,
    values: Array,
    width: Any,
    inverse: uint64,
    shift: uint64,
    cursors: Array,
    links: Array,
    page_bits: int,
    records: Array,
    next_page: int,
) -> int:
    """Append each entry to the bucket of its group, and return the number of the next free page.

    A key's group is its high product with `inverse`, shifted. A record keeps as many low bits of its key as fit a word.
    """
    bits, free, size, last = uint64(page_bits), uint64(next_page), uint64(1 + len(width)), len(keys) - 1
    mask, imaginary = (_1 << bits) - _1, uint64(len(cursors)) << bits
    for i in range(len(keys)):
        later = uint64(keys[uint64(min(i + _AHEAD, last))])
        prefetch(records, (cursors[high_product(later, inverse) >> shift] - imaginary) * size)
        key = uint64(keys[i])
        bucket = high_product(key, inverse) >> shift
        place = uint64(cursors[bucket])
        if not place & mask:
            links[(place >> bits) - _1] = free
            place, free = free << bits, free + _1
            prefetch(records, (((free + uint64(_PAGES_AHEAD)) << bits) - imaginary) * size)
        cursors[bucket], start = place + _1, (place - imaginary) * size
        records[start] = key
        for word in range(len(width)):
            records[start + uint64(1 + word)] = values[uint64(i * len(width) + word)]
    return int(free)


@kernel
def list_pages(cursors: Array, links: Array, page_bits: int, pages: Array) -> None:
    """Write a row for each page, in the order of the keys: its first record, its number of records, and its group."""
    count = 0
    for bucket in range(len(cursors)):
        page, end = bucket, int(cursors[bucket])
        while page != (end - 1) >> page_bits:
            page = int(links[page])
            pages[count, 0] = (page - len(cursors)) << page_bits
            pages[count, 1] = min(1 << page_bits, end - (page << page_bits))
            pages[count, 2] = bucket
            count += 1


@kernel
def take_pages(records: Array, pages: Array, page: int, group: uint64, keys: Array, values: Array, width: Any) -> int:
    """Fill keys and values from the rows of `pages` that begin at `page`, and return the row to go on from.

    The records that are taken are removed from their rows.
    """
    size, done, count = uint64(1 + len(width)), uint64(0), uint64(len(keys))
    line, word_mask = _LINE // records.itemsize, ~uint64(0) >> uint64(64 - 8 * records.itemsize)
    while done < count:
        ahead = min(page + _PAGES_AHEAD, len(pages) - 1)
        for offset in range(0, int(pages[ahead, 1]) * (1 + len(width)), line):
            prefetch(records, pages[ahead, 0] * size + uint64(offset))
        first, length = uint64(pages[page, 0]), min(uint64(pages[page, 1]), count - done)
        origin = pages[page, 2] * group
        for i in range(length):
            start = (first + i) * size
            keys[done + i] = origin + ((records[start] - origin) & word_mask)
            for word in range(len(width)):
                values[(done + i) * uint64(len(width)) + uint64(word)] = records[start + uint64(1 + word)]
        pages[page, 0] += length
        pages[page, 1] -= length
        done, page = done + length, page + (pages[page, 1] == 0)
    return page


@kernel
def describe_stretches(keys: Array, group: uint64, owner: int, table: Array, count: int) -> int:
    """Add a row to `table` for each stretch of sorted keys in one group, after the `count` rows that are in use.

    A row has the first and the last key, `owner`, the start and the stop. Returns the rows in use, or -1 if the table
    is too short.
    """
    start, length = uint64(0), uint64(len(keys))
    while start < length:
        if count == len(table):
            return -1
        origin, stop = uint64(keys[start]) // group * group, start
        while stop + uint64(_STEP * _STEP) <= length and keys[stop + uint64(_STEP * _STEP - 1)] - origin < group:
            stop += uint64(_STEP * _STEP)
        while stop + uint64(_STEP) <= length and keys[stop + uint64(_STEP - 1)] - origin < group:
            stop += uint64(_STEP)
        inside = uint64(0)
        for i in range(stop, min(stop + uint64(_STEP), length)):
            inside += uint64(keys[i] - origin < group)
        stop, row = stop + inside, table[count]
        row[0], row[1], row[2], row[3], row[4] = keys[start], keys[stop - uint64(1)], owner, start, stop
        count, start = count + 1, stop
    return count
