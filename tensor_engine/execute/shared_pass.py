"""Preparing a pass in which several stages share one input: the steps that lead to them, and their accumulators."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensor_engine.execute.accumulate import Accumulator, KeptAccumulator, Scatter, UnmergedAccumulator
from tensor_engine.execute.added_totals import AddedTotals
from tensor_engine.execute.blockwise import transform_of
from tensor_engine.execute.fanout import Branch, Collector
from tensor_engine.execute.products import scatter_products
from tensor_engine.execute.semiring_products import scatter_in_semiring
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.model import Schema, SemiringSum
from tensor_engine.plan import Accumulate, Blockwise, Group, Operator, Segments, follows_its_input, scanned
from tensor_engine.runtime import Job, Lifetime, Task
from tensor_engine.store import BlockList, Scan


def branches_to(stages: Group, operands_of: Callable[[Operator], Sequence[Any]]) -> tuple[Branch, list[int], int]:
    """Work out how blocks get from the input that some stages share to each of those stages.

    Return three things: the tree of transforms on the way; for each stage, the most entries that one input entry
    may turn into; and the number of consecutive keys that are reduced together, which no partition may separate.
    `operands_of` opens all inputs of an operator but the first.
    """
    branches, growths, group = {scanned(stages[0]): (root := Branch())}, [], 1
    for number, stage in enumerate(stages):
        path = [stage.inputs[0]]
        while follows_its_input(path[-1]):
            path.append(path[-1].inputs[0])
        for below, operator in itertools.pairwise(reversed(path)):
            if operator not in branches:
                if isinstance(operator.action, Segments):
                    branches[operator] = Branch(combine=operator.action.combine, group=operator.action.group)
                else:
                    branches[operator] = Branch(transform_of(operator, operands_of(operator)))
                branches[below].branches.append(branches[operator])
        branches[path[0]].stages.append(number)
        actions = [operator.action for operator in path]
        growths.append(math.prod(each.growth for each in actions if isinstance(each, Blockwise)))
        group = math.lcm(group, math.prod(each.group for each in actions if isinstance(each, Segments)))
    return root, growths, group


def accumulation(
    job: Job, action: Accumulate, schema: Schema, operands: Sequence[Any], sorter: Sorter, whole: int
) -> tuple[Callable[[Task], Collector], Callable[[Iterable[BlockList]], Any]]:
    """Return a function that makes a task's accumulator, and one that makes the stage's result of all of theirs.

    `whole` is the number of tasks if that is known and their totals are likely to be full, and otherwise 0. Such totals
    are added up as arrays if there is room. Others become sorted lists of entries, which `sorter` merges.
    """
    aggregator = action.aggregator
    scatter: Scatter = aggregator.scatter_values if action.lifts else aggregator.scatter_lifted
    if action.rows and action.targets:
        scatter = partial(scatter_products, action.rows, action.targets, *operands)
    if action.rows and isinstance(aggregator, SemiringSum):
        scatter = partial(scatter_in_semiring, aggregator.semiring, action, *operands)
    target = replace(sorter.target, lifetime=Lifetime.JOB)  # Most cells may stay empty.
    arguments = scatter, action, schema, target
    if action.may_stay_apart and not job.is_keeping:
        return partial(UnmergedAccumulator, *arguments), list
    stays_whole = whole > 1 and aggregator.adds and not job.is_keeping
    if stays_whole and (reservation := job.hold(whole * action.nbytes, Lifetime.JOB)):
        return partial(KeptAccumulator, reservation, *arguments), partial(_added, schema)
    return partial(Accumulator, *arguments), partial(_merged, sorter)


def _merged(sorter: Sorter, runs: Iterable[BlockList]) -> Scan:
    return sorter.merge(runs)[0]


def _added(schema: Schema, parts: Iterable[Any]) -> Scan:
    return AddedTotals(schema, list(parts))
