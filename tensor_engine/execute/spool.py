"""The spool, which keeps entries in the order in which they come."""

from collections.abc import Iterable
from functools import partial

from tensor_engine.execute.flow import Flow
from tensor_engine.plan import Operator, Spool
from tensor_engine.runtime import Job, Lifetime, Partition, ScratchDir, TaskShare, grouped, partition_size
from tensor_engine.store import BlockList, Blocks, Scan, Target, cut, part_length, surveyed


def spool_target(job: Job, stage: Operator, readers: int | None, scratch: ScratchDir) -> Target:
    """Return where a spool is written. Its blocks are short enough for a task to hold one of each of
    `readers` lists.
    """
    assert isinstance(stage.action, Spool)
    length = readers and max(1, min(TaskShare.BLOCK.of(job.memory) // readers, 2**19) // stage.schema.entry_bytes)
    return Target(Lifetime.TENSOR if stage.action.is_result else Lifetime.JOB, scratch, block_length=length)


def writing_length(job: Job, count: int, loaded: int) -> int:
    """Return the number of entries for one task that writes a scan.

    It is several times the entries that are `loaded` at once, since about half of those lie outside the task's range.
    """
    length, enough = part_length(job, count), loaded * (8 if job.scheduler.min_read else 4)
    return max(length, partition_size(job, count, enough)) if enough > length else length


def spool_partitions(job: Job, entries: Scan | Flow) -> Iterable[Blocks]:
    if isinstance(entries, Flow):  # Its input may be waiting in memory, and its count is a poor guide.
        return entries.cut(job, TaskShare.FLOW_LENGTH.of(job.memory))
    # A single list is cut between its blocks, so no extra block is read.
    loaded = 0 if isinstance(entries, BlockList) else entries.memory // entries.schema.entry_bytes
    return cut(entries, writing_length(job, entries.count, loaded))


def reopened(job: Job, entries: BlockList, is_ordered: bool) -> Scan | Flow:
    """Return spooled entries as a scan if they are ordered, and otherwise as a flow whose partitions have
    exact counts.
    """
    if is_ordered:
        return surveyed(job, entries) if entries.memory else entries
    parts = [Partition(BlockList(entries.schema, [part]).read, part.count) for part in entries.parts]
    return Flow(partial(grouped, parts), entries.count)
