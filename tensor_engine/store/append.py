"""Adding a batch to a stored tensor as a new layer, and merging layers so that they stay few."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine.errors import ConflictError, DuplicateError
from tensor_engine.labels import Axis
from tensor_engine.model import Block, Field, KeySpace, Schema, batches, duplicates_aggregator, locate
from tensor_engine.runtime import Job, Lifetime, Task
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.scan import Blocks, Scan, cut
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.blocks.writer import Target
from tensor_engine.store.layers import SETTLE, Against, Layered
from tensor_engine.store.manifest import Layer
from tensor_engine.store.snapshot import Snapshot
from tensor_engine.store.writing import Draft, Written, part_length, write_entries

_RECENT_IDS = 64  # commit ids that a manifest holds itself


class Batch(NamedTuple):
    """Sorted entries, with the space and the axes that the tensor has once they are added."""

    job: Job
    entries: Scan
    space: KeySpace
    axes: Sequence[Axis]


def _refuse_stored(space: KeySpace, stored: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        for found in filter(len, stored.find(task, block.keys)):
            raise DuplicateError(
                f"The cell {space.point(found.first)} is already stored. "
                'Leave it out, or say how to settle it, such as existing="sum" or "replace".'
            )
        yield block


def _add_stored(space: KeySpace, stored: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Exact totals with the stored values, or OverflowError."""
    dtype = stored.schema.columns[0].dtype
    adding = duplicates_aggregator("sum", space, dtype)
    for block in batches(blocks, task.batch(2 * stored.schema.entry_bytes + 96)):
        pairs = np.zeros((len(block), 2), dtype)
        pairs[:, 0] = block.values
        for found in stored.find(task, block.keys):
            pairs[locate(block.keys, found.keys)[0], 1] = found.values
        lifted = adding.lift(Block(block.keys.repeat(2, axis=0), pairs.reshape(-1)))
        yield adding.finish(Block(block.keys, *adding.combine(lifted, np.arange(0, len(lifted), 2))))


def _look_up(whole: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from whole.find(task, block.keys)


def _kept_layers(layers: Sequence[Layer], count: int) -> int:
    """How many layers stay as they are when `count` entries are added.

    Each must hold more than all above it together. So there are at most log2(entries) layers, and an entry is
    rewritten at most that many times.
    """
    kept = len(layers)
    for position in reversed(range(len(layers))):
        if layers[position].entries <= count:
            kept = position
        count += layers[position].entries
    return kept


def _is_apart(layers: Sequence[Layer], batch: BlockList, space: KeySpace) -> bool:
    first, last = list(space.point(batch.first)), list(space.point(batch.last))
    return all(layer.last < first or last < layer.first for layer in layers)


class _Append:
    def __init__(self, job: Job, base: Snapshot, space: KeySpace) -> None:
        self._job, self._base, self._space = job, base, space
        self._schema = Schema.of(space, Field(base.dtype))
        self._layers = base.manifest.layers

    def _stack(self, start: int = 0) -> list[tuple[str, Scan]]:
        return self._base.stack(self._layers[start:], self._space)

    def _partitions(self, scan: Scan) -> Iterator[Blocks]:
        return cut(surveyed(self._job, scan), part_length(self._job, scan.count))

    def _hold(self, scan: Scan) -> Written:
        return write_entries(self._job, self._partitions(scan), self._schema, Target(Lifetime.JOB), scan.count)

    def _against_stored(self, batch: Scan, transform: Callable[..., Iterator[Block]]) -> Written:
        stored = Layered(self._schema, self._stack())
        return self._hold(Against(batch, stored, partial(transform, self._space)))

    def run(self, draft: Draft, scan: Scan, existing: str) -> dict[str, Any]:
        """Write the new layer, and return what the manifest is to say of the entries."""
        old = self._base.manifest
        batch = self._against_stored(scan, _refuse_stored) if existing == "error" else self._hold(scan)
        if not (count := batch.entries.count):
            return {"entries": old.entries, "bounds": old.bounds, "layers": old.layers}
        all_new = existing == "error" or _is_apart(self._layers, batch.entries, self._space)
        bounds = None
        if old.bounds and batch.bounds:
            bounds = [min(old.bounds[0], batch.bounds[0]), max(old.bounds[1], batch.bounds[1])]
            if existing == "sum" and not all_new:
                bounds = [old.bounds[0] + batch.bounds[0], old.bounds[1] + batch.bounds[1]]
                if bounds[0] < np.iinfo(old.dtype).min or bounds[1] > np.iinfo(old.dtype).max:
                    batch, existing = self._against_stored(batch.entries, _add_stored), "replace"
                    assert batch.bounds
                    bounds = [min(old.bounds[0], batch.bounds[0]), max(old.bounds[1], batch.bounds[1])]

        kept = _kept_layers(self._layers, count)
        if all_new:  # no cell is settled, so take the way that lets layers merge without looking below them
            existing = self._layers[-1].existing if len(self._layers) > 1 else existing.replace("error", "sum")
        merged: Scan = Layered(self._schema, [*self._stack(kept), (existing, batch.entries)])
        if kept and any(layer.existing != existing for layer in self._layers[kept:]):
            whole = Layered(self._schema, [*self._stack(), (existing, batch.entries)])
            merged, existing = Against(merged, whole, _look_up), "replace"
        layers, written = draft.write_layer(
            self._partitions(merged), self._space, self._base.dtype, merged.count, existing
        )
        if not kept:
            return {"entries": written.entries.count, "bounds": written.bounds, "layers": layers}
        entries = old.entries + count if all_new and old.entries is not None else None
        return {"entries": entries, "bounds": bounds, "layers": self._layers[:kept] + layers}


def _already_in(base: Snapshot, commit_id: str | None) -> Snapshot | None:
    """The newest version, if it holds the commit."""
    if commit_id is None:
        return None
    newest = base.store.open()
    if commit_id not in base.store.commit_ids(newest):
        return None
    base.store.add_seal(newest)  # the first attempt may have ended just before that
    return Snapshot(base.store, newest)


def _commit_ids(draft: Draft, base: Snapshot, commit_id: str | None) -> dict[str, Any]:
    recent, older = base.manifest.commit_ids, base.manifest.older_commit_ids
    if commit_id is not None:
        if len(recent) >= _RECENT_IDS:
            recent, older = [], draft.write_commit_ids(base.store.commit_ids(base.manifest))
        recent = [*recent, commit_id]
    return {"commit_ids": recent, "older_commit_ids": older}


def append(
    base: Snapshot,
    existing: str,
    commit_id: str | None,
    sort_batch: Callable[[], AbstractContextManager[Batch]],
) -> Snapshot:
    """`sort_batch` opens a job with the batch's entries. It is not called if there is nothing to do."""
    if existing not in (*SETTLE, "error"):
        raise ValueError(f"existing must be one of {', '.join(SETTLE)}, error; got {existing!r}.")
    store, version = base.store, base.manifest.version + 1
    try:
        store.storage.check_atomic()
        if store.newest() >= version:
            raise store.conflict(version)
        store.check_kept(base.manifest)
        if done := _already_in(base, commit_id):
            return done
        with sort_batch() as (job, batch, space, axes), Draft(job, store, version, base.manifest.token) as draft:
            content = _Append(job, base, space).run(draft, batch, existing)
            content["axes"] = draft.write_axes(axes, base.axes)
            return draft.commit(space, base.fill, **content, **_commit_ids(draft, base, commit_id))
    except ConflictError:
        if done := _already_in(base, commit_id):
            return done
        raise
