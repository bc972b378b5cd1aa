"""Compiled loops that answer requests from one chunk: with a cell, a box of cells, or a blend of neighbours.

A chunk is flat `cells` with the first at `origin`. The requests are the stretches numbered `chosen`, which lie between
`starts`. The answer to request i starts at ``out[i * row]``. `layout` has a row for each axis, with these columns.
"""

import math

import numpy as np
from numpy import float64, int64, uint64

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import inline, kernel, prefetch, subroutine

# A box starts in the chunk at ``(key >> _SHIFT & _MASK) - _BIAS``, which may be negative, and is _EXTENT long.
_SHIFT, _MASK, _BIAS, _EXTENT, _CHUNK_LENGTH, _CHUNK_STRIDE, _BOX_STRIDE = range(7)
_AHEAD = 8  # The cells of this many later requests are prefetched while one is blended.
_BATCH = 256  # The offsets of this many requests are found before any cell is fetched, so that the fetches overlap.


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
    """Copy the cell that each request asks for from a flattened chunk, `cells`, to ``out[i * row]`` for request i.

    Only the requests from ``starts[s]`` to ``starts[s + 1]`` are answered, for each s in `chosen`. A request's first
    word packs its indices, as `layout` describes. The chunk's first cell is ``cells[origin]``.
    """
    keys, offsets = np.empty(_BATCH, uint64), np.empty(_BATCH, int64)
    for stretch in chosen:
        for first in range(starts[stretch], starts[stretch + 1], _BATCH):
            some = requests[first : min(first + _BATCH, starts[stretch + 1])]
            _offsets(some, layout, origin, keys, offsets)
            for i in range(len(some)):
                out[uint64((first + i) * row)] = cells[uint64(offsets[i])]


@inline
def _clip(key: uint64, layout: Array, lengths: Array) -> tuple[int, int, int]:
    """Intersect a chunk with the rectangular box of cells that a request's `key` asks for.

    Write the shape of the overlap to `lengths`. Return its flat offset in the chunk, its flat offset in the box, and
    its number of lines along the last axis. `layout` has the sizes and strides of both.
    """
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
    """Step to the next line of a region of shape `lengths`, and return its flat offsets in the chunk and the output.

    A line runs along the last axis. `source` and `target` are the current line's offsets. `place` has its indices and
    is advanced, back to zeros after the last line.
    """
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


@inline
def _corners(weight: float, step: int) -> tuple[float, float, int]:
    """Return the weights of two neighbouring cells for linear interpolation on one axis, and their distance.

    `weight` is that of the second cell, which lies `step` elements on. If its sign is set, the second lies outside the
    chunk and `weight` is minus that of the first, which is then taken twice, by halves. A cell of weight 0 still
    spreads its NaN, as in scipy.
    """
    is_single = math.copysign(1.0, weight) < 0
    return -weight / 2 if is_single else 1 - weight, -weight / 2 if is_single else weight, 0 if is_single else step


@inline
def _plane(cells: Array, at: int, rows: tuple[float, float, int], columns: tuple[float, float, int]) -> float:
    (upper, lower, down), (left, right, across) = rows, columns
    above = left * cells[uint64(at)] + right * cells[uint64(at + across)]
    return upper * above + lower * (left * cells[uint64(at + down)] + right * cells[uint64(at + down + across)])


@subroutine
def _blend(cells: Array, offsets: Array, weights: Array, steps: Array, totals: Array) -> None:
    """Interpolate linearly between the `cells` around some points, and write the result for each to `totals`.

    `offsets` has the flat position of each point's first corner, and `steps` the stride of each interpolated axis. A
    row of `weights` has a request's key and then a weight for each axis. The last three axes are unrolled.
    """
    count, outer = len(steps), max(0, len(steps) - 3)
    across, down, deep = steps[count - 1], steps[count - 2] if count > 1 else 0, steps[count - 3] if count > 2 else 0
    for corner in range(1 << outer):
        for i in range(len(totals)):
            ahead = offsets[min(i + _AHEAD, len(totals) - 1)]
            for line in (ahead, ahead + down, ahead + deep, ahead + down + deep):
                prefetch(cells, uint64(line))
            factor, at = 1.0, offsets[i]
            for axis in range(outer):
                first, second, step = _corners(weights[i, axis + 1], steps[axis])
                factor *= second if corner >> axis & 1 else first
                at += step * (corner >> axis & 1)
            columns, rows = (
                _corners(weights[i, count], across),
                _corners(weights[i, count - 1] if count > 1 else -1.0, down),
            )
            value = _plane(cells, at, rows, columns)
            if count > 2:
                near, far, step = _corners(weights[i, count - 2], deep)
                value = near * value + far * _plane(cells, at + step, rows, columns)
            totals[i] = factor * value + (totals[i] if corner else 0.0)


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
    """Interpolate linearly in a flattened chunk, `cells`, and write the results for request i from ``out[i * row]`` on.

    A request's first word packs where a rectangular box of cells starts, as `layout` describes. A weight follows for
    each interpolated axis, and `steps` has the chunk's strides on those axes. Only the requests from ``starts[s]`` to
    ``starts[s + 1]`` are answered, for each s in `chosen`. The chunk's first cell is ``cells[origin]``.
    """
    weights, stride = requests.view(float64), layout[-1, _CHUNK_STRIDE]
    room = max(_BATCH, layout[-1, _EXTENT])
    keys, offsets, totals = np.empty(_BATCH, uint64), np.empty(room, int64), np.empty(room)
    lengths, place, repeated = (
        np.empty(len(layout), int64),
        np.zeros(len(layout), int64),
        np.empty((room, len(steps) + 1)),
    )
    for stretch in chosen:
        if layout[-1, _EXTENT] == 1:
            for first in range(starts[stretch], starts[stretch + 1], _BATCH):
                stop = min(first + _BATCH, starts[stretch + 1])
                _offsets(requests[first:stop], layout, origin, keys, offsets)
                _blend(cells, offsets, weights[first:stop], steps, totals[: stop - first])
                for i in range(first, stop):
                    out[uint64(i * row)] = totals[i - first]
            continue
        for i in range(starts[stretch], starts[stretch + 1]):
            source, target, lines = _clip(requests[i, 0], layout, lengths)
            for k in range(lengths[-1]):
                for column in range(len(steps) + 1):
                    repeated[k, column] = weights[i, column]
            for _ in range(lines):
                for k in range(lengths[-1]):
                    offsets[k] = origin + source + k * stride
                line = i * row + target
                _blend(cells, offsets, repeated, steps, out[line : line + lengths[-1]])
                source, target = _next_line(layout, lengths, place, source, target)
