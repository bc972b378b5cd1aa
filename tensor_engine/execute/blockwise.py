"""Choosing the transform that runs each `Blockwise` action."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensor_engine.execute.broadcast import repeat
from tensor_engine.execute.elementwise import Steps
from tensor_engine.execute.lookup import fetch, fetch_cells, fetch_rows, finder
from tensor_engine.execute.products import Multiplied
from tensor_engine.execute.semiring_products import MultipliedInSemiring, sample_products
from tensor_engine.execute.tiles import Traceable, transformed
from tensor_engine.model import Block, Untraceable, batches
from tensor_engine.plan import (
    Apply,
    Evaluate,
    Fetch,
    FetchCells,
    FetchRows,
    Multiply,
    MultiplyInSemiring,
    Operator,
    Repeat,
    SampleProducts,
    StepKind,
)
from tensor_engine.runtime import Task
from tensor_engine.store import Transform


@dataclass(frozen=True)
class _Applied(Traceable):
    action: Apply

    def trace(self, task: Task, block: Block) -> Block:
        if not self.action.takes_tiles:
            raise Untraceable
        return self.action.function(block)

    def __call__(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return transformed(task, [self], blocks) if self.action.takes_tiles else self.on_arrays(task, blocks)

    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in batches(blocks, batch := task.batch(self.action.entry_bytes), batch // 8):
            with np.errstate(all="ignore"):
                block = self.action.function(block)
            if len(block):
                yield block
            del block  # Its memory is free for the next.


def transform_of(operator: Operator, operands: Sequence[Any]) -> Transform:
    """Return a function ``transform(task, blocks)`` that applies a plan's `operator` to its first input.

    The operator must be `Blockwise`, which means that it works on each block by itself. `operands` are its other
    inputs, ready to be read.
    """
    match action := operator.action:
        case Apply():
            return _Applied(action)
        case Repeat():
            return partial(repeat, action.source, action.target)
        case Evaluate():
            fills = (step.fill for step in action.steps if step.kind in (StepKind.SPARSE, StepKind.DENSE))
            return Steps(action.steps, list(map(finder, operands, action.projections, fills)))
        case Fetch():
            return partial(fetch, operands[0], action.projection)
        case FetchCells():
            return partial(fetch_cells, finder(operands[0], action.projection, action.fill))
        case FetchRows():
            return fetch_rows(action, operator.schema, operands)
        case Multiply():
            return Multiplied(action, operands[0], operator.schema.columns[0].dtype)
        case MultiplyInSemiring():
            return MultipliedInSemiring(action, operands[0], operator.schema.columns[0].dtype)
        case SampleProducts():
            return partial(
                sample_products, action, operands, operator.inputs[0].schema, operator.schema.columns[0].dtype
            )
    raise NotImplementedError(f"{type(action).__name__} has no transform.")
