"""Sorting and grouping keys in memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_engine.kernels import Array, LazyModule
from tensor_engine.model.block import Block
from tensor_engine.model.keys import flat_rows, join_slices, key_at
from tensor_engine.model.tiles import as_bits, fits_a_tile, for_loop, new_column, run_loop

_kernels = LazyModule("tensor_engine.kernels.order")
_tiles = LazyModule("tensor_engine.kernels.tiles")
_radix = LazyModule("tensor_engine.kernels.radix")

# For fewer keys, the radix sort saves a tenth of a millisecond at most, and a small job would wait for it to compile.
_RADIX_LEAST = 2**15
_SAMPLE = 128
_BITMAP_BITS = 2**23  # A larger bitmap would not stay in the cache.
_DIGIT_BITS = 11  # This many leading bits of a key choose its bucket.
_STRETCH = 12  # From this many entries on, it pays to move a stretch as a whole.
_BUCKETS = 255  # This many buckets are enough, since any two neighbours together exceed the length limit of one.


def is_sorted(keys: Array) -> bool:
    return _kernels.is_sorted(*flat_rows(keys))


def sort_keys(keys: Array, spare: Array | None = None) -> Array:
    """Return the keys sorted. `keys` may be overwritten, and so may `spare`, a work array of the same size and type."""
    keys = np.ascontiguousarray(keys)
    if keys.ndim == 2 or (_RADIX_LEAST <= len(keys) < 2**32 and _suits_radix_sort(keys)):
        spare = np.empty(keys.size * (len(keys) > _radix.CACHED), keys.dtype) if spare is None else spare
        _radix.radix_sort(*flat_rows(keys), spare.reshape(-1))
    else:
        keys.sort()
    return keys


@functools.cache
def _has_wide_vectors() -> bool:
    """Return whether the processor has AVX-512, with which NumPy usually takes half the radix sort's time."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    return not {"AVX512_SKX", "X86_V4"}.isdisjoint(extensions.get("baseline", []) + extensions.get("found", []))


def _suits_radix_sort(keys: Array) -> bool:
    """Return whether the radix sort is faster than NumPy's for these keys on this processor."""
    if not _has_wide_vectors():
        return _is_spread(keys)
    # NumPy's AVX-512 sort relies on an instruction that AMD's Zen 4 runs as microcode. It then takes 40 ns for a key,
    # where the radix sort takes 3 to 7.
    return bool(_radix.host_processor() == "znver4")


