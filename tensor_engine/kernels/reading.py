"""Reading and checking the blocks of a part in local files, without the GIL.

A merge of many runs reads thousands of short blocks. In Python, each would take longer than merging its entries, and
only one thread could do it at a time.
"""

from numpy import int32, int64, uint64

from tensor_engine.kernels import slots
from tensor_engine.kernels.jit import subroutine
from tensor_engine.kernels.loops import Loop, Pointer, after, call_function, call_loop, retyped

_READ_AHEAD = 2**19


@subroutine
def _read(record: Pointer, path: int, start: int, size: int, target: int) -> bool:
    """Read `size` bytes of a file to the address `target`, and return whether they all came.

    The file is closed again, so that any number of parts can be read side by side. The system then has to be asked to
    read ahead.
    """
    descriptor = int64(int32(call_function(record[slots.OPEN], (path, record[slots.OPEN_FLAGS]))))
    if descriptor < 0:
        return False
    count = call_function(record[slots.PREAD], (descriptor, target, size, start))
    if record[slots.FADVISE] and start % _READ_AHEAD + size >= _READ_AHEAD:
        call_loop(
            record[slots.FADVISE], (descriptor, start + size, max(size, 2 * _READ_AHEAD), record[slots.WILL_NEED])
        )
    call_loop(record[slots.CLOSE], (descriptor,))
    return bool(count == size)


@Loop
def read_chunks(cursor: Pointer) -> None:
    """Read the next wanted blocks of a cursor's record, check them, and put the cursor at their start.

    The record is taken from the cursor at the end of the wanted blocks. That also happens if the next ones cannot be
    read, are damaged, or are not all bit-packed. Python then goes on from there, and reports what is wrong.
    """
    record, block = retyped(cursor[slots.RECORD], cursor), cursor[slots.BLOCK]
    index, chunks = retyped(record[slots.INDEX], cursor), after(record, slots.CHUNKS)
    offsets, confirmed = after(record, slots.OFFSETS), after(record, slots.CONFIRMED)
    arrays, files = 1 + (cursor[slots.SIZES + 1] > 0), 1 + (record[slots.PATHS] != record[slots.PATHS + 1])
    width, address = 2 + 2 * arrays, cursor[slots.RECORD]  # A row of the index has two keys, then sizes and checksums.
    cursor[slots.RECORD] = 0

    if record[slots.NEXT] < 0:
        blocks = (record[slots.COUNT] + block - 1) // block
        chunks[0], chunks[1], chunks[2] = 0, 8 * width * blocks, record[slots.INDEX_CHECKSUM]
        if not _read(record, record[slots.INDEX_PATH], record[slots.INDEX_START], chunks[1], record[slots.INDEX]):
            return
        call_loop(record[slots.CONFIRM], (record[slots.INDEX], chunks[1], chunks, 1, confirmed))
        if confirmed[0] < 0:
            return
        number = 0
        while number < blocks and uint64(index[number * width + 1]) < uint64(cursor[slots.LOW]):
            for array in range(arrays):
                offsets[array % files] += index[number * width + 2 + 2 * array]
            number += 1
        record[slots.NEXT] = number
        while number < blocks and uint64(index[number * width]) <= uint64(cursor[slots.LAST]):
            number += 1
        record[slots.STOP] = number

    first, room, count, total, key_bytes = record[slots.NEXT], record[slots.BUFFER_BYTES], 0, 0, 0
    while count < min(slots.BLOCKS_PER_READ, record[slots.STOP] - first):
        row = after(index, (first + count) * width)
        keys, values = row[2], row[4] if arrays > 1 else 0
        if (keys | values) < 0 or keys > room - total or values > room - total - keys:
            break
        count, total, key_bytes = count + 1, total + keys + values, key_bytes + keys
    if not count:
        return
    # With two files, the buffer gets all the keys and then all the values. In one file they take turns.
    buffer, position = record[slots.BUFFER], 0
    for turn in range(count * arrays):
        array, number = (turn // count, turn % count) if files > 1 else (turn % arrays, turn // arrays)
        chunk, facts = after(chunks, 3 * (array * count + number)), after(index, (first + number) * width + 2 * array)
        chunk[0], chunk[1], chunk[2] = position, facts[2], facts[3]
        position += facts[2]
    for file in range(files):
        start, stop = key_bytes * file, key_bytes if file + 1 < files else total
        if not _read(record, record[slots.PATHS + file], offsets[file], stop - start, buffer + start):
            return
        offsets[file] += stop - start
    call_loop(record[slots.CONFIRM], (buffer, total, chunks, count * arrays, confirmed))
    if confirmed[0] < count * arrays:
        return
    record[slots.NEXT] = first + count
    cursor[slots.DONE], cursor[slots.TOTAL] = 0, min(count * block, record[slots.COUNT] - first * block)
    cursor[slots.TABLES + 1] = cursor[slots.TABLES] + 24 * count
    cursor[slots.RECORD] = address
