"""Sorting requests into buckets of neighbouring chunks, and putting their answers back in the original order."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensor_engine.join.requests import RequestFormat
from tensor_engine.kernels import LazyModule
from tensor_engine.model import Array
from tensor_engine.runtime import KeptBytes, Lifetime, ScratchDir, Spiller, Task

_kernels = LazyModule("tensor_engine.kernels.route")
_BUCKET = np.dtype(np.uint16)


@dataclass(frozen=True)
class ExchangeScratch:
    """The scratch folders used while a chunked array is read at points in any order.

    `requests` holds the lists of cells wanted from each chunk, and `answers` the values that were read.
    `may_hold_answers` says whether the values may stay in memory instead, where there is room.
    """

    #: `requests` is for what is no longer needed once the chunks have been read, and `answers` is for the rest.
    requests: ScratchDir
    answers: ScratchDir
    may_hold_answers: bool

    def identity(self) -> tuple[ScratchDir, ScratchDir]:
        """Return the two folders, which are all that goes into this object's fingerprint.

        `may_hold_answers` is left out, as work that is kept for resuming is never in memory.
        """
        return self.requests, self.answers

    def keep_requests(self, task: Task, array: Array, edges: Array) -> KeptBytes:
        return Spiller(task, Lifetime.JOB, self.requests).keep(array, edges)

    def keep_answers(self, task: Task, array: Array, edges: Array) -> KeptBytes:
        return Spiller(task, Lifetime.JOB if self.may_hold_answers else None, self.answers).keep(array, edges)


def joined(stretches: Sequence[KeptBytes], dtype: np.dtype[Any], row_bytes: int) -> Array:
    """Read `stretches`, which are bytes kept in memory or scratch files, and return them end to end as a new matrix.

    It has this `dtype`, and rows of `row_bytes` bytes. From object storage they are fetched in parallel.
    """
    data, start = np.empty(sum(each.nbytes for each in stretches), np.uint8), 0
    waiting = [each.start_read() for each in reversed(stretches) if each.nbytes]
    while waiting:
        cells = np.frombuffer(waiting.pop()(), np.uint8)
        data[start : start + len(cells)] = cells
        start += len(cells)
    return data.view(dtype).reshape(-1, row_bytes // dtype.itemsize)


@dataclass(frozen=True)
class Buckets:
    """A division of the chunks from `first` on into `count` buckets of ``2**shift`` chunks each."""

    first: int
    shift: int
    count: int

    @classmethod
    def over(cls, first: int, last: int, maximum: int) -> Self:
        shift = ((last - first) // maximum).bit_length()
        return cls(first, shift, ((last - first) >> shift) + 1)


@dataclass(frozen=True)
class RequestRun:
    #: The requests, with a segment for each bucket.
    requests: KeptBytes
    #: The bucket of each request in the original order, followed by the length and the note of each batch.
    order: KeptBytes


@dataclass
class Touched:
    """The first and the last chunk that points ask for in each *bucket*, which is a range of a source's chunks.

    For a dask source, `chunks` lists them all.
    """

    lows: Array
    highs: Array
    chunks: Array

    @classmethod
    def none(cls, buckets: Buckets) -> Self:
        return cls(np.full(buckets.count, 2**63 - 1), np.full(buckets.count, -1), np.empty(0, np.int64))

    def add(self, other: "Touched") -> None:
        np.minimum(self.lows, other.lows, out=self.lows)
        np.maximum(self.highs, other.highs, out=self.highs)
        if len(other.chunks):
            self.chunks = np.union1d(self.chunks, other.chunks)


class RequestRunWriter:
    """Collects one task's requests for cells, and writes them grouped by bucket, which is a range of chunks.

    Each call of `write` makes one *run*, which also records the original order of its requests.
    """

    def __init__(self, form: RequestFormat, buckets: Buckets, places: ExchangeScratch, task: Task) -> None:
        self._form, self._buckets, self._places, self._task = form, buckets, places, task
        self._batches: list[tuple[Array, Array, Any]] = []
        self._counts = np.zeros(buckets.count, np.int64)
        self.touched = Touched.none(buckets)

    def add(self, requests: Array, note: Any) -> None:
        """Add a batch of requests for cells. `note` is returned later, together with the cells that answer them."""
        bits, numbers = self._form.place_bits, np.empty(len(requests), _BUCKET)
        base, shift = np.uint64(self._buckets.first << bits), np.uint64(self._buckets.shift + bits)
        _kernels.count_buckets(requests, base, shift, numbers, self._counts)
        self._batches.append((requests, numbers, note))

    def write(self) -> RequestRun:
        """Write the requests added since the last call, grouped by bucket of chunks, and return them as a run."""
        form, edges = self._form, np.concatenate([[0], self._counts.cumsum()])
        words = form.request_bytes // form.request_dtype.itemsize
        ordered, cursors = np.empty((edges[-1], words), form.request_dtype), edges.copy()
        for requests, numbers, _ in self._batches:
            _kernels.distribute(requests, numbers, cursors, ordered)
        notes = np.frombuffer(pickle.dumps([(len(numbers), note) for _, numbers, note in self._batches]), np.uint8)
        order = np.concatenate([*(numbers.view(np.uint8) for _, numbers, _ in self._batches), notes])
        self._batches = []
        self._note_chunks(ordered[:, 0], edges)
        self._counts[:] = 0
        places, task, order_edges = self._places, self._task, np.array([0, len(order) - len(notes), len(order)])
        return RequestRun(places.keep_requests(task, ordered, edges), places.keep_answers(task, order, order_edges))

    def _note_chunks(self, keys: Array, edges: Array) -> None:
        own, used, bits = Touched.none(self._buckets), np.flatnonzero(self._counts), self._form.place_bits
        if not self._buckets.shift:
            own.lows[used] = own.highs[used] = self._buckets.first + used
        elif len(used):
            own.lows[used] = np.minimum.reduceat(keys, edges[used]) >> bits
            own.highs[used] = np.maximum.reduceat(keys, edges[used]) >> bits
        if any(source.is_in_dask for source in self._form.sources):
            own.chunks = np.unique(keys >> bits).astype(np.int64) if self._buckets.shift else own.lows[used]
        self.touched.add(own)


@dataclass(frozen=True)
class AnsweredRun:
    """The values that were read from a chunked array for the requests for cells that one task wrote in one go.

    They are grouped by *bucket*, which is a range of the array's chunks. `stretches` has their bytes, and `starts` the
    first row of each bucket. `order` records the bucket of each request, so that the original order can be restored.
    """

    order: KeptBytes
    starts: Array
    stretches: Sequence[KeptBytes]

    def batches(self, form: RequestFormat) -> Iterator[tuple[Array, Any]]:
        """Yield ``(values, note)`` for each batch of requests for cells that `RequestRunWriter.add` was given.

        `values` has a row for each request, in the original order, with the cells that were read for it. `note` is
        whatever was given with the batch. `form` gives the type and the size of a row.
        """
        order, end = np.frombuffer(self.order.read(), np.uint8), int(self.order.edges[1])
        numbers, cursors, first = order[:end].copy().view(_BUCKET), self.starts.copy(), 0
        notes: Iterable[tuple[int, Any]] = pickle.loads(order[end:].tobytes())
        del order
        ordered = joined(self.stretches, form.answer_dtype, form.answer_bytes)
        for count, note in notes:
            answers = np.empty((count, ordered.shape[1]), ordered.dtype)
            _kernels.collect(ordered, numbers[first : first + count], cursors, answers)
            first += count
            yield answers, note
