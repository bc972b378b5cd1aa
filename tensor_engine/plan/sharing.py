"""Share scans: stages that can run together read their common input once, and nothing is computed twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from tensor_engine.plan.actions import Accumulate, Blockwise, Segments, Sort, Spool
from tensor_engine.plan.graph import walk
from tensor_engine.plan.limits import Limits
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.operator import Operator
from tensor_engine.runtime import TaskShare

#: The stages that one pass over an input feeds.
Group: TypeAlias = tuple[Operator, ...]


def follows_its_input(operator: Operator) -> bool:
    """Return whether an operator can be fed its input a block at a time, so that it can share a scan with others."""
    return isinstance(operator.action, Blockwise | Segments)


def scanned(stage: Operator) -> Operator:
    """Return the operator that a stage's pass reads: the first below it that does not work block by block."""
    operator = stage.inputs[0]
    while follows_its_input(operator):
        operator = operator.inputs[0]
    return operator


def streamed(stages: Iterable[Operator]) -> list[Operator]:
    """Return the operators that feed some stages, down to and including the earlier stages whose results they read."""
    inputs = (each for stage in stages for each in stage.inputs)
    return walk(inputs, lambda operator: () if operator.is_stage else operator.inputs)


def levels(stages: Sequence[Operator]) -> dict[Operator, int]:
    """Return for each stage the number of the round in which it runs, which is after those of the stages it reads.

    `stages` must be in dependency order. A stage that could run sooner waits for the others with the same input, if
    that delays nothing else.
    """
    waits = {stage: [each for each in streamed([stage]) if each.is_stage] for stage in stages}
    soonest: dict[Operator, int] = {}
    meeting: dict[Operator | None, int] = {}
    for stage in stages:
        soonest[stage] = 1 + max(map(soonest.__getitem__, waits[stage]), default=0)
        if key := _input_to_share(stage):
            meeting[key] = max(meeting.get(key, 0), soonest[stage])
    latest = dict.fromkeys(stages, max(soonest.values()))
    for stage in reversed(stages):
        for each in waits[stage]:
            latest[each] = min(latest[each], latest[stage] - 1)
    found: dict[Operator, int] = {}
    for stage in stages:
        wanted = meeting.get(_input_to_share(stage), 0)
        found[stage] = max(1 + max(map(found.__getitem__, waits[stage]), default=0), wanted * (wanted <= latest[stage]))
    return found


def _input_to_share(stage: Operator) -> Operator | None:
    return scanned(stage) if isinstance(stage.action, Sort | Accumulate | Spool) else None


def _groups(level: Mapping[Operator, int], limits: Limits) -> dict[Operator, Group]:
    """Return for each stage the group of stages with which it shares one pass over an input.

    `level` has the round in which each stage runs. Stages of one round do not wait for each other, so those with the
    same input run together while their memory fits.
    """
    groups: list[list[Operator]] = []
    filling: dict[tuple[Operator, int], tuple[list[Operator], int]] = {}
    for stage in level:
        action, key = stage.action, (_input_to_share(stage) or stage, level[stage])
        nbytes = action.nbytes if isinstance(action, Accumulate) else TaskShare.MIN_BUFFER.of(limits.memory)
        group, used = filling.get(key, ([], 0)) if _input_to_share(stage) else ([], 0)
        if not group or used + nbytes > limits.accumulable:
            groups.append(group := [])
            used = 0
        group.append(stage)
        if _input_to_share(stage):
            filling[key] = group, used + nbytes
    return {stage: members for members in map(tuple, groups) for stage in members}


def _repeated(operators: Sequence[Operator], groups: Mapping[Operator, Group]) -> list[Operator]:
    """Return the operators whose results should be stored, since they would otherwise be computed more than once.

    `operators` lists a plan's operators with inputs first, and `groups` has the stages that share each stage's pass. An
    operator that merely reads or moves entries is not returned, nor is one that is repeated only through a returned
    one.
    """
    readings: dict[Operator, set[Hashable]] = defaultdict(set)
    found = []
    for operator in reversed(operators):
        own: set[Hashable] = {groups[operator]} if operator.is_stage else readings.pop(operator)
        if len(own) > 1 and operator.action.computes:
            found.append(operator)
            own = {operator}
        for position, each in enumerate(operator.inputs):
            is_handed_on = not position and (operator.is_stage or follows_its_input(operator))
            readings[each] |= own if is_handed_on else {(operator, position, i) for i in range(min(2, len(own)))}
    return found


def share_scans(context: Lowering, roots: Sequence[Operator]) -> list[Group]:
    """Group a plan's stages so that each group reads its common input once, and return the groups in running order.

    Whatever would be computed twice is stored instead, and the inputs of its users are changed in place.
    """
    while True:
        operators = walk(roots)
        level = levels([operator for operator in operators if operator.is_stage])
        groups = _groups(level, context.limits)
        if not (kept := {operator: context.kept(operator) for operator in _repeated(operators, groups)}):
            break
        for user in operators:
            user.inputs = [each if kept.get(each, user) is user else kept[each] for each in user.inputs]

    def waits(group: Group) -> Iterator[Group]:
        """Return the groups of stages whose results the stages of `group` read, which must therefore run before it.

        Those with the longest chain of stages before them come first, so that few finished results are kept waiting.
        """
        stages = (each for each in streamed(group) if each.is_stage)
        return map(groups.__getitem__, sorted(stages, key=level.__getitem__, reverse=True))

    return walk(map(groups.__getitem__, roots), waits)
