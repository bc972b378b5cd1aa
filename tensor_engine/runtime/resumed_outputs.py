"""Tracking a caller's output files under an engine that resumes, so that those of an earlier attempt never block it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tensor_engine.errors import ConflictError
from tensor_engine.runtime.engine import Engine
from tensor_engine.runtime.fingerprints import NO_ORIGIN, Origin, digest
from tensor_engine.runtime.journal import Work
from tensor_engine.runtime.records import Records
from tensor_engine.storage import File, FileStamp, LocalStorage, Location, StorageOptions, as_file, watcher
from tensor_engine.storage.outputs import remove_partial

_PUBLISHED, _PARTIAL = "published", "partial"


def _stamp(file: File) -> str | None:
    """Return a hash of the metadata of a file, or of all the files in a folder.

    Return None if there are no files, or one has no metadata. For a local file the hash leaves out the name and the
    ctime, so that it stays the same when the output is renamed into its place.
    """
    stamps: list[object]
    if not file.path:
        stamps = [each.stamp(trusts_time=True) for each in file.expand()]
    elif os.path.isdir(file.path):
        folder = LocalStorage(file.path)
        stamps = [folder.stamp(name)._replace(changed=0) for name in folder.walk("")]
    else:
        stamps = [FileStamp.of(os.stat(file.path))._replace(changed=0)] if os.path.isfile(file.path) else []
    return digest(sorted(map(repr, stamps))) if stamps and all(stamps) else None


@dataclass
class Output:
    """Says whether a resumed program may replace what is at an output's location, and whether it must write at all."""

    #: If this is true, whatever is at the location may be replaced.
    overwrite: bool
    #: If this is true, the location holds the result already, and nothing has to be written.
    is_written: bool = False
    #: If this is true, an earlier attempt wrote what is at the location, so nothing in it is the caller's.
    is_from_earlier_attempt: bool = False


@dataclass(frozen=True)
class _OutputRecorder:
    """An observer of the writing of one output file or folder, which saves what a rerun of the program needs to know.

    It saves the paths of the hidden folders in which the output is drafted, so that a rerun can remove them. It also
    saves a hash of the finished output's metadata, with the `fingerprint` of its content.
    """

    records: Records
    fingerprint: str | None

    def starting(self, partial: str) -> None:
        self.records.save(_PARTIAL, [*self.records.load(_PARTIAL, []), partial])

    def publishing(self, partial: str) -> None:
        self.note(File(partial))

    def note(self, file: File) -> None:
        """Record a hash of a finished output's metadata, by which a later attempt recognises the file as its own.

        Earlier hashes are kept, as a kill may yet leave the old output in place.
        """
        self.records.save(_PUBLISHED, [*self.records.load(_PUBLISHED, []), (_stamp(file), self.fingerprint)])


def _fingerprints(work: Work, file: File) -> list[str | None]:
    """Return the content fingerprints that earlier runs of the program saved in `work` for the output now at `file`.

    The list is empty if no earlier attempt wrote that output, if it has changed since, or if this attempt has already
    written it.
    """
    published = [] if work.is_repeated else work.records.load(_PUBLISHED, [])
    stamp = published and _stamp(file)
    return [fingerprint for own, fingerprint in published if own and own == stamp]


def note_input(engine: Engine, location: Location) -> None:
    """Remember that a resumable program reads the file at `location`.

    If an earlier attempt has already replaced that input with a result, writing to it again then raises ConflictError.
    """
    if engine._journal and isinstance(location, str | os.PathLike):
        engine._journal.files_read.add(str(as_file(location)))


def is_unfinished_output(engine: Engine, file: File) -> bool:
    """Return whether an earlier attempt of this program, which did not finish, wrote the file."""
    if not engine._journal:
        return False
    with engine._journal.output(str(file)) as work:
        return bool(_fingerprints(work, file))


@contextmanager
def kept_output(
    engine: Engine, location: Location, options: StorageOptions, overwrite: bool, content: Origin = NO_ORIGIN
) -> Iterator[Output]:
    """Track the writing of a file or folder during the block, so that a rerun after a crash can skip or replace it.

    The Output that is yielded says whether `location` may be overwritten, and whether an earlier attempt of the program
    has already written the same `content` there. This raises ConflictError if an earlier attempt wrote the file and
    this one has read it as an input. Nothing is tracked if the engine does not resume, if `location` is not a path or
    URL, or inside another such block.
    """
    if not engine._journal or watcher.get() or not isinstance(location, str | os.PathLike):
        yield Output(overwrite)
        return
    file, fingerprint = as_file(location, options), content.fingerprint
    with engine._journal.output(str(file)) as work:
        for partial in work.records.load(_PARTIAL, []):
            remove_partial(partial)
        found = _fingerprints(work, file)
        if found and str(file) in engine._journal.files_read:
            raise ConflictError(
                f"An earlier attempt of this program has already replaced {file}, so this attempt has read a result "
                "in the place of its input. Leave that step out now. To make it resumable, write to another name."
            )
        token = watcher.set(recorder := _OutputRecorder(work.records, fingerprint))
        try:
            yield Output(overwrite or bool(found), bool(fingerprint and fingerprint in found), bool(found))
        finally:
            watcher.reset(token)
        if not file.path:
            recorder.note(file)
        work.finish([_PUBLISHED])
