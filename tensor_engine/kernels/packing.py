"""Writing frames, which `unpacking.py` reads. docs/format.md describes them.

The loop is compiled once for numbers of four bytes and once for those of eight. Its passes over a frame take whole
vectors, so a short frame is copied, and padded with numbers which change no result.
"""

import operator
from typing import Any

from numpy import int64, uint16, uint64

from tensor_engine.kernels import BITS, FRAME, HEADER, STEPS, WHOLE
from tensor_engine.kernels.jit import bit_length, inline, trailing_zeros
from tensor_engine.kernels.loops import Loop, Pointer, after, aligned, call_loop, copy_memory, element_bytes, retyped
from tensor_engine.kernels.vectors import INT32, INT64, Memory, Variable, Vector, vector_code

_POSITION = 12  # An exception's position in its frame takes this many bits.
_STRIDE = 17  # The width is chosen from a sample of the digits that lie this far apart.
_LANES = 16
_0, _1 = uint64(0), uint64(1)


@vector_code
def _pad(numbers: Memory, value: Any) -> None:
    numbers.store(numbers.load(64).like(value))


@vector_code
def _steps(keys: Memory, count: Any, steps: Memory) -> None:
    """Write to `steps` the difference between each of `count` keys and the key before it.

    The first key has none before it, so it repeats the second one's difference, which takes no more bits.
    """
    first = keys.load(_LANES)
    steps.store((first.shuffled([1, *range(1, _LANES)])) - first.shuffled([0, *range(_LANES - 1)]))
    for i in keys.starts(keys.builder.sub(count, INT64(_LANES)), _LANES):
        later = keys.after(i).after(_LANES)
        steps.after(i).after(_LANES).store(later.load(_LANES) - later.after(-1).load(_LANES))


@vector_code
def _to_integers(floats: Memory, count: Any, integers: Memory) -> Any:
    """Convert `count` floats, which are given as their bits, to `integers`. Return zero if all were converted exactly.

    The result is not zero if any float has a fraction, is -0.0 or NaN, or has a magnitude of 2**30 or more.
    """
    lost = Variable(floats.load(_LANES).like(0))
    for i in floats.starts(count, _LANES):
        bits = floats.after(i).load(_LANES)
        given = bits.floats()
        fits = (bits & (1 << bits.size - 1) - 1).floats() < 2**30
        whole = given.like(0).where(fits, given).converted("fptosi", INT32)
        integers.after(i).store(whole.converted("sext", bits.element))
        lost.set(lost.get() | whole.converted("sitofp", given.element).bits() ^ bits)
    return lost.get().folded(operator.or_)


@vector_code
def _survey(numbers: Memory, count: Any, least: Memory) -> Any:
    """Write the minimum of `count` signed numbers to `least`, and return a mask of the bits in which they differ."""
    some = numbers.load(_LANES)
    lowest, changing, first = Variable(some), Variable(some.like(0)), some.like(numbers[0])
    for i in numbers.starts(count, _LANES):
        some = numbers.after(i).load(_LANES)
        lowest.set(lowest.get().signed_minimum(some))
        changing.set(changing.get() | some ^ first)
    least.store(first.like(lowest.get().folded(Vector.signed_minimum)).shuffled([0]))
    return changing.get().folded(operator.or_)


