"""Compiled loops that merge sorted runs of one-word keys, and unpack the runs a frame at a time.

Each run has an item of `heads`, below which it has no key left, and a row of `runs`. The row has the start and the stop
of the entries that are at hand, the addresses of their keys and of their values, the address of a cursor with which the
loop `unpack_next` gets more, and a number for the merge's own use. A run that has ended has a negative stop.

``state[0]`` is the number of entries of the output that are filled, and is advanced. If a loop stops for a run that
needs more input or has a damaged frame, ``state[1]`` is that run.
"""

from numpy import int64, uint64

from tensor_engine.kernels import PIECE_BITS, RUN_ROW
from tensor_engine.kernels.jit import inline
from tensor_engine.kernels.loops import Loop, Pointer, after, call_loop, copy_memory, element_bytes, retyped
from tensor_engine.kernels.radix import sort_words

_STEP = 16  # Vector instructions compare this many keys at once.
_1 = uint64(1)
_ROW_BITS, _ROW_MASK = uint64(PIECE_BITS), uint64(2**PIECE_BITS - 1)


@inline
def _end_at(keys: Pointer, start: int, stop: int, last: uint64) -> int:
    """Return the position of the first of the sorted keys that is greater than `last`, or else `stop`."""
    for step in _STEP * _STEP, _STEP:
        while start + step <= stop and keys[start + step - 1] <= last:
            start += step
    if start + _STEP > stop:
        while start < stop and keys[start] <= last:
            start += 1
        return start
    inside = 0
    for i in range(_STEP):  # Counting needs no branch that the processor would have to guess.
        inside += keys[start + i] <= last
    return start + inside


@Loop
def merge_groups(
    heads: Pointer,
    runs: Pointer,
    run_count: int,
    unpack_next: int,
    spare: Pointer,
    keys: Pointer,
    values: int,
    value_bytes: int,
    length: int,
    state: Pointer,
    group: int,
) -> None:
    """Merge sorted runs into `length` `keys` and `values`, by copying whole ranges of `group` consecutive keys.

    Within a range, the runs are taken in turn. ``state[1]`` becomes -1 if that does not sort the keys.
    """
    size, key_bytes = uint64(group), element_bytes(keys)
    while True:
        least = heads[0]
        for run in range(run_count):
            least = min(least, heads[run])
        last = least + min(size - _1 - least % size, ~least)
        for run in range(run_count):
            row = after(runs, RUN_ROW * run)
            while heads[run] <= last and row[1] >= 0:
                if row[0] == row[1]:
                    row[0], state[1] = 0, run
                    call_loop(unpack_next, (after(row, 1), row[4], spare))
                    if row[1] <= 0:
                        return
                own, start, done = retyped(row[2], keys), row[0], state[0]
                if done and own[start] <= keys[done - 1]:
                    state[1] = -1
                    return
                row[0] = stop = _end_at(own, start, min(row[1], start + length - done), last)
                copy_memory(after(own, start), after(keys, done), (stop - start) * key_bytes)
                copy_memory(row[3] + start * value_bytes, values + done * value_bytes, (stop - start) * value_bytes)
                heads[run], state[0] = own[min(stop, row[1] - 1)], done + stop - start
                if state[0] == length:
                    return


@inline
def _copy_value(source: Pointer, row: int, target: Pointer, place: int, words: int) -> None:
    target[place * words] = source[row * words]
    for word in range(1, words):
        target[place * words + word] = source[row * words + word]


@Loop
def merge_keys(
    heads: Pointer,
    runs: Pointer,
    run_count: int,
    unpack_next: int,
    spare: Pointer,
    keys: Pointer,
    output: int,
    words: int,
    length: int,
    state: Pointer,
    piece: int,
    gathered: Pointer,
    work: Pointer,
    ties: int,
    tied_places: Pointer,
    tied_room: int,
) -> None:
    """Merge sorted runs into `length` `keys` and values at `output`, by sorting one range of keys at a time.

    A range has at most `piece` entries, which is between `run_count` and ``2**PIECE_BITS``. `gathered` holds their
    values, which have `words` elements each. `work` holds their keys, each packed above its row number, and then the
    room that `sort_words` needs.

    A key that several runs have is written once. All of its values are appended at `ties`, in the order of the
    runs, and its position in the output to `tied_places`. ``state[2]`` counts those. When it reaches `tied_room`, the
    loop stops with `run_count` in ``state[1]``. If `tied_room` is 0, equal keys are all written. If `words`
    is 0, there are no values and nothing is counted, but the three arrays for them still need one element each.

    The rest of `state` has the next and the last row of the sorted range, the range's first key, the key after its end,
    and how many entries a run may add to a range.
    """
    values, tied_values = retyped(output, gathered), retyped(ties, gathered)
    same = _ROW_MASK + _1 if tied_room else uint64(0)
    while True:
        done, tied, at, count, least = state[0], state[2], state[3], state[4], uint64(state[5])
        while at < count and done < length and tied < max(1, tied_room):
            word = work[at]
            keys[done] = least + (word >> _ROW_BITS)
            _copy_value(gathered, int64(word & _ROW_MASK), values, done, words)
            if at + 1 < count and work[at + 1] ^ word < same:
                while at < count and work[at] ^ word < same:
                    _copy_value(gathered, int64(work[at] & _ROW_MASK), tied_values, tied, words)
                    tied_places[tied] = done
                    tied, at = tied + (words > 0), at + 1
                at -= 1
            done, at = done + 1, at + 1
        state[0], state[1], state[2], state[3] = done, run_count, tied, at
        if at < count or done == length:
            return

        # The next range ends where the first of the runs may have a key that is not at hand, or is beyond its window.
        least, bound, window = ~uint64(0), ~uint64(0), state[7]
        for run in range(run_count):
            row = after(runs, RUN_ROW * run)
            if row[0] == row[1] and heads[run] <= uint64(state[6]):
                row[0], state[1] = 0, run
                call_loop(unpack_next, (after(row, 1), row[4], spare))
                if row[1] <= 0:
                    return
            row[5] = min(row[1], row[0] + window)
            if row[0] < row[1]:
                own = retyped(row[2], keys)
                least, bound = min(least, uint64(own[row[0]])), min(bound, uint64(own[row[5] - 1]) + _1)
            elif row[1] >= 0:
                bound = min(bound, heads[run])
        least, count, longest = min(least, bound), 0, 0
        bound = least + min(bound - least, ~uint64(0) >> _ROW_BITS)
        for run in range(run_count):
            row = after(runs, RUN_ROW * run)
            row[5] = _end_at(retyped(row[2], keys), row[0], row[5], bound - _1) if bound > least else row[0]
            count, longest = count + row[5] - row[0], max(longest, row[5] - row[0])
        if count > piece:
            state[7] = max(1, longest * piece * 3 // (4 * count))
            continue

        count = 0
        for run in range(run_count):
            row = after(runs, RUN_ROW * run)
            own, some, size = after(retyped(row[2], keys), row[0]), row[5] - row[0], words * element_bytes(values)
            if some > 0:
                for i in range(some):
                    work[count + i] = uint64(own[i]) - least << _ROW_BITS | uint64(count + i)
                copy_memory(row[3] + row[0] * size, after(gathered, count * words), some * size)
                heads[run], row[0], count = uint64(own[some - 1]) + _1, row[5], count + some
        sort_words(work, count, after(work, piece))
        state[3], state[4], state[5], state[6] = 0, count, least, bound
        state[7] = min(piece, window * (1 + (longest == window and 3 * count < piece)))
