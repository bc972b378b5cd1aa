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
from tensor_engine.kernels.jit import high_product, inline, kernel, prefetch
from tensor_engine.kernels.loops import Loop, Pointer, after, call_loop, copy_memory, element_bytes, retyped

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
def _end_of_group(keys: Pointer, start: int, stop: int, last: uint64) -> int:
    """Return the position of the first of the sorted keys that is greater than `last`, or else `stop`."""
    for step in _STEP * _STEP, _STEP:
        while start + step <= stop and keys[start + step - 1] <= last:
            start += step
    if start + _STEP > stop:
        while start < stop and keys[start] <= last:
            start += 1
        return start
    inside = 0
    for i in range(_STEP):  # Counting needs no branch that the processor would have to guess.
        inside += keys[start + i] <= last
    return start + inside


@Loop
def merge_groups(
    heads: Pointer,
    runs: Pointer,
    run_count: int,
    group: int,
    unpack_next: int,
    spare: Pointer,
    keys: Pointer,
    values: int,
    value_bytes: int,
    length: int,
    state: Pointer,
) -> None:
    """Merge sorted runs into `length` `keys` and `values`, by copying whole ranges of `group` consecutive keys.

    Within a range, the runs are taken in turn. No run has a key left that is below its item of `heads`. Its row of
    `runs` has the start and the stop of the entries that are at hand, the addresses of their keys and values, and the
    address of a cursor with which the loop `unpack_next` gets more. A run that has ended has a negative stop.

    ``state[0]`` is the number of entries that are filled, and is advanced. If the loop stops early, ``state[1]`` is the
    run that needs more input, or has a damaged frame. It is -1 if the runs' order does not sort the keys.
    """
    size, key_bytes = uint64(group), element_bytes(keys)
    while True:
        least = heads[0]
        for run in range(run_count):
            least = min(least, heads[run])
        last = least + min(size - _1 - least % size, ~least)
        for run in range(run_count):
            row = after(runs, 5 * run)
            while heads[run] <= last and row[1] >= 0:
                if row[0] == row[1]:
                    row[0], state[1] = 0, run
                    call_loop(unpack_next, (after(row, 1), row[4], spare))
                    if row[1] <= 0:
                        return
                own, start, done = retyped(row[2], keys), row[0], state[0]
                if done and own[start] <= keys[done - 1]:
                    state[1] = -1
                    return
                row[0] = stop = _end_of_group(own, start, min(row[1], start + length - done), last)
                copy_memory(after(own, start), after(keys, done), (stop - start) * key_bytes)
                copy_memory(row[3] + start * value_bytes, values + done * value_bytes, (stop - start) * value_bytes)
                heads[run], state[0] = own[min(stop, row[1] - 1)], done + stop - start
                if state[0] == length:
                    return
