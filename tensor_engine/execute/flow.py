"""Entries as a sequence of partitions, which is all that a stage needs of its input."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensor_engine.execute.tiles import Traceable, transformed
from tensor_engine.model import Block, Schema
from tensor_engine.runtime import MIN_PARTITION, Job, Task, TaskShare, grouped, partition_size
from tensor_engine.store import Blocks, Scan, ScanReader, Transform, cut, deliver

_SHORT_PARTITION = 2**23


def _read_in_tiles(scan: Scan, transform: Transform, task: Task) -> Iterator[Block]:
    """Read a scan through a transform, in one tile program with the transforms that the scan has itself."""
    inner, transforms = scan.unwrapped()
    return transformed(task, [*transforms, transform], inner)


@dataclass(frozen=True)
class Flow:
    """Unlike a scan, it cannot be narrowed to a key range, and need not be in order."""

    #: Given about how many entries a partition should have, the partitions.
    partitions: Callable[[int], Iterable[Blocks]]
    #: At most, if that is known.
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
        """`transform` makes up to `growth` entries of each."""

        def changed(partition: Blocks) -> Blocks:
            partition = replace(partition, count=partition.count * growth)
            if isinstance(transform, Traceable) and isinstance(partition.read, ScanReader):
                return replace(partition, read=partial(_read_in_tiles, partition.read.scan, transform))
            return partition.then(transform)

        count = None if self.count is None else self.count * growth
        return Flow(lambda length: map(changed, self.partitions(max(1, length // growth))), count)

    def cut(self, job: Job, longest: int) -> Iterable[Blocks]:
        """Partitions of at most about `longest` entries, enough of them to keep all threads busy."""
        return self.partitions(partition_size(job, 2**62 if self.count is None else self.count, longest))


def result_partitions(job: Job, entries: Scan | Flow, schema: Schema, entry_bytes: int = 0) -> Iterable[Blocks]:
    """Partitions whose results, of `schema` or else of `entry_bytes` each, can pass to the driver in memory."""
    maximum = job.result_bytes() // (entry_bytes or schema.entry_bytes) * 7 // 8
    if isinstance(entries, Flow):  # Its input may be waiting in memory too.
        return entries.cut(job, min(maximum, TaskShare.FLOW_LENGTH.of(job.memory)))
    # Short partitions reach the caller sooner, but each reads a block of every run in vain.
    enough = max(_SHORT_PARTITION, 2 * entries.memory // entries.schema.entry_bytes)
    return Flow.of(entries).cut(job, min(maximum, enough))


def brought(
    job: Job, phase: str, entries: Scan | Flow, partitions: Iterable[Blocks], schema: Schema
) -> Iterator[Block]:
    """As `deliver`. The driver reads a short scan itself, which takes less than handing it to a thread."""
    partitions = iter(partitions)
    if isinstance(entries, Scan) and job.shares_memory:
        ahead = list(itertools.islice(partitions, 2))
        one_block = TaskShare.BLOCK.of(job.memory) // schema.entry_bytes
        if len(ahead) == 1 and ahead[0].count <= min(MIN_PARTITION, one_block):
            return ahead[0].read(job.local_task())
        partitions = itertools.chain(ahead, partitions)
    return deliver(job, phase, partitions, schema, entries.count)