def _is_spread(keys: Array) -> bool:
    """Return whether the keys are spread evenly enough over their range for a radix sort to beat NumPy's sort."""
    (sample := keys[:: len(keys) // _SAMPLE].copy()).sort()
    (gaps := sample[1:] - sample[:-1]).sort()
    return bool(gaps.item(len(sample) // 2) * len(sample) * 64 > sample.item(-1) - sample.item(0))


def sort_distinct(keys: Array, spare: Array | None = None) -> Array:
    """Return the distinct keys, sorted. `keys` must not be empty. Both `keys` and `spare` may be overwritten."""
    keys = np.ascontiguousarray(keys)
    if is_sorted(keys):
        return drop_repeats(keys)
    if keys.ndim == 1 and len(keys) <= _BITMAP_BITS and abs(keys.item(0) - keys.item(-1)) < _BITMAP_BITS:
        low, high = _extremes(keys)
        if (span := high - low) < min(_BITMAP_BITS, 32 * len(keys)):
            return keys[: _kernels.sort_by_bitmap(keys, np.uint64(low), np.zeros(span // 64 + 1, np.uint64))]
    return drop_repeats(sort_keys(keys, spare))


def stable_order(keys: Array, edges: Sequence[int] = ()) -> tuple[Array, Array]:
    """Return the non-empty `keys` sorted, and the int64 row that each came from. `keys` may be overwritten.

    Each key is packed above its row number in one word, which sorts many times faster than `argsort` and is stable. If
    the keys' range leaves too few bits for that, their leading bits are packed, and the rest is consulted only where
    those tie.

    `edges` may promise that the keys are out of order only within pieces. It has their starts and the last one's end.
    Pieces that fit the processor's cache are sorted faster, and all in one compiled call.
    """
    if edges and keys.ndim == 1 and _RADIX_LEAST <= len(keys) < 2**32:
        ordered, rows = np.empty_like(keys), np.empty(len(keys), np.int64)
        _radix.order_pieces(for_loop(keys), edges, ordered, rows)
        return ordered, rows
    row_bits = max(1, (len(keys) - 1).bit_length())
    word, shift, base = _window(keys, 64 - row_bits)
    packed, bits = np.empty(len(keys), np.uint64), np.uint64(row_bits)
    _kernels.pack(*flat_rows(keys), word, shift, base, bits, packed)
    rows = sort_keys(packed).view(np.int64)
    if keys.ndim == 1 and not shift:
        _kernels.unpack(packed, base, bits, keys)
        return keys, rows
    _kernels.settle_ties(packed, bits, *flat_rows(keys))
    return take(keys, rows), rows


def counting_sort(digits: Array, block: Block) -> tuple[Block, int, Array] | None:
    """Sort a block with 1-D keys stably by `digits`, which has a number for each entry.

    Return the sorted block, the smallest digit, and where the entries of each digit end. Return None if the range of
    the digits is longer than the block.
    """
    low, high = _extremes(digits)
    if high - low > len(digits) or len(digits) >= 2**32:
        return None
    ends, arrays = np.zeros(high - low + 1, np.uint32), [np.require(each, None, ["C", "W"]) for each in block.arrays]
    is_pair = len(arrays) == 2 and arrays[1].ndim == 1 and arrays[1].itemsize in (4, 8)
    given = arrays[0], arrays[1].view(f"u{arrays[1].itemsize}") if is_pair else np.arange(len(digits), dtype=np.uint64)
    keys, others = moved = np.empty_like(given[0]), np.empty_like(given[1])
    _kernels.counting_sort(digits, np.uint64(low), ends, given, moved)
    columns = [others.view(arrays[1].dtype)] if is_pair else [take(each, others.view(np.int64)) for each in arrays[1:]]
    return Block(keys, *columns), low, ends


def sorted_by_groups(block: Block, group: int) -> Block | None:
    """Return a block sorted, if a stable sort by ``key // group`` is enough to put its keys in order.

    Return None if it is not enough, if it would be slow, or if the keys have several words.
    """
    if block.keys.ndim > 1 or not 1 < group <= np.iinfo(block.keys.dtype).max:
        return None
    digits, arrays = block.keys // block.keys.dtype.type(group), list(map(np.ascontiguousarray, block.arrays))
    if _kernels.count_groups(*flat_rows(digits)) * _STRETCH <= len(digits):
        digits, edges = stretches(digits)
        order = stable_order(digits)[1]
        starts, stops = edges[order], edges[order + 1]
        moved = [join_slices(np.full(len(order), array.ctypes.data), starts, stops, array) for array in arrays]
    elif counted := counting_sort(digits, block):
        moved = list(counted[0].arrays)
    else:
        return None
    return Block(*moved) if is_sorted(moved[0]) else None


def look_up(values: Any, places: Any) -> Any:
    """Return ``values[places]`` for a contiguous, aligned vector, and an array or a tile of places within it."""
    if not fits_a_tile(values.dtype):
        return values.take(np.asarray(places, np.intp))
    found = new_column(places, values.dtype)
    run_loop(_tiles.look_up, places, for_loop(places), as_bits(values), as_bits(found))
    return found


def distribute(arrays: Sequence[Array], targets: Sequence[Array], length: int) -> list[int]:
    """Partition entries by key range: copy the rows of `arrays` into `targets`, and return the buckets' edges.

    The first array is the keys, and all must be contiguous. The buckets are ascending key ranges of about `length`
    rows, within which rows keep their order. One may be longer where keys are crowded, but there are two or more unless
    all keys are equal.
    """
    keys = arrays[0]
    maximum = max(min(length, len(keys) - 1), -(-len(keys) // (_BUCKETS // 2)))
    buckets = np.empty(len(keys), np.uint8)
    lengths = _kernels.choose_buckets(*flat_rows(keys), *_window(keys, _DIGIT_BITS), 2**_DIGIT_BITS, maximum, buckets)
    edges = [0, *itertools.accumulate(lengths.tolist())]
    for source, target in zip(arrays, targets, strict=True):
        if source.nbytes:
            _kernels.scatter(*raw_rows(source), buckets, np.array(edges), raw_rows(target)[0])
    return edges


def take(array: Array, rows: Array) -> Array:
    """Return ``array[rows]`` for a contiguous array and int64 `rows` that are known to be in range.

    Unlike NumPy's `take`, this prefetches the rows.
    """
    taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
    if taken.nbytes:
        _kernels.take(*raw_rows(array), rows, raw_rows(taken)[0])
    return taken


def inserted(old: Block, new: Block) -> Block:
    """Merge two sorted, non-empty blocks of distinct keys with values. For a key that is in both, `new` wins."""
    given = [np.ascontiguousarray(array) for array in (*old.arrays, new.keys, new.values)]
    keys, values = (np.empty((len(old) + len(new), *each.shape[1:]), each.dtype) for each in old.arrays)
    flat, widths = zip(*map(raw_rows, (*given, keys, values)), strict=True)
    count = _kernels.insert(*flat, *widths[:2])
    return Block(keys, values) if count == len(keys) else Block(keys[:count], values[:count])


def raw_rows(array: Array) -> tuple[Array, Any]:
    """Return an array's bytes as a flat vector of unsigned integers, and a dummy sequence as long as one row.

    The integers are the widest that divide a row, so that few compiled kernels serve all types.
    """
    return flat_rows(array.reshape(len(array), -1).view(f"u{math.gcd(8, array.nbytes // len(array))}"))


def _extremes(keys: Array) -> tuple[int, int]:
    both = np.empty((2, keys.size // len(keys)), keys.dtype)
    _kernels.extremes(*flat_rows(keys), both[0], both[1])
    return key_at(both, 0), key_at(both, 1)


def _window(keys: Array, bits: int) -> tuple[int, np.uint64, np.uint64]:
    """Return ``(word, shift, base)``, which say how to cut each key down to at most `bits` bits for sorting.

    The short number is read from the key's 64-bit word number `word`, from bit `shift` upward, and `base` is subtracted
    from it. A larger key never gets a smaller number, but different keys may get the same one.
    """
    low, high = _extremes(keys)
    dropped = max(0, (high - low).bit_length() - bits)
    if ((high >> dropped) - (low >> dropped)) >> bits:
        dropped += 1
    words = keys.size // len(keys)
    return words - 1 - dropped // 64, np.uint64(dropped % 64), np.uint64((low >> dropped) % 2**64)


def group_starts(keys: Array) -> Array | None:
    """Return where each stretch of equal keys starts, or None if no key equals its neighbour."""
    if len(keys) < 2 or (count := _kernels.count_groups(*flat_rows(keys))) == len(keys):
        return None
    starts = np.empty(count + 1, np.int64)
    _kernels.group_starts(*flat_rows(keys), starts)
    return starts[:count]


def stretches(keys: Array) -> tuple[Array, Array]:
    """Return the distinct keys among the sorted `keys`, and where each one's stretch starts, followed by the end."""
    starts = group_starts(keys)
    if starts is None:
        return keys, np.arange(len(keys) + 1)
    return keys.take(starts, axis=0), np.append(starts, len(keys))


def drop_repeats(keys: Array) -> Array:
    """Return the distinct keys among the sorted, non-empty, contiguous `keys`, which may be overwritten."""
    count = _kernels.drop_repeats(*flat_rows(keys))
    return keys if count == len(keys) else keys[:count]
