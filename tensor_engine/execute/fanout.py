"""Handing one task's blocks to several stages, so that nothing is read or computed twice."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from tensor_engine.execute.accumulate import Accumulator
from tensor_engine.execute.tiles import TileRunner, Traceable, on_arrays
from tensor_engine.kernels import CACHED_TOTALS
from tensor_engine.model import Block, Combine, batches, combined, concatenate
from tensor_engine.runtime import Task
from tensor_engine.store import BlockList, Blocks, ScanReader, Transform


class Collector(Protocol):
    """Takes the entries that one task feeds to one stage of a plan, such as a sort or a reduction.

    `add` takes a block of entries, and `finish` returns the lists of blocks that were written from them.
    """

    def add(self, block: Block) -> None: ...

    def finish(self) -> list[BlockList]: ...


@dataclass(eq=False)
class Branch:
    """A node in the tree of steps that lead from one input to the several stages of a plan that read it together.

    It passes blocks of entries through `transform`, or else merges neighbouring entries with equal keys by `combine`.
    The result goes on to each of its `branches` and `stages`.
    """

    transform: Transform | None = None
    combine: Combine | None = None
    #: With `combine`, each key stands for this many consecutive keys of an earlier step.
    group: int = 0
    branches: list["Branch"] = field(default_factory=list)
    #: The numbers of the stages that take this branch's blocks.
    stages: list[int] = field(default_factory=list)


class ArrayReceivers(NamedTuple):
    """The stages and further steps after a shared input that are given its entries as blocks of NumPy arrays.

    They are those that could not be fused into one compiled loop with the steps before them. `stages` has their
    numbers.
    """

    stages: list[int]
    branches: list[Branch]


class _Feeder:
    def __init__(self, task: Task, collectors: Sequence[Collector]) -> None:
        self._task, self._collectors = task, collectors
        #: The last entry of each segmented scan, to which the next block may add.
        self._open: dict[Branch, Block] = {}
        #: For each branch that is fed arrays, the tile program of the steps after it, or None if none could be traced.
        self._programs: dict[Branch, TileRunner[ArrayReceivers] | None] = {}

    def _trace(self, branch: Branch, runner: TileRunner[ArrayReceivers], block: Block) -> None:
        """Fuse the steps and stages that take the result of `branch` into the compiled loop that `runner` is building.

        `block` is a placeholder for that result within the loop. If some of them cannot be fused, it is also made an
        output of the loop, so that they can be given it as arrays.
        """
        rest = ArrayReceivers(branch.stages.copy(), branch.branches.copy())
        for number in branch.stages:
            if isinstance(collector := self._collectors[number], Accumulator):
                with runner.attempt():
                    collector.trace(block)
                    rest.stages.remove(number)
        for each in branch.branches:
            if isinstance(each.transform, Traceable):
                with runner.attempt():
                    self._trace(each, runner, each.transform.trace(self._task, block))
                    rest.branches.remove(each)
        if rest.stages or rest.branches:
            runner.output(block, rest)

    def program(self, branch: Branch, example: Block) -> TileRunner[ArrayReceivers] | None:
        if branch not in self._programs:
            self._programs[branch] = TileRunner.traced(self._task, example, partial(self._trace, branch))
        return self._programs[branch]

    def feed(self, branch: Branch, block: Block) -> None:
        """Hand `block`, the result of the step `branch`, to all the stages and further steps that take that result."""
        if runner := self.program(branch, block):
            self.hand_on(runner.run(block))
        else:
            self.hand_on([(ArrayReceivers(branch.stages, branch.branches), block)])

    def hand_on(self, outputs: Iterable[tuple[ArrayReceivers, Block]]) -> None:
        for rest, block in outputs:
            for number in rest.stages:
                self._collectors[number].add(block)
            for each in rest.branches:
                self._pass(each, block)

    def _pass(self, branch: Branch, block: Block) -> None:
        if branch.transform:
            for changed in filter(len, on_arrays(branch.transform, self._task, iter([block]))):
                self.feed(branch, changed)
            return
        groups = combined(concatenate([self._open[branch], block]) if branch in self._open else block, branch.combine)
        self._open[branch] = groups[-1:].owned()
        if len(groups) > 1:
            self.feed(branch, groups[:-1])

    def close(self, branch: Branch) -> None:
        if branch in self._open:
            self.feed(branch, self._open.pop(branch))
        if runner := self._programs.get(branch):
            self.hand_on(runner.finish())
        for each in branch.branches:
            self.close(each)


def _sweep_length(collectors: Sequence[Collector], receivers: Sequence[ArrayReceivers]) -> int:
    """Return the length of an array of totals in whose order a tile program should take its entries, or else 0.

    If such an array is too long for the cache, each row of a wide matrix would fetch it from main memory. One sweep
    over it can serve many rows, provided that the `receivers` of the program's outputs only combine whole rows.
    """
    cells = max((each.cells for each in collectors if isinstance(each, Accumulator)), default=0)
    takes_rows = all(not each.stages and all(branch.group >= cells for branch in each.branches) for each in receivers)
    return cells if cells > CACHED_TOTALS and takes_rows else 0


def _wanted_length(collectors: Sequence[Collector], entry_bytes: int) -> int:
    """Return the length of the blocks that all collectors would gather anyway, or 0 if one of them would not."""
    return min(each.wanted_length(entry_bytes) if isinstance(each, Accumulator) else 0 for each in collectors)


def fan_out(
    root: Branch, starters: Sequence[Callable[[Task], Collector]], entry_bytes: int, task: Task, partition: Blocks
) -> list[list[BlockList]]:
    """Read a partition once, feed it to several stages, and return the block lists that each stage wrote.

    `root` is the tree of transforms that lead to the stages. Each of `starters` makes the collector of one stage.
    """
    collectors = [start(task) for start in starters]
    feeder, batch = _Feeder(task, collectors), task.batch(2 * entry_bytes + 32)
    scan = partition.read.scan if isinstance(partition.read, ScanReader) else None
    if scan and (runner := feeder.program(root, scan.schema.empty())):
        feeder.hand_on(runner.read(scan, _sweep_length(collectors, runner.receivers)))
    elif scan and not root.branches and (length := _wanted_length(collectors, entry_bytes)):
        for block in scan.read_long(task, length):
            feeder.feed(root, block)
    else:
        for block in batches(partition.read(task), batch, batch // 8):
            task.checkpoint()
            feeder.feed(root, block)
    feeder.close(root)
    return [collector.finish() for collector in collectors]
