"""Selecting the entries in a box with a tile program, so that those outside of it are never decoded into arrays."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensor_engine.execute.tiles import Traceable, transformed
from tensor_engine.model import Block, Box, move
from tensor_engine.runtime import Task
from tensor_engine.store import Window, moved


@dataclass(frozen=True)
class _Moved(Traceable):
    source: Box
    target: Box

    def trace(self, task: Task, block: Block) -> Block:
        return move(block, self.source, self.target)

    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return moved(self.source, self.target, task, blocks)


class Selected(Window):
    """A scan of the entries in a slice of a tensor, which gives them the keys of their cells in the result.

    Where it can, it compiles the selection and the inner scan's transforms into one loop, so that the entries outside
    the slice are never stored in arrays.
    """

    def read(self, task: Task) -> Iterator[Block]:
        if len(self._ranges) > 1 or self._source.is_stretch:
            return super().read(task)
        scan, transforms = self._inner.unwrapped()
        return transformed(task, [*transforms, _Moved(self._source, self._target)], scan)
