"""The loop that runs a tile program, and the steps that bring entries into tiles, change them and take them out.

A step's first argument points to the number of entries in its tile. `model/tiles.py` describes programs.
"""

from typing import Any

from llvmlite import ir
from numpy import int64, uint32, uint64

from tensor_engine.kernels import FRAME, MAX_LOOP_ARGUMENTS, slots
from tensor_engine.kernels.jit import inline
from tensor_engine.kernels.loops import Loop, Pointer, after, call_loop, call_step, copy_memory, element_bytes, retyped
from tensor_engine.kernels.unpacking import count_below, frame_end, number_at
from tensor_engine.kernels.vectors import INT64, Memory, fixed, vector_code

_LANES = 16
_LONG_ROW = 160  # In rows of this many entries, looking for their ends is faster than dividing each key.
_ONE, _TWO = fixed(1), fixed(2)
_WHOLE = 2.0**52  # From here on, a float64 has no fraction.
_WHOLE_BITS = 0x433 << 52


@Loop
def run(steps: Pointer, step_count: int, count: Pointer, is_full: Pointer) -> None:
    """Run a tile program, which is a list of compiled steps that are applied to one small batch of entries at a time.

    Each row of `steps` has a step's address and arguments. The first step loads a batch and sets `count`. The program
    ends when that finds no entries, or when a step sets `is_full`.
    """
    while not is_full[0]:
        call_step(steps)
        if count[0] <= 0:
            return
        for step in range(1, step_count):
            call_step(after(steps, step * (1 + MAX_LOOP_ARGUMENTS)))


@Loop
def copy_next(count: Pointer, cursor: Pointer, length: int, arrays: Pointer, array_count: int) -> None:
    """Copy up to `length` further entries of a block into tiles, which are small buffers, and set `count` to how many.

    `cursor` has the number of entries that are done, which is advanced, and the total. A row of `arrays` has the
    address of an array, that of its tile, and the bytes of an element.
    """
    count[0] = min(length, cursor[1] - cursor[0])
    for row in range(0, 3 * array_count, 3):
        copy_memory(arrays[row] + cursor[0] * arrays[row + 2], arrays[row + 1], count[0] * arrays[row + 2])
    cursor[0] += count[0]


@vector_code
def _narrow(size: int, numbers: Memory, out: Memory) -> None:
    out.store(numbers.load(64).resized(ir.IntType(8 * size)))


@inline
def _spread(numbers: Pointer, count: int, column: Pointer, step: int) -> None:
    for i in range(count):
        column[i * step] = numbers[i]


@Loop
def unpack_next(count: Pointer, cursor: Pointer, spare: Pointer) -> None:
    """Decompress the next frame of bit-packed keys and values into small buffers, and set `count` to its length.

    The count becomes 0 at the end, and -1 if a frame is damaged. `slots.py` describes the cursor, which is advanced.
    `spare` is room for three frames of uint64.
    """
    low, last, block = uint64(cursor[slots.LOW]), uint64(cursor[slots.LAST]), cursor[slots.BLOCK]
    keys, values = retyped(cursor[slots.FRAMES], uint64), cursor[slots.FRAMES + 1]
    size, value_size, lines = cursor[slots.SIZES], cursor[slots.SIZES + 1], cursor[slots.LINES]
    count[0] = 0
    while count[0] == 0:
        if cursor[slots.DONE] == cursor[slots.TOTAL] and cursor[slots.RECORD]:
            call_loop(retyped(cursor[slots.RECORD], cursor)[slots.READ_CHUNKS], (cursor,))
        if cursor[slots.DONE] == cursor[slots.TOTAL]:
            return
        number, done = cursor[slots.DONE] // block, cursor[slots.DONE] % block
        count[0] = stop = min(FRAME, block - done, cursor[slots.TOTAL] - cursor[slots.DONE])
        cursor[slots.DONE] += stop
        for line in range(1 + lines):  # The keys come first.
            own, span = after(cursor, min(line, 1)), after(cursor, slots.SPANS + 2 * line)
            if done == 0:
                copy_memory(own[slots.TABLES] + 24 * number, span, 16)
                span[0], span[1] = span[0] >> 3, (span[0] + span[1]) >> 3
                for _ in range(line - 1):  # A line lies after all the frames of those before it.
                    for left in range(min(block, cursor[slots.TOTAL] - number * block), 0, -FRAME):
                        span[0] = frame_end(retyped(own[slots.BASES], uint64), span[0], span[1], min(left, FRAME))
            is_column = line > 0 and lines > 1
            numbers = after(spare, 2 * FRAME) if is_column else retyped(own[slots.FRAMES], spare)
            call_loop(own[slots.UNPACKERS], (count, own[slots.BASES], span, numbers, spare))
            if span[0] < 0:
                count[0] = -1
                return
            if is_column and value_size == 4 * lines:
                _spread(retyped(numbers, uint32), stop, after(retyped(values, uint32), line - 1), lines)
            elif is_column:
                _spread(retyped(numbers, uint64), stop, after(retyped(values, uint64), line - 1), lines)
        if value_size == 1 or value_size == 2:  # Such values are packed as int32.
            for i in range(0, stop, 64):
                wide, narrow = retyped(values + 4 * i, uint32), retyped(values + value_size * i, uint32)
                _narrow((_ONE, wide, narrow)) if value_size == 1 else _narrow((_TWO, wide, narrow))
        if number_at(keys, stop - 1, size) > last:
            count[0] = stop = count_below(keys, stop, size, last + uint64(1))
        if number_at(keys, 0, size) < low:
            start = count_below(keys, stop, size, low)
            count[0] = stop - start
            for array in range(2):
                buffer, width = cursor[slots.FRAMES + array], cursor[slots.SIZES + array]
                copy_memory(buffer + start * width, buffer, count[0] * width)


