"""Estimates of the time that a physical plan takes. They only decide which stored order is read.

The weights are roughly nanoseconds for each entry. Entries are taken to be spread evenly over the cells.
"""

from collections import defaultdict

from tensor_engine.model import Box
from tensor_engine.plan.actions import Accumulate, Evaluate, MatchPairs, MoveBox, ReadData, Segments, Spool, Stage
from tensor_engine.plan.graph import walk
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.physical import Plan
from tensor_engine.plan.sharing import streamed
from tensor_engine.store import skipped_keys

READING, SORTING = 3, 25
_SPOOLING, _PAIRING, _EVALUATING, _FILTERING, _OTHER_STEP = 10, 10, 4, 4, 1.5
_ACCUMULATING_IN_CACHE, _ACCUMULATING = 2, 6
_CACHE_BYTES = 2**22


def share_read(box: Box, entries: float) -> float:
    """Return the fraction of a sorted tensor that must be read to find the entries in the selection of cells `box`.

    `entries` is the number of entries in the whole tensor.
    """
    gap = skipped_keys(box.space, int(entries))
    ranges = box.key_ranges(gap)
    # Each range but the first starts with a block that is mostly read in vain.
    keys = sum(high - low for low, high in ranges) + max(0, len(ranges) - 1) * gap // 2
    return min(1, keys / max(1, box.space.cells))


def _likely_entries(operator: Operator, known: dict[Operator, float]) -> float:
    """Estimate how many entries an operator gives, from the estimates for its inputs in `known`.

    Its `max_entries` would not do, as that ignores how little a slice keeps.
    """
    if not operator.inputs:
        return operator.max_entries
    likely, bound = sum(map(known.__getitem__, operator.inputs)), sum(each.max_entries for each in operator.inputs)
    if isinstance(action := operator.action, MoveBox):
        likely *= action.source.inner.cells / max(1, action.source.space.cells)
    return min(operator.max_entries, likely * max(1, operator.max_entries / max(1, bound)))


def _weight(operator: Operator) -> float:
    """Return roughly how many nanoseconds an operator takes for each entry of its first input.

    For an operator without inputs, the figure is for each entry that it gives.
    """
    match action := operator.action:
        case ReadData():
            return READING * action.data.read_cost
        case Accumulate():
            return _ACCUMULATING_IN_CACHE if action.nbytes <= _CACHE_BYTES else _ACCUMULATING
        case Spool():
            return _SPOOLING
        case Stage():
            return SORTING * action.sorts
        case MatchPairs():
            return _PAIRING
        case Evaluate():
            return _EVALUATING
        case MoveBox() if not action.source.is_stretch:
            return _FILTERING
        case Segments():
            return 0
    return _OTHER_STEP


def plan_cost(plan: Plan) -> float:
    """Return a rough estimate of the nanoseconds of work in a physical plan, for comparing it with other plans.

    An operator that feeds a slice is charged only for the key ranges that the slice reads.
    """
    entries: dict[Operator, float] = {}
    for operator in walk(plan.roots):
        entries[operator] = _likely_entries(operator, entries)
    total = 0.0
    for each in plan.passes:
        shares = defaultdict[Operator, float](float, dict.fromkeys(each.stages, 1))
        for operator in [*each.stages, *(below for below in reversed(streamed(each.stages)) if not below.is_stage)]:
            inputs, share = operator.inputs, shares[operator]
            if isinstance(operator.action, MoveBox):
                share *= share_read(operator.action.source, entries[inputs[0]])
            for below in inputs:
                shares[below] = max(shares[below], share)
            total += _weight(operator) * share * entries[inputs[0] if inputs else operator]
    return total
