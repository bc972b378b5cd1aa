"""Saving the entries of a node as a version of a store, unless an earlier run of a resuming engine did that."""

from collections.abc import Sequence
from contextlib import nullcontext

from tensor_engine.execute.executor import Executor
from tensor_engine.execute.sinks import origin_of_nodes
from tensor_engine.execute.spool import spool_partitions
from tensor_engine.labels import Axis
from tensor_engine.plan import Node, Read, SinkKind, make_plan, plan_origin, walk
from tensor_engine.runtime import Engine, Fingerprints, Job
from tensor_engine.store import (
    History,
    Remembered,
    Snapshot,
    Store,
    is_from_unfinished_run,
    kept_save,
    labels_fingerprint,
    publish,
    relabel,
    remembered_by_save,
    rewritten_before,
)


def next_version(engine: Engine, store: Store, overwrite: bool) -> int:
    """Return the version that a save would make. Raises if a tensor is in the way that no earlier attempt wrote."""
    return store.next_version(overwrite or is_from_unfinished_run(engine, store))


def save_version(
    job: Job, node: Node, store: Store, version: int, axes: Sequence[Axis], history: History, overwrite: bool
) -> Snapshot:
    """Save a node with its axes. If only the axes differ from the newest version, no entries are written."""
    if job.journal and overwrite and (done := _rewritten_before(job, node, store, version, axes)):
        return done
    remembered = remembered_by_save(job.engine, store, version, history)
    if isinstance(node, Read) and isinstance(base := node.data, Snapshot) and axes:
        is_relabelled = [axis.token for axis in axes] != [axis.token for axis in base.axes]
        if is_relabelled and (newest := store.intact(version - 1)) and newest.token == base.token:
            return relabel(job, store, base, axes)
    return _write_version(job, node, store, version, axes, remembered, overwrite)


def _rewritten_before(job: Job, node: Node, store: Store, version: int, axes: Sequence[Axis]) -> Snapshot | None:
    """Return the version that an earlier attempt made by doing the same to whatever the store held then."""
    newest, fingerprints = store.intact(version - 1), Fingerprints()
    stored = (each.data for each in walk([node]) if isinstance(each, Read) and isinstance(each.data, Snapshot))
    own = [data for data in stored if newest and data.manifest.store_id == newest.store_id]
    for data in own:
        fingerprints.assume(data, "the store that is replaced")
    found = own and plan_origin(fingerprints, [node], labels_fingerprint(axes)).fingerprint
    return rewritten_before(job.engine, store, version, found) if found else None


def _write_version(
    job: Job, node: Node, store: Store, version: int, axes: Sequence[Axis], remembered: Remembered, overwrite: bool
) -> Snapshot:
    job.scheduler.require_shared(store.prepare, "store")
    plan, origin = (
        make_plan([node], SinkKind.ORDERED, job.scheduler),
        origin_of_nodes(job, [node], remembered.duplicates),
    )
    with kept_save(job, store, origin.fingerprint, axes) if job.journal else nullcontext() as kept:
        if kept and (saved := kept.finished(must_be_newest=overwrite)):
            return saved
        if kept and not overwrite:
            kept.check_replaceable(version)
        records = kept.records if kept else None
        (entries,) = Executor(job, plan).run(records)
        with job.keeping(origin, records):
            partitions, count = spool_partitions(job, entries), entries.count or 0
            saved = publish(job, store, version, partitions, node.space, node.fill, count, axes, remembered, kept)
    saved.origin = origin
    return saved
