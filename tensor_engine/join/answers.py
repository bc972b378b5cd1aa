"""Answering the requests of points from the sources' chunks."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from tensor_engine.join.footprint import Footprint, is_plain_float
from tensor_engine.join.requests import RequestFormat
from tensor_engine.join.tiles import TileRequests
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array, stable_order, stretches
from tensor_engine.runtime import Task
from tensor_engine.runtime.machine import return_freed_memory
from tensor_engine.sources.buffers import flat_memory
from tensor_engine.sources.source import ChunkReader, Index, Source

_boxes, _route = LazyModule("tensor_engine.kernels.boxes"), LazyModule("tensor_engine.kernels.route")


def _floats(source: Source, chunk: Array) -> list[Array]:
    """Decode a chunk of the array `source` to floats, and return a list of one array, or of real and imaginary parts.

    Times become their numbers of ticks, and missing values become NaN.
    """
    values = chunk if is_plain_float(source) else source.finish(chunk)
    if values.dtype.kind in "mM":
        return [np.where(np.isnat(values), np.nan, values.view(np.int64))]
    if source.null is not None:
        return [np.where(values == source.null, np.nan, values)]
    components = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return [
        np.require(component, np.float32 if component.dtype == np.float32 else np.float64, "A")
        for component in components
    ]


class _Filler:
    """A callable that answers requests for cells from one chunk, by copying or interpolating its cells.

    The chunk belongs to the source with this `number` among those that are read together. `component` is 1 if it is the
    imaginary part of complex values that are interpolated, and otherwise 0.
    """

    def __init__(self, footprint: Footprint, number: int, chunk: Array, component: int = 0) -> None:
        cells, origin = flat_memory(chunk)
        unit, spans = cells.itemsize, footprint.spans
        words = 1 if footprint.linear else chunk.itemsize // unit
        strides = [stride // unit for stride in chunk.strides]
        rows = [
            (
                span.shift,
                (1 << span.bits) - 1,
                span.box - 1,
                span.box,
                length,
                stride,
                words * math.prod(each.box for each in spans[axis + 1 :]),
            )
            for axis, (span, length, stride) in enumerate(zip(spans, chunk.shape, strides, strict=True))
        ]
        # The last row of the layout describes the axis along which lines of cells are copied.
        rows = sorted(rows, key=lambda row: row[3] > 1) + [(0, 0, 0, words, words, 1, 1)] * (words > 1)
        layout = np.array(rows, np.int64)
        self._start, self._dtype = footprint.offsets[number], np.dtype(np.float64) if footprint.linear else cells.dtype
        self._row = footprint.answer_bytes // self._dtype.itemsize
        self._arguments = cells, origin, layout
        self._more: tuple[Array, ...] = ()
        self._kernel = _boxes.copy_cells if footprint.box_cells * words == 1 else _boxes.copy_boxes
        if footprint.linear:
            self._start += component * footprint.box_cells * self._dtype.itemsize
            self._arguments = cells.view(chunk.dtype), origin, layout
            self._kernel, self._more = _boxes.blend_boxes, (np.array([strides[axis] for axis in footprint.linear]),)

    def __call__(self, requests: Array, starts: Array, chosen: Array, answers: Array) -> None:
        out = answers.reshape(-1).view(np.uint8)[self._start :].view(self._dtype)
        self._kernel(requests, starts, chosen, *self._arguments, out, self._row, *self._more)


class _Answerer:
    """A callable that takes a matrix of requests for cells, reads their chunks, and returns a row of cells for each.

    It keeps the latest chunk of each source for the next call.
    """

    def __init__(self, footprint: Footprint, readers: Sequence[ChunkReader], task: Task) -> None:
        self._footprint, self._readers, self._task = footprint, readers, task
        # The allocator keeps a few freed chunks, which a task cannot afford if one is large beside its share.
        self._is_tight = footprint.need.nbytes > max(2**21, task.memory)
        self._latest: int | None = None
        self._fillers: list[_Filler] = []

    def __call__(self, requests: Array) -> Array:
        footprint = self._footprint
        answers = np.zeros(
            (len(requests), footprint.answer_bytes // footprint.answer_dtype.itemsize), footprint.answer_dtype
        )
        starts = np.empty(len(requests) + 1, np.int64)  # Only the part that is filled takes up memory.
        count = _route.find_stretches(requests, np.uint64(footprint.place_bits), starts)
        chunks, order = stable_order(requests[starts[:count], 0] >> footprint.place_bits)
        chunks, edges = stretches(chunks)
        for chunk, (first, stop) in zip(map(int, chunks), itertools.pairwise(edges), strict=True):
            if chunk != footprint.void:
                self._load(chunk)
                for number in range(len(self._fillers)):
                    self._fillers[number](requests, starts, order[first:stop], answers)
        return answers

    def _load(self, chunk: int) -> None:
        if chunk != self._latest:
            self._task.checkpoint()
            self._fillers, self._latest = [], chunk
            if self._is_tight:
                return_freed_memory()
            for number in range(len(self._readers)):
                self._fillers += self._read(number, self._footprint.chunks.point(chunk))

    def _read(self, number: int, index: Index) -> list[_Filler]:
        footprint, source = self._footprint, self._footprint.sources[number]
        self._task.counts["chunks_read"] += not source.resident
        chunk = source.trimmed(self._readers[number](index), index)
        components = _floats(source, chunk) if footprint.linear else [chunk]
        return [_Filler(footprint, number, each, component) for component, each in enumerate(components) if each.nbytes]


@contextmanager
def answering(form: RequestFormat, task: Task) -> Iterator[Callable[[Array], Array]]:
    """Open the arrays ``form.sources``, and give the ``with`` block a function that reads cells from their chunks.

    That function takes a matrix with a row for each request, which names a chunk and cells in it, and returns a matrix
    with those cells in the same rows. The requests may be in any order. One call reads each chunk at most once.
    """
    with ExitStack() as stack:
        if isinstance(form, TileRequests):
            yield partial(form.answer, stack.enter_context(form.selection.inner.open(task)))
        else:
            assert isinstance(form, Footprint)
            yield _Answerer(form, [stack.enter_context(source.open()) for source in form.sources], task)
