"""Commits an update to a stored tensor exactly once, even if it is retried or other writers come first."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from tensor_engine.errors import ConflictError, CorruptionError
from tensor_engine.runtime import Engine, Job
from tensor_engine.store.changes import Change, write_change
from tensor_engine.store.history import History, Remembered
from tensor_engine.store.kept import earlier_attempts_wrote, repeatable_commit_id
from tensor_engine.store.manifest import Manifest
from tensor_engine.store.orders import SortByAxes
from tensor_engine.store.snapshot import Snapshot
from tensor_engine.store.versions import Store
from tensor_engine.store.writing import Draft

_RECENT_IDS = 64  # A manifest holds up to this many commit ids itself, and older ones are in a separate file.


class Update(ABC):
    """An append, a replacement, a deletion or a change of orders, which can be worked out for any version."""

    #: The kind is "append", "replace", "delete" or "order".
    kind: str
    #: If this is an append that commutes with others of its kind, this is its rule for cells that are already stored.
    commutes_by: str | None = None
    _known_checksum: str | None = None

    @property
    def checksum(self) -> str:
        # In Python 3.11, a cached_property has one lock for all instances, so other threads' updates would wait.
        if self._known_checksum is None:
            self._known_checksum = self._checksum()
        return self._known_checksum

    @abstractmethod
    def _checksum(self) -> str:
        """Return a checksum of the update's own input, such as the entries to append, by which a repeat is recognised.

        It must not depend on the stored version that the update is applied to.
        """

    def prepare(self) -> None:  # noqa: B027
        """Read and keep any input that can be read only once, such as a generator. By default, do nothing.

        This is called before each attempt to commit the update, so later calls must not repeat the work.
        """

    @abstractmethod
    def change(self, job: Job, base: Snapshot) -> Change:
        """Return the Change that turns the version `base` into the updated one.

        The entries that it adds can be read until `job` ends.
        """

    def means_the_same(self, old: Manifest, new: Manifest, has_moved: bool) -> bool:
        """Return whether this update's coordinates name the same cells in the version `new` as in `old`.

        Other writers have appended in between. `has_moved` says whether that shifted the positions of stored entries.
        """
        return True


def _done_before(store: Store, newest: Manifest, update: Update, commit_id: str | None) -> int | None:
    """Return the number of the version that already committed this update under `commit_id`, or None if none did.

    `newest` is the store's newest manifest. Raise ValueError if the id was used for other data, except that one
    replacement may reuse the id of the batch that it corrects.
    """
    if commit_id is None:
        return None
    # Formats 1 and 2 have only the ids, and those are of appends.
    records = ({"id": each, "kind": "append"} if isinstance(each, str) else each for each in store.commit_ids(newest))
    found: list[Any] = [record for record in records if record["id"] == commit_id]
    for record in found:
        if record["kind"] == update.kind and ("checksum" not in record or record["checksum"] == update.checksum):
            store.add_seal(newest)  # The first attempt may have ended just before that.
            return record.get("version", newest.version)
    # The correction of a batch may be given the batch's own id.
    if found and (update.kind != "replace" or any(record["kind"] == "replace" for record in found)):
        advice = "Give this one an id of its own."
        if update.kind == "append":
            advice = (
                "If this batch corrects the earlier one, give replace= to say which entries it takes the place of, as "
                "in append(batch, replace={'time': day}, commit_id=...). Otherwise give it an id of its own."
            )
        raise ValueError(f"{store} has the commit_id {commit_id!r} already, for other data. {advice}")
    return None


def _remembered(draft: Draft, base: Snapshot, record: dict[str, Any] | None) -> Remembered:
    """Return what the next version inherits from `base`: its rule for duplicate cells, and the ids of past commits.

    `record` describes the new commit, and is added to the ids if it is given. If the manifest's list of recent ids is
    full, all earlier ids are first written to a file of the `draft`.
    """
    duplicates, recent, older = Remembered.of(base.manifest)
    if record:
        if len(recent) >= _RECENT_IDS:
            recent, older = [], draft.write_commit_ids(base.store.commit_ids(base.manifest))
        recent = [*recent, record | {"version": draft.version}]
    return Remembered(duplicates, recent, older)


def _appends(old: Manifest, update: Update, change: Change) -> dict[str, Any] | None:
    """Return the "appends" member of the manifest after `old`, from which a concurrent append tells if it may follow.

    It says since which version there have been only appends that combine values by one rule, such as "sum", and which
    version last moved stored entries. A change of sort orders leaves it as it was. For any other `update` whose result
    depends on its order among appends, return None.
    """
    if change.orders is not None:
        return old.appends
    if update.commutes_by is None:
        return None
    is_first = not old.appends or old.appends["existing"] != update.commutes_by
    noted = (
        {"since": old.same_as or old.version, "existing": update.commutes_by, "moved": 0} if is_first else old.appends
    )
    return {**(noted or {}), **({"moved": old.version + 1} if change.moves else {})}


def _can_follow(update: Update, old: Manifest, newest: Manifest) -> bool:
    """Return whether an update that was made for the version `old` has the same result if it follows `newest`."""
    appends = newest.appends
    if newest.store_id == old.store_id and (newest.same_as or newest.version) <= old.version < newest.version:
        return True
    if not (appends and newest.store_id == old.store_id and appends["since"] <= old.version < newest.version):
        return False
    has_moved = appends["moved"] > old.version
    return appends["existing"] == update.commutes_by and update.means_the_same(old, newest, has_moved)


def _attempt(engine: Engine, base: Snapshot, update: Update, commit_id: str | None, sort: SortByAxes) -> Snapshot:
    old = base.manifest
    update.prepare()
    record = None if commit_id is None else {"id": commit_id, "kind": update.kind, "checksum": update.checksum}
    with Job(engine) as job:
        base.check_readable(job)
        change = update.change(job, base)
        with Draft(job, base.store, old.version + 1, old, sort) as draft:
            content = write_change(job, draft, base, change) | _remembered(draft, base, record)._asdict()
            content["same_as"] = None if change.orders is None else old.same_as or old.version
            return draft.commit(change.space, base.fill, **content, appends=_appends(old, update, change))


def commit(engine: Engine, base: Snapshot, update: Update, commit_id: str | None, sort: SortByAxes) -> Snapshot:
    """Apply an update to the stored version `base`, commit the result as a new version, and return that version.

    If other writers came first, the update is applied to the newest version where that gives the same result, and
    otherwise ConflictError is raised. If the store already has the update under `commit_id`, nothing is written and the
    newest version is returned. A resumed run needs no id for that, and gets the version that it committed before.
    `sort` makes the copies in other axis orders.
    """
    store, is_resumed = base.store, commit_id is None and engine._journal is not None
    store.storage.check_atomic()
    if is_resumed:
        commit_id = repeatable_commit_id(engine, store, f"{update.kind} {update.checksum}")
    failure: ConflictError | None = None
    while True:
        old = newest = base.manifest
        if store.newest() > old.version:
            failure = failure or store.conflict(old.version + 1)
            with suppress(CorruptionError):
                newest = store.open()
        if not failure:
            store.check_kept(old)
        if (version := _done_before(store, newest, update, commit_id)) is not None:
            # A program that is run again goes on from the version that it had at this point.
            return Snapshot(store, (is_resumed and store.intact(version)) or newest)
        if failure and newest is not old and earlier_attempts_wrote(engine, store, [old.version + 1]):
            raise ConflictError(
                f"An earlier attempt at this run changed version {old.version} of {store} in another way, and nothing "
                "was changed now. Remove the store to have it built again, or open its newest version with te.open and "
                "continue from there."
            )
        if failure and not _can_follow(update, old, newest):
            raise failure
        base = base if newest is old else Snapshot(store, newest)
        try:
            return _attempt(engine, base, update, commit_id, sort)
        except ConflictError as error:
            failure = error


def remembered_by_save(engine: Engine, store: Store, version: int, history: History) -> Remembered:
    """Return the duplicates rule and the commit ids for a tensor that is saved as this `version` of a store.

    A tensor that was computed from the same store keeps the store's commit ids. It must come from the previous version,
    or else the updates since would be lost and ConflictError is raised.
    """
    if version == 1 or not history.sources:
        return Remembered(history.duplicates)
    newest = store.intact(version - 1)
    for source in sorted(history.sources, key=lambda source: -source.version):
        own = newest if newest and newest.token == source.token else store.intact(source.version)
        own = own if own and own.token == source.token else None
        # An older version may take the place of a damaged one, and of those that a failed attempt at this run wrote.
        if own and (
            not newest or own is newest or earlier_attempts_wrote(engine, store, range(own.version + 1, version))
        ):
            return Remembered.of(own)._replace(duplicates=history.duplicates)
        if own or (newest and newest.store_id == source.store_id):
            raise ConflictError(
                f"This tensor comes from version {source.version} of {store}, which has moved on to version "
                f"{version - 1}. Saving it would undo the updates since, so nothing was changed. Open the newest "
                "version with te.open and repeat the work. To undo them on purpose, save this tensor to a new place "
                "first, and save that copy here."
            )
    return Remembered(history.duplicates)
