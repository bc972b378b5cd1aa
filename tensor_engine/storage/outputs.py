"""A caller's output files, which appear whole or not at all."""

import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import BinaryIO, Protocol

from tensor_engine.errors import ExistsError
from tensor_engine.storage.files import File
from tensor_engine.storage.local import LocalStorage, explain_full_disk
from tensor_engine.storage.temporary import temporary_folder

_OTHERS = stat.S_IRWXG | stat.S_IRWXO  # the permissions of all but the owner


class Watcher(Protocol):
    """It is told of a local output's hidden path before anything is there, and again before that takes its name."""

    def starting(self, partial: str) -> None: ...

    def publishing(self, partial: str) -> None: ...


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def taken(file: File) -> ExistsError:
    return ExistsError(f"{file} already exists. Choose another name, or allow it to be replaced with overwrite.")


def beside(path: str) -> str:
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "No such folder for the output", folder)
    partial = os.path.join(folder, f".{name[:50]}.{uuid.uuid4().hex}.partial")  # at most 255 bytes, in any script
    if watching := watcher.get():
        watching.starting(partial)
    return partial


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
    partial = beside(path)
    try:
        with explain_full_disk(path), open(partial, "xb") as stream:
            keep_permissions(path, partial)
            yield stream
        sync_path(partial)
        if not overwrite and os.path.exists(path):
            raise taken(file)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


@contextmanager
def whole_folder(file: File, overwrite: bool, is_replaceable: Callable[[str], bool]) -> Iterator[str]:
    """An empty folder that becomes the local `file` if the block ends without an error.

    What is there already is replaced only with `overwrite`, and only if its path `is_replaceable`.
    """
    if file.path is None:
        raise ValueError(f"A folder cannot be published whole at {file}. Write it locally and copy it there.")
    path = os.path.realpath(file.path)

    def is_taken() -> bool:
        if not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)):
            return False
        if not overwrite:
            raise taken(file)
        if not is_replaceable(path):
            raise ExistsError(f"{file} holds something of another kind, which is never replaced. Choose another name.")
        return True

    is_taken()
    partial, old = beside(path), beside(path)
    try:
        with explain_full_disk(path):
            os.mkdir(partial)
            keep_permissions(path, partial)
            yield partial
        sync_path(partial)
        if is_taken():
            os.rename(path, old)
        os.rename(partial, path)
    finally:
        if os.path.exists(old) and not os.path.exists(path):
            os.rename(old, path)
        for folder in (partial, old):
            shutil.rmtree(folder, ignore_errors=True)
