"""The task that turns a piece of the input into sorted runs."""

from dataclasses import dataclass
from typing import NamedTuple

from tensor_engine.blocks import Block, BlockList, Piece, Schema, Target, write_list
from tensor_engine.runtime import Task
from tensor_engine.sort.combine import Combine, combine_neighbours, sorted_batches, spare_for
from tensor_engine.sort.merge import sorting_bytes


class RunStep(NamedTuple):
    piece: Piece
    target: Target  # of the piece's first run


@dataclass(frozen=True)
class RunMaker:
    schema: Schema
    combine: Combine | None
    target: Target
    capacity: int

    def __call__(self, task: Task, step: RunStep) -> list[BlockList]:
        # Pages that are never filled are never resident.
        buffer, spare = buffers = task.buffers.take() or self._new_buffers()
        runs, filled, target = [], 0, step.target
        for block in step.piece.read(task):
            task.checkpoint()
            while len(block):
                count = min(len(block), self.capacity - filled)
                for destination, array in zip(buffer.arrays, block.arrays, strict=True):
                    destination[filled : filled + count] = array[:count]
                block, filled = block[count:], filled + count
                if filled == self.capacity:
                    runs.append(self._write(task, buffer, spare, filled, target))
                    filled, target = 0, self.target
        if filled:
            runs.append(self._write(task, buffer, spare, filled, target))
        task.buffers.idle.append(buffers)
        return runs

    def _new_buffers(self) -> tuple[Block, Block | None]:
        buffer = self.schema.empty(self.capacity)
        return buffer, spare_for(buffer)

    def _write(self, task: Task, buffer: Block, spare: Block | None, count: int, target: Target) -> BlockList:
        task.counts["runs"] += 1
        batch = task.batch(sorting_bytes(self.schema))
        batch = batch - batch % (target.block_length or 1) or batch  # whole blocks are written without a copy
        ordered = sorted_batches(buffer[:count], batch, None if spare is None else spare[:count])
        return write_list(task, combine_neighbours(ordered, self.combine), self.schema, target)
