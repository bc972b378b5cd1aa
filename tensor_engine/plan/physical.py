"""The physical plan: stages in the order in which they run, with their memory worked out before any task starts."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from tensor_engine.plan.actions import (
    Deliver,
    Load,
    LoadPanel,
    LoadSource,
    PanelProduct,
    PickRows,
    Route,
    RouteRows,
    SlabJoin,
    Spool,
    Stage,
)
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.sharing import Group, scanned, share_scans, streamed
from tensor_engine.runtime import MinMemory, Watch
from tensor_engine.sources import Source

#: The sort key by which memory needs are compared.
need_size = attrgetter("nbytes", "retained")


@dataclass(frozen=True)
class Pass:
    """The stages of a plan that run together, on one reading of their common input."""

    stages: Group
    #: The earlier stages whose results are not needed after this.
    frees: Sequence[Operator]
    #: Whether the pass reads anything but results that fit in memory.
    is_long: bool


def _in_use(operators: Sequence[Operator], amount: Callable[[Operator], int]) -> dict[Operator, int]:
    """Return for each operator the sum of ``amount(operator)`` over it and the operators that run at once to feed it.

    `amount` gives something that an operator holds while it runs, such as bytes. The sum stops at a stage, whose inputs
    have already been read. `operators` must list inputs before their users.
    """
    totals: dict[Operator, int] = {}
    for each in operators:
        inputs = [] if each.is_stage else [totals[below] for below in each.inputs]
        totals[each] = amount(each) + sum(each.at_once(inputs))
    return totals


def _need(group: Group) -> MinMemory:
    operators = [each for each in streamed(group) if not each.is_stage]
    totals = _in_use(streamed(group), lambda each: 0 if each.is_stage else each.need.nbytes)
    reading = sum(totals[each] for stage in group for each in stage.inputs)
    reading -= sum(totals[scanned(stage)] for stage in group[1:])  # The stages of a group read one input.
    own = sum(stage.need.nbytes for stage in group)
    # An exchange is done with its input before it reads a chunk.
    nbytes = max(own, reading) if isinstance(group[0].action, Route | RouteRows) else own + reading
    return replace(max((each.need for each in (*group, *operators)), key=need_size), nbytes=nbytes)


def _scratch(stage: Operator) -> int:
    """Return the bytes that a stage may write to scratch space, before compression."""
    if (
        stage.is_small
        or isinstance(stage.action, Deliver)
        or (isinstance(stage.action, Spool) and stage.action.is_result)
    ):
        return 0
    given = stage if isinstance(stage.action, PanelProduct) else stage.inputs[0]
    if isinstance(stage.action, Route):
        key_bytes = 0 if stage.action.is_numbered else stage.action.space.key_bytes
        return given.max_entries * (key_bytes + sum(form.scratch_bytes for form in stage.action.formats))
    return given.max_entries * stage.schema.entry_bytes


def _sources(operator: Operator) -> Sequence[Source]:
    match action := operator.action:
        case SlabJoin() | PickRows():
            return action.costs.sources
        case Route():
            return [source for form in action.formats for source in form.sources]
    return ()


def _loaded(stage: Operator) -> int:
    action = stage.action.panel if isinstance(stage.action, PanelProduct) else stage.action
    return action.nbytes if isinstance(action, Load | LoadSource | LoadPanel) else 0


class Plan:
    """A physical plan: the passes over the data in the order in which they run, and the memory that they need.

    `roots` are its last stages. They are either a single one that hands the result to the code that consumes it, or one
    for each tensor that the plan stores.
    """

    def __init__(self, context: Lowering, roots: Sequence[Operator], watches: Sequence[Watch] = ()) -> None:
        self.roots, self.limits, self.watches = roots, context.limits, watches
        groups = share_scans(context, roots)
        reads = [streamed(group) for group in groups]
        last_use = {each: number for number, read in enumerate(reads) for each in read if each.is_stage}
        self.passes: list[Pass] = []
        #: For each stage, the most results of stages that a task reads side by side with it, itself included.
        self.readers: dict[Operator, int] = {}
        for number, (group, read) in enumerate(zip(groups, reads, strict=True)):
            stages = [each for each in read if each.is_stage]
            is_long = any(not each.is_small for each in read if each.is_stage or not each.inputs)
            frees = [each for each in stages if last_use[each] == number and each not in roots]
            self.passes.append(Pass(group, frees, is_long))
            lists = _in_use(read, lambda each: each.is_stage and not each.is_loaded)
            readers = max(1, *(sum(lists[each] for each in stage.inputs) for stage in group))
            self.readers |= {each: max(readers, self.readers.get(each, 0)) for each in stages}
        #: The dense sources that tasks read.
        self.sources = [source for each in itertools.chain(*groups, *reads) for source in _sources(each)]
        #: Whether fewer threads with more memory each are faster. Reading a source's chunks needs them all.
        self.needs_long_batches = not self.sources and any(
            each.action.needs_long_batches for each in itertools.chain(*groups, *reads)
        )
        #: The memory that each task needs beside its working memory, in the most demanding pass.
        self.need = max(map(_need, groups), key=need_size)

    @property
    def stages(self) -> list[Operator]:
        return [stage for each in self.passes for stage in each.stages]

    @property
    def sort_count(self) -> int:
        return sum(stage.action.sorts for stage in self.stages if isinstance(stage.action, Stage))

    @property
    def pass_count(self) -> int:
        """The number of times that the plan goes through data that may not fit in memory, which is at least 1.

        A stage that groups points by chunk counts once more, since it writes the grouped points and reads them back.
        """
        exchanges = sum(isinstance(stage.action, Route | RouteRows) for stage in self.stages)
        return max(1, sum(each.is_long for each in self.passes) + exchanges)

    def _peak(self, amount: Callable[[Operator], int]) -> int:
        peak = held = 0
        for each in self.passes:
            held += sum(map(amount, each.stages))
            peak, held = max(peak, held), held - sum(map(amount, each.frees))
        return peak

    @property
    def scratch_bytes(self) -> int:
        return self._peak(_scratch)

    @property
    def loaded_bytes(self) -> int:
        return self._peak(_loaded)

    @property
    def largest_load(self) -> int:
        return max(map(_loaded, self.stages))
