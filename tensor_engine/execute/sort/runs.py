"""Turning a partition of the input into sorted runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensor_engine.execute.flow import followed_by
from tensor_engine.execute.sort.combine import sorted_batches, spare_for
from tensor_engine.execute.sort.merge import sorting_bytes
from tensor_engine.execute.tiles import Traceable
from tensor_engine.model import Block, BucketLayout, Combine, GroupBuckets, Schema, batches, combine_neighbours
from tensor_engine.runtime import Chunk, Task
from tensor_engine.store import BlockList, Blocks, Target, write_list


class RunStep(NamedTuple):
    partition: Blocks
    target: Target  # This is where the partition's first run goes.

    @property
    def inputs(self) -> Sequence[Chunk]:
        return self.partition.inputs


@dataclass(frozen=True)
class _IntoBuckets(Traceable):
    """Moves entries into `buckets` if it runs in a tile program and they have room, and passes on all others."""

    buckets: GroupBuckets

    def trace(self, task: Task, block: Block) -> Block:
        return self.buckets.trace(block)

    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return blocks


@dataclass(frozen=True)
class RunMaker:
    """A task function that writes a partition as *runs*, which are block lists of up to `capacity` entries.

    If `sorts` is set, each run is sorted, and `combine` merges its entries that have equal keys.
    """

    schema: Schema
    combine: Combine | None
    target: Target
    capacity: int
    sorts: bool = True
    ordered_within: int = 1
    #: This is set if the entries are to be sorted by appending them to a bucket for each group.
    buckets: BucketLayout | None = None

    def __call__(self, task: Task, step: RunStep) -> list[BlockList]:
        writer = RunWriter(self, task, task.buffers.take(), step.target)
        partition = step.partition
        if isinstance(writer.buffer, GroupBuckets):
            partition = followed_by(partition, _IntoBuckets(writer.buffer))
        for block in partition.read(task):
            task.checkpoint()
            writer.add(block)
            del block
        runs = writer.finish()
        task.buffers.idle.append(writer.buffer)
        return runs


class _Buffer:
    """Holds the entries of one run of an external sort as they come, and sorts them at the end if `maker` says so."""

    def __init__(self, maker: RunMaker) -> None:
        self._maker, self._entries = maker, maker.schema.empty(maker.capacity)
        self._spare = spare_for(self._entries) if maker.sorts else None
        self.count = 0

    def add(self, block: Block) -> None:
        for destination, array in zip(self._entries.arrays, block.arrays, strict=True):
            destination[self.count : self.count + len(block)] = array
        self.count += len(block)

    def drain(self, batch: int) -> Iterator[Block]:
        """Empty the buffer, and return its entries in blocks of at most `batch`.

        If the buffer was made for sorting, the entries come sorted, and those with equal keys are combined.
        """
        maker, count, self.count = self._maker, self.count, 0
        if not maker.sorts:
            return batches([self._entries[:count]], batch)
        spare = None if self._spare is None else self._spare[:count]
        ordered = sorted_batches(self._entries[:count], batch, spare, maker.ordered_within)
        return combine_neighbours(ordered, maker.combine)


class RunWriter:
    """Collects one task's blocks in a buffer, and writes them as one run of an external sort whenever that is full."""

    def __init__(self, maker: RunMaker, task: Task, buffer: Any = None, first_target: Target | None = None) -> None:
        self._maker, self._task, self._target = maker, task, first_target or maker.target
        if buffer is None:  # Pages of memory that are never filled are never resident.
            buffer = GroupBuckets(maker.buckets) if maker.buckets else _Buffer(maker)
        self.buffer: _Buffer | GroupBuckets = buffer
        self._runs: list[BlockList] = []

    def add(self, block: Block) -> None:
        while (room := self._maker.capacity - self.buffer.count) <= len(block):
            self.buffer.add(block[:room])
            block = block[room:]
            self._write()
        if len(block):
            self.buffer.add(block)

    def finish(self) -> list[BlockList]:
        if self.buffer.count:
            self._write()
        return self._runs

    def _write(self) -> None:
        maker, task = self._maker, self._task
        if maker.buckets or not (maker.sorts and maker.schema.columns):  # The batch before may still be in use.
            batch = task.long_batch(3 * maker.schema.entry_bytes)
        elif maker.schema.words == 1:  # A batch is sorted in pieces, and only those have to stay in the cache.
            batch = task.long_batch(sorting_bytes(maker.schema))
        else:
            batch = task.batch(sorting_bytes(maker.schema))
        batch = batch - batch % (self._target.block_length or 1) or batch  # Whole blocks are written without a copy.
        if maker.sorts:
            task.counts["runs"] += 1
        self._runs.append(write_list(task, self.buffer.drain(batch), maker.schema, self._target))
        self._target = maker.target
