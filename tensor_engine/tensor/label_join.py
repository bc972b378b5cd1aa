"""Joins entries with their labels, for axes that have too many labels to hold in memory.

Looking up each batch's labels would read all of an axis's labels again for every batch. Instead, the axis is cut into
ranges whose labels fit a task, and the entries into chunks that fit a task together with their labels:

1. Tasks put each chunk aside, and write the positions that it asks for, grouped by range.
2. A task for each range reads its labels once, and writes those that each chunk asked for.
3. A task for each chunk reads its answers from all ranges, and puts them in the order of its entries.

This is done for a limited number of chunks at a time, so that the driver's record of them stays small.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.labels import Arrays, LabelTable, pa, pool
from tensor_engine.labels.columns import joined
from tensor_engine.labels.tables import taken
from tensor_engine.model import Array, Block, batches, concatenate
from tensor_engine.runtime import DriverShare, Job, KeptBytes, Partition, Spiller, Task, TaskShare
from tensor_engine.store import BlockList, Blocks, Target, write_list
from tensor_engine.tensor.items import ItemForm

#: The coordinates and the values of some entries, and for some axes their labels.
Labelled = tuple[list[Array], dict[int, Arrays]]

_CHUNK_BYTES = 3000  # The driver keeps about this many bytes for each chunk.
_SEGMENT_BYTES = 24  # For each chunk, it also keeps this many bytes for each range.


class _Ranges(NamedTuple):
    """A division of one axis's positions into `number` ranges of `length` each."""

    axis: int
    length: int
    number: int
    #: The Arrow schema of the labels.
    schema: Any

    def group(self, coords: Array) -> tuple[Array, Array]:
        """Sort the points `coords` by which of these ranges holds their position on the axis.

        Return the indices that sort them stably, and the number of points in each range.
        """
        ranges = (coords[:, self.axis] // self.length).astype(np.min_scalar_type(self.number))
        return ranges.argsort(kind="stable"), np.bincount(ranges, minlength=self.number)


class _Chunk(NamedTuple):
    entries: BlockList
    #: For each axis, a file of the positions that the entries have. It has a segment for each range.
    requests: list[KeptBytes]


def _ask(form: ItemForm, axes: Sequence[_Ranges], length: int, task: Task, partition: Blocks) -> list[_Chunk]:
    assert form.space
    chunks, spiller = [], Spiller(task, None)
    for block in batches(partition.read(task), length, length * 3 // 4):
        task.checkpoint()
        coords, requests = form.space.decode(block.keys), []
        for ranges in axes:
            order, counts = ranges.group(coords)
            requests.append(spiller.keep(coords[order, ranges.axis], np.append(0, counts.cumsum())))
        chunks.append(_Chunk(write_list(task, [block], form.schema, Target(None)), requests))
    return chunks


def _answer(
    shared: Callable[[], LabelTable], ranges: _Ranges, task: Task, item: tuple[int, list[KeptBytes]]
) -> list[tuple[int, KeptBytes]]:
    """Read the labels of one range of positions, and write to scratch space those that entries have asked for.

    The entries ask in groups, called chunks. `item` has the start of the range, and the positions that each chunk
    wants. `shared` returns the axis's labels. Return the written files, which have a segment for each chunk, each
    paired with the number of its first chunk.
    """
    (start, requests), table = item, shared()
    # `read` would cache data for the next range, which another task handles, so `take` is used instead.
    is_asked = any(request.nbytes for request in requests)
    labels = table.take(np.arange(start, min(start + ranges.length, table.length))) if is_asked else []
    files, data, edges = [], bytearray(), [0]
    for number, request in enumerate(requests, 1):
        task.checkpoint()
        if request.nbytes:
            wanted = taken(labels, np.frombuffer(request.read(), np.int64) - start)
            # Compressing would go through Arrow's own allocator, which keeps megabytes for each thread.
            data += memoryview(pa.record_batch(wanted, schema=ranges.schema).serialize(pool()))
        edges.append(len(data))
        if len(data) > TaskShare.BLOCK.of(task.memory) or number == len(requests):
            files.append((number + 1 - len(edges), Spiller(task, None).keep(data, np.array(edges))))
            data, edges = bytearray(), [0]
    return files


def _segment(files: Sequence[tuple[int, KeptBytes]], chunk: int) -> KeptBytes:
    first, file = files[bisect.bisect(files, chunk, key=itemgetter(0)) - 1]
    return file.segments(chunk - first, chunk - first + 1)


def _labelled(
    form: ItemForm,
    axes: Sequence[_Ranges],
    entries: BlockList,
    answers: Sequence[Sequence[KeptBytes]],
    batch: int,
    task: Task,
) -> Iterator[Labelled]:
    blocks: list[Block] = list(entries.read(task))
    arrays, found = form.arrays(concatenate(blocks)), {}
    del blocks
    for ranges, files in zip(axes, answers, strict=True):
        stretches = (pa.ipc.read_record_batch(file.read(), ranges.schema).columns for file in files)
        labels = list(map(joined, zip(*stretches, strict=True)))
        places = np.empty(entries.count, np.int64)
        places[ranges.group(arrays[0])[0]] = np.arange(entries.count)
        found[ranges.axis] = labels, places
    for start in range(0, entries.count, batch):
        span = slice(start, start + batch)
        own = {axis: taken(labels, places[span]) for axis, (labels, places) in found.items()}
        yield [array[span].copy() for array in arrays], own


@dataclass(frozen=True)
class LabelJoin:
    """Looks up the labels of each entry's coordinates through scratch space, for axes with too many labels for memory.

    `tables` has the labels by axis. `row_bytes` is the memory that an entry takes with its labels and temporaries.
    """

    form: ItemForm
    tables: Mapping[int, LabelTable]
    row_bytes: int

    def partitions(self, job: Job, given: Iterable[Blocks]) -> Iterator[Partition[Task, Labelled]]:
        """Yield partitions of the `given` entries, in the same order, together with their labels.

        Advancing the iterator may run tasks that look up the labels for the next group of partitions.
        """
        axes = []
        for axis, table in self.tables.items():
            # Labels and positions are copied once.
            length = max(1, TaskShare.COLLECTED.of(job.memory) // (2 * table.row_bytes + 16))
            schema = pa.schema([("", column.type) for column in table.columns])
            axes.append(_Ranges(axis, length, -(-table.length // length), schema))
        shared = [job.share(table) for table in self.tables.values()]
        length = max(1, min(TaskShare.COLLECTED.of(job.memory), job.result_bytes()) // self.row_bytes)
        batch, ask = job.local_task().batch(self.row_bytes), partial(_ask, self.form, axes, length)
        per_chunk = _CHUNK_BYTES + _SEGMENT_BYTES * sum(each.number for each in axes)
        max_chunks = DriverShare.SMALL_BLOCK.of(job.budget) // per_chunk
        for some in _in_rounds(given, length, max(max_chunks, 16 * job.parallel)):
            total = sum(partition.count for partition in some)
            asked = job.map("ask for labels", ask, some, total=total, weigh=attrgetter("count"))
            chunks, answers = list(itertools.chain.from_iterable(asked)), []
            for place, ranges in enumerate(axes):
                requests = (
                    (number * ranges.length, [chunk.requests[place].segments(number, number + 1) for chunk in chunks])
                    for number in range(ranges.number if chunks else 0)
                )
                answers.append(list(job.map("read labels", partial(_answer, shared[place], ranges), requests)))
            for number, chunk in enumerate(chunks):
                own = [[found for files in each if (found := _segment(files, number)).nbytes] for each in answers]
                yield Partition(partial(_labelled, self.form, axes, chunk.entries, own, batch), chunk.entries.count)


def _in_rounds(partitions: Iterable[Blocks], length: int, max_chunks: int) -> Iterator[list[Blocks]]:
    """Yield the `partitions` in consecutive lists that are handled one at a time.

    A list ends once cutting its partitions into pieces of `length` entries would give about `max_chunks` pieces.
    """
    some, chunks = [], 0
    for partition in partitions:
        some.append(partition)
        chunks += partition.count // length + 1
        if chunks >= max_chunks:
            yield some
            some, chunks = [], 0
    if some:
        yield some
