"""Unpacking the frames that `packing.py` packs. docs/format.md describes a frame."""

from typing import Any

from numpy import int64, uint8, uint32, uint64

from tensor_engine.kernels import BITS, BLOSC, FRAME, HEADER, STEPS, WHOLE
from tensor_engine.kernels.jit import inline, word_at
from tensor_engine.kernels.loops import (
    Loop,
    Pointer,
    after,
    call_loop,
    copy_memory,
    element_bytes,
    retyped,
)
from tensor_engine.kernels.vectors import FLOAT32, FLOAT64, INT32, Memory, vector_code

_LANES = 64  # A whole frame has this many lanes.
_POSITION = 12  # This many bits say where in its frame an exception is.
_0, _1 = uint64(0), uint64(1)


@vector_code
def _split_words(words: Memory, lows: Memory, highs: Memory) -> None:
    whole = words.load(_LANES)
    lows.store(whole.resized(INT32))
    highs.store((whole >> 32).resized(INT32))


@vector_code
def _digits(lows: Memory, highs: Memory, offset: Any, mask: Any, shift: Any, base: Any, out: Memory) -> None:
    """Extract a bit field from each of 64 words, and write ``(field << shift) + base`` to `out`.

    A field starts at bit `offset` of its word in `lows`, may go on in its word in `highs`, and is cut to `mask`.
    """
    low, high = lows.load(_LANES), highs.load(_LANES)
    digits = (low >> offset | high << 1 << (low.like(offset) ^ low.size - 1)) & mask
    out.store((digits << shift) + base)


@vector_code
def _plain_digits(words: Memory, offset: Any, mask: Any, base: Any, out: Memory) -> None:
    """Do what `_digits` does, in half the instructions, for fields that lie within one word and need no shift."""
    out.store((words.load(_LANES) >> offset & mask) + base)


