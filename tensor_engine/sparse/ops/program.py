"""A chain of elementwise operations as a list of steps, run on one block after another."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.blocks import Block, Interleaved, Scan, Schema, aligned, batches, concatenate
from tensor_engine.keys import Array, locate, sort_distinct
from tensor_engine.runtime import Task
from tensor_engine.sparse.from_arrays import differs
from tensor_engine.sparse.ops.lookup import Finder

#: The values of one step at some keys, and which of them are stored. None is all of them.
Cells: TypeAlias = tuple[Array, Array | None]


class Kind(Enum):
    LEAF = auto()  # the entries of a node
    SPARSE = auto()  # a node that is looked up
    DENSE = auto()  # a source that is looked up
    APPLY = auto()  # a function of all cells
    STORED = auto()  # a function of the cells that its first argument stores
    PRUNE = auto()


@dataclass(frozen=True)
class Step:
    kind: Kind
    fill: Any
    #: The earlier steps that it takes.
    arguments: tuple[int, ...] = ()
    function: Callable[..., Any] | None = None
    #: Which of the node's leaves or operands it is.
    number: int = 0


def _apply(step: Step, arguments: Sequence[Cells], is_dense: Sequence[bool]) -> Cells:
    """A cell is stored if all sparse arguments store it, or if any does and it differs from the fill value."""
    assert step.function
    values = step.function(*(values for values, _ in arguments))
    masks = [stored for (_, stored), dense in zip(arguments, is_dense, strict=True) if not dense]
    partial = [stored for stored in masks if stored is not None]
    if not partial:
        return values, None
    stored = np.logical_and.reduce(partial) if len(partial) > 1 else partial[0]
    if len(masks) > 1:
        changed = differs(values, step.fill)
        stored = stored | (changed if len(partial) < len(masks) else changed & np.logical_or.reduce(partial))
    return np.where(stored, values, step.fill), stored


def _apply_stored(step: Step, arguments: Sequence[Cells]) -> Cells:
    assert step.function
    values, stored = arguments[0]
    given = [array.copy() if stored is None else array[stored] for array, _ in arguments]
    result = np.asarray(step.function(*given)) if len(given[0]) else np.empty(0, step.fill.dtype)
    if result.shape != given[0].shape or not np.can_cast(result.dtype, step.fill.dtype):
        raise ValueError(
            f"The function of map_stored turned {len(given[0])} values into {result.dtype} of shape {result.shape}. "
            f"It must give one value for each, always of one type: {step.fill.dtype}."
        )
    if stored is None:
        return result.astype(step.fill.dtype), None
    values = np.full(len(values), step.fill)
    values[stored] = result
    return values, stored


class Program:
    def __init__(self, steps: Sequence[Step], finders: Sequence[Finder]) -> None:
        self._steps, self._finders = steps, finders
        last_use = {argument: position for position, step in enumerate(steps) for argument in step.arguments}
        self._spent = [{a for a in step.arguments if last_use[a] == position} for position, step in enumerate(steps)]
        alive = np.cumsum([1 - len(spent) for spent in self._spent]).max()
        self.entry_bytes = 64 * bool(finders) + (2 + int(alive)) * (1 + max(step.fill.itemsize for step in steps))

    def run(self, task: Task, keys: Array, leaves: Sequence[Cells]) -> Block:
        cells: dict[int, Cells] = {}
        with np.errstate(all="ignore"):
            for position, step in enumerate(self._steps):
                arguments = [cells[argument] for argument in step.arguments]
                if step.kind is Kind.LEAF:
                    cells[position] = leaves[step.number]
                elif step.kind is Kind.APPLY:
                    cells[position] = _apply(
                        step, arguments, [self._steps[a].kind is Kind.DENSE for a in step.arguments]
                    )
                elif step.kind is Kind.STORED:
                    cells[position] = _apply_stored(step, arguments)
                elif step.kind is Kind.PRUNE:
                    stored = differs(arguments[0][0], step.fill)
                    cells[position] = np.where(stored, arguments[0][0], step.fill), stored
                else:
                    cells[position] = self._finders[step.number](task, keys)
                for argument in self._spent[position]:
                    del cells[argument]
        values, mask = cells[len(self._steps) - 1]
        return Block(keys, values) if mask is None else Block(keys, values).where(mask)

    def __call__(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        """As a transform of its only leaf."""
        for block in batches(blocks, task.batch(self.entry_bytes)):
            if len(block := self.run(task, block.keys, [(block.values, None)])):
                yield block


class Zipped(Interleaved):
    """A program over the keys that any of several scans has. `fills` are their fill values."""

    def __init__(self, scans: Sequence[Scan], fills: Sequence[Any], program: Program, schema: Schema) -> None:
        super().__init__(schema, scans)
        self._fills, self._program = fills, program

    def read(self, task: Task) -> Iterator[Block]:
        entry_bytes = self._program.entry_bytes + 3 * self.schema.entry_bytes + 17 * len(self._scans)
        for found in aligned(task, self._scans, task.batch(entry_bytes)):
            parts = {
                position: concatenate([block for _, block in blocks])
                for position, blocks in itertools.groupby(found, itemgetter(0))
            }
            keys, *others = (block.keys for block in parts.values())
            if not all(np.array_equal(keys, other) for other in others):
                keys = sort_distinct(np.concatenate([keys, *others]))
            leaves = [_spread(keys, parts.get(position), fill) for position, fill in enumerate(self._fills)]
            if len(block := self._program.run(task, keys, leaves)):
                yield block

    def narrow(self, low: int, high: int | None) -> Scan:
        return Zipped([scan.narrow(low, high) for scan in self._scans], self._fills, self._program, self.schema)


def _spread(keys: Array, block: Block | None, fill: Any) -> Cells:
    if block is not None and len(block) == len(keys):
        return block.values, None
    values, stored = np.full(len(keys), fill), np.zeros(len(keys), bool)
    if block is not None:
        rows, _ = locate(keys, block.keys)
        values[rows], stored[rows] = block.values, True
    return values, stored
