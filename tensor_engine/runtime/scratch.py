"""Scratch space that goes away with its users, however they end.

An engine works in one private folder, which exists only while it holds something. The owner keeps a lock
on a file in it. The kernel drops that lock when the process dies, so a folder whose lock can be taken is
an orphan. Only this host's folders are examined, as shared file systems may not share their locks.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import socket
import threading
import time
import uuid
import weakref
from contextlib import suppress

from tensor_engine.errors import StorageError, UsageError
from tensor_engine.runtime.functions import Unsure
from tensor_engine.storage import LocalStorage, Storage, temporary_folder

LOCK = "owner.lock"
_UNCLAIMED_SECONDS = 3600  # a folder this old that has no lock file lost its owner while it was being made


def _prefix() -> str:
    return f"tensor-engine-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"


def remove_folder(folder: str) -> None:
    for _ in range(20):  # a cancelled task on a cluster may still be adding files
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.lexists(folder):
            return


def _remove_orphans(parent: str) -> None:
    pattern = re.compile(re.escape(_prefix()) + "[0-9a-f]{32}")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(parent)):
            folder = os.path.join(parent, name)
            with suppress(OSError):
                try:
                    with open(os.path.join(folder, LOCK), "r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        remove_owned(folder)
                except FileNotFoundError:
                    if time.time() - os.stat(folder).st_mtime > _UNCLAIMED_SECONDS:
                        remove_folder(folder)


def remove_owned(folder: str) -> None:
    """The lock file goes last, so that an interrupted removal leaves a recognisable orphan."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name != LOCK:
                remove_folder(os.path.join(folder, name))
    remove_folder(folder)


def locked_folder(path: str) -> int:
    """Make a private folder. It is locked until the descriptor that this returns is closed."""
    parent, lock = os.path.dirname(path), None
    try:
        os.makedirs(parent, exist_ok=True)
        os.mkdir(path, 0o700)
        # Locked under another name first, so that nobody finds the lock file free.
        claim = os.path.join(path, "claim")
        lock = os.open(claim, os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(OSError):  # where locks do not work, nobody else can take this one either
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.rename(claim, os.path.join(path, LOCK))
        return lock
    except BaseException as error:
        if lock is not None:
            os.close(lock)
        remove_folder(path)
        if not isinstance(error, OSError):
            raise
        raise StorageError(
            error.errno,
            f"Cannot make scratch space in {parent}: {error.strerror}. "
            "Give a writable folder as scratch= or --scratch.",
        ) from error


class _Folder:
    """An engine's private folder, locked for as long as it exists."""

    def __init__(self, parent: str) -> None:
        self.path = os.path.join(parent, _prefix() + uuid.uuid4().hex)
        # The removal is arranged before the folder is made, so that a Ctrl-C in between leaves nothing behind.
        locks: list[int] = []
        self.remove = weakref.finalize(self, self._release, self.path, locks, os.getpid())
        locks.append(locked_folder(self.path))

    @staticmethod
    def _release(path: str, locks: list[int], owner: int) -> None:
        if os.getpid() == owner:  # a forked child must leave its parent's files alone
            remove_owned(path)
        for lock in locks:
            os.close(lock)
        if os.getpid() == owner:
            remove_folder(path)  # NFS keeps an open file's name until it is closed


class Scratch:
    """One engine's scratch space."""

    def __init__(self, parent: str | None) -> None:
        self._parent = parent
        self._lock = threading.RLock()
        self._folder: _Folder | None = None
        self._areas: set[str] = set()
        self._swept = self._closed = False
        self._owner = os.getpid()

    def sweep(self) -> None:
        """Remove, once, what killed processes left behind."""
        if not self._swept:
            self._parent = self._parent or temporary_folder()
            self._swept = True
            _remove_orphans(self._parent)

    def acquire(self) -> Storage:
        with self._lock:
            if self._closed:
                raise UsageError("The engine is closed. Make a new te.Engine.")
            self.sweep()
            assert self._parent
            name = uuid.uuid4().hex
            self._areas.add(name)  # first, so that an area collected meanwhile cannot take the folder away
            try:
                self._folder = self._folder or _Folder(self._parent)
                storage = LocalStorage(os.path.join(self._folder.path, name))
                storage.prepare()
            except BaseException:
                self._forget(name)
                raise
            return storage

    def release(self, storage: Storage) -> None:
        if os.getpid() == self._owner:
            path = storage.describe()
            doomed = path + ".removed"
            with suppress(OSError):
                os.rename(path, doomed)  # from here on, stray tasks fail at their next file
            remove_folder(doomed)
            remove_folder(path)
            self._forget(os.path.basename(path))

    def _forget(self, name: str) -> None:
        with self._lock:
            self._areas.discard(name)
            if not self._areas and self._folder:
                folder, self._folder = self._folder, None
                folder.remove()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._areas.clear()
            self._forget("")


class RemoteScratch(Scratch):
    """Scratch space at a URL or in a zarr store. It has no locks, so what a killed process leaves there stays."""

    def __init__(self, root: Storage) -> None:
        super().__init__(None)
        self._root = root
        self._held: set[Storage] = set()

    def sweep(self) -> None:
        pass

    def acquire(self) -> Storage:
        with self._lock:
            if self._closed:
                raise UsageError("The engine is closed. Make a new te.Engine.")
            self._held.add(storage := self._root.below(f"tensor-engine-{uuid.uuid4().hex}"))
            return storage

    def release(self, storage: Storage) -> None:
        with self._lock:
            if os.getpid() != self._owner or storage not in self._held:
                return
            self._held.remove(storage)
        try:
            storage.delete_all(storage.walk(""))
            storage.prune("")
        except OSError as error:  # it must not hide the job's result, or its own error
            logging.getLogger("tensor_engine").warning("Scratch space was left behind: %s", error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for storage in list(self._held):
            self.release(storage)


class ScratchDir:
    """A piece of scratch space that is made on first use and removed by `close` or when unreferenced."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._lock = threading.RLock()
        self._storage: Storage | None = None
        self._release: weakref.finalize[..., ScratchDir] | None = None
        self._closed = False

    def storage(self) -> Storage:
        with self._lock:
            if self._closed:
                raise UsageError("The job has ended and its scratch space is gone.")
            if self._storage is None:
                self._storage = self._scratch.acquire()
                self._release = weakref.finalize(self, self._scratch.release, self._storage)
            return self._storage

    def close(self) -> None:
        with self._lock:  # so that the files are gone when any of several callers returns
            self._closed = True
            if self._release:
                self._release()

    def identity(self) -> None:
        raise Unsure("data in scratch space")

    def __reduce__(self) -> tuple[type["_SentScratchDir"], tuple[Storage]]:
        return _SentScratchDir, (self.storage(),)


class _SentScratchDir(ScratchDir):
    """An area as another process sees it: usable, but not its to remove."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(Scratch(None))
        self._storage = storage


class KeptDir(_SentScratchDir):
    """The folder of work that is kept for the next process. Only the journal removes it."""

    def close(self) -> None:
        pass

    def identity(self) -> None:
        """Work is the same wherever it is kept."""
