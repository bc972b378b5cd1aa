"""Publishing a caller's output, so that it appears whole or not at all.

`published` is the one way to do that. The output is made in a hidden, locked folder on a local disk, and is then
renamed into its place or uploaded. Each write first removes the hidden folders that killed writers have left there.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import BinaryIO, Protocol

from tensor_engine.errors import ExistsError
from tensor_engine.storage.files import File
from tensor_engine.storage.local import LocalStorage, explain_full_disk
from tensor_engine.storage.locked import make_locked, remove_folder, remove_orphans, remove_owned, unique_name
from tensor_engine.storage.temporary import temporary_folder

_OTHERS = stat.S_IRWXG | stat.S_IRWXO  # These are the permissions of everyone but the owner.
#: In a hidden folder, the output is made under the first name, and the one that it replaces is moved into a folder of
#: the second name.
_NEW, _OLD = "new", "old"
#: While files are uploaded to a folder, it holds a note of this name, with their suffix.
UNFINISHED = "part-unfinished"
_NOTE = """A write to this folder has not finished. Its files are {first} to {last}, and any others are older.
If the writer has stopped, write again with overwrite=True. Or else delete the older files if all of the new ones are
here, and the new ones if they are not. Then delete this note.
"""


class Watcher(Protocol):
    """An observer of the writing of a local output, which is made in a hidden folder and then renamed into place.

    It is told of the hidden folder before that is made, and of the finished output before it is renamed.
    """

    def starting(self, partial: str) -> None: ...

    def publishing(self, partial: str) -> None: ...


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def taken(file: File) -> ExistsError:
    """Return the error to raise when an output already exists."""
    return ExistsError(f"{file} already exists. Choose another name, or replace it with overwrite=True or --overwrite.")


def check_folder(path: str) -> None:
    """Raise unless the parent folder of `path` exists."""
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise FileNotFoundError(errno.ENOENT, "The folder for the output does not exist. Create it first", folder)


def remove_partial(hidden: str) -> None:
    """Remove the hidden folder in which an output was being written.

    If the writer had moved the old output aside but not yet put the new one in its place, the old one is put back.
    """
    old = os.path.join(hidden, _OLD)
    if os.path.exists(os.path.join(hidden, _NEW)) and os.path.isdir(old):
        for name in os.listdir(old):
            if not os.path.lexists(path := os.path.join(os.path.dirname(hidden), name)):
                os.rename(os.path.join(old, name), path)
    remove_owned(hidden)


@contextmanager
def _draft(path: str) -> Iterator[str]:
    """Yield an unused, hidden path at which to make the output for `path`.

    Whatever is still at the hidden path when the block ends is removed.
    """
    check_folder(path)
    folder, name = os.path.split(path)
    remove_orphans(folder, r"(?s)\..*\.{}\.partial", remove_partial)
    # The name is cut short so that it takes at most 255 bytes, whatever its characters are.
    hidden = os.path.join(folder, f".{name[:45]}.{unique_name()}.partial")
    if watching := watcher.get():
        watching.starting(hidden)
    lock = None
    try:
        with explain_full_disk(path):
            lock = make_locked(hidden)
            yield os.path.join(hidden, _NEW)
    finally:
        try:
            remove_partial(hidden)
        finally:
            if lock is not None:
                os.close(lock)
        remove_folder(hidden)  # NFS keeps an open file's name until it is closed.


def _keep_permissions(draft: str, path: str) -> None:
    """Give the new output `draft` the permissions for group and others that the old one at `path` has.

    If a file replaces a folder or the reverse, the new one is only made private if others could not read the old one.
    Errors are ignored, as there may be no old output, and some file systems have no permissions to set.
    """
    with suppress(OSError):
        old, own = os.stat(path).st_mode, stat.S_IMODE(os.stat(draft).st_mode) & ~_OTHERS
        if os.path.isdir(path) == os.path.isdir(draft):
            os.chmod(draft, own | old & _OTHERS)
        elif not old & stat.S_IROTH:  # A file's permissions do not suit a folder, nor the other way round.
            os.chmod(draft, own)


def _sync(draft: str) -> None:
    storage, name = LocalStorage(os.path.dirname(draft)), os.path.basename(draft)
    storage.sync(storage.walk(name) if os.path.isdir(draft) else [name])
    if watching := watcher.get():
        watching.publishing(draft)


def _rename(draft: str, path: str) -> None:
    """Move the finished file or folder `draft` to `path`, replacing what is there.

    Only a file can replace a file in one step, so in any other case the old output is moved aside first.
    """
    if os.path.exists(path) and (os.path.isdir(path) or os.path.isdir(draft)):
        os.mkdir(old := os.path.join(os.path.dirname(draft), _OLD))
        os.rename(path, os.path.join(old, os.path.basename(path)))
    os.replace(draft, path)


def _send(path: str, file: File, overwrite: bool) -> None:
    """Copy one local file to a URL, where it appears only when it is complete."""
    with open(path, "rb") as content:
        if found := file.in_bucket():
            if not found[0].send(found[1], content, overwrite):
                raise taken(file)
            return
        system, name = file.remote()
        remote = system.open(name, "wb", autocommit=False)
        try:
            with remote:
                shutil.copyfileobj(content, remote, 2**20)
            remote.commit()
        except BaseException:
            with suppress(Exception):
                remote.discard()
            raise


def _upload_folder(draft: str, folder: File, old: list[File], overwrite: bool) -> None:
    """Upload the files of the local folder `draft` to the URL `folder`, and then delete the `old` files.

    Object storage cannot rename, so the files appear one by one, and must have other names than the old ones. If that
    fails, those already sent are deleted. For as long as the folder does not hold exactly one output, it also holds a
    note, which makes readers fail. It is named like a data file, as they would otherwise skip it.
    """
    names = sorted(os.listdir(draft))
    if target := next(filter(File.is_file, map(folder.child, names)), None):
        raise ExistsError(
            f"{target} is in the way. Another program is writing there, or the folder cannot be listed. "
            "Choose another name."
        )
    note = folder.child(UNFINISHED + os.path.splitext(names[0])[1])
    uploads = [(os.path.join(draft, name), folder.child(name)) for name in names]
    if note not in old:  # The note of an earlier writer stays until its files have gone.
        with open(path := f"{draft}-note", "x") as stream:
            stream.write(_NOTE.format(first=names[0], last=names[-1]))
        uploads.insert(0, (path, note))
    sent: list[File] = []
    try:
        for path, target in uploads:
            sent.append(target)  # A file may arrive even though its upload raises.
            _send(path, target, overwrite)
    except BaseException as error:
        with suppress(Exception):  # If a file cannot be deleted, the note stays too.
            for target in reversed(sent[:-1] if isinstance(error, ExistsError) else sent):
                target.delete()
        raise
    for each in old:
        if each != note:
            each.delete()
    note.delete()


def _upload(draft: str, file: File, old: list[File], overwrite: bool) -> None:
    """Upload the local file or folder `draft` to the URL `file`. The `old` files are deleted once it is complete."""
    if os.path.isdir(draft):
        _upload_folder(draft, file, old, overwrite)
        return
    _send(draft, file, overwrite)
    for each in old:
        if each != file:
            each.delete()


def _check_file(file: File, overwrite: bool) -> list[File]:
    if file.path and os.path.exists(file.path) and not os.path.isfile(file.path):
        raise ExistsError(f"{file} is a folder or a device. Give the name of a file.")
    if not overwrite and file.is_file():
        raise taken(file)
    return []


@contextmanager
def published(file: File, overwrite: bool, check: Callable[[File, bool], list[File]] = _check_file) -> Iterator[str]:
    """Yield an unused local path. The file or folder made there becomes `file` if the block ends without an error.

    `check` raises unless what is at `file` may be replaced, which by default only a file may. It is called before and
    after the block. For a URL, it returns the old files, and the files of a new folder must have other names.
    """
    check(file, overwrite)
    if file.path is None:
        with _draft(os.path.join(temporary_folder(), "upload")) as draft:
            yield draft
            _upload(draft, file, check(file, overwrite), overwrite)
        return
    with _draft(path := os.path.realpath(file.path)) as draft:
        yield draft
        _keep_permissions(draft, path)
        _sync(draft)
        check(file, overwrite)
        _rename(draft, path)


@contextmanager
def whole_file(file: File, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield a binary stream, whose bytes become `file` if the block ends without an error."""
    with published(file, overwrite) as draft, open(draft, "xb") as stream:
        yield stream


def _check_replaces_folder(is_replaceable: Callable[[str], bool], file: File, overwrite: bool) -> list[File]:
    if file.path is None:
        raise ValueError(f"A folder cannot be published whole at {file}. Write it locally and copy it there.")
    path = os.path.realpath(file.path)
    if os.listdir(path) if os.path.isdir(path) else os.path.exists(path):
        if not overwrite:
            raise taken(file)
        if not is_replaceable(path):
            raise ExistsError(f"{file} holds something of another kind, which is never replaced. Choose another name.")
    return []


@contextmanager
def whole_folder(file: File, overwrite: bool, is_replaceable: Callable[[str], bool]) -> Iterator[str]:
    """Yield the path of an empty folder, which becomes the local `file` if the block ends without an error.

    An empty folder at `file` is always replaced. Anything else is replaced only with `overwrite`, and only if
    `is_replaceable` returns True for its path. Otherwise this raises ExistsError.
    """
    with published(file, overwrite, partial(_check_replaces_folder, is_replaceable)) as draft:
        os.mkdir(draft)
        yield draft
