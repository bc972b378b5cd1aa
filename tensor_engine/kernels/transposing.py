"""Compiled loops that sort the keys of a transposed tensor. `model/transposing.py` describes the buckets.

An entry lies in its bucket as one *record*, which has a word for the key and then the words of the value. Writing it is
likely to miss the cache, and separate arrays of keys and values would miss it twice.

Pages are numbered, and so are the places in them. Each bucket begins with an imaginary page that counts as full and has
the bucket's own number. The pages in the pool come after those. A bucket's *cursor* is the place after its last record,
and a page's *link* is the next page of its bucket.
"""

from typing import Any

from numpy import int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, kernel, prefetch
from tensor_engine.kernels.loops import Loop, Pointer, after, element_bytes

_AHEAD = 32  # The places of entries are prefetched this many entries ahead.
_PAGES_AHEAD = 4
_LINE = 64  # This is the size of a cache line in bytes.
_1 = uint64(1)


@Loop
def append_to_buckets(
    count: Pointer,
    keys: Pointer,
    values: Pointer,
    state: Pointer,
    sizes: Pointer,
    cursors: Pointer,
    links: Pointer,
    records: Pointer,
) -> None:
    """Append ``count[0]`` entries to the buckets for their ranges of keys, and set the count to 0.

    A bucket is a linked list of pages in `records`. `cursors` has each bucket's end, and `links` each page's successor.
    `state` has the number of entries in the buckets, the most that they may take, and the next free page. If the
    entries do not all fit, none is appended. The most then becomes 0, so that no later ones overtake them.

    `sizes` has the number of buckets, the logarithm of a page's length, the words of a value, and an `inverse` and a
    `shift` with which a key's bucket is ``key * inverse >> 64 >> shift``. A record keeps as many low bits of its key as
    fit a word, and then the words of its value.
    """
    length, free = count[0], uint64(state[2])
    if state[0] + length > state[1]:
        state[1] = 0
        return
    bits, inverse, shift = sizes[1], sizes[3], sizes[4]
    is_double = element_bytes(values) == 8 and sizes[2] > 1  # The compiler can see that narrower values have one word.
    size, mask, imaginary = uint64(2 + is_double), (_1 << bits) - _1, sizes[0] << bits
    for i in range(length):
        later = uint64(keys[min(i + _AHEAD, length - 1)])
        prefetch(records, (cursors[high_product(later, inverse) >> shift] - imaginary) * size)
        key = uint64(keys[i])
        bucket = high_product(key, inverse) >> shift
        place = uint64(cursors[bucket])
        if not place & mask:
            links[(place >> bits) - _1] = free
            place, free = free << bits, free + _1
            prefetch(records, (((free + uint64(_PAGES_AHEAD)) << bits) - imaginary) * size)
        cursors[bucket], record = place + _1, after(records, int64((place - imaginary) * size))
        record[0], record[1] = key, values[i << is_double]
        if is_double:
            record[2] = values[2 * i + 1]
    count[0], state[0], state[2] = 0, state[0] + length, free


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
    records that are taken are removed from their rows. A bucket covers `group` consecutive keys. Return -1 if the keys
    do not ascend.
    """
    size, done, count, is_wrong = uint64(1 + len(width)), uint64(0), uint64(len(keys)), False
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
        for i in range(max(_1, done), done + length):
            is_wrong |= keys[i] < keys[i - _1]
        done, page = done + length, page + (pages[page, 1] == 0)
    return -1 if is_wrong else page
