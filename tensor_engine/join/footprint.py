"""Turning the cells that a point covers into requests to the chunks that hold them.

On each axis a point covers one cell, a window of cells, the whole axis, or the two cells that it is *blended* from by
linear interpolation. What it covers is cut into *boxes* no larger than a chunk. A box makes a *request* to each chunk
that it reaches into. The request's key has the chunk's number in its high bits, and below that a bit field for the
box's start on each axis. An *answer* is the whole box, with zeros for what the chunk does not hold, so a box is the sum
of its answers. A box that lies outside the source asks the *void*, which is an empty chunk numbered after the last.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tensor_engine.join.requests import RequestFormat
from tensor_engine.join.sums import weighted_sum
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, KeySpace
from tensor_engine.runtime import Job, MinMemory
from tensor_engine.sources.chunks import AxisChunks
from tensor_engine.sources.source import Index, Source

_kernels = LazyModule("tensor_engine.kernels.route")
_NONE = np.empty(0, np.int32)
_FLOAT = np.dtype(np.float64)


class Between(NamedTuple):
    """The positions of points on an interpolated axis: the two cells around each, and the weight of the second."""

    first: Array
    second: Array
    weight: Array


@dataclass(frozen=True)
class AxisSpan:
    """A description of what each point reads on one axis of a chunked array: `extent` cells, in pieces of `box`.

    A piece is no longer than a chunk. To ask a chunk for a piece, the chunk's number and the piece's start are packed
    into an integer, and `shift` and `chunk_step` say where this axis's part of that goes.
    """

    chunking: AxisChunks
    extent: int
    box: int
    #: This axis's bit field starts at this bit of a key.
    shift: int
    #: A step to the next chunk on this axis adds this much to a key.
    chunk_step: int

    @property
    def boxes(self) -> int:
        return -(-self.extent // self.box)

    @property
    def bits(self) -> int:
        return (self.chunking.longest + self.box - 2).bit_length()

    def key(self, chunks: Array, starts: Array) -> Array:
        """Return what this axis adds to the integer key of each request: its chunk, and its start within that chunk.

        `chunks` has the number of each request's chunk on this axis, and `starts` the first cell that it wants.
        """
        keys = starts - self.chunking.start_of(chunks)
        if self.box > 1:
            keys += self.box - 1
        keys <<= self.shift
        keys += chunks * self.chunk_step
        return keys

    def max_chunks(self, is_whole: bool) -> int:
        """Return the most chunks that one piece of `box` consecutive cells can overlap on this axis.

        `is_whole` says that points read the whole axis, so that the pieces line up with regular chunks.
        """
        chunking = self.chunking
        if chunking.edges is None:
            return 1 if is_whole or self.box == 1 else min(2, chunking.count)
        lasts = np.maximum(chunking.edges[1:] - 1, 0)
        return (
            int((chunking.chunk_of(np.minimum(lasts + self.box, chunking.size) - 1) - chunking.chunk_of(lasts)).max())
            + 1
        )


def is_blendable(source: Source) -> bool:
    return source.dtype.kind in "iufcmM"


def is_plain_float(source: Source) -> bool:
    """Return whether an array stores float32 or float64 values that are used as they are, without any decoding."""
    return (
        source.stored_dtype in (np.float32, np.float64)
        and source.dtype == source.stored_dtype
        and not source.is_decoded
    )


class Footprint(RequestFormat):
    """The cells that each point reads from some equally chunked sources, and how to ask the chunks for them.

    `ask` turns points into requests to chunks, and `values` turns the answers into each point's values. Coordinate i of
    a point is on ``axes[i]``, and the other axes are read whole. `window` has the number of cells that a point covers
    on each of `axes`, and `linear` names the axes that are interpolated.
    """

    def __init__(self, sources: Sequence[Source], axes: Index, window: Index | None = None, linear: Index = ()) -> None:
        self.sources, self.axes, self.linear = list(sources), axes, tuple(sorted(linear))
        grid = sources[0].grid
        extents = dict(enumerate(sources[0].shape)) | dict(zip(axes, window or [1] * len(axes), strict=True))
        self._row_axes = [*(axes if window else ()), *(axis for axis in extents if axis not in axes)]
        self.row_shape = tuple(extents[axis] for axis in self._row_axes)
        self.chunks = KeySpace(chunking.count for chunking in grid)
        self.void = self.chunks.cells
        boxes = [max(1, min(extents[axis], chunking.longest)) for axis, chunking in enumerate(grid)]
        bits = [(chunking.longest + box - 2).bit_length() for chunking, box in zip(grid, boxes, strict=True)]
        self.place_bits = sum(bits)
        self.spans = [
            AxisSpan(
                chunking, extents[i], boxes[i], sum(bits[i + 1 :]), math.prod(self.chunks.shape[i + 1 :]) << sum(bits)
            )
            for i, chunking in enumerate(grid)
        ]
        #: A footprint whose keys need more than MAX_KEY_BITS bits cannot be used.
        self.key_bits = self.void.bit_length() + self.place_bits
        self.request_dtype = np.dtype(np.uint32 if self.key_bits <= 32 and not linear else np.uint64)
        self.request_bytes = self.request_dtype.itemsize * (1 + len(linear))
        self.box_count, self.box_cells = math.prod(span.boxes for span in self.spans), math.prod(boxes)
        self.requests_per_point = self.box_count

        #: `cell_types` has the type of each source's cells in an answer, and `offsets` the byte at which they start.
        self.cell_types = [
            np.dtype(np.complex128 if s.dtype.kind == "c" else _FLOAT) if linear else s.stored_dtype for s in sources
        ]
        self.offsets, end = [], 0
        alignments = [math.gcd(8, dtype.itemsize) for dtype in self.cell_types]
        for dtype, alignment in zip(self.cell_types, alignments, strict=True):
            self.offsets.append(end + -end % alignment)
            end = self.offsets[-1] + self.box_cells * dtype.itemsize
        self.answer_bytes = max(1, end + -end % max(alignments))
        self.answer_dtype = np.dtype(f"u{math.gcd(8, self.answer_bytes)}")

    def for_job(self, job: Job) -> Self:
        footprint = copy.copy(self)
        footprint.sources = [source.for_job(job) for source in self.sources]
        return footprint

    @property
    def dtypes(self) -> list[np.dtype[Any]]:
        """Return the dtype of the values that points get from each array that is read.

        Interpolated numbers are float64 or complex128. Other values keep their array's dtype.
        """
        pairs = zip(self.sources, self.cell_types, strict=True)
        return [cells if self.linear and source.dtype.kind not in "mM" else source.dtype for source, cells in pairs]

    @property
    def point_bytes(self) -> int:
        reach = math.prod(span.max_chunks(axis not in self.axes) for axis, span in enumerate(self.spans))
        box = (reach << len(self.linear)) * self.bytes_per_request + 16 * len(self.spans) + 32
        return self.box_count * (box + 2 * self.box_cells * sum(dtype.itemsize for dtype in self.dtypes))

    @property
    def need(self) -> MinMemory:
        """Return the memory that a task needs to hold one chunk of each source."""
        return sum((chunk_need(source, bool(self.linear)) for source in self.sources), MinMemory())

    def ask_by_keys(self, points: KeySpace, keys: Array) -> tuple[Array, Array]:
        """Return a matrix with a row for each request that some points make to a chunk for cells, and the rows' owners.

        The points are given as row-major `keys` in the shape of `points`, and must lie inside the array. The matrix
        begins with a row for each box of cells that a point reads. A box that reaches into further chunks has extra
        rows at the end, and the owners say which box each of those belongs to.
        """
        spans = [self.spans[axis] for axis in self.axes]
        if (
            self.box_count != 1
            or points.words > 1
            or not all(span.chunking.step for span in self.spans)
            or any(span.box > 1 for span in spans)
        ):
            return self.ask(dict(zip(self.axes, points.decode(keys, by_axis=True), strict=True)), len(keys))
        weights, steps = [1 << span.shift for span in spans], [span.chunking.step for span in spans]
        jumps = [span.chunk_step - (span.chunking.step << span.shift) for span in spans]
        biases = sum(span.box - 1 << span.shift for span in self.spans)
        return weighted_sum(points, keys, weights, biases, self.request_dtype, steps, jumps)[:, None], _NONE

    def _starts(self, places: Mapping[int, Any], count: int) -> list[tuple[Any, Array | None]]:
        """Cut the cells that `count` points read into boxes no larger than a chunk, and return the boxes' bounds.

        `places` maps an axis to the points' positions on it. The result has ``(starts, stops)`` for each axis of the
        source, with an element for each box of each point. `stops` is None if boxes are one cell long on that axis. On
        an interpolated axis it is None too, and `starts` is a `Between`.
        """
        numbers = np.indices([span.boxes for span in self.spans]).reshape(len(self.spans), -1)
        found: list[tuple[Any, Array | None]] = []
        for axis, span in enumerate(self.spans):
            place = places[axis] if axis in places else np.zeros(count, np.int64)
            if axis in self.linear:
                found.append(
                    (
                        Between(*(np.repeat(each, self.box_count) for each in place)) if self.box_count != 1 else place,
                        None,
                    )
                )
                continue
            offsets = numbers[axis] * span.box
            starts = place if self.box_count == 1 else (place[:, None] + offsets).reshape(-1)
            stops = (place[:, None] + np.minimum(offsets + span.box, span.extent)).reshape(-1) if span.box > 1 else None
            found.append((starts, stops))
        return found

    def ask(self, places: Mapping[int, Any], count: int) -> tuple[Array, Array]:
        """Return a matrix of the requests that `count` points make to chunks, and the owner of each extra request.

        `places` maps an axis to the points' cells on it, which may lie outside the source, or to a `Between`. A point's
        cells are cut into boxes no larger than a chunk, and the matrix begins with a request for each box. A box that
        needs several chunks makes extra requests, which follow. Their owner is the number of that box.
        """
        boxes = self._starts(places, count)
        is_void = np.zeros(count * self.box_count, bool)
        for span, (starts, stops) in zip(self.spans, boxes, strict=True):
            cells = starts.first if isinstance(starts, Between) else starts
            is_void |= (
                cells.view(np.uint64) >= span.chunking.size
                if stops is None
                else (stops <= 0) | (cells >= span.chunking.size)
            )
        voids = np.flatnonzero(is_void)
        requests = _Requests(len(is_void))
        for span, (starts, stops) in zip(self.spans, boxes, strict=True) if len(voids) < len(is_void) else ():
            if isinstance(starts, Between):
                requests.blend(span, starts, voids)
            else:
                requests.cover(span, starts, stops, voids)
        requests.keys[voids] = self.void << self.place_bits
        rows = np.zeros((len(requests.keys), 1 + len(self.linear)), self.request_dtype)
        rows[:, 0] = requests.keys
        for column, weights in enumerate(requests.weights, 1):
            rows.view(_FLOAT)[:, column] = weights
        return rows, requests.owners.astype(np.int32)

    def values(self, answers: Array, owners: Array, count: int, off: Array = _NONE) -> list[Array]:
        """Return for each source an array of the values of `count` points, put together from the chunks' `answers`.

        `owners` is the second result of `ask`. `off` has the numbers of the points that lie outside the source, whose
        values are arbitrary.
        """
        if len(off) == count:
            return [np.zeros((count, *self.row_shape), dtype) for dtype in self.dtypes]
        if len(owners):
            _kernels.add_rows(answers.view(_FLOAT) if self.linear else answers, owners)
        cells, found = answers[: len(answers) - len(owners)].view(np.uint8), []
        for source, dtype, offset in zip(self.sources, self.cell_types, self.offsets, strict=True):
            own = cells[:, offset : offset + self.box_cells * dtype.itemsize].view(dtype)
            if self.linear and dtype.kind == "c":  # An answer has a box of real parts, and then one of imaginary parts.
                own = np.ascontiguousarray(own.view(_FLOAT).reshape(-1, 2, self.box_cells).swapaxes(1, 2)).view(dtype)
            rows = np.ascontiguousarray(self._arranged(own, count))
            if len(off) and source.is_decoded:  # Zeros may not decode, as with a date too early for NumPy.
                rows[off] = rows[np.count_nonzero(off == np.arange(len(off)))]
            if not self.linear:
                rows = self._finished(source, rows)
            elif source.dtype.kind in "mM":
                rows = np.where(rows == rows, rows.round(), -(2.0**63)).astype(np.int64).view(source.dtype)
            found.append(rows)
        return found

    def _finished(self, source: Source, rows: Array) -> Array:
        return source.finish(rows)

    def _arranged(self, boxes: Array, count: int) -> Array:
        axes = [axis for axis, span in enumerate(self.spans) if span.extent != 1]
        spans, ndim = [self.spans[axis] for axis in axes], len(axes)
        # Interleave each axis's box number with the place in the box, then drop the padding.
        rows = boxes.reshape(count, *(span.boxes for span in spans), *(span.box for span in spans))
        rows = rows.transpose(0, *(1 + axis + half for axis in range(ndim) for half in (0, ndim)))
        rows = rows.reshape(count, *(span.boxes * span.box for span in spans))
        rows = rows[(slice(None), *(slice(span.extent) for span in spans))]
        return rows.transpose(0, *(1 + axes.index(axis) for axis in self._row_axes if axis in axes)).reshape(
            count, *self.row_shape
        )


class _Requests:
    """The requests to chunks for some boxes of cells, while their keys are built up one axis at a time.

    Each box starts with one request, and gets copies if it reaches into further chunks. `owners` has each copy's box.
    """

    def __init__(self, boxes: int) -> None:
        self.keys, self.owners = np.zeros(boxes, np.int64), np.empty(0, np.int64)
        self.weights: list[Array] = []

    def _each(self, by_box: Array) -> Array:
        return np.concatenate([by_box, by_box[self.owners]]) if len(self.owners) else by_box

    def _chosen(self, by_box: Array) -> tuple[Array, Array]:
        """Return the indices of all requests for the boxes of cells that the mask `by_box` selects, and the box of
        each.

        A box has one request for each chunk that it overlaps.
        """
        boxes, further = np.flatnonzero(by_box), np.flatnonzero(by_box[self.owners])
        return np.concatenate([boxes, len(by_box) + further]), np.concatenate([boxes, self.owners[further]])

    def _advance(self, terms: Array, copies: Sequence[tuple[Array, Array, Array]]) -> None:
        """Add one more axis to the requests' keys, and append requests for boxes that reach into further chunks on it.

        `terms` has the amount to add for each box of cells. Each of `copies` has the positions of requests to copy,
        their boxes, and the amounts that the copies get instead.
        """
        more = [self.keys[chosen] + own for chosen, _, own in copies]
        self.keys += self._each(terms)
        if any(map(len, more)):
            self.keys = np.concatenate([self.keys, *more])
            self.owners = np.concatenate([self.owners, *(boxes for _, boxes, _ in copies)])
            self.weights = [np.concatenate([each, *(each[chosen] for chosen, _, _ in copies)]) for each in self.weights]

    def cover(self, span: AxisSpan, starts: Array, stops: Array | None, voids: Array) -> None:
        chunking, copies = span.chunking, []
        chunks = chunking.chunk_of(starts if stops is None else np.maximum(starts, 0))
        if stops is not None:
            further = chunking.chunk_of(np.minimum(stops, chunking.size) - 1) - chunks
            further[voids] = 0
            for step in range(1, int(further.max()) + 1):
                chosen, boxes = self._chosen(further >= step)
                copies.append((chosen, boxes, span.key(chunks[boxes] + step, starts[boxes])))
        self._advance(span.key(chunks, starts), copies)

    def blend(self, span: AxisSpan, place: Between, voids: Array) -> None:
        chunking, chunks = span.chunking, span.chunking.chunk_of(place.first)
        is_apart = (place.second - place.first != 1) | (chunking.chunk_of(place.second) != chunks)
        is_apart[voids] = False
        chosen, boxes = self._chosen(is_apart)
        seconds = place.second[boxes]
        weights = np.concatenate([place.weight, place.weight[self.owners], -place.weight[boxes]])
        weights[chosen] = -(1 - place.weight[boxes])
        self._advance(span.key(chunks, place.first), [(chosen, boxes, span.key(chunking.chunk_of(seconds), seconds))])
        self.weights.append(weights)


def chunk_need(source: Source, is_blended: bool) -> MinMemory:
    """Return the memory needed to read a chunk of a source.

    If its values are interpolated (`is_blended`), that includes decoding them into floats.
    """
    if not is_blended or is_plain_float(source):
        return source.need
    cells = math.prod(chunking.longest for chunking in source.grid)
    return source.need + MinMemory(cells * (source.dtype.itemsize + 10), source.need.what)


def _cuts(source: Source) -> tuple[Any, ...]:
    return tuple(
        (chunking.size, chunking.step, chunking.edges is None or chunking.edges.tobytes()) for chunking in source.grid
    )


def footprints_of(
    sources: Sequence[Source], uses: Sequence[tuple[Index, Index | None, Index]], room: int, kinds: Sequence[Any] = ()
) -> tuple[list[Footprint], list[list[int]]]:
    """Group the arrays whose cells can be looked up together at some points, and make a `Footprint` for each group.

    A footprint works out which chunks and cells each point reads. Return the footprints, and for each the indices of
    its arrays in `sources`. `uses` has, for each array, the axes that the points index, the window of cells at each
    point, and the axes that are interpolated. Arrays are grouped if they have the same use, the same chunk edges and
    the same entry in `kinds`, as long as a chunk of each fits in `room` bytes.
    """
    sources = [source.as_workers_see_it() for source in sources]
    alike: dict[Any, list[int]] = {}
    for number, (source, use) in enumerate(zip(sources, uses, strict=True)):
        alike.setdefault((use, _cuts(source), kinds[number] if kinds else None), []).append(number)
    groups: list[list[int]] = []
    for numbers in alike.values():
        size = max(1, room // max(1, *(chunk_need(sources[i], bool(uses[i][2])).nbytes for i in numbers)))
        groups += (numbers[first : first + size] for first in range(0, len(numbers), size))
    return [Footprint([sources[i] for i in group], *uses[group[0]]) for group in groups], groups


def joint_need(footprints: Sequence[Footprint]) -> MinMemory:
    """Return the least memory that a task needs to look up points in several groups of arrays, one group at a time.

    Each of `footprints` describes a group. The result covers a chunk of each array in the group that needs most, and
    one point's values in all groups.
    """
    point = MinMemory(
        sum(each.point_bytes for each in footprints), "the values of one point", "take fewer cells for each"
    )
    return max((footprint.need for footprint in footprints), key=lambda need: need.nbytes) + point