@Loop
def unpack_many(unpack_next: int, cursor: Pointer, spare: Pointer, room: int, counts: Pointer) -> None:
    """Unpack one frame after another into a cursor's buffers, while they have room for another within `room` entries.

    ``counts[0]`` becomes the number of entries, and ``counts[1]`` what the loop `unpack_next` gave last.
    """
    counts[0] = 0
    while counts[0] + FRAME <= room:
        call_loop(unpack_next, (after(counts, 1), cursor, spare))
        if counts[1] <= 0:
            return
        counts[0] += counts[1]
        for array in range(2):
            cursor[slots.FRAMES + array] += counts[1] * cursor[slots.SIZES + array]


@Loop
def append(count: Pointer, output: Pointer, arrays: Pointer, array_count: int, is_full: Pointer) -> None:
    """Append ``count[0]`` entries from small buffers to output arrays. Set `is_full` if a full buffer no longer fits.

    A row of `arrays` has the address of an output array, that of its buffer, and the bytes of an element. `output` has
    the number of entries in the arrays, which is advanced, and the most that leave room for another full buffer.
    """
    for row in range(0, 3 * array_count, 3):
        copy_memory(arrays[row + 1], arrays[row] + output[0] * arrays[row + 2], count[0] * arrays[row + 2])
    output[0] += count[0]
    is_full[0] |= output[0] > output[1]


@Loop
def cast(count: Pointer, values: Pointer, out: Pointer) -> None:
    for i in range(count[0]):
        out[i] = values[i]


@Loop
def choose(count: Pointer, mask: Pointer, chosen: Pointer, others: Pointer, out: Pointer) -> None:
    for i in range(count[0]):
        one, other = chosen[i], others[i]
        out[i] = one if mask[i] else other


@Loop
def repeat(count: Pointer, value: Pointer, out: Pointer) -> None:
    each = value[0]
    for i in range(count[0]):
        out[i] = each


@Loop
def keep(count: Pointer, mask: Pointer, values: Pointer, kept_count: Pointer, out: Pointer) -> None:
    """Copy the values at which `mask` is true to `out`, which needs room for all values, and count them in
    `kept_count`.
    """
    length, kept = count[0], 0
    for i in range(length):
        kept += mask[i] != 0
    kept_count[0] = kept
    if kept == length:
        copy_memory(values, out, length * element_bytes(out))
        return
    kept = 0
    for i in range(length):
        out[kept] = values[i]
        kept += mask[i] != 0


@Loop
def look_up(count: Pointer, places: Pointer, table: Pointer, out: Pointer) -> None:
    for i in range(count[0]):
        out[i] = table[int64(places[i])]


@vector_code
def _recombined(keys: Memory, inverse: Any, scale: Any, quotient_scale: Any, out: Memory, count: Any) -> None:
    given = keys.load(_LANES, count)
    # A key or a quotient passes between integer and float as the lowest bits of 2**52, which takes no conversion.
    halfway = (given.resized(INT64) | _WHOLE_BITS).floats() - (_WHOLE - 0.5)
    quotients = (halfway.times_plus(inverse, -0.5) + 1.5 * _WHOLE).bits() & 2**51 - 1
    out.store(given.resized(out.element) * scale + quotients.resized(out.element) * quotient_scale, count)


@vector_code
def _recombined_alike(keys: Memory, origin: Any, divisor: Any, scale: Any, term: Any, out: Memory) -> Any:
    """Write ``key * scale + term`` for two vectors of keys. Return 0 if all lie within `divisor` from `origin` on."""
    given = keys.load(2 * _LANES)
    out.store(given.resized(out.element) * scale + term)
    return (given - origin).lanes_at_least(divisor)


@Loop
def recombine(count: Pointer, keys: Pointer, divisor: int, scale: int, quotient_scale: int, out: Pointer) -> None:
    """Write ``key * scale + key // divisor * quotient_scale`` to `out` for `count` keys. Overflow wraps around.

    Vector units divide only floats, so the keys must be below 2**50.
    """
    length, i = count[0], 0
    has_long_rows = length > 0 and uint64(keys[length - 1] - keys[0]) // uint64(divisor) < uint64(length // _LONG_ROW)
    while i < length:
        if has_long_rows:  # Most keys then have the same quotient as the one before.
            quotient = int64(keys[i]) // divisor
            origin, term = quotient * divisor, quotient * quotient_scale
            while i + 2 * _LANES <= length:
                if _recombined_alike((after(keys, i), origin, divisor, scale, term, after(out, i))):
                    break
                i += 2 * _LANES
        stop = min(length, i + 2 * _LANES) if has_long_rows else length
        while i < stop:
            _recombined((after(keys, i), 1 / divisor, scale, quotient_scale, after(out, i), length - i))
            i += _LANES
