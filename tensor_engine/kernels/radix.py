"""A radix sort of keys of any width.

A long stretch is distributed by its leading bits into stretches that fit the cache. Such a stretch is sorted on
a few more leading bits than it takes to tell uniform keys apart, in two counting passes, and the keys that are
still out of order are settled by insertion. Bits are counted from each stretch's own least key, so that skew
costs further rounds only for the keys that are crowded.

A wide key is seen through a window of 64 bits, which moves down as the keys of a stretch come to share more.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import llvmlite.binding
import numpy as np
from numpy import int64, uint32, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import bit_length, inline, kernel, pointer_to, subroutine
from tensor_engine.kernels.loops import Loop, Pointer, after, copy_memory, element_bytes, retyped
from tensor_engine.kernels.rows import copy_row, leading, less

CACHED = 2**17  # This is the longest stretch that is sorted without being distributed first.
_BUCKET_BITS = 13  # Distribution aims at stretches of two to the power of this many keys.
_FAN_BITS = 9
_DIGIT_BITS = 11
_SHORT = 32  # This is the longest stretch that insertion handles.
_COARSE = 8  # A range of fewer bits than this says too little about the bits below it.
_1 = uint64(1)

host_processor = functools.cache(llvmlite.binding.get_host_cpu_name)


@inline
def _seen(keys: Pointer, i: int, width: Any, lowest: int, base: uint64) -> uint64:
    """Return the 64 bits of key `i` from bit `lowest` upward, less `base`."""
    lowest *= len(width) > 1  # This lets the compiler see that it is 0 for keys of one word.
    return leading(keys, i, width, len(width) - 1 - (lowest >> 6), uint64(lowest & 63), base)


@subroutine
def _fit(keys: Pointer, count: int, width: Any, lowest: int, base: uint64) -> tuple[int, uint64, int]:
    """Choose the 64 bits of some keys that a radix sort looks at next: the lowest that still tell their whole range.

    Such a window is a key's bits from bit `lowest` upward, less `base`. Given the current one, return the new `lowest`
    and `base`, and how many bits of the window are in use.
    """
    while True:
        least, greatest = ~uint64(0), uint64(0)
        for i in range(count):
            seen = _seen(keys, i, width, lowest, base)
            least, greatest = min(least, seen), max(greatest, seen)
        bits = int(int64(bit_length(greatest - least)))
        step = min(lowest, 63, 64 - bits)
        lowest, base = lowest - step, (base + least) << uint64(step)
        if bits >= _COARSE or not step:
            return lowest, base, bits + step


@subroutine
def _insert(keys: Pointer, width: Any, start: int, stop: int) -> None:
    for i in range(start + 1, stop):
        j = i
        while j > start and less(keys, j, keys, j - 1, width):
            for word in range(j * len(width), (j + 1) * len(width)):
                here, before = uint64(word), uint64(word - len(width))
                keys[here], keys[before] = keys[before], keys[here]
            j -= 1


@subroutine
def _ordered_up_to(keys: Pointer, count: int, width: Any, i: int) -> int:
    """Return the position of the first key from `i` on that is less than the one before it, or else `count`."""
    while i < count and not less(keys, i, keys, i - 1, width):
        i += 1
    return i


@subroutine
def _count(
    keys: Pointer,
    count: int,
    width: Any,
    starts: Pointer,
    lowest: int,
    base: uint64,
    shift: int,
    size: int,
    digits: int,
) -> None:
    """Count keys by digit for a radix sort, and write to `starts` the position at which each digit's keys will begin.

    A digit is `size` bits from bit `shift` of a key's window, which is its bits from `lowest` upward, less `base`. If
    `digits` is 2, a second table follows for the next higher digit.
    """
    length, total = 1 << size, 0
    for digit in range(digits * length):
        starts[digit] = 0
    upper, mask = after(starts, length), uint64(length - 1)
    for i in range(count * (digits == 1)):
        starts[_seen(keys, i, width, lowest, base) >> uint64(shift)] += 1
    for i in range(count * (digits == 2)):
        both = _seen(keys, i, width, lowest, base) >> uint64(shift)
        starts[both & mask] += 1
        upper[both >> uint64(size)] += 1
    for digit in range(digits * length):
        starts[digit], total = total - count * (digit >> size), total + starts[digit]


@subroutine
def _scatter(
    source: Pointer,
    count: int,
    width: Any,
    starts: Pointer,
    lowest: int,
    base: uint64,
    shift: int,
    size: int,
    target: Pointer,
) -> None:
    """Do one pass of a radix sort: copy `count` keys from `source` to `target`, in the order of one digit.

    The digit is `size` bits from bit `shift` of a key's window, which is its bits from `lowest` upward, less `base`.
    `starts` has where each digit's keys begin, and is left at their ends.
    """
    for i in range(count):
        digit = int64(_seen(source, i, width, lowest, base) >> uint64(shift)) & (1 << size) - 1
        place = starts[digit]
        copy_row(source, i, target, place, width)
        starts[digit] = place + 1


@inline
def _push(top: Pointer, start: int, stop: int, moved: int, lowest: int, base: uint64) -> int:
    """Write a range of keys that is still to be sorted at the `top` of a stack, and return the elements written.

    `moved` says whether the keys lie in the spare array. `lowest` and `base` say which of their bits were compared.
    """
    top[0], top[1], top[2], top[3], top[4] = start, stop, moved, lowest, base
    return 5


@subroutine
def _sort(
    keys: Pointer, total: int, width: Any, spare: Pointer, middle: Pointer, table: Pointer, stack: Pointer
) -> None:
    words = len(width)
    top = _push(stack, 0, total, 0, 64 * words - 64, uint64(0))
    while top:
        top -= 5
        start, moved, lowest, base = stack[top], stack[top + 2], stack[top + 3], uint64(stack[top + 4])
        count, home, away = stack[top + 1] - start, after(keys, start * words), after(spare, start * words)
        source = away if moved else home
        ordered = _ordered_up_to(source, count, width, 1)
        if ordered == count or count <= _SHORT:
            copy_memory(away, home, moved * count * words * element_bytes(keys))
            _insert(home, width, 0, count * (ordered < count))
            continue
        lowest, base, bits = _fit(source, count, width, lowest, base)
        count_bits, is_long = int(int64(bit_length(uint64(count)))), count > CACHED
        if is_long:
            digits, size = 1, min(_FAN_BITS, count_bits - _BUCKET_BITS + 2, bits)
        else:
            digits, size = 2, min(_DIGIT_BITS, (count_bits + 7) >> 1, (bits + 1) >> 1)
        shift, target = max(0, bits - digits * size), (home if moved else away) if is_long else middle
        _count(source, count, width, table, lowest, base, shift, size, digits)
        _scatter(source, count, width, table, lowest, base, shift, size, target)
        if is_long:
            stop = start
            for digit in range(1 << size):
                if start + table[digit] > stop:
                    top += _push(after(stack, top), stop, start + table[digit], 1 - moved, lowest, base)
                    stop = start + table[digit]
            continue

        _scatter(middle, count, width, after(table, 1 << size), lowest, base, shift + size, size, home)
        i = _ordered_up_to(home, count, width, 1) if shift or lowest else count
        while i < count:  # Keys can still be out of order among those whose leading bits are equal.
            cut = uint64(shift)
            shared, first = _seen(home, i, width, lowest, base) >> cut, i - 1
            while first and _seen(home, first - 1, width, lowest, base) >> cut == shared:
                first -= 1
            while i < count and _seen(home, i, width, lowest, base) >> cut == shared:
                i += 1
            if i - first <= _SHORT:
                _insert(home, width, first, i)
            else:
                top += _push(after(stack, top), start + first, start + i, 0, lowest, base)
            i = _ordered_up_to(home, count, width, i)


@kernel
def _radix_sort(keys: Array, width: Any, spare: Array, middle: Array, table: Array, stack: Array) -> None:
    total = len(keys) // len(width)
    _sort(pointer_to(keys), total, width, pointer_to(spare), pointer_to(middle), pointer_to(table), pointer_to(stack))


def _stack_length(count: int, words: int) -> int:
    """Return the most numbers that the stack of a sort of `count` keys holds."""
    # The stretches that wait lie apart. They are ties within one cached stretch, or they come from the distributions
    # above it, of which each but the last narrows the range of the keys by at least six bits.
    return 5 * (1 + min(count, CACHED) // _SHORT + (count > CACHED) * (11 * words + 2 << _FAN_BITS))


def radix_sort(keys: Array, width: Any, spare: Array) -> None:
    """Sort fewer than 2**32 keys in place. `spare` must be as long as `keys`, unless there are at most `CACHED`."""
    middle, table = np.empty(min(len(keys), CACHED * len(width)), keys.dtype), np.empty(2 << _DIGIT_BITS, np.uint32)
    _radix_sort(keys, width, spare, middle, table, np.empty(_stack_length(len(keys) // len(width), len(width)), "i8"))


def room_to_sort(count: int) -> int:
    """Return how many words of room `sort_words` needs for up to `count` words."""
    return (1 << _DIGIT_BITS) + min(count, CACHED) + count * (count > CACHED) + _stack_length(count, 1)


@inline
def sort_words(words: Pointer, count: int, room: Pointer) -> None:
    """Sort fewer than 2**32 uint64 in place, from within a compiled loop. `room_to_sort` gives the length of `room`."""
    middle = after(room, 1 << _DIGIT_BITS)
    spare = after(middle, min(count, CACHED))
    stack = after(spare, count * (count > CACHED))
    _sort(words, count, (0,), spare, middle, retyped(room, uint32), retyped(stack, int64))


@Loop
def _order_pieces(keys: Pointer, edges: Pointer, pieces: int, ordered: Pointer, rows: Pointer, room: Pointer) -> None:
    for piece in range(pieces):
        start, count = edges[piece], edges[piece + 1] - edges[piece]
        own, packed = after(keys, start), retyped(after(rows, start), uint64)
        _, least, bits = _fit(own, count, (0,), 0, uint64(0))
        # Each key is packed above its row number. Low bits that do not fit are sorted next, among the keys that tie.
        row_bits = bit_length(uint64(count))
        mask = (_1 << row_bits) - _1
        dropped = uint64(max(0, bits + int64(row_bits) - 64))
        for i in range(count):
            packed[i] = uint64(own[i]) - least >> dropped << row_bits | uint64(i)
        sort_words(packed, count, room)
        first = 0
        for stop in range(1, count + 1 if dropped else 0):
            if stop == count or (packed[stop] ^ packed[first]) > mask:
                if stop - first > 1:
                    for i in range(first, stop):
                        row = packed[i] & mask
                        packed[i] = (uint64(own[row]) - least & (_1 << dropped) - _1) << row_bits | row
                    sort_words(after(packed, first), stop - first, room)
                first = stop
        for i in range(count):
            row = packed[i] & mask
            ordered[start + i], packed[i] = own[row], row + uint64(start)


def order_pieces(keys: Array, edges: Sequence[int], ordered: Array, rows: Array) -> None:
    """Sort each piece of `keys` stably into `ordered`, and write to `rows` the position that each key came from.

    Keys have one word, and there are fewer than 2**32. `edges` are where the pieces start, and where the last ends.
    """
    room = np.empty(room_to_sort(max(map(operator.sub, edges[1:], edges))), np.uint64)
    _order_pieces(keys, np.array(edges, np.int64), len(edges) - 1, ordered, rows, room)
