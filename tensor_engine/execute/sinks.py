"""Planning a node, running the plan, and taking its entries."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from tensor_engine.execute.executor import Executor
from tensor_engine.execute.flow import Flow, brought, result_partitions
from tensor_engine.execute.spool import spool_partitions
from tensor_engine.labels import Axis
from tensor_engine.model import Block
from tensor_engine.plan import Node, Plan, Read, Sink, is_brief, lasting_fingerprint, make_plan
from tensor_engine.runtime import Engine, Job, MinMemory, ScratchDir
from tensor_engine.store import (
    LONGEST_SCAN,
    BlockList,
    Materialized,
    Remembered,
    Scan,
    Snapshot,
    Store,
    count_entries,
    deliver,
    kept_save,
    publish,
)

_RESULT = "result"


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


def _kept_entries(job: Job, plan: Plan, fingerprint: str) -> list[tuple[BlockList, ScratchDir]]:
    """The results of a plan, unless an earlier run has left them."""
    assert job.journal
    with job.journal.work(fingerprint) as work:
        if (lists := job.recall(work.records, _RESULT)) is None:
            lists = [entries for entries, _ in Executor(job, plan).run(work.records)]
            job.check_running()
            work.records.save(_RESULT, lists)
        work.finish([_RESULT, *(part.name for entries in lists for part in entries.parts)])
        return [(entries, work.scratch) for entries in lists]


def materialize(job: Job, nodes: Sequence[Node]) -> list[Materialized]:
    """Compute nodes together, into memory or scratch space that outlives the job."""
    plan = make_plan(nodes, Sink.KEPT, job.scheduler)
    origin = lasting_fingerprint(job.fingerprints, nodes) if job.journal else None
    if isinstance(origin, str) and not is_brief(plan):
        results = _kept_entries(job, plan, origin)
    else:
        results = Executor(job, plan).run()
        job.check_running()
        for scratch in {scratch for _, scratch in results}:
            job.hand_over(scratch)
    tensors = []
    for number, (node, (entries, scratch)) in enumerate(zip(nodes, results, strict=True)):
        tensors.append(tensor := Materialized(node.space, node.fill, entries, scratch, job.engine))
        tensor.origin = f"{origin}-{number}" if isinstance(origin, str) else origin
        tensor.history = node.history
    return tensors


def write_version(
    job: Job, node: Node, store: Store, version: int, axes: Sequence[Axis], remembered: Remembered, overwrite: bool
) -> Snapshot:
    """If an earlier run of a resuming engine saved the same there, that version is the result."""
    job.scheduler.require_shared(store.prepare, "store")
    plan, kept, records = make_plan([node], Sink.ORDERED, job.scheduler), None, None
    origin = lasting_fingerprint(job.fingerprints, [node], remembered.duplicates) if job.journal else None
    fingerprint = origin if isinstance(origin, str) else None
    with ExitStack() as stack:
        if job.journal:
            kept = stack.enter_context(kept_save(job, store, fingerprint, axes))
            if saved := kept.finished(must_be_newest=overwrite):
                return saved
            if not overwrite:
                kept.check_replaceable(version)
            records = kept.records
        (entries,) = Executor(job, plan).run(records)
        with job.keeping(records, fingerprint):
            partitions = spool_partitions(job, entries)
            count = entries.count or 0
            saved = publish(job, store, version, partitions, node.space, node.fill, count, axes, remembered, kept)
    saved.origin = origin
    return saved
