"""The records that let an interrupted run resume writing to a store: its draft, and the versions that it committed."""

import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from tensor_engine.errors import ConflictError, CorruptionError
from tensor_engine.labels import Axis
from tensor_engine.runtime import Engine, Fingerprints, Job, Records, Work, digest
from tensor_engine.storage import NoListingError
from tensor_engine.store.axes import write_axes
from tensor_engine.store.manifest import Manifest, parts_file
from tensor_engine.store.orders import Orders
from tensor_engine.store.snapshot import Snapshot
from tensor_engine.store.versions import Store

_VERSIONS, _COMMITS, _RUN = "versions", "commits", "run"
_records_lock = threading.Lock()
_LABEL_MEMORY = 2**24  # This decides how labels are cut into files, so it must not depend on the budget.


def labels_fingerprint(axes: Sequence[Axis]) -> str:
    """Return a fingerprint of the files that a store would write for the labels and annotations of `axes`."""
    fingerprints = Fingerprints()
    return digest(write_axes(axes, (), lambda _, data: {"name": fingerprints(data), "checksum": 0}, _LABEL_MEMORY))


def _committed_versions(work: Work, store: Store) -> Iterator[tuple[str | None, Manifest]]:
    """Yield the versions of `store` that the resume records in `work` list as saved and that are still readable.

    Each comes as the fingerprint of the saved tensor, or None, and the manifest. The newest comes first.
    """
    for fingerprint, version, token in reversed(work.records.load(_VERSIONS, [])):
        with suppress(CorruptionError, ConflictError):
            if (manifest := store.load(version)).token == token:
                yield fingerprint, manifest


def is_from_unfinished_run(engine: Engine, store: Store) -> bool:
    """Return whether `store` has a version that was saved by an earlier, interrupted execution of this program.

    The result is False if `engine` does not resume work, or if this execution has already saved to the store.
    """
    if not engine._journal or not store.newest():
        return False
    with engine._journal.output(str(store)) as work:
        return not work.is_repeated and any(_committed_versions(work, store))


@contextmanager
def _run_records(engine: Engine, store: Store) -> Iterator[Records]:
    """Lock and open the records in which a resumable program notes its commits to `store`, across its restarts."""
    assert engine._journal
    with _records_lock, engine._journal.output(f"commits to {store}") as work:
        yield work.records


def note_commit(engine: Engine, store: Store, manifest: Manifest) -> None:
    """Record that the version `manifest` is about to be committed, so that a restarted program knows it as its own.

    Do nothing if `engine` does not resume work.
    """
    if engine._journal:
        with _run_records(engine, store) as records:
            note = manifest.version, manifest.token, engine._journal.attempt
            records.save(_COMMITS, [*records.load(_COMMITS, []), note])


def earlier_attempts_wrote(engine: Engine, store: Store, versions: Iterable[int]) -> bool:
    """Return whether earlier, interrupted executions of this program committed all of these `versions` of `store`.

    A version that can still be read is recognised by its unique token, and any other by its number. The result is False
    if `engine` does not resume work.
    """
    if not engine._journal:
        return False
    with _run_records(engine, store) as records:
        notes = [note for note in records.load(_COMMITS, []) if note[2] != engine._journal.attempt]
    numbers, tokens = {note[0] for note in notes}, {note[1] for note in notes}
    return all((kept.token in tokens) if (kept := store.intact(each)) else each in numbers for each in versions)


def repeatable_commit_id(engine: Engine, store: Store, checksum: str) -> str:
    """Return a commit id for the update with this `checksum` that stays the same when the program is restarted.

    A resumed program thus does not apply the update twice. Equal updates within one execution get different ids.
    """
    assert engine._journal
    with _run_records(engine, store) as records:
        if (run := records.load(_RUN)) is None:
            records.save(_RUN, run := uuid.uuid4().hex)
    return f"resume-{engine._journal.numbered(digest([run, checksum]))}"


