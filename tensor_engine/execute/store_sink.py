"""Saving the entries of a node as a version of a store, unless an earlier run of a resuming engine did that.

The sorts for a store's further orders are plans too, so updates are committed from here.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from tensor_engine.execute.executor import Executor
from tensor_engine.execute.sinks import origin_of_nodes
from tensor_engine.execute.spool import spool_partitions
from tensor_engine.labels import Axis, unnamed
from tensor_engine.plan import Node, Read, SinkKind, make_plan, plan_origin, transpose, walk
from tensor_engine.runtime import Engine, Fingerprints, Job, Records
from tensor_engine.store import (
    Blocks,
    Draft,
    History,
    Orders,
    Remembered,
    Snapshot,
    Store,
    TensorData,
    Update,
    commit,
    inherited_orders,
    is_from_unfinished_run,
    kept_save,
    labels_fingerprint,
    orders_of,
    publish,
    relabel,
    remembered_by_save,
    rewritten_before,
)


def next_version(engine: Engine, store: Store, overwrite: bool) -> int:
    """Return the version number that saving a tensor to `store` would create.

    Raise ExistsError if the store already holds a tensor, unless `overwrite` is set or an interrupted attempt of this
    same program wrote it. Also raise if the place holds something other than a store.
    """
    return store.next_version(overwrite or is_from_unfinished_run(engine, store))


@contextmanager
def _sorted_by(
    job: Job, data: TensorData, axes: Sequence[int], records: Records | None = None
) -> Iterator[Iterable[Blocks]]:
    """Sort a tensor with its axes in the order `axes`, and yield its partitions to a ``with`` statement.

    The sort's memory and scratch space are freed afterwards. `records` keeps finished tasks for a resumed program.
    """
    executor = Executor(job, make_plan([transpose(Read(data), axes)], SinkKind.ORDERED, job.scheduler))
    yield spool_partitions(job, executor.run(records)[0])
    executor.close()


def commit_update(engine: Engine, base: Snapshot, update: Update, commit_id: str | None) -> Snapshot:
    """Commit an update to a store as the version after `base`, and return the new version.

    The store's copies of the tensor that are sorted by other axes are updated too.
    """
    return commit(engine, base, update, commit_id, _sorted_by)


def _default_orders(node: Node, store: Store, version: int, axes: Sequence[Axis], history: History) -> Orders:
    """Return the axis orders in which a save should keep extra sorted copies of a tensor, if the caller names none.

    A copy of a stored tensor keeps that tensor's orders. A result that is saved over the store it was computed from
    inherits the store's. Anything else has none.
    """
    if isinstance(node, Read) and isinstance(node.data, Snapshot):
        return orders_of(node.data.manifest)
    newest = store.intact(version - 1) if history.sources else None
    if newest and any(source.store_id == newest.store_id for source in history.sources):
        return inherited_orders(Snapshot(store, newest), axes or unnamed(node.ndim))
    return []


def save_version(
    job: Job,
    node: Node,
    store: Store,
    version: int,
    axes: Sequence[Axis],
    orders: Orders | None,
    history: History,
    overwrite: bool,
) -> Snapshot:
    """Compute a node, save it as this `version` of a store, and return the saved version.

    `orders` are the further axis orders to store it in, or None for the default. If only the labelled `axes` differ
    from the newest version, the stored entries are not written again.
    """
    if job.journal and overwrite and (done := _rewritten_before(job, node, store, version, axes, orders)):
        return done
    remembered = remembered_by_save(job.engine, store, version, history)
    orders = _default_orders(node, store, version, axes, history) if orders is None else orders
    if isinstance(node, Read) and isinstance(base := node.data, Snapshot) and axes:
        is_relabelled = [axis.token for axis in axes] != [axis.token for axis in base.axes]
        if is_relabelled and (newest := store.intact(version - 1)) and newest.token == base.token:
            with Draft(job, store, version, newest, _sorted_by) as draft:
                return relabel(draft, base, axes, orders)
    return _write_version(job, node, store, version, axes, orders, remembered, overwrite)


def _rewritten_before(
    job: Job, node: Node, store: Store, version: int, axes: Sequence[Axis], orders: Orders | None
) -> Snapshot | None:
    """Return the version that an interrupted attempt of this program already saved for `node`, or None.

    This applies only if `node` reads the very store that it is saved over, and keeps a resumed program from applying
    the change twice. For any other node the result is None.
    """
    newest, fingerprints = store.intact(version - 1), Fingerprints()
    stored = (each.data for each in walk([node]) if isinstance(each, Read) and isinstance(each.data, Snapshot))
    own = [data for data in stored if newest and data.manifest.store_id == newest.store_id]
    for data in own:
        fingerprints.assume(data, "the store that is replaced")
    found = own and plan_origin(fingerprints, [node], labels_fingerprint(axes), orders).fingerprint
    return rewritten_before(job.engine, store, version, found) if found else None


def _write_version(
    job: Job,
    node: Node,
    store: Store,
    version: int,
    axes: Sequence[Axis],
    orders: Orders,
    remembered: Remembered,
    overwrite: bool,
) -> Snapshot:
    job.scheduler.require_shared(store.prepare, "store")
    plan, origin = (
        make_plan([node], SinkKind.ORDERED, job.scheduler),
        origin_of_nodes(job, [node], remembered.duplicates),
    )
    with kept_save(job, store, origin.fingerprint, axes, orders) if job.journal else nullcontext() as kept:
        if kept and (saved := kept.finished(must_be_newest=overwrite)):
            return saved
        if kept and not overwrite:
            kept.check_replaceable(version)
        records = kept.records if kept else None
        (entries,) = (executor := Executor(job, plan)).run(records)
        draft = Draft(job, store, version, store.intact(version - 1), partial(_sorted_by, records=records), kept)
        with job.keeping(origin, records), draft:
            partitions, count = spool_partitions(job, entries), entries.count or 0
            layers, written = draft.write_layer(partitions, node.space, node.dtype, count, "replace")
            del entries, partitions
            executor.close()  # This leaves its memory and scratch space to the sorts of the orders.
            saved = publish(draft, layers, written, node.space, node.fill, axes, orders, remembered)
    saved.origin = origin
    return saved
