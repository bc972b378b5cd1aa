"""Compiled loops that compare keys. Keys of any width arrive as `flat_rows` gives them."""

from typing import Any

import numpy as np
from numpy import uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import (
    brief_kernel,
    inline,
    kernel,
    prefetch,
    subroutine,
    trailing_zeros,
    viewed,
)
from tensor_engine.kernels.loops import copy_memory
from tensor_engine.kernels.rows import copy_row, copy_rows, differ, leading, less

_SHORT = 16  # This is the longest stretch that insertion sort handles.
_STRETCH = 512
_AHEAD = 24  # Rows are prefetched this many places ahead.


@kernel
def is_sorted(keys: Array, width: Any) -> bool:
    count = len(keys) // len(width)
    for start in range(1, count, _STRETCH):  # Without a way out, the inner loop compiles to vector instructions.
        descends = False
        for i in range(start, min(start + _STRETCH, count)):
            descends |= less(keys, i, keys, i - 1, width)
        if descends:
            return False
    return True


@kernel
def extremes(keys: Array, width: Any, least: Array, greatest: Array) -> None:
    """Write the least and the greatest of the flattened `keys`, each of which has ``len(width)`` words."""
    if len(width) == 1:
        low = high = keys[0]
        for i in range(len(keys)):
            low, high = min(low, keys[uint64(i)]), max(high, keys[uint64(i)])
        least[0], greatest[0] = low, high
        return
    copy_row(keys, 0, least, 0, width)
    copy_row(keys, 0, greatest, 0, width)
    for i in range(1, len(keys) // len(width)):
        if less(keys, i, least, 0, width):
            copy_row(keys, i, least, 0, width)
        elif less(greatest, 0, keys, i, width):
            copy_row(keys, i, greatest, 0, width)


@inline
def _bisect(keys: Array, low: int, high: int, wanted: Array, j: int, width: Any) -> int:
    while low < high:
        middle = (low + high) // 2
        if less(keys, middle, wanted, j, width):
            low = middle + 1
        else:
            high = middle
    return low


@brief_kernel
def search(keys: Array, width: Any, wanted: Array, positions: Array) -> None:
    for j in range(len(positions)):
        positions[j] = _bisect(keys, 0, len(keys) // len(width), wanted, j, width)


@kernel
def locate(keys: Array, width: Any, wanted: Array, positions: Array, found: Array) -> None:
    """Search the sorted `keys` for the sorted keys `wanted`. Each key has ``len(width)`` words.

    `positions` gets the index at which each would be inserted, and `found` whether it is already there. The search
    gallops from the last position, so that both few and many wanted keys are cheap.
    """
    low, count = 0, len(keys) // len(width)
    for j in range(len(positions)):
        high, step = low, 1
        while high < count and less(keys, high, wanted, j, width):
            low = high + 1
            high += step
            step *= 2
        positions[j] = low = _bisect(keys, low, min(high, count), wanted, j, width)
        found[j] = low < count and not differ(keys, low, wanted, j, width)


@kernel
def drop_repeats(keys: Array, width: Any) -> int:
    """Move one copy of each of the sorted, non-empty `keys` to the front, and return how many distinct keys there are.

    Each key has ``len(width)`` words.
    """
    count, total = 1, len(keys) // len(width)
    address, key_bytes = np.intp(keys.ctypes.data), keys.itemsize * len(width)
    for start in range(1, total, _STRETCH):  # Most stretches have no repeat, which vector instructions can tell.
        stop, distinct = min(start + _STRETCH, total), differ(keys, start, keys, count - 1, width)
        for i in range(start + 1, stop):
            distinct &= differ(keys, i, keys, i - 1, width)
        if distinct:
            copy_memory(
                address + start * key_bytes, address + count * key_bytes, (stop - start) * key_bytes * (count < start)
            )
            count += stop - start
            continue
        is_new = differ(keys, start, keys, count - 1, width)
        for i in range(start, stop):
            copy_row(keys, i, keys, count, width)
            count += is_new
            is_new = differ(keys, min(i + 1, stop - 1), keys, i, width)
    return count


@kernel
def sort_by_bitmap(keys: Array, low: uint64, bitmap: Array) -> int:
    """Sort `keys` in place and drop the repeats, and return how many distinct keys are left at the front.

    `bitmap` is a work array. It must be clear, and have a bit for each possible key from `low` on.
    """
    for i in range(len(keys)):
        bit = uint64(keys[i]) - low
        bitmap[bit >> uint64(6)] |= uint64(1) << (bit & uint64(63))
    count = uint64(0)
    for word in bitmap:
        while word:
            keys[count] = low + trailing_zeros(word)
            word &= word - uint64(1)
            count += uint64(1)
        low += uint64(64)
    return int(count)


@kernel
def count_groups(keys: Array, width: Any) -> int:
    count, later = 1, keys[len(width) :]
    for i in range(len(later) // len(width)):
        count += differ(later, i, keys, i, width)
    return count


@kernel
def group_starts(keys: Array, width: Any, starts: Array) -> None:
    """Fill `starts` with the index of the first key of each run of equal neighbours in `keys`.

    `keys` is flattened, and each key has ``len(width)`` words. `starts` needs one spare element after the last run's.
    That is only scratch space, and does not get the end of the keys.
    """
    starts[0] = 0
    count = uint64(1)
    for i in range(1, len(keys) // len(width)):
        starts[count] = i
        count += uint64(differ(keys, i, keys, i - 1, width))


@kernel
def pack(keys: Array, width: Any, word: int, shift: uint64, base: uint64, row_bits: uint64, packed: Array) -> None:
    """Write to `packed` one sortable word for each key: its leading bits, and its row number in the low `row_bits`.

    The leading bits are those from bit `shift` of the key's `word` upward, less `base`. Each key has ``len(width)``
    words.
    """
    for i in range(len(packed)):
        packed[i] = (leading(keys, i, width, word, shift, base) << row_bits) | uint64(i)


@kernel
def choose_buckets(
    keys: Array, width: Any, word: int, shift: uint64, base: uint64, digits: int, most: int, buckets: Array
) -> Array:
    """Divide keys into buckets of ascending ranges. Write each key's bucket to `buckets`, and return their sizes.

    A key's digit is its bits from bit `shift` of its `word` upward, less `base`, and is below `digits`. A bucket has
    consecutive digits, and has more than `most` keys only if they all have one digit. `most` must be large enough for
    256 buckets to do.
    """
    counts, of_digit, lengths = np.zeros(digits, np.int64), np.empty(digits, np.uint8), np.zeros(256, np.int64)
    for i in range(len(buckets)):
        counts[leading(keys, i, width, word, shift, base)] += 1
    bucket = 0
    for digit in range(digits):
        if counts[digit] and lengths[bucket] and lengths[bucket] + counts[digit] > most:
            bucket += 1
        of_digit[digit] = bucket
        lengths[bucket] += counts[digit]
    for i in range(len(buckets)):
        buckets[i] = of_digit[leading(keys, i, width, word, shift, base)]
    return lengths[: bucket + 1]


@kernel
def scatter(source: Array, width: Any, buckets: Array, places: Array, target: Array) -> None:
    """Copy the rows of `source` to `target`, grouped by their `buckets`. Each row has ``len(width)`` elements.

    `places` has the row of `target` at which each bucket starts, and is overwritten.
    """
    for i in range(len(buckets)):
        place = places[buckets[i]]
        places[buckets[i]] = place + 1
        copy_row(source, i, target, place, width)


@kernel
def take(source: Array, width: Any, rows: Array, target: Array) -> None:
    for i in range(len(rows)):
        prefetch(source, uint64(rows[uint64(min(i + _AHEAD, len(rows) - 1))] * len(width)))
        copy_row(source, rows[uint64(i)], target, i, width)


@kernel
def join_slices(addresses: Array, starts: Array, stops: Array, row_bytes: int, target: Array) -> None:
    place = np.intp(target.ctypes.data)
    for i in range(len(addresses)):
        nbytes = (stops[i] - starts[i]) * row_bytes
        copy_memory(addresses[i] + starts[i] * row_bytes, place, nbytes)
        place += nbytes


@kernel
def insert(
    keys: Array, values: Array, new_keys: Array, new_values: Array, out: Array, out_values: Array, width: Any, row: Any
) -> int:
    """Merge sorted new entries with sorted old ones into `out` and `out_values`, and return the number written.

    A key that is in both gets its new value. A key has ``len(width)`` words, and a value has ``len(row)``.
    """
    done, written, count = 0, 0, len(keys) // len(width)
    for new in range(len(new_keys) // len(width)):
        while done + _SHORT <= count and less(keys, done + _SHORT - 1, new_keys, new, width):
            copy_rows(keys, done, out, written, width, _SHORT)
            copy_rows(values, done, out_values, written, row, _SHORT)
            done, written = done + _SHORT, written + _SHORT
        while done < count and less(keys, done, new_keys, new, width):
            copy_row(keys, done, out, written, width)
            copy_row(values, done, out_values, written, row)
            done, written = done + 1, written + 1
        copy_row(new_keys, new, out, written, width)
        copy_row(new_values, new, out_values, written, row)
        done, written = done + (done < count and not differ(keys, done, new_keys, new, width)), written + 1
    copy_rows(keys, done, out, written, width, count - done)
    copy_rows(values, done, out_values, written, row, count - done)
    return written + count - done


@kernel
def unpack(packed: Array, base: uint64, row_bits: uint64, keys: Array) -> None:
    """Split each word of `packed` into a key and a row number, which is in its low `row_bits`.

    The upper bits plus `base` are written to `keys`, and only the row number stays in `packed`.
    """
    mask = (uint64(1) << row_bits) - uint64(1)
    for i in range(len(packed)):
        keys[i] = (packed[i] >> row_bits) + base
        packed[i] &= mask


@subroutine
def _sort_rows(keys: Array, width: Any, rows: Array) -> None:
    """Sort the indices `rows` in place by the `keys` that they point to, with a stable merge sort."""
    for i in range(1, len(rows)):
        row, j = rows[i], i
        while j % _SHORT and less(keys, row, keys, rows[j - 1], width):
            rows[j] = rows[j - 1]
            j -= 1
        rows[j] = row
    half = _SHORT
    while half < len(rows):
        for start in range(0, len(rows) - half, 2 * half):
            right, stop = start + half, min(start + 2 * half, len(rows))
            if less(keys, rows[right], keys, rows[right - 1], width):
                left = rows[start:right].copy()
                taken, out = 0, start
                while taken < half:
                    if right < stop and less(keys, rows[right], keys, left[taken], width):
                        rows[out] = rows[right]
                        right += 1
                    else:
                        rows[out] = left[taken]
                        taken += 1
                    out += 1
        half *= 2


@kernel
def settle_ties(packed: Array, row_bits: uint64, keys: Array, width: Any) -> None:
    """Finish an argsort of `keys` that has compared only their leading bits, leaving the row numbers in `packed`.

    Each word of the sorted `packed` has a key's leading bits above its row number, which takes `row_bits`. Rows whose
    leading bits are equal are put in the order of their whole keys.
    """
    mask = (uint64(1) << row_bits) - uint64(1)
    rows = viewed(packed, np.int64)
    start, prefix = 0, packed[0] >> row_bits
    for i in range(len(packed)):
        word = packed[uint64(i)]
        if word >> row_bits != prefix:
            if i - start > 1:
                _sort_rows(keys, width, rows[start:i])
            start, prefix = i, word >> row_bits
        packed[uint64(i)] = word & mask
    _sort_rows(keys, width, rows[start:])


@kernel
def accumulate(keys: Array, width: Any) -> None:
    """Decode delta-encoded `keys` in place, by a wrapping running sum of each of their ``len(width)`` words."""
    for word in range(0, len(width), 2):  # Words are taken two at a time, so that their sums stay in registers.
        one = other = uint64(0)
        for i in range(len(keys) // len(width)):
            place = uint64(i * len(width) + word)
            keys[place] = one = one + uint64(keys[place])
            if word + 1 < len(width):
                keys[place + uint64(1)] = other = other + uint64(keys[place + uint64(1)])


@kernel
def counting_sort(
    digits: Array, low: uint64, ends: Array, given: tuple[Array, Array], moved: tuple[Array, Array]
) -> None:
    """Copy the two vectors `given` to the two vectors `moved`, stably sorted by `digits`, which has an integer per row.

    `ends` must be zeros, with an element for each digit from `low` on. It gets the position at which each digit's rows
    end.
    """
    (one, other), (first, second) = given, moved
    for i in range(len(digits)):
        ends[uint64(digits[i]) - low] += 1
    total = 0
    for i in range(len(ends)):
        ends[i], total = total, total + ends[i]
    for i in range(len(digits)):
        ahead = uint64(ends[uint64(digits[uint64(min(i + _AHEAD, len(digits) - 1))]) - low])
        prefetch(first, ahead)
        prefetch(second, ahead)
        digit = uint64(digits[i]) - low
        place = ends[digit]
        first[place], second[place], ends[digit] = one[i], other[i], place + 1