def rewritten_before(engine: Engine, store: Store, version: int, fingerprint: str) -> Snapshot | None:
    """Return the version that this program saved before a restart, for a computation that overwrites its own input.

    `fingerprint` identifies the computation, which reads `store` and is to be saved there as `version`. Repeating it
    would apply it to its own result. If it was not saved before, or another writer has committed since, record
    `version` for it and return None.
    """
    assert engine._journal
    name = engine._journal.numbered(fingerprint)
    with _run_records(engine, store) as records:
        earlier = records.load(name, version)
    if earlier < version and earlier_attempts_wrote(engine, store, range(earlier, version)):
        return Snapshot(store, store.intact(earlier) or store.open())
    with _run_records(engine, store) as records:
        records.save(name, version)
    return None


class KeptSave:
    """Keeps the records that let an interrupted save of a tensor to a store continue when the program is run again.

    `fingerprint` is a hash that identifies the computation of the tensor's entries, or None if there is none.
    """

    def __init__(
        self, job: Job, work: Work, store: Store, fingerprint: str | None, axes: Sequence[Axis], orders: Orders
    ) -> None:
        self._job, self._work, self._store, self.fingerprint = job, work, store, fingerprint
        self.records = replace(work.records, store=store.storage)
        self._tensor_fingerprint = fingerprint and digest([fingerprint, labels_fingerprint(axes), orders])

    def finished(self, must_be_newest: bool) -> Snapshot | None:
        """Return the version in which an earlier run saved the same tensor, if it is intact, and else None."""
        for fingerprint, manifest in _committed_versions(self._work, self._store):
            if not fingerprint or fingerprint != self._tensor_fingerprint or self._work.is_repeated:
                continue
            if must_be_newest and manifest.version != self._store.newest():
                continue
            with suppress(CorruptionError, ConflictError):
                saved = Snapshot(self._store, manifest)
                if self._job.are_intact(
                    [part for each in manifest.all_layers for part in saved.block_list(each).parts]
                ):
                    self._store.add_seal(manifest)  # That run may have ended just before it.
                    return saved
        return None

    def check_replaceable(self, version: int) -> None:
        """Raise ExistsError if saving as `version` would replace data that no earlier attempt of this program wrote.

        What those attempts wrote may be replaced without overwrite=True.
        """
        first = min((manifest.version for _, manifest in _committed_versions(self._work, self._store)), default=version)
        if not earlier_attempts_wrote(self._job.engine, self._store, range(first, version)):
            self._store.next_version(overwrite=False)  # This raises an error that says what to do.

    def draft_name(self, version: int, new: str) -> str:
        """Return the name of an earlier attempt's draft of `version`, or else record and return the name `new`.

        An earlier draft is not reused once its commit, or its removal by vacuum, has begun.
        """
        storage, name = self._store.storage, self.records.load(f"draft-{version}")
        if name and self._store.newest() < version:
            try:
                storage.read(parts_file(name), 0, 1)
            except (FileNotFoundError, NoListingError):
                return name
        self.records.save(f"draft-{version}", new)
        return new

    def announce(self, manifest: Manifest) -> None:
        """Record that this save is about to commit `manifest`, so that a resumed run recognises the version as its own.

        Call this before the commit, so that no version ever exists without its record.
        """
        self.records.save(
            _VERSIONS, [*self.records.load(_VERSIONS, []), (self._tensor_fingerprint, manifest.version, manifest.token)]
        )


@contextmanager
def kept_save(
    job: Job, store: Store, fingerprint: str | None, axes: Sequence[Axis], orders: Orders
) -> Iterator[KeptSave]:
    """Give a context with a `KeptSave`, whose records let an interrupted save of a tensor to `store` be resumed.

    If the context ends without an error, the records are removed, except for the list of the versions that were saved.
    """
    assert job.journal
    # The records of commits are taken over even if this save is skipped, or else they would outlast a clean finish.
    with _run_records(job.engine, store):
        pass
    with job.journal.output(str(store)) as work:
        yield KeptSave(job, work, store, fingerprint, axes, orders)
        work.finish([_VERSIONS])
