"""Compiled loops that answer requests from one chunk: with a cell, a box of cells, or a blend of neighbours.

A chunk is flat `cells` with the first at `origin`. The requests are the stretches numbered `chosen`, which lie between
`starts`. The answer to request i starts at ``out[i * row]``. `layout` has a row for each axis, with these columns.
"""

import numpy as np
from numpy import float64, int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel

# A box starts in the chunk at ``(key >> _SHIFT & _MASK) - _BIAS``, which may be negative, and is _EXTENT long.
_SHIFT, _MASK, _BIAS, _EXTENT, _CHUNK_LENGTH, _CHUNK_STRIDE, _BOX_STRIDE = range(7)
_BATCH = 256  # requests whose offsets are found before any cell is fetched, so that the fetches overlap


@inline
def _offsets(requests: Array, layout: Array, origin: int, keys: Array, offsets: Array) -> None:
    words, width = requests.reshape(-1), uint64(requests.shape[1])
    for i in range(len(requests)):
        keys[i], offsets[i] = words[uint64(i) * width], origin
    for axis in range(len(layout)):
        shift, mask, stride = uint64(layout[axis, _SHIFT]), uint64(layout[axis, _MASK]), layout[axis, _CHUNK_STRIDE]
        for i in range(len(requests)):
            offsets[i] += int64(keys[i] >> shift & mask) * stride


@kernel
def copy_cells(
    requests: Array, starts: Array, chosen: Array, cells: Array, origin: int, layout: Array, out: Array, row: int
) -> None:
    """For boxes of one element."""
    keys, offsets = np.empty(_BATCH, uint64), np.empty(_BATCH, int64)
    for stretch in chosen:
        for first in range(starts[stretch], starts[stretch + 1], _BATCH):
            some = requests[first : min(first + _BATCH, starts[stretch + 1])]
            _offsets(some, layout, origin, keys, offsets)
            for i in range(len(some)):
                out[uint64((first + i) * row)] = cells[uint64(offsets[i])]


@inline
def _clip(key: uint64, layout: Array, lengths: Array) -> tuple[int, int, int]:
    """Where the part of a box that is in the chunk starts in each of them, and its number of lines."""
    source, target, lines = 0, 0, 1
    for axis in range(len(layout)):
        start = int64(key >> uint64(layout[axis, _SHIFT]) & uint64(layout[axis, _MASK])) - layout[axis, _BIAS]
        first = max(start, 0)
        lengths[axis] = min(start + layout[axis, _EXTENT], layout[axis, _CHUNK_LENGTH]) - first
        source += first * layout[axis, _CHUNK_STRIDE]
        target += (first - start) * layout[axis, _BOX_STRIDE]
        lines *= lengths[axis] if axis + 1 < len(layout) else 1
    return source, target, lines


@inline
def _next_line(layout: Array, lengths: Array, place: Array, source: int, target: int) -> tuple[int, int]:
    """After the last line, `place` is all zeros again."""
    for axis in range(len(layout) - 2, -1, -1):
        step = 1 if place[axis] + 1 < lengths[axis] else -place[axis]
        place[axis] += step
        source += step * layout[axis, _CHUNK_STRIDE]
        target += step * layout[axis, _BOX_STRIDE]
        if step == 1:
            break
    return source, target


@kernel
def copy_boxes(
    requests: Array, starts: Array, chosen: Array, cells: Array, origin: int, layout: Array, out: Array, row: int
) -> None:
    lengths, place, stride = np.empty(len(layout), int64), np.zeros(len(layout), int64), layout[-1, _CHUNK_STRIDE]
    for stretch in chosen:
        for i in range(starts[stretch], starts[stretch + 1]):
            source, target, lines = _clip(uint64(requests[i, 0]), layout, lengths)
            source, target, length = source + origin, target + i * row, lengths[-1]
            for _ in range(lines):
                if stride == 1:
                    for k in range(length):
                        out[uint64(target + k)] = cells[uint64(source + k)]
                else:
                    for k in range(length):
                        out[uint64(target + k)] = cells[uint64(source + k * stride)]
                source, target = _next_line(layout, lengths, place, source, target)


# A weight is that of the next cell along its axis. If its sign is set, it is that of the first cell, and the other
# lies elsewhere. A cell of weight 0 still spreads its NaN, as in scipy.


@inline
def _is_single(weight: float) -> bool:
    return np.signbit(weight)


@inline
def _along_one(cells: Array, at: int, step: int, weight: float) -> float:
    if _is_single(weight):
        return -weight * cells[uint64(at)]
    return (1 - weight) * cells[uint64(at)] + weight * cells[uint64(at + step)]


@inline
def _along_two(cells: Array, at: int, step: int, weight: float, inner_step: int, inner: float) -> float:
    first = _along_one(cells, at, inner_step, inner)
    if _is_single(weight):
        return -weight * first
    return (1 - weight) * first + weight * _along_one(cells, at + step, inner_step, inner)


@inline
def _blend(cells: Array, at: int, steps: Array, weights: Array, row: int) -> float:
    """The last two axes are unrolled, and the corners of the others are counted through."""
    count, total = len(steps), 0.0
    if count == 1:
        return _along_one(cells, at, steps[0], weights[row, 1])
    for corner in range(1 << (count - 2)):
        factor, place = 1.0, at
        for axis in range(count - 2):
            weight = weights[row, axis + 1]
            if not corner >> axis & 1:
                factor *= -weight if _is_single(weight) else 1 - weight
            elif _is_single(weight):
                break
            else:
                factor, place = factor * weight, place + steps[axis]
        else:
            outer, inner = weights[row, count - 1], weights[row, count]
            total += factor * _along_two(cells, place, steps[count - 2], outer, steps[count - 1], inner)
    return total


@kernel
def blend_boxes(
    requests: Array,
    starts: Array,
    chosen: Array,
    cells: Array,
    origin: int,
    layout: Array,
    out: Array,
    row: int,
    steps: Array,
) -> None:
    """After its key, a request has a weight for each of `steps`, which are the chunk's strides on the linear axes."""
    weights, is_cell = requests.view(float64), layout[-1, _EXTENT] == 1
    keys, offsets = np.empty(_BATCH, uint64), np.empty(_BATCH, int64)
    lengths, place, stride = np.empty(len(layout), int64), np.zeros(len(layout), int64), layout[-1, _CHUNK_STRIDE]
    for stretch in chosen:
        if is_cell:
            for first in range(starts[stretch], starts[stretch + 1], _BATCH):
                some = requests[first : min(first + _BATCH, starts[stretch + 1])]
                _offsets(some, layout, origin, keys, offsets)
                for i in range(len(some)):
                    out[uint64((first + i) * row)] = _blend(cells, offsets[i], steps, weights, first + i)
            continue
        for i in range(starts[stretch], starts[stretch + 1]):
            source, target, lines = _clip(requests[i, 0], layout, lengths)
            for _ in range(lines):
                for k in range(lengths[-1]):
                    out[i * row + target + k] = _blend(cells, origin + source + k * stride, steps, weights, i)
                source, target = _next_line(layout, lengths, place, source, target)
