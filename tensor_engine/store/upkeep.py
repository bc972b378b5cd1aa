"""Verifies a store, and removes the files that no version needs."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensor_engine.errors import ConflictError
from tensor_engine.runtime import Job, Task
from tensor_engine.storage import PENDING_PREFIX, Storage
from tensor_engine.store import manifest as documents
from tensor_engine.store.axes import stored_tables
from tensor_engine.store.manifest import manifest_file, parts_file, seal_file
from tensor_engine.store.orders import OrderCheck
from tensor_engine.store.snapshot import Snapshot
from tensor_engine.store.versions import MARKER_FILE, MARKERS, Store, seal

_PENDING = re.escape(PENDING_PREFIX) + "[0-9a-f]{32}"
_PART_FILE = r"[0-9a-f]{32}/(zarr\.json|(keys|values|index)/(zarr\.json|c(\.0){1,2}))"
_OTHER_FILE = r"(parts|commit_ids)\.json|[0-9a-f]{32}\.(arrow|json)"
_LAYER_FILE = re.compile(rf"layers/(\d+-\d+-[0-9a-f]{{32}})/({_PART_FILE}|{_OTHER_FILE}|{_PENDING})")
_ABANDONED = documents.dump("abandoned")
_COMMIT_SECONDS = 3600  # No writer takes this long from writing its list of parts to writing its manifest.


def _verify_part(task: Task, part: Any) -> None:
    with suppress(ConflictError):  # The version may have been vacuumed in the meantime.
        part.verify()


def _expect(storage: Storage, name: str, *contents: bytes) -> None:
    if storage.read(name, 0, max(map(len, contents)) + 1) not in contents:
        raise documents.damage(storage, name, "damaged")


def verify(job: Job, store: Store) -> None:
    """Check every file of every version in a store, and raise CorruptionError if one is missing or damaged.

    Also check that the copies which are sorted in other axis orders hold the same entries as their originals.
    """
    newest = Snapshot(store, store.open())
    newest.check_readable(job)
    try:
        _expect(store.storage, MARKER_FILE, *MARKERS.values())
    except FileNotFoundError:
        raise documents.damage(store.storage, MARKER_FILE, "missing") from None
    seen: set[str] = set()
    with_orders: list[int] = []

    def parts() -> Iterator[Any]:
        for version in range(newest.manifest.version, store.versions()[0] - 1, -1):
            with suppress(ConflictError):
                snapshot = Snapshot(store, store.load(version))
                with suppress(FileNotFoundError):  # A writer may end between its manifest and its seal.
                    _expect(store.storage, seal_file(version), seal(snapshot.manifest))
                if (older := snapshot.manifest.older_commit_ids) and older["name"] not in seen:
                    seen.add(older["name"])
                    store.commit_ids(snapshot.manifest)
                for table in stored_tables(snapshot.axes):
                    for file in table.files:
                        if file["name"] not in seen:
                            seen.add(file["name"])
                            table.fetch(file)
                with_orders.extend([version] if snapshot.manifest.orders else [])
                for layer in snapshot.manifest.all_layers:
                    if layer.identity not in seen:
                        seen.add(layer.identity)
                        found: Any = snapshot.block_list(layer).parts
                        yield from (part for part in found if part.name not in seen)
                        seen.update(part.name for part in found)

    for _ in job.map("verify", _verify_part, parts(), weigh=lambda part: part.count):
        pass
    orders = OrderCheck(job)
    for version in with_orders:
        with suppress(ConflictError):
            snapshot = Snapshot(store, store.load(version))
            for order in snapshot.manifest.orders:
                orders.check(snapshot, order)


def _time_written(storage: Storage, name: str, otherwise: float) -> float:
    """Return the time at which a file was last written, or `otherwise` if that is unknown."""
    try:
        return storage.modified(name) or otherwise
    except FileNotFoundError:
        return otherwise


def _in_use(snapshot: Snapshot, layers: set[str]) -> Iterator[str]:
    """Yield the names of the files and part folders that a version uses.

    Layers that are in the set `layers` are skipped, and the version's other layers are added to it.
    """
    if older := snapshot.manifest.older_commit_ids:
        yield older["name"]
    for table in stored_tables(snapshot.axes):
        yield from (file["name"] for file in (table.entry, *table.files))
    for layer in snapshot.manifest.all_layers:
        if layer.identity not in layers:
            layers.add(layer.identity)
            yield layer.file
            parts: Any = snapshot.block_list(layer).parts
            yield from (part.name for part in parts)


def _may_remove_draft(storage: Storage, name: str, started: float, now: float) -> bool:
    """Return whether the files of the uncommitted version in the folder `name` may be removed, and block its commit.

    A writer has to create the folder's `parts.json` before it commits, so this creates that file first. If the writer
    has already done so, the result is True only if that was over an hour before `now`. `started` stands in for the
    file's time if that is unknown.
    """
    claim = parts_file(name)
    try:
        if storage.create(claim, _ABANDONED):
            return True
        return storage.read(claim) == _ABANDONED or _time_written(storage, claim, started) < now - _COMMIT_SECONDS
    except FileNotFoundError:  # Its writer, or another vacuum, is removing it.
        return False


@dataclass
class Freed:
    """Counts the versions and the data files that a vacuum has removed, and the bytes of those files."""

    versions: int = 0
    files: int = 0
    nbytes: int = 0


def _size(storage: Storage, file: str) -> int:
    try:
        return storage.size(file) or 0
    except FileNotFoundError:  # Its writer, or another vacuum, is removing it.
        return 0


def _remove_versions(store: Store, cutoff: float, freed: Freed) -> tuple[int, set[str]]:
    """Remove the versions that were replaced before `cutoff`.

    Return the number of the newest version, and the names of the files and folders that the kept versions use.
    """
    versions = store.versions()
    newest = max(versions, default=0)
    # Nothing is removed until all that must stay has been read.
    used: set[str] = set()
    layers: set[str] = set()
    while versions:
        manifest = store.load(versions.pop())
        used.update(_in_use(Snapshot(store, manifest), layers))
        if manifest.version == newest:
            store.add_seal(manifest)  # Its writer may have ended before sealing it.
        if min(manifest.time, _time_written(store.storage, manifest_file(manifest.version), manifest.time)) <= cutoff:
            break
    for version in versions:  # The oldest go first, so that the kept ones stay consecutive.
        store.remove(version)
        freed.versions += 1
    if versions:  # A power cut must not bring back a manifest whose layers are gone.
        with suppress(FileNotFoundError):
            store.storage.sync([manifest_file(newest)])
    return newest, used


def vacuum(store: Store, seconds: float, *, measures: bool = False) -> Freed:
    """Remove the versions that were replaced more than `seconds` ago, and unused files that are as old.

    Return the counts of what was removed. Bytes are counted only with `measures`, as that takes a request for each file
    in an object store.
    """
    storage, now, freed = store.storage, time.time(), Freed()
    cutoff = now - seconds
    store.require_ours()
    storage.prepare()
    while True:
        with suppress(ConflictError):  # Another vacuum may remove a version that this one would have kept.
            newest, used = _remove_versions(store, cutoff, freed)
            break

    unused = defaultdict(list)
    for file in storage.walk("layers"):
        if (match := _LAYER_FILE.fullmatch(file)) and "/".join(file.split("/")[:3]) not in used:
            unused[match[1]].append(file)
    for name, files in unused.items():
        version, started = map(int, name.split("-")[:2])
        if any(_time_written(storage, file, started) > cutoff for file in files):
            continue
        nbytes = sum(_size(storage, file) for file in files) if measures else 0
        if version <= newest:
            storage.delete_all(files)
        elif _may_remove_draft(storage, name, started, now):
            storage.delete_all(file for file in files if file != parts_file(name))
            storage.delete(parts_file(name))
        else:
            continue
        freed.files, freed.nbytes = freed.files + len(files), freed.nbytes + nbytes
        storage.prune(f"layers/{name}")
    for folder in ("", "versions/"):
        for name in filter(re.compile(_PENDING).fullmatch, storage.children(folder)):
            if _time_written(storage, folder + name, 0) <= cutoff:
                storage.delete(folder + name)
                freed.files += 1
    return freed
