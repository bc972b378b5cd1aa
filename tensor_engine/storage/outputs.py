"""A caller's output files, which appear whole or not at all.

An output is made in a hidden, locked folder beside its place, and is then renamed. Each write first removes the hidden
folders that killed writers have left there.
"""

import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import BinaryIO, Protocol

from tensor_engine.errors import ExistsError
from tensor_engine.storage.files import File
from tensor_engine.storage.local import LocalStorage, explain_full_disk
from tensor_engine.storage.locked import make_locked, remove_folder, remove_orphans, remove_owned, unique_name
from tensor_engine.storage.temporary import temporary_folder

_OTHERS = stat.S_IRWXG | stat.S_IRWXO  # the permissions of all but the owner
#: In a hidden folder, these are the output that is being made, and a folder for the one that it replaces.
_NEW, _OLD = "new", "old"


class Watcher(Protocol):
    """It is told of a local output's hidden folder before that is made, and of the output before it is renamed."""

    def starting(self, partial: str) -> None: ...

    def publishing(self, partial: str) -> None: ...


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def taken(file: File) -> ExistsError:
    return ExistsError(f"{file} already exists. Choose another name, or allow it to be replaced with overwrite.")


def check_folder(path: str) -> None:
    """Raise unless the folder exists in which `path` is to lie."""
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise FileNotFoundError(errno.ENOENT, "No such folder for the output", folder)


def remove_partial(hidden: str) -> None:
    """Remove a writer's hidden folder. If it stopped between the two steps of `replace`, the old output is put back."""
    old = os.path.join(hidden, _OLD)
    if os.path.exists(os.path.join(hidden, _NEW)) and os.path.isdir(old):
        for name in os.listdir(old):
            if not os.path.lexists(path := os.path.join(os.path.dirname(hidden), name)):
                os.rename(os.path.join(old, name), path)
    remove_owned(hidden)


@contextmanager
def partial_output(path: str) -> Iterator[str]:
    """Give a free, hidden path at which to make the output for `path`. What is still there at the end is removed."""
    check_folder(path)
    folder, name = os.path.split(path)
    remove_orphans(folder, r"(?s)\..*\.{}\.partial", remove_partial)
    hidden = os.path.join(folder, f".{name[:45]}.{unique_name()}.partial")  # at most 255 bytes, in any script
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


def replace(partial: str, path: str) -> None:
    """Move a `partial_output` to its place. Only a file can replace a file in one step."""
    if os.path.exists(path) and (os.path.isdir(path) or os.path.isdir(partial)):
        os.mkdir(old := os.path.join(os.path.dirname(partial), _OLD))
        os.rename(path, os.path.join(old, os.path.basename(path)))
    os.replace(partial, path)


def keep_permissions(path: str, partial: str) -> None:
    """What was private stays so when it is replaced. Some file systems have no permissions to set."""
    with suppress(OSError):
        os.chmod(partial, os.stat(path).st_mode & _OTHERS | stat.S_IMODE(os.stat(partial).st_mode) & ~_OTHERS)


def sync_path(path: str) -> None:
    """For an output that is about to be published."""
    storage, name = LocalStorage(os.path.dirname(path)), os.path.basename(path)
    storage.sync(storage.walk(name) if os.path.isdir(path) else [name])
    if watching := watcher.get():
        watching.publishing(path)


@contextmanager
def whole_file(file: File, overwrite: bool) -> Iterator[BinaryIO]:
    """A stream whose bytes become `file` if the block ends without an error."""
    if found := file.in_bucket():
        if not overwrite and file.is_file():
            raise taken(file)
        # Writers may seek, and a failed one must leave nothing in the bucket, so the bytes go to a disk first.
        folder = temporary_folder()
        with explain_full_disk(folder), tempfile.TemporaryFile(dir=folder) as spool:
            with open(spool.fileno(), "wb", closefd=False) as stream:  # which the writer may close
                yield stream
            if not found[0].send(found[1], spool, overwrite):
                raise taken(file)
        return
    if file.path is None:
        system, path = file.remote()
        if not overwrite and system.exists(path):
            raise taken(file)
        remote = system.open(path, "wb", autocommit=False)
        try:
            with remote:
                yield remote
            remote.commit()
        except BaseException:
            with suppress(Exception):
                remote.discard()
            raise
        return
    path = os.path.realpath(file.path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ExistsError(f"{file} is a folder or a device. Give the name of a file.")
    if not overwrite and os.path.exists(path):
        raise taken(file)
    with partial_output(path) as partial:
        with open(partial, "xb") as stream:
            keep_permissions(path, partial)
            yield stream
        sync_path(partial)
        if not overwrite and os.path.exists(path):
            raise taken(file)
        os.replace(partial, path)


@contextmanager
def whole_folder(file: File, overwrite: bool, is_replaceable: Callable[[str], bool]) -> Iterator[str]:
    """An empty folder that becomes the local `file` if the block ends without an error.

    What is there already is replaced only with `overwrite`, and only if its path `is_replaceable`.
    """
    if file.path is None:
        raise ValueError(f"A folder cannot be published whole at {file}. Write it locally and copy it there.")
    path = os.path.realpath(file.path)

    def check_place() -> None:
        if not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)):
            return
        if not overwrite:
            raise taken(file)
        if not is_replaceable(path):
            raise ExistsError(f"{file} holds something of another kind, which is never replaced. Choose another name.")

    check_place()
    with partial_output(path) as partial:
        os.mkdir(partial)
        keep_permissions(path, partial)
        yield partial
        sync_path(partial)
        check_place()
        replace(partial, path)
