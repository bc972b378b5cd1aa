"""Writing entries to a dense array. They are sorted by chunk, so that each chunk is written once, by one task."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import xxhash

from tensor_engine.dense_output.targets import DenseTarget, TiledSpace
from tensor_engine.execute.additions import Addition, is_still_to_add
from tensor_engine.execute.flow import Flow
from tensor_engine.execute.sinks import open_entries_of
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.model import Aggregator, Array, Block, Field, KeySpace, Schema, batches, checked_cast
from tensor_engine.plan import Node, SinkKind
from tensor_engine.runtime import Job, Lifetime, Partition, Task
from tensor_engine.sources import Index, require_visible
from tensor_engine.store import LONGEST_SCAN, BlockList, Blocks, Scan, Target, cut, write_list

_TASKS_PER_THREAD = 4  # Chunks differ in cost, so equal counts of entries are not equal work.
_TASK_BYTES = 2**28  # A task that writes every chunk of its range writes at most this many bytes.


def batch_length(task: Task, space: KeySpace) -> int:
    """Return how many entries a task has the memory to process at once, if it decodes their keys into coordinates."""
    return task.batch(16 * space.ndim + 64)


def _by_chunk(
    space: TiledSpace, task: Task, blocks: Iterator[Block]
) -> Iterator[tuple[Index, tuple[Array, ...], Block]]:
    """Cut sorted blocks so that each piece lies in one chunk of a dense array, and yield the pieces.

    Each is ``(chunk index, coordinates, entries)``. The coordinates are relative to the chunk, with an array for each
    axis.
    """
    ndim = len(space.steps)
    for block in batches(blocks, batch_length(task, space)):
        coords = space.decode(block.keys, by_axis=True)
        changes = np.flatnonzero((coords[:ndim, 1:] != coords[:ndim, :-1]).any(axis=0)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(block)]):
            yield tuple(coords[:ndim, start].tolist()), tuple(coords[ndim:, start:stop]), block[start:stop]


def _run(
    job: Job, target: DenseTarget, phase: str, work: Callable[[Task, Any], Any], items: Iterable[Any], total: int
) -> list[Any]:
    """Call ``work(task, item)`` for each item, report progress under the name `phase`, and return the results.

    The calls run on the job's workers, or one by one in this process if workers cannot reach the array `target`.
    """
    if job.shares_memory or target.files is not None:
        require_visible(job, target.files or ())
        return list(job.map(phase, work, items, total=total, weigh=attrgetter("count")))
    results, done = [], 0
    for item in items:
        job.check_running()
        results.append(work(job.local_task(), item))
        job.report(phase, done := min(total, done + item.count), total)
    return results


def _partitions(job: Job, space: TiledSpace, entries: Scan) -> Iterator[Blocks]:
    return cut(entries, min(entries.count // (_TASKS_PER_THREAD * job.parallel) + 1, LONGEST_SCAN), space.chunk_start)


def _write(target: DenseTarget, fill: Any, task: Task, partition: Blocks, numbers: range = range(0)) -> None:
    """Write a partition's entries, which are sorted by chunk, into the dense array `target`.

    In a written chunk, cells without an entry become `fill`, or keep their values if that is None. The chunks with the
    given `numbers` are written even if they have no entries.
    """
    space, untouched = target.space, numbers.start
    with target.open() as chunk_at:

        def write_empty(stop: int) -> None:
            for index in map(space.chunks.point, range(untouched, min(stop, numbers.stop))):
                task.checkpoint()
                target.write(index, chunk_at(index, fill))

        for index, stretches in itertools.groupby(_by_chunk(space, task, partition.read(task)), itemgetter(0)):
            task.checkpoint()
            write_empty(number := space.chunks.offset(index))
            chunk, untouched = chunk_at(index, fill), number + 1
            for _, places, block in stretches:
                chunk[places] = block.values
            target.write(index, chunk)
            del chunk
        write_empty(numbers.stop)


def _write_range(target: DenseTarget, fill: Any, step: int, task: Task, partition: Blocks) -> None:
    _write(
        target, fill, task, partition, range(partition.start, min(partition.start + step, target.space.chunks.cells))
    )


def _entry_bytes(*arrays: Array) -> bytes:
    """Return the bytes of equally long arrays, interleaved row by row, for a checksum."""
    return np.hstack([np.ascontiguousarray(each).view(np.uint8).reshape(len(each), -1) for each in arrays]).tobytes()


def _combined(
    target: DenseTarget, existing: Aggregator, is_noted: bool, task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    """Yield the blocks with each value combined, by `existing`, with the one that its cell has in `target`.

    With `is_noted`, checksums of the old, the added and the resulting values are added to ``task.counts``.
    """
    with target.open() as chunk_at:
        for index, stretches in itertools.groupby(_by_chunk(target.space, task, blocks), itemgetter(0)):
            chunk = chunk_at(index, None)
            # Each chunk has checksums of its own, so that their totals do not depend on how the entries are cut.
            checksums = [xxhash.xxh3_128() for _ in Addition._fields if is_noted]
            for _, places, block in stretches:
                held = chunk[places]
                old, new = existing.lift(Block(block.keys, held.astype(block.values.dtype))), existing.lift(block)
                pairs = Block(
                    *(
                        np.stack(both, 1).reshape(-1, *both[0].shape[1:])
                        for both in zip(old.arrays, new.arrays, strict=True)
                    )
                )
                result = existing.finish(Block(block.keys, *existing.combine(pairs, np.arange(0, len(pairs), 2))))
                for checksum, values in zip(checksums, (held, block.values, result.values), strict=False):
                    checksum.update(_entry_bytes(block.keys, values.astype(values.dtype.newbyteorder("="))))
                yield result
            task.counts.update(
                {name: each.intdigest() for name, each in zip(Addition._fields, checksums, strict=False)}
            )
            del chunk


def _settle(
    target: DenseTarget,
    duplicates: Aggregator,
    existing: Aggregator | None,
    is_noted: bool,
    task: Task,
    partition: Blocks,
) -> BlockList:
    blocks: Iterator[Block] = map(duplicates.finish, partition.read(task))
    blocks = _combined(target, existing, is_noted, task, blocks) if existing else blocks
    return write_list(task, blocks, Schema.of(target.space, Field(target.dtype)), Target(Lifetime.JOB))


def scatter(
    job: Job, target: DenseTarget, cells: Flow, duplicates: Aggregator, existing: Aggregator | None, adds: bool
) -> None:
    """Write the entries `cells`, which may be in any order and may repeat a key, into the dense array `target`.

    They have the keys of the target's space, and values that ``duplicates.lift`` has prepared. `duplicates` combines
    the values of one key. `existing` combines the result with what the cell holds, or is None to overwrite that. `adds`
    says that `existing` is a sum, which a resumed program must not take again.

    All new values are known before any is written. So bad input changes nothing, and a task that runs twice adds once.
    """
    journal = job.journal if adds and target.place else None
    sorter = Sorter(job, Schema.of(target.space, *duplicates.fields), duplicates.combine, cells.count)
    entries = sorter.sort(cells.partitions(sorter.run_length))
    settle = partial(_settle, target, duplicates, existing, journal is not None)
    settled = _run(job, target, "settle", settle, _partitions(job, target.space, entries), entries.count)
    if journal and not is_still_to_add(journal, target.place, Addition.counted(job.counts)):
        return
    partitions = [Partition(each.read, each.count) for each in settled]
    _run(job, target, "write chunks", partial(_write, target, None), partitions, sum(each.count for each in settled))


def _tiled(
    given: KeySpace, space: TiledSpace, dtype: np.dtype[Any], task: Task, blocks: Iterator[Block]
) -> Iterator[Block]:
    for block in batches(blocks, batch_length(task, space)):
        coords = given.decode(block.keys, by_axis=True)
        values = checked_cast(block.values, dtype, lambda row: f"The value at {tuple(coords[:, row].tolist())}")  # noqa: B023
        yield Block(space.keys_of(coords), values)


def write_dense(job: Job, node: Node, target: DenseTarget, fill: Any, is_filled: bool) -> None:
    """Compute a node and write it to the dense array `target`, with `fill` in the cells that have no entry.

    `is_filled` says that the target holds `fill` already, so that only the chunks with entries are written.
    """
    space, flow = target.space, Flow.of(open_entries_of(job, node, SinkKind.UNORDERED, target.need))
    sorter = Sorter(job, Schema.of(space, Field(target.dtype)), None, flow.count)
    entries = sorter.sort(flow.then(partial(_tiled, node.space, space, target.dtype)).partitions(sorter.run_length))
    if is_filled:
        _run(
            job, target, "write chunks", partial(_write, target, fill), _partitions(job, space, entries), entries.count
        )
        return
    chunks, cells = space.chunks.cells, space.chunk_cells
    step = 1 + min(chunks // (_TASKS_PER_THREAD * job.parallel), _TASK_BYTES // (cells * target.dtype.itemsize))
    partitions = (
        Partition(entries.narrow(first * cells, (first + step) * cells).read, step * cells, first)
        for first in range(0, chunks, step)
    )
    _run(job, target, "write chunks", partial(_write_range, target, fill, step), partitions, chunks * cells)
