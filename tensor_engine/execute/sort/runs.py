"""Turning a partition of the input into sorted runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensor_engine.execute.sort.combine import sorted_batches, spare_for
from tensor_engine.execute.sort.merge import sorting_bytes
from tensor_engine.model import Array, Block, Combine, Schema, batches, combine_neighbours
from tensor_engine.runtime import Chunk, Task
from tensor_engine.store import BlockList, Blocks, Target, write_list


class RunStep(NamedTuple):
    partition: Blocks
    target: Target  # of the partition's first run

    @property
    def inputs(self) -> Sequence[Chunk]:
        return self.partition.inputs


@dataclass(frozen=True)
class RunMaker:
    """As a function, it is the task that makes runs of up to `capacity`. Unless it `sorts`, they are as they came."""

    schema: Schema
    combine: Combine | None
    target: Target
    capacity: int
    sorts: bool = True
    ordered_within: int = 1

    def __call__(self, task: Task, step: RunStep) -> list[BlockList]:
        writer = RunWriter(self, task, task.buffers.take(), step.target)
        for block in step.partition.read(task):
            task.checkpoint()
            writer.add(block)
            del block
        runs = writer.finish()
        task.buffers.idle.append(writer.buffers)
        return runs


class RunWriter:
    """Collects one task's blocks in a buffer, and writes a run whenever that is full."""

    def __init__(self, maker: RunMaker, task: Task, buffers: Any = None, first_target: Target | None = None) -> None:
        self._maker, self._task, self._target = maker, task, first_target or maker.target
        if buffers is None:  # Pages that are never filled are never resident.
            spare = spare_for(maker.schema, maker.capacity, maker.ordered_within) if maker.sorts else None
            buffers = maker.schema.empty(maker.capacity), spare
        self.buffers: tuple[Block, Array | None] = buffers
        self._runs: list[BlockList] = []
        self._filled = 0

    def add(self, block: Block) -> None:
        while len(block):
            count = min(len(block), self._maker.capacity - self._filled)
            for destination, array in zip(self.buffers[0].arrays, block.arrays, strict=True):
                destination[self._filled : self._filled + count] = array[:count]
            block, self._filled = block[count:], self._filled + count
            if self._filled == self._maker.capacity:
                self._write()

    def finish(self) -> list[BlockList]:
        if self._filled:
            self._write()
        return self._runs

    def _write(self) -> None:
        maker, task, (buffer, spare), count = self._maker, self._task, self.buffers, self._filled
        batch = task.batch(sorting_bytes(maker.schema))
        batch = batch - batch % (self._target.block_length or 1) or batch  # Whole blocks are written without a copy.
        blocks = batches([buffer[:count]], batch)
        if maker.sorts:
            task.counts["runs"] += 1
            ordered = sorted_batches(buffer[:count], batch, spare, maker.ordered_within)
            blocks = combine_neighbours(ordered, maker.combine)
        self._runs.append(write_list(task, blocks, maker.schema, self._target))
        self._filled, self._target = 0, maker.target
