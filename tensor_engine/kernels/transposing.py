"""Compiled loops that sort and merge the keys of a transposed tensor. `model/transposing.py` describes the buckets.

An entry lies in its bucket as one *record*, which has a word for the key and then the words of the value. Writing it is
likely to miss the cache, and separate arrays of keys and values would miss it twice.

Pages are numbered, and so are the places in them. Each bucket begins with an imaginary page that counts as full and has
the bucket's own number. The pages in the pool come after those. A bucket's *cursor* is the place after its last record,
and a page's *link* is the next page of its bucket.
"""

from typing import Any

from numpy import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import copy_bytes, high_product, inline, kernel, pointer_like, prefetch

_AHEAD = 32  # The places of entries are prefetched this many entries ahead.
_PAGES_AHEAD = 4
_LINE = 64  # This is the size of a cache line in bytes.
_STEP = 16  # Vector instructions compare this many keys at once.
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
    """Append each entry to the bucket for its range of keys, and return the number of the next free page.

    A bucket is a linked list of pages in `records`, each for ``2**page_bits`` entries. `cursors` has each bucket's end,
    and `links` each page's successor. A key's bucket is ``key * inverse >> 64 >> shift``. A record keeps as many low
    bits of its key as fit a word, and then the ``len(width)`` words of its value.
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
    """List the pages of all buckets in `pages`, in key order. A bucket is a linked list of pages that hold entries.

    A page's row gets the index of its first entry, its number of entries, and its bucket. `cursors` has each bucket's
    end, and `links` each page's successor.
    """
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
    """Fill `keys` and `values` with entries from the bucket pages in `records`, and return the page to go on from.

    Reading starts at row `page` of `pages`, which has each page's first record, number of records and bucket. The
    records that are taken are removed from their rows. A bucket covers `group` consecutive keys.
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


@inline
def _end_of_group(keys: Any, start: uint64, stop: uint64, last: uint64) -> uint64:
    """Return the position of the first of the sorted keys that is greater than `last`, or else `stop`."""
    for step in uint64(_STEP * _STEP), uint64(_STEP):
        while start + step <= stop and keys[start + step - _1] <= last:
            start += step
    if start + uint64(_STEP) > stop:
        while start < stop and keys[start] <= last:
            start += _1
        return start
    inside = uint64(0)
    for i in range(_STEP):  # Counting needs no branch that the processor would have to guess.
        inside += uint64(keys[start + uint64(i)] <= last)
    return start + inside


@kernel
def merge_groups(sources: Array, spans: Array, targets: Array, group: uint64, keys: Array) -> bool:
    """Merge the next entries of sorted blocks into a new block, by copying whole ranges of `group` consecutive keys.

    Within a range, the blocks are taken in turn. Return False if that order does not sort the keys. `sources` has a row
    for each block, with the addresses of its arrays. `spans` has the start and the stop of each block's remaining
    entries, and is advanced. `targets` has the address and the bytes of an entry for each array of the new block, whose
    `keys` come first.
    """
    done, count = uint64(0), uint64(len(keys))
    while done < count:
        least = ~uint64(0)
        for block in range(len(sources)):
            if spans[block, 0] < spans[block, 1]:
                least = min(least, uint64(pointer_like(sources[block, 0], keys)[spans[block, 0]]))
        last = least + min(group - _1 - least % group, ~least)
        for block in range(len(sources)):
            own, start = pointer_like(sources[block, 0], keys), uint64(spans[block, 0])
            stop = _end_of_group(own, start, min(uint64(spans[block, 1]), start + count - done), last)
            if stop == start:
                continue
            if done and own[start] <= keys[done - _1]:
                return False
            for array in range(len(targets)):
                size = targets[array, 1]
                source, target = sources[block, array] + int64(start) * size, targets[array, 0] + int64(done) * size
                copy_bytes(source, target, int64(stop - start) * size)
            spans[block, 0], done = stop, done + stop - start
    return True
