"""Planning a node, running the plan, and taking its entries."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensor_engine.execute.executor import Executor
from tensor_engine.execute.flow import Flow, blocks_in_driver, result_partitions
from tensor_engine.model import Block
from tensor_engine.plan import Node, Read, SinkKind, is_brief, make_plan, plan_origin, select
from tensor_engine.runtime import NO_ORIGIN, Engine, Job, MinMemory, Origin, Partition
from tensor_engine.store import (
    LONGEST_SCAN,
    Materialized,
    Scan,
    Snapshot,
    count_entries,
    deliver,
)

_RESULT = "result"


def open_entries_of(job: Job, node: Node, sink: SinkKind, need: MinMemory | None = None) -> Scan | Flow:
    """Plan a node, run the sorts and other stages that it needs, and return its entries, ready to be read.

    They can be read until the job ends. `sink` says whether they must be in order. `need` is the memory that each task
    which reads them needs.
    """
    return Executor(job, make_plan([node], sink, job.scheduler, need)).run()[0]


def node_blocks(job: Job, node: Node, sink: SinkKind, *, paced: bool = False) -> Iterator[Block]:
    """Compute a node, and return its entries as blocks in the calling process. `sink` says if they must be in order.

    With `paced`, a task starts only when an earlier result is taken.
    """
    entries = open_entries_of(job, node, sink)
    return deliver(job, "read", result_partitions(job, entries, node.schema), node.schema, entries.count, paced=paced)


def scalar(node: Node, engine: Engine) -> Any:
    """Compute a tensor expression that has a single cell, and return that cell's value."""
    with Job(engine) as job:
        entries = open_entries_of(job, node, SinkKind.UNORDERED)
        found = list(blocks_in_driver(job, "read", entries, result_partitions(job, entries, node.schema), node.schema))
    return found[0].values[0] if found else node.fill


def cell(node: Node, point: Sequence[int], engine: Engine) -> Any:
    """Return the value of the tensor expression `node` at the coordinates `point`, which may be its fill value.

    If the node only reads existing entries, the value is usually looked up without planning a computation.
    """
    if not isinstance(node, Read) or (node.data.read_cost > 1 and node.data.transposes):
        return scalar(select(node, [range(index, index + 1) for index in point]), engine)
    engine._check_open()
    if (value := node.data.value_at(key := node.space.offset(point))) is not None:
        return value
    with Job(engine, node.data.need) as job:
        entries = node.data.scan(job).narrow(key, key + 1)
        found = list(blocks_in_driver(job, "read", entries, [Partition(entries.read, 1)], node.schema))
    return found[0].values[0] if found else node.fill


def count_of(node: Node, engine: Engine) -> int:
    with Job(engine) as job:
        if isinstance(node, Read) and isinstance(node.data, Snapshot):
            job.require(node.data.need)
            return node.data.count(job)
        return count_entries(job, Flow.of(open_entries_of(job, node, SinkKind.UNORDERED)).cut(job, LONGEST_SCAN))


def origin_of_nodes(job: Job, nodes: Sequence[Node], *more: Any) -> Origin:
    """Return the fingerprint by which a resumed program recognises the work of computing `nodes`, as an `Origin`.

    `more` has any other values that the work depends on. If the engine does not resume, the result is `NO_ORIGIN`.
    """
    return plan_origin(job.fingerprints, nodes, *more) if job.journal else NO_ORIGIN


def materialize(job: Job, nodes: Sequence[Node]) -> list[Materialized]:
    """Compute several tensor expressions in one plan, and return the stored entries of each.

    They are kept in memory or scratch space that outlives the job.
    """
    plan, origin = make_plan(nodes, SinkKind.KEPT, job.scheduler), origin_of_nodes(job, nodes)
    with job.keeping(origin if origin.fingerprint and not is_brief(plan) else NO_ORIGIN) as work:
        if work:
            lists = job.recall(_RESULT, lambda: [entries for entries, _ in Executor(job, plan).run(work.records)])
            work.finish([_RESULT, *(part.name for entries in lists for part in entries.parts)])
            results = [(entries, work.scratch) for entries in lists]
        else:
            results = Executor(job, plan).run()
            job.check_running()
            for scratch in {scratch for _, scratch in results}:
                job.hand_over(scratch)
    tensors = []
    for number, (node, (entries, scratch)) in enumerate(zip(nodes, results, strict=True)):
        tensors.append(tensor := Materialized(node.space, node.fill, entries, scratch, job.engine))
        tensor.origin = job.origin_of(origin, number)
        tensor.history = node.history
    return tensors


def materialize_rows(job: Job, node: Node) -> Any:
    """Run an `EncodeLabels` node, which replaces a table's labels by integer codes, and return the `CodedRows`.

    Their scratch space outlives the job.
    """
    rows: Any = open_entries_of(job, node, SinkKind.UNORDERED)
    rows.origin = origin_of_nodes(job, [node])
    job.hand_over(rows.area)
    return rows
