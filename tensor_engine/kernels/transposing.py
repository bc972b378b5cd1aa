"""Compiled loops that sort the keys of a transposed tensor, which have one word.

A key's *digit* is its quotient by `group`. Keys with the same digit come in order, so a stable counting sort of the
digits is enough. It moves each entry as one *record*, which has a word for the key and then the words of the value.
A move is likely to miss the cache, and separate arrays of keys and values would miss it twice.
"""

from typing import Any

from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import high_product, kernel, prefetch

_AHEAD = 24  # entries whose places are asked of the memory before they are needed
_STEP = 16  # keys that vector instructions compare at once


@kernel
def move_to_records(
    keys: Array, values: Array, width: Any, inverse: uint64, shift: uint64, low: uint64, ends: Array, records: Array
) -> None:
    """Write the entries as records in the stable order of their digits, and where each digit's records end.

    A digit is the high product of a key and `inverse`, shifted. `ends` is clear, and has a place for each digit from
    `low` on. A record keeps only as many low bits of its key as a word has.
    """
    for i in range(len(keys)):
        ends[(high_product(uint64(keys[i]), inverse) >> shift) - low] += 1
    total = 0
    for i in range(len(ends)):
        ends[i], total = total, total + ends[i]
    size, last = uint64(1 + len(width)), len(keys) - 1
    for i in range(len(keys)):
        later = uint64(keys[uint64(min(i + _AHEAD, last))])
        prefetch(records, ends[(high_product(later, inverse) >> shift) - low] * size)
        key = uint64(keys[i])
        digit = (high_product(key, inverse) >> shift) - low
        place = ends[digit]
        ends[digit], records[place * size] = place + 1, key
        for word in range(len(width)):
            records[place * size + uint64(1 + word)] = values[uint64(i * len(width) + word)]


@kernel
def split_records(
    records: Array, width: Any, start: int, ends: Array, origin: uint64, group: uint64, keys: Array, values: Array
) -> None:
    """Fill keys and values from the records that follow `start`.

    If keys are longer than a word of a record, their high bits are found from their digits. `ends` then begins with the
    digit of the first record, whose least possible key is `origin`. Otherwise it is empty.
    """
    size = 1 + len(width)
    some = records[start * size :]
    for i in range(len(keys)):
        keys[i] = some[uint64(i * size)]
        for word in range(len(width)):
            values[uint64(i * len(width) + word)] = some[uint64(i * size + 1 + word)]
    done = uint64(0)
    for end in ends:
        stop = uint64(min(end - start, len(keys)))
        for i in range(done, stop):
            keys[i] = origin + ((keys[i] - origin) & uint64(2**32 - 1))
        done, origin = stop, origin + group


@kernel
def describe_stretches(keys: Array, group: uint64, owner: int, table: Array, count: int) -> int:
    """Add a row to `table` for each stretch of sorted keys with one digit, after the `count` rows that are in use.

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
