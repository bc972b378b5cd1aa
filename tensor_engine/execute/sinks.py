"""Planning a node, running the plan, and taking its entries."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensor_engine.execute.executor import Executor
from tensor_engine.execute.flow import Flow, brought, result_partitions
from tensor_engine.execute.spool import spool_partitions
from tensor_engine.labels import Axis
from tensor_engine.model import Block
from tensor_engine.plan import Node, Read, Sink, make_plan
from tensor_engine.runtime import Engine, Job, MinMemory
from tensor_engine.store import LONGEST_SCAN, Materialized, Scan, Snapshot, Store, count_entries, deliver, publish


def open_entries_of(job: Job, node: Node, sink: Sink, need: MinMemory | None = None) -> Scan | Flow:
    """Run all stages but the last. The entries can be read until the job ends, by tasks that have `need`."""
    return Executor(job, make_plan([node], sink, job.scheduler, need)).run()[0]


def node_blocks(job: Job, node: Node, sink: Sink, *, paced: bool = False) -> Iterator[Block]:
    """The entries, brought to the driver. `paced` is as in `Job.map`."""
    entries = open_entries_of(job, node, sink)
    return deliver(job, "read", result_partitions(job, entries, node.schema), node.schema, entries.count, paced=paced)


def scalar(node: Node, engine: Engine) -> Any:
    """The value of a node's only cell."""
    with Job(engine) as job:
        entries = open_entries_of(job, node, Sink.UNORDERED)
        found = list(brought(job, "read", entries, result_partitions(job, entries, node.schema), node.schema))
    return found[0].values[0] if found else node.fill


def count_of(node: Node, engine: Engine) -> int:
    with Job(engine) as job:
        if isinstance(node, Read) and isinstance(node.data, Snapshot):
            job.require(node.data.need)
            return node.data.count(job)
        return count_entries(job, Flow.of(open_entries_of(job, node, Sink.UNORDERED)).cut(job, LONGEST_SCAN))


def materialize(job: Job, nodes: Sequence[Node]) -> list[Materialized]:
    """Compute nodes together, into memory or scratch space that outlives the job."""
    results = Executor(job, make_plan(nodes, Sink.KEPT, job.scheduler)).run()
    job.check_running()
    for scratch in {scratch for _, scratch in results}:
        job.hand_over(scratch)
    pairs = zip(nodes, results, strict=True)
    return [Materialized(node.space, node.fill, entries, scratch, job.engine) for node, (entries, scratch) in pairs]


def write_version(job: Job, node: Node, store: Store, version: int, axes: Sequence[Axis] = ()) -> Snapshot:
    job.scheduler.require_shared(store.prepare, "store")
    entries = open_entries_of(job, node, Sink.ORDERED)
    partitions = spool_partitions(job, entries)
    return publish(job, store, version, partitions, node.space, node.fill, entries.count or 0, axes)