@vector_code
def _add_up(numbers: Memory, total: Any) -> Any:
    """Turn 16 numbers into their running sums, which go on from `total`. Return the sum of the numbers alone."""
    sums = numbers.load(16)
    for step in 1, 2:  # Sums are taken within each group of four first, because shuffles across groups are slow.
        sums += sums.shuffled([i - step if i % 4 >= step else None for i in range(16)])
    for size in 4, 8:
        sums += sums.shuffled([i // size * size - 1 if i // size % 2 else None for i in range(16)])
    numbers.store(sums + total)
    return sums.lane(15)


@vector_code
def _to_floats(numbers: Memory) -> None:
    integers = numbers.load(_LANES).resized(INT32)
    numbers.store(integers.converted("sitofp", FLOAT32 if numbers.size == 32 else FLOAT64).bits())


@inline
def _mask(width: int) -> uint64:
    return ~_0 >> uint64(64 - width) if width else _0


@inline
def _bits(words: Pointer, bit: int, width: int) -> uint64:
    """Return the `width` bits at position `bit` of the stream `words`, reading only the words that hold them."""
    low, high, offset = words[bit >> 6], words[(bit + width - 1) >> 6], uint64(bit & 63)
    return (low >> offset | high << _1 << (offset ^ uint64(63))) & _mask(width)


@Loop
def unpack_frame(count: Pointer, words: Pointer, span: Pointer, out: Pointer, spare: Pointer) -> None:
    """Decompress one frame, which is a bit-packed group of ``count[0]`` numbers, from `words` into `out`.

    The frame starts at the word ``span[0]``, which is moved past it, and must end by ``span[1]``. If it is damaged, the
    start becomes -1 and the count 0. `out` is of uint32 or uint64. It needs room for 128 numbers more than the
    count, or for a whole frame. `spare` is room for two frames of uint64.
    """
    length, at, stop, size = count[0], span[0] + HEADER, span[1], 8 * element_bytes(out)
    count[0], span[0] = 0, -1
    if at > stop:
        return
    head, base, total = int64(words[at - 3]), words[at - 2], words[at - 1]
    mode, width, shift, most = head & 255, head >> 8 & 255, head >> 16 & 255, head >> 24 & 255
    exceptions, lanes = head >> 32 & 0xFFFFFFFF, (length + 63) >> 6
    bit, more = (at + lanes * width) << 6, most - width
    end = bit + exceptions * (_POSITION + more)
    if (more < (exceptions > 0)) | (most > size) | (shift >= size) | (end > stop << 6) | (mode < BITS) | (mode > STEPS):
        return

    # Vectors always have all the lanes of a whole frame. What a shorter row writes too much, the next one overwrites.
    packed = after(words, at)
    if lanes < _LANES or width == 0:
        copy_memory(packed, spare, 8 * lanes * width)
        packed = spare
    if size == 32:  # With the halves of its words apart, a lane fits twice as often into a register.
        halves = retyped(after(spare, FRAME), uint32)
        for row in range(width):
            _split_words(
                (after(packed, row * lanes), after(halves, 2 * row * lanes), after(halves, (2 * row + 1) * lanes))
            )
        packed = after(spare, FRAME)
    for row in range(64):
        offset = row * width & size - 1
        lows = after(retyped(packed, out), row * width // size * lanes)
        if offset + width <= size and not shift:
            _plain_digits((lows, offset, _mask(width), base, after(out, row * lanes)))
        else:
            highs = after(lows, lanes * (offset + width > size))
            _digits((lows, highs, offset, _mask(width), shift, base, after(out, row * lanes)))

    # An exception has the bits of a digit that did not fit. One load reads it, in all but rare cases.
    high_mask, scale = _mask(more), uint64(width + shift & 63)
    quick_end = min(end, (stop << 6) - 63) if _POSITION + more <= 57 and length == FRAME else 0
    while bit < quick_end:
        both = word_at(words, bit >> 3) >> uint64(bit & 7)
        out[int64(both) & FRAME - 1] += (both >> uint64(_POSITION) & high_mask) << scale
        bit += _POSITION + more
    while bit < end:
        out[min(int64(_bits(words, bit, _POSITION)), length - 1)] += _bits(words, bit + _POSITION, more) << scale
        bit += _POSITION + more

    if mode == STEPS and size == 32:
        for i in range(0, length, 16):
            total += _add_up((after(out, i), total))
    elif mode == STEPS:
        for i in range(length):
            total += out[i]
            out[i] = total
    elif mode == WHOLE:
        for i in range(0, length, _LANES):
            _to_floats((after(out, i),))
    count[0], span[0] = length, (end + 63) >> 6


@Loop
def unpack_chunks(
    unpack: int, base: int, chunks: Pointer, lines: int, length: int, block: int, size: int, out: int, room: Pointer
) -> None:
    """Decompress consecutive bit-packed chunks into the matrix at the address `out`. Each fills `block` of its columns.

    The matrix has `lines` rows of `length` numbers, of `size` bytes each. A chunk consists of frames, which are groups
    of numbers that are packed with one bit width, and `unpack` is the address of a compiled `unpack_frame`. A row of
    `chunks` has a start, which counts from the address `base`, a size in bytes, and a checksum.

    `room` has three frames of int64 and four more. The first becomes -1 if a frame is damaged. Otherwise it becomes the
    number of chunks that were skipped because blosc compressed them.
    """
    count, span, short, spare = after(room, 1), after(room, 2), after(room, 4), after(room, 4 + FRAME)
    room[0] = 0
    for start in range(0, length, block):
        chunk, stop = after(chunks, start // block * 3), min(start + block, length)
        if retyped(base, uint8)[chunk[0]] == BLOSC:
            room[0] += 1
            continue
        span[0], span[1] = chunk[0] >> 3, (chunk[0] + chunk[1]) >> 3
        for line in range(lines):
            for first in range(start, stop, FRAME):
                count[0] = min(FRAME, stop - first)
                target = retyped(out + (line * length + first) * size, room)
                # A shorter frame is unpacked apart, because more numbers may be written than it has.
                call_loop(unpack, (count, base, span, target if count[0] == FRAME else short, spare))
                if span[0] < 0:
                    room[0] = -1
                    return
                if count[0] < FRAME:
                    copy_memory(short, target, count[0] * size)


@inline
def frame_end(words: Pointer, at: int, end: int, length: int) -> int:
    """Return the word after the frame of `length` numbers that starts at the word `at`, but at most `end`."""
    if at + HEADER > end:
        return end
    head: Any = int64(words[at])
    width, most, exceptions = head >> 8 & 255, head >> 24 & 255, head >> 32 & 0xFFFFFFFF
    size = HEADER + (length + 63 >> 6) * width + (exceptions * (_POSITION + max(0, most - width)) + 63 >> 6)
    return int(min(end, at + size))


@Loop
def list_frames(base: int, chunks: Pointer, block: int, length: int, frames: Pointer) -> None:
    """Find the frames of bit-packed chunks of `length` numbers in all. All chunks but the last have `block` numbers.

    A row of `chunks` has a start, which counts from the address `base`, and a size in bytes. Each frame gets a row of
    `frames` with its start, the bytes from there to its chunk's end, and the number from which its steps are added up.
    Where a frame is damaged, those after it get rows that `unpack_frame` refuses.
    """
    words, frame = retyped(base, chunks), frames
    for start in range(0, length, block):
        chunk, stop = after(chunks, start // block * 3), min(start + block, length)
        at, end = chunk[0] >> 3, (chunk[0] + chunk[1]) >> 3
        for _ in range(start, stop, FRAME):
            frame[0], frame[1], frame[2] = 8 * at, 8 * (end - at), words[at + 2] if at + HEADER <= end else 0
            at = frame_end(words, at, end, FRAME)  # Only a chunk's last frame can be short, and its end is not needed.
            frame = after(frame, 3)


@inline
def number_at(numbers: Pointer, position: int, size: int) -> uint64:
    """Return one of some unpacked numbers of `size` bytes."""
    return uint64(retyped(numbers, uint32)[position] if size == 4 else numbers[position])


@inline
def count_below(numbers: Pointer, count: int, size: int, bound: uint64) -> int:
    """Return how many of `count` ascending unpacked numbers of `size` bytes are less than `bound`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if number_at(numbers, middle, size) < bound else (low, middle)
    return low


@Loop
def unpack_one(
    unpack: int, words: Pointer, stop: int, length: int, size: int, wanted: int, is_key: int, room: Pointer
) -> None:
    """Look up one number in a bit-packed chunk: the key `wanted` if `is_key`, and else that at the position `wanted`.

    The chunk has `length` numbers of `size` bytes in `stop` words. `unpack` is the address of a compiled
    `unpack_frame`. `room` has three frames of uint64 and four more words. Its first word becomes the position, which is
    -1 if the key is absent and -2 if a frame is damaged. Its second becomes the bits of the number there.
    """
    state, numbers = retyped(room, int64), after(room, 4)
    state[1], state[2] = 0, stop
    for first in range(0, length, FRAME):
        state[0] = count = min(FRAME, length - first)
        call_loop(unpack, (state, words, after(state, 1), numbers, after(numbers, FRAME)))
        if state[1] < 0:
            state[0] = -2
            return
        low = count_below(numbers, count, size, uint64(wanted)) if is_key else wanted - first
        if low < count:
            room[1] = number_at(numbers, low, size)
            state[0] = -1 if is_key and room[1] != uint64(wanted) else first + low
            return
    state[0] = -1
