"""Reading frames, which hold numbers in as few bits as most of them need. docs/format.md describes a frame.

Digits are dealt out to lanes, so that neighbours lie at the same bits of neighbouring words, and a loop over them
compiles to vector instructions. Each kernel takes its numbers as bytes, so that it is compiled once for all types.
"""

import numpy as np
from numpy import float32, float64, int32, uint32, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, running_sums, viewed

FRAME = 4096  # numbers, whose digits stay in the first-level cache
HEADER = 3  # words
BITS, WHOLE, STEPS = 16, 17, 18  # what a frame's integers are

_POSITION = uint64(12)  # bits
_0, _1, _6, _63, _64 = map(uint64, (0, 1, 6, 63, 64))


@inline
def _mask(width: uint64) -> uint64:
    return ~_0 >> (_64 - width) if width else _0


@inline
def _get(words: Array, bit: uint64, width: uint64) -> uint64:
    low, high = words[bit >> _6], words[(bit + width - _1) >> _6]
    return (low >> (bit & _63) | high << _1 << (_63 - (bit & _63))) & _mask(width)


@inline
def _read_digits(
    words: Array, at: uint64, lanes: uint64, width: uint64, more: uint64, count: uint64, digits: Array
) -> None:
    """A frame's, with its `count` exceptions, which have `more` bits."""
    mask = _mask(width)
    for i in range(_0 if width else lanes * _64):
        digits[i] = 0
    for row in range(_64 if width else _0):
        low, offset = at + (row * width >> _6) * lanes, row * width & _63
        if offset + width <= _64:
            for i in range(lanes):
                digits[row * lanes + i] = words[low + i] >> offset & mask
        else:
            for i in range(lanes):
                digits[row * lanes + i] = (words[low + i] >> offset | words[low + lanes + i] << (_64 - offset)) & mask
    bit, size = (at + lanes * width) << _6, _POSITION + more
    for _ in range(count):
        both = _get(words, bit, min(size, _64))
        high = both >> _POSITION if size <= _64 else _get(words, bit + _POSITION, more)
        digits[both & uint64(FRAME - 1)] |= high << width
        bit += size


@inline
def _add_up(steps: Array, total: uint32) -> None:
    whole = len(steps) - len(steps) % 16
    for i in range(0, whole, 16):
        total = running_sums(steps, uint64(i), total)
    for i in range(whole, len(steps)):
        steps[i] = total = uint32(total + steps[i])


@kernel
def unpack(words: Array, chunks: Array, row_bytes: int, size: int, data: Array) -> bool:
    """Undo `pack` for some chunks. False if one is not made of frames.

    A row of `chunks` has the bytes of `words` at which one starts and stops, and the entries at which it does.
    An entry has `row_bytes` in each row of `data`.
    """
    digits = np.empty(FRAME, uint64)
    narrow = viewed(digits, uint32)
    for chunk in range(len(chunks)):
        at, stop = uint64(chunks[chunk, 0] // 8), uint64(chunks[chunk, 1] // 8)
        for line in range(len(data)):
            for first in range(chunks[chunk, 2] * row_bytes, chunks[chunk, 3] * row_bytes, FRAME * size):
                raw = data[line][first : min(first + FRAME * size, chunks[chunk, 3] * row_bytes)]
                if at + uint64(HEADER) > stop:
                    return False
                head, base, total, byte = words[at], words[at + _1], words[at + uint64(2)], uint64(255)
                mode, width, shift = head & byte, head >> uint64(8) & byte, head >> uint64(16) & _63
                most, exceptions, count = head >> uint64(24) & byte, head >> uint64(32), uint64(len(raw) // size)
                lanes = (count + _63) >> _6
                at += uint64(HEADER)
                bit = (at + lanes * width) << _6
                if width + uint64(exceptions > 0) > most or most > _64:
                    return False
                if bit + exceptions * (_POSITION + most - width) > stop << _6:
                    return False

                if size == 4:
                    _read_digits(words, at, lanes, width, most - width, exceptions, narrow)
                    short, singles, scale, least = (
                        viewed(raw, uint32),
                        viewed(raw, float32),
                        uint32(_1 << shift),
                        uint32(base),
                    )
                    for i in range(count if mode == WHOLE else _0):
                        singles[i] = int32(narrow[i] * scale + least)
                    for i in range(_0 if mode == WHOLE else count):
                        short[i] = narrow[i] * scale + least
                    if mode == STEPS:
                        _add_up(short, uint32(total))
                else:
                    _read_digits(words, at, lanes, width, most - width, exceptions, digits)
                    long, doubles = viewed(raw, uint64), viewed(raw, float64)
                    for i in range(count if mode == STEPS else _0):
                        long[i] = total = total + ((digits[i] << shift) + base)
                    for i in range(count if mode == WHOLE else _0):
                        doubles[i] = int32((digits[i] << shift) + base)
                    for i in range(count if mode == BITS else _0):
                        long[i] = (digits[i] << shift) + base
                at = (bit + exceptions * (_POSITION + most - width) + _63) >> _6
                if not BITS <= mode <= STEPS:
                    return False
    return True
