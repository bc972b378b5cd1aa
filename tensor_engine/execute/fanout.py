"""One task's blocks, handed to several stages. Nothing is read or computed twice on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tensor_engine.model import Block, Combine, batches, combined, concatenate
from tensor_engine.runtime import Task
from tensor_engine.store import BlockList, Blocks, Transform


class Collector(Protocol):
    """What a stage keeps in one task."""

    def add(self, block: Block) -> None: ...

    def finish(self) -> list[BlockList]: ...


@dataclass(eq=False)
class Branch:
    """A step on the way from the shared input: a transform, or the `combine` of a segmented scan."""

    transform: Transform | None = None
    combine: Combine | None = None
    branches: list["Branch"] = field(default_factory=list)
    #: The numbers of the stages that take its blocks.
    stages: list[int] = field(default_factory=list)


class _Feeder:
    def __init__(self, task: Task, collectors: Sequence[Collector]) -> None:
        self._task, self._collectors = task, collectors
        #: The last entry of each segmented scan, to which the next block may add.
        self._open: dict[Branch, Block] = {}

    def feed(self, branch: Branch, block: Block) -> None:
        """Hand on a block that has passed the branch."""
        for number in branch.stages:
            self._collectors[number].add(block)
        for each in branch.branches:
            if each.transform:
                for changed in filter(len, each.transform(self._task, iter([block]))):
                    self.feed(each, changed)
                continue
            groups = combined(concatenate([self._open[each], block]) if each in self._open else block, each.combine)
            self._open[each] = groups[-1:].owned()
            if len(groups) > 1:
                self.feed(each, groups[:-1])

    def close(self, branch: Branch) -> None:
        if branch in self._open:
            self.feed(branch, self._open.pop(branch))
        for each in branch.branches:
            self.close(each)


def fan_out(
    root: Branch, starters: Sequence[Callable[[Task], Collector]], entry_bytes: int, task: Task, partition: Blocks
) -> list[list[BlockList]]:
    """The task. It gives each stage's lists."""
    collectors = [start(task) for start in starters]
    feeder, batch = _Feeder(task, collectors), task.batch(2 * entry_bytes + 32)
    for block in batches(partition.read(task), batch, batch // 8):
        task.checkpoint()
        feeder.feed(root, block)
    feeder.close(root)
    return [collector.finish() for collector in collectors]