@vector_code
def _to_digits(numbers: Memory, count: Any, base: Any, shift: Any, digits: Memory, ahead: Memory) -> Any:
    """Write ``(number - base) >> shift`` to `digits` for `count` numbers, and return the bitwise OR of the results.

    Meanwhile, as many elements of `ahead` are prefetched.
    """
    used = Variable(numbers.load(_LANES).like(0))
    for i in numbers.starts(count, _LANES):
        digits.after(i).store(some := numbers.after(i).load(_LANES) - base >> shift)
        used.set(used.get() | some)
        for line in range(0, _LANES, 512 // ahead.size):
            ahead.after(i).after(line).fetch()
    return used.get().folded(operator.or_)


@vector_code
def _above(digits: Memory, limit: Any) -> Any:
    """Return a 64-bit mask that says which of the next 64 numbers in `digits` are greater than `limit`."""
    some = digits.load(64)
    return some.builder.bitcast(some.builder.icmp_unsigned(">", some.value, some.like(limit).value), INT64)


@vector_code
def _deal(digits: Memory, lanes: Any, width: Any, mask: Any, words: Memory) -> None:
    """Bit-pack 16 neighbouring columns of `digits`, a matrix of 64 rows and `lanes` columns, into `words`.

    Each number keeps its low `width` bits, which `mask` selects. Each column becomes `width` words, which lie `lanes`
    apart.
    """
    builder = words.builder
    word = Variable(words.load(_LANES).like(0))
    for row in digits.starts(INT64(64), 1):
        bit = builder.mul(row, width)
        offset = builder.and_(bit, INT64(63))
        some = (digits.after(builder.mul(row, lanes)).load(_LANES) & mask).resized(INT64)
        word.set(word.get() | some << offset)
        with builder.if_then(builder.icmp_unsigned(">=", builder.add(offset, width), INT64(64))):
            words.after(builder.mul(builder.lshr(bit, INT64(6)), lanes)).store(word.get())
            word.set(some >> 1 >> builder.xor(offset, INT64(63)))


@inline
def _best_width(tally: Pointer, sampled: int, most: int, penalty: int) -> int:
    """Return the bit width that packs a sample of numbers most cheaply, if longer ones are stored as exceptions.

    `tally` counts the `sampled` numbers by their bit lengths, of which `most` is the greatest, and is cleared. An
    exception costs `penalty` bits beyond its size.
    """
    best, least, longer = most, sampled * most, 0
    for width in range(most - 1, -1, -1):
        longer, tally[width + 1] = longer + tally[width + 1], 0
        cost = sampled * width + longer * (_POSITION + most - width + penalty)
        if cost < least:
            best, least = width, cost
    return best


@inline
def _put(words: Pointer, bit: int, value: uint64) -> None:
    """Write `value` into the bit stream `words` at the position `bit`. The bits from there on must be clear."""
    words[bit >> 6] |= value << uint64(bit & 63)
    words[(bit >> 6) + 1] = value >> _1 >> uint64(~bit & 63)


@inline
def _mask(width: int) -> uint64:
    return ~_0 >> uint64(64 - width) if width else _0


@inline
def _write_frame(digits: Pointer, count: int, most: int, penalty: int, tally: Pointer, words: Pointer) -> int:
    """Bit-pack `count` numbers of up to `most` bits into `words` as one *frame*, and return its length in words.

    A frame is a header and numbers of one width. The header is already begun, and gets the chosen width and the number
    of exceptions, which are the numbers that are longer. Each of those counts `penalty` bits beyond its size. `tally`
    is a work array.
    """
    lanes, positions, exceptions = (count + 63) >> 6, retyped(after(tally, 65), uint16), 0
    for i in range(0, count, _STRIDE):
        tally[bit_length(digits[i])] += 1
    width = _best_width(tally, (count + _STRIDE - 1) // _STRIDE, most, penalty)
    for row in range(lanes * (width < most)):
        longer = _above((after(digits, row * 64), _mask(width)))
        while longer:
            positions[exceptions] = row * 64 + int64(trailing_zeros(longer))
            exceptions, longer = exceptions + 1, longer & (longer - _1)
    if exceptions * (_POSITION + most - width) > (most - width) * count:  # The sample was misleading.
        width, exceptions = most, 0
    words[0] |= uint64(width << 8 | most << 24 | exceptions << 32)
    # The last lanes go first. What they write too much, the first lanes of the next row overwrite.
    for lane in range(lanes - 1 & -_LANES, -1, -_LANES):
        _deal((after(digits, lane), lanes, width, _mask(width), after(words, HEADER + lane)))
    bit = (HEADER + lanes * width) << 6
    words[bit >> 6] = 0
    for i in range(exceptions):
        _put(words, bit, uint64(positions[i]))
        _put(words, bit + _POSITION, digits[positions[i]] >> uint64(width))
        bit += _POSITION + most - width
    return (bit + 63) >> 6


@Loop
def pack(
    lines: Pointer,
    line_count: int,
    total: int,
    low: int,
    stop: int,
    mode: int,
    penalty: int,
    room: Pointer,
    words: Pointer,
    used: Pointer,
) -> None:
    """Bit-pack the numbers from `low` up to `stop` of each of `line_count` arrays of `total` numbers into one chunk.

    The arrays lie end to end in `lines`. They hold int32 or int64, which are the bits of floats if `mode` is WHOLE. The
    chunk goes to ``words[used[0]:]``, and ``used[0]`` is advanced.

    `room` is work space for three *frames*, the groups that are packed with one width, of unsigned numbers of the same
    size. `words` needs the room of the numbers, and 90 more for each frame. A number that is too long for its frame's
    width counts `penalty` bits beyond its size, for the time that it takes.
    """
    room = aligned(room)
    copy, digits, size = retyped(room, lines), after(room, FRAME + 128), element_bytes(lines)
    least, tally, at = after(copy, 2 * FRAME + 256), retyped(after(room, 2 * FRAME + 320), used), used[0]
    for bits in range(65):
        tally[bits] = 0
    for line in range(line_count):
        for first in range(low, stop, FRAME):
            count, own, start, numbers = min(FRAME, stop - first), BITS, 0, retyped(digits, lines)
            given = after(lines, line * total + first)
            ahead = after(given, count)
            if count < FRAME:
                copy_memory(given, copy, count * size)
                _pad((after(copy, count), copy[0]))
                given = copy
            if mode == STEPS:
                _steps((given, count, numbers))
                _pad((after(numbers, count), numbers[0]))
                own, start = STEPS, given[0] - numbers[0]
            elif mode == WHOLE and given[0] & 63 == 0 and not _to_integers((given, count, numbers)):
                own = WHOLE
            else:
                numbers = given
            changing = _survey((numbers, count, least))
            shift = int64(trailing_zeros(changing)) if changing else 0
            most = int64(bit_length(_to_digits((numbers, count, least[0], shift, digits, ahead))))
            _pad((after(digits, count), 0))
            words[at], words[at + 1], words[at + 2] = own | shift << 16, least[0], start
            at += _write_frame(digits, count, most, penalty, tally, after(words, at))
    used[0] = at


@Loop
def pack_blocks(
    arrays: Pointer,
    array_count: int,
    count: int,
    length: int,
    side_by_side: int,
    penalty: int,
    words: Pointer,
    chunks: Pointer,
    checksums: int,
) -> None:
    """Bit-pack `count` rows of several arrays into `words`, with a chunk for each array and each `length` rows.

    The chunks of `side_by_side` arrays take turns, and that is either one array or all. Each chunk gets a row of
    `chunks`, in the same order, with its start and its size in bytes and its checksum. That is -1 unless the loop at
    the address `checksums` computes it.

    A row of `arrays` has the address of a compiled `pack`, or 0 for empty chunks. Then come its `lines`, `line_count`,
    `mode` and `room`, and the numbers that each line has for one row.
    """
    chunk, used = chunks, 0
    for first in range(array_count // side_by_side):
        for low in range(0, count, length):
            for array in range(first, first + side_by_side):
                own, chunk[1] = after(arrays, 6 * array), used
                if own[0]:
                    total, start, stop = count * own[5], low * own[5], min(low + length, count) * own[5]
                    end = after(chunk, 1)
                    call_loop(own[0], (own[1], own[2], total, start, stop, own[3], penalty, own[4], words, end))
                chunk[0], chunk[1], chunk[2], used = 8 * used, 8 * (chunk[1] - used), -1, chunk[1]
                chunk = after(chunk, 3)
    if checksums:
        call_loop(checksums, (words, chunks, (count + length - 1) // length * array_count))
