"""Packing numbers into as few bits as most of them need. docs/format.md describes a frame.

Digits are dealt out to lanes, so that neighbours lie at the same bits of neighbouring words, and a loop over them
compiles to vector instructions. Each kernel takes its numbers as bytes, so that it is compiled once for all types.
"""

import numpy as np
from numpy import float32, float64, int32, int64, uint64

from tensor_engine.kernels import BITS, FRAME, HEADER, STEPS, WHOLE, Array
from tensor_engine.kernels.jit import bit_length, inline, kernel, trailing_zeros, viewed

_POSITION = uint64(12)  # bits
_STRIDE = 17  # between the digits that the width is chosen by
_0, _1, _6, _63, _64 = map(uint64, (0, 1, 6, 63, 64))


@inline
def _mask(width: uint64) -> uint64:
    return ~_0 >> (_64 - width) if width else _0


@inline
def _whole(floats: Array, bits: Array, sign: int, numbers: Array) -> bool:
    """Convert floats to integers. False unless those give the same bits back."""
    exact = True
    for i in range(len(floats)):
        numbers[i] = number = int32(floats[i] if abs(floats[i]) < 2**30 else 0)
        exact &= (number == floats[i]) & (bits[i] != sign)
    return exact


@inline
def _steps(keys: Array, numbers: Array, kind: type) -> uint64:
    """The first step is made like the second, so that it takes no more bits. Returns where it starts."""
    later, rest = keys[1:], numbers[1:]
    for i in range(len(later)):
        rest[i] = kind(later[i] - keys[i])
    numbers[0] = rest[0] if len(rest) else 0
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
    """Into words that are clear from that bit on."""
    words[bit >> _6] |= value << (bit & _63)
    words[(bit >> _6) + _1] = value >> _1 >> (_63 - (bit & _63))


@kernel
def pack(data: Array, size: int, mode: int, penalty: int, words: Array) -> int:
    """Write each row of `data`, whose numbers have `size` bytes (4 or 8), as frames. Returns the words in use.

    WHOLE says that the numbers are floats. `words` needs the room of the numbers, and 70 more for each frame.
    An exception counts `penalty` bits beyond its size, for the time that it takes.
    """
    numbers, positions, tally = np.empty(FRAME, int64), np.empty(FRAME, np.uint16), np.empty(65, int64)
    digits, at = viewed(numbers, uint64), _0
    for line in range(len(data)):
        for first in range(0, data.shape[1], FRAME * size):
            raw = data[line][first : first + FRAME * size]
            count, own, start = uint64(len(raw) // size), BITS, _0
            if size == 4:
                short = viewed(raw, int32)
                if mode == STEPS:
                    own, start = STEPS, _steps(short, numbers, int32)
                elif mode == WHOLE and short[0] & 63 == 0 and _whole(viewed(raw, float32), short, -(2**31), numbers):
                    own = WHOLE
                else:
                    for i in range(count):
                        numbers[i] = short[i]
            else:
                long = viewed(raw, int64)
                if mode == STEPS:
                    own, start = STEPS, _steps(long, numbers, int64)
                elif mode == WHOLE and long[0] & 63 == 0 and _whole(viewed(raw, float64), long, -(2**63), numbers):
                    own = WHOLE
                else:
                    for i in range(count):
                        numbers[i] = long[i]

            least, changing = numbers[0], _0
            for i in range(count):
                least, changing = min(least, numbers[i]), changing | (digits[i] ^ digits[0])
            base, shift, used = uint64(least), trailing_zeros(changing) if changing else _0, _0
            for i in range(count):
                digits[i] = (digits[i] - base) >> shift
                used |= digits[i]
            most, lanes, exceptions = bit_length(used), (count + _63) >> _6, _0
            for i in range(count, lanes * _64):
                digits[i] = 0
            width = _best_width(digits, count, most, penalty, tally)
            mask = _mask(width)
            for row in range(lanes if width < most else _0):
                longer = _0
                for i in range(_64):
                    longer |= uint64(digits[row * _64 + i] > mask) << i
                while longer:
                    positions[exceptions] = row * _64 + trailing_zeros(longer)
                    exceptions, longer = exceptions + _1, longer & (longer - _1)
            if exceptions * (_POSITION + most - width) > (most - width) * count:  # The sample was misleading.
                width, mask, exceptions = most, _mask(most), _0

            words[at] = uint64(own) | width << uint64(8) | shift << uint64(16) | most << uint64(24)
            words[at] |= exceptions << uint64(32)
            words[at + _1], words[at + uint64(2)] = base, start
            at += uint64(HEADER)
            for i in range(lanes * width + _1):
                words[at + i] = 0
            for row in range(_64 if width else _0):
                place, offset = at + (row * width >> _6) * lanes, row * width & _63
                for i in range(lanes):
                    words[place + i] |= (digits[row * lanes + i] & mask) << offset
                for i in range(lanes if offset + width > _64 else _0):
                    words[place + lanes + i] = (digits[row * lanes + i] & mask) >> (_64 - offset)
            bit = (at + lanes * width) << _6
            for i in range(exceptions):
                _put(words, bit, uint64(positions[i]))
                _put(words, bit + _POSITION, digits[positions[i]] >> width)
                bit += _POSITION + most - width
            at = (bit + _63) >> _6
    return int(at)
