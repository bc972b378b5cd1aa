"""Writes a version: its layer first, and its manifest last."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np

from tensor_engine.errors import ConflictError, CorruptionError
from tensor_engine.labels import Axis
from tensor_engine.model import Block, Field, KeySpace, Schema, leading
from tensor_engine.runtime import Job, Task, grouped
from tensor_engine.storage import Storage, checksum
from tensor_engine.store import manifest as documents
from tensor_engine.store.axes import write_axes
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.parts import Part
from tensor_engine.store.blocks.scan import Blocks
from tensor_engine.store.blocks.writer import Target, write_list
from tensor_engine.store.data import Materialized
from tensor_engine.store.history import Remembered
from tensor_engine.store.kept import KeptSave, note_commit
from tensor_engine.store.manifest import Layer, Manifest, Order, parts_file
from tensor_engine.store.orders import Orders, SortByAxes
from tensor_engine.store.snapshot import Snapshot, describe_parts
from tensor_engine.store.versions import Store

_PART_ENTRIES = 2**18, 14 * 2**20
_MAX_TASKS = 128  # Each part is seven files, so there are no more tasks until parts reach their greatest length.


def part_length(job: Job, count: int) -> int:
    """Return how many entries each task should write, when `job` writes `count` entries to a store."""
    tasks = min(4 * job.parallel, _MAX_TASKS)
    return min(max(count // tasks * 9 // 8, _PART_ENTRIES[0]), _PART_ENTRIES[1])


@dataclass(frozen=True)
class Written:
    entries: BlockList
    bounds: list[int] | None  # For integers, these bounds include all of the values and zero.


def _write(schema: Schema, target: Target, task: Task, partition: Blocks) -> Written:
    bounds = [0, 0] if schema.columns[0].dtype.kind in "iu" else None

    def measured() -> Iterator[Block]:
        for block in partition.read(task):
            if bounds and len(block):
                bounds[:] = min(bounds[0], int(block.values.min())), max(bounds[1], int(block.values.max()))
            yield block

    return Written(write_list(task, measured(), schema, target), bounds)


def write_entries(job: Job, partitions: Iterable[Blocks], schema: Schema, target: Target, total: int) -> Written:
    """Write sorted partitions of about `total` entries to `target` in parallel tasks, as one list of entries.

    Return the list together with bounds that include all of its values and zero. The bounds are None unless the values
    are integers.
    """
    partitions = grouped(partitions, part_length(job, total))
    parts: list[Part] = []
    bounds = [0, 0] if schema.columns[0].dtype.kind in "iu" else None
    write = partial(_write, schema, target)
    for result in job.map("write", write, partitions, total=total, weigh=lambda p: p.count):
        parts += result.entries.parts
        # The driver syncs while the tasks keep the cores busy.
        if isinstance(target.place, Storage) and not target.syncs:
            stored: Any = result.entries.parts
            target.place.sync([file for part in stored for file in part.files])
        if bounds and result.bounds:
            bounds = [min(bounds[0], result.bounds[0]), max(bounds[1], result.bounds[1])]
    return Written(BlockList(schema, parts), bounds)


class Draft:
    """A context manager that writes the files of a new version of a stored tensor, which `commit` then publishes.

    If an error occurs before the version could have been published, the files are removed. With `kept`, the records of
    a resumable save, the draft continues in the folder of an interrupted one, and leaves its files after an error if
    they can be reused. `sort` sorts entries into another axis order.
    """

    def __init__(
        self,
        job: Job,
        store: Store,
        version: int,
        parent: Manifest | None,
        sort: SortByAxes,
        kept: KeptSave | None = None,
    ) -> None:
        self._job, self._store, self._storage, self.version = job, store, store.storage, version
        self._parent, self._sort, self._kept = parent, sort, kept
        self._name = f"{version}-{int(time.time())}-{uuid.uuid4().hex}"
        if kept:
            self._name = kept.draft_name(version, self._name)
        self._folder = f"layers/{self._name}"
        self._files: dict[str, int] = {}  # This counts the files under each name in the folder.
        self._parts = documents.dump([])
        self._new_entries: BlockList | None = None
        self._unsynced: list[str] = []
        self._may_be_published = False

    def __enter__(self) -> Self:
        self._store.prepare()
        return self

    def _write_parts(self, partitions: Iterable[Blocks], space: KeySpace, dtype: np.dtype[Any], total: int) -> Written:
        target = Target(None, self._storage, f"{self._folder}/", syncs=not self._job.shares_memory)
        written = write_entries(self._job, partitions, Schema.of(space, Field(dtype)), target, total)
        parts: Any = written.entries.parts
        self._files |= {part.name.rpartition("/")[2]: len(part.layout.files) for part in parts}
        return written

    def _describe_layer(self, entries: Any, space: KeySpace, existing: str) -> tuple[Layer, bytes]:
        """Return the manifest's Layer for a written block list, and the JSON document that lists its parts.

        `existing` names the rule that combines its values with those of older layers.
        """
        parts = documents.dump(describe_parts(entries.parts))
        ends = list(space.point(entries.first)), list(space.point(entries.last))
        sizes = entries.count, max(part.block_length for part in entries.parts)
        return Layer(self._name, checksum(parts), *sizes, list(space.shape), existing, *ends), parts

    def write_layer(
        self, partitions: Iterable[Blocks], space: KeySpace, dtype: np.dtype[Any], total: int, existing: str
    ) -> tuple[list[Layer], Written]:
        """Write sorted partitions of about `total` entries as the version's new layer.

        Return a list of that layer, which is empty if there are no entries, and the written block list with its bounds.
        `existing` names the rule that combines the values with those of older layers.
        """
        written = self._write_parts(partitions, space, dtype, total)
        if not written.entries.count:
            return [], written
        self._new_entries = written.entries
        layer, self._parts = self._describe_layer(written.entries, space, existing)
        return [layer], written

    def _write_copy(self, layer: Layer, axes: Sequence[int], fill: np.generic, base: Snapshot | None) -> Layer:
        """Write a copy of `layer` that is sorted with its axes in the order `axes`, and return the copy's Layer.

        `layer` is either this draft's new layer or one of the previous version, `base`.
        """
        job, is_new = self._job, layer.name == self._name
        entries = self._new_entries if is_new else base and base.block_list(layer)
        assert entries
        data = Materialized(KeySpace(layer.shape), fill, entries, None, job.engine)
        data.nnz = data.max_entries = layer.entries
        if not is_new or (self._kept and self._kept.fingerprint):  # Only then can another attempt have this layer.
            data.origin = job.origin_of(layer.identity, is_new and self._kept and self._kept.fingerprint)
        space = KeySpace(layer.shape[axis] for axis in axes)
        with self._sort(job, data, axes) as partitions:
            written = self._write_parts(partitions, space, fill.dtype, layer.entries)
        copy, parts = self._describe_layer(written.entries, space, layer.existing)
        return replace(copy, parts=self._write_file(".json", parts)["name"].rpartition("/")[2])

    def write_orders(
        self, orders: Orders, layers: Sequence[Layer], fill: np.generic, base: Snapshot | None = None
    ) -> list[Order]:
        """Write a sorted copy of each list of entries in `layers` for each of `orders`, and return their descriptions.

        An order is given by the axes that come first in it. The copies that the previous version `base` has are reused.
        """
        copies = {
            (layer.identity, *leading(order.axes, len(layer.shape))): copy
            for order in (base.manifest.orders if base else ())
            for layer, copy in zip(base.manifest.layers if base else (), order.layers, strict=True)
        }

        def copy_of(layer: Layer, first: Sequence[int]) -> Layer:
            axes = leading(first, len(layer.shape))
            return copies.get((layer.identity, *axes)) or self._write_copy(layer, axes, fill, base)

        return [Order(list(first), [copy_of(layer, first) for layer in layers]) for first in orders]

    def write_commit_ids(self, ids: list[Any]) -> dict[str, Any]:
        name, data = f"{self._folder}/commit_ids.json", documents.dump(ids)
        self._storage.put(name, data)
        self._storage.sync([name])
        self._files["commit_ids.json"] = 1
        return {"name": name, "checksum": checksum(data)}

    def _write_file(self, suffix: str, data: bytes) -> dict[str, Any]:
        self._job.check_running()
        name = f"{self._folder}/{(file := uuid.uuid4().hex + suffix)}"
        self._storage.put(name, data)
        self._files[file] = 1
        self._unsynced.append(name)
        return {"name": name, "checksum": checksum(data)}

    def write_axes(self, axes: Sequence[Axis], base: Sequence[Axis] = ()) -> list[dict[str, Any]] | None:
        """Write the labels and annotations of `axes`, and return the description of the axes for the manifest.

        The files of `base`, the previous version's axes, are reused where possible.
        """
        return write_axes(axes, base, self._write_file, self._job.budget)

    def _is_whole(self) -> bool:
        """Return whether all the files that were written for this new version still exist.

        If the save was resumed, also delete the files in its folder that were left by an interruption and are not used.
        """
        files = {file: file.split("/")[2] for file in self._storage.walk(self._folder)}
        found = Counter(files.values())
        if self._kept and (unused := found.keys() - {*self._files, parts_file(self._name).split("/")[2]}):
            self._storage.delete_all(file for file, name in files.items() if name in unused)
            self._storage.prune(self._folder)
        return all(found[name] >= count for name, count in self._files.items())

    def _removed_error(self) -> ConflictError:
        return ConflictError(
            f"Files written to {self._store} were removed before they were committed, and nothing was changed. "
            "Try again, and give vacuum an older_than that is longer than any write."
        )

    def commit(self, space: KeySpace, fill: np.generic, **content: Any) -> Snapshot:
        if self._unsynced:
            self._storage.sync(self._unsynced)
        # Vacuum takes the name of the list of parts before it removes a draft, and gives it up afterwards.
        # So files that are all there once this writer has the name will stay.
        if self._files and not (self._storage.create(parts_file(self._name), self._parts) and self._is_whole()):
            raise self._removed_error()
        self._job.check_running()
        token, parent = uuid.uuid4().hex, self._parent
        identity = self.version, token, parent.token if parent else None, time.time()
        content["store_id"] = parent.store_id if parent else token
        manifest = Manifest(*identity, list(space.shape), fill.dtype.name, fill.tobytes().hex(), **content)
        if self._kept:
            self._kept.announce(manifest)
        note_commit(self._job.engine, self._store, manifest)
        self._may_be_published = True
        try:
            self._store.commit(manifest)
        except ConflictError:
            self._may_be_published = False
            raise
        return Snapshot(self._store, manifest)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # The sort for an order reads the new layer, and takes a file that vacuum has removed for a damaged one.
        is_missing = isinstance(error, CorruptionError) and self._name in str(error) and "is missing" in str(error)
        is_gone = is_missing or isinstance(error, FileNotFoundError)
        if self._kept and self._kept.fingerprint and not (is_gone or isinstance(error, ConflictError)):
            return
        if error is not None and not self._may_be_published:
            self._job.stop()
            with suppress(OSError):  # Vacuum will remove any files that stay.
                self._storage.delete_all(self._storage.walk(self._folder))
                self._storage.prune(self._folder)
            if is_gone and self._name in str(error):
                raise self._removed_error() from error


def publish(
    draft: Draft,
    layers: list[Layer],
    written: Written,
    space: KeySpace,
    fill: np.generic,
    axes: Sequence[Axis],
    orders: Orders,
    remembered: Remembered,
) -> Snapshot:
    """Commit `draft` as a version whose only entries are those just `written` to it, and return that version.

    `layers` describes those entries. Their copies in the extra sort `orders`, and the labels of `axes`, are written
    first. `remembered` has the rule for duplicates and the commit ids to record.
    """
    content = {"entries": written.entries.count, "bounds": written.bounds, "layers": layers}
    copies = draft.write_orders(orders, layers, fill)
    return draft.commit(space, fill, **content, **remembered._asdict(), orders=copies, axes=draft.write_axes(axes))


def relabel(draft: Draft, base: Snapshot, axes: Sequence[Axis], orders: Orders) -> Snapshot:
    """Commit a version with the entries of `base` and with other `axes`. The entries are not written again."""
    old = base.manifest
    content = {"entries": old.entries, "bounds": old.bounds, "layers": old.layers}
    copies, described = draft.write_orders(orders, old.layers, base.fill, base), draft.write_axes(axes, base.axes)
    return draft.commit(base.space, base.fill, **content, **Remembered.of(old)._asdict(), orders=copies, axes=described)
