"""Writing frames, which `unpacking.py` reads. docs/format.md describes them.

The kernel is compiled once for numbers of four bytes and once for those of eight. Numba widens every result to 64 bits,
so results are cast back at once, which lets vector instructions take twice as many short numbers.
"""

from typing import Any

import numpy as np
from numpy import int32, int64, uint64

from tensor_engine.kernels import BITS, FRAME, HEADER, STEPS, WHOLE, Array
from tensor_engine.kernels.jit import above, bit_length, inline, kernel, trailing_zeros, viewed

_POSITION = uint64(12)  # An exception's position in its frame takes this many bits.
_STRIDE = 17  # The width is chosen from a sample of the digits that lie this far apart.
_0, _1, _6, _63, _64 = map(uint64, (0, 1, 6, 63, 64))


@inline
def _whole(floats: Array, bits: Array, numbers: Array, signed: Any, floating: Any) -> bool:
    """Convert floats to integers, and return whether those give the same bits back."""
    exact, minus_zero = True, signed(1 << (8 * bits.itemsize - 1))
    for i in range(len(floats)):
        numbers[i] = number = int32(floats[i] if abs(floats[i]) < floating(2**30) else floating(0))
        exact &= (floating(number) == floats[i]) & (bits[i] != minus_zero)
    return exact


@inline
def _steps(keys: Array, numbers: Array) -> uint64:
    """Write the steps between keys, and return where they start. The first is like the second, to take no more bits."""
    later, rest = keys[1:], numbers[1:]
    for i in range(len(later)):
        rest[i] = later[i] - keys[i]
    numbers[0] = rest[0] if len(later) else 0
    return uint64(keys[0] - numbers[0])


@inline
def _best_width(digits: Array, count: uint64, most: uint64, penalty: int, tally: Array) -> uint64:
    for bits in range(len(tally)):
        tally[bits] = 0
    sampled = 0
    for i in range(0, count, _STRIDE):
        tally[bit_length(digits[uint64(i)])] += 1
        sampled += 1
    best, least, longer = most, sampled * int64(most), 0
    for width in range(int64(most) - 1, -1, -1):
        longer += tally[width + 1]
        cost = sampled * width + longer * (int64(_POSITION + most) - width + penalty)
        if cost < least:
            best, least = uint64(width), cost
    return best


@inline
def _put(words: Array, bit: uint64, value: uint64) -> None:
    """Write a value into words that are clear from `bit` on."""
    words[bit >> _6] |= value << (bit & _63)
    words[(bit >> _6) + _1] = value >> _1 >> (_63 - (bit & _63))


@inline
def _deal(digits: Array, lanes: uint64, width: uint64, mask: uint64, words: Array, at: uint64) -> None:
    """Write the low `width` bits of the digits into their lanes, and clear the word after those."""
    for i in range(lanes * width + _1):
        words[at + i] = 0
    for row in range(_64 if width else _0):
        place, offset = at + (row * width >> _6) * lanes, row * width & _63
        for i in range(lanes):
            words[place + i] |= (digits[row * lanes + i] & mask) << offset
        for i in range(lanes if offset + width > _64 else _0):
            words[place + lanes + i] = (digits[row * lanes + i] & mask) >> (_64 - offset)


@kernel
def pack(
    lines: Array, floats: Array, digits: Array, length: int, mode: int, penalty: int, words: Array, ends: Array
) -> None:
    """Write a chunk for each `length` numbers of the `lines`, and the word at which each chunk ends.

    The lines hold int32 or int64. `floats` is a view of them as floats, which are used if `mode` is WHOLE. `digits` is
    room for a frame of unsigned numbers of the same size. `words` needs the room of the numbers, and 70 more for each
    frame. An exception counts `penalty` bits beyond its size, for the time that it takes.
    """
    signed, unsigned = lines.dtype.type, digits.dtype.type
    numbers, positions, tally, at = viewed(digits, signed), np.empty(FRAME, np.uint16), np.empty(65, int64), _0
    for chunk in range(len(ends)):
        for line in range(len(lines)):
            stop = min((chunk + 1) * length, lines.shape[1])
            for first in range(chunk * length, stop, FRAME):
                raw = lines[line][first : min(first + FRAME, stop)]
                count, own, start = uint64(len(raw)), BITS, _0
                if mode == STEPS:
                    own, start = STEPS, _steps(raw, numbers)
                elif (
                    mode == WHOLE
                    and raw[0] & 63 == 0
                    and _whole(floats[line][first : first + len(raw)], raw, numbers, signed, floats.dtype.type)
                ):
                    own = WHOLE
                else:
                    for i in range(count):
                        numbers[i] = raw[i]

                least, changing = numbers[0], unsigned(0)
                for i in range(count):
                    least, changing = min(least, numbers[i]), unsigned(changing | (digits[i] ^ digits[0]))
                base, shift, used = uint64(least), trailing_zeros(changing) if changing else _0, unsigned(0)
                for i in range(count):
                    digits[i] = digit = unsigned(digits[i] - base)
                    used = unsigned(used | digit)
                for i in range(count if shift else _0):
                    digits[i] >>= shift
                most, lanes, exceptions = bit_length(used >> shift), (count + _63) >> _6, _0
                for i in range(count, lanes * _64):
                    digits[i] = 0
                width = _best_width(digits, count, most, penalty, tally)
                for row in range(lanes if width < most else _0):
                    longer = above(digits, row * _64, (_1 << width) - _1)
                    while longer:
                        positions[exceptions] = row * _64 + trailing_zeros(longer)
                        exceptions, longer = exceptions + _1, longer & (longer - _1)
                if exceptions * (_POSITION + most - width) > (most - width) * count:  # The sample was misleading.
                    width, exceptions = most, _0

                words[at] = uint64(own) | width << uint64(8) | shift << uint64(16) | most << uint64(24)
                words[at] |= exceptions << uint64(32)
                words[at + _1], words[at + uint64(2)] = base, start
                at += uint64(HEADER)
                _deal(digits, lanes, width, ~_0 >> ((_64 - width) & _63), words, at)
                bit = (at + lanes * width) << _6
                for i in range(exceptions):
                    _put(words, bit, uint64(positions[i]))
                    _put(words, bit + _POSITION, digits[positions[i]] >> width)
                    bit += _POSITION + most - width
                at = (bit + _63) >> _6
        ends[chunk] = at
