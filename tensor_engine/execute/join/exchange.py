"""Joining points in their own order without a sort: requests go to their chunks, and answers come back by position.

1. Tasks turn points into requests, and write those as runs, in buckets of neighbouring chunks.
2. A task takes some buckets from all runs, reads each of their chunks once, and writes the answers in the same order.
3. A task takes one run's answers from all buckets, and undoes the move into buckets.

A bucket that is too much for one task goes through the same three steps, with finer buckets.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.execute.join.buckets import (
    AnsweredRun,
    Buckets,
    ExchangeScratch,
    RequestRun,
    RequestRunWriter,
    Touched,
    joined,
)
from tensor_engine.join.answers import answering
from tensor_engine.join.requests import RequestFormat
from tensor_engine.model import Array
from tensor_engine.runtime import (
    Chunk,
    Job,
    KeptBytes,
    Lifetime,
    Partition,
    RoomShare,
    ScratchDir,
    Task,
    TaskShare,
    partition_size,
)

_LONGEST_RUN = 2**21  # A run has at most this many requests.
_BUCKETS = 16, 1024  # These are the least and the greatest number of buckets.
_BUCKET_BYTES = 2**15  # A task gets one bucket for this many bytes of its room for requests.
TASKS_PER_THREAD = 4  # Chunks differ in cost, so equal numbers of points are not equal work.
_WORTH_A_TASK = 2**24  # Reading this many bytes of chunks is worth a task of its own.
_REQUEST_COST = 8  # Answering a request takes as long as reading this many bytes of a chunk.

#: A batch of points: their number, their requests in each format, and a note that comes back with the answers.
RequestBatch: TypeAlias = tuple[int, Sequence[Array], Any]
#: The answers for some buckets. Each item has the number of a run, and a segment for each run from that one on.
_Answers: TypeAlias = list[tuple[int, KeptBytes]]


def batches_per_point(memory: int, formats: Sequence[RequestFormat]) -> int:
    """Return into how many batches the reading of one point's values must be split to fit a task's `memory`.

    `formats` say what a point reads from each array. The result is 1 unless a point reads a very long row of cells.
    """
    return max(1, -(-sum(form.point_bytes for form in formats) // TaskShare.LARGE_BATCH.of(memory)))


def batch_length(memory: int, formats: Sequence[RequestFormat]) -> int:
    """Return how many points a task with this much `memory` handles at once when it looks them up in chunked arrays.

    `formats` say what a point reads from each array, and so how much memory it takes.
    """
    return max(1, TaskShare.LARGE_BATCH.of(memory) // max(1, sum(form.point_bytes for form in formats)))


@dataclass(frozen=True)
class ReturnedRun:
    """The values that were read from chunked arrays for `count` consecutive points, not yet back in the points' order.

    `answered` has a part for each group of arrays that are asked for their cells with the same requests.
    """

    count: int
    answered: Sequence[AnsweredRun]

    def batches(self, task: Task, formats: Sequence[RequestFormat]) -> Iterator[tuple[list[Array], Any]]:
        """Yield ``(values, note)`` for each batch of points, with the cells read for it in the points' order.

        `values` has an array for each of `formats`, which describe the requests for cells. `note` is whatever was sent
        along with the batch's requests.
        """
        each = (answered.batches(form) for answered, form in zip(self.answered, formats, strict=True))
        for batch in zip(*each, strict=True):
            task.checkpoint()
            yield [answers for answers, _ in batch], batch[0][1]


@dataclass
class _Level:
    """The requests for cells in one format, divided into buckets of neighbouring chunks, and later their answers.

    `number` is the index of the format. The top level covers all chunks, and a bucket that is too much for one task
    becomes a finer level.
    """

    number: int
    buckets: Buckets
    touched: Touched
    runs: list[RequestRun] = field(default_factory=list)
    #: The answers, in the order of the buckets.
    answers: list[_Answers] = field(default_factory=list)
    #: What is left of each run once its requests are answered: its order, and where its buckets start.
    orders: list[tuple[KeptBytes, Array]] = field(default_factory=list)

    def drop_requests(self, request_bytes: int) -> None:
        while self.runs:
            self.orders.append(((run := self.runs.pop()).order, run.requests.edges // request_bytes))
        self.orders.reverse()

    def answered(self, number: int) -> AnsweredRun:
        stretches = []
        for answers in self.answers:
            first, kept = answers[bisect.bisect_right(answers, number, key=itemgetter(0)) - 1]
            if kept.edges[number - first] < kept.edges[number - first + 1]:
                stretches.append(kept.segments(number - first, number - first + 1))
        return AnsweredRun(*self.orders[number], stretches)


@dataclass(frozen=True)
class _Load:
    """As many requests for cells as a task holds at once, taken from consecutive *runs*, the batches that tasks wrote.

    `first` is the number of the first of those runs. `stretches` has their bytes, and `edges` the row at which each
    run's requests start, followed by the total.
    """

    first: int
    edges: Array
    stretches: Sequence[KeptBytes]


@dataclass(frozen=True)
class _Reading:
    number: int
    loads: Sequence[_Load]
    inputs: Sequence[Chunk]


def _route(
    shared: Callable[[], Sequence[RequestFormat]],
    buckets: Sequence[Buckets],
    places: ExchangeScratch,
    note_bytes: int,
    task: Task,
    partition: Any,
) -> tuple[list[tuple[int, list[RequestRun]]], list[Touched]]:
    formats = shared()
    writers = [RequestRunWriter(*pair, places, task) for pair in zip(formats, buckets, strict=True)]
    costs, room = [form.bytes_per_request for form in formats], TaskShare.REQUESTS.of(task.memory)
    runs, points, held = [], 0, 0
    for count, requests, note in partition.read(task):
        task.checkpoint()
        nbytes = count * note_bytes + sum(len(each) * cost for each, cost in zip(requests, costs, strict=True))
        if held and (held + nbytes > room or points + count > _LONGEST_RUN):
            runs.append((points, [writer.write() for writer in writers]))
            points = held = 0
        for number, writer in enumerate(writers):
            writer.add(requests[number], None if number else note)
        points, held = points + count, held + nbytes
        del requests
    if points or held:
        runs.append((points, [writer.write() for writer in writers]))
    task.counts["runs"] += len(runs)
    return runs, [writer.touched for writer in writers]


def _requests(form: RequestFormat, load: _Load) -> Array:
    return joined(load.stretches, form.request_dtype, form.request_bytes)


def _reroute(
    shared: Callable[[], Any], number: int, buckets: Buckets, places: ExchangeScratch, task: Task, load: _Load
) -> Any:
    writer = RequestRunWriter(form := shared()[number], buckets, places, task)
    writer.add(_requests(form, load), None)
    return writer.write(), writer.touched


def _read(
    shared: Callable[[], Sequence[RequestFormat]], places: ExchangeScratch, task: Task, reading: _Reading
) -> _Answers:
    with answering(form := shared()[reading.number], task) as answer:
        return [
            (load.first, places.keep_answers(task, answer(_requests(form, load)), load.edges)) for load in reading.loads
        ]


def _restore(
    shared: Callable[[], Any], places: ExchangeScratch, task: Task, step: tuple[int, Array, AnsweredRun]
) -> KeptBytes:
    number, edges, answered = step
    return places.keep_answers(task, next(answered.batches(shared()[number]))[0], edges)


class Exchange:
    """Reads sources at points in any order, by sending requests to the chunks and putting the answers back in order.

    `formats` describe the requests. `count` is the rough number of points, or None if that is not known. The answers
    stay as long as `scratch` does. A batch of points may carry a note until its answers return, which takes
    `note_bytes` for each point.
    """

    def __init__(
        self, job: Job, formats: Sequence[RequestFormat], count: int | None, scratch: ScratchDir, note_bytes: int = 0
    ) -> None:
        self._job, self._formats, self._count, self._note_bytes = job, formats, count, note_bytes
        #: A task calls this to get the formats.
        self.shared: Callable[[], Sequence[Any]] = job.share([form.for_job(job) for form in formats], scratch)
        point_bytes = note_bytes + sum(form.scratch_bytes for form in formats)
        # Answers that would fill the room for held data, and still not fit, would only push the results out of it.
        fits = count is None or count * point_bytes <= RoomShare.EXCHANGE.of(job.room(Lifetime.JOB))
        self._places = ExchangeScratch(job.new_scratch(), scratch, fits)
        self._room = TaskShare.REQUESTS.of(job.memory)
        self._max_buckets = min(max(self._room // _BUCKET_BYTES, _BUCKETS[0]), _BUCKETS[1])

    @property
    def run_length(self) -> int:
        """The number of points to give each task, so that it can hold all their requests for cells at once."""
        point_bytes = sum(each.requests_per_point * each.bytes_per_request for each in self._formats)
        fitting = self._room // max(1, point_bytes + self._note_bytes)
        return partition_size(self._job, self._count or 2**62, min(fitting * 7 // 8, _LONGEST_RUN))

    def run(
        self, partitions: Iterable[Partition[Task, RequestBatch]]
    ) -> tuple[list[list[int]], Callable[[], Iterator[ReturnedRun]]]:
        """Read the cells that some points ask for, a chunk at a time, and keep the values for the caller.

        Each partition yields batches of requests for cells, which its task writes in *runs* of as many as fit in
        memory. Return a list for each partition with the number of points in each of its runs, and a function that
        yields a `ReturnedRun` with the values for each run in turn.
        """
        job, formats, lengths = self._job, self._formats, []
        buckets = [Buckets.over(0, form.void, self._max_buckets) for form in formats]
        levels = [_Level(number, each, Touched.none(each)) for number, each in enumerate(buckets)]
        route = partial(_route, self.shared, buckets, self._places, self._note_bytes)
        for runs, touched in job.map("route", route, partitions, total=self._count, weigh=attrgetter("count")):
            lengths.append([points for points, _ in runs])
            for level in levels:
                level.runs += [each[level.number] for _, each in runs]
                level.touched.add(touched[level.number])
            del runs
        self._answer(levels)

        def returned() -> Iterator[ReturnedRun]:
            for run, count in enumerate(itertools.chain.from_iterable(lengths)):
                yield ReturnedRun(count, [level.answered(run) for level in levels])

        return lengths, returned

    def _counts(self, level: _Level) -> Array:
        """Return how many requests for cells `level` has in each of its buckets, which are ranges of chunks."""
        edges = sum((run.requests.edges for run in level.runs), np.zeros(level.buckets.count + 1, np.int64))
        return np.diff(edges) // self._formats[level.number].request_bytes

    def _work(self, level: _Level) -> tuple[Array, Array, Array]:
        """Estimate the work of reading the cells that `level` asks for in each *bucket*, or range of chunks.

        Return three arrays with an item for each bucket: the number of requests, the most chunks that those may touch,
        and the time that they take, expressed as the number of bytes that could be read in that time.
        """
        counts, touched = self._counts(level), level.touched
        chunks = np.where(counts, np.minimum(counts, touched.highs - touched.lows + 1), 0)
        if len(touched.chunks):
            chunks = np.bincount(touched.chunks - level.buckets.first >> level.buckets.shift, minlength=len(counts))
        chunk_bytes = sum(source.chunk_bytes for source in self._formats[level.number].sources)
        return counts, chunks, chunks * float(chunk_bytes) + counts * _REQUEST_COST

    def _answer(self, levels: Sequence[_Level]) -> None:
        """Read the chunks, and store in each of `levels` the values of the cells that its requests ask for.

        The values go in the level's `answers`, and its requests are then freed. All chunks are read by one set of
        tasks, so that dask computes what they share only once.
        """
        job, total = self._job, sum(int(self._counts(level).sum()) for level in levels)
        cost = sum(self._work(level)[2].sum() for level in levels)
        fair = max(_WORTH_A_TASK, cost / (TASKS_PER_THREAD * job.parallel))
        leaves: list[tuple[_Level, int, int, _Answers]] = []
        finer: list[tuple[_Level, list[tuple[int, Array]], _Answers]] = []
        for level in levels:
            self._divide(level, fair, leaves, finer)
        readings = (self._reading(level, start, stop) for level, start, stop, _ in leaves)
        read = partial(_read, self.shared, self._places)
        results = job.map(
            "read chunks",
            read,
            readings,
            total=total,
            weigh=lambda each: sum(int(load.edges[-1]) for load in each.loads),
        )
        for found, (*_, answers) in zip(results, leaves, strict=True):
            answers += found
        for level in (*levels, *(level for level, _, _ in finer)):
            level.drop_requests(self._formats[level.number].request_bytes)
        self._places.requests.close()
        for level, loads, answers in finer:
            steps = [(level.number, edges, level.answered(run)) for run, (_, edges) in enumerate(loads)]
            restored = job.map(
                "return",
                partial(_restore, self.shared, self._places),
                steps,
                weigh=lambda step: int(step[1][-1]),
            )
            answers += ((first, kept) for kept, (first, _) in zip(restored, loads, strict=True))
            level.orders, level.answers = [], []

    def _divide(self, level: _Level, fair: float, leaves: list[Any], finer: list[Any]) -> None:
        """Divide `level`'s ranges of chunks (*buckets*) among tasks, so that each costs about `fair` bytes of reading.

        Each task's range of buckets is appended to `leaves`. A bucket that is too much for one task is split into a
        level of smaller buckets, which is divided in turn and then appended to `finer`.
        """
        job, form, (counts, chunks, costs) = self._job, self._formats[level.number], self._work(level)
        computed = sum(source.chunk_bytes for source in form.sources if source.is_in_dask)
        # These are the shares that each bucket would take of one task's memory, room for dask's chunks, and time.
        shares = np.stack(
            [counts / self._capacity(form), chunks * (computed / TaskShare.CHUNKS.of(job.memory)), costs / fair], 1
        )
        is_too_much = (chunks > 1) & ((shares[:, :2] > 1).any(axis=1) | ((shares[:, 2] > 2) & (job.parallel > 1)))
        taken = None
        answers: _Answers
        for bucket in np.flatnonzero(counts).tolist():
            if is_too_much[bucket]:
                level.answers.append(answers := [])
                below, loads = self._split(level, bucket)
                self._divide(below, fair, leaves, finer)
                finer.append((below, loads, answers))
                taken = None
            elif taken is None or ((taken := taken + shares[bucket]) > 1).any():
                level.answers.append(answers := [])
                leaves.append((level, bucket, bucket + 1, answers))
                taken = shares[bucket]
            else:
                leaves[-1] = level, leaves[-1][1], bucket + 1, leaves[-1][3]

    def _capacity(self, form: RequestFormat) -> int:
        return max(1, min(self._room // form.bytes_per_request, _LONGEST_RUN))

    def _loads(self, level: _Level, start: int, stop: int) -> Iterator[_Load]:
        """Yield the requests for cells in `level`'s buckets `start` up to `stop`, in portions that fit a task.

        A bucket is a range of chunks. The requests that a task wrote in one go are never split between portions.
        """
        form = self._formats[level.number]
        first, edges, stretches, capacity = 0, [0], list[KeptBytes](), self._capacity(form)
        for number, run in enumerate(level.runs):
            count = (stretch := run.requests.segments(start, stop)).nbytes // form.request_bytes
            if count and stretches and edges[-1] + count > capacity:
                yield _Load(first, np.array(edges), stretches)
                first, edges, stretches = number, [0], []
            edges.append(edges[-1] + count)
            stretches += [stretch] * bool(count)
        yield _Load(first, np.array(edges), stretches)

    def _split(self, level: _Level, bucket: int) -> tuple[_Level, list[tuple[int, Array]]]:
        """Sort the requests for cells in one `bucket` of `level`, which is a range of chunks, into smaller buckets.

        This is for a bucket that is too much for one task. Tasks rewrite its requests in portions that fit in memory.
        Return a new level with the smaller buckets, and a pair for each portion with which its answers can be put back:
        the index of the first of ``level.runs`` that it draws on, and the rows at which each of those runs starts in
        it, followed by its length.
        """
        buckets = Buckets.over(int(level.touched.lows[bucket]), int(level.touched.highs[bucket]), self._max_buckets)
        below, loads = (
            _Level(level.number, buckets, Touched.none(buckets)),
            list(self._loads(level, bucket, bucket + 1)),
        )
        reroute = partial(_reroute, self.shared, level.number, buckets, self._places)
        for run, touched in self._job.map("reroute", reroute, loads, weigh=lambda load: int(load.edges[-1])):
            below.runs.append(run)
            below.touched.add(touched)
        return below, [(load.first, load.edges) for load in loads]

    def _reading(self, level: _Level, start: int, stop: int) -> _Reading:
        form, touched = self._formats[level.number], level.touched
        ends = touched.chunks.searchsorted([touched.lows[start], min(touched.highs[stop - 1] + 1, form.void)])
        indices = list(map(form.chunks.point, touched.chunks[slice(*ends)].tolist()))
        inputs = {chunk: None for each in form.sources if each.is_in_dask for chunk in each.only(indices).inputs}
        return _Reading(level.number, list(self._loads(level, start, stop)), list(inputs))
