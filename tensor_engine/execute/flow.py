"""Flows, which give entries as a sequence of partitions. That is all that a stage needs of its input."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensor_engine.execute.tiles import Traceable, transformed
from tensor_engine.model import Block, Schema
from tensor_engine.runtime import MIN_PARTITION, Job, Task, TaskShare, grouped, partition_size
from tensor_engine.store import Blocks, Scan, ScanReader, Transform, cut, deliver

_SHORT_PARTITION = 2**23


@dataclass(frozen=True)
class _TileReader:
    """Reads `scan` through `transforms`, which run in one compiled loop with the scan's own where possible."""

    scan: Scan
    transforms: tuple[Transform, ...]

    def __call__(self, task: Task) -> Iterator[Block]:
        inner, transforms = self.scan.unwrapped()
        return transformed(task, [*transforms, *self.transforms], inner)


def followed_by(partition: Blocks, transform: Transform) -> Blocks:
    """Return a partition whose blocks pass through `transform`, in the compiled loop that reads them if possible."""
    if isinstance(transform, Traceable) and isinstance(read := partition.read, ScanReader | _TileReader):
        before = read.transforms if isinstance(read, _TileReader) else ()
        return replace(partition, read=_TileReader(read.scan, (*before, transform)))
    return partition.then(transform)


@dataclass(frozen=True)
class Flow:
    """A sequence of entries that can be cut into partitions for tasks to read.

    Unlike a scan, a flow cannot be narrowed to a key range, and need not be in order.
    """

    #: A function that takes the rough number of entries wanted in a partition, and returns the partitions.
    partitions: Callable[[int], Iterable[Blocks]]
    #: An upper bound on the number of entries, or None if none is known.
    count: int | None

    @classmethod
    def of(cls, entries: "Scan | Flow") -> "Flow":
        return entries if isinstance(entries, Flow) else cls(partial(cut, entries), entries.count)

    @classmethod
    def chained(cls, flows: Sequence["Flow"]) -> "Flow":
        counts = [flow.count for flow in flows if flow.count is not None]

        def partitions(length: int) -> Iterator[Blocks]:
            return grouped((partition for flow in flows for partition in flow.partitions(length)), length)

        return cls(partitions, sum(counts) if len(counts) == len(flows) else None)

    def then(self, transform: Transform, growth: int = 1) -> "Flow":
        """Return these entries passed lazily through `transform`, which makes up to `growth` entries of each one."""

        def changed(partition: Blocks) -> Blocks:
            return followed_by(replace(partition, count=partition.count * growth), transform)

        count = None if self.count is None else self.count * growth
        return Flow(lambda length: map(changed, self.partitions(max(1, length // growth))), count)

    def cut(self, job: Job, longest: int) -> Iterable[Blocks]:
        """Divide the entries into partitions for tasks to read, each of at most about `longest` entries.

        They are made shorter where that is needed to keep all the job's threads busy.
        """
        size = partition_size(job, 2**62 if self.count is None else self.count, longest)
        # Cuts fall between blocks, so without some slack a short partition would be left over at the end.
        return self.partitions(max(size, min(longest, size * 33 // 32)))


def result_partitions(job: Job, entries: Scan | Flow, schema: Schema, entry_bytes: int = 0) -> Iterable[Blocks]:
    """Cut entries into partitions so small that a task's result for one can pass to the driver in memory.

    A result has `entry_bytes` for each entry if that is given, and otherwise the size that `schema` gives.
    """
    maximum = job.result_bytes() // (entry_bytes or schema.entry_bytes) * 7 // 8
    if isinstance(entries, Flow):  # Its input may be waiting in memory too.
        return entries.cut(job, min(maximum, TaskShare.FLOW_LENGTH.of(job.memory)))
    # Short partitions reach the caller sooner, but each reads one extra block from every run.
    enough = max(_SHORT_PARTITION, 2 * entries.memory // entries.schema.entry_bytes)
    return Flow.of(entries).cut(job, min(maximum, enough))


def blocks_in_driver(
    job: Job, phase: str, entries: Scan | Flow, partitions: Iterable[Blocks], schema: Schema
) -> Iterator[Block]:
    """Read `partitions`, which were cut from `entries`, and return their blocks in order in the calling process.

    Tasks read them, through `deliver`. The driver reads a short scan itself, which is faster than starting a task.
    """
    partitions = iter(partitions)
    if isinstance(entries, Scan) and job.shares_memory:
        ahead = list(itertools.islice(partitions, 2))
        one_block = TaskShare.BLOCK.of(job.memory) // schema.entry_bytes
        if len(ahead) == 1 and ahead[0].count <= min(MIN_PARTITION, one_block):
            return ahead[0].read(job.local_task())
        partitions = itertools.chain(ahead, partitions)
    return deliver(job, phase, partitions, schema, entries.count)
