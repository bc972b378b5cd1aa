"""Running elementwise steps on one block after another, and reading their inputs side by side."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from tensor_engine.execute.lookup import Finder
from tensor_engine.execute.tiles import Traceable, transformed
from tensor_engine.model import (
    Array,
    Block,
    Schema,
    Tile,
    Untraceable,
    batches,
    concatenate,
    differs,
    locate,
    sort_distinct,
)
from tensor_engine.plan import Step, StepKind
from tensor_engine.runtime import Task
from tensor_engine.store import Interleaved, Scan, aligned

#: The values of one step at some keys, and a mask of those that are stored. The mask is None if all are.
Cells: TypeAlias = tuple[Array, Array | None]


def _apply(step: Step, arguments: Sequence[Cells], is_dense: Sequence[bool]) -> Cells:
    """Apply one `step` of an elementwise expression, and return its values and a mask of the stored ones.

    Each argument is such a pair too, and a mask of None means that all are stored. `is_dense` says which arguments are
    dense arrays. A cell is stored if all sparse arguments store it, or if any does and the result differs from the
    step's fill value. The other cells get that fill value.
    """
    assert step.function
    values = step.function(*(values for values, _ in arguments))
    masks = [stored for (_, stored), dense in zip(arguments, is_dense, strict=True) if not dense]
    partial = [stored for stored in masks if stored is not None]
    if not partial:
        return values, None
    stored = reduce(np.logical_and, partial)
    if len(masks) > 1:
        changed = differs(values, step.fill)
        stored = stored | (changed if len(partial) < len(masks) else changed & reduce(np.logical_or, partial))
    return np.where(stored, values, step.fill), stored


def _apply_stored(step: Step, arguments: Sequence[Cells]) -> Cells:
    assert step.function
    values, stored = arguments[0]
    if isinstance(values, Tile):  # The function is a ufunc, which may as well see the cells that are not stored.
        result = values if step.function is np.asarray else step.function(*(array for array, _ in arguments))
        result = result.astype(step.fill.dtype)
        return (result if stored is None else np.where(stored, result, step.fill)), stored
    given = [
        array[stored] if stored is not None else array.copy() if step.is_foreign else array for array, _ in arguments
    ]
    result = np.asarray(step.function(*given)) if len(given[0]) else np.empty(0, step.fill.dtype)
    if result.shape != given[0].shape or not np.can_cast(result.dtype, step.fill.dtype):
        raise ValueError(
            f"The function of map_stored turned {len(given[0])} values into {result.dtype} of shape {result.shape}. "
            f"It must give one value for each, always of one type: {step.fill.dtype}."
        )
    if stored is None:
        return result.astype(step.fill.dtype, copy=step.is_foreign), None
    values = np.full(len(values), step.fill)
    values[stored] = result
    return values, stored


class Steps(Traceable):
    """Turns blocks of entries into blocks of an elementwise expression's results, by running its `steps` in order.

    Some steps read an operand that is not in the blocks. `finders` has a function for each of those, which returns that
    operand's values at some keys.
    """

    def __init__(self, steps: Sequence[Step], finders: Sequence[Finder]) -> None:
        self._steps, self._finders = steps, finders
        last_use = {argument: position for position, step in enumerate(steps) for argument in step.arguments}
        self._spent = [{a for a in step.arguments if last_use[a] == position} for position, step in enumerate(steps)]
        alive = max(itertools.accumulate(1 - len(spent) for spent in self._spent))
        # An entry takes the values and masks that are in use at once, two more within a step, and room for a lookup.
        self._entry_bytes = (2 + alive) * (1 + max(step.fill.itemsize for step in steps)) + 64 * bool(finders)

    def _run(self, task: Task, block: Block) -> Block:
        # A mask without a stride is true throughout.
        masks = [mask if mask.strides[0] else None for mask in block.columns[1::2]] or [None]
        keys, visited, finders = block.keys, zip(block.columns[::2], masks, strict=True), iter(self._finders)
        cells: dict[int, Cells] = {}
        with np.errstate(all="ignore"):
            for position, step in enumerate(self._steps):
                arguments = [cells[argument] for argument in step.arguments]
                if step.kind is StepKind.ALIGNED:
                    cells[position] = next(visited)
                elif step.kind is StepKind.APPLY:
                    cells[position] = _apply(
                        step, arguments, [self._steps[a].kind is StepKind.DENSE for a in step.arguments]
                    )
                elif step.kind is StepKind.STORED:
                    cells[position] = _apply_stored(step, arguments)
                elif step.kind is StepKind.PRUNE:
                    stored = differs(arguments[0][0], step.fill)
                    cells[position] = np.where(stored, arguments[0][0], step.fill), stored
                else:
                    cells[position] = next(finders)(task, keys)
                for argument in self._spent[position]:
                    del cells[argument]
        values, mask = cells[len(self._steps) - 1]
        return Block(keys, values) if mask is None else Block(keys, values).where(mask)

    def trace(self, task: Task, block: Block) -> Block:
        # A caller's function is never traced. With several inputs, tracing gains little, as the steps are a small part
        # of the work.
        if len(block.columns) > 1 or any(step.is_foreign for step in self._steps):
            raise Untraceable
        return self._run(task, block)

    def __call__(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return transformed(task, [self], blocks)

    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return filter(len, map(partial(self._run, task), batches(blocks, task.batch(self._entry_bytes))))


class Aligned(Interleaved):
    """Reads several tensors' sorted entries side by side, with an entry for each key that any of the `scans` has.

    There are two columns for each scan. The first has its value, or its item of `fills` where it lacks the key. The
    second says whether it has the key.
    """

    def __init__(self, schema: Schema, scans: Sequence[Scan], fills: Sequence[Any]) -> None:
        super().__init__(schema, scans)
        self._fills = fills

    def read(self, task: Task) -> Iterator[Block]:
        # An entry is held as it is read, joined and spread out, and each scan's key is held twice while keys are
        # merged.
        for found in aligned(task, self._scans, task.batch(3 * self.schema.entry_bytes + 16 * len(self._scans))):
            present = {
                position: concatenate([block for _, block in blocks])
                for position, blocks in itertools.groupby(found, itemgetter(0))
            }
            keys, *others = (block.keys for block in present.values())
            if not all(np.array_equal(keys, other) for other in others):
                keys = sort_distinct(np.concatenate([keys, *others]))
            columns = (_spread(keys, present.get(position), fill) for position, fill in enumerate(self._fills))
            yield Block(keys, *itertools.chain.from_iterable(columns))

    def narrow(self, low: int, high: int | None) -> Scan:
        return Aligned(self.schema, [scan.narrow(low, high) for scan in self._scans], self._fills)


def _spread(keys: Array, block: Block | None, fill: Any) -> tuple[Array, Array]:
    if block is not None and len(block) == len(keys):
        return block.values, np.broadcast_to(True, len(keys))
    values, stored = np.full(len(keys), fill), np.zeros(len(keys), bool)
    if block is not None:
        rows, _ = locate(keys, block.keys)
        values[rows], stored[rows] = block.values, True
    return values, stored
